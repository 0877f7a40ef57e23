"""Finding what kind of data some files hold, and which of their fields fills each role."""

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from flaxformer_lite.data import conversations, kinds, sound
from flaxformer_lite.data.files import TextFile, encoding_notice
from flaxformer_lite.data.kinds import Kind
from flaxformer_lite.data.locations import Content
from flaxformer_lite.data.plan import DataFile, Note
from flaxformer_lite.data.readers import FORMATS
from flaxformer_lite.data.readers.record import COLUMNS_HINT, Record, normalized
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.survey import headings
from flaxformer_lite.data.survey.context import Context
from flaxformer_lite.data.survey.labels import holds_labels, labelled_fields
from flaxformer_lite.data.survey.tables import column_headed, lay_out
from flaxformer_lite.data.survey.tagged import as_conll, class_names, tagged_fields
from flaxformer_lite.data.tags import renamed
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.storage.cache import remembered

_PROMPTS = ("prompt", *headings.CONVERSATIONS, *conversations.QUESTIONS, "input", "text")
_EXCHANGES = (("question", "answer"), ("input", "output"))
"""These train a translator, unless their records show that they are turns of a conversation."""


class Described(NamedTuple):
    file: DataFile
    kind: Kind | None
    """None if it has no records."""


class Sample(NamedTuple):
    """A file's first records, and the layout that gave them."""

    file: DataFile
    records: list[Record]
    notes: list[Note]

    @property
    def names(self) -> list[str]:
        return list(self.records[0].fields)

    def read_as(self, kind: Kind, context: Context, **columns: str) -> Described:
        context.notes.extend(self.notes)
        return Described(self.file.replace(columns=columns), kind if self.records else None)


def describe(file: DataFile, content: Content, context: Context, wanted: Sequence[Kind]) -> Described:
    """Find one file's encoding, layout, kind and columns."""
    data = context.data
    if file.format == "picture":
        return Described(file, kinds.PICTURES)
    file = with_encoding(file, content, context)
    if not (context.wanted.fields and file.format == "table") and (laid := as_conll(file, content, context)):
        file = laid
    elif file.format == "conll" and not data.verbatim:
        return Described(file.replace(format="lines"), None)  # It is empty.
    elif file.format == "conll" or (file.format == "text" and len(data.columns or ()) > 1):
        file = file.replace(format="text" if file.format == "conll" else "table")
    top = _tabbed_top(content) if file.format == "text" and not data.verbatim else None
    if top and len(top) > 1 and top & {*headings.HEADINGS, *headings.LABELS}:  # As a spreadsheet saves it.
        file = file.replace(format="table")
    context = _with_trained_columns(file, content, context)
    data = context.data
    if fields := context.wanted.fields:
        if data.columns:
            raise UserError(f"This task reads the fields {', '.join(fields)}, so data.columns has no use.")
        columns = {name: normalized(name) for name in fields}
        sample = sample_of(file, content, data, fields)
        context.notes.extend(sample.notes)
        return Described(sample.file.replace(columns=columns), kinds.RECORDS)
    if file.format == "conll":
        return _tagged(sample_of(file, content, data), content, context, [kinds.TAGGED]) or Described(
            file, None
        )
    if kinds.PROMPTS in wanted and (found := _prompts(file, content, context, is_needed=len(wanted) == 1)):
        return found
    if kinds.TRIPLETS in wanted and (found := _triplets(file, content, context)):
        return found
    if file.format == "text":
        if top:
            raise UserError(
                f"The lines of {content.name} have columns. Name those to read, as in --columns 1,2 "
                "(data.columns in a recipe). To read it as running text, set data.verbatim=true."
            )
        return Described(file.replace(columns={"text": "text"}), kinds.TEXT)
    if not (sample := sample_of(file, content, data)).records:
        return sample.read_as(kinds.TEXT, context)
    found = _speech(sample, context, wanted) or _tagged(sample, content, context, wanted)
    return found or _by_fields(sample, context, wanted)


