"""How a table's lines become cells. The csv module parses; this file chooses what to tell it."""

import collections
import csv
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator

from flaxformer_lite.data.files import MAX_LINE, TextFile
from flaxformer_lite.data.settings import Data
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import Notices

logger = Notices(__name__)

SAMPLE = 200
ONE_COLUMN = "\x1f"
_DECLARED = re.compile(r'"?sep=(.)"?\s*')


@dataclasses.dataclass(slots=True)
class Row:
    line: int
    cells: list[str]
    raw: str
    """As it stands in the file."""
    stray_quote: bool = False


@dataclasses.dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str | None = '"'
    escape: str | None = None
    spaced: bool = False
    """Whether a space may stand between a delimiter and an opening quote."""

    def rows(self, file: TextFile) -> Iterator[Row]:
        """The rows that hold something."""
        for row in self._parse(file.lines()):
            if "".join(row.cells).strip(" \t\x1a") and not (row.line == 1 and _DECLARED.fullmatch(row.raw)):
                yield row

    def _parse(self, lines: Iterable[str]) -> Iterator[Row]:
        if not (self.quote or self.escape):
            yield from (Row(n, line.split(self.delimiter), line) for n, line in enumerate(lines, 1))
            return
        csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
        lines, number, again, taken = iter(lines), 1, collections.deque[str](), list[str]()

        def feed() -> Iterator[str]:
            while (line := again.popleft() if again else next(lines, None)) is not None:
                taken.append(line)
                yield line + "\n"

        while True:
            reader = csv.reader(
                feed(), delimiter=self.delimiter, quotechar=self.quote, escapechar=self.escape, strict=True,
                skipinitialspace=self.spaced, quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            )  # fmt: skip
            try:
                for cells in reader:
                    yield Row(number, cells, "\n".join(taken))
                    number += len(taken)
                    taken.clear()
                return
            except csv.Error:  # A quote that is never closed properly must not swallow the lines after it.
                yield Row(number, taken[0].split(self.delimiter), taken[0], stray_quote=True)
                number += 1
                again.extendleft(reversed(taken[1:]))
                taken.clear()

    def wraps(self, row: Row, cell: str) -> bool:
        return '"' + cell.replace('"', '""') + '"' in row.raw

    def is_regular(self, row: Row) -> bool:
        """Whether a CSV writer could have made this row: a cell with a quote in it is itself in quotes."""
        return not row.stray_quote and all(self.wraps(row, cell) for cell in row.cells if '"' in cell)


def find_dialect(file: TextFile, data: Data) -> Dialect:
    delimiter = data.delimiter or _delimiter(file, data)
    if data.quote or data.escape or data.quoted is not None:
        if delimiter in (quote := data.quote or '"', data.escape) or quote == data.escape:
            raise UserError("data.delimiter, data.quote and data.escape must be different characters.")
        return Dialect(delimiter, None if data.quoted is False else quote, data.escape)
    usual, spaced = Dialect(delimiter), Dialect(delimiter, spaced=True)
    if delimiter == "\t":
        return usual if _quotes_its_cells(usual, file) else Dialect(delimiter, None)
    irregular = [row for row in itertools.islice(usual.rows(file), SAMPLE) if not usual.is_regular(row)]
    is_spaced = delimiter != " " and any(f'{delimiter} "' in row.raw for row in irregular)
    return spaced if is_spaced else usual


def _delimiter(file: TextFile, data: Data) -> str:
    first = next((line for line in file.lines() if line.strip()), "")
    if declared := _DECLARED.fullmatch(first):
        return declared[1]
    if first.strip(' "\t\xa0').lower() == str((data.columns or ["text"])[0]).strip().lower():
        return ONE_COLUMN

    def agreement(delimiter: str) -> tuple[bool, float, bool]:
        """Whether most rows split evenly and regularly, the share that split evenly, and whether by tabs."""
        dialect = Dialect(delimiter)
        rows = list(itertools.islice(dialect.rows(file), SAMPLE))
        widths = collections.Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        share = max(widths.values(), default=0) / max(len(rows), 1)
        if delimiter == "\t" and file.suffix != ".csv" and widths.total() > len(rows) / 2:
            return True, 1, True  # Sentences hold commas, but hardly ever tabs.
        return share > 0.5 and all(map(dialect.is_regular, rows)), share, delimiter == "\t"

    scores = {delimiter: agreement(delimiter) for delimiter in "\t,;|"}
    best, second = sorted(scores, key=lambda delimiter: scores[delimiter], reverse=True)[:2]
    if scores[best][1] and scores[best][:2] == scores[second][:2]:
        doubt = f"Every row of {file.name} splits as evenly at {best!r} as at {second!r}"
        if best != "\t":
            raise UserError(f"{doubt}. Say which separates its columns with data.delimiter.")
        if file.suffix == ".csv":
            logger.warning(f"{doubt}. It is split at the tabs; if that is wrong, set data.delimiter.")
    return best


def _quotes_its_cells(dialect: Dialect, file: TextFile) -> bool:
    """A spreadsheet's TSV quotes every cell that needs it. A script's leaves quotes as they stand."""
    needed, all_wrapped, spanning = False, True, None
    for row in dialect.rows(file):
        if '"' not in row.raw:
            all_wrapped = False
            continue
        if not dialect.is_regular(row):
            return False
        wrapped = [cell for cell in row.cells if dialect.wraps(row, cell)]
        needed |= len(wrapped) == len(row.cells) or any(re.search('["\t\r\n,]', cell) for cell in wrapped)
        if spanning is None and "\n" in row.raw and all("\t" in line for line in row.raw.split("\n")):
            spanning = row.line
    if spanning:
        logger.warning(
            f"A quote on line {spanning} of {file.name} joins several lines into one row. "
            "If quotes in this file are ordinary characters, set data.quoted=false."
        )
    return needed or all_wrapped
