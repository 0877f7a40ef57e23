"""One pass over every record: how many there are, which have nothing to learn, and which fields go unused."""

import collections
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from flaxformer_lite.data import kinds
from flaxformer_lite.data.dataset import Part, dataset_of, opened
from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.kinds import Kind
from flaxformer_lite.data.plan import DataFile, Source, spans_of
from flaxformer_lite.data.readers import FORMATS
from flaxformer_lite.data.survey.context import Context
from flaxformer_lite.data.survey.labels import is_number, respellings
from flaxformer_lite.data.survey.tagged import check_tags, refuse_tags_as_labels
from flaxformer_lite.errors import UserError

MAX_NAMES = 1000
"""Nested objects may have other keys in every record."""
_GUTENBERG = re.compile(rb"^\*\*\* ?(START|END) OF TH(?:E|IS) PROJECT GUTENBERG[^\n]{0,300}\n+", re.MULTILINE)
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d{0,99})(\.\d+)?([eE][+-]?\d\d?)?")


def take_stock(source: Source, context: Context) -> Source:
    """Fill in the size, the fields and what is left out of each described file."""
    found = _counted(source, context)
    if kinds.KINDS[source.kind] in (kinds.LABELS, kinds.PICTURES):
        counts = sum((collections.Counter(each["labels"]) for _, each in found), collections.Counter[str]())
        is_european = all(file.table and file.table.delimiter != "," for file, _ in found)
        names = context.data.label_names  # Folders' names are meant as they stand.
        if source.kind == kinds.LABELS.name:
            refuse_tags_as_labels(counts, found[0][0].name, [*names, *context.wanted.labels])
            names = respellings(counts, found[0][0].name, context, decimal_commas=is_european)
        if names:
            source = source.with_files(file.replace(label_names=names) for file, _ in found)
            found = _counted(source, context)
        if source.kind == kinds.LABELS.name and not context.wanted.labels:
            _refuse_two_codings({file.name: each["labels"] for file, each in found if each["labels"]})
    if source.kind == kinds.TAGGED.name:
        counts = collections.Counter[str]()
        for file, stock in found:
            counts.update(stock["labels"])
            where = functools.partial(_where_tagged, Part(file, [opened(file, context.locations)]))
            for each in (stock["labels"], counts):
                check_tags(each, file.name, [*file.label_names.values(), *context.wanted.labels], where)
    files = [DataFile(**dict(file) | stock["file"]) for file, stock in found]
    for file, (_, stock) in zip(files, found, strict=True):
        if stock["note"]:
            context.warn(f"{file.name}: {stock['note']}")
    if not any(
        file.size > sum(b - a for a, b in file.left_out) for file in files if file.split == files[0].split
    ):
        what = "is empty" if source.kind == kinds.TEXT.name else f"holds no {kinds.KINDS[source.kind].unit}s"
        raise UserError(f"{files[0].name} {what}.")
    warn_of_empty([file.name for file in files if not file.size], context)
    warn_of_unused(files, context)
    return source.with_files(files)


def _where_tagged(part: Part, tag: str) -> str:
    found = (x for x in part.records() if tag in kinds.TAGGED.example(x, part.file).tags)
    return next((f", in the sentence at {x.unit.lower()} {x.number}" for x in found), "")


def warn_of_empty(names: Sequence[str], context: Context) -> None:
    if names:
        context.warn(f"{len(names):,} file(s) are empty, such as {names[0]}.")


def _refuse_two_codings(labels: Mapping[str, Collection[str]]) -> None:
    numbered = [name for name, each in labels.items() if all(map(is_number, each))]
    worded = [name for name, each in labels.items() if not any(map(is_number, each))]
    if numbered and worded:
        number, word = min(labels[numbered[0]]), min(labels[worded[0]])
        raise UserError(
            f"{numbered[0]} numbers its labels, and {worded[0]} names them. Say what each number stands for, "
            f'as in data.labels=["{number}={word[:40]}"].'
        )


def warn_of_unused(files: Iterable[DataFile], context: Context) -> None:
    groups = collections.defaultdict(list)
    for file in files:
        groups[file.split].append(file)
    for group in groups.values():
        used = {name for file in group for name in file.fields}
        if unused := list(dict.fromkeys(name for file in group for name in file.unused_fields)):
            listed = [f"{name!r} (in some records)" if name in used else repr(name) for name in unused[:40]]
            more = f" and {len(unused) - 40:,} more" if len(unused) > 40 else ""
            first = next(file for file in group if file.unused_fields)
            context.warn(f"{first.name}: these fields are not used: {', '.join(listed)}{more}.")


