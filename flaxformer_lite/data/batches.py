"""Rows of one shape. A batch is a function of the seed and of how many rows came before it."""

import abc
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Int, Integer

from flaxformer_lite.layers.masks import Mask

Arrays = dict[str, np.ndarray]
Indices = Int[np.ndarray, " rows"]


class Rows(abc.ABC):
    """A dataset as numbered rows of one shape."""

    count: int
    length: int
    """Target positions in a row."""
    tokens: int
    """Real targets in all rows."""
    packed: bool = False
    """Whether its rows have `segments`."""
    bytes: int | None = None
    """This is the size of the text that those targets spell, where that is known."""
    examples: int = 0
    """The number of examples that it was made from, if it has any."""
    left_out: int = 0
    """This counts the examples that were too long for a row."""
    cut: int = 0
    """This counts the examples that were truncated to fit."""
    notes: tuple[str, ...] = ()
    """What the user should be told about them."""
    batch_size: int | None = None
    """Set if the rows come in batches of their own."""
    is_finite = True
    """False if it has no end, and so no epochs."""
    is_estimate = False
    """Whether `count` and `tokens` were worked out from a sample."""
    group = 1
    """This many consecutive rows belong together, and a batch holds them all."""

    @abc.abstractmethod
    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        """Return the rows, as the loss takes them. In training, `draws` holds a random number for each."""

    def draw(self, seed: int, places: Indices) -> Arrays:
        """Return the rows at these places in an endless stream, in which every epoch visits each row once."""
        epochs, places = np.divmod(places, self.count)
        indices, draws = np.empty_like(places), np.empty_like(places)
        for epoch in np.unique(epochs).tolist():
            (order, draw), chosen = _shuffle(seed, epoch, self.count), epochs == epoch
            indices[chosen], draws[chosen] = order[places[chosen]], draw
        return self.take(indices, draws)

    def lanes(self, places: Indices) -> Indices:
        """Return the lane of a stream that each of these places is read from."""
        return np.zeros_like(places)

    def streams(self, seen: int) -> list[tuple[Any, int]]:
        """Return its streams, which keep a position, each with its share of the first `seen` rows."""
        return []

    def for_validation(self) -> "Rows":
        return self

    def training_batch(
        self, seed: int, step: int, batch_size: int, rows: np.ndarray, seen: int | None = None
    ) -> Arrays:
        """Return the given rows, in any shape, of one step's batch.

        It follows the `seen` rows of earlier steps.
        """
        first = step * batch_size if seen is None else seen
        offsets = rows.ravel().astype(np.int64)
        if self.streams(first):  # A lane's rows lie together, so that a host needs only some of the lanes.
            order = np.argsort(self.lanes(first + np.arange(batch_size)), kind="stable")
            offsets = order[np.minimum(offsets, batch_size - 1)]
        return shaped(self.draw(seed, first + offsets), rows, rows < batch_size)

    def all_batches(self, batch_size: int, rows: np.ndarray) -> Iterator[Arrays]:
        """Every target once, in order."""
        for start in range(0, self.count, batch_size):
            real = (rows < batch_size) & (start + rows < self.count)
            yield shaped(self.take(np.where(real, start + rows, 0).ravel()), rows, real)


@functools.lru_cache(maxsize=32)
def _shuffle(seed: int, epoch: int, count: int) -> tuple[Indices, int]:
    # RandomState, unlike Generator, promises the same numbers in every version of NumPy.
    random = np.random.RandomState([seed, epoch])
    return random.permutation(count), int(random.randint(2**31))


def with_dense_mask(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Write out a batch's `visible` if it is a `Mask`, because rows are split over devices as arrays."""
    if not isinstance(mask := batch.get("visible"), Mask):
        return batch
    rows, time = np.shape(batch["tokens"])[:2]
    return {**batch, "visible": np.broadcast_to(mask.dense(time, time), (rows, time, time))}


def shaped(arrays: Arrays, rows: np.ndarray, real: np.ndarray) -> Arrays:
    arrays["weights"] *= real.reshape(-1, 1)
    return {name: array.reshape(*rows.shape, *array.shape[1:]) for name, array in arrays.items()} | {
        "rows": rows
    }


class Windows(Rows):
    """A run of tokens cut into windows. The start token stands before the first or, if asked, before each.

    With a `stride`, windows overlap, and each counts only the targets that no earlier one did.
    """

    def __init__(
        self,
        store: Integer[np.ndarray, " tokens"],
        length: int,
        start_id: int,
        *,
        always_start: bool = False,
        stride: int | None = None,
    ) -> None:
        self.store, self.length, self.start_id = store, length, start_id
        self.always_start, self.stride = always_start, stride or length
        self.tokens = len(store)
        self.count = min(len(store), 1) + -(-max(len(store) - length, 0) // self.stride)

    @functools.cached_property
    def _rarely_starts(self) -> bool:
        return int(np.count_nonzero(self.store[:10_000_000] == self.start_id)) < 100

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        starts = indices.astype(np.int64) * self.stride
        if draws is not None:  # Each epoch cuts at other places, and every window is full.
            starts = (starts + draws) % max(self.tokens - self.length + 1, 1)
        places = starts[:, None] + np.arange(-1, self.length)
        ids = np.asarray(self.store[np.clip(places, 0, self.tokens - 1)], np.int32)
        fresh = (starts == 0) | self.always_start
        if draws is not None and self._rarely_starts:
            # Every prompt follows the start token, which one long document would show only once.
            fresh |= (indices + draws) % 8 == 0
        ids[fresh, 0] = self.start_id
        new = (indices[:, None] == 0) | (np.arange(self.length) >= self.length - self.stride)
        weights = (new & (places[:, 1:] < self.tokens)).astype(np.float32)
        return {"tokens": ids[:, :-1], "targets": ids[:, 1:], "weights": weights}


class Blank(Rows):
    """As many rows of zeros as anyone could ask for."""

    is_finite = False

    def __init__(self, length: int, sizes: dict[str, Any]) -> None:
        """`sizes` has the size or the shape of a row of each of the batch's arrays."""
        self.count, self.length, self.tokens, self.sizes = 2**26, length, 2**26 * length, sizes
        self.packed = "segments" in sizes

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        dtypes = {
            name: np.float32 if name in ("weights", "pixels", "scores") else np.int32 for name in self.sizes
        }
        return {
            name: np.full((len(indices), *np.atleast_1d(size)), name == "weights", dtypes[name])
            for name, size in self.sizes.items()
        }
