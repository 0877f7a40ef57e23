"""Finding what a chat template leaves out of a conversation.

Each text has a character replaced by one that is found nowhere else, and the template runs on that. A
character that does not come out names a text that the model never sees.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from flaxformer_lite.errors import UserError
from flaxformer_lite.tokenizing import thoughts
from flaxformer_lite.tokenizing.chat import Message, Template
from flaxformer_lite.tokenizing.replies import Talk, Turn, counted_replies

_WHOLE = ("arguments", "parameters")
"""Templates write these in their own words, so one counts as written if any of it is."""
_BETWEEN_TAGS = re.compile(r"(<\|channel>thought|<[^<>]*>|\[/?THINK\])")
"""A template may drop a part of a message, such as what stands between <think> and </think>."""


class Field(NamedTuple):
    role: str
    """Empty for the tools."""
    path: tuple[str, ...]

    def __str__(self) -> str:
        return f"`{'.'.join(self.path)}`" + (f" of {self.role} messages" if self.role else "")


class Dropped(NamedTuple):
    essential: list[str]
    """The fields without which a conversation means something else."""
    phrases: list[str]
    """A phrase for everything that is left out, including ids and other metadata."""
    advice: str = ""

    @property
    def refusal(self) -> str:
        return (
            f"The model's chat template leaves out all or part of {', '.join(self.essential)}.{self.advice}"
        )


def dropped_from_prompt(template: Template, messages: Sequence[Message], tools: Any) -> Dropped:
    """Find what the prompt for a reply lacks, of prepared messages."""
    return _judged(_missing(messages, tools, lambda *marked: template.write(*marked, reply=True)), ())


def dropped_in_training(
    template: Template, messages: Sequence[Message], *, tools: Any = None, first: int = 0
) -> Dropped:
    """Find what reaches none of a conversation's sequences, and what of a counted reply is not learnt."""
    replies = counted_replies(messages, first)
    used, counted = messages[: replies[-1] + 1], set(replies)

    def missing(text_of: Callable[[Turn], str]) -> list[tuple[int, Field]]:
        def write(marked: Sequence[Message], tools: Any) -> str:
            chains = Talk(template, marked, tools).chains(replies)
            return "".join(text_of(turn) for turns in chains for turn in turns)

        return _missing(*template.prepared(used, tools), write)

    found = missing(lambda turn: turn.prompt + turn.reply)
    if any(messages[place].get("tool_calls") or has_reasoning(messages[place]) for place in replies):
        # These may show in a later prompt, or after the end token, and still not be learnt.
        found += [(i, f) for i, f in missing(lambda turn: turn.reply) if i in counted and _is_essential(f)]
    dropped = _judged(found, counted)
    if len(used) < len(messages):
        dropped.phrases.append("the messages after the last reply that counts are not used")
    if any(m["role"] != "assistant" and m.get("weight") for m in used):
        dropped.phrases.append(
            "only the assistant's messages are learnt, whatever the `weight` of the others"
        )
    if dropped.essential and any(has_reasoning(messages[place]) for place in replies):
        if switch := template.reasoning_switch:
            return dropped._replace(advice=f" To learn the reasoning, set train.variables={switch}=true.")
        if any(field.path[0] in thoughts.FIELDS for _, field in found):
            return dropped._replace(advice=" Reasoning may go into `content`, between <think> and </think>.")
    return dropped


def has_reasoning(message: Message) -> bool:
    inline, _ = thoughts.split_thought(message["content"])
    return message["role"] == "assistant" and any([inline.strip(), *map(message.get, thoughts.FIELDS)])


def _judged(missing: Sequence[tuple[int, Field]], counted: Collection[int]) -> Dropped:
    """Sort the missing fields. Templates drop the reasoning of replies that are not `counted` on purpose."""
    earlier = [Field("assistant", (name,)) for name in ("content", *thoughts.FIELDS)]
    fields = sorted({field for place, field in missing if place in counted or field not in earlier})
    phrase = f"the model's chat template leaves out all or part of {', '.join(map(str, fields))}"
    return Dropped([str(field) for field in fields if _is_essential(field)], [phrase] if fields else [])


def _is_essential(field: Field) -> bool:
    if field.path[0] in ("tools", "tool_calls"):
        return field.path[-1] in ("tools", "tool_calls", "name", "arguments")
    return field.path[0] in ("content", *thoughts.FIELDS)


def _missing(
    messages: Sequence[Message], tools: Any, write: Callable[[Sequence[Message], Any], str]
) -> list[tuple[int, Field]]:
    """List the fields that `write` drops, each with the place of its message."""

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
