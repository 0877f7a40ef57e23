"""Finding a table's layout: which row is the header, and what is above it."""

import collections
import itertools
import re
from collections.abc import Sequence
from typing import Any

from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.plan import Note, Table
from flaxformer_lite.data.readers.record import COLUMNS_HINT, normalized
from flaxformer_lite.data.readers.tables import Row, check_width, rows_of
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.survey import headings
from flaxformer_lite.data.survey.dialects import ONE_COLUMN, find_dialect, sample_rows
from flaxformer_lite.data.survey.labels import MISSING, is_number
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import remembered

TITLE_ROWS = 20
_HEADER_HINT = "Set data.header=true if it is a header, or data.header=false if it is data."


def lay_out(file: TextFile, data: Data) -> tuple[Table, list[Note]]:
    """Work out the layout from the first rows, and check all the rows against it."""

    def find() -> list[Any]:
        notes: list[Note] = []
        table = _layout(file, data, notes)
        file.check_unchanged()
        return [each.model_dump() for each in (table, *notes)]

    table, *notes = remembered(f"table {file.name} {file.digest} {file.encoding} {data.reading}", find)
    return Table(**table), [Note(**note) for note in notes]


def column_headed(file: TextFile, names: Sequence[str]) -> str | None:
    """Return the first of these names that stands alone in a cell near the top."""
    head = itertools.islice(filter(str.strip, file.lines()), TITLE_ROWS)
    rows = [{normalized(cell).strip("\"'") for cell in re.split("[,;|\t]", line)} for line in head]
    return next((name for cells in rows for name in names if name in cells), None)


def _layout(file: TextFile, data: Data, notes: list[Note]) -> Table:
    table = find_dialect(file, data)
    if not (sample := sample_rows(file, table)):
        raise UserError(f"{file.name} is empty.")
    is_narrow = table.delimiter == ONE_COLUMN
    index, has_header = (0, data.header is not False) if is_narrow else _top(file, sample, data, notes)
    top = sample[index]
    if index:
        skipped = f"skipped {index} row(s) above line {top.line} as a title: {sample[0].raw[:60]!r}"
        notes.append(Note(text=f"{file.name}: {skipped}"))
    usual = collections.Counter(len(row.cells) for row in sample[index:]).most_common(1)[0][0]
    given = top.names if has_header else [""] * usual
    names = [
        name if name and name not in given[:i] and not name.isdigit() else str(i + 1)
        for i, name in enumerate(given)
    ]
    table = table.replace(first_line=top.line, header=top.names if has_header else None, names=tuple(names))
    # Cells beyond the chosen ones may come and go.
    _check_rows(file, table, data, notes, is_ragged=bool(not has_header and data.columns and usual > 2))
    return table


def _check_rows(file: TextFile, table: Table, data: Data, notes: list[Note], *, is_ragged: bool) -> None:
    strays, headers, joining, is_from_a_writer, has_quoted_cells = [], 0, [], False, False
    for row in rows_of(file, table):
        headers += row.is_header(table.header)
        if row.line < table.first_line:
            continue
        if row.stray_quote:
            strays.append(row.line)
        if "\n" in row.raw:
            if _joins_rows(row, table):
                joining.append(row)
            else:
                is_from_a_writer = True
        else:
            has_quoted_cells |= any(table.delimiter in cell for cell in row.cells)
        if not is_ragged:
            check_width(row, table, file.name)
    if has_quoted_cells:  # A writer quoted those, so a cell of just two lines is most likely meant.
        joining = [row for row in joining if row.raw.count("\n") > 1]
    if joining and not is_from_a_writer and data.quoted is None:
        first, last = joining[0].line, joining[0].line + joining[0].raw.count("\n")
        raise UserError(
            f"Quotes join lines {first} to {last} of {file.name} into one row, and each looks like a row of "
            "its own. If quotes in this file are ordinary characters, set data.quoted=false. If that is one "
            "cell, set data.quoted=true."
        )
    if strays:
        text = (
            f"{file.name}: in {len(strays):,} row(s) a quote is never closed, so their quotes are read as "
            f"ordinary characters (the first is line {strays[0]})."
        )
        notes.append(Note(text=text))
    if headers > 1:
        notes.append(Note(text=f"{file.name}: skipped {headers - 1:,} more row(s) that repeat the header."))


def _joins_rows(row: Row, table: Table) -> bool:
    """Say whether nearly every line of a row of several lines would be a whole row by itself."""
    lines = [line.split(table.delimiter) for line in row.raw.split("\n") if line.strip()]
    whole = sum(
        len(cells) == len(table.names) and bool(cells[0].strip() and cells[-1].strip()) for cells in lines
    )
    return len(table.names) > 1 and len(lines) > 1 and whole >= 0.9 * len(lines)


