"""Which kernel computes a given attention."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.layout import on_shards
from flaxformer_lite.hardware.meshes import is_split_by_compiler
from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.layers.attention import Keys, Queries, dot_product_attention
from flaxformer_lite.layers.hooks import Tap, Transform, no_tap, unchanged
from flaxformer_lite.layers.kernels.blockwise import blockwise_attention
from flaxformer_lite.layers.kernels.cudnn import cudnn_attention, largest_head, needs_dense_mask
from flaxformer_lite.layers.kernels.derivatives import with_all_derivatives
from flaxformer_lite.layers.kernels.half import half_attention, is_half
from flaxformer_lite.layers.masks import Mask

LONG = 1024
"""Above this many tokens, the plain kernel's matrix of scores costs more than looping over blocks."""
CPU_CAUSAL = 320
"""On a CPU, skipping the blocks that a causal mask and segments hide pays above this many tokens."""
BY_HEAD = range(768**2, 2048**2 + 1)
"""With so many scores in a head and none hidden, as in a tower or Whisper, a CPU takes a head at a time."""
SHORT = 64
"""Up to this many tokens, splash would pad a row to at least twice its length."""

Shape = jax.Array | jax.ShapeDtypeStruct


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
    needs = {"attention dropout": dropout is not unchanged, "a tap on the weights": weights_wanted}
    needs["relative positions"] = bias is not None
    need = next((name for name, needed in needs.items() if needed), None)
    scale = queries.shape[-1] ** -0.5 if scale is None else scale
    if kernel == "auto" and not need and _goes_by_head(queries, keys, mask or Mask()):
        by_head = functools.partial(_by_head, scale=scale)
        return on_shards(by_head, *((x, ("batch", "heads")) for x in (queries, keys, values)))
    kernel = choose_kernel(kernel, queries, keys, mask or Mask(), need)
    if kernel == "plain" and not need and is_half(queries.dtype):
        allowed = None if mask is None else mask.dense(queries.shape[2], keys.shape[2])[:, None]
        return half_attention(queries, keys, values, allowed, scale)
    if kernel == "plain":
        return dot_product_attention(
            queries, keys, values, mask=mask, bias=bias, scale=scale, dropout=dropout, tap=tap
        )
    run = _bound(kernel, scale, _precision(queries), queries.shape[2])
    rules = jax.tree.map(lambda rule: jnp.broadcast_to(rule, (len(keys), *rule.shape[1:])), mask or Mask())
    return on_shards(run, *((x, ("batch", "heads")) for x in (queries, keys, values)), (rules, ("batch",)))


def _goes_by_head(queries: Shape, keys: Shape, mask: Mask) -> bool:
    hides = mask.causal or mask.window or mask.unions or jax.tree.leaves(mask)
    suits = queries.shape[:2] == keys.shape[:2] and queries.dtype == jnp.float32 and current_target().is_cpu
    return suits and not hides and queries.shape[2] * keys.shape[2] in BY_HEAD


def _by_head(queries: Array, keys: Array, values: Array, *, scale: float) -> Array:
    """One head's scores stay in the processor's cache, and the backward pass makes them again."""

    @jax.checkpoint
    def head(inputs: tuple[Array, ...]) -> Array:
        q, k, v = inputs
        return jax.nn.softmax(q * scale @ k.T) @ v

    heads = tuple(x.reshape(-1, *x.shape[2:]) for x in (queries, keys, values))
    return jax.lax.map(head, heads).reshape(*queries.shape[:3], -1)


