"""CSV and TSV files: which row is the header, and what is above it."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.readers.dialects import ONE_COLUMN, SAMPLE, Dialect, Row, find_dialect
from flaxformer_lite.data.readers.headings import (
    ALSO_WORDS,
    HEADINGS,
    LABELS,
    REQUESTS,
    name_labelled_texts,
    normalized,
    says_what_it_holds,
)
from flaxformer_lite.data.readers.record import COLUMNS_HINT, Record
from flaxformer_lite.data.settings import Data
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import Notices, remembered

logger = Notices(__name__)

TITLE_ROWS = 20
_HEADER_HINT = "Set data.header=true if it is a header, or data.header=false if it is data."


def read(file: TextFile, data: Data) -> Iterator[Record]:
    """Fields are named by the header, or else by their number from 1. Markdown's fence is no row."""
    layout = vars(file).get(key := f"table {file.name} {file.digest} {data.reading}")
    if layout is None:  # Kept on the file, so that its notices are given once.
        layout = vars(file)[key] = remembered(key, lambda: _survey(file, data))
    first, header, names = layout["first"], layout["header"], layout["names"]
    titles: dict[str, str] = {}
    for row in Dialect(**layout["dialect"]).rows(file):
        if _is_header(row, header):
            titles = {
                normalized(cell): cell.strip() for cell in row.cells if normalized(cell) != cell.strip()
            }
        elif row.line >= first and not (data.wider_headers and first > 1 and row.raw.strip() == "```"):
            cells = itertools.chain(row.cells, itertools.repeat(""))
            fields = dict(zip(names, cells, strict=False))
            if len(row.cells) > len(names):
                beyond = enumerate(row.cells[len(names) :], len(names) + 1)
                fields |= {str(number): cell for number, cell in beyond if cell.strip()}
            given = {titles.get(name, name): cell for name, cell in fields.items()} if titles else None
            yield Record("Line", row.line, file.name, fields, given=given)


def column_headed(file: TextFile, names: Sequence[str]) -> str | None:
    """The first of these names that stands alone in a cell near the top."""
    head = itertools.islice(filter(str.strip, file.lines()), TITLE_ROWS)
    rows = [{normalized(cell).strip("\"'") for cell in re.split("[,;|\t]", line)} for line in head]
    return next((name for cells in rows for name in names if name in cells), None)


def _is_header(row: Row, header: list[str] | None) -> bool:
    return header is not None and normalized(row.cells[0]) == header[0] and _names(row) == header


def _survey(file: TextFile, data: Data) -> dict[str, Any]:
    """Work out the layout from the first rows, then check all the rows against it."""
    dialect = find_dialect(file, data)
    sample = list(itertools.islice(dialect.rows(file), SAMPLE))
    if not sample:
        raise UserError(f"{file.name} is empty.")
    index, headed = (
        (0, data.header is not False) if dialect.delimiter == ONE_COLUMN else _top(file, sample, data)
    )
    top, header = sample[index], _names(sample[index]) if headed else None
    if index:
        logger.warning(
            f"{file.name}: skipped {index} row(s) above line {top.line} as a title: {sample[0].raw[:60]!r}"
        )
    usual = collections.Counter(len(row.cells) for row in sample[index:]).most_common(1)[0][0]
    width = len(top.cells) if headed else usual
    ragged = not headed and data.columns and usual > 2  # Cells beyond the chosen ones may come and go.
    strays, headers = [], 0
    for row in dialect.rows(file):
        strays += [row.line] if row.stray_quote and row.line >= top.line else []
        headers += _is_header(row, header)
        # An unquoted delimiter inside a sentence would move the rest of it into the next column.
        if row.line >= top.line and not ragged and "".join(row.cells[width:]).strip():
            raise UserError(
                f"Line {row.line} of {file.name} has {len(row.cells)} columns where {width} are "
                "expected. Put double "
                f"quotes around a cell that holds {dialect.delimiter!r}, or set data.delimiter, data.quote "
                "or data.escape."
            )
    if strays:
        logger.warning(
            f"{file.name}: in {len(strays):,} row(s) a quote is never closed, so their quotes are read as "
            f"ordinary characters (the first is line {strays[0]})."
        )
    if headers > 1:
        logger.warning(f"{file.name}: skipped {headers - 1:,} more row(s) that repeat the header.")
    given = header or [""] * width
    names = [
        name if name and name not in given[:i] and not name.isdigit() else str(i + 1)
        for i, name in enumerate(given)
    ]
    file.check_unchanged()
    return dict(dialect=dataclasses.asdict(dialect), first=top.line, header=header, names=names)


