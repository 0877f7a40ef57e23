"""CSV and TSV files, parsed by the csv module."""

import collections
import csv
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator

from flaxformer_lite.data.files import MAX_LINE, TextFile
from flaxformer_lite.data.plan import DataFile, Table
from flaxformer_lite.data.readers.record import Record, normalized
from flaxformer_lite.errors import UserError

DECLARED = re.compile(r'"?sep=(.)"?\s*')
"""Excel's first line, which names the delimiter."""


@dataclasses.dataclass(slots=True)
class Row:
    line: int
    cells: list[str]
    raw: str
    """The row as it stands in the file."""
    stray_quote: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(map(normalized, self.cells))

    def is_header(self, header: tuple[str, ...] | None) -> bool:
        return header is not None and normalized(self.cells[0]) == header[0] and self.names == header


def read(file: TextFile, entry: DataFile) -> Iterator[Record]:
    """Yield the rows below the header. A repeated header and a Markdown fence are no rows."""
    table = entry.table
    assert table is not None
    names, titles = table.names, None
    for row in rows_of(file, table):
        if row.is_header(table.header):
            titles = {normalized(x): x.strip() for x in row.cells if normalized(x) != x.strip()}
        elif row.line >= table.first_line and not (table.first_line > 1 and row.raw.strip() == "```"):
            if table.header and titles is None:  # Shards share one layout.
                raise UserError(
                    f"{file.name} must have the header {', '.join(table.header)}, as the others do."
                )
            fields = dict(zip(names, itertools.chain(row.cells, itertools.repeat("")), strict=False))
            if table.header:  # Of a stream, the survey has seen only the first rows.
                check_width(row, table, file.name)
            if not table.is_quoting_known and any(cell.startswith('"') for cell in row.cells):
                raise UserError(
                    f"A cell in line {row.line} of {file.name} begins with a quote, and the first rows had "
                    "none. If quotes enclose cells, set data.quoted=true, and otherwise data.quoted=false."
                )
            if len(row.cells) > len(names):
                beyond = enumerate(row.cells[len(names) :], len(names) + 1)
                fields |= {str(number): cell for number, cell in beyond if cell.strip()}
            given = {titles.get(name, name): cell for name, cell in fields.items()} if titles else None
            yield Record("Line", row.line, file.name, fields, given=given)


def check_width(row: Row, table: Table, name: str) -> None:
    """Refuse a row with extra cells. An unquoted delimiter moves the rest of a text into the next column."""
    if "".join(row.cells[len(table.names) :]).strip():
        raise UserError(
            f"Line {row.line} of {name} has {len(row.cells)} columns where {len(table.names)} are expected. "
            f"Put double quotes around a cell that holds {table.delimiter!r}, or set data.delimiter, "
            "data.quote or data.escape."
        )


def rows_of(file: TextFile, table: Table) -> Iterator[Row]:
    """Yield the rows that hold something."""
    for row in _parsed(file.lines(), table):
        if "".join(row.cells).strip(" \t\x1a") and not (row.line == 1 and DECLARED.fullmatch(row.raw)):
            yield row


def _parsed(lines: Iterable[str], table: Table) -> Iterator[Row]:
    if not (table.quote or table.escape):
        yield from (Row(n, line.split(table.delimiter), line) for n, line in enumerate(lines, 1))
        return
    csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
    lines, number, again, taken = iter(lines), 1, collections.deque[str](), list[str]()

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(lines, None)) is not None:
            taken.append(line)
            yield line + "\n"

    while True:
        reader = csv.reader(
            feed(), delimiter=table.delimiter, quotechar=table.quote, escapechar=table.escape, strict=True,
            skipinitialspace=table.spaced, quoting=csv.QUOTE_MINIMAL if table.quote else csv.QUOTE_NONE,
        )  # fmt: skip
        try:
            for cells in reader:
                yield Row(number, cells, "\n".join(taken))
                number += len(taken)
                taken.clear()
            return
        except csv.Error:  # A quote that is never closed properly must not swallow the lines after it.
            yield Row(number, taken[0].split(table.delimiter), taken[0], stray_quote=True)
            number += 1
            again.extendleft(reversed(taken[1:]))
            taken.clear()
