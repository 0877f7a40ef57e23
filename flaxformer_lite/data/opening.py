"""Opening the training and validation datasets of a plan, whether they are streamed or read whole."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from flaxformer_lite.data import kinds
from flaxformer_lite.data.dataset import Corpus, Dataset, dataset_of, name_of
from flaxformer_lite.data.locations import Location
from flaxformer_lite.data.plan import DataFile, DataPlan, Source
from flaxformer_lite.data.readers.in_memory import InMemory
from flaxformer_lite.data.streams.repeats import Repeats
from flaxformer_lite.data.streams.shard import Document, Shard, leading, size_of
from flaxformer_lite.data.streams.sources import Documents, Iterated, Shards
from flaxformer_lite.errors import UserError
from flaxformer_lite.tokenizing.sentencepiece import TRAINING_BYTES

STREAMED = "stream:"
"""Begins a stream's fingerprint, which is of its shards' names. Checkpoints vouch for their content."""
BYTES_PER_TOKEN = 4
"""For fitting defaults to ids, whose text is not here."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stream(Corpus):
    documents: Documents

    @property
    def statistics(self) -> dict[str, Any]:  # type: ignore[override]
        size = self.documents.plan.size * (BYTES_PER_TOKEN if self.documents.holds_ids else 1)
        return dict(size=size, fingerprint=STREAMED + self.documents.fingerprint)

    @functools.cached_property
    def _sample(self) -> list[Any]:
        return self.documents.sample(TRAINING_BYTES)

    @property
    def pieces_size(self) -> int:
        return max(1, size_of(self._sample))

    def pieces(self) -> Iterator[str]:
        return iter(self._sample)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ids(Corpus):
    """Token ids in memory. They spell no known number of bytes."""

    ids: np.ndarray

    @property
    def statistics(self) -> dict[str, Any]:  # type: ignore[override]
        return dict(size=0, fingerprint=self.key)


def open_splits(plan: DataPlan, locations: Mapping[str, Location]) -> list[tuple[Dataset, Dataset]]:
    """Return the training and the validation dataset of each source."""
    splits: list[tuple[Dataset, Dataset]] = []
    for source in plan.sources:
        if source.streaming is None:
            splits.append((dataset_of(source, "train", locations), dataset_of(source, "valid", locations)))
            continue
        documents = documents_of(source, locations)
        stream = Stream(documents.name, kinds.KINDS[source.kind], "", lambda: iter(()), documents=documents)
        splits.append((stream, validation_of(source, documents, locations)))
    streams = [train.documents for train, _ in splits if isinstance(train, Stream)]
    if skipping := [documents for documents in streams if documents.plan.skips_repeats]:
        repeats = Repeats(map("".join, valid) for _, valid in splits if valid.kind is kinds.TEXT)
        for documents in skipping:
            documents.repeats = repeats
    return splits


def documents_of(source: Source, locations: Mapping[str, Location]) -> Documents:
    files, plan = source.of("train"), source.streaming
    assert plan is not None
    if isinstance(records := locations[files[0].key].origin, InMemory):
        return Iterated(files[0], records, plan)
    return Shards(files, [locations[file.key].file for file in files], plan, source.kind == kinds.IDS.name)


def validation_of(source: Source, documents: Documents, locations: Mapping[str, Location]) -> Dataset:
    if not (files := source.of("valid")):
        held = name_of([file.name for file in documents.files if file.held_out]) or documents.name
        return _in_memory(f"the beginning of {held}", documents.held_out())
    if (limit := documents.plan.valid_limit) is None:
        return dataset_of(source, "valid", locations)
    return read_shards(files, locations, limit, holds_ids=documents.holds_ids)


def read_shards(
    files: Sequence[DataFile], locations: Mapping[str, Location], limit: int | None, *, holds_ids: bool
) -> Corpus:
    """Read shards into memory, in order, up to `limit` characters or ids."""

    def documents(file: DataFile) -> Iterator[Document]:
        with Shard(locations[file.key].file, file) as shard:
            shard.check_holds(holds_ids)
            yield from shard.everything()

    name, every = name_of([file.name for file in files]), itertools.chain.from_iterable(map(documents, files))
    taken = list(every) if limit is None else leading(every, limit)
    if limit is not None and (over := sum(map(len, taken)) - limit) >= 0:
        taken[-1] = taken[-1][: len(taken[-1]) - over]
        name = f"the first {limit:,} {'ids' if holds_ids else 'characters'} of {name}"
    return _in_memory(name, taken)


def _in_memory(name: str, documents: Sequence[Any]) -> Corpus:
    if not documents:
        raise UserError(f"There is nothing to validate on in {name}.")
    if isinstance(documents[0], str):
        return Corpus.of(name, documents)
    ids = np.concatenate(documents)
    return Ids(name, kinds.IDS, hashlib.sha256(ids.data).hexdigest(), lambda: iter(()), ids=ids)