def fields_of(records: Iterable[Any]) -> dict[str, list[str]]:
    """List the fields that were read from these records, and those that hold something and were not."""
    used, unused = dict[str, None](), dict[str, None]()
    for record in records:
        for name in record.fields:
            if name in record.used:
                used[name] = None
            elif name not in unused and len(unused) < MAX_NAMES and record.has(name):
                unused[name] = None
    return dict(fields=list(used), unused_fields=list(unused))


def _counted(source: Source, context: Context) -> list[tuple[DataFile, dict[str, Any]]]:
    described = [file for file in source.files if file.digest]
    whole = source.replace(files=tuple(file.replace(split="train") for file in described))
    dataset, splits = dataset_of(whole, "train", context.locations), {f.key: f.split for f in described}
    verbatim = context.data.verbatim
    stocks = dataset.remember(
        f"stock {verbatim}", lambda: [_stock(p, dataset.kind, verbatim) for p in dataset.parts]
    )
    files = [part.file.replace(split=splits[part.file.key]) for part in dataset.parts]
    return list(zip(files, stocks, strict=True))


def _stock(part: Part, kind: Kind, verbatim: bool) -> dict[str, Any]:
    if part.file.aligned_with:
        _check_aligned(*part.contents)  # type: ignore[arg-type]
    if kind is kinds.TEXT and part.file.format == "text":
        return _stock_of_text(itertools.chain.from_iterable(part.documents()), verbatim)
    size, empty, labels, not_numbers = 0, list[tuple[int, str]](), collections.Counter[str](), set[str]()

    def read() -> Iterable[Any]:
        nonlocal size
        for index, record in enumerate(part.records()):
            example = kind.example(record, part.file)
            size += sum(len(chunk.encode()) for chunk in example) if kind is kinds.TEXT else 1
            if kind.is_empty(example):
                empty.append((index, record.place.partition(" of ")[0].lower()))
            else:
                labels.update(kinds.labels_in(example))
            if kind is kinds.PROMPTS and part.file.table:
                cells = record.fields.items()
                not_numbers.update(
                    n for n, x in cells if record.has(n) and not _JSON_NUMBER.fullmatch(str(x).strip())
                )
            yield record

    found: dict[str, Any] = fields_of(read())
    if not FORMATS[part.file.format].has_fields:
        found = {}
    if kind is kinds.PROMPTS and part.file.table:
        found["numeric_fields"] = [
            x for x in found["fields"] if x not in not_numbers and x != part.file.columns["prompt"]
        ]
    found |= dict(size=size, left_out=spans_of((index, index + 1) for index, _ in empty))
    what = (
        "whose replies are all empty or have weight 0"
        if kind is kinds.CONVERSATIONS
        else "with an empty side"
    )
    note = f"left out {len(empty):,} {what} (the first is {empty[0][1]})." if empty else ""
    return dict(file=found, labels=labels, note=note)


def _stock_of_text(chunks: Iterable[str], verbatim: bool) -> dict[str, Any]:
    """Count the bytes, and find what Project Gutenberg puts before and after each book."""
    size, tail, marks = 0, b"", dict[int, tuple[bytes, int]]()
    for chunk in chunks:
        data = tail + chunk.encode()
        start = size - len(tail)
        if b"PROJECT GUTENBERG" in data and not verbatim:
            marks |= {start + x.start(): (x[1], start + x.end()) for x in _GUTENBERG.finditer(data)}
        size, tail = start + len(data), data[-1000:]
    spans, begin = [], 0 if any(word == b"START" for word, _ in list(marks.values())[:1]) else None
    for place, (word, end) in marks.items():
        if word == b"START":
            spans.append((place if begin is None else begin, end))
        begin = None if word == b"START" else place if begin is None else begin
    spans += [] if begin is None else [(begin, size)]
    note = "left out Project Gutenberg's header and licence. To keep them, set data.verbatim=true."
    return dict(file=dict(size=size, left_out=spans_of(spans)), labels={}, note=note if spans else "")


def _check_aligned(sources: TextFile, targets: TextFile) -> None:
    def count(file: TextFile) -> tuple[int, int]:
        """Count the lines up to the last that is not blank, and all the lines."""
        filled = total = 0
        for total, line in enumerate(file.lines(), 1):
            filled = total if line.strip().strip("\x1a") else filled
        return filled, total

    left, right = count(sources), count(targets)
    if left[0] != right[0] and left[1] != right[1]:
        raise UserError(
            f"{sources.name} has {left[0]:,} lines and {targets.name} has {right[0]:,}. "
            "They must have the same number, one sentence to a line."
        )
