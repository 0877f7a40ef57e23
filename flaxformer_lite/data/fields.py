"""What kind of data a source's records are, and which of their fields to read."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from flaxformer_lite.data.conversations import Conversations, Preferences, conversation, preference
from flaxformer_lite.data.corpus import Corpus
from flaxformer_lite.data.pairs import Pairs
from flaxformer_lite.data.readers import PLAIN, Source, format_of, headings
from flaxformer_lite.data.readers.record import COLUMNS_HINT, Record
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.text import Text, key_of
from flaxformer_lite.errors import UserError

logger = logging.getLogger(__name__)

_PAIRS = ("sentences", "prompts", "instructions", "labels")
_TEXTS: dict[str, Any] = {"running text": Corpus, "conversations": Conversations, "preferences": Preferences}
_CONTEXTS = ("input", "context")


@dataclasses.dataclass(frozen=True)
class _Fields:
    kind: str
    names: tuple[str, ...] = ()
    guessed: bool = False

    def read(self, record: Record) -> Any:
        if self.kind == "running text":
            text = record.get(self.names[0])
            return text if isinstance(text, Iterator) else [record.text(self.names[0])]
        if self.kind in ("conversations", "preferences"):
            return conversation(record, *self.names) if self.names else preference(record)
        first, second = self.names
        if self.guessed and first == "input" and record.fields.get("instruction"):
            raise UserError(
                f"{record.place} has an instruction, and the first record has none. Give every record that "
                "field, even if it is empty."
            )
        source, label = record.text(first), record.get(second)
        target = str(label) if self.kind == "labels" and isinstance(label, int) else record.text(second)
        if self.kind == "instructions":
            parts = [source, *(record.text(name) for name in _CONTEXTS if name in record.fields)]
            source = "\n\n".join(part.strip() for part in parts if part.strip())
        return (source, target) if self.kind == "prompts" else (source.strip(), target.strip())


def read_sources(
    sources: Sequence[Source], data: Data, *, labels: bool = False, like: Text | None = None
) -> Text:
    """The sources as one text.

    `labels` says that a classifier will read it; `like` sets the pairs' direction.
    """
    key = key_of(sources, f"{data.reading} {labels}")
    chosen = [(source, _choose(source, data, labels)) for source in sources]
    found = [(source, fields) for source, fields in chosen if fields] or [
        (sources[0], _Fields("running text"))
    ]
    first, kind = found[0][0], found[0][1].kind
    for source, fields in found:
        if fields.kind != kind:
            raise UserError(
                f"{first.name} holds {kind} and {source.name} holds {fields.kind}. A run reads one kind from "
                "one source: name only those files."
            )
    if kind == "sentences":
        models = [_choose(source, data, labels) for source in like.sources[:1]] if like else []
        found = _in_one_direction(found, [fields for fields in models if fields and fields.kind == kind])
        key += repr([fields.names for _, fields in found[:1]])

    def read() -> Iterator[Any]:
        for source, fields in found:
            yield from map(fields.read, format_of(source, data).read(source, data))

    name = sources[0].name + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")
    if kind in _PAIRS:
        return Pairs(name, sources, key, read, kind)  # type: ignore[arg-type]
    if len(sources) == 1 and format_of(first, data) is PLAIN and _has_tabbed_columns(first):
        logger.warning(
            f"{first.name} is read as running text, but its lines have columns. To train a translator on the "
            "first two, pass --columns 1,2 (data.columns in a recipe)."
        )
    return _TEXTS[kind](name, sources, key, read)


def _choose(source: Source, data: Data, labels: bool) -> _Fields | None:
    """None if it has no records."""
    if (form := format_of(source, data)) is PLAIN:
        return _Fields("running text", ("text",))
    if not (sample := list(itertools.islice(form.read(source, data), 200 if form.ordered else 1))):
        return None
    top, names = sample[0], list(sample[0].fields)
    if data.columns:
        named = tuple(_named(top, headings.normalized(column)) for column in data.columns)
        if len(named) == 2:
            return _pair(named, top, labels)
        talks = named[0] in headings.CONVERSATIONS or isinstance(top.get(named[0]), list)
        return _Fields("conversations" if talks else "running text", named)

    talk, roles = [name for name in headings.CONVERSATIONS if name in names], headings.roles_in(names)
    label = [name for name in headings.LABELS if name in names]
    known = [name for name in names if name.rpartition(".")[2] in headings.HEADINGS]
    texts = [name for name in ("text", "sentence") if name in names]
    if label and texts and (labels or form.ordered):
        return _Fields("labels", (texts[0], label[0]))
    if "text" in names and not (form.ordered and (roles or len(known) > 1)):
        if other := talk[:1] or roles or (label and ("text", label[0])):
            logger.warning(
                f"{source.name} is read as running text, from its field 'text'. For its other fields, pass "
                f"--columns {','.join(other)} (data.columns in a recipe)."
            )
        return _Fields("running text", ("text",))
    if all(name in names for name in headings.PREFERENCES):
        return _Fields("preferences")
    if talk or roles:
        found = _Fields("conversations", (talk[0],)) if talk else _pair(roles or (), top, labels)
        return dataclasses.replace(found, guessed=True)
    if form.ordered and len(names) > 2:  # Leave out columns of numbers, and empty ones.
        worded = [
            name for name in names if any(re.search(r"[^\W\d]", record.fields[name]) for record in sample)
        ]
        known = worded if len(worded) == 2 or len(known) != 2 else known
    elif form.ordered:
        known = names
    if len(known) != 2:
        what = f"{len(names)} columns" if form.ordered else "no field 'text'"
        raise UserError(f"{top.place} has {what}; it has {', '.join(names)[:200] or 'none'}. {COLUMNS_HINT}")
    if not known[0].isdigit():
        logger.info(f"{source.name}: the source is {known[0]!r} and the target is {known[1]!r}.")
    return _pair(tuple(known), top, labels)


def _named(record: Record, column: str) -> str:
    names = list(record.fields)
    if column in names or not column.isdecimal():
        return column
    if len(column) > 6 or not 1 <= int(column) <= len(names):
        raise UserError(f"{record.place} has {len(names)} columns, counted from 1, so no column {column}.")
    return names[int(column) - 1]


def _pair(names: tuple[str, ...], record: Record, labels: bool) -> _Fields:
    if labels or (names[1] in headings.LABELS and isinstance(record.get(names[1]), int)):
        return _Fields("labels", names)
    if names[0] == "instruction":
        return _Fields("instructions", names)
    return _Fields("prompts" if names == ("prompt", "completion") else "sentences", names)


def _in_one_direction(
    found: list[tuple[Source, _Fields]], models: list[_Fields]
) -> list[tuple[Source, _Fields]]:
    """A language that is the source in the first file to name it is the source in all."""
    sides: dict[str, int] = {}

    def aligned(fields: _Fields) -> _Fields:
        meanings = [None if name.isdigit() else headings.meaning(name) for name in fields.names]
        swap = any(name and sides.get(name, side) != side for side, name in enumerate(meanings))
        for side, name in enumerate(meanings[::-1] if swap else meanings):
            if name:
                sides.setdefault(name, side)
        return _Fields(fields.kind, fields.names[::-1]) if swap else fields

    for fields in models:
        aligned(fields)
    return [(source, aligned(fields)) for source, fields in found]


def _has_tabbed_columns(source: Any) -> bool:
    lines = [line.strip() for line in next(source.chunks()).split("\n")[:200] if line.strip()]
    return len(lines) > 1 and sum("\t" in line for line in lines) >= 0.9 * len(lines)
