"""Windows of running text that are damaged at random: anew in each pass, and always alike in validation."""

import abc
from typing import Any

import numpy as np

from flaxformer_lite.data.batches import Arrays, Indices, Rows
from flaxformer_lite.errors import UserError


class Corrupted(Rows):
    packed = True

    def __init__(self, windows: Rows, name: str) -> None:
        """Make each row from one of the `windows`."""
        if not windows.tokens:
            raise UserError(f"{name} is too short: it leaves no tokens to train on, or none to validate on.")
        self.windows, self.count = windows, windows.count
        self.is_estimate, self.is_finite = windows.is_estimate, windows.is_finite

    @abc.abstractmethod
    def corrupted(self, ids: np.ndarray, random: np.random.RandomState) -> Arrays:
        """Corrupt one window of ids, and return it as a row."""

    def lanes(self, places: Indices) -> Indices:
        return self.windows.lanes(places)

    def streams(self, seen: int) -> list[tuple[Any, int]]:
        return self.windows.streams(seen)

    def draw(self, seed: int, places: Indices) -> Arrays:
        if not self.streams(0):
            return super().draw(seed, places)
        return self._damaged(self.windows.draw(seed, places), places % 2**32, seed + places // 2**32)

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        return self._damaged(
            self.windows.take(indices, draws), indices, 0 * indices if draws is None else draws + 1
        )

    def _damaged(self, text: Arrays, indices: Indices, passes: Indices) -> Arrays:
        rows = [
            self.corrupted(ids[is_real > 0], np.random.RandomState([index, draw]))
            for ids, is_real, index, draw in zip(
                text["targets"], text["weights"], indices, passes, strict=True
            )
        ]
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}

    @staticmethod
    def padded(length: int, **arrays: Any) -> Arrays:
        out = {name: np.zeros(length, np.float32 if name == "weights" else np.int32) for name in arrays}
        for name, values in arrays.items():
            out[name][: len(values)] = values
        return out