def describe_all(files: Sequence[DataFile], context: Context) -> tuple[Kind, list[DataFile]]:
    """Describe the files of one source. Those for training come first, and set the kind of the others."""
    found: list[Described] = []
    kind: Kind | None = None
    for file in files:
        wanted = [kind] if kind and file.split != "train" else context.wanted.kinds
        if file.aligned_with or any(file.key == each.file.aligned_with for each in found[-1:]):
            found.append(_aligned(file, context, wanted))
        else:
            found.append(describe(file, context.locations[file.key].content, context, wanted))
        kind = kind or found[-1].kind
    trained = [each for each in found if each.file.split == files[0].split]
    if shown := next((each for each in found if _shows_pictures(each, context)), None):
        if shown.kind not in kinds.TWO_TEXTS:
            raise UserError(
                f"{shown.file.name} holds pictures, and is read as {shown.kind and shown.kind.name}. "
                f"{conversations.ONLY_CHAT} To do without them, remove their field."
            )
        found = [x._replace(kind=kinds.CONVERSATIONS) if x.kind in kinds.TWO_TEXTS else x for x in found]
    elif any(map(_may_talk, found)) and any(_talks(each, context) for each in trained):
        found = [each._replace(kind=kinds.CONVERSATIONS) if _may_talk(each) else each for each in found]
    if not (holding := [each for each in found if each.kind]):
        raise UserError(f"{files[0].name} is empty.")
    first, kind = holding[0]
    assert kind is not None
    for file, other in holding:
        is_close = file.split != first.split and kind in kinds.TWO_TEXTS and other in kinds.TWO_TEXTS
        if other and other is not kind and not is_close:
            raise UserError(
                f"{first.name} holds {kind.name} and {file.name} holds {other.name}. The training and "
                "validation files of one source must be of one kind: name only those files."
            )
    described = [each.file for each in found]
    return kind, _in_one_direction(described) if kind is kinds.PAIRS else described


def with_encoding(file: DataFile, content: Content, context: Context) -> DataFile:
    if not (isinstance(content, TextFile) and FORMATS[file.format].is_text):
        return file
    content.encoding = content.find_encoding(context.data.encoding)
    if notice := encoding_notice(file.name, content.encoding, context.data.encoding):
        context.warn(notice)
    return file.replace(encoding=content.encoding)


def sample_of(file: DataFile, content: Content, data: Data, header: Sequence[str] = ()) -> Sample:
    """Read a file's first records. A table's header is the row that holds the names in `header`, if any."""
    notes: list[Note] = []
    if file.format == "table":
        assert isinstance(content, TextFile)
        table, notes = lay_out(
            content, data.model_copy(update={"columns": tuple(header)}) if header else data
        )
        file = file.replace(table=table)
    count = 200 if file.table else 20
    return Sample(file, list(itertools.islice(FORMATS[file.format].read(content, file), count)), notes)


def _with_trained_columns(file: DataFile, content: Content, context: Context) -> Context:
    """Read a file by the columns that the model was trained on, if it has them and the user names none."""
    columns = context.wanted.columns
    if not columns or context.data.columns or context.wanted.fields or not FORMATS[file.format].has_fields:
        return context
    data = context.data.model_copy(update={"columns": columns})
    try:
        sample = sample_of(file, content, data)
    except UserError:
        return context
    has_them = sample.records and set(map(normalized, columns)) <= {*sample.names, *sample.records[0].objects}
    return dataclasses.replace(context, data=data) if has_them else context


def _aligned(file: DataFile, context: Context, wanted: Sequence[Kind]) -> Described:
    flag = argument("data" if file.split == "train" else "valid_data")
    if list(wanted) == [kinds.PROMPTS]:
        raise UserError(f"This task reads prompts. Give them with {flag}.")
    if fields := context.wanted.fields:
        raise UserError(f"This task reads the fields {', '.join(fields)}. Give records with {flag}.")
    file = with_encoding(file, context.locations[file.key].content, context)
    kind = kinds.LABELS if kinds.LABELS in wanted[:1] else kinds.PAIRS
    roles = ("text", "label") if kind is kinds.LABELS else ("source", "target")
    return Described(file.replace(columns=dict(zip(roles, ("source", "target"), strict=True))), kind)


def _speech(sample: Sample, context: Context, wanted: Sequence[Kind]) -> Described | None:
    """Read the file as recordings with their transcripts, or return None if it is something else."""
    top, is_needed = sample.records[0], kinds.SPEECH in wanted
    if named := _named_columns(top, context.data):
        if is_needed and len(named) != 2:
            raise UserError(
                "For speech, data.columns names two fields: the recording's, and then the text's."
            )
        return sample.read_as(kinds.SPEECH, context, audio=named[0], text=named[1]) if is_needed else None

    def is_sound(name: str, value: object) -> bool:
        is_known = is_needed and name.partition(".")[0] in headings.RECORDINGS
        is_named = isinstance(value, str | os.PathLike) and str(value).strip().lower().endswith(
            sound.SUFFIXES
        )
        return is_known or (is_named and (is_needed or name.partition(".")[0] in headings.RECORDINGS))

    found = [
        re.sub(r"\.(bytes|array|path|sampling_rate)$", "", x) for x, y in top.fields.items() if is_sound(x, y)
    ]
    if not found:
        return None
    # Beside the sound itself, a path often says where it once lay.
    audio = min(found, key=lambda name: (name not in top.objects, not is_sound("", top.fields.get(name))))
    others = [name for name in top.fields if name not in found and not name.startswith(f"{audio}.")]
    texts = [name for name in headings.TRANSCRIPTS if name in others] or (others if is_needed else [])
    if texts and (texts[0] in headings.TRANSCRIPTS or len(texts) == 1):
        return sample.read_as(kinds.SPEECH, context, audio=audio, text=texts[0])
    if is_needed:
        raise UserError(
            f"{top.place} has {', '.join(top.fields)[:200]}. Name the recording's field and then the text's. "
            f"{COLUMNS_HINT}"
        )
    return None


