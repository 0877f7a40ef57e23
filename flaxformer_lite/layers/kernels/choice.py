"""Which kernel computes a given attention."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.attention import Keys, Queries, dot_product_attention
from flaxformer_lite.layers.hooks import Tap, Transform, no_tap, unchanged
from flaxformer_lite.layers.kernels.blockwise import blockwise_attention
from flaxformer_lite.layers.kernels.cudnn import cudnn_attention, needs_dense_mask
from flaxformer_lite.layers.masks import Mask

LONG = 1024
"""Above this many tokens, the plain kernel's matrix of scores costs more than looping over blocks."""


def kernel_attention(
    queries: Queries,
    keys: Keys,
    values: Keys,
    *,
    kernel: str,
    weights_wanted: bool = False,
    mask: Mask | None = None,
    bias: Float[Array, "#batch heads queries keys"] | None = None,
    scale: float | None = None,
    dropout: Transform = unchanged,
    tap: Tap = no_tap,
) -> Queries:
    """`dot_product_attention` by the named kernel or, for "auto", by the best one that can serve."""
    rules = mask or Mask()
    needs = {"attention dropout": dropout is not unchanged, "a tap on the weights": weights_wanted}
    needs["relative positions"] = bias is not None
    need = next((name for name, needed in needs.items() if needed), None)
    platform = jax.default_backend()
    if kernel == "auto":
        kernel = "plain" if need else best_kernel(platform, queries, keys, rules)
    if kernel == "plain":
        return dot_product_attention(
            queries, keys, values, mask=mask, bias=bias, scale=scale, dropout=dropout, tap=tap
        )

    reason = f"it does not support {need}" if need else obstacle(kernel, platform, queries, keys, rules)
    if reason:
        raise UserError(f"The {kernel} kernel cannot serve here: {reason}. Set model.kernel=auto.")
    scale = queries.shape[-1] ** -0.5 if scale is None else scale
    if kernel == "blockwise":
        block = 128 if platform == "cpu" else 512
        return blockwise_attention(queries, keys, values, mask=rules, scale=scale, block=block)
    if kernel == "cudnn":
        return cudnn_attention(queries, keys, values, mask=rules, scale=scale)
    from flaxformer_lite.layers.kernels.splash import splash_attention  # Pallas is slow to import.

    return splash_attention(queries, keys, values, mask=rules, scale=scale)


def best_kernel(platform: str, queries: Queries, keys: Keys, mask: Mask) -> str:
    native = {"tpu": "splash", "gpu": "cudnn"}.get(platform)
    long = queries.shape[2] * keys.shape[2] > LONG**2
    quadratic = native == "cudnn" and needs_dense_mask(mask)
    if native and not (long and quadratic) and not obstacle(native, platform, queries, keys, mask):
        return native
    return "blockwise" if long else "plain"


def obstacle(kernel: str, platform: str, queries: Queries, keys: Keys, mask: Mask) -> str | None:
    """Why a kernel cannot take these shapes on this platform, or None if it can."""
    if kernel == "blockwise":
        return None
    length, head_dim = queries.shape[2:]
    if length != keys.shape[2] or mask.key_positions is not None:
        return "it needs as many queries as keys, and no cache"
    if kernel == "splash":
        if platform == "gpu":
            return "it needs a TPU"
        return f"the length, {length}, is not a multiple of 128" if length % 128 else None
    if queries.dtype not in (jnp.bfloat16, jnp.float16):
        return "it needs model.dtype=bfloat16"
    if head_dim % 8 or head_dim > 128:
        return f"the head size, {head_dim}, is not a multiple of 8 up to 128"
    if length % 2:
        return f"the length, {length}, is odd"
    if platform != "gpu" or float(getattr(jax.local_devices()[0], "compute_capability", 0)) < 8:
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    return None
