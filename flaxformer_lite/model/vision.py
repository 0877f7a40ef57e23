"""Pictures among a decoder's tokens: the vision tower that makes their vectors, and where those stand.

The tower is an encoder of the usual blocks. Its connector joins each square of `vision_merge`² patches into
one vector, which stands in for the embedding of one token. That token's square of the picture is its cell.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.dense import dense, dense_specs
from flaxformer_lite.layers.feed_forward import ACTIVATIONS
from flaxformer_lite.layers.masks import Mask, segment_mask
from flaxformer_lite.layers.parameters import Param, Params, Specs
from flaxformer_lite.layers.positions import token_positions
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.context import Context
from flaxformer_lite.model.front_ends import AnyArray
from flaxformer_lite.model.precision import Stream, compute_dtype, matmul_precision
from flaxformer_lite.model.stack import stack
from flaxformer_lite.model.taps import Taps

Pictures = Mapping[str, Any]
"""The tokens' `cells`, and each row's picture tokens in order, as `vectors` or else as `pixels`.

A cell is a token's row and column, and the numbers of rows and columns of its picture or tile.
Text has zeros."""


def vision_specs(config: ModelConfig) -> Specs:
    """Declare what the tower has around its blocks."""
    width, pixels = config.vision_width, 3 * config.vision_frames * config.vision_patch**2
    merged, is_native = width * config.vision_merge**2, config.vision_kind == "native"
    connector = {"down": dense_specs(merged, config.width, ("merged", "width"), bias=is_native)}
    if is_native:
        connector["up"] = dense_specs(merged, merged, ("width", "merged"), bias=True)
    return {
        "patches": dense_specs(pixels, width, ("pixels", "width"), bias=True),
        "positions": Param((config.vision_grid**2, width), ("position", "width"), std=0.02),
        "connector": connector,
    }


def encode_pictures(
    params: Params,
    config: ModelConfig,
    pixels: Float[Array, "batch count side side 3"],
    cells: Int[Array, "batch count 4"],
) -> Float[Array, "batch count width"]:
    """Run the tower. A row holds whole pictures or tiles, one after another, and then any padding."""
    (batch, count), merge, patch = pixels.shape[:2], config.vision_merge, config.vision_patch
    if pixels.shape[2:] != (merge * patch, merge * patch, 3) or count % config.tile_tokens:
        raise UserError(
            f"pixels must be [batch, a multiple of {config.tile_tokens}, {merge * patch}, {merge * patch}, "
            f"3], not {list(pixels.shape)}."
        )
    if config.vision_kind == "tiles":  # Each tile is a row of its own, so nothing is masked.
        cells, mask = cells.reshape(-1, config.tile_tokens, 4), Mask()
    else:
        starts = (cells[..., :2] == 0).all(axis=-1)  # Padding counts too, so that it joins no picture.
        mask = segment_mask(jnp.repeat(jnp.cumsum(starts, axis=1), merge**2, axis=1))
    cells, inside = cells[:, :, None], jnp.indices((merge, merge)).reshape(2, -1).T[None, None]
    places = (cells[..., :2] * merge + inside).reshape(len(cells), -1, 2)
    sizes = jnp.repeat(cells[:, :, 0, 2:] * merge, merge**2, axis=1)

    # A tower that also reads video takes a still picture as several equal frames.
    patches = pixels.reshape(-1, merge, patch, merge, patch, 3, 1).transpose(0, 1, 3, 5, 6, 2, 4)
    patches = jnp.repeat(patches, config.vision_frames, axis=4).reshape(*places.shape[:2], -1)
    own, dtype = params["vision"], compute_dtype(config)
    with matmul_precision(config):
        x = dense(own["patches"], patches.astype(dtype)).astype(jnp.float32)
    x += _stretched(own["positions"], config.vision_grid, places, sizes)
    order = jnp.arange(x.shape[1])[None]
    context = Context(config.tower, {}, Taps(), mask, order, is_decoder=False, coordinates=places)
    x = stack(own["encoder"], x, context)[0].reshape(batch, count, -1).astype(dtype)
    with matmul_precision(config):
        if "up" in own["connector"]:
            x = ACTIVATIONS["gelu"](dense(own["connector"]["up"], x))
        return dense(own["connector"]["down"], x).astype(jnp.float32)


def _stretched(
    table: Float[Array, "squares width"],
    side: int,
    places: Int[Array, "batch patches 2"],
    sizes: Int[Array, "batch patches 2"],
) -> Float[Array, "batch patches width"]:
    """Stretch a square of learned positions over each picture, corner to corner, bilinearly."""
    steps = jnp.maximum(sizes - 1, 1)
    low, rest = jnp.divmod(places * (side - 1), steps)
    corners = (low, 1 - rest / steps), (jnp.minimum(low + 1, side - 1), rest / steps)
    return sum(  # type: ignore[return-value]
        jnp.asarray(table)[y[..., 0] * side + x[..., 1]] * (down[..., :1] * across[..., 1:])
        for y, down in corners
        for x, across in corners
    )


def with_pictures_placed(params: Params, config: ModelConfig, x: Stream, pictures: Pictures | None) -> Stream:
    """Put the pictures' vectors in place of their tokens' embeddings. A token that lacks one gives NaN."""
    if pictures is None:
        return x
    if not config.vision_layers:
        raise UserError("This model has no vision tower, so it takes no pictures.")
    if set(pictures) not in ({"cells", "vectors"}, {"cells", "pixels"}):
        raise UserError('pictures must be a dict of "cells", and of "vectors" or "pixels".')
    if (cells := jnp.asarray(pictures["cells"])).shape != (*x.shape[:2], 4):
        raise UserError(f"cells must have the shape {(*x.shape[:2], 4)}, not {cells.shape}.")
    is_picture, vectors = cells[..., 2] > 0, pictures.get("vectors")
    if vectors is None:
        pixels = jnp.asarray(pictures["pixels"])
        first = jnp.take_along_axis(cells, jnp.argsort(~is_picture, axis=1)[..., None], axis=1)
        first = jnp.take(first, jnp.arange(pixels.shape[1]), axis=1, fill_value=0)
        vectors = encode_pictures(params, config, pixels, first)
    placed = jnp.take_along_axis(jnp.asarray(vectors), token_positions(is_picture)[..., None], axis=1)
    return jnp.where(is_picture[..., None], placed.astype(x.dtype), x)


def position_steps(cells: Int[AnyArray, "*batch 4"]) -> Int[AnyArray, "*batch"]:
    """Count how far each token moves multimodal RoPE's time on.

    A picture's tokens all stand at one time, and the text goes on as much later as its longer side is long.
    """
    is_last = (cells[..., :2] == cells[..., 2:] - 1).all(axis=-1)
    return (cells[..., 2] == 0) + is_last * cells[..., 2:].max(axis=-1)


def with_coordinates(
    context: Context, pictures: Pictures | None, saved: Int[Array, " batch"] | None = None
) -> Context:
    """Give multimodal RoPE each token's time, height and width. Cached pictures have `saved` positions."""
    if not context.config.rotary_sections or (pictures is None and saved is None):
        return context
    if context.own_positions is not None:
        if pictures is not None:
            raise UserError("This model takes its positions from its pictures, so leave out positions=.")
        return context
    times = context.places if saved is None else context.places - saved[:, None]
    if pictures is None:
        return dataclasses.replace(context, own_positions=times)
    cells, segments = jnp.asarray(pictures["cells"]), context.mask.key_segments
    times += token_positions(jnp.asarray(position_steps(cells)), segments=segments)
    times -= token_positions(jnp.ones(cells.shape[:2], bool), segments=segments)
    coordinates = times[..., None] + jnp.pad(cells[..., :2], ((0, 0), (0, 0), (1, 0)))
    return dataclasses.replace(context, own_positions=times, coordinates=coordinates)


class PictureToken(int):
    """The id that holds a picture's places among the tokens. One object stands at all of them.

    It equals only the token of the same picture, so two prompts never share a KV cache by mistake.
    """

    picture: Any
    """It has a `key` and a `count` of tokens, and gives their `cells()` and `pixels()`."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PictureToken) and self.picture.key == other.picture.key

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.picture.key)


def shown_in(ids: Iterable[int]) -> list[Any]:
    """List the pictures among these tokens, in order."""
    return list(dict.fromkeys(token.picture for token in ids if isinstance(token, PictureToken)))


def cells_of(ids: Sequence[int]) -> Int[np.ndarray, "time 4"]:
    """Return each token's cell. The tokens may begin inside a picture, but not end in one."""
    cells = np.zeros((len(ids), 4), np.int32)
    if places := [place for place, token in enumerate(ids) if isinstance(token, PictureToken)]:
        cells[places] = np.concatenate([picture.cells() for picture in shown_in(ids)])[-len(places) :]
    return cells
