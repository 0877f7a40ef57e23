"""The kinds of data, and how a record becomes an example of each."""

import ast
import contextlib
import dataclasses
import json
import numbers
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from flaxformer_lite.data import conversations
from flaxformer_lite.data.media import MediaFile, held, named_by
from flaxformer_lite.data.pictures import Picture
from flaxformer_lite.data.plan import DataFile
from flaxformer_lite.data.readers.record import Record, normalized
from flaxformer_lite.data.sound import as_wav
from flaxformer_lite.data.tags import in_iob2, renamed
from flaxformer_lite.errors import UserError


class Pair(NamedTuple):
    source: str
    target: str


class Completion(NamedTuple):
    """A prompt and its completion, which are joined exactly as they stand."""

    prompt: str
    completion: str


class Labelled(NamedTuple):
    input: str | tuple[str, str] | Picture
    label: str


class Tagged(NamedTuple):
    """A sentence's words, and a tag for each. Entities are marked in IOB2."""

    words: tuple[str, ...]
    tags: tuple[str, ...]


class Spoken(NamedTuple):
    recording: MediaFile
    text: str


class Triplet(NamedTuple):
    """A text, a text that belongs with it, and a hard negative that may be empty."""

    anchor: str
    positive: str
    negative: str


_ITEM = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|-?\d++"""


@dataclasses.dataclass(frozen=True)
class Kind:
    name: str
    unit: str
    """What messages call one example."""
    example: Callable[[Record, DataFile], Any] = lambda record, file: record
    texts: Callable[[Any], Sequence[str]] = tuple
    """Gives an example's texts, for a tokenizer to learn from."""
    is_empty: Callable[[Any], bool] = lambda example: False
    """Says whether there is nothing to learn from an example."""
    input: Callable[[Any], Any] = operator.itemgetter(0)
    """Gives what the model is shown of an example. No input is both trained and validated on."""
    media: Callable[[Any], Sequence[Any]] | None = None
    """Gives the files of the recordings or pictures that an example's record names or holds."""


def first_side(pair: tuple[Any, str]) -> str:
    """Return a pair's first side as one text. Two texts that share a label get a line each."""
    return pair[0] if isinstance(pair[0], str) else "\n".join(pair[0])


def _document(record: Record, file: DataFile) -> Iterable[str]:
    text = record.get(field := file.columns["text"])
    return text if isinstance(text, Iterator) else [record.text(field)]


def _pair(record: Record, file: DataFile) -> Pair:
    return Pair(record.text(file.columns["source"]).strip(), record.answer(file.columns["target"]).strip())


def _completion(record: Record, file: DataFile) -> Completion:
    return Completion(record.text(file.columns["source"]), record.answer(file.columns["target"]))


def _instruction(record: Record, file: DataFile) -> Pair:
    asked = conversations.instruction(record, file.columns["source"])
    return Pair(asked, record.answer(file.columns["target"]).strip())


def _conversation(record: Record, file: DataFile) -> dict[str, Any]:
    if "messages" in file.columns:
        return conversations.conversation(record, file, file.columns["messages"])
    return conversations.exchange(record, file, file.columns["source"], file.columns["target"])


def _labelled(record: Record, file: DataFile) -> Labelled:
    text, field = record.text(file.columns["text"]).strip(), file.columns["label"]
    second = record.text(file.columns["text_pair"]).strip() if "text_pair" in file.columns else None
    if isinstance(value := record.get(field), list | tuple):
        raise UserError(f"{record.place}: the field {field!r} is a list. A text has one label here.")
    label = _label(record, value, field) if record.has(field) else ""
    return Labelled(text if second is None else (text, second), file.label_names.get(label, label))


def _label(record: Record, value: Any, field: str) -> str:
    label = str(value) if isinstance(value, numbers.Real) else record.checked(value, f"the field {field!r}")
    # Spreadsheets and pandas write 1 as 1.0 in a column that has an empty cell.
    return re.sub(r"^(-?\d+)\.0+\Z", r"\1", label.strip())


