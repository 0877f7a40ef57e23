"""Datasets: the examples of one split, read as the plan says.

A dataset is read from its files again on each pass, so it need not fit in memory.
"""

import bisect
import collections
import dataclasses
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from flaxformer_lite.data import kinds
from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.kinds import KINDS, Kind
from flaxformer_lite.data.locations import Content, Location
from flaxformer_lite.data.plan import DataFile, Source
from flaxformer_lite.data.readers import FORMATS, plain
from flaxformer_lite.data.readers.record import Record
from flaxformer_lite.storage.cache import remembered

PIECE = 2**16
END = None
"""Stands between two documents in a stream of text."""


@dataclasses.dataclass(frozen=True)
class Part:
    """The share of one file that belongs to a dataset."""

    file: DataFile
    contents: Sequence[Content]
    """The open file, and the one that it is aligned with, if any."""
    edges: Sequence[int] = (0,)
    """These are start and stop offsets in turn, in records or bytes. An odd number runs to the end."""

    def records(self) -> Iterator[Record]:
        """Yield all of the file's records."""
        if self.file.aligned_with:
            return plain.read_aligned(*self.contents)  # type: ignore[arg-type]
        return FORMATS[self.file.format].read(self.contents[0], self.file)

    def numbered(self, kind: Kind) -> Iterator[tuple[int, Any]]:
        """Yield the share's examples, each after the index of its record."""
        records = itertools.islice(self.records(), None if len(self.edges) % 2 else self.edges[-1])
        for index, record in enumerate(records):
            if _is_within(self.edges, index):
                yield index, kind.example(record, self.file)

    def documents(self) -> Iterator[Iterable[str]]:
        """Yield the share's running text, as an iterable of chunks for each document."""
        offset = 0

        def shared(chunks: Iterable[str]) -> Iterator[str]:
            nonlocal offset
            for chunk in chunks:
                start, offset = offset, offset + len(data := chunk.encode())
                first, last = bisect.bisect_right(self.edges, start), bisect.bisect_left(self.edges, offset)
                cuts = [0, *(character_start(data, x - start) for x in self.edges[first:last]), len(data)]
                for number, (begin, end) in enumerate(itertools.pairwise(cuts), first):
                    if number % 2:
                        yield data[begin:end].decode()

        for record in self.records():
            chunks = kinds.TEXT.example(record, self.file)
            yield chunks if tuple(self.edges) == (0,) else shared(chunks)


@dataclasses.dataclass(frozen=True)
class Dataset:
    name: str
    kind: Kind
    key: str
    """This differs whenever the examples may. What a pass finds out is cached under it."""
    read: Callable[[], Iterator[Any]]
    parts: Sequence[Part] = ()

    def __iter__(self) -> Iterator[Any]:
        return self.read()

    @property
    def size(self) -> int:
        """Count the bytes of its text, in UTF-8."""
        return self.statistics["size"]

    @property
    def count(self) -> int:
        return self.statistics["count"]

    @property
    def label_counts(self) -> dict[str, int]:
        return self.statistics.get("labels", {})

    @property
    def fingerprint(self) -> str:
        """Hash the examples alone, and not their files' names, formats, encodings or line endings."""
        return self.statistics["fingerprint"]

    @functools.cached_property
    def statistics(self) -> dict[str, Any]:
        return self.remember("statistics", self._measure)

    def record_numbers(self) -> tuple[list[int], int]:
        """Number the examples among their files' records, from 1, and count those. Running text has none."""
        numbers, total = list[int](), 0
        for part in () if self.kind in (kinds.TEXT, kinds.IDS) else self.parts:
            numbers += (total + n + 1 for n in range(part.file.size) if _is_within(part.edges, n))
            total += part.file.size
        return numbers, total

    @property
    def has_media(self) -> bool:
        return any(part.file.media_digest for part in self.parts)

    def media(self) -> Iterator[TextFile]:
        """Yield the recordings or pictures of every example."""
        if self.kind.media and self.has_media:
            yield from itertools.chain.from_iterable(map(self.kind.media, self))

    def pieces(self) -> Iterator[str | None]:
        """Yield text for a tokenizer to learn from."""
        return (text for example in self for text in self.kind.texts(example))

    @property
    def pieces_size(self) -> int:
        return self.size

    def remember(self, what: str, compute: Callable[[], Any]) -> Any:
        """Compute something about these examples once, and keep it in the cache."""

        def checked() -> Any:
            result = compute()
            self.check_unchanged()
            return result

        return remembered(f"{self.key} {what}", checked)

    def check_unchanged(self) -> None:
        for part in self.parts:
            for content in part.contents:
                content.check_unchanged()

    def _measure(self) -> dict[str, Any]:
        count, size, digest, labels = 0, 0, hashlib.sha256(), collections.Counter[str]()
        for example in self:
            count, size = count + 1, size + sum(len(text.encode()) for text in self.kind.texts(example))
            digest.update(json.dumps(example, default=str).encode())
            labels.update(kinds.labels_in(example))
        return dict(
            count=count, size=size, fingerprint=digest.hexdigest(), labels=dict(sorted(labels.items()))
        )


