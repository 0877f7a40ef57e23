"""Where a stream's documents come from: shards, or an iterable from Python."""

import abc
import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from flaxformer_lite.data.dataset import name_of
from flaxformer_lite.data.plan import DataFile, Streaming
from flaxformer_lite.data.readers.in_memory import InMemory
from flaxformer_lite.data.settings import OVERLAP_HINT
from flaxformer_lite.data.streams.repeats import Repeats
from flaxformer_lite.data.streams.shard import Document, Shard, after, before, leading
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.remote import Ranges, RemoteFile, Stamp

logger = logging.getLogger(__name__)

LANES = 8
RECHECK_SECONDS = 60.0
MAX_REPEATS = 100_000
KEPT_BYTES = 2**30
"""So much of a generator's text is kept in a temporary file, for further passes."""
_SEEMS_THE_SAME = "Nothing that was compared differs, so the run goes on."


@dataclasses.dataclass(frozen=True)
class Visit:
    """A visit holds the blocks that a lane reads of one shard."""

    name: str
    epoch: int
    blocks: Sequence[Callable[[], Iterator[Document]]]


class Documents(abc.ABC):
    """A stream's documents are read in lanes. Each depends only on the seed, so hosts can share them out."""

    fingerprint: str
    holds_ids = False
    repeats = Repeats()
    """No lane yields this validation text."""

    def __init__(self, files: Sequence[DataFile], plan: Streaming) -> None:
        self.files, self.plan, self.name = files, plan, name_of([file.name for file in files])

    @abc.abstractmethod
    def visit(self, seed: int, lane: int, number: int) -> contextlib.AbstractContextManager[Visit]: ...

    @abc.abstractmethod
    def first(self, size: int) -> list[Document]:
        """Return some documents for estimates, whether or not they are held out."""

    @abc.abstractmethod
    def held_out(self) -> list[Document]: ...

    @abc.abstractmethod
    def sample(self, size: int) -> list[Document]:
        """Return training documents for a tokenizer to learn from."""

    def stamps(self) -> list[Any]:
        """Return what is known of each shard's content, as JSON."""
        return []

    def expect(self, stamps: Sequence[Any]) -> None:  # noqa: B027
        """Refuse shards that have changed since these stamps were taken."""


