"""Rows of conversations with pictures, which are read when a row is taken."""

import collections
import itertools
import types
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from flaxformer_lite.data.batches import Arrays, Indices
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.examples import Tokenized
from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.media import in_threads
from flaxformer_lite.data.packing import Packed
from flaxformer_lite.data.pictures import Picture
from flaxformer_lite.decoding.pictures import picture_vectors
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.vision import PictureToken
from flaxformer_lite.tokenizing.pictures import Shown
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

NUMBERS = "picture_numbers"
"""The stored column that says which picture fills each token's place, counting from 1."""
KEPT_BYTES = 2**28
"""The most that a frozen tower keeps of its vectors, for later turns, epochs and validations."""


class FrozenTower:
    """Runs a vision tower outside the step. Until it has weights, as in a dry run, it gives zeros."""

    def __init__(self, config: ModelConfig, params: Params | None = None) -> None:
        self.config = config
        self.use(params)

    def use(self, params: Params | None) -> None:
        self._params, self._kept = params, collections.OrderedDict[str, np.ndarray]()

    def vectors(self, pictures: Sequence[Shown]) -> list[Float[np.ndarray, "count width"]]:
        if self._params is None:
            return [np.zeros((each.count, self.config.width), np.float32) for each in pictures]
        kept, new = self._kept, {each.key: each for each in pictures if each.key not in self._kept}.values()
        for each, pixels in zip(new, in_threads(Shown.pixels, new), strict=True):
            decoded = types.SimpleNamespace(cells=each.cells, pixels=pixels.view)
            kept[each.key] = picture_vectors(self._params, self.config, decoded)
        for each in pictures:
            kept.move_to_end(each.key)
        found, size = [kept[each.key] for each in pictures], sum(x.nbytes for x in kept.values())
        while size > KEPT_BYTES:
            size -= kept.popitem(last=False)[1].nbytes
        return found


class PictureSet:
    """A dataset's distinct pictures, numbered in order."""

    def __init__(self, dataset: Dataset) -> None:
        self.files = list({file.digest: file for file in dataset.media()}.values())
        self._numbers = {file.digest: number for number, file in enumerate(self.files, 1)}
        dataset.remember("pictures decode", lambda: len(in_threads(_check_decodes, self.files)))

    def numbers(self, ids: Iterable[int]) -> list[int]:
        return [self._numbers[x.picture.source.digest] if isinstance(x, PictureToken) else 0 for x in ids]


class PictureRows(Packed):
    """Adds `picture_cells`, and a frozen tower's `picture_vectors` or else `picture_pixels`."""

    def __init__(
        self, store: Tokenized, limit: int, setting: str, pictures: PictureSet, tokenizer: Tokenizer,
        config: ModelConfig, tower: FrozenTower | None,
    ) -> None:  # fmt: skip
        super().__init__(store, limit, setting)
        self.pictures, self.tokenizer, self.tower = pictures, tokenizer, tower
        self.shape: tuple[int, ...] = (self.length, config.width)
        if tower is None:  # In the step the tower reads padding too, so there is as little as possible.
            rows = (Packed.take(self, index) for index in np.arange(self.count)[:, None])
            most = max(config.tile_tokens, *(int(np.count_nonzero(row[NUMBERS])) for row in rows))
            self.shape = (most, *[config.vision_patch * config.vision_merge] * 2, 3)

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        arrays = super().take(indices)
        rows = [self._shown(numbers[numbers > 0]) for numbers in arrays[NUMBERS]]
        every = list(itertools.chain(*rows))
        made = iter(self.tower.vectors(every) if self.tower else in_threads(Shown.pixels, every))
        places = arrays.pop(NUMBERS) > 0
        cells, values = np.zeros((*places.shape, 4), np.int32), np.zeros((len(rows), *self.shape), np.float32)
        for row in np.flatnonzero(places.any(axis=1)):
            cells[row, places[row]] = np.concatenate([each.cells() for each in rows[row]])
            values[row, : places[row].sum()] = np.concatenate([next(made) for _ in rows[row]])
        return arrays | {
            "picture_cells": cells,
            "picture_vectors" if self.tower else "picture_pixels": values,
        }

    def _shown(self, numbers: Int[np.ndarray, " places"]) -> list[Shown]:
        found: list[Shown] = []
        while len(numbers):
            found.append(Shown(Picture(self.pictures.files[numbers[0] - 1]), self.tokenizer))
            numbers = numbers[found[-1].count :]
        return found


def by_name(message: dict[str, Any]) -> dict[str, Any]:
    """Name a message's pictures, for a file of predictions."""
    return {key: [each.name for _, each in x] if key == "pictures" else x for key, x in message.items()}


def _check_decodes(file: TextFile) -> None:
    Picture(file).upright()
