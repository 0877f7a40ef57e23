"""Running the vision tower on the pictures in prompts: once for each, and in few compiled shapes."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from flaxformer_lite.decoding.decoder import Decoder, bucket
from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.layout import mesh_of, tracing_on
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.vision import Pictures, cells_of, encode_pictures, shown_in

Seen = dict[str, Float[np.ndarray, "count width"]]
"""The vectors of pictures that the tower has read, by their keys."""


def picture_vectors(params: Params, config: ModelConfig, picture: Any) -> Float[np.ndarray, "count width"]:
    """Run the tower on one picture: a tile at a time, or whole and padded by up to a half."""
    if not config.vision_layers:
        raise UserError("This model has no vision tower, so it takes no pictures.")
    pixels, cells, size = picture.pixels(), picture.cells(), config.tile_tokens
    if config.vision_kind == "native":
        size = bucket(len(cells), 2**31, least=64)
        size = size * 3 // 4 if 64 < len(cells) <= size * 3 // 4 else size

    def pieces(x: np.ndarray) -> np.ndarray:
        padded = np.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(-1, 1, size, *x.shape[1:])

    tower = {"vision": params["vision"]}
    mesh = mesh_of(jax.tree.leaves(tower)[0])
    vectors = [
        _encoded(tower, config, mesh, *each) for each in zip(pieces(pixels), pieces(cells), strict=True)
    ]
    return np.concatenate(vectors, axis=1)[0, : len(cells)]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _encoded(params: Params, config: ModelConfig, mesh: Any, pixels: Array, cells: Array) -> Array:
    with tracing_on(mesh):
        return encode_pictures(params, config, pixels, cells)


def pictures_in(decoder: Decoder, rows: Sequence[Sequence[int]], length: int, seen: Seen) -> Pictures | None:
    """Make `forward`'s pictures for rows that are padded to `length`, and add the new ones to `seen`."""
    if not any(shown := list(map(shown_in, rows))):
        return None
    cells = np.zeros((len(rows), length, 4), np.int32)
    vectors = np.zeros((len(rows), length, decoder.config.width), np.float32)
    for index, (row, pictures) in enumerate(zip(rows, shown, strict=True)):
        for picture in pictures:
            if picture.key not in seen:
                seen[picture.key] = decoder.finite(
                    lambda d, x: picture_vectors(d.params, d.config, x), picture
                )
        cells[index, : len(row)] = cells_of(row)
        if count := np.count_nonzero(cells[index, :, 2]):
            vectors[index, :count] = np.concatenate([seen[picture.key] for picture in pictures])[-count:]
    return {"cells": cells, "vectors": vectors}


def forget_others(seen: Seen, rows: Sequence[Sequence[int]]) -> None:
    """Keep only the pictures of these rows, so that memory stays bounded."""
    for key in seen.keys() - {picture.key for row in rows for picture in shown_in(row)}:
        del seen[key]