def items_of(value: Any) -> list[Any] | None:
    """Return a field as a list. A table's cell may spell one as JSON, Python or NumPy do, or with spaces."""
    if not isinstance(value, str):
        value = value.tolist() if hasattr(value, "tolist") else value
        return list(value) if isinstance(value, list | tuple) else None
    with contextlib.suppress(ValueError, SyntaxError):
        if re.fullmatch(rf"\[\s*(?:(?:{_ITEM}),?\s*)*\]", value.strip()):
            return [(json.loads if x[0] == '"' else ast.literal_eval)(x) for x in re.findall(_ITEM, value)]
    return value.split()


def _tagged(record: Record, file: DataFile) -> Tagged:
    fields = file.columns["tokens"], file.columns["tags"]
    words, tags = (items_of(record.get(field)) or [] for field in fields)
    tags = [_label(record, tag, fields[1]) for tag in tags]
    if len(words) != len(tags) or not all(tags):
        raise UserError(
            f"{record.place} has {len(words):,} word(s) in {fields[0]!r}, and {sum(map(bool, tags)):,} "
            f"tag(s) in {fields[1]!r}. Each word needs one tag."
        )
    words = [
        record.checked(str(x) if type(x) in (int, float) else x, f"a word of {fields[0]!r}") for x in words
    ]
    return Tagged(tuple(x.strip() for x in words), in_iob2([renamed(x, file.label_names) for x in tags]))


def labels_in(example: Any) -> Sequence[str]:
    return (
        example.tags if isinstance(example, Tagged) else example[1:] if isinstance(example, Labelled) else ()
    )


def _picture(record: Record, file: DataFile) -> Labelled:
    return Labelled(Picture(record.get("file")), file.label_names.get(label := record.get("label"), label))


def _labelled_texts(example: Labelled) -> list[str]:
    inputs = example.input if isinstance(example.input, tuple) else [example.input]
    return [*(text for text in inputs if isinstance(text, str)), example.label]


def _spoken(record: Record, file: DataFile) -> Spoken:
    field, text = file.columns["audio"], " ".join(record.answer(file.columns["text"]).split())
    # The Hugging Face form is an object: the path beside either the file's bytes or its samples.
    parts = {
        name: record.fields.get(f"{field}.{name}") for name in ("bytes", "array", "sampling_rate", "path")
    }
    record.used.update(f"{field}.{name}" for name in parts)
    choices = parts["bytes"], parts["array"], parts["path"]
    value = (
        record.get(field)
        if field not in record.objects
        else next((x for x in choices if x is not None), None)
    )
    try:
        if parts["array"] is not None and value is parts["array"]:
            value = as_wav(value, parts["sampling_rate"])
        if isinstance(value, bytes):
            return Spoken(held(value, f"The sound in {record.place[0].lower()}{record.place[1:]}"), text)
        if isinstance(value, str | os.PathLike) and str(value).strip():
            return Spoken(named_by(file, str(value)), text)
    except UserError as error:
        raise UserError(f"{record.place}: {error.wording}") from error
    if value is None or isinstance(value, str):
        raise UserError(f"{record.place}: {field!r} is empty. Name a recording there, or remove the record.")
    raise UserError(
        f"{record.place}: {field!r} holds neither a sound file's path nor its bytes. Of a datasets.Dataset, "
        "cast that column to Audio(decode=False)."
    )


def _triplet(record: Record, file: DataFile) -> Triplet:
    def text(role: str) -> str:
        field = file.columns.get(role, "")
        if (role != "negative" or record.has(field)) and isinstance(record.get(field), list | tuple):
            raise UserError(f"{record.place}: {field!r} is a list. Write a record for each of its texts.")
        return record.text(field).strip() if record.has(field) else ""

    return Triplet(*map(text, Triplet._fields))


