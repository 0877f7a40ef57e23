"""Norms hold each token's vector at a steady size, however deep the stack is."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from flaxformer_lite.layers.dense import in_float32
from flaxformer_lite.layers.parameters import Param, Params, Specs


def norm_specs(width: int, *, bias: bool = False) -> Specs:
    """Declare the parameters of `rms_norm` or `layer_norm`."""
    specs = {"scale": Param((width,), ("width",), mean=1.0)}
    if bias:
        specs["bias"] = Param((width,), ("width",))
    return specs


def rms_norm(
    params: Params, x: Float[Array, "*batch width"], *, epsilon: float = 1e-5
) -> Float[Array, "*batch width"]:
    """x / √(mean(x²) + ε) · scale + bias, over the last axis."""
    wide = in_float32(x)
    y = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
    y *= jnp.broadcast_to(params["scale"].astype(y.dtype), y.shape)
    if "bias" in params:
        y += jnp.broadcast_to(params["bias"].astype(y.dtype), y.shape)
    return y.astype(x.dtype)


def layer_norm(
    params: Params, x: Float[Array, "*batch width"], *, epsilon: float = 1e-5
) -> Float[Array, "*batch width"]:
    """(x - mean(x)) / √(var(x) + ε) · scale + bias: the RMS norm of the centred vector."""
    wide = in_float32(x)
    return rms_norm(params, wide - wide.mean(axis=-1, keepdims=True), epsilon=epsilon).astype(x.dtype)
