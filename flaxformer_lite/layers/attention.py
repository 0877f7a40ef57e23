"""Attention: each token's query is matched with every token's key, and takes a mix of their values."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from flaxformer_lite.hardware.layout import constrain
from flaxformer_lite.layers.dense import dense, dense_specs
from flaxformer_lite.layers.hooks import Tap, Transform, no_tap, unchanged
from flaxformer_lite.layers.kernels.derivatives import with_softmax_derivative
from flaxformer_lite.layers.masks import Mask
from flaxformer_lite.layers.norms import norm_specs, rms_norm
from flaxformer_lite.layers.parameters import Params, Specs

HIDDEN_SCORE = -1e30
"""Stands in for -∞, which would turn a row that sees nothing into NaN."""

Queries = Float[Array, "batch heads queries head_dim"]
Keys = Float[Array, "batch kv_heads keys head_dim"]


def dot_product_attention(
    queries: Queries,
    keys: Keys,
    values: Float[Array, "batch kv_heads keys value_dim"],
    *,
    mask: Mask | None = None,
    bias: Float[Array, "#batch heads queries keys"] | None = None,
    scale: float | None = None,
    dropout: Transform = unchanged,
    tap: Tap = no_tap,
) -> Float[Array, "batch heads queries value_dim"]:
    """softmax(Q Kᵀ · scale + bias + mask) V, where scale is 1/√head_dim unless given.

    A product of two random vectors grows like √head_dim. Unscaled, the softmax would start out
    saturated and pass almost no gradient.

    With fewer key heads than query heads, neighbouring query heads share one key and value head.
    """
    scores = scaled_scores(queries, keys, scale)
    if bias is not None:
        scores += bias.astype(scores.dtype)
    allowed = None if mask is None else mask.dense(*scores.shape[-2:])[:, None]
    weights = dropout(tap("weights", masked_softmax(scores, allowed)))
    mixed = grouped(weights.astype(values.dtype), values.shape[1]) @ values
    return mixed.reshape(*queries.shape[:3], -1)


def scaled_scores(
    queries: Queries, keys: Keys, scale: float | None
) -> Float[Array, "batch heads queries keys"]:
    """Q Kᵀ · scale, in at least float32."""
    wide = jnp.promote_types(queries.dtype, jnp.float32)
    scores = jnp.einsum("bhqd,bhkd->bhqk", grouped(queries, keys.shape[1]), keys, preferred_element_type=wide)
    return scores.reshape(*queries.shape[:3], -1) * (queries.shape[-1] ** -0.5 if scale is None else scale)


def grouped(
    x: Float[Array, "batch heads time last"], kv_heads: int
) -> Float[Array, "batch {kv_heads} _ last"]:
    """Lay the heads that share a key head end to end, so that no key has to be copied."""
    return x.reshape(len(x), kv_heads, -1, x.shape[-1])


@with_softmax_derivative
def masked_softmax(
    scores: Float[Array, "*rows keys"], allowed: Bool[Array, "*#rows keys"] | None
) -> Float[Array, "*rows keys"]:
    """Take the softmax over the allowed keys. A row that may see nothing gets zeros.

    Scores are hidden before the softmax, by making them hugely negative. A zero would not hide
    anything: exp(0) = 1.
    """
    if allowed is not None:
        scores = jnp.where(allowed, scores, HIDDEN_SCORE)
    largest = jnp.maximum(scores.max(axis=-1, keepdims=True), HIDDEN_SCORE / 2)
    weights = jnp.exp(scores - largest)
    # The largest visible score adds exp(0) = 1, so only a row that sees nothing sums to less.
    return weights * (1 / jnp.maximum(weights.sum(axis=-1, keepdims=True), 1))


def attention_specs(
    width: int,
    heads: int,
    *,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    qk_norm: bool = False,
    gate: bool = False,
    bias: bool = False,
) -> Specs:
    """Declare the parameters of `multi_head_attention`."""
    head_dim = head_dim or width // heads
    shared = dense_specs(width, (kv_heads or heads) * head_dim, ("width", "heads"), bias=bias)
    specs = {
        "query": dense_specs(width, heads * head_dim, ("width", "heads"), bias=bias),
        "key": shared,
        "value": shared,
        "output": dense_specs(heads * head_dim, width, ("heads", "width"), bias=bias),
    }
    if qk_norm:
        specs |= {"query_norm": norm_specs(head_dim), "key_norm": norm_specs(head_dim)}
    return specs | {"gate": specs["query"]} if gate else specs


def multi_head_attention(
    params: Params,
    x: Float[Array, "batch time width"],
    *,
    heads: int,
    memory: Float[Array, "batch source width"] | tuple[Array, ...] | None = None,
    mask: Mask | None = None,
    rotate: Transform = unchanged,
    dropout: Transform = unchanged,
    epsilon: float = 1e-5,
    tap: Tap = no_tap,
    attend: Callable[..., Array] = dot_product_attention,
) -> Float[Array, "batch time width"]:
    """concat(head₁, ..., headₕ) W_output, with headᵢ = attention(x W_queryᵢ, m W_keyᵢ, m W_valueᵢ).

    m is `x` itself (self-attention) or `memory`, the encoder's output (cross-attention). `memory` may also
    be the keys and values already made from it. `rotate` is applied to queries and keys, and `dropout` to
    the attention weights. The model passes an `attend` that adds its cache and picks a faster kernel.

    With a gate, the joined heads are multiplied by sigmoid(x W_gate). A head's weights sum to 1, so without
    one it can stay silent only by attending to a token whose value is small.
    """
    head_dim = params["query"]["kernel"].shape[1] // heads
    if not isinstance(memory, tuple):
        source = x if memory is None else memory
        memory = keys_and_values(params, source, head_dim, epsilon=epsilon, rotate=rotate, tap=tap)
    queries = tap("queries", rotate(_heads(params, "query", x, head_dim, epsilon)))
    mixed = tap("heads", attend(queries, *memory, mask=mask, dropout=dropout, tap=tap))
    joined = mixed.swapaxes(1, 2).reshape(*x.shape[:2], -1)
    if "gate" in params:
        joined *= jax.nn.sigmoid(dense(params["gate"], x))
    return dense(params["output"], joined)


def keys_and_values(
    params: Params,
    x: Float[Array, "batch keys width"],
    head_dim: int,
    *,
    epsilon: float = 1e-5,
    rotate: Transform = unchanged,
    tap: Tap = no_tap,
) -> tuple[Keys, Keys]:
    """Compute the keys and values: the half of attention that can be cached, as it needs no queries."""
    keys = rotate(_heads(params, "key", x, head_dim, epsilon))
    return tap("keys", keys), tap("values", _heads(params, "value", x, head_dim, epsilon))


def _heads(
    params: Params, name: str, x: Float[Array, "batch time width"], head_dim: int, epsilon: float
) -> Float[Array, "batch _ time {head_dim}"]:
    """Project and cut into heads. QK-norm bounds the scores, so that high learning rates stay stable."""
    heads = dense(params[name], x).reshape(*x.shape[:2], -1, head_dim).swapaxes(1, 2)
    heads = constrain(heads, "batch", "heads")
    return rms_norm(params[f"{name}_norm"], heads, epsilon=epsilon) if f"{name}_norm" in params else heads