def _tagged(sample: Sample, content: Content, context: Context, wanted: Sequence[Kind]) -> Described | None:
    """Read the file as words with their tags, or return None if it is something else and may be."""
    if not sample.records:
        return None
    named = _named_columns(sample.records[0], context.data)
    if not (fields := tagged_fields(sample.records, named, is_needed=kinds.TAGGED in wanted)):
        return None
    file, kind = sample.read_as(kinds.TAGGED, context, tokens=fields[0], tags=fields[1])
    known, said = dict(context.wanted.label_names), context.data.label_names
    numbered = {number: renamed(tag, known | said) for number, tag in class_names(file, content).items()}
    return Described(file.replace(label_names=known | numbered | said), kind)


def _by_fields(sample: Sample, context: Context, wanted: Sequence[Kind]) -> Described:
    top, names, needs_labels = sample.records[0], sample.names, kinds.LABELS in wanted[:1]

    def pair(fields: Sequence[str], is_labelled: bool = needs_labels) -> Described:
        if is_labelled:
            roles = ("text", "text_pair", "label") if len(fields) > 2 else ("text", "label")
            return sample.read_as(kinds.LABELS, context, **dict(zip(roles, fields, strict=True)))
        kind = kinds.COMPLETIONS if tuple(fields) == ("prompt", "completion") else kinds.PAIRS
        is_instruction = fields[0] == "instruction" or tuple(fields) in headings.REQUESTS
        return sample.read_as(
            kinds.INSTRUCTIONS if is_instruction else kind, context, source=fields[0], target=fields[1]
        )

    if named := _named_columns(top, context.data):
        if len(named) > 1:
            is_labelled = named[1] in headings.LABELS or (
                not wanted and (named[1] in headings.SCORES or holds_labels(sample.records, *named[1::-1]))
            )
            return pair(named, needs_labels or len(named) > 2 or is_labelled)
        if named[0] in headings.CONVERSATIONS or conversations.holds_messages(top.get(named[0])):
            return sample.read_as(kinds.CONVERSATIONS, context, messages=named[0])
        return sample.read_as(kinds.TEXT, context, text=named[0])
    if labelled := labelled_fields(sample.records, needed=needs_labels, is_table=bool(sample.file.table)):
        return pair(labelled, True)

    names = names if "text" in names else [*names, *_json_replies(top)]
    talk, roles = [name for name in headings.CONVERSATIONS if name in names], headings.roles_in(names)
    if roles in (None, *_EXCHANGES):
        roles = next((fields for fields in headings.REQUESTS if set(fields) <= set(names)), roles)
    known = [name for name in names if name.rpartition(".")[2] in headings.HEADINGS]
    is_preference = all(name in names for name in headings.PREFERENCES)
    if "text" in names and not (is_preference or talk or (roles and _repeats(sample, roles[1]))):
        partners = [
            name
            for name in names
            if name in headings.ANSWERS | headings.LANGUAGES and _holds_text(sample, name)
        ]
        partners += [name for name in names if name in headings.SCORES and len(names) == 2 and not wanted]
        if not partners or list(wanted) == [kinds.TEXT]:
            return sample.read_as(kinds.TEXT, context, text="text")
        if len(partners) == 1 and not roles and kinds.PAIRS in wanted[:1]:
            return pair(("text", *partners))
        both = ",".join(roles or ("text", partners[0]))
        raise UserError(
            f"{top.place} has {', '.join(names)[:200]}. Is the text to be learnt alone (--columns text), or "
            f"one field from another (--columns {both})? In a recipe, that is data.columns."
        )
    if is_preference:
        return sample.read_as(kinds.PREFERENCES, context)
    if talk:
        return sample.read_as(kinds.CONVERSATIONS, context, messages=talk[0])
    if roles:
        return pair(roles)
    if len(known := _two_columns(sample, known) if sample.file.table else known) != 2:
        what = f"{len(names)} columns" if sample.file.table else "no field 'text'"
        raise UserError(f"{top.place} has {what}; it has {', '.join(names)[:200] or 'none'}. {COLUMNS_HINT}")
    for text, label in (known, known[::-1]) if needs_labels or not wanted else ():
        if holds_labels(sample.records, label, text):
            return pair((text, label), True)
    if not known[0].isdigit():
        context.tell(f"{sample.file.name}: the source is {known[0]!r} and the target is {known[1]!r}.")
    return pair(known)


