"""A short convolution mixes each token with the few before it, at a cost that no length changes."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from flaxformer_lite.layers.dense import dense, dense_specs, in_float32
from flaxformer_lite.layers.hooks import Tap, no_tap
from flaxformer_lite.layers.parameters import Param, Params, Specs

Segments = Int[Array, "batch time"]
"""Each row's texts, numbered from 1, and 0 at the padding after them. The first text continues the state."""

Recent = Float[Array, "batch recent channels"]
"""A convolution's state: its last size - 1 inputs, which are zeros before a text begins."""


def filter_spec(size: int, channels: int, axis: str) -> Param:
    """Declare a depthwise convolution's filter. Each channel has its own few weights, so it is no matrix."""
    return Param((size, channels), ("offset", axis), std=size**-0.5, role="vector")


def short_convolution(
    weights: Float[Array, "size channels"],
    x: Float[Array, "batch time channels"],
    segments: Segments,
    recent: Recent,
) -> tuple[Float[Array, "batch time channels"], Recent]:
    """yₜ = w₁ ⊙ xₜ₋ₙ₊₁ + ... + wₙ ⊙ xₜ, where a token of another text counts as zero.

    As a recurrence: put xₜ after the recent inputs, take the weighted sum, and drop the oldest.
    """
    size, time = len(weights), x.shape[1]
    inputs = jnp.concatenate([recent.astype(x.dtype), x], axis=1)
    texts = jnp.pad(segments, ((0, 0), (size - 1, 0)), constant_values=1)
    y = jnp.zeros_like(in_float32(x))
    for offset in range(size):
        same_text = texts[:, offset : offset + time] == segments
        earlier = jnp.where(same_text[..., None], inputs[:, offset : offset + time], 0)
        y += in_float32(weights[offset][None, None]) * earlier

    newest = (segments > 0).sum(axis=1, keepdims=True) + jnp.arange(size - 1)[None]  # Before the padding.
    of_last_text = jnp.take_along_axis(texts, newest, axis=1) == texts.max(axis=1, keepdims=True)
    recent = jnp.where(of_last_text[..., None], jnp.take_along_axis(inputs, newest[..., None], axis=1), 0)
    return y.astype(x.dtype), recent


def gated_convolution_specs(width: int, size: int, *, bias: bool = False) -> Specs:
    """Declare the parameters of `gated_convolution`."""
    inward = dense_specs(width, width, ("width", "hidden"), bias=bias)
    return {
        "value": inward,
        "input_gate": inward,
        "filter": filter_spec(size, width, "hidden"),
        "gate": inward,
        "output": dense_specs(width, width, ("hidden", "width"), bias=bias),
    }


def gated_convolution(
    params: Params,
    x: Float[Array, "batch time width"],
    segments: Segments,
    recent: Recent,
    *,
    tap: Tap = no_tap,
) -> tuple[Float[Array, "batch time width"], Recent]:
    """(x W_gate ⊙ convolution(x W_input_gate ⊙ x W_value)) W_output, as in LFM2.

    A convolution weighs its neighbours by their distance alone. The gates bring in what the tokens say: one
    chooses what each token offers, and the other what this token takes.
    """
    offered = dense(params["input_gate"], x) * dense(params["value"], x)
    mixed, recent = short_convolution(params["filter"], offered, segments, recent)
    return dense(params["output"], tap("hidden", dense(params["gate"], x) * mixed)), recent
