"""Attention one block of scores at a time, in memory linear in length, on any device.

The forward pass keeps a running maximum and sum for each query (an online softmax). The backward pass
recomputes each block from the log of that sum. Blocks that a causal mask, a window or segments hide are
not visited.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from flaxformer_lite.layers.attention import HIDDEN_SCORE, Keys, Queries, grouped, scaled_scores
from flaxformer_lite.layers.masks import Mask


def blockwise_attention(
    queries: Queries, keys: Keys, values: Keys, *, mask: Mask, scale: float, block: int = 128
) -> Queries:
    n_queries, n_keys = queries.shape[2], keys.shape[2]
    # Where positions are implicit, it is known beforehand which blocks lie out of sight.
    offset = n_keys - n_queries if mask.key_positions is None else None
    mask = mask.positioned(n_queries, n_keys) & Mask(key_real=jnp.ones((1, n_keys), bool))

    def padded(x: Array, *axes: int) -> Array:
        return jnp.pad(x, [(0, -size % block if i in axes else 0) for i, size in enumerate(x.shape)])

    mask = jax.tree.map(lambda rule: padded(rule, 1, 2), mask)
    out = _attention(padded(queries, 2), padded(keys, 2), padded(values, 2), mask, scale, block, offset)
    return out[:, :, :n_queries]


def _cut(x: Any, index: Array, block: int, axis: int = 2) -> Array:
    return jax.lax.dynamic_slice_in_dim(x, index * block, block, axis)


def _put(whole: Array, part: Array, index: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(whole, part.astype(whole.dtype), index * part.shape[2], 2)


def _key_blocks(mask: Mask, row: Array, block: int, offset: int | None, total: int) -> tuple[Any, Any]:
    """Return the range of key blocks that query block `row` can see."""
    start: Any = 0
    stop: Any = total
    if mask.query_segments is not None and mask.key_segments is not None:
        ours = _cut(mask.query_segments, row, block, 1)[:, :, None] == mask.key_segments[:, None]
        is_seen = ours.any(axis=(0, 1)).reshape(total, block).any(axis=1)
        start, stop = is_seen.argmax(), total - is_seen[::-1].argmax()
    if offset is None:
        return start, stop
    first, last = row * block + offset, (row + 1) * block - 1 + offset
    reach = total * block + abs(offset) if mask.window is None else mask.window - 1
    farthest = last if mask.causal else last + reach
    return jnp.maximum((first - reach) // block, start), jnp.minimum(farthest // block + 1, stop)


def _scores(
    queries: Queries, keys: Keys, mask: Mask, scale: float, row: Array, column: Array
) -> Float[Array, "batch heads queries keys"]:
    block = queries.shape[2]
    local = mask.cut(lambda x, axis, is_key: _cut(x, column if is_key else row, block, axis))
    return jnp.where(local.dense(block, block)[:, None], scaled_scores(queries, keys, scale), HIDDEN_SCORE)


def _product(subscripts: str, left: Array, right: Array, kv_heads: int) -> Array:
    left, right = grouped(left.astype(right.dtype), kv_heads), grouped(right, kv_heads)
    return jnp.einsum(subscripts, left, right, preferred_element_type=jnp.float32)


def _forward(
    queries: Array, keys: Array, values: Array, mask: Mask, scale: float, block: int, offset: int | None
) -> tuple[Array, tuple]:
    kv_heads, columns = keys.shape[1], keys.shape[2] // block

    def query_block(row: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        q = _cut(queries, row, block)

        def key_block(column: Array, running: tuple[Array, ...]) -> tuple[Array, ...]:
            mixed, total, largest = running
            scores = _scores(q, _cut(keys, column, block), mask, scale, row, column)
            new_largest = jnp.maximum(largest, scores.max(-1, keepdims=True))
            weights, shrink = jnp.exp(scores - new_largest), jnp.exp(largest - new_largest)
            added = _product("bhqk,bhkd->bhqd", weights, _cut(values, column, block), kv_heads)
            total = total * shrink + weights.sum(-1, keepdims=True)
            return mixed * shrink + added.reshape(mixed.shape), total, new_largest

        zeros = jnp.zeros_like(q, jnp.float32)
        start = (zeros, zeros[..., :1], zeros[..., :1] + HIDDEN_SCORE / 2)
        mixed, total, largest = jax.lax.fori_loop(
            *_key_blocks(mask, row, block, offset, columns), key_block, start
        )
        total = jnp.maximum(total, 1)
        return _put(results[0], mixed / total, row), _put(results[1], largest + jnp.log(total), row)

    empty = (jnp.zeros_like(queries), jnp.zeros_like(queries[..., :1], jnp.float32))
    out, log_total = jax.lax.fori_loop(0, queries.shape[2] // block, query_block, empty)
    return out, (queries, keys, values, mask, out, log_total)


def _backward(scale: float, block: int, offset: int | None, saved: tuple, d_out: Array) -> tuple:
    queries, keys, values, mask, out, log_total = saved
    kv_heads, columns = keys.shape[1], keys.shape[2] // block

    def query_block(row: Array, grads: tuple[Array, ...]) -> tuple[Array, ...]:
        q, d_mixed = _cut(queries, row, block), _cut(d_out, row, block)
        mean_change = (d_mixed * _cut(out, row, block)).sum(-1, keepdims=True, dtype=jnp.float32)

        def key_block(column: Array, running: tuple[Array, ...]) -> tuple[Array, ...]:
            d_q, d_keys, d_values = running
            k = _cut(keys, column, block)
            weights = jnp.exp(_scores(q, k, mask, scale, row, column) - _cut(log_total, row, block))
            d_weights = scaled_scores(d_mixed, _cut(values, column, block), 1.0)
            d_scores = weights * (d_weights - mean_change) * scale
            d_k = _cut(d_keys, column, block) + _product("bhqk,bhqd->bhkd", d_scores, q, kv_heads)
            d_v = _cut(d_values, column, block) + _product("bhqk,bhqd->bhkd", weights, d_mixed, kv_heads)
            d_q += _product("bhqk,bhkd->bhqd", d_scores, k, kv_heads).reshape(q.shape)
            return d_q, _put(d_keys, d_k, column), _put(d_values, d_v, column)

        start = (jnp.zeros_like(q, jnp.float32), *grads[1:])
        d_q, *rest = jax.lax.fori_loop(*_key_blocks(mask, row, block, offset, columns), key_block, start)
        return _put(grads[0], d_q, row), *rest

    empty = tuple(jnp.zeros_like(x, jnp.float32) for x in (queries, keys, values))
    grads = jax.lax.fori_loop(0, queries.shape[2] // block, query_block, empty)
    return *(grad.astype(queries.dtype) for grad in grads), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5, 6))
def _attention(
    queries: Array, keys: Array, values: Array, mask: Mask, scale: float, block: int, offset: int | None
) -> Array:
    return _forward(queries, keys, values, mask, scale, block, offset)[0]


_attention.defvjp(_forward, _backward)
