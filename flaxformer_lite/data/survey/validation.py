"""Choosing what validates, and keeping it out of training."""

import collections
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from scipy.cluster.hierarchy import DisjointSet

from flaxformer_lite.data import kinds
from flaxformer_lite.data.dataset import Dataset, Part, dataset_of, opened
from flaxformer_lite.data.files import CHUNK
from flaxformer_lite.data.plan import Source, Spans, spans_of
from flaxformer_lite.data.settings import OVERLAP_HINT
from flaxformer_lite.data.streams.repeats import PASSAGE
from flaxformer_lite.data.survey.context import Context
from flaxformer_lite.data.survey.labels import are_scores
from flaxformer_lite.data.survey.selection import SPLITS, split_in
from flaxformer_lite.errors import UserError, argument

MAX_EXAMPLES, MAX_BYTES = 1000, 500_000


def hold_out(source: Source, context: Context, *, by_input: bool) -> Source:
    """Hold out the last tenth of running text, or a tenth of the examples.

    With `by_input`, examples that have the same input are held out together.
    """
    dataset = dataset_of(source, "train", context.locations)
    if dataset.kind is kinds.TEXT:
        return with_held_out(
            source, dataset.remember(f"held out {by_input}", lambda: _last_tenth(dataset.parts, by_input))
        )
    return with_chosen(source, dataset, f"held out {by_input}", lambda: _choose(dataset, by_input))


def with_chosen(source: Source, dataset: Dataset, name: str, choose: Callable[[], Iterable[int]]) -> Source:
    """Hold out the examples at the indices that `choose` gives."""

    def spans() -> dict[str, Spans]:
        chosen, found = set(choose()), collections.defaultdict(list)
        places = ((part.file.key, index) for part in dataset.parts for index in _indices(part))
        for number, (key, index) in enumerate(places):
            if number in chosen:
                found[key].append((index, index + 1))
        return {key: spans_of(each) for key, each in found.items()}

    return with_held_out(source, dataset.remember(name, spans))


def with_held_out(source: Source, spans: dict[str, Any]) -> Source:
    return source.with_files(
        f.replace(held_out=spans_of(map(tuple, spans[f.key]))) for f in source.files if f.key in spans
    )


def stratified(groups: Sequence[Sequence[int]], share: float) -> list[int]:
    """Choose a share of the indices. Each group of two or more has some on both sides.

    One is taken from each of equal intervals, because files are often sorted. Its place in the interval is
    scrambled, because they often repeat a pattern too.
    """
    held = []
    for group in groups:
        count = min(max(1, round(share * len(group))), len(group) - 1)
        for interval in range(count):
            start, stop = interval * len(group) // count, (interval + 1) * len(group) // count
            scrambled = int.from_bytes(hashlib.sha256(b"%d" % group[start]).digest()[:8])
            held.append(group[start + scrambled % (stop - start)])
    return held


def without_repeats(sources: Sequence[Source], streamed: Sequence[Dataset], context: Context) -> list[Source]:
    """Leave out of every source's training whatever repeats any source's validation, `streamed` or not."""
    whole = [source for source in sources if not source.streaming]
    valid = [dataset_of(source, "valid", context.locations) for source in whole] + list(streamed)
    kept = {}
    for source in whole:
        train = dataset_of(source, "train", context.locations)
        others = [each for each in valid if (each.kind is kinds.TEXT) == (train.kind is kinds.TEXT)]
        is_one_document = [part.file.format for part in train.parts] == ["text"] and len(source.files) == 1
        if len(valid) == 1 and not source.of("valid") and (train.kind is not kinds.TEXT or is_one_document):
            continue  # Equal inputs were held out together.
        find = _repeated_text if train.kind is kinds.TEXT else _repeated_inputs
        found = train.remember(f"repeats {[each.key for each in others]}", lambda: find(train, others))  # noqa: B023
        if not (count := sum(stop - start for spans in found.values() for start, stop in spans)):
            continue
        kept[id(source)] = source = source.with_files(
            file.replace(left_out=spans_of([*file.left_out, *map(tuple, found[file.key])]))
            for file in source.files
            if file.key in found
        )
        if not dataset_of(source, "train", context.locations).parts:
            raise nothing_to_train_on(train.name)
        unit = "bytes" if train.kind is kinds.TEXT else f"{train.kind.unit}(s)"
        context.warn(
            f"{train.name}: left out {count:,} {unit} that the validation data repeats. {OVERLAP_HINT}"
        )
    return [kept.get(id(source), source) for source in sources]


