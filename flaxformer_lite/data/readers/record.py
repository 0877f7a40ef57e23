"""What every reader gives."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from flaxformer_lite.data.files import with_newlines
from flaxformer_lite.errors import UserError

MAX_NESTING = 100
COLUMNS_HINT = "Choose with the option columns (--columns A,B, or data.columns in a recipe)."


@dataclasses.dataclass(slots=True)
class Record:
    unit: str
    number: int
    origin: str
    """These three place it in messages, as in "Row", 3 and "a.csv"."""
    fields: dict[str, Any]
    """By name in lower case, in the order of the file.

    A nested field is named by its path: `translation.en`.
    """
    used: set[str] = dataclasses.field(default_factory=set)
    """The fields that were asked for. The others are reported, so ask only for what goes into the example."""
    given: Mapping[Any, Any] | None = None
    """The fields as they were written: in their own case, and nested."""

    @property
    def place(self) -> str:
        return f"{self.unit} {self.number} of {self.origin}"

    def get(self, name: str) -> Any:
        if name not in self.fields:
            known = ", ".join(self.fields)[:200] or "none"
            raise UserError(f"{self.place} has no field {name!r}; it has {known}. {COLUMNS_HINT}")
        self.used.add(name)
        return self.fields[name]

    def has(self, name: str) -> bool:
        """Say whether the field is there, with something in it."""
        value = self.fields.get(name)
        if isinstance(value, str):
            return bool(value.strip())
        if isinstance(value, float):
            return not math.isnan(value)  # This is how pandas leaves a cell empty.
        return value is not None and not (isinstance(value, list | tuple) and not value)

    def text(self, name: str) -> str:
        return self.checked(self.get(name), f"the field {name!r}")

    @property
    def objects(self) -> dict[str, dict[Any, Any]]:
        """Return the outermost fields that hold an object, unless it is a message."""
        found = {normalized(name): x for name, x in (self.given or {}).items() if isinstance(x, dict)}
        return {name: x for name, x in found.items() if not {"role", "content"} <= x.keys()}

    def answer(self, name: str) -> str:
        """Read a field that a model is to write. A number is spelt as in a table, and an object as JSON."""
        if name not in self.fields and name in self.objects:
            self.used.update(field for field in self.fields if field.startswith(f"{name}."))
            try:
                text = json.dumps(self.objects[name], ensure_ascii=False, allow_nan=False)
            except (TypeError, ValueError) as error:
                raise UserError(f"{self.place}: {name!r} is not JSON ({error}). Give it as text.") from error
            return self.checked(text, f"the field {name!r}")
        if type(value := self.get(name)) in (int, float):
            return str(value) if self.has(name) else ""
        return self.text(name)

    def checked(self, value: Any, what: str) -> str:
        if not isinstance(value, str | None):
            raise UserError(f"{self.place}: {what} is not a string.")
        if value and not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise UserError(f"{self.place}: {what} holds half of a character (a lone \\u surrogate).")
        return with_newlines(value or "", False)


def normalized(name: object) -> str:
    """Spell a field's name as records hold it."""
    return str(name).strip(" \t\ufeff\xa0").lower()


def make_record(unit: str, number: int, origin: str, value: Any) -> Record:
    """Make a record from a mapping, which may be nested."""
    record, shadowed = Record(unit, number, origin, {}, given=value), {}

    def add(nested: Mapping[Any, Any], prefix: str, depth: int) -> None:
        if depth > MAX_NESTING:
            raise UserError(f"{record.place} is nested more than {MAX_NESTING} deep.")
        for name, item in nested.items():
            path = prefix + str(name).strip().lower()
            if isinstance(item, dict):
                add(item, f"{path}.", depth + 1)
                continue
            if path in record.fields:  # Such as Text beside text. It is kept so that it is reported.
                shadowed[f"{path} (given twice)"] = record.fields[path]
            record.fields[path] = item

    if not isinstance(value, Mapping):
        raise UserError(f'{record.place} is not an object. Each record must be one, as in {{"text": "..."}}.')
    add(value, "", 1)
    record.fields.update(shadowed)
    return record
