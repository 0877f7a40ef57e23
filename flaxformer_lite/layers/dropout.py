"""Dropout whose pattern for a row depends on that row's key alone."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key, UInt32


def row_keys(key: Key[Array, ""], rows: Int[Array, " batch"]) -> Key[Array, " batch"]:
    """A key for each row number. Number rows globally, and splitting a batch changes nothing."""
    return jax.vmap(jax.random.fold_in, in_axes=(None, 0))(key, rows)


def dropout(
    x: Float[Array, "batch *rest"],
    key: Key[Array, ""] | Key[Array, " batch"],
    *,
    rate: float,
    site: int | Int[Array, ""] = 0,
) -> Float[Array, "batch *rest"]:
    """Zero each value with probability `rate`, and divide the rest by 1 - rate to keep the mean.

    `key` is one key, or one per row. Different `site` numbers give independent patterns from one key.
    """
    if rate == 0:
        return x
    keys = row_keys(key, jnp.arange(len(x))) if key.ndim == 0 else key
    seeds = jax.random.key_data(keys)
    # Hashing each value's index fuses into the surrounding arithmetic. `jax.random.bernoulli` does
    # not, and on a CPU it costs as much as the matrix products of a small model.
    index = jnp.arange(math.prod(x.shape[1:]), dtype=jnp.uint32)[None]
    offset = _scramble(seeds[:, :1] + jnp.asarray(site).astype(jnp.uint32))
    bits = _scramble((index * jnp.uint32(0x9E3779B9) + offset) ^ seeds[:, 1:2])
    keep = bits.reshape(x.shape) >= jnp.uint32(rate * 2**32)
    return jnp.where(keep, x * (1 / (1 - rate)), 0)


def _scramble(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finalizer: every input bit flips every output bit about half the time."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