def count_repeats(train: Dataset, valid: Dataset) -> int:
    """Count the validation examples whose input is trained on."""
    found = valid.remember(f"trained on in {train.key}", lambda: _repeated_inputs(valid, [train]))
    return sum(stop - start for spans in found.values() for start, stop in spans)


def refuse_named_splits(source: Source, context: Context) -> None:
    """Refuse a file whose field `split`, or whose media's folders, mark several splits.

    Its records would all be read alike.
    """
    for file in () if context.data.overlap else (x for x in source.of("train") if x.media_digest):
        media = dataset_of(source.replace(files=(file,)), "train", context.locations).media()
        folders = {os.path.dirname(x.name) for x in media if x.name == str(x.content)}
        shared = os.path.commonpath(list(map(os.path.abspath, folders))) if folders else ""
        names = {name for each in folders for name in Path(os.path.relpath(each or ".", shared)).parts}
        if len(splits := {name for name in names if name.lower() in SPLITS}) > 1:
            raise UserError(
                f"{file.name} names files in the folders {' and '.join(sorted(splits))}. Give each split a "
                "data file of its own. To read all its records alike, set data.overlap=true."
            )
    files = [file for file in source.of("train") if "split" in file.unused_fields]
    for file in () if context.data.overlap or source.streaming else files:
        records = Part(file, [opened(file, context.locations)]).records()
        values = {str(record.fields.get("split")) for record in records}
        if len(set(map(split_in, values)) - {None}) > 1:
            raise UserError(
                f"{file.name} has a field 'split', with {', '.join(sorted(values))[:80]}. Save each split as "
                "a file of that name, in one folder. To read all its records alike, set data.overlap=true."
            )


def nothing_to_train_on(name: str) -> UserError:
    return UserError(
        f"All of {name} is in the validation data, so the validation loss would say nothing about new text. "
        f"Leave out {argument('valid_data')}, and a tenth is held out. {OVERLAP_HINT}"
    )


