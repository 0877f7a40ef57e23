"""Training in half precision on an accelerator, where a step's time goes into moving its largest arrays.

Those arrays are stored in half precision. Norms, sums and exponentials still compute in float32.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.layers.attention import Keys, Queries, grouped, masked_softmax, scaled_scores
from flaxformer_lite.layers.kernels.products import aligned_rows, times_table
from flaxformer_lite.layers.kernels.quantized import Quantized

MOST_NATS = 70.0
"""In a training step, a logit counts as at most this far above the target's, or sums would overflow."""

_is_allowed = contextvars.ContextVar("half_storage", default=False)


@contextlib.contextmanager
def half_storage(is_allowed: bool) -> Iterator[None]:
    """Let the logits and the residual stream of what is traced here be stored in half precision.

    That suits a gradient of the cross-entropy. Scores, and losses that compare two models, need float32.
    """
    token = _is_allowed.set(is_allowed)
    try:
        yield
    finally:
        _is_allowed.reset(token)


def is_half(dtype: DTypeLike) -> bool:
    return jnp.dtype(dtype).itemsize == 2 and not current_target().is_cpu


def as_stream(x: Float[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    """Store the residual stream of a model that multiplies in `dtype`. In float16 it could overflow."""
    return x.astype(dtype) if _is_allowed.get() and is_half(dtype) and dtype == jnp.bfloat16 else x


def softmax_logits(
    x: Float[Array, "tokens width"], table: Float[Array, "vocab width"] | Quantized
) -> Float[Array, "tokens aligned_vocab"]:
    """Compute x Eᵀ. Under `half_storage` it is rounded, and shifted by a number that no softmax notices.

    The shift centres the table: GPT-2's logits lie near -100, where bfloat16 has steps of half a nat. It
    copies the table, which pays only where the logits are larger. On a GPU, columns of -∞ then align the
    vocabulary: slicing them off would cost a copy of the logits.
    """
    if not (_is_allowed.get() and is_half(x.dtype)) or isinstance(table, Quantized) or len(x) < x.shape[1]:
        return times_table(x, table)
    wide = table.astype(jnp.float32)
    centred = wide - jax.lax.stop_gradient(wide.mean(axis=0, keepdims=True))
    padded = aligned_rows(centred.astype(x.dtype))
    if len(padded) == len(table):
        return jnp.inner(x, padded)
    return jnp.where(jnp.arange(len(padded))[None] < len(table), jnp.inner(x, padded), -jnp.inf)


@jax.custom_jvp
def half_cross_entropy(
    logits: Float[Array, "*batch vocab"], targets: Int[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """Compute log Σ exp(z - z_target) in one pass over the logits z, with no pass to find the largest."""
    return jnp.log(_odds(logits, targets).sum(axis=-1))


def _odds(logits: Float[Array, "*batch vocab"], targets: Any) -> Array:
    target = jnp.take_along_axis(logits, targets[..., None], axis=-1, mode="clip")
    return jnp.exp(jnp.minimum(logits.astype(jnp.float32) - target.astype(jnp.float32), MOST_NATS))


@half_cross_entropy.defjvp
def _cross_entropy_derivative(inputs: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The gradient is softmax(z) - one-hot, which is rounded only after the subtraction."""
    logits, targets = inputs
    total = (odds := _odds(logits, targets)).sum(axis=-1)
    is_target = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1) == targets[..., None]
    return jnp.log(total), ((odds / total[..., None] - is_target) * tangents[0]).sum(axis=-1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))
def half_attention(
    queries: Queries,
    keys: Keys,
    values: Keys,
    allowed: Bool[Array, "#batch 1 queries keys"] | None,
    scale: float,
) -> Queries:
    """Compute `dot_product_attention`, for a card that has no fused kernel."""
    return (_weights(queries, keys, allowed, scale) @ values).reshape(queries.shape)


def _weights(queries: Queries, keys: Keys, allowed: Any, scale: float) -> Array:
    weights = masked_softmax(scaled_scores(queries, keys, scale), allowed)
    return grouped(weights.astype(keys.dtype), keys.shape[1])


@half_attention.defjvp
def _attention_derivative(scale: float, inputs: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The softmax's Σ w ⊙ ds multiplies the output, so the backward pass sums over no row of scores."""
    (queries, keys, values, allowed), (d_queries, d_keys, d_values, _) = inputs, tangents
    q, d_q = (grouped(x, keys.shape[1]) for x in (queries, d_queries))
    out = (weights := _weights(queries, keys, allowed, scale)) @ values
    moved = weights * scale * (d_q @ keys.mT + q @ d_keys.mT).astype(jnp.float32)
    change = moved.astype(out.dtype) @ values + weights @ d_values
    change = change - moved.sum(axis=-1, keepdims=True) * out
    return out.reshape(queries.shape), change.astype(out.dtype).reshape(queries.shape)
