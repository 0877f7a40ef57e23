"""The key/value cache. In a causal model earlier keys and values never change, so decoding keeps them."""

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from flaxformer_lite.hardware.layout import constrain
from flaxformer_lite.layers.kernels.indexing import put_in_slots


class LayerCache(struct.PyTreeNode):
    """A ring: the token at position p lies in slot p mod size, so a windowed layer needs only its window."""

    keys: Float[Array, "batch kv_heads size head_dim"]
    values: Float[Array, "batch kv_heads size head_dim"]
    positions: Int[Array, "batch size"]  # -1 in an empty slot.


def empty_cache(batch: int, kv_heads: int, size: int, head_dim: int, dtype: DTypeLike) -> LayerCache:
    shape = (batch, kv_heads, size, head_dim)
    keys, values = (constrain(jnp.zeros(shape, dtype), "batch", "heads") for _ in range(2))
    return LayerCache(keys, values, jnp.full((batch, size), -1, jnp.int32))


def fill_cache(
    cache: LayerCache,
    keys: Float[Array, "batch kv_heads time head_dim"],
    values: Float[Array, "batch kv_heads time head_dim"],
    positions: Int[Array, "batch time"],
    real: Bool[Array, "batch time"] | None,
) -> LayerCache:
    """Write prompts that are padded at the end into an empty cache, as one slice: a TPU scatters slowly."""
    if real is None or keys.shape[2] > cache.keys.shape[2]:
        return extend_cache(cache, keys, values, positions, real)[0]

    def written(old: Array, new: Array) -> Array:
        return jax.lax.dynamic_update_slice(old, new.astype(old.dtype), (0,) * old.ndim)

    keys, values = (jnp.where(real[:, None, :, None], x, 0) for x in (keys, values))
    return jax.tree.map(written, cache, LayerCache(keys, values, jnp.where(real, positions, -1)))


def extend_cache(
    cache: LayerCache,
    keys: Float[Array, "batch kv_heads time head_dim"],
    values: Float[Array, "batch kv_heads time head_dim"],
    positions: Int[Array, "batch time"],
    real: Bool[Array, "batch time"] | None,
) -> tuple[LayerCache, LayerCache]:
    """Add the real tokens. Returns the cache to keep, and all that the new tokens may attend to."""
    batch, _, size, _ = cache.keys.shape
    real = jnp.ones(positions.shape, bool) if real is None else real
    positions = jnp.where(real, positions, -1)
    survives = real & (positions > positions.max(axis=1, keepdims=True) - size)
    slots = jnp.where(survives, positions % size, size)  # Slot `size` does not exist: the write is dropped.
    kept = LayerCache(
        put_in_slots(cache.keys, keys, slots),
        put_in_slots(cache.values, values, slots),
        cache.positions.at[jnp.arange(batch)[:, None], slots].set(positions, mode="drop"),
    )
    if positions.shape[1] == 1:
        return kept, kept
    # The first of several new tokens still need the slots that the last ones have just overwritten.
    return kept, LayerCache(
        jnp.concatenate([cache.keys, keys], axis=2),
        jnp.concatenate([cache.values, values], axis=2),
        jnp.concatenate([cache.positions, positions], axis=1),
    )
