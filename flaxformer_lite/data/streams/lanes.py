"""A lane: one endless run of tokens, which a thread prepares a little ahead of its use."""

import collections
import concurrent.futures
import itertools
import logging
import threading
import time
import zlib
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Integer

from flaxformer_lite.data.settings import OVERLAP_HINT
from flaxformer_lite.data.streams.shard import Document, leading
from flaxformer_lite.data.streams.sources import Documents
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.remote import unwanted

logger = logging.getLogger(__name__)

CHUNK = 3 * 2**20
"""About so many characters are shuffled and tokenized together."""

Place = tuple[int, int, int]
"""A visit of the lane, a block of that visit, and a chunk of that block."""
Encode = Callable[[list[Document], np.random.RandomState], Integer[np.ndarray, " tokens"]]


class Chunk(NamedTuple):
    place: Place
    name: str
    epoch: int
    checksum: int
    tokens: np.ndarray


class Mark(NamedTuple):
    """The lane's `row` begins `skip` tokens into the chunk at `place`."""

    row: int = 0
    place: Place = (0, 0, 0)
    skip: int = 0
    checksum: int | None = None
    is_strict: bool = True
    """False if an earlier release cut the chunks, so that another checksum need not mean another file."""


def chunks(
    source: Documents, encode: Encode, seed: int, lane: int, start: Place
) -> Generator[Chunk, None, None]:
    """Yield a lane's chunks from `start` on. Earlier ones of that block are read, but not tokenized."""
    idle = 0
    for number in itertools.count(start[0]):
        if (idle := idle + 1) > 64 * max(len(source.files), 1):
            raise UserError(
                f"{source.name} is too short to stream: nothing is left to fill a row, once validation and "
                f"its repeats are out. {OVERLAP_HINT}"
            )
        with source.visit(seed, lane, number) as visit:
            for block, read in enumerate(visit.blocks):
                documents = read() if (number, block) >= start[:2] else iter(())
                for index in itertools.count():
                    if not (some := leading(documents, CHUNK)):
                        break
                    if (place := (number, block, index)) < start:
                        continue
                    try:
                        tokens = encode(some, np.random.RandomState([seed, lane, *place]))
                    except UserError as error:
                        raise UserError(f"{visit.name}: {error.wording}") from error
                    idle *= not len(tokens)
                    yield Chunk(place, visit.name, visit.epoch, _checksum(some), tokens)


def _checksum(documents: Sequence[Document]) -> int:
    checksum = 0
    for document in documents:
        checksum = zlib.crc32(document.encode() if isinstance(document, str) else document.data, checksum)
    return checksum


class Lane:
    """Row i is the `width` tokens that begin i × `stride` into the lane. Rows are taken in order."""

    def __init__(self, ahead: Generator[Chunk, None, None], mark: Mark, width: int, stride: int) -> None:
        self.mark, self.waited, self.epoch = mark, 0.0, 0
        self._chunks, self._width, self._stride = ahead, width, stride
        self._held = collections.deque[Chunk]()
        self._closed = threading.Event()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "lane", unwanted.set, (self._closed,))
        self._coming = collections.deque([self._thread.submit(next, ahead)])

    def take(self, rows: Int[np.ndarray, " rows"]) -> Int[np.ndarray, "rows width"]:
        """Return the tokens of these rows, and move the mark to the first of them."""
        first, mark = int(rows.min()), self.mark
        assert first >= mark.row
        if not self._held:
            self._fetch()
            chunk = self._held[0]
            if mark.checksum is not None and (mark.place, mark.checksum) != (chunk.place, chunk.checksum):
                if mark.is_strict:
                    raise UserError(
                        f"{chunk.name} has changed since this run read it. Put the original back."
                    )
                logger.warning(
                    f"{chunk.name} gives other text than it did, so the run goes on near its place."
                )
        skip = mark.skip + (first - mark.row) * self._stride
        while skip >= len(self._held[0].tokens):
            if len(self._held) == 1:
                self._fetch()
            skip -= len(self._held.popleft().tokens)
        self.mark, self.epoch = (
            Mark(first, self._held[0].place, skip, self._held[0].checksum),
            self._held[0].epoch,
        )
        starts = (rows - first) * self._stride
        pieces, left = list[np.ndarray](), int(starts.max()) + self._width
        while left:
            if len(pieces) == len(self._held):
                self._fetch()
            pieces.append(self._held[len(pieces)].tokens[skip : skip + left])
            skip, left = 0, left - len(pieces[-1])
        return np.concatenate(pieces)[starts[:, None] + np.arange(self._width)].astype(np.int32)

    def _fetch(self) -> None:
        began = time.perf_counter()
        coming = self._coming.popleft() if self._coming else self._thread.submit(next, self._chunks)
        self._held.append(coming.result())
        self.waited += time.perf_counter() - began

    def read_ahead(self) -> None:
        """Prepare the next chunks. Call this once every lane has what the present step needs."""
        while len(self._coming) < 2:
            self._coming.append(self._thread.submit(next, self._chunks))

    def close(self) -> None:
        self._closed.set()
        for future in self._coming:
            future.cancel()
        self._thread.submit(self._chunks.close)
        self._thread.shutdown(wait=False)
