"""cuDNN's fused attention, for NVIDIA GPUs."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.layers.attention import Keys, Queries
from flaxformer_lite.layers.masks import Mask

OTHER_SEGMENT = -(2.0**14)
"""Added to the score of a key in another segment. A larger number would cost the softmax its precision."""

_Channels = Float[Array, "batch time channels"]


def largest_head() -> int:
    return 256 if current_target().capability >= 9 else 128


def needs_dense_mask(mask: Mask, length: int, head_dim: int) -> bool:
    """cuDNN knows causal masks and causal windows, and segments can ride in a head's spare channels."""
    two_sided = mask.window is not None and not mask.causal
    no_room = mask.key_segments is not None and head_dim + 2 * _bits(length) > largest_head()
    return two_sided or no_room or mask.key_real is not None or not mask.is_regular


def _bits(length: int) -> int:
    """Enough to number a row's segments. Two channels for each must come to a multiple of 8."""
    return -(-length.bit_length() // 4) * 4


def _segment_channels(
    query_segments: Int[Array, "batch time"], key_segments: Int[Array, "batch time"]
) -> tuple[_Channels, _Channels, Bool[Array, "batch time"]]:
    """Vectors for queries and keys whose product counts the bits in which their segments' numbers differ.

    It is exactly 0 within a segment. The third result says which queries have a key in their segment.
    """
    known, places = jnp.sort(key_segments), jnp.arange(_bits(key_segments.shape[1]))[None, None]
    number = jax.vmap(functools.partial(jnp.searchsorted, method="sort"))
    numbers = number(known, query_segments), number(known, key_segments)
    q, k = ((n[..., None] >> places & 1).astype(jnp.float32) for n in numbers)
    sees = jnp.take_along_axis(known, numbers[0], axis=1, mode="clip") == query_segments
    return jnp.concatenate([q, 1 - q], axis=-1), jnp.concatenate([1 - k, k], axis=-1), sees


def cudnn_attention(
    queries: Queries,
    keys: Keys,
    values: Keys,
    *,
    mask: Mask,
    scale: float,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> Queries:
    """`implementation="xla"` makes the same call without a GPU, so that tests can check the translation."""
    batch, _, length, head_dim = queries.shape
    window = None if mask.window is None else (mask.window - 1, 0)

    def attend(queries: Array, keys: Array, values: Array, allowed: Array | None = None) -> Array:
        return jax.nn.dot_product_attention(
            queries.swapaxes(1, 2),
            keys.swapaxes(1, 2),
            values.swapaxes(1, 2),
            mask=allowed,
            scale=scale,
            is_causal=allowed is None and mask.causal,
            local_window_size=window if allowed is None else None,
            implementation=implementation,
        ).swapaxes(1, 2)

    if needs_dense_mask(mask, length, head_dim):
        allowed = jnp.broadcast_to(mask.dense(length, length), (batch, length, length))[:, None]
        # A query that sees nothing is shown everything, to keep gradients finite, and then zeroed.
        sees = allowed.any(-1, keepdims=True)
        return jnp.where(sees, attend(queries, keys, values, allowed | ~sees), 0)
    if mask.query_segments is None or mask.key_segments is None:
        return attend(queries, keys, values)

    def widened(x: Array, more: Array) -> Array:
        more = jnp.broadcast_to(more[:, None], (*x.shape[:3], more.shape[-1]))
        return jnp.concatenate([x, more.astype(x.dtype)], axis=-1)

    q, k, sees = _segment_channels(mask.query_segments, mask.key_segments)
    # In float16, the whole penalty does not fit into the keys.
    q, k = q * 2.0**7, k * (OTHER_SEGMENT / 2.0**7 / scale)
    out = attend(widened(queries, q), widened(keys, k), widened(values, 0 * k))
    return jnp.where(sees[:, None, :, None], out[..., :head_dim], 0)
