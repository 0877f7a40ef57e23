"""Dropout whose pattern for a row depends on that row's key alone."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from flaxformer_lite.layers.kernels.random_bits import coin_flips


def row_keys(key: Key[Array, ""], rows: Int[Array, " batch"]) -> Key[Array, " batch"]:
    """Return a key for each row number. Number rows globally, and splitting a batch changes nothing."""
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
    dropped = coin_flips(keys, x.shape, chance=rate, site=site)
    return jnp.where(dropped, 0, x * (1 / (1 - rate)))
