"""What kind of data a source's records are, and which of their fields to read."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from flaxformer_lite.data import conversations
from flaxformer_lite.data.conversations import Conversations, Preferences
from flaxformer_lite.data.corpus import Corpus
from flaxformer_lite.data.labels import labelled_fields, read_label
from flaxformer_lite.data.pairs import Pairs
from flaxformer_lite.data.readers import PLAIN, Source, format_of, headings
from flaxformer_lite.data.readers.record import COLUMNS_HINT, Record
from flaxformer_lite.data.reading import Reading
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.text import Text, key_of, name_of
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import Notices, remembered

logger = Notices(__name__)

_PAIRS = ("sentences", "prompts", "instructions", "labels")
_TEXTS: dict[str, Any] = {"running text": Corpus, "conversations": Conversations, "preferences": Preferences}
_EXCHANGES = (("question", "answer"), ("input", "output"))
"""These train a translator, unless their records show that they are turns of a conversation."""


@dataclasses.dataclass(frozen=True)
class Fields:
    kind: str
    names: tuple[str, ...] = ()
    guessed: bool = False
    hint: str = ""
    """What to say if other fields are left unused."""

    def read(self, record: Record) -> Any:
        if self.kind == "running text":
            text = record.get(self.names[0])
            return text if isinstance(text, Iterator) else [record.text(self.names[0])]
        if self.kind == "preferences":
            return conversations.preference(record)
        if self.kind == "labels":
            texts = tuple(record.text(name).strip() for name in self.names[:-1])
            return texts if len(texts) > 1 else texts[0], read_label(record, self.names[-1])
        if len(self.names) == 1:
            return conversations.conversation(record, *self.names)
        first, second = self.names
        if self.guessed and first == "input" and record.has("instruction"):
            raise UserError(
                f"{record.place} has an instruction, and the first record has none. Give every record that "
                "field, even if it is empty."
            )
        if self.kind == "conversations":
            return conversations.exchange(record, first, second)
        read_source = conversations.instruction if self.kind == "instructions" else Record.text
        source, target = read_source(record, first), record.text(second)
        return (source, target) if self.kind == "prompts" else (source.strip(), target.strip())

    @property
    def may_talk(self) -> bool:
        return self.kind in ("prompts", "instructions") or (
            self.kind == "sentences" and self.names in _EXCHANGES
        )

    def talks(self, record: Record) -> bool:
        """Whether the record holds more than a pair of texts can."""
        more = (
            *conversations.SYSTEMS,
            "history",
            "tools",
            *conversations.CONTEXTS * (self.kind == "prompts"),
        )
        return any(conversations.holds_messages(record.fields.get(name)) for name in self.names) or (
            self.guessed and any(record.has(name) and str(record.fields[name]) != "[]" for name in more)
        )


Choose = Callable[[Source, Data, bool], Fields | None]


def read_sources(
    sources: Sequence[Source],
    data: Data,
    *,
    labels: bool = False,
    like: Text | None = None,
    choose: Choose | None = None,
) -> Text:
    """The sources as one text.

    `labels` says that a classifier will read it. `like` is the training text, which sets the kind and
    the direction of pairs.
    """
    choose = choose or choose_fields
    chosen = [(source, choose(source, data, labels)) for source in sources]
    found = [(source, fields) for source, fields in chosen if fields] or [
        (sources[0], Fields("running text"))
    ]
    if any(fields.may_talk for _, fields in found) and (
        isinstance(like, Conversations) if like else any(_talks(*each, data) for each in found)
    ):
        found = [(s, dataclasses.replace(f, kind="conversations") if f.may_talk else f) for s, f in found]
    first, kind = found[0][0], found[0][1].kind
    for source, fields in found:
        if fields.kind != kind:
            raise UserError(
                f"{first.name} holds {kind} and {source.name} holds {fields.kind}. A run reads one kind from "
                "one source: name only those files."
            )
    if kind == "sentences":
        models = [choose(source, data, labels) for source in like.sources[:1]] if like else []
        found = _in_one_direction(found, [fields for fields in models if fields and fields.kind == kind])

    name, key = name_of(sources), key_of(sources, f"{data.reading} {[fields for _, fields in found]}")
    parts = [(source, format_of(source, data), fields.read) for source, fields in found]
    reading = Reading(parts, data, key, found[0][1].hint)
    if kind in _PAIRS:
        return Pairs(name, sources, key, reading, kind, reading=reading)  # type: ignore[arg-type]
    if len(sources) == 1 and format_of(first, data) is PLAIN and _has_tabbed_columns(first):
        logger.warning(
            f"{first.name} is read as running text, but its lines have columns. To train a translator on the "
            "first two, pass --columns 1,2 (data.columns in a recipe)."
        )
    return _TEXTS[kind](name, sources, key, reading, reading=reading)


def _talks(source: Source, fields: Fields, data: Data) -> bool:
    """Every record is looked at: often only a few have a system prompt."""

    def look() -> bool:
        found = any(map(fields.talks, format_of(source, data).read(source, data)))
        source.check_unchanged()
        return found

    if not fields.may_talk:
        return fields.kind == "conversations"
    return remembered(key_of([source], f"talks {data.reading} {fields}"), look)


def choose_fields(source: Source, data: Data, labels: bool) -> Fields | None:
    """None if it has no records."""
    if (form := format_of(source, data)) is PLAIN:
        return Fields("running text", ("text",))
    if not (sample := list(itertools.islice(form.read(source, data), 200 if form.ordered else 20))):
        return None
    top, names = sample[0], list(sample[0].fields)
    if data.columns:
        named = named_columns(top, data)
        if len(named) > 1:
            return _pair(named, labels or len(named) > 2 or named[1] in headings.LABELS)
        talks = named[0] in headings.CONVERSATIONS or conversations.holds_messages(top.get(named[0]))
        return Fields("conversations" if talks else "running text", named)
    if labelled := labelled_fields(sample, needed=labels, ordered=form.ordered):
        return Fields("labels", labelled)

    talk = [name for name in headings.CONVERSATIONS if name in names]
    requests = [pair for pair in headings.REQUESTS if set(pair) <= set(names)]
    roles = headings.roles_in(names)
    if requests and roles in (None, *_EXCHANGES):
        roles = requests[0]
    known = [name for name in names if name.rpartition(".")[2] in headings.HEADINGS]
    if "text" in names and not (form.ordered and (roles or len(known) > 1)):
        label = [name for name in headings.LABELS if name in names]
        other = talk[:1] or roles or (label and ("text", label[0]))
        hint = f"To read more than running text, pass --columns {','.join(other)} (data.columns in a recipe)."
        return Fields("running text", ("text",), hint=hint if other else "")
    if all(name in names for name in headings.PREFERENCES):
        return Fields("preferences")
    if talk or roles:
        found = Fields("conversations", (talk[0],)) if talk else _pair(roles or (), labels)
        return dataclasses.replace(found, guessed=True)
    known = two_columns(sample, known) if form.ordered else known
    if len(known) != 2:
        what = f"{len(names)} columns" if form.ordered else "no field 'text'"
        raise UserError(f"{top.place} has {what}; it has {', '.join(names)[:200] or 'none'}. {COLUMNS_HINT}")
    if not known[0].isdigit():
        logger.info(f"{source.name}: the source is {known[0]!r} and the target is {known[1]!r}.")
    return _pair(tuple(known), labels)


def two_columns(sample: Sequence[Record], known: list[str]) -> list[str]:
    """A table's columns, without those of numbers and the empty ones. There may well be more than two."""
    if len(names := list(sample[0].fields)) <= 2:
        return names
    worded = [name for name in names if any(re.search(r"[^\W\d]", record.fields[name]) for record in sample)]
    return worded if len(worded) == 2 or len(known) != 2 else known