def _top(file: TextFile, sample: Sequence[Row], data: Data, notes: list[Note]) -> tuple[int, bool]:
    """Return the index of the first row below any title, and whether it is a header."""
    columns = [normalized(column) for column in data.columns or ()]
    if named := [name for name in columns if not name.isdecimal()]:
        for index, row in enumerate(sample[:TITLE_ROWS]):
            if set(named) <= set(row.names):
                return index, True
        raise UserError(f"{file.name} has no header with {' and '.join(named)}. {COLUMNS_HINT}")

    first = next((index for index, row in enumerate(sample) if _filled(row) > 1), None)
    if first is None and (columns == ["1"] or headings.says_what_it_holds(sample[0].names)):
        return 0, bool(data.header) or not columns
    if first is None:
        raise UserError(
            f"{file.name} has only one column. Pairs need two, separated by a tab, comma or semicolon, or by "
            f"data.delimiter. For running text, name its header. {COLUMNS_HINT}"
        )
    if data.header is False:
        return first, False

    def names(row: Row) -> list[str]:
        return [name for n, name in enumerate(row.names, 1) if name and (str(n) in columns or not columns)]

    def share_like_names(rows: Sequence[Row]) -> float:
        return sum(all(map(_is_like_a_name, names(row))) for row in rows) / max(len(rows), 1)

    def is_known(row: Row) -> bool:
        known = headings.says_what_it_holds(row.names) or len(headings.HEADINGS.intersection(names(row))) > 1
        return (known or _heads_labels(row, sample)) and not any(re.search(r"[.!?]$", x) for x in names(row))

    top, body = sample[first], sample[first + 1 :]
    doubt = f"Line {top.line} of {file.name}, {top.raw[:80]!r}, may be a header or a pair. {_HEADER_HINT}"
    others = [row for row in body if row.names != top.names]
    if is_known(top) and sum(map(is_known, others)) <= len(others) / 2:
        if data.header is None and set(names(top)) <= headings.ALSO_WORDS and share_like_names(body) > 0.5:
            raise UserError(doubt)
        return first, True
    # A known header further down stands under a title, unless it is one more row in a list of words.
    for index, row in enumerate(sample[first + 1 : TITLE_ROWS], first + 1):
        rest = [other for other in sample if other is not row and _filled(other) >= _filled(row)]
        is_in_a_list = share_like_names(rest) > 0.5 and _filled(top) >= _filled(row) and not data.header
        if not is_known(row) or is_in_a_list:
            continue
        if data.header or all(_filled(above) < _filled(row) for above in sample[:index]):
            return index, True
        if sum(map(is_known, others)) == 1:
            raise UserError(
                f"Line {row.line} of {file.name}, {row.raw[:80]!r}, may be a header under a title, or a "
                f"pair. {_HEADER_HINT}"
            )
    if data.header or _heads_numbers(top, body):
        return first, True
    if body and all(map(_is_like_a_name, names(top))):
        if "text" in names(top):
            return first, True
        words = [set(re.split(r"[\W_]+", name)) for name in names(top)]
        are_headings = all(any(len(word) > 2 for word in headings.HEADINGS & each) for each in words)
        if not _repeats_a_cell(top, body) and (_heads_few_values(top, body) or _stands_alone(body)):
            text = f"{file.name}: line {top.line}, {top.raw[:80]!r}, is read as a header. {_HEADER_HINT}"
            notes.append(Note(text=text, is_warning=False))
            return first, True
        if are_headings or (share_like_names(body) < 0.02 and not _repeats_a_cell(top, body)):
            raise UserError(doubt)
        text = f"{file.name}: line {top.line}, {top.raw[:80]!r}, is read as data. {_HEADER_HINT}"
        notes.append(Note(text=text, is_warning=False))
    return first, False


def _filled(row: Row) -> int:
    return sum(map(bool, row.names))


def _is_like_a_name(cell: str) -> bool:
    return re.fullmatch(r"[^\W\d][\w-]*( [\w-]+){0,2}", cell) is not None


def _repeats_a_cell(top: Row, body: Sequence[Row]) -> bool:
    """Say whether a cell of the top row comes again in its column.

    A heading does not come again in its own column, and a label does.
    """
    return any(
        a and a == b
        for row in body
        if row.names != top.names
        for a, b in zip(top.names, row.names, strict=False)
    )


def _heads_labels(top: Row, sample: Sequence[Row]) -> bool:
    """Say whether a row has a name for labels, over a column of them.

    A list of words may hold `class` too.
    """
    names = top.names
    column = next((i for i, name in enumerate(names) if name in headings.LABELS), None)
    if column is None or _filled(top) < 2 or not all(map(_is_like_a_name, filter(None, names))):
        return False
    others = [cells for row in sample if (cells := row.names) != names and len(cells) > column]
    labels = [cells[column] for cells in others]
    has_no_word_pairs = not any(all(map(_is_like_a_name, cells)) for cells in others)
    return names[column] not in labels and (has_no_word_pairs or 2 * len(set(labels)) <= len(labels))


def _heads_few_values(top: Row, body: Sequence[Row]) -> bool:
    columns = (
        {"".join(row.names[index : index + 1]) for row in body} for index, x in enumerate(top.names) if x
    )
    return any(10 * len(values) <= len(body) for values in columns)


def _stands_alone(body: Sequence[Row]) -> bool:
    """Say whether, of many rows, none could be a row of names."""
    return len(body) >= 50 and not any(all(map(_is_like_a_name, filter(None, row.names))) for row in body)


def _heads_numbers(top: Row, body: Sequence[Row]) -> bool:
    """Say whether a row without numbers has a word over a column that holds only numbers."""
    if any(map(is_number, top.names)) or not body:
        return False
    columns = [
        [cell for row in body if (cell := "".join(row.names[i : i + 1])) not in ("", *MISSING)]
        for i, name in enumerate(top.names)
        if name not in ("", *MISSING)
    ]
    return any(cells and all(is_number(cell.replace(",", ".")) for cell in cells) for cells in columns)
