"""Prompts for a model to answer while it trains, each with the other fields of its record."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from flaxformer_lite.data import conversations
from flaxformer_lite.data.fields import named_columns
from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.readers import PLAIN, TABLE, Format, Source, format_of, headings, with_header
from flaxformer_lite.data.readers.record import COLUMNS_HINT, Record
from flaxformer_lite.data.readers.tables import column_headed
from flaxformer_lite.data.reading import Reading
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.text import Examples, Text, key_of, name_of
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import Notices

logger = Notices(__name__)

QUESTIONS = ("question", "problem", "instruction", "query")
"""What these hold is asked of a model. The other fields' texts are continued."""
_FIELDS = ("prompt", *headings.CONVERSATIONS, *QUESTIONS, "input", "text")
_REPLIES = {second for _, second in (*headings.ROLES, *headings.REQUESTS)} | set(headings.PREFERENCES)


class Prompts(Examples):
    """Each example has the `prompt` as it was given, whether it `asks`, and its record's `columns`.

    One that must go through a chat template also has `messages`, with any system prompt, and `tools`.
    """

    unit = "prompt"

    def texts(self, example: dict[str, Any]) -> list[str]:
        prompt = example["messages"] or example["prompt"]
        return [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]


@dataclasses.dataclass(frozen=True)
class PromptReader:
    columns: Collection[str] | None = ()
    """The other fields that are wanted, in lower case. None is all of them."""
    is_optional: bool = False
    """Whether data that holds more than prompts is read in the usual way."""

    def takes(self, sources: Sequence[Source], data: Data, like: Text | None) -> bool:
        if like or not self.is_optional:
            return like is None or isinstance(like, Prompts)
        if format_of(sources[0], data) is PLAIN or len(data.columns or ()) > 1:
            return False
        field, first = _first(sources[0], data)
        if first is None or field is None or field not in first.fields:
            return False
        if field in headings.CONVERSATIONS:
            return conversations.read_messages(first, first.get(field), field)[-1]["role"] != "assistant"
        return field in ("prompt", *QUESTIONS) and bool(data.columns or not _REPLIES & first.fields.keys())

    def read(self, sources: Sequence[Source], data: Data) -> Prompts:
        if len(data.columns or ()) > 1:
            raise UserError("This task reads prompts, so data.columns names one field: the prompt's.")
        wanted = None if self.columns is None else sorted(self.columns)
        key = key_of(sources, f"{data.reading} prompts {wanted}")
        reading = Reading([(source, *self._part(source, data)) for source in sources], data, key)
        return Prompts(name_of(sources), sources, key, reading, reading=reading)

    def _part(self, source: Source, data: Data) -> tuple[Format, Callable[[Record], Any]]:
        if (form := format_of(source, data)) is PLAIN:
            return _LINES, lambda record: self._example(record, "text")
        field, _ = _first(source, data)
        if field is None:
            raise UserError(f"{source.name} has no field of prompts: {', '.join(_FIELDS)}. {COLUMNS_HINT}")
        if form is TABLE and not data.columns:
            form = with_header([field])
        return form, lambda record: self._example(record, field)

    def _example(self, record: Record, field: str) -> dict[str, Any]:
        prompt: Any = record.get(field)
        messages = tools = None
        if field in headings.CONVERSATIONS or conversations.holds_messages(prompt):
            prompt = conversations.read_messages(record, prompt, field)
            if len(prompt) > 1 and prompt[-1]["role"] == "assistant":  # As a field, it is reported as unused.
                record.fields[f"the last reply in {field}"] = prompt.pop()
        else:
            prompt = (
                conversations.instruction(record, field) if field == "instruction" else record.text(field)
            )
            if not prompt.strip():
                raise UserError(f"{record.place}: the prompt, {field!r}, is empty.")
        if not isinstance(prompt, str) or any(map(record.has, conversations.SYSTEMS)):
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            messages, tools = conversations.with_system(record, messages), conversations.read_tools(record)
        columns = {
            str(name): value
            for name, value in (record.given or record.fields).items()
            if self.columns is None or headings.normalized(name) in self.columns
        }
        taken = set(map(headings.normalized, columns))
        record.used |= {name for name in record.fields if name in taken or name.partition(".")[0] in taken}
        return dict(prompt=prompt, messages=messages, tools=tools, asks=field in QUESTIONS, columns=columns)


def _first(source: Source, data: Data) -> tuple[str | None, Record | None]:
    """The field that holds the prompts, and the first record."""
    if (form := format_of(source, data)) is TABLE and not data.columns:
        assert isinstance(source, TextFile)
        if (column := column_headed(source, _FIELDS)) is None:
            return None, None
        data = data.model_copy(update={"columns": (column,)})
    if (first := next(iter(itertools.islice(form.read(source, data), 1)), None)) is None:
        return _FIELDS[0], None
    return next(
        iter(named_columns(first, data) or [name for name in _FIELDS if name in first.fields]), None
    ), first


def _lines(file: TextFile, data: Data) -> Iterator[Record]:
    numbered = enumerate(file.lines(), 1)
    return (Record("Line", number, file.name, {"text": line}) for number, line in numbered if line.strip())


_LINES = Format(_lines)