def named_columns(record: Record, data: Data) -> tuple[str, ...]:
    return tuple(_named(record, headings.normalized(column)) for column in data.columns or ())


def _named(record: Record, column: str) -> str:
    names = list(record.fields)
    if column in names or not column.isdecimal():
        return column
    if len(column) > 6 or not 1 <= int(column) <= len(names):
        raise UserError(f"{record.place} has {len(names)} columns, counted from 1, so no column {column}.")
    return names[int(column) - 1]


def _pair(names: tuple[str, ...], labels: bool) -> Fields:
    if labels:
        return Fields("labels", names)
    if names[0] == "instruction" or names in headings.REQUESTS:
        return Fields("instructions", names)
    return Fields("prompts" if names == ("prompt", "completion") else "sentences", names)


def _in_one_direction(
    found: list[tuple[Source, Fields]], models: list[Fields]
) -> list[tuple[Source, Fields]]:
    """A language that is the source in the first file to name it is the source in all."""
    sides: dict[str, int] = {}

    def aligned(fields: Fields) -> Fields:
        meanings = [None if name.isdigit() else headings.meaning(name) for name in fields.names]
        swap = any(name and sides.get(name, side) != side for side, name in enumerate(meanings))
        for side, name in enumerate(meanings[::-1] if swap else meanings):
            if name:
                sides.setdefault(name, side)
        return dataclasses.replace(fields, names=fields.names[::-1]) if swap else fields

    for fields in models:
        aligned(fields)
    return [(source, aligned(fields)) for source, fields in found]


def _has_tabbed_columns(source: Any) -> bool:
    lines = [line.strip() for line in next(source.chunks()).split("\n")[:200] if line.strip()]
    return len(lines) > 1 and sum("\t" in line for line in lines) >= 0.9 * len(lines)
