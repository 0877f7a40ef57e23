"""cuDNN's fused attention, for NVIDIA GPUs."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

from flaxformer_lite.layers.attention import Keys, Queries
from flaxformer_lite.layers.masks import Mask


def needs_dense_mask(mask: Mask) -> bool:
    """cuDNN knows causal masks and causal windows. Anything else reaches it as a matrix."""
    two_sided = mask.window is not None and not mask.causal
    return two_sided or mask.key_real is not None or mask.key_segments is not None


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
    batch, _, length, _ = queries.shape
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

    if not needs_dense_mask(mask):
        return attend(queries, keys, values)
    allowed = jnp.broadcast_to(mask.dense(length, length), (batch, length, length))[:, None]
    # A query that sees nothing is shown everything, to keep gradients finite, and then zeroed.
    sees = allowed.any(-1, keepdims=True)
    return jnp.where(sees, attend(queries, keys, values, allowed | ~sees), 0)
