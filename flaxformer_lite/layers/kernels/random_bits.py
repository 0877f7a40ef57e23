"""Random draws by hashing each value's index, which fuses into the surrounding arithmetic.

`jax.random.bernoulli` does not, and on a CPU it costs as much as the matrix products of a small model.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Key, UInt32


def coin_flips(
    keys: Key[Array, " batch"], shape: tuple[int, ...], *, chance: float, site: int | Int[Array, ""]
) -> Bool[Array, "batch *rest"]:
    """True with probability `chance`. A row depends on its own key and on `site` alone."""
    seeds = jax.random.key_data(keys)
    index = jnp.arange(math.prod(shape[1:]), dtype=jnp.uint32)[None]
    offset = _scramble(seeds[:, :1] + jnp.asarray(site).astype(jnp.uint32))
    bits = _scramble((index * jnp.uint32(0x9E3779B9) + offset) ^ seeds[:, 1:2])
    return bits.reshape(shape) < jnp.uint32(chance * 2**32)


def _scramble(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finalizer: every input bit flips every output bit about half the time."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
