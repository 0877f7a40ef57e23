"""JSON Lines, or one JSON array of objects. Both are read as a stream."""

import itertools
import json
import re
from collections.abc import Iterator

from flaxformer_lite.data.files import CHUNK, MAX_LINE, TextFile
from flaxformer_lite.data.plan import DataFile
from flaxformer_lite.data.readers.record import MAX_NESTING, Record, make_record
from flaxformer_lite.errors import UserError

_DECODER = json.JSONDecoder(strict=False)
_BLANK = " \t\r\n\x1a\ufeff"
_BLANKS = re.compile(f"[{_BLANK}]*")


def read(file: TextFile, entry: DataFile) -> Iterator[Record]:
    first = next((text[0] for chunk in file.chunks() if (text := chunk.lstrip(_BLANK))), "")
    return _array(file) if first == "[" else _lines(file)


def _lines(file: TextFile) -> Iterator[Record]:
    for number, line in enumerate(file.lines(), 1):
        if line := line.strip(_BLANK):
            try:
                value = _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                _refuse_one_object(file)
                raise _invalid(file, number, error) from error
            yield make_record("Line", number, file.name, value)


def _refuse_one_object(file: TextFile) -> None:
    """Name the cause where a file is valid JSON of another shape, as SQuAD's are."""
    text = "".join(itertools.islice(file.chunks(), MAX_LINE // CHUNK)).lstrip(_BLANK)
    try:
        value, end = _DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        return
    if isinstance(value, dict) and "\n" in text[:end]:
        what = "objects of several lines each" if text[end:].strip(_BLANK) else "one nested object"
        raise UserError(
            f"{file.name} holds {what}, with the keys {', '.join(value)[:200]}. Save its records with one on "
            "each line, or as one array."
        )


def _array(file: TextFile) -> Iterator[Record]:
    chunks, text, start, line = file.chunks(), "", 0, 1

    def read_on() -> bool:
        """Double what is left, so that a long record is not parsed again for every chunk."""
        nonlocal text, start
        text, start, before = text[start:], 0, len(text) - start
        while len(text) <= 2 * before and (chunk := next(chunks, None)) is not None:
            text += chunk
        return len(text) > before

    def advance(end: int) -> None:
        nonlocal start, line
        start, line = end, line + text.count("\n", start, end)

    def peek() -> str:
        """Return the next character that is not blank, or nothing at the end."""
        while True:
            advance(_BLANKS.match(text, start).end())  # type: ignore[union-attr]
            if start < len(text) or not read_on():
                return text[start : start + 1]

    while peek() in ("[", ","):
        advance(start + 1)
        while peek() != "]":
            try:
                value, end = _DECODER.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                lines = text.count("\n", start, getattr(error, "pos", start))
                if isinstance(error, json.JSONDecodeError) and len(text) - start <= MAX_LINE and read_on():
                    continue
                raise _invalid(file, line + lines, error) from error
            yield make_record("Line", line, file.name, value)
            advance(end)
            break
    closed = peek() == "]"
    advance(start + closed)
    if not closed or peek():
        raise UserError(
            f"Line {line} of {file.name} is not valid JSON: the array is cut short, or lacks a comma."
        )


def _invalid(file: TextFile, line: int, error: Exception) -> UserError:
    place = f"Line {line} of {file.name}"
    if isinstance(error, json.JSONDecodeError):
        return UserError(
            f"{place} is not valid JSON ({error.msg}). "
            "The file must have one object on each line, or one array of them."
        )
    if isinstance(error, RecursionError):
        return UserError(f"{place} is nested more than {MAX_NESTING} deep.")
    return UserError(f"{place} holds a number with thousands of digits. Put quotes around it.")