class Corpus(Dataset):
    """Running text. Each example is a document, as an iterable of chunks."""

    @classmethod
    def of(cls, name: str, documents: Sequence[str]) -> "Corpus":
        key = hashlib.sha256(ascii(documents).encode()).hexdigest()
        return cls(name, kinds.TEXT, key, lambda: ([document] for document in documents))

    def pieces(self) -> Iterator[str | None]:
        return pieces_of(self)

    def _measure(self) -> dict[str, Any]:
        size, digest = 0, hashlib.sha256()
        for chunk in _with_ends(self):
            digest.update(data := b"\xff" if chunk is END else chunk.encode())
            size += 0 if chunk is END else len(data)
        return dict(size=size, fingerprint=digest.hexdigest())


def dataset_of(source: Source, split: str, locations: Mapping[str, Location]) -> Dataset:
    """Open the `train` or the `valid` split of a source whose files are read whole."""
    by_key = {file.key: file for file in source.files}
    targets = {file.aligned_with for file in source.files}
    parts = [
        Part(
            file,
            [opened(each, locations) for each in (file, by_key.get(file.aligned_with or "")) if each],
            edges,
        )
        for file in source.files
        if file.key not in targets and (edges := _edges(file, split))
    ]
    kind, names = KINDS[source.kind], [content.name for part in parts for content in part.contents]
    decisions = [(part.file, part.edges, [content.digest for content in part.contents]) for part in parts]
    key = hashlib.sha256(ascii([kind.name, decisions]).encode()).hexdigest()
    if kind is kinds.TEXT:
        return Corpus(name_of(names), kind, key, lambda: (x for p in parts for x in p.documents()), parts)
    return Dataset(name_of(names), kind, key, lambda: (x for p in parts for _, x in p.numbered(kind)), parts)


def opened(file: DataFile, locations: Mapping[str, Location]) -> Content:
    if isinstance(content := locations[file.key].content, TextFile) and file.encoding:
        content.encoding = file.encoding
    return content


def media_digest(file: DataFile, kind: Kind, locations: Mapping[str, Location]) -> str | None:
    """Hash the recordings or pictures of a file's records. This refuses any that is missing."""
    if kind.media is None or not file.digest or not FORMATS[file.format].has_fields:
        return None
    part, media, digest = Part(file, [opened(file, locations)]), kind.media, hashlib.sha256()

    def files() -> Iterator[TextFile]:
        return (each for _, example in part.numbered(kind) for each in media(example))

    if not remembered(f"has media {kind.name} {file!r}", lambda: any(files())):
        return None
    for each in files():
        digest.update(each.digest.encode())
    return digest.hexdigest()


def name_of(names: Sequence[str]) -> str:
    return " and ".join(names if len(names) < 3 else [names[0], f"{len(names) - 1:,} more"])


def pieces_of(documents: Iterable[Iterable[str]]) -> Iterator[str | None]:
    """Yield the text in bounded pieces that can be tokenized one by one, with END between documents."""
    pending = ""
    for chunk in _with_ends(documents):
        if chunk is END:
            yield from (pending, END)
            pending = ""
            continue
        pending, start = pending + chunk, 0
        while len(pending) - start > PIECE:
            # No tokenizer joins a word to the space after it, so a cut there changes no token.
            word_end = re.match(r"(?s).*\S(?= \S)", pending[start : start + PIECE])
            length = word_end.end() if word_end else PIECE
            yield pending[start : start + length]
            start += length
        pending = pending[start:]
    yield pending


def character_start(data: bytes, index: int) -> int:
    """Move an index into UTF-8 forward to the start of a character."""
    while index < len(data) and data[index] & 0xC0 == 0x80:
        index += 1
    return index


def _with_ends(documents: Iterable[Iterable[str]]) -> Iterator[str | None]:
    last = None
    for number, document in enumerate(documents):
        for chunk in filter(None, document):
            yield from (chunk,) if last in (None, number) else (END, chunk)
            last = number


def _edges(file: DataFile, split: str) -> list[int]:
    held, left = ([edge for span in spans for edge in span] for spans in (file.held_out, file.left_out))

    def belongs(place: int) -> bool:
        own = "valid" if _is_within(held, place) else file.split
        return place >= 0 and own == split and not _is_within(left, place)

    places = sorted({0, *held, *left})
    return [place for place in places if belongs(place) != belongs(place - 1) and place < (file.size or 1)]


def _is_within(edges: Sequence[int], place: int) -> bool:
    return bisect.bisect_right(edges, place) % 2 == 1
