"""A stream as rows. Places go to the lanes in turn, so a row depends on no lane but its own."""

import functools
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from flaxformer_lite.data.batches import Arrays, Indices, Rows
from flaxformer_lite.data.dataset import END, pieces_of
from flaxformer_lite.data.streams.lanes import Lane, Mark, chunks
from flaxformer_lite.data.streams.shard import Document, size_of
from flaxformer_lite.data.streams.sources import Documents
from flaxformer_lite.errors import UserError
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

AT_ONCE = 2**19
"""Characters in one call of the tokenizer, which needs many times their memory."""


class StreamError(UserError):
    pass


class Streamed(Rows):
    is_estimate = True

    def __init__(
        self, source: Documents, tokenizer: Tokenizer, length: int, between: Sequence[int], always_start: bool
    ) -> None:
        self.source, self.tokenizer, self.length, self.between = source, tokenizer, length, list(between)
        self.always_start, self.is_finite = always_start, source.plan.is_size_known
        self.tokens = source.plan.size
        if not source.holds_ids and (some := source.first(AT_ONCE)):
            self.tokens = round(source.plan.size * len(self._text(some)) / size_of(some))
        self.count = max(1, self.tokens // length)
        self._marks, self._lanes = [Mark()] * source.plan.lanes, dict[int, Lane]()
        self._shift, self._epoch = 0, 0

    def lanes(self, places: Indices) -> Indices:
        return (places + self._shift) % self.source.plan.lanes

    def streams(self, seen: int) -> list[tuple[Any, int]]:
        return [(self, seen)]

    def draw(self, seed: int, places: Indices) -> Arrays:
        rows, numbers = np.divmod(places + self._shift, self.source.plan.lanes)
        lanes = {number: self._lane(seed, number) for number in np.unique(numbers).tolist()}
        ids = np.empty((len(places), self.length + 1), np.int32)
        for number, lane in lanes.items():
            try:
                ids[numbers == number] = lane.take(rows[numbers == number])
            except UserError as error:
                raise StreamError(error.wording) from error
            except Exception as error:  # The user's iterable may raise anything.
                raise StreamError(f"Reading {self.source.name} raised {error!r}.") from error
        for lane in lanes.values():
            lane.read_ahead()
        if (epoch := min(lane.epoch for lane in lanes.values())) > self._epoch == 0:
            logger.info(f"All of {self.source.name} has been read, so it is read again, in another order.")
            self._epoch = epoch
        return self._batch(ids)

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        """Return blank rows of the right shape, since a stream's rows have no indices."""
        return self._batch(np.zeros((len(indices), self.length + 1), np.int32))

    def _batch(self, ids: np.ndarray) -> Arrays:
        if self.always_start:
            ids[:, 0] = self.tokenizer.start_id
        weights = np.ones((len(ids), self.length), np.float32)
        return {"tokens": ids[:, :-1], "targets": ids[:, 1:], "weights": weights}

    def _lane(self, seed: int, number: int) -> Lane:
        if number not in self._lanes:
            mark, has_ids = self._marks[number], self.source.holds_ids
            stride = self.length + has_ids
            if has_ids:  # They are laid out in whole rows, and a run may resume with another length.
                mark = mark._replace(skip=-(-mark.skip // stride) * stride)
            ahead = chunks(
                self.source, self._rows_of_ids if has_ids else self._shuffled, seed, number, mark.place
            )
            self._lanes[number] = Lane(ahead, mark, self.length + 1, stride)
        return self._lanes[number]

    def _shuffled(self, documents: list[Document], random: np.random.RandomState) -> np.ndarray:
        return self._text([documents[index] for index in random.permutation(len(documents))])

    def _text(self, documents: list[Document]) -> np.ndarray:
        pieces, parts = itertools.chain(pieces_of([str(document)] for document in documents), [END]), []
        dtype = np.uint16 if self.tokenizer.size <= 2**16 else np.uint32
        for some in iter(functools.partial(_some, pieces), []):
            encoded = iter(self.tokenizer.encode_batch([piece for piece in some if piece is not END]))
            parts += [np.asarray(self.between if piece is END else next(encoded), dtype) for piece in some]
        return np.concatenate(parts)

    def _rows_of_ids(self, documents: list[Document], random: np.random.RandomState) -> np.ndarray:
        """Shuffle the ids as whole rows, so that no row joins ids that the file keeps apart."""
        ids = checked_ids(np.asarray(documents[0]), self.tokenizer)
        count, spare = divmod(max(len(ids) - 1, 0), self.length)
        starts = random.randint(spare + 1) + self.length * random.permutation(count)
        return ids[starts[:, None] + np.arange(self.length + 1)].ravel()

    @property
    def waited(self) -> float:
        return sum(lane.waited for lane in self._lanes.values())

    def position(self, seen: int) -> dict[str, Any]:
        """Return the position after `seen` rows, as JSON. Other hosts know more of their own lanes."""
        marks = [self._lanes[n].mark if n in self._lanes else mark for n, mark in enumerate(self._marks)]
        return dict(rows=seen + self._shift, marks=marks, stamps=self.source.stamps())

    def seek(self, position: dict[str, Any], seen: int) -> None:
        """Go to a position. `seen` differs from its count of rows if a mixture's weights have changed."""
        self.source.expect(position["stamps"])
        self.close()
        self._marks = [Mark(row, tuple(place), *rest) for row, place, *rest in position["marks"]]
        self._shift = position["rows"] - seen

    def close(self) -> None:
        for number, lane in self._lanes.items():
            self._marks[number] = lane.mark
            lane.close()
        self._lanes = {}


def checked_ids(ids: np.ndarray, tokenizer: Tokenizer, place: str = "") -> np.ndarray:
    if (most := int(ids.max(initial=0))) >= tokenizer.size:
        raise UserError(
            f"{place}there is the token id {most:,}, and the tokenizer has only {tokenizer.size:,} tokens. "
            "Name the one that made these ids, with tokenizer.path."
        )
    return ids


def _some(pieces: Any) -> list[str | None]:
    taken, total = [], 0
    for piece in pieces:
        taken.append(piece)
        if (total := total + len(piece or "")) >= AT_ONCE:
            break
    return taken


def merged(positions: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Merge the hosts' stream positions, taking the furthest in each lane."""
    marks = [
        max(each, key=lambda mark: mark[0]) for each in zip(*(p["marks"] for p in positions), strict=True)
    ]
    stamps = [
        max(each, key=lambda stamp: sum(part is not None for part in stamp or ()))
        for each in zip(*(p["stamps"] for p in positions), strict=True)
    ]
    return positions[0] | dict(marks=marks, stamps=stamps)
