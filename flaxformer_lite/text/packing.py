"""Batches of pairs. Several pairs share a row, kept apart by segment ids, so one shape serves them all."""

import logging

import numpy as np
from jaxtyping import Int

from flaxformer_lite.errors import UserError
from flaxformer_lite.text.batches import Arrays, Indices, Rows
from flaxformer_lite.text.store import Store

logger = logging.getLogger(__name__)

Lengths = Int[np.ndarray, "pairs 2"]


class PackedPairs(Rows):
    """Rows for an encoder-decoder or, if `joined`, for a decoder whose loss counts only the targets."""

    def __init__(
        self,
        store: Store,
        separator: int,
        *,
        name: str,
        context: int,
        start_id: int,
        joined: bool,
        length_key: str = "model.context",
    ) -> None:
        self.store, self.start_id, self.joined = store, start_id, joined
        step = 2**24
        ends = np.concatenate(
            [np.flatnonzero(store[i : i + step] == separator) + i for i in range(0, len(store), step)]
        )
        self.starts = np.concatenate([[0], ends[:-1] + 1]).reshape(-1, 2)
        self.lengths = ends.reshape(-1, 2) - self.starts

        sizes = self.lengths
        if joined:  # The last target is not an input.
            sizes = np.repeat(sizes.sum(axis=1, keepdims=True) - 1, 2, axis=1)
        fits = sizes.max(axis=1) <= context
        too_long = f"longer than {context} tokens ({length_key})"
        if not fits.any():
            raise UserError(f"Every pair in {name} is {too_long}.")
        if not fits.all():
            logger.warning(
                f"{name}: left out {(~fits).sum():,} {too_long}; the first is pair {fits.argmin() + 1}."
            )
        kept = np.flatnonzero(fits)
        self.source_length, self.length = row_lengths(sizes[kept], context)
        self.rows = [kept[row] for row in pack(sizes[kept], (self.source_length, self.length))]
        self.count, self.tokens = len(self.rows), int(self.lengths[kept, 1].sum())
        self.padding = 1 - sizes[kept].sum() / (self.count * (self.source_length + self.length))

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        shape = (len(indices), self.length)
        out: Arrays = {name: np.zeros(shape, np.int32) for name in ("tokens", "targets", "segments")}
        out["weights"] = np.zeros(shape, np.float32)
        if not self.joined:
            out |= {
                name: np.zeros((len(indices), self.source_length), np.int32)
                for name in ("source", "source_segments")
            }
        store = np.asarray(self.store)
        for row, index in enumerate(indices):
            read = written = 0
            for segment, pair in enumerate(self.rows[index], 1):
                source, target = (
                    store[a : a + n] for a, n in zip(self.starts[pair], self.lengths[pair], strict=True)
                )
                if not self.joined:
                    span = row, slice(read, read := read + len(source))
                    out["source"][span], out["source_segments"][span] = source, segment
                ids = np.concatenate([source if self.joined else [self.start_id], target])
                span = row, slice(written, written := written + len(ids) - 1)
                out["tokens"][span], out["targets"][span], out["segments"][span] = ids[:-1], ids[1:], segment
                out["weights"][row, written - len(target) : written] = 1
        return out


def row_lengths(sizes: Lengths, context: int) -> tuple[int, int]:
    """Rows that hold the longest pair and about three usual ones, in the proportion of the two sides."""
    usual = sizes.mean(axis=0)
    lengths = usual * max(3, (sizes.max(axis=0) / usual).max())
    source, target = (min(context, -(-int(length + 0.5) // 8) * 8) for length in lengths)
    return source, target


def pack(sizes: Lengths, capacity: tuple[int, int]) -> list[list[int]]:
    """Put each pair, taken in a fixed shuffled order, into the fullest of a few open rows that has room."""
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
