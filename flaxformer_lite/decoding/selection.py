"""Picking and moving hypotheses while touching as little memory as possible."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

BLOCK = 64


def assign_rows(parents: Int[Array, " beam"]) -> Int[Array, " beam"]:
    """Give each hypothesis a row. A first child keeps its parent's, so most of the KV cache stays put."""
    beam = len(parents)
    children = jnp.arange(beam)
    first_child = jnp.full(beam, beam).at[parents].min(children)
    childless, others = first_child == beam, jnp.argsort(first_child[parents] == children)
    return jnp.where(childless, others[jnp.cumsum(childless) - 1], first_child)


def copy_rows(arrays: Any, origins: Int[Array, " rows"], source: Any = None) -> Any:
    """Copy row `origins[i]` of `source`, or of the array itself, into row i in place. -1 leaves a row alone.

    An array with several times as many rows as `origins` is copied in groups of rows.
    """
    moving = jnp.argsort(origins < 0)

    def as_bits(x: Array) -> Array:
        """On a CPU, writing one row of a bfloat16 array converts all of it."""
        return x.view(jnp.uint16) if x.dtype == jnp.bfloat16 else x

    bits, source = jax.tree.map(as_bits, (arrays, source))

    def copy(index: Array, arrays: Any) -> Any:
        def one(into: Array, out_of: Array) -> Array:
            row, size = moving[index], len(into) // len(origins)
            group = jax.lax.dynamic_slice_in_dim(out_of, origins[row] * size, size)
            return jax.lax.dynamic_update_slice_in_dim(into, group, row * size, axis=0)

        return jax.tree.map(one, arrays, arrays if source is None else source)

    bits = jax.lax.fori_loop(0, (origins >= 0).sum(), copy, bits)
    return jax.tree.map(lambda new, old: new.view(old.dtype), bits, arrays)


def top_k(x: Float[Array, "rows size"], k: int) -> tuple[Float[Array, "rows k"], Int[Array, "rows k"]]:
    """`lax.top_k`, faster on a large vocabulary: the k largest lie in the k blocks that peak highest."""
    rows, size = x.shape
    if size <= 4 * k * BLOCK:
        return jax.lax.top_k(x, min(k, size))
    blocks = jnp.pad(x, ((0, 0), (0, -size % BLOCK)), constant_values=-jnp.inf).reshape(rows, -1, BLOCK)
    best = jnp.sort(jax.lax.top_k(blocks.max(axis=2), k)[1])
    values, places = jax.lax.top_k(jnp.take_along_axis(blocks, best[..., None], axis=1).reshape(rows, -1), k)
    return values, jnp.take_along_axis(best, places // BLOCK, axis=1) * BLOCK + places % BLOCK


def nucleus(logits: Float[Array, "rows size"], mass: float | Float[Array, ""]) -> Bool[Array, "rows size"]:
    """Mark the fewest likeliest tokens that have this much probability together, without sorting.

    The least probability to keep is found bit by bit: positive floats are ordered as their bits are.
    """
    shares = jax.nn.softmax(logits.astype(jnp.float32))
    bits = shares.view(jnp.int32)

    def with_bit(place: Array, least: Array) -> Array:
        tried = least | 1 << (29 - place)
        return jnp.where(jnp.where(bits >= tried, shares, 0).sum(axis=1, keepdims=True) >= mass, tried, least)

    return bits >= jax.lax.fori_loop(0, 30, with_bit, jnp.zeros_like(bits[:, :1]))
