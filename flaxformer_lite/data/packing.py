"""Tokenized examples as rows: one to a row, or several that segment ids keep apart."""

import hashlib

import numpy as np
from jaxtyping import Int

from flaxformer_lite.data.batches import Arrays, Indices, Rows
from flaxformer_lite.data.examples import BYTES, CUT, Tokenized
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import cached_array

Lengths = Int[np.ndarray, "examples 2"]


class NothingFitsError(UserError):
    """Every example is too long for a row."""


class _ExampleRows(Rows):
    """Rows of the examples that fit. One with any sequence of more than `limit` tokens is left out."""

    packed = True

    def __init__(self, store: Tokenized, limit: int, setting: str) -> None:
        self.store, longest = store, store.longest
        left_out = np.unique(store.example[longest > limit])
        self.kept = np.flatnonzero(~np.isin(store.example, left_out))
        too_long = f"longer than {limit:,} tokens ({setting})"
        if not len(self.kept):
            raise NothingFitsError(f"Every {store.unit} in {store.name} is {too_long}.")
        self.examples, self.left_out = int(store.example[-1]) + 1, len(left_out)
        self.tokens, self.bytes = store.targets(self.kept), store.total(BYTES, self.kept)
        self.cut = store.total(CUT, self.kept) or 0
        if self.left_out:
            self.notes += (
                f"{store.name}: left out {self.left_out:,} {too_long}; the first is {store.unit} "
                f"{left_out[0] + 1}, and the longest has {longest.max():,}.",
            )
        if self.cut:
            self.notes += (f"{store.name}: {self.cut:,} {store.unit}(s) are cut to fit {setting}.",)


class Padded(_ExampleRows):
    """One sequence to a row. Lists are padded with zeros, and `segments` mark the real tokens."""

    def __init__(self, store: Tokenized, limit: int, setting: str) -> None:
        super().__init__(store, limit, setting)
        self.count, self.length = len(self.kept), min(limit, -(-int(store.longest[self.kept].max()) // 8) * 8)

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        store = self.store
        marks = {
            _segments_of(name): name for name in store.dtypes if name.endswith("tokens") or name == "source"
        }
        out = {name: np.zeros((len(indices), self.length), np.int32) for name in marks}
        for name, dtype in store.dtypes.items():
            out[name] = np.zeros((len(indices), self.length)[: 1 + store.is_list[name]], dtype)
        for row, sequence in enumerate(self.kept[indices]):
            columns = store.read(sequence)
            ones = {mark: np.ones(np.size(columns[name])) for mark, name in marks.items()}
            for name, values in (ones | columns).items():
                out[name][(row, slice(len(values))) if values.ndim else row] = values
        return out | {"weights": out["weights"].reshape(len(indices), -1)}


class Packed(_ExampleRows):
    """Several sequences to a row, numbered from 1 in `segments`. A `source` has `source_segments`.

    A number is repeated at each of its sequence's tokens, but one weight stands at the last alone.
    """

    def __init__(self, store: Tokenized, limit: int, setting: str) -> None:
        super().__init__(store, limit, setting)
        self._sides = {name: "source" if name.startswith("source") else "tokens" for name in store.dtypes}
        for name, side in self._sides.items():
            if not store.is_list.get(side) or (
                store.is_list[name] and (store.lengths(name) != store.lengths(side)).any()
            ):
                raise UserError(
                    f"To be packed, an example needs a list of {side}, and {name} must be as long or a "
                    "number."
                )
        sizes = np.stack([store.lengths(side) for side in (min(self._sides.values()), "tokens")], axis=1)[
            self.kept
        ]
        capacity = self.source_length, self.length = row_lengths(sizes, limit)
        key = f"packing {capacity} {hashlib.sha256(sizes.tobytes()).hexdigest()}"
        self._order = np.asarray(
            cached_array(key, np.int64, lambda: ([*row, -1] for row in pack(sizes, capacity)))
        )
        self._ends = np.concatenate([[-1], np.flatnonzero(self._order < 0)])
        self.count, self.most_in_a_row = len(self._ends) - 1, int(np.diff(self._ends).max()) - 1

    @property
    def sequences(self) -> Int[np.ndarray, " sequences"]:
        """List the store's sequences as they stand in the rows."""
        return self.kept[self._order[self._order >= 0]]

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        store, widths = self.store, {"source": self.source_length, "tokens": self.length}
        sides = {_segments_of(side): side for side in self._sides.values()} | self._sides
        out = {
            name: np.zeros((len(indices), widths[side]), store.dtypes.get(name, np.int32))
            for name, side in sides.items()
        }
        for row, index in enumerate(indices):
            ends = dict.fromkeys(self._sides.values(), 0)
            for segment, member in enumerate(self._order[self._ends[index] + 1 : self._ends[index + 1]], 1):
                columns = store.read(self.kept[member])
                spans = {side: slice(end, end + len(columns[side])) for side, end in ends.items()}
                ends = {side: span.stop for side, span in spans.items()}
                for name, side in sides.items():
                    is_one_weight = name == "weights" and not store.is_list[name]
                    span = (
                        slice(max(ends[side] - 1, spans[side].start), ends[side])
                        if is_one_weight
                        else spans[side]
                    )
                    out[name][row, span] = segment if name.endswith("segments") else columns[name]
        return out


def _segments_of(name: str) -> str:
    return "source_segments" if name == "source" else name.removesuffix("tokens") + "segments"


def row_lengths(sizes: Lengths, context: int) -> tuple[int, int]:
    """Size rows to hold the longest example and about three usual ones, in proportion on both sides."""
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