def _top(file: TextFile, sample: Sequence[Row], data: Data) -> tuple[int, bool]:
    """The index of the first row below any title, and whether it is a header."""
    columns = [normalized(column) for column in data.columns or ()]
    if named := [name for name in columns if not name.isdecimal()]:
        for index, row in enumerate(sample[:TITLE_ROWS]):
            if set(named) <= set(_names(row)):
                return index, True
        raise UserError(f"{file.name} has no header with {' and '.join(named)}. {COLUMNS_HINT}")

    first = next((index for index, row in enumerate(sample) if _filled(row) > 1), None)
    if first is None and (columns == ["1"] or says_what_it_holds(_names(sample[0]))):
        return 0, bool(data.header) or not columns
    if first is None:
        raise UserError(
            f"{file.name} has only one column. Pairs need two, separated by a tab, comma or semicolon, or by "
            f"data.delimiter. For running text, name its header. {COLUMNS_HINT}"
        )
    if data.header is False:
        return first, False

    def names(row: Row) -> list[str]:
        every = _names(row)
        return [
            name for number, name in enumerate(every, 1) if name and (str(number) in columns or not columns)
        ]

    def share_like_names(rows: Sequence[Row]) -> float:
        return sum(all(map(_is_like_a_name, names(row))) for row in rows) / max(len(rows), 1)

    def is_known(row: Row) -> bool:
        known = says_what_it_holds(_names(row)) or len(HEADINGS.intersection(names(row))) > 1
        if data.wider_headers and not known:
            known = _heads_labels(row, sample) or name_labelled_texts(_names(row))
            known = known or any(set(pair) <= set(_names(row)) for pair in REQUESTS)
        return known and not any(re.search(r"[.!?]$", name) for name in names(row))

    top, body = sample[first], sample[first + 1 :]
    doubt = f"Line {top.line} of {file.name}, {top.raw[:80]!r}, may be a header or a pair."
    others = [row for row in body if _names(row) != _names(top)]
    if is_known(top) and sum(map(is_known, others)) <= len(others) / 2:
        if data.header is None and set(names(top)) <= ALSO_WORDS and share_like_names(body) > 0.5:
            raise UserError(f"{doubt} {_HEADER_HINT}")
        return first, True
    # A known header further down stands under a title, unless it is one more row in a list of words.
    for index, row in enumerate(sample[first + 1 : TITLE_ROWS], first + 1):
        rest = [other for other in sample if other is not row and _filled(other) >= _filled(row)]
        if not is_known(row) or (
            share_like_names(rest) > 0.5 and _filled(top) >= _filled(row) and not data.header
        ):
            continue
        if data.header or all(_filled(above) < _filled(row) for above in sample[:index]):
            return index, True
        if sum(map(is_known, others)) == 1:
            raise UserError(
                f"Line {row.line} of {file.name}, {row.raw[:80]!r}, may be a header under a title, or a "
                f"pair. {_HEADER_HINT}"
            )
    if data.header:
        return first, True
    if body and all(map(_is_like_a_name, names(top))):
        words = [set(re.split(r"[\W_]+", name)) for name in names(top)]
        if "text" in names(top) or _heads_numbers(top, body):
            return first, True
        if share_like_names(body) < 0.02 or all(
            any(len(word) > 2 for word in HEADINGS & each) for each in words
        ):
            if not columns:
                raise UserError(f"{doubt} {_HEADER_HINT}")
            logger.warning(f"{doubt} It is read as a pair. {_HEADER_HINT}")
        else:
            logger.info(f"{file.name}: line {top.line}, {top.raw[:80]!r}, is read as data. {_HEADER_HINT}")
    return first, False


def _names(row: Row) -> list[str]:
    return [normalized(cell) for cell in row.cells]


def _filled(row: Row) -> int:
    return sum(map(bool, _names(row)))


def _is_like_a_name(cell: str) -> bool:
    return re.fullmatch(r"[^\W\d][\w-]*( [\w-]+){0,2}", cell) is not None


def _heads_labels(top: Row, sample: Sequence[Row]) -> bool:
    """Whether it has a name for labels, over a column of them. A list of words may hold `class` too."""
    names = _names(top)
    column = next((i for i, name in enumerate(names) if name in LABELS), None)
    if column is None or _filled(top) < 2 or not all(map(_is_like_a_name, filter(None, names))):
        return False
    others = [cells for row in sample if (cells := _names(row)) != names and len(cells) > column]
    labels = [cells[column] for cells in others]
    has_no_word_pairs = not any(all(map(_is_like_a_name, cells)) for cells in others)
    return names[column] not in labels and (has_no_word_pairs or 2 * len(set(labels)) <= len(labels))


def _heads_numbers(top: Row, body: Sequence[Row]) -> bool:
    """Whether some column, beside two of text, holds a name in this row and only numbers below it."""
    columns = [
        ["".join(row.cells[i : i + 1]).strip() for row in body] for i, name in enumerate(_names(top)) if name
    ]
    return len(columns) > 2 and any(all(map(str.isdigit, column)) for column in columns)