def _json_replies(record: Record) -> list[str]:
    """Name the replies that are objects, for a model to write as JSON. `{"text": ...}` only wraps a text."""
    objects = record.objects
    return [name for name in ("completion", "output") if name in objects and list(objects[name]) != ["text"]]


def _holds_text(sample: Sample, field: str) -> bool:
    return any(record.has(field) and isinstance(record.fields[field], str) for record in sample.records)


def _repeats(sample: Sample, field: str) -> bool:
    """Say whether `text` only writes out the other fields, as Alpaca's does."""
    return all(str(r.fields.get(field) or "").strip() in str(r.fields.get("text")) for r in sample.records)


def _two_columns(sample: Sample, known: list[str]) -> list[str]:
    """Name a table's columns, without those of numbers and the empty ones.

    There may well be more than two.
    """
    if len(names := sample.names) <= 2:
        return names
    worded = [name for name in names if any(re.search(r"[^\W\d]", r.fields[name]) for r in sample.records)]
    return worded if len(worded) == 2 or len(known) != 2 else known


def _named_columns(record: Record, data: Data) -> list[str]:
    names, chosen = list(record.fields), []
    for column in map(normalized, data.columns or ()):
        if column in names or not column.isdecimal():
            chosen.append(column)
        elif len(column) <= 6 and 1 <= int(column) <= len(names):
            chosen.append(names[int(column) - 1])
        else:
            raise UserError(
                f"{record.place} has {len(names)} columns, counted from 1, so no column {column}."
            )
    return chosen


def _tabbed_top(content: Content) -> set[str] | None:
    """Return the cells of the first line, or None unless nearly all of the first lines have tabs."""
    assert isinstance(content, TextFile)
    first = next(content.chunks()).split("\n")[:200]
    lines = [line.strip() for line in first if line.strip()]
    has_columns = len(lines) > 1 and sum("\t" in line for line in lines) >= 0.9 * len(lines)
    return set(map(normalized, first[0].split("\t"))) if has_columns else None


def _prompts(file: DataFile, content: Content, context: Context, *, is_needed: bool) -> Described | None:
    """Read the file as prompts. Unless they are needed, return None for data that holds replies too."""
    data, file = context.data, file.replace(extra_fields=context.wanted.extra_fields)
    if len(data.columns or ()) > 1 and is_needed:
        raise UserError("This task reads prompts, so data.columns names one field: the prompt's.")
    if file.format == "text" and is_needed:
        return Described(file.replace(format="lines", columns={"prompt": "text"}), kinds.PROMPTS)
    if file.format == "text" or len(data.columns or ()) > 1:
        return None
    field, header = None, _header_of(file, content, data, [_PROMPTS])
    if header is not None:
        if not (sample := sample_of(file, content, data, header)).records:
            return sample.read_as(kinds.PROMPTS, context) if is_needed else None
        top = sample.records[0]
        field = next(
            iter(_named_columns(top, data) or [name for name in _PROMPTS if name in top.fields]), None
        )
    if field is None and is_needed:
        raise UserError(f"{file.name} has no field of prompts: {', '.join(_PROMPTS)}. {COLUMNS_HINT}")
    if field is None or not (is_needed or _lacks_replies(top, field, data)):
        return None
    return sample.read_as(kinds.PROMPTS, context, prompt=field)


def _lacks_replies(record: Record, field: str, data: Data) -> bool:
    if field in headings.CONVERSATIONS and field in record.fields:
        with contextlib.suppress(UserError):  # If they cannot be prompts, reading them otherwise will tell.
            return conversations.read_messages(record, record.get(field), field)[-1]["role"] != "assistant"
    is_prompt = field in ("prompt", *conversations.QUESTIONS) and field in record.fields
    return is_prompt and bool(data.columns or not headings.REPLIES & {*record.fields, *_json_replies(record)})


