"""Batches of examples. Several share a row, kept apart by segment ids, so one shape serves them all."""

import hashlib

import numpy as np
from jaxtyping import Int

from flaxformer_lite.data.batches import Arrays, Indices, Rows
from flaxformer_lite.data.tokens import COUNTED, ID, LAST, Store
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import Notices, cached_array

logger = Notices(__name__)

Lengths = Int[np.ndarray, "examples 2"]

GROUP_END = [0], [False]
"""A sequence of one token, which predicts nothing and so can be no example's own."""


class Sequences:
    """A store of examples that have `sides` sequences each, less the examples that do not fit a row."""

    def __init__(
        self,
        store: Store,
        sides: int,
        *,
        name: str,
        unit: str,
        context: int,
        setting: str,
        source: bool = False,
        grouped: bool = False,
    ) -> None:
        """With `source`, the first sequence is only read.

        The others also predict, so they take one place less. If `grouped`, an example has any number of
        sequences and then `GROUP_END`. `kept` then numbers sequences, and `left_out` still numbers examples.
        """
        self.store, ends, counted, total = np.asarray(store), [], [], 0
        for start in range(0, len(store), 2**24):
            piece = self.store[start : start + 2**24]
            last, running = np.flatnonzero(piece >= LAST), np.cumsum((piece & COUNTED) > 0, dtype=np.int32)
            ends.append(last + start + 1)
            counted.append(total + running[last].astype(np.int64))
            total += int(running[-1])
        self.lengths = np.diff(np.concatenate([[0], *ends])).reshape(-1, sides)
        self.starts = np.concatenate(ends).reshape(-1, sides) - self.lengths
        self.sizes = self.lengths - (np.arange(sides) >= source)

        longest, too_long = self.sizes.max(axis=1), f"longer than {context} tokens ({setting})"
        closes = longest == 0 if grouped else np.ones(len(longest), bool)
        example = np.cumsum(closes) - closes
        self.left_out = np.unique(example[longest > context])
        if len(self.left_out) == closes.sum():
            raise UserError(f"Every {unit} in {name} is {too_long}.")
        if len(self.left_out):
            logger.warning(
                f"{name}: left out {len(self.left_out):,} {too_long}; the first is {unit} "
                f"{self.left_out[0] + 1}, and the longest has {self.sizes.max():,}."
            )
        fits = ~np.isin(example, self.left_out) & ~(closes & grouped)
        self.kept = np.flatnonzero(fits)
        self.counted = int(np.diff(np.concatenate([[0], *counted])).reshape(-1, sides)[fits].sum())

    def counted_gaps(self) -> Int[np.ndarray, " counted"]:
        """How far each counted token lies behind the one before, or behind its sequence's first."""
        marked = np.union1d(np.flatnonzero(self.store & COUNTED), self.starts)
        return np.diff(marked)[(self.store[marked[1:]] & COUNTED) > 0]

    def read(self, example: int, side: int) -> tuple[Int[np.ndarray, " tokens"], np.ndarray]:
        """The ids, and whether each is counted."""
        start = self.starts[example, side]
        marked = self.store[start : start + self.lengths[example, side]]
        return marked & ID, (marked & COUNTED) > 0


class Packed(Rows):
    """Rows for a decoder or, if the examples have two sequences, for an encoder and a decoder."""

    packed = True

    def __init__(self, sequences: Sequences, context: int) -> None:
        self.sequences, self.has_source = sequences, sequences.sizes.shape[1] == 2
        sizes = sequences.sizes[sequences.kept][:, [0, -1]]
        capacity = self.source_length, self.length = row_lengths(sizes, context)
        key = f"packing {capacity} {hashlib.sha256(sizes.tobytes()).hexdigest()}"
        self._order = np.asarray(
            cached_array(key, np.int64, lambda: ([*row, -1] for row in pack(sizes, capacity)))
        )
        self._ends = np.concatenate([[-1], np.flatnonzero(self._order < 0)])
        self.most_in_a_row = int(np.diff(self._ends).max()) - 1
        self.count, self.tokens, self.left_out = (
            len(self._ends) - 1,
            sequences.counted,
            len(sequences.left_out),
        )

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        shape = (len(indices), self.length)
        out: Arrays = {name: np.zeros(shape, np.int32) for name in ("tokens", "targets", "segments")}
        out["weights"] = np.zeros(shape, np.float32)
        if self.has_source:
            out |= {
                name: np.zeros((len(indices), self.source_length), np.int32)
                for name in ("source", "source_segments")
            }
        for row, index in enumerate(indices):
            read = written = 0
            members = self._order[self._ends[index] + 1 : self._ends[index + 1]]
            for segment, example in enumerate(self.sequences.kept[members], 1):
                if self.has_source:
                    source, _ = self.sequences.read(example, 0)
                    span = row, slice(read, read := read + len(source))
                    out["source"][span], out["source_segments"][span] = source, segment
                ids, counted = self.sequences.read(example, -1)
                span = row, slice(written, written := written + len(ids) - 1)
                out["tokens"][span], out["targets"][span], out["segments"][span] = ids[:-1], ids[1:], segment
                out["weights"][span] = counted[1:]
        return out


def row_lengths(sizes: Lengths, context: int) -> tuple[int, int]:
    """Rows that hold the longest example and about three usual ones, in the proportion of the two sides."""
    usual = sizes.mean(axis=0)
    lengths = usual * max(3, (sizes.max(axis=0) / usual).max())
    source, target = (min(context, -(-int(length + 0.5) // 8) * 8) for length in lengths)
    return source, target


def pack(sizes: Lengths, capacity: tuple[int, int]) -> list[list[int]]:
    """Put each example, in a fixed shuffled order, into the fullest of a few open rows that has room."""
    pool = 128
    room = np.tile(np.array(capacity)[:, None], (1, pool))
    open_rows: list[list[int]] = [[] for _ in range(pool)]
    closed = []
    order = np.random.RandomState(0).permutation(len(sizes))
    for pair, (source, target) in zip(order.tolist(), sizes[order].tolist(), strict=True):
        total = room[0] + room[1]
        left = np.where((room[0] >= source) & (room[1] >= target), total, 2**40)
        row = int(left.argmin())
        if left[row] == 2**40:
            row = int(total.argmin())
            closed.append(open_rows[row])
            open_rows[row], room[:, row] = [], capacity
        open_rows[row].append(pair)
        room[0, row] -= source
        room[1, row] -= target
    return closed + [row for row in open_rows if row]
