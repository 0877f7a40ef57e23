"""Batches of running text. A batch is a function of the seed and the step, so resuming needs no state."""

import abc
import functools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from flaxformer_lite.text.store import Store

Arrays = dict[str, np.ndarray]
Indices = Int[np.ndarray, " rows"]


class Rows(abc.ABC):
    """A dataset as numbered rows of one shape."""

    count: int
    length: int
    """Target positions in a row."""
    tokens: int
    """Real targets in all rows."""

    @abc.abstractmethod
    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        """The rows, as the loss takes them. In training, `draws` holds a random number for each."""

    def training_batch(self, seed: int, step: int, batch_size: int, rows: np.ndarray) -> Arrays:
        """The given rows, in any shape, of one step's batch. Every epoch visits each row once."""
        epochs, places = np.divmod(step * batch_size + rows.ravel().astype(np.int64), self.count)
        indices, draws = np.empty_like(places), np.empty_like(places)
        for epoch in np.unique(epochs).tolist():
            (order, draw), chosen = _shuffle(seed, epoch, self.count), epochs == epoch
            indices[chosen], draws[chosen] = order[places[chosen]], draw
        return _shaped(self.take(indices, draws), rows, rows < batch_size)

    def all_batches(self, batch_size: int, rows: np.ndarray) -> Iterator[Arrays]:
        """Every target once, in order."""
        for start in range(0, self.count, batch_size):
            real = (rows < batch_size) & (start + rows < self.count)
            yield _shaped(self.take(np.where(real, start + rows, 0).ravel()), rows, real)


@functools.lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, count: int) -> tuple[Indices, int]:
    # RandomState, unlike Generator, promises the same numbers in every version of NumPy.
    random = np.random.RandomState([seed, epoch])
    return random.permutation(count), int(random.randint(2**31))


def _shaped(arrays: Arrays, rows: np.ndarray, real: np.ndarray) -> Arrays:
    arrays["weights"] *= real.reshape(-1, 1)
    return {name: array.reshape(*rows.shape, -1) for name, array in arrays.items()} | {"rows": rows}


class Windows(Rows):
    """A run of tokens cut into windows that do not overlap. The start token stands before the first."""

    def __init__(self, store: Store, length: int, start_id: int) -> None:
        self.store, self.length, self.start_id = store, length, start_id
        self.tokens, self.count = len(store), -(-len(store) // length)

    @functools.cached_property
    def _rarely_starts(self) -> bool:
        return int(np.count_nonzero(self.store[:10_000_000] == self.start_id)) < 100

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        starts = indices.astype(np.int64) * self.length
        if draws is not None:  # Each epoch cuts at other places, and every window is full.
            starts = (starts + draws) % max(self.tokens - self.length + 1, 1)
        places = starts[:, None] + np.arange(-1, self.length)
        ids = np.asarray(self.store[np.clip(places, 0, self.tokens - 1)], np.int32)
        fresh = starts == 0
        if draws is not None and self._rarely_starts:
            # Every prompt follows the start token, which one long document would show only once.
            fresh |= (indices + draws) % 8 == 0
        ids[fresh, 0] = self.start_id
        weights = (places[:, 1:] < self.tokens).astype(np.float32)
        return {"tokens": ids[:, :-1], "targets": ids[:, 1:], "weights": weights}
