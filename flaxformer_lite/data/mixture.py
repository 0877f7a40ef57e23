"""Several sources in one stream of rows, each with its share."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flaxformer_lite.data.batches import Arrays, Indices, Rows
from flaxformer_lite.errors import UserError

PERIOD = 10_000
"""The sources take turns in a pattern of this many rows."""


class Mixture(Rows):
    """Each source goes through its own rows in its own epochs, however small its share."""

    def __init__(self, sources: Sequence[Rows], weights: Sequence[float]) -> None:
        self.sources, self.shares = sources, np.array(weights) / sum(weights)
        self.turns = np.round(PERIOD * self.shares).astype(np.int64)
        if not self.turns.all():
            raise UserError(f"Each of data.weights must be at least 1/{PERIOD:,} of their sum.")
        # A source's turns are spaced evenly, so that every batch has nearly the right shares.
        order = np.argsort(np.concatenate([(np.arange(n) + 0.5) / n for n in self.turns]), kind="stable")
        self.source_of = np.repeat(np.arange(len(sources)), self.turns)[order]
        self.turn_of = np.concatenate([np.arange(n) for n in self.turns])[order]
        self.count, self.tokens = sum(rows.count for rows in sources), sum(rows.tokens for rows in sources)
        self.length = max(rows.length for rows in sources)
        self._blanks = [rows.take(np.zeros(1, np.int64)) for rows in sources]
        self.packed, self.group = any(rows.packed for rows in sources), sources[0].group
        self.is_estimate = any(rows.is_estimate for rows in sources)
        self.is_finite = all(rows.is_finite for rows in sources)

    def _shared_out(self, places: Indices) -> Iterator[tuple[Rows, np.ndarray, Indices]]:
        """Yield each source with its share of these places, and where they lie in its own stream."""
        groups, members = np.divmod(places, self.group)
        periods, slots = np.divmod(groups, len(self.source_of))
        for index, rows in enumerate(self.sources):
            if (mine := self.source_of[slots] == index).any():
                turns = periods[mine] * self.turns[index] + self.turn_of[slots[mine]]
                yield rows, mine, turns * self.group + members[mine]

    def lanes(self, places: Indices) -> Indices:
        lanes = np.zeros_like(places)
        for rows, mine, own in self._shared_out(places):
            lanes[mine] = rows.lanes(own)
        return lanes

    def streams(self, seen: int) -> list[tuple[Any, int]]:
        periods, slot = divmod(seen, len(self.source_of))
        counts = periods * self.turns + np.bincount(self.source_of[:slot], minlength=len(self.sources))
        return [
            each
            for rows, count in zip(self.sources, counts.tolist(), strict=True)
            for each in rows.streams(count)
        ]

    def draw(self, seed: int, places: Indices) -> Arrays:
        out: Arrays = {}
        for name in {name for blank in self._blanks for name in blank}:
            like = "tokens" if name == "segments" else name  # Running text has tokens, and no segments.
            each = [blank[like] for blank in self._blanks if like in blank]
            out[name] = np.zeros((len(places), *np.max([x.shape for x in each], axis=0)[1:]), each[0].dtype)
        for rows, mine, own in self._shared_out(places):
            arrays = rows.draw(seed, own)
            if self.packed and not rows.packed:
                arrays["segments"] = np.ones_like(arrays["tokens"])
            for name, array in arrays.items():
                corner: Any = (mine, *map(slice, array.shape[1:]))
                out[name][corner] = array
        return out

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        return self.draw(0, indices)