def _last_tenth(parts: Sequence[Part], without_copies: bool) -> dict[str, Spans]:
    shares, seen = [(part.file.key, span) for part in parts for span in _spans(part)], set()
    if without_copies and (len(parts) > 1 or parts[0].file.format != "text"):
        shares = []
        for part in parts:
            for start, stop, digest in _passages(part, False):
                if digest not in seen:
                    shares += [
                        (part.file.key, x)
                        for x in spans_of((max(a, start), min(b, stop)) for a, b in _spans(part))
                    ]
                seen.add(digest)
    size = sum(stop - start for _, (start, stop) in shares)
    left, held = size - max(size * 9 // 10, size - MAX_BYTES), collections.defaultdict(list)
    for key, (start, stop) in reversed(shares):
        if left > 0:
            held[key].append((max(start, stop - left), stop))
        left -= stop - start
    return {key: spans_of(spans) for key, spans in held.items()}


def _spans(part: Part) -> list[tuple[int, int]]:
    edges = [*part.edges, part.file.size]
    return list(zip(edges[::2], edges[1::2], strict=False))


def _indices(part: Part) -> Iterator[int]:
    return (index for span in _spans(part) for index in range(*span))


def _choose(dataset: Dataset, by_input: bool) -> list[int]:
    firsts, linked, labels = [], DisjointSet(), []
    for index, example in enumerate(dataset):
        first, *others = _hashed_inputs(dataset, example) if by_input else [index]
        for other in others:  # Examples that share any picture stay together.
            linked.add(first)
            linked.add(other)
            linked.merge(first, other)
        firsts.append(first)
        labels.append(example.label if isinstance(example, kinds.Labelled) else "")
    copies = collections.defaultdict(list)
    for index, first in enumerate(firsts):
        copies[linked[first] if first in linked else first].append(index)  # noqa: SIM401
    if len(copies) < 2:
        unit = dataset.kind.unit
        has = f"one {unit}; at least two are needed, to hold one out for validation."
        same = f"the same input in every {unit}, so none can be held out. {OVERLAP_HINT}"
        raise UserError(f"{dataset.name} has {has if len(labels) < 2 else same}")
    # An input that fills much of the data stays in training.
    most = max(len(labels) // 10, min(map(len, copies.values())))
    groups = {each[0]: each for each in copies.values() if len(each) <= most}
    share, by_label = min(MAX_EXAMPLES, len(labels) // 10) / len(labels), collections.defaultdict(list)
    for first in groups if labels[0] and not are_scores(set(labels)) else ():
        by_label[labels[first]].append(first)
    chosen = stratified(list(by_label.values()), share) or stratified([list(groups)], share) or list(groups)
    left, held = collections.Counter(labels), []
    for first in chosen:  # Copies may have other labels, and none may lose its last example.
        taken = collections.Counter(labels[index] for index in groups[first])
        if not by_label or all(left[label] > count for label, count in taken.items()):
            left.subtract(taken)
            held += groups[first]
    if not held and len(copies) < len(labels):
        raise UserError(f"{dataset.name} has too few different inputs to hold any out. {OVERLAP_HINT}")
    return held or groups[chosen[0]]


def _hashed_inputs(dataset: Dataset, example: Any) -> list[Any]:
    """Hash an example's input or, if it has any, each of its pictures, whatever is asked about them."""
    media = [file.digest for file in dataset.kind.media(example)] if dataset.kind.media else []
    inputs = (json.dumps(x, default=str).encode() for x in media or [dataset.kind.input(example)])
    return [hashlib.blake2b(x, digest_size=12).digest() for x in inputs]


def _repeated_inputs(train: Dataset, valid: Sequence[Dataset]) -> dict[str, Spans]:
    known = {x for dataset in valid for example in dataset for x in _hashed_inputs(dataset, example)}
    return {
        part.file.key: spans_of(
            (n, n + 1) for n, x in part.numbered(train.kind) if known.intersection(_hashed_inputs(train, x))
        )
        for part in train.parts
    }


def _repeated_text(train: Dataset, valid: Sequence[Dataset]) -> dict[str, Spans]:
    """Find other copies of documents that are held out, and passages of the validation files."""
    parts = [part for dataset in valid for part in dataset.parts]
    by_passage = any(part.file.split == "valid" for part in parts)
    known, held = set[bytes](), set[tuple[str, int]]()
    for streamed in (dataset for dataset in valid if not dataset.parts):
        by_passage = True
        known.update(digest for *_, digest in _passages_in(streamed, True))
    for part in parts:
        for start, stop, digest in _passages(part, part.file.split == "valid"):
            if any(a < stop and start < b for a, b in _spans(part)):
                known.add(digest)
                held.add((part.file.key, start))
    return {
        part.file.key: spans_of(
            (max(a, start), min(b, stop))
            for start, stop, digest in _passages(part, by_passage)
            if digest in known and (part.file.key, start) not in held
            for a, b in _spans(part)
        )
        for part in train.parts
    }


def _passages(part: Part, by_lines: bool) -> Iterator[tuple[int, int, bytes]]:
    """Yield the span and the hash of each document in a file and, if asked, of each run of PASSAGE bytes."""
    return _passages_in(Part(part.file, part.contents).documents(), by_lines)


def _passages_in(documents: Iterable[Iterable[str]], by_lines: bool) -> Iterator[tuple[int, int, bytes]]:
    offset = 0
    for document in documents:
        begin, whole, window, size = offset, hashlib.blake2b(digest_size=12), collections.deque[bytes](), 0
        for line in _lines(document) if by_lines else map(str.encode, document):
            whole.update(line)
            window.append(line)
            offset, size = offset + len(line), size + len(line)
            while size - len(window[0]) >= PASSAGE:
                size -= len(window.popleft())
            if by_lines and size >= PASSAGE:
                yield offset - size, offset, hashlib.blake2b(b"".join(window), digest_size=12).digest()
        if offset > begin:
            yield begin, offset, whole.digest()


def _lines(chunks: Iterable[str]) -> Iterator[bytes]:
    pending = b""
    for chunk in chunks:
        *lines, pending = (pending + chunk.encode()).splitlines(keepends=True) or [b""]
        yield from lines
        if len(pending) > CHUNK:
            yield pending
            pending = b""
    yield pending
