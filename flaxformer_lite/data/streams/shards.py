"""Files as a stream's source: which lane reads what, and whether it is still what it was."""

import concurrent.futures
import contextlib
import functools
import hashlib
import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flaxformer_lite.data.readers import PLAIN
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.streams.shard import Document, Shard
from flaxformer_lite.data.streams.source import CHUNK, Source, Turn, leading, size_of
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import Notices
from flaxformer_lite.storage.remote import RemoteFile, Stamp

logger = Notices(__name__)

LANES = 8
RECHECK_SECONDS = 60.0


def largest(files: Sequence[RemoteFile]) -> int:
    """The last of them, as far as a listing gave their sizes."""
    sizes = [file.stamp.size or 0 if file.stamp else 0 for file in files]
    return max(range(len(files)), key=lambda index: (sizes[index], index))


class Shards(Source):
    """Many shards are dealt out whole. Of a few large ones, each lane reads every eighth stretch."""

    def __init__(self, files: Sequence[RemoteFile], data: Data, probe: Shard) -> None:
        """`probe` is one of them, open. Only it is read now, however many there are."""
        self._files, self._data, self._field = files, data, probe.field
        self.files = [file.name for file in files]
        self.name = files[0].name + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")
        names = [name.rpartition("/")[2] for name in self.files]  # The shards may move to another place.
        self.fingerprint = hashlib.sha256(ascii([names, probe.field]).encode()).hexdigest()
        self._probed, self._held = files.index(probe.ranges.file), dict[int, int]()
        self._checked = [time.monotonic()] * len(files)
        self._is_striped = len(files) < 8 * LANES and probe.stretches >= 2 * LANES
        self.lanes = len(files) if len(files) < 2 * LANES and not self._is_striped else LANES
        self.holds_ids = probe.ids is not None
        if probe.ids:
            self.first, per_byte = [], 1 / probe.ids[1].itemsize
        else:
            records, counter = self._note_fields(probe.format.read(probe, data)), itertools.count()
            self.first = leading(probe.texts(r for r, _ in zip(records, counter, strict=False)), CHUNK)
            per_byte = probe.text_per_byte(size_of(self.first), next(counter))
            self.fields = [probe.field] * (probe.format is not PLAIN)
        sizes = [file.stamp.size for file in files if file.stamp and file.stamp.size is not None]
        self.size = max(1, round(per_byte * len(files) * statistics.fmean(sizes or [probe.ranges.size])))

    @contextlib.contextmanager
    def turn(self, seed: int, lane: int, number: int) -> Iterator[Turn]:
        count, own = len(self._files), lane + 1 if self._is_striped else 0
        epoch, place = divmod(number if self._is_striped else number * self.lanes + lane, count)
        index = int(_order(seed, epoch, own, count)[place])
        with self._opened(index) as shard:
            stretches = np.random.RandomState([seed, epoch, index, 0]).permutation(shard.stretches).tolist()
            if self._is_striped:  # Turned in each pass, so that no lane is always the shorter one.
                stretches = stretches[(lane + index + epoch) % LANES :: LANES]
            yield Turn(shard.name, epoch, [functools.partial(self._read, index, shard, s) for s in stretches])

    @contextlib.contextmanager
    def _opened(self, index: int) -> Iterator[Shard]:
        self._check(index, RECHECK_SECONDS)
        with Shard(self._files[index], self._data, self._field) as shard:
            if (shard.ids is not None) != self.holds_ids:
                raise UserError(
                    f"{shard.name} and {self.files[self._probed]} must both be token ids, or text."
                )
            yield shard

    def _read(self, index: int, shard: Shard, stretch: int) -> Iterator[Document]:
        held = 0 if stretch else self._held.get(index, 0)
        try:
            for number, document in enumerate(shard.documents(stretch)):
                self._check(index, RECHECK_SECONDS)
                if self.holds_ids or number >= held:
                    yield document[held:] if self.holds_ids else document
        except UserError:
            self._check(index, 0, or_fail=False)  # That would be the real cause.
            raise

    def hold_out(self, size: int) -> tuple[str, list[Document]]:
        """Hold out the beginning of one shard or, where they are tiny, of a few."""
        documents, count = list[Document](), len(self._files)
        for index in [(self._probed - back) % count for back in range(max(1, min(LANES, count // 10)))]:
            if (left := size - sum(map(len, documents))) <= 0:
                break
            with self._opened(index) as shard:
                taken = leading(shard.documents(0) if shard.stretches else (), left)
            documents += (taken := [ids[:left] for ids in taken] if self.holds_ids else taken)
            self._held[index] = sum(map(len, taken)) if self.holds_ids else len(taken)
        more = f" and {len(self._held) - 1} more" if len(self._held) > 1 else ""
        return f"the beginning of {self.files[self._probed]}{more}", documents

    def sample(self, size: int) -> list[Document]:
        chosen = np.unique(np.linspace(0, len(self._files) - 1, LANES).round().astype(int)).tolist()

        def of(index: int) -> list[Document]:
            with self._opened(index) as shard:
                order = np.random.RandomState(0).permutation(shard.stretches).tolist()
                return leading((d for s in order for d in self._read(index, shard, s)), size // len(chosen))

        with concurrent.futures.ThreadPoolExecutor(LANES) as threads:
            return [document for documents in threads.map(of, chosen) for document in documents]

    def stamps(self) -> list[Any]:
        return [file.stamp for file in self._files]

    def expect(self, stamps: Sequence[Any]) -> None:
        def is_rewritten(file: RemoteFile, stamp: Any) -> bool:
            return bool(stamp) and _is_rewritten(file.name, Stamp(*stamp), file.known_stamp())

        with concurrent.futures.ThreadPoolExecutor(LANES) as threads:
            names = list(itertools.compress(self.files, threads.map(is_rewritten, self._files, stamps)))
        if names:
            logger.warning(
                f"{len(names):,} shard(s), such as {names[0]}, have been copied or written again since the "
                "checkpoint. Their sizes are the same, so they are taken to hold the same."
            )

    def _check(self, index: int, seconds: float, *, or_fail: bool = True) -> None:
        file, now = self._files[index], time.monotonic()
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
        if _is_rewritten(file.name, file.stamp, stamp):
            raise UserError(f"{file.name} was written while it was being read.")


def _is_rewritten(name: str, before: Stamp, now: Stamp) -> bool:
    """Refuses a certain change. Where only the time differs, it may be a copy."""
    if before.size != now.size or (before.kind == now.kind and before != now and not now.is_time):
        raise UserError(f"The shard {name} has changed since this run began. Put the original back.")
    return before.kind == now.kind and before != now


@functools.lru_cache(maxsize=4 * LANES)
def _order(seed: int, epoch: int, lane: int, count: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch, lane]).permutation(count)