class Shards(Documents):
    def __init__(
        self, files: Sequence[DataFile], remote: Sequence[RemoteFile], plan: Streaming, holds_ids: bool
    ) -> None:
        super().__init__(files, plan)
        self._remote, self.holds_ids, self._checked = remote, holds_ids, [time.monotonic()] * len(files)
        self._ends: list[int | None] = [None] * len(files)
        """Each shard that was opened, and has no checksum of its own, has one of its ends here."""
        self._was_listed = [file.stamp is not None for file in remote]
        names = [file.name.rpartition("/")[2] for file in files]  # The shards may move to another place.
        self.fingerprint = hashlib.sha256(ascii([names, files[0].columns["text"]]).encode()).hexdigest()

    @contextlib.contextmanager
    def visit(self, seed: int, lane: int, number: int) -> Iterator[Visit]:
        count, is_striped = len(self.files), self.plan.is_striped
        epoch, place = divmod(number if is_striped else number * self.plan.lanes + lane, count)
        index = int(_order(seed, epoch, lane + 1 if is_striped else 0, count)[place])
        with self._opened(index) as shard:
            blocks = np.random.RandomState([seed, epoch, index, 0]).permutation(shard.blocks).tolist()
            if is_striped:  # Rotated in each pass, so that no lane is always the shorter one.
                blocks = blocks[(lane + index + epoch) % LANES :: LANES]
            yield Visit(shard.name, epoch, [functools.partial(self._read, index, shard, b) for b in blocks])

    @contextlib.contextmanager
    def _opened(self, index: int) -> Iterator[Shard]:
        self._check(index, RECHECK_SECONDS)
        with Shard(self._remote[index], self.files[index]) as shard:
            shard.check_holds(self.holds_ids)
            if self._ends[index] is None and not self._remote[index].known_stamp().is_checksum:
                self._ends[index] = shard.ranges.checksum_of_ends()
            if not (shard.ranges.size or self._was_listed[index]):  # The survey has named the others.
                logger.warning(f"The shard {shard.name} is empty.")
            self._was_listed[index] = True
            yield shard

    def _read(self, index: int, shard: Shard, block: int) -> Iterator[Document]:
        try:
            for document in after(shard.documents(block), _held(self.files[index], block)):
                self._check(index, RECHECK_SECONDS)
                if not isinstance(document, str) or (document := self.repeats.removed_from(document)):
                    yield document
        except UserError:
            self._check(index, 0, or_fail=False)  # That would be the real cause.
            raise

    def first(self, size: int) -> list[Document]:
        with self._opened(self.plan.probe) as shard:
            return leading(shard.everything(), size)

    def held_out(self) -> list[Document]:
        documents = []
        for back in range(len(self.files)):
            if spans := self.files[index := (self.plan.probe - back) % len(self.files)].held_out:
                with self._opened(index) as shard:
                    for block, (start, stop) in enumerate(spans):
                        documents += before(shard.documents(block), stop - start)
        return documents

    def sample(self, size: int) -> list[Document]:
        chosen = evenly_spaced(len(self.files), LANES)

        def of(index: int) -> list[Document]:
            with self._opened(index) as shard:
                order = np.random.RandomState(0).permutation(shard.blocks).tolist()
                return leading((d for b in order for d in self._read(index, shard, b)), size // len(chosen))

        with concurrent.futures.ThreadPoolExecutor(LANES) as threads:
            return [document for documents in threads.map(of, chosen) for document in documents]

    def stamps(self) -> list[Any]:
        return [
            file.stamp and [*file.stamp, ends] for file, ends in zip(self._remote, self._ends, strict=True)
        ]

    def expect(self, stamps: Sequence[Any]) -> None:
        def is_touched(index: int, stamp: Any) -> bool:
            if not stamp:
                return False
            if stamp[3:] and stamp[3] is not None:
                self._ends[index] = stamp[3]
            return self._is_touched(index, Stamp(*stamp[:3]), self._remote[index].known_stamp())

        with concurrent.futures.ThreadPoolExecutor(LANES) as threads:
            files = list(itertools.compress(self.files, threads.map(is_touched, itertools.count(), stamps)))
        if files:
            logger.warning(
                f"{len(files):,} shard(s), such as {files[0].name}, have been copied or written again since "
                f"the checkpoint. {_SEEMS_THE_SAME}"
            )

    def _is_touched(self, index: int, before: Stamp, now: Stamp) -> bool:
        """Refuse a shard whose content has changed, and say whether it has only been written again."""
        if before == now:
            return False
        file, ends = self._remote[index], self._ends[index]
        is_changed = before.size != now.size and None not in (before.size, now.size)
        is_changed |= before.kind == now.kind and before.is_checksum and now.is_checksum
        if not is_changed and ends is not None:
            with contextlib.closing(Ranges(RemoteFile(file.address, dict(size=now.size)))) as ranges:
                is_changed = ranges.checksum_of_ends() != ends
        if is_changed:
            raise UserError(f"The shard {file.name} has changed since this run began. Put the original back.")
        return True

    def _check(self, index: int, seconds: float, *, or_fail: bool = True) -> None:
        file, now = self._remote[index], time.monotonic()
        if now - self._checked[index] < seconds:
            return
        self._checked[index] = now
        if file.stamp is None:
            return
        try:
            stamp = file.look()
        except UserError:
            if or_fail:
                raise
            return
        if self._is_touched(index, file.stamp, stamp):
            file.stamp = stamp
            logger.warning(f"{file.name} has been written again during this run. {_SEEMS_THE_SAME}")


class Iterated(Documents):
    """An iterable can only be read from its beginning, so it has one lane."""

    def __init__(self, file: DataFile, records: InMemory, plan: Streaming) -> None:
        super().__init__([file], plan)
        self._records, self._has_all = records, True
        self._rest = self._texts()
        self._kept = tempfile.TemporaryFile() if isinstance(records.records, Iterator) else None  # noqa: SIM115
        if self._kept:
            weakref.finalize(self, self._kept.close)
        self.fingerprint = iterable_fingerprint(self._documents())

    def _texts(self) -> Iterator[str]:
        file = self.files[0]
        return filter(None, (record.text(file.columns["text"]) for record in self._records.read(file)))

    def _documents(self) -> Iterator[str]:
        if self._kept is None:
            yield from self._texts()
            return
        if not self._has_all:
            raise UserError(
                f"The records of {self.name} have ended, and a generator cannot start again. Lower "
                "train.steps, or pass an object that can be iterated over more than once."
            )
        self._kept.seek(0)
        yield from map(json.loads, iter(self._kept.readline, b""))
        for text in self._rest:
            self._has_all = self._has_all and self._kept.tell() < KEPT_BYTES
            if self._has_all:
                self._kept.write(json.dumps(text).encode() + b"\n")
            yield text

    def _training(self) -> Iterator[Document]:
        repeats = 0
        for text in after(self._documents(), _held(self.files[0])):
            repeats = 0 if (text := self.repeats.removed_from(str(text))) else repeats + 1
            if repeats > MAX_REPEATS:  # It may never end.
                raise UserError(
                    f"The records of {self.name} only repeat those that are held out. {OVERLAP_HINT}"
                )
            if not repeats:
                yield text

    def visit(self, seed: int, lane: int, number: int) -> contextlib.AbstractContextManager[Visit]:
        return contextlib.nullcontext(Visit(self.name, number, [self._training]))

    def first(self, size: int) -> list[Document]:
        return leading(self._documents(), size)

    def held_out(self) -> list[Document]:
        return before(self._documents(), _held(self.files[0]))

    def sample(self, size: int) -> list[Document]:
        return leading(self._training(), size)


def evenly_spaced(count: int, most: int) -> list[int]:
    """Choose at `most` so many of `count` indices, from the first to the last."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int)).tolist()


def iterable_fingerprint(texts: Iterator[str]) -> str:
    return hashlib.sha256(ascii(leading(itertools.islice(texts, 100), 3 * 2**20)).encode()).hexdigest()


def _held(file: DataFile, block: int = 0) -> int:
    """Count the bytes or ids that are held out at the start of a block. Span n of a shard is block n's."""
    return sum(stop - start for start, stop in file.held_out[block : block + 1])


@functools.lru_cache(maxsize=4 * LANES)
def _order(seed: int, epoch: int, lane: int, count: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch, lane]).permutation(count)