def _own_fields(record: Record, file: DataFile) -> dict[str, Any]:
    if missing := [name for name, field in file.columns.items() if field not in record.fields]:
        raise UserError(
            f"{record.place} has no field {missing[0]!r}, which this task reads; "
            f"it has {', '.join(record.fields)[:200] or 'none'}."
        )
    values = {name: record.get(field) for name, field in file.columns.items()}
    return {name: "".join(x) if isinstance(x, Iterator) else x for name, x in values.items()}


def _contents(*keys: str) -> Callable[[dict[str, Any]], list[str]]:
    return lambda example: [message["content"] for key in keys for message in example[key]]


def _strings(example: dict[str, Any]) -> list[str]:
    return [value for value in example.values() if isinstance(value, str)]


def _questions(messages: conversations.Messages) -> str:
    return "\n".join(message["content"] for message in messages if message["role"] != "assistant")


def _prompt(record: Record, file: DataFile) -> dict[str, Any]:
    example = conversations.prompt(record, file.columns["prompt"], file.extra_fields)
    for name, cell in example["columns"].items():
        if normalized(name) in file.numeric_fields:
            example["columns"][name] = json.loads(cell) if cell.strip() else None
        elif isinstance(cell, str):
            example["columns"][name] = record.checked(cell, f"the field {name!r}")
    return example


def _prompt_texts(example: dict[str, Any]) -> list[str]:
    return _contents("messages")(example) if example["messages"] else [example["prompt"]]


def _has_empty_side(texts: Sequence[str]) -> bool:
    return not all(map(str.strip, texts))


TEXT = Kind("running text", "document", _document)
IDS = Kind("token ids", "id")
BATCHES = Kind("batches", "batch")
PAIRS = Kind("pairs", "pair", _pair, is_empty=_has_empty_side)
COMPLETIONS = Kind("completions", "pair", _completion, is_empty=_has_empty_side)
INSTRUCTIONS = Kind("instructions", "pair", _instruction, is_empty=_has_empty_side)
LABELS = Kind(
    "labelled texts", "example", _labelled, _labelled_texts, lambda x: _has_empty_side(_labelled_texts(x))
)
PICTURES = Kind("pictures", "picture", _picture, _labelled_texts, lambda example: not example.label)
TAGGED = Kind("tagged words", "sentence", _tagged, lambda x: [" ".join(x.words)], lambda x: not any(x.words))
SPEECH = Kind(
    "transcribed speech", "recording", _spoken, lambda x: x[1:], lambda x: not x.text, media=lambda x: x[:1]
)
TRIPLETS = Kind("matching texts", "pair", _triplet, is_empty=lambda example: not all(example[:2]))
CONVERSATIONS = Kind(
    "conversations",
    "conversation",
    _conversation,
    _contents("messages"),
    conversations.teaches_nothing,
    lambda example: _questions(example["messages"]),
    lambda example: [picture.file for picture in conversations.pictures_in(example["messages"])],
)
"""Each example is a dict of `messages` and `tools`."""
PREFERENCES = Kind(
    "preferences",
    "comparison",
    lambda record, _: conversations.preference(record),
    _contents("prompt", "chosen", "rejected"),
    input=lambda example: _questions(example["prompt"]),
)
"""Each example is a dict of `tools`, and of the messages of a `prompt`, a `chosen` and a `rejected` reply."""
PROMPTS = Kind(
    "prompts",
    "prompt",
    _prompt,
    _prompt_texts,
    input=lambda example: _questions(example["messages"]) if example["messages"] else example["prompt"],
)
RECORDS = Kind(
    "records", "record", _own_fields, _strings, input=lambda x: max(_strings(x), key=len, default=x)
)
"""Each example is a dict of the fields that a task names. Its longest text counts as its input."""

TWO_TEXTS = (PAIRS, COMPLETIONS, INSTRUCTIONS)
KINDS = {kind.name: kind for kind in list(globals().values()) if isinstance(kind, Kind)}
