"""JSON Lines."""

import json
import re
from collections.abc import Iterator
from typing import Any

from flaxformer_lite.errors import UserError
from flaxformer_lite.text.files import TextFile

SUFFIXES = (".jsonl", ".ndjson", ".json")
MAX_NESTING = 100


def read_records(file: TextFile) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and object. A nested field is named by its path, as `translation.en`."""
    for number, line in enumerate(file.lines(), 1):
        if not (line := line.lstrip("\ufeff").strip(" \t\r\x1a")):
            continue
        place = f"Line {number} of {file.name}"
        try:
            record = json.loads(line, strict=False)
            if not isinstance(record, dict):
                raise UserError(f'{place} is not an object. Each line must be one, as in {{"text": "..."}}.')
            fields = _flat(record, "", MAX_NESTING)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{place} is not valid JSON ({error.msg}, column {error.colno}). "
                "Each line must be one object."
            ) from error
        except RecursionError as error:
            raise UserError(f"{place} is nested more than {MAX_NESTING} deep.") from error
        yield number, fields


def _flat(record: dict[str, Any], prefix: str, depth: int) -> dict[str, Any]:
    if not depth:
        raise RecursionError
    fields: dict[str, Any] = {}
    for name, value in record.items():
        path = prefix + name.strip().lower()
        fields |= _flat(value, f"{path}.", depth - 1) if isinstance(value, dict) else {path: value}
    return fields


def text_field(file: TextFile, number: int, record: dict[str, Any], name: str) -> str:
    place = f"Line {number} of {file.name}"
    if name.lower() not in record:
        raise UserError(
            f"{place} has no field {name!r}; it has {', '.join(record) or 'none'}. "
            "Choose with --columns (recipe key data.columns)."
        )
    value = record[name.lower()]
    if not isinstance(value, str | None):
        raise UserError(f"{place}: the field {name!r} is not a string.")
    if re.search("[\ud800-\udfff]", value or ""):
        raise UserError(f"{place}: the field {name!r} holds half of a character (a lone \\u surrogate).")
    return (value or "").replace("\r\n", "\n")
