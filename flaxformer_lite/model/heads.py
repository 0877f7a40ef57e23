"""How the last vectors become an answer: logits over tokens or labels, or one vector for a whole input."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from flaxformer_lite.hardware.layout import constrain
from flaxformer_lite.layers.dense import dense, dense_specs
from flaxformer_lite.layers.feed_forward import ACTIVATIONS
from flaxformer_lite.layers.kernels.half import softmax_logits
from flaxformer_lite.layers.kernels.products import times_table
from flaxformer_lite.layers.norms import layer_norm, norm_specs
from flaxformer_lite.layers.parameters import Param, Params, Specs
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.precision import Stream, compute_dtype, matmul_precision


def head_specs(config: ModelConfig) -> Specs:
    width, bias = config.width, config.bias or config.head != "normed"
    hidden = {"hidden": dense_specs(width, width, ("width", "head"), bias=bias)}
    if config.masked_head or config.head == "normed":
        hidden["norm"] = norm_specs(width, bias=bias)
    if config.masked_head:
        return hidden
    if not config.labels:
        return {}
    count = len(config.labels)
    labels = {
        "kernel": Param((width, count), ("width", "labels"), std=0.02, role="table"),
        "bias": Param((count,), ("labels",)),
    }
    return {"labels": labels} | (hidden if config.head != "linear" else {})


def to_logits(
    params: Params, config: ModelConfig, hidden: Float[Array, "*batch width"]
) -> Float[Array, "*batch vocab"]:
    """Multiply each vector by every token's output embedding."""
    table = jax.tree.map(jnp.asarray, params["embedding" if config.tie_output else "output"])
    rows = (hidden * config.width**-0.5 if config.scale_output else hidden).reshape(-1, config.width)
    with matmul_precision(config):
        if config.masked_head:
            rows = _normed_layer(params["head"], config, rows)
        # A cap is applied to the logits themselves, so they may not be shifted.
        product = times_table if config.logit_cap else softmax_logits
        logits = product(rows.astype(compute_dtype(config)), table)
    if config.output_bias:
        logits += jnp.pad(params["output_bias"], (0, logits.shape[1] - config.vocab_size))[None]
    if config.logit_cap:
        logits = config.logit_cap * jnp.tanh(logits / config.logit_cap)
    return constrain(logits.reshape(*hidden.shape[:-1], -1), "batch", *[None] * (hidden.ndim - 2), "vocab")


def pool(
    config: ModelConfig, states: Stream, segments: Int[Array, "batch time"], count: int
) -> Float[Array, "batch {count} width"]:
    """Pool each of a row's inputs, 1 to `count`, by its first token, the mean or the maximum."""

    def one_row(x: Array, ids: Array) -> Array:
        if config.pooling == "first":
            return x[jnp.minimum(jax.ops.segment_min(jnp.arange(len(x)), ids, count), len(x) - 1)]
        sizes = jax.ops.segment_sum(jnp.ones((len(x), 1)), ids, count)
        if config.pooling == "max":
            return jnp.where(sizes > 0, jax.ops.segment_max(x, ids, count), 0)
        return jax.ops.segment_sum(x, ids, count) / jnp.maximum(sizes, 1)

    pooled = jax.vmap(one_row)(
        states, jnp.where(segments > 0, segments - 1, count)
    )  # Padding belongs to none.
    if config.unit_embeddings:
        pooled *= jax.lax.rsqrt(jnp.square(pooled).sum(axis=-1, keepdims=True) + 1e-24)
    return pooled


def label_logits(
    params: Params, config: ModelConfig, pooled: Float[Array, "*batch width"]
) -> Float[Array, "*batch labels"]:
    """Map pooled vectors linearly onto the labels, in BERT's family after one hidden layer."""
    with matmul_precision(config):
        if config.head == "normed":
            pooled = _normed_layer(params["head"], config, pooled)
        elif config.head != "linear":
            pooled = (jnp.tanh if config.head == "tanh" else jax.nn.relu)(
                dense(params["head"]["hidden"], pooled)
            )
        return dense(params["head"]["labels"], pooled)


def _normed_layer(
    params: Params, config: ModelConfig, x: Float[Array, "*batch width"]
) -> Float[Array, "*batch width"]:
    x = ACTIVATIONS[config.activation](dense(params["hidden"], x))
    return layer_norm(params["norm"], x, epsilon=config.norm_epsilon)