def choose_kernel(asked: str, queries: Shape, keys: Shape, mask: Mask, need: str | None = None) -> str:
    """Return the kernel that will run. `need` names something that only the plain kernel can do."""
    target = current_target()
    if asked == "plain" or (asked == "auto" and need):
        return "plain"
    if asked != "auto":
        reason = f"it does not support {need}" if need else _obstacle(asked, queries, keys, mask)
        if not reason and asked == target.fused_kernel and (failure := _failure(asked, queries, keys, mask)):
            reason = target.explain(asked, failure)
        if reason:
            raise UserError(f"The {asked} kernel cannot serve here: {reason}. Or set model.kernel=auto.")
        return asked

    fused, long = target.fused_kernel, queries.shape[2] * keys.shape[2] > LONG**2
    quadratic = fused == "cudnn" and needs_dense_mask(mask, *queries.shape[2:])
    mostly_padding = fused == "splash" and queries.shape[2] <= SHORT
    if (
        fused
        and not (long and quadratic)
        and not mostly_padding
        and not _obstacle(fused, queries, keys, mask)
    ):
        if not (failure := _failure(fused, queries, keys, mask)):
            return fused
        target.warn_once(fused, failure)
    skips = target.is_cpu and mask.causal and mask.key_positions is None and queries.shape[2] > CPU_CAUSAL
    return "blockwise" if long or skips else "plain"


def _obstacle(kernel: str, queries: Shape, keys: Shape, mask: Mask) -> str | None:
    """Why a kernel cannot take these shapes on this device, or None if it can."""
    if kernel == "blockwise":
        return None
    target, (length, head_dim) = current_target(), queries.shape[2:]
    if length != keys.shape[2] or mask.key_positions is not None:
        return "it needs as many queries as keys, and no cache"
    if kernel == "splash" and not mask.is_regular:
        return "it cannot follow a matrix, or masks that are joined by |"
    if kernel == "splash" and is_split_by_compiler():
        return "on a mesh of your own it runs only under shard_map"
    if kernel == "splash":
        return "it needs a TPU" if target.platform == "gpu" else None
    if queries.dtype not in (jnp.bfloat16, jnp.float16):
        return "it needs model.dtype=bfloat16"
    if head_dim % 8 or head_dim > largest_head():
        return f"the head size, {head_dim}, is not a multiple of 8 up to {largest_head()}"
    if length % 2:
        return f"the length, {length}, is odd"
    if target.fused_kernel != "cudnn":
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    return None


def _failure(kernel: str, queries: Shape, keys: Shape, mask: Mask) -> str | None:
    """Compile both passes for one row. Whether that works depends on the versions of several libraries."""
    row = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), (queries, keys, keys, mask)
    )
    precision = _precision(queries)
    run = _bound(kernel, 1.0, precision, queries.shape[2])
    both_passes = jax.value_and_grad(lambda *inputs: run(*inputs).sum(), argnums=(0, 1, 2))
    key = (kernel, precision, jax.tree.structure(row), *jax.tree.leaves(row))
    return current_target().compile_failure(key, both_passes, *row)


def _precision(queries: Shape) -> str | None:
    """Choose the precision of attention's products.

    Only float32 has a precision to choose; splash does not compile if bfloat16 is given one.
    """
    return jax.config.values["jax_default_matmul_precision"] if queries.dtype == jnp.float32 else None


def _bound(kernel: str, scale: float, precision: str | None, length: int) -> Callable[..., Array]:
    function: Callable[..., Array] = cudnn_attention
    if kernel == "blockwise":
        block = (64 if length < LONG else 128) if current_target().is_cpu else 512
        function = functools.partial(blockwise_attention, block=block)
    elif kernel == "splash":
        from flaxformer_lite.layers.kernels.splash import splash_attention  # Pallas is slow to import.

        function = splash_attention
    return with_all_derivatives(
        lambda q, k, v, mask: function(q, k, v, mask=mask, scale=scale),
        lambda q, k, v, mask: dot_product_attention(q, k, v, mask=mask, scale=scale),
        precision,
    )


def sharing_keys(kernel: Callable[..., Array]) -> Callable[..., Array]:
    """Wrap a kernel for beam search. Rows that share a source ask as one, so its keys are never copied."""

    def attend(queries: Array, keys: Array, values: Array, **options: Any) -> Array:
        if (sources := len(keys)) == len(queries):
            return kernel(queries, keys, values, **options)
        rows, heads, time, size = queries.shape
        joined = queries.swapaxes(1, 2).reshape(sources, -1, heads, size).swapaxes(1, 2)
        if "x" in options:
            options["x"] = options["x"].reshape(sources, joined.shape[2], -1)
        out = kernel(joined, keys, values, **options)
        return out.swapaxes(1, 2).reshape(rows, time, heads, size).swapaxes(1, 2)

    return attend