def _triplets(file: DataFile, content: Content, context: Context) -> Described | None:
    """Read the file as anchors and their positives, or return None if it must be read as other pairs are."""
    data, roles = context.data, kinds.Triplet._fields
    if file.format == "text" or len(data.columns or roles) < 2:
        return None
    if (header := _header_of(file, content, data, headings.TRIPLETS[:2])) is None:
        return None
    if not (sample := sample_of(file, content, data, header)).records:
        return sample.read_as(kinds.TRIPLETS, context)
    if named := _named_columns(sample.records[0], data):
        return sample.read_as(kinds.TRIPLETS, context, **dict(zip(roles, named, strict=False)))
    present = {name for record in sample.records for name in record.fields}
    anchor, positive, negative = (next((x for x in each if x in present), "") for each in headings.TRIPLETS)
    if not (anchor and positive):
        return None
    if labels := [x for x in sample.names if x.rpartition("_")[2] in (*headings.LABELS, *headings.SCORES)]:
        raise UserError(
            f"{file.name} has the field {labels[0]!r}, and the task contrastive takes every pair as a match. "
            f"If all are, say --columns {anchor},{positive} (data.columns). Otherwise keep only those that "
            "are."
        )
    return sample.read_as(
        kinds.TRIPLETS, context, anchor=anchor, positive=positive, negative=negative or "negative"
    )


def _header_of(
    file: DataFile, content: Content, data: Data, choices: Sequence[Sequence[str]]
) -> list[str] | None:
    """Find a heading from each of the choices, or return None if a table that needs them lacks one."""
    if file.format != "table" or data.columns:
        return []
    assert isinstance(content, TextFile)
    found = [column_headed(content, names) or "" for names in choices]
    return found if all(found) else None


def _shows_pictures(described: Described, context: Context) -> bool:
    """Say whether any record has pictures that this kind would drop.

    For a model of text alone, a picture beside a text or a label is no part of the input, nor is one that
    the user's columns leave out.
    """
    file, kind = described
    if (
        kind in (None, kinds.CONVERSATIONS, kinds.SPEECH, kinds.RECORDS)
        or not FORMATS[file.format].has_fields
    ):
        return False
    if not context.wanted.media and (
        context.data.columns or kind in (kinds.TEXT, kinds.LABELS, kinds.TAGGED)
    ):
        return False
    content = context.locations[file.key].content

    def look() -> bool:
        found = any(map(conversations.picture_field, FORMATS[file.format].read(content, file)))
        content.check_unchanged()
        return found

    return remembered(f"shows pictures {content.digest} {file!r}", look)


def _may_talk(described: Described) -> bool:
    file, kind = described
    is_exchange = kind is kinds.PAIRS and tuple(file.columns.values()) in _EXCHANGES
    return is_exchange or kind in (kinds.COMPLETIONS, kinds.INSTRUCTIONS)


def _talks(described: Described, context: Context) -> bool:
    """Say whether any record holds more than a pair of texts can. Often only a few have a system prompt."""
    file, kind = described
    if not _may_talk(described):
        return kind is kinds.CONVERSATIONS
    content, is_guess = context.locations[file.key].content, not context.data.columns
    contexts = conversations.CONTEXTS if kind is kinds.COMPLETIONS else ()
    more = (*conversations.SYSTEMS, "history", "tools", *contexts) if is_guess else ()

    def look() -> bool:
        talks = False
        for record in FORMATS[file.format].read(content, file):
            if is_guess and file.columns["source"] == "input" and record.has("instruction"):
                raise UserError(
                    f"{record.place} has an instruction, and the first record has none. Give every record "
                    "that field, even if it is empty."
                )
            talks |= any(conversations.holds_messages(record.fields.get(x)) for x in file.columns.values())
            talks |= any(record.has(name) and str(record.fields[name]) != "[]" for name in more)
        content.check_unchanged()
        return talks

    return remembered(f"talks {content.digest} {file!r} {more}", look)


def _in_one_direction(files: Sequence[DataFile]) -> list[DataFile]:
    """Turn the files of pairs so that each language is on the side where the first file has it."""
    sides: dict[str, int] = {}

    def directed(file: DataFile) -> DataFile:
        fields = list(file.columns.values())
        meanings = [None if name.isdigit() else headings.meaning(name) for name in fields]
        swap = any(name and sides.get(name, side) != side for side, name in enumerate(meanings))
        for side, name in enumerate(meanings[::-1] if swap else meanings):
            if name:
                sides.setdefault(name, side)
        return file.replace(columns=dict(zip(file.columns, fields[::-1], strict=True))) if swap else file

    return list(map(directed, files))
