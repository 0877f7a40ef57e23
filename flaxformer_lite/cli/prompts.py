"""The prompts in a file or a pipe: one to a line, or records of prompts or conversations."""

import itertools
import logging
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from flaxformer_lite.data.conversations import (
    MESSAGES,
    holds_messages,
    picture_field,
    read_tools,
    read_variables,
    read_with_pictures,
    with_system,
)
from flaxformer_lite.data.files import TextFile, open_file, warn_of_encoding
from flaxformer_lite.data.pictures import with_pictures
from flaxformer_lite.data.plan import DataFile
from flaxformer_lite.data.readers import FORMATS, format_named_by
from flaxformer_lite.data.readers.record import Record
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.survey.tables import TITLE_ROWS, column_headed, lay_out
from flaxformer_lite.errors import UserError
from flaxformer_lite.views.terminal import say

logger = logging.getLogger(__name__)

_FIELDS = (*MESSAGES, "prompt")
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_PROMPT_FIELD = re.compile(rf'"({"|".join(_FIELDS)})"\s*:')
_BARE_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)".*\]\s*$')


class Asked(NamedTuple):
    place: str
    field: str
    value: Any
    """As it was given, to be printed beside the result."""
    messages: list[dict[str, Any]] | None = None
    tools: Any = None
    variables: dict[str, Any] | None = None

    def showing(self, images: list[str] | None) -> "Asked":
        """Put pictures before the user's first message."""
        if not images:
            return self
        if any("pictures" in message for message in self.messages or ()):
            raise UserError(f"{self.place} has pictures of its own, so leave out --image.")
        messages = self.messages or [{"role": "user", "content": self.value}]
        return self._replace(messages=with_pictures(messages, images))


def read_prompts(name: str | None, encoding: str | None) -> list[Asked]:
    """Read prompts from a file or, without a name, from standard input, which may hold none."""
    if name in (None, "-"):
        file = TextFile(_standard_input(is_named=bool(name)), encoding, name="standard input")
    else:
        file = open_file(str(name), encoding)
    if (records := _records(file)) is None:
        asked = [Asked(f"Line {n} of {file.name}", "prompt", line) for n, line in enumerate(file.lines(), 1)]
        asked = asked if any(each.value.strip() for each in asked) else []
    else:
        asked = _from_records(list(records), file.name)
    if not asked and name is not None:
        raise UserError(f"{file.name} holds no prompts.")
    return asked


def _standard_input(*, is_named: bool) -> bytes:
    if sys.stdin is None or (sys.stdin.isatty() and not is_named):
        return b""
    if sys.stdin.isatty():
        say("Type one prompt to a line, then press Ctrl-D.")
    try:
        return sys.stdin.buffer.read()
    except OSError:  # Under nohup, standard input cannot be read.
        return b""


def _records(file: TextFile) -> Iterator[Record] | None:
    """Read a file's records, or return None if it is plain text."""
    plan = DataFile(key="", name=file.name, format=format_named_by(file.suffix))
    if not FORMATS[plan.format].is_text:
        return FORMATS[plan.format].read(file, plan)
    warn_of_encoding(file)
    head = list(itertools.islice(filter(str.strip, file.lines()), TITLE_ROWS))
    if plan.format == "table":
        if not (column := column_headed(file, _FIELDS)):
            raise UserError(
                f"{file.name} has no column headed prompt or messages. Plain lines go in a .txt file."
            )
        table, notes = lay_out(file, Data(columns=(column,)))
        for note in notes:
            logger.warning(note.text)
        plan = plan.replace(table=table)
    if plan.format == "text":
        opening = "".join(head)
        if not _JSON.match(opening) or (file.suffix == ".txt" and not _PROMPT_FIELD.search(opening)):
            return None
        plan = plan.replace(format="json")
    if plan.format == "json" and head and _BARE_MESSAGES.match(head[0]):
        lines = (f'{{"messages": {x}}}' if x.lstrip().startswith("[") else x for x in file.lines())
        file = TextFile("\n".join(lines).encode(), "utf-8", name=file.name)
    return FORMATS[plan.format].read(file, plan)


def _from_records(records: list[Record], name: str) -> list[Asked]:
    file = DataFile(key="", name=name, format="json")  # Pictures are looked for beside it.
    asked = [_asked(record, file) for record in records]
    if unused := dict.fromkeys(f for r in records for f in r.fields if f not in r.used and r.has(f)):
        logger.warning(f"{name}: these fields are not used: {', '.join(unused)}.")
    if answered := [each for each in asked if each.messages and each.messages[-1]["role"] == "assistant"]:
        logger.warning(
            f"{len(answered):,} conversation(s) end with the assistant's reply, and the model writes its own "
            f"in place of that. The first: {answered[0].place}."
        )
    return [each._replace(messages=_unanswered(each)) if each.messages else each for each in asked]


def _unanswered(asked: Asked) -> list[dict[str, Any]]:
    messages = list(asked.messages or ())
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise UserError(f"{asked.place} has only the assistant's turns, so there is nothing to reply to.")
    return messages


def _asked(record: Record, file: DataFile) -> Asked:
    field = next(filter(record.has, _FIELDS), "prompt")
    if record.fields.get(field) is None:
        raise UserError(
            f'{record.place} has no prompt and no messages, as in {{"prompt": "Hi"}} or '
            '{"messages": [{"role": "user", "content": "Hi"}]}.'
        )
    given = value = record.get(field)
    if field == "prompt" and not holds_messages(value):
        if not picture_field(record):
            return Asked(record.place, field, record.text(field))
        given = [{"role": "user", "content": record.text(field)}]
    messages = with_system(record, read_with_pictures(record, file, given, field))
    if not isinstance(tools := read_tools(record), list | None):
        raise UserError(f"{record.place}: tools must be a list.")
    return Asked(record.place, field, value, messages, tools, **read_variables(record))
