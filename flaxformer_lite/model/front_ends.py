"""How tokens, pictures and sound become vectors. From there on the blocks treat them alike."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.dense import dense, dense_specs
from flaxformer_lite.layers.feed_forward import ACTIVATIONS
from flaxformer_lite.layers.kernels.quantized import Quantized, look_up
from flaxformer_lite.layers.parameters import Param, Params, Specs
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.precision import Stream, compute_dtype, matmul_precision

AnyArray = Array | np.ndarray


def front_end_specs(config: ModelConfig) -> Specs:
    width = config.width
    if config.patch_size:
        patches = dense_specs(3 * config.patch_size**2, width, ("pixels", "width"), bias=True)
        return {"patches": patches, "class_token": Param((width,), ("width",), std=0.02)}
    if config.mel_bins:
        first, second = (
            dense_specs(3 * n, width, ("frames", "width"), bias=True) for n in (config.mel_bins, width)
        )
        return {"first": first, "second": second}
    return {}


def embed(
    table: Float[AnyArray, "vocab width"] | Quantized | None,
    config: ModelConfig,
    tokens: Int[AnyArray, "batch time"] | Float[AnyArray, "batch time _width"],
) -> Stream:
    """Look up each token's embedding, or take vectors as they are. An id outside the table gives NaN."""
    if jnp.ndim(tokens) == 3:
        if tokens.shape[2] != config.width:
            raise UserError(f"This model takes vectors of {config.width} values, not {tokens.shape[2]}.")
        return jnp.asarray(tokens, jnp.float32)
    rows = look_up(table, tokens)
    return rows * config.width**0.5 if config.scale_embeddings else rows


def embed_source(params: Params, config: ModelConfig, source: Any) -> Stream:
    """Embed an encoder's input: pictures or sound if it is made for them, and otherwise ids or vectors."""
    if not (config.patch_size or config.mel_bins):
        return embed(params.get("source_embedding", params.get("embedding")), config, source)
    size = config.picture_size
    shape = (size, size, 3) if config.patch_size else (2 * config.encoder_context, config.mel_bins)
    if jnp.shape(source)[1:] != shape:
        kind = "pictures" if config.patch_size else "log-mel frames"
        raise UserError(f"This model takes {kind} of shape {('batch', *shape)}, not {jnp.shape(source)}.")
    with matmul_precision(config):
        x = jnp.asarray(source, compute_dtype(config))
        front_end = params["front_end"]
        return (
            _patches(front_end, x, config.patch_size) if config.patch_size else _frames(front_end, x)
        ).astype(jnp.float32)


def _patches(
    params: Params, pictures: Float[Array, "batch side side 3"], size: int
) -> Float[Array, "batch time width"]:
    """Embed each patch of a picture as one token, after a learned class token."""
    batch, count = len(pictures), pictures.shape[1] // size
    squares = pictures.reshape(batch, count, size, count, size, 3).transpose(0, 1, 3, 5, 2, 4)
    x = dense(params["patches"], squares.reshape(batch, count * count, -1))
    return jnp.concatenate([jnp.broadcast_to(params["class_token"], (batch, 1, x.shape[-1])), x], axis=1)


def _frames(params: Params, mel: Float[Array, "batch frames bins"]) -> Float[Array, "batch time width"]:
    """Two convolutions over three frames. The second takes every other step, so a token is 20 ms of sound."""

    def convolve(params: Params, x: Array, stride: int) -> Array:
        padded = jnp.pad(x, ((0, 0), (1, 1), (0, 0)))
        windows = jnp.stack([padded[:, start : start + x.shape[1] : stride] for start in range(3)], axis=-1)
        return ACTIVATIONS["gelu"](dense(params, windows.reshape(*windows.shape[:2], -1)))

    return convolve(params["second"], convolve(params["first"], mel, 1), 2)
