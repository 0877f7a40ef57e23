"""Finding what a chat template leaves out of a conversation.

Each text has a character replaced by one that is found nowhere else, and the template runs on that. A
character that does not come out names a text that the model never sees.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from flaxformer_lite.errors import UserError
from flaxformer_lite.tokenizing.chat import Message, Template
from flaxformer_lite.tokenizing.replies import Talk, Turn, counted_replies

_WHOLE = ("arguments", "parameters")
"""Templates write these in their own words, so one counts as written if any of it is."""
_BETWEEN_TAGS = re.compile(r"(<[^<>]*>)")
"""A template may drop a part of a message, such as what stands between <think> and </think>."""


class Field(NamedTuple):
    role: str
    """Empty for the tools."""
    path: tuple[str, ...]

    def __str__(self) -> str:
        return f"`{'.'.join(self.path)}`" + (f" of {self.role} messages" if self.role else "")


def dropped_from_prompt(template: Template, messages: Sequence[Message], tools: Any) -> list[str]:
    """What the prompt for a reply lacks, of prepared messages. Earlier thinking is dropped on purpose."""
    missing = _missing(messages, tools, lambda *marked: template.write(*marked, reply=True))
    thoughts = [Field("assistant", (name,)) for name in ("content", "reasoning_content", "thinking")]
    return list(dict.fromkeys(str(field) for _, field in missing if field not in thoughts))


def dropped_in_training(
    template: Template, messages: Sequence[Message], *, tools: Any = None, first: int = 0
) -> list[str]:
    """A phrase for each thing that reaches none of the conversation's sequences."""
    replies = counted_replies(messages, first)
    used, counted = messages[: replies[-1] + 1], set(replies)

    def missing(text_of: Callable[[Turn], str]) -> list[tuple[int, Field]]:
        def write(marked: Sequence[Message], tools: Any) -> str:
            chains = Talk(template, marked, tools).chains(replies)
            return "".join(text_of(turn) for turns in chains for turn in turns)

        return _missing(*template.prepared(used, tools), write)

    if any(messages[place].get("tool_calls") for place in replies):
        for place, (_, path) in missing(lambda turn: turn.reply):
            if (
                place in counted
                and path[0] == "tool_calls"
                and path[-1] in ("tool_calls", "name", "arguments")
            ):
                raise UserError(
                    f"The model's chat template cannot write the tool_calls of message {place + 1}, so the "
                    'call would not be learnt. Tune a model whose template can, or give it "weight": 0.'
                )
    phrases = []
    if fields := sorted({str(field) for _, field in missing(lambda turn: turn.prompt + turn.reply)}):
        phrases.append(f"the model's chat template leaves out all or part of {', '.join(fields)}")
    if len(used) < len(messages):
        phrases.append("the messages after the last reply that counts are not used")
    if any(m["role"] != "assistant" and m.get("weight") for m in used):
        phrases.append("only the assistant's messages are learnt, whatever the `weight` of the others")
    return phrases


def _missing(
    messages: Sequence[Message], tools: Any, write: Callable[[Sequence[Message], Any], str]
) -> list[tuple[int, Field]]:
    """The fields that `write` drops, each with the place of its message."""

    def missing(marks: _Marks) -> list[tuple[int, Field]]:
        written = set(write(marks.messages, marks.tools))
        return [where for mark, where in marks.placed.items() if mark not in written]

    with contextlib.suppress(UserError):
        return missing(_Marks(messages, tools))
    found = []
    for field in dict.fromkeys(field for _, field in _Marks(messages, tools).placed.values()):
        with contextlib.suppress(UserError):  # A template that objects to a mark has read that field.
            found += missing(_Marks(messages, tools, only=field))
    return found


class _Marks:
    """A conversation with a mark in every text. Lengths stay, because some templates check those of ids."""

    def __init__(self, messages: Sequence[Message], tools: Any, only: Field | None = None) -> None:
        taken = set(repr((messages, tools)))
        # These are letters, which neither JSON nor Python writes as escapes.
        letters = map(chr, range(0x20000, 0x2A6D0))
        self._fresh, self._only = itertools.cycle(c for c in letters if c not in taken), only
        self.placed: dict[str, tuple[int, Field]] = {}
        self.messages = [
            {
                name: value if name == "role" else self._marked(value, place, Field(m["role"], (str(name),)))
                for name, value in m.items()
            }
            for place, m in enumerate(messages)
        ]
        self.tools = self._marked(tools, -1, Field("", ("tools",)))

    def _marked(self, value: Any, place: int, field: Field, shared: str | None = None) -> Any:
        if not shared and field.path[-1] in _WHOLE:
            shared = next(self._fresh)

        def mark() -> str:
            self.placed[character := shared or next(self._fresh)] = place, field
            return character

        def inside(name: Any, item: Any) -> Any:
            if name == "type" and (item == "function" or field.path[-1] == "parameters"):
                return item  # Templates choose by it, and need not write it.
            return self._marked(
                item, place, field if shared else Field(field.role, (*field.path, str(name))), shared
            )

        if isinstance(value, Mapping):
            return {name: inside(name, item) for name, item in value.items()}
        if isinstance(value, list):
            return [self._marked(item, place, field, shared) for item in value]
        if value is None or self._only not in (None, field):
            return value
        if not isinstance(value, str):
            return mark()
        pieces = _BETWEEN_TAGS.split(value)
        if not any(piece.strip() for piece in pieces[::2]):
            return value + mark() if value.strip() else value
        for index in range(0, len(pieces), 2):
            if text := pieces[index].rstrip():
                pieces[index] = text[:-1] + mark() + pieces[index][len(text) :]
        return "".join(pieces)
