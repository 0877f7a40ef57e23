"""Broken parts, for seeing what the working ones do."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

import flaxformer_lite as fl
from flaxformer_lite.layers import Mask, dot_product_attention

Stream = Float[Array, "batch time width"]
Heads = Float[Array, "batch heads time head_dim"]


def no_residual(x: Stream, update: Stream) -> Stream:
    return update


def no_norm(params: Any, x: Stream, *, epsilon: float) -> Stream:
    return x


@fl.unchecked
def see_the_future(queries: Heads, keys: Heads, values: Heads, *, mask: Mask, **options: Any) -> Heads:
    return dot_product_attention(queries, keys, values, mask=mask.replace(causal=False), **options)


def hear_nothing(queries: Heads, keys: Heads, values: Heads, **options: Any) -> Heads:
    return jnp.zeros_like(queries)
