"""CoNLL's columns: a word on each line, and a blank line after each sentence."""

import csv
import re
from collections.abc import Iterable, Iterator

from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.plan import DataFile, Table
from flaxformer_lite.data.readers.record import Record
from flaxformer_lite.data.readers.tables import DECLARED, Row
from flaxformer_lite.data.tags import OUTSIDE, split_tag
from flaxformer_lite.errors import UserError

QUOTED = re.compile(r'"(?:[^"]|"")+"')
CONLLU_WIDTH = 10


def read(file: TextFile, entry: DataFile) -> Iterator[Record]:
    """Yield a record for each sentence, with a list for each column."""
    table = entry.table
    assert table is not None
    for rows in sentences(file.lines(), table):
        for row in rows:
            if len(row.cells) != len(table.names):
                raise UserError(
                    f"Line {row.line} of {file.name}, {row.raw[:80]!r}, has {len(row.cells)} column(s) where "
                    f"{len(table.names)} are expected. Each line needs one word, and its tag."
                )
        columns = map(list, zip(*(row.cells for row in rows), strict=True))
        yield Record("Line", rows[0].line, file.name, dict(zip(table.names, columns, strict=True)))


def sentences(lines: Iterable[str], table: Table) -> Iterator[list[Row]]:
    """Yield each sentence's rows, without comments, headers and the marks between documents."""
    rows, last_key = list[Row](), ""
    for number, line in enumerate(lines, 1):
        row = Row(number, cells_of(line, table), line)
        is_break = not row.cells or "-DOCSTART-" in row.cells[:2] or row.is_header(table.header)
        if number < table.first_line or (not is_break and _is_skipped(row, table, is_first=not rows)):
            continue
        key = "" if is_break or table.group is None else "".join(row.cells[table.group :][:1])
        if rows and (is_break or key not in ("", last_key)):
            yield rows
            rows = []
        if not is_break:
            rows.append(row)
            last_key = key or last_key
    if rows:
        yield rows


def cells_of(line: str, table: Table) -> list[str]:
    """Split a line at its delimiter. Where that is white space, tabs and spaces may be mixed."""
    line, width = line.rstrip(" \t\x1a").lstrip("\ufeff"), len(table.names)
    if table.delimiter not in " \t":
        cells = next(csv.reader([line], delimiter=table.delimiter, quotechar=table.quote), [])
        if '"' in line and len(cells) < width:  # The word is a quote, which nothing encloses.
            cells = line.split(table.delimiter)
        elif cells[:2] == ["", ""] and len(cells) == width + 1 and cells[-1] and table.group is None:
            cells[:2] = [table.delimiter]  # The word is the delimiter.
    else:
        cells = re.split(" *\t[ \t]*" if table.delimiter == "\t" and "\t" in line else "[ \t]+", line)
        cells = cells[not cells[0] and len(cells) > width > 0 :]  # The line is indented.
        cells = [x[1:-1].replace('""', '"') if table.quote and QUOTED.fullmatch(x) else x for x in cells]
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_skipped(row: Row, table: Table, *, is_first: bool) -> bool:
    """Say whether a line is a comment or, in CoNLL-U, no word of its own. A hashtag is a word."""
    if len(row.cells) == CONLLU_WIDTH and re.fullmatch(r"\d+[-.]\d+", row.cells[0]):
        return True
    if not row.cells[0].startswith("#"):
        return (row.raw.startswith("```") and len(row.cells) == 1) or bool(DECLARED.fullmatch(row.raw))
    if len(row.cells) != len(table.names):
        return is_first or row.raw.startswith("# ")
    has_tag = any(cell in (OUTSIDE, "#") or split_tag(cell)[0] for cell in row.cells[1:])
    is_word = table.delimiter == "\t" and "\t" in row.raw and row.cells[0] == "#"
    return row.raw.startswith("# ") and not is_word and is_first and not has_tag
