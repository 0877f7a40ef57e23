"""Finding a table's delimiter and quoting."""

import collections
import itertools
import re

from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.plan import Table
from flaxformer_lite.data.readers.record import normalized
from flaxformer_lite.data.readers.tables import DECLARED, Row, rows_of
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.survey import headings
from flaxformer_lite.errors import UserError

SAMPLE = 200
ONE_COLUMN = "\x1f"


def find_dialect(file: TextFile, data: Data) -> Table:
    delimiter = data.delimiter or _delimiter(file, data)
    if data.quote or data.escape or data.quoted is not None:
        if delimiter in (quote := data.quote or '"', data.escape) or quote == data.escape:
            raise UserError("data.delimiter, data.quote and data.escape must be different characters.")
        return Table(delimiter=delimiter, quote=None if data.quoted is False else quote, escape=data.escape)
    usual = Table(delimiter=delimiter)
    if delimiter == "\t":
        if _quotes_its_cells(file, usual):
            return usual
        return usual.replace(quote=None, is_quoting_known=any('"' in chunk for chunk in file.chunks()))
    irregular = [row for row in sample_rows(file, usual) if not _is_regular(row)]
    return usual.replace(spaced=delimiter != " " and any(f'{delimiter} "' in row.raw for row in irregular))


def sample_rows(file: TextFile, table: Table) -> list[Row]:
    return list(itertools.islice(rows_of(file, table), SAMPLE))


def _is_quoted(row: Row, cell: str) -> bool:
    return '"' + cell.replace('"', '""') + '"' in row.raw


def _is_regular(row: Row) -> bool:
    """Say whether a CSV writer could have made this row, which quotes any cell that holds a quote."""
    return not row.stray_quote and all(_is_quoted(row, cell) for cell in row.cells if '"' in cell)


def _delimiter(file: TextFile, data: Data) -> str:
    first = next((line for line in file.lines() if line.strip()), "")
    if declared := DECLARED.fullmatch(first):
        return declared[1]
    alone = (data.columns or ())[:1] or ("text", "prompt", *headings.CONVERSATIONS)
    if first.strip(' "\t\xa0').lower() in map(normalized, alone):
        return ONE_COLUMN

    def agreement(delimiter: str) -> tuple[bool, float, bool]:
        """Say whether most rows split evenly and regularly, what share split evenly, and whether by tabs."""
        rows = sample_rows(file, Table(delimiter=delimiter))
        widths = collections.Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        share = max(widths.values(), default=0) / max(len(rows), 1)
        if delimiter == "\t" and file.suffix != ".csv" and widths.total() > len(rows) / 2:
            return True, 1, True  # Sentences hold commas, but hardly ever tabs.
        return share > 0.5 and all(map(_is_regular, rows)), share, delimiter == "\t"

    scores = {delimiter: agreement(delimiter) for delimiter in "\t,;|"}
    best, second = sorted(scores, key=lambda delimiter: scores[delimiter], reverse=True)[:2]
    if scores[best][1] and scores[best][:2] == scores[second][:2] and best != "\t":
        if {best, second} == {",", ";"} and _has_decimal_commas(file):
            return ";"
        raise UserError(
            f"Every row of {file.name} splits as evenly at {best!r} as at {second!r}. Say which separates "
            "its columns with data.delimiter."
        )
    return best


def _has_decimal_commas(file: TextFile) -> bool:
    rows = sample_rows(file, Table(delimiter=";"))
    return all(any(re.fullmatch(r"-?\d+,\d+", cell.strip()) for cell in row.cells) for row in rows)


def _quotes_its_cells(file: TextFile, table: Table) -> bool:
    """Say whether a TSV file's quotes are CSV quoting.

    A spreadsheet's TSV quotes every cell that needs it. A script's leaves quotes as they stand.
    """
    needed, all_quoted = False, True
    for row in rows_of(file, table):
        if '"' not in row.raw:
            all_quoted = False
            continue
        if not _is_regular(row):
            return False
        quoted = [cell for cell in row.cells if _is_quoted(row, cell)]
        needed |= len(quoted) == len(row.cells) or any(re.search('["\t\r\n,]', cell) for cell in quoted)
    return needed or all_quoted
