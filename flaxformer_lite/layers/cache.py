"""The key/value cache. In a causal model earlier keys and values never change, so decoding keeps them."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from flaxformer_lite.hardware.layout import constrain
from flaxformer_lite.layers.kernels.indexing import put_in_slots

Entries = Any
"""What each token leaves for later ones: a tree of [batch, heads, time, size], usually keys and values."""


class LayerCache(struct.PyTreeNode):
    """A ring: the token at position p lies in slot p mod size, so a windowed layer needs only its window."""

    entries: Entries
    positions: Int[Array, "batch size"]  # -1 in an empty slot.

    @property
    def size(self) -> int:
        return self.positions.shape[1]


def empty_cache(like: Entries, batch: int, size: int) -> LayerCache:
    """Make room for `size` tokens in each row, with the heads, sizes and dtypes of `like`."""
    entries = jax.tree.map(
        lambda x: constrain(jnp.zeros((batch, x.shape[1], size, x.shape[3]), x.dtype), "batch", "heads"), like
    )
    return LayerCache(entries, jnp.full((batch, size), -1, jnp.int32))


def fill_cache(
    cache: LayerCache,
    entries: Entries,
    positions: Int[Array, "batch time"],
    real: Bool[Array, "batch time"] | None,
) -> LayerCache:
    """Write prompts that are padded at the end into an empty cache, as one slice: a TPU scatters slowly."""
    if real is None or positions.shape[1] > cache.size:
        return extend_cache(cache, entries, positions, real)[0]

    def written(old: Array, new: Array) -> Array:
        return jax.lax.dynamic_update_slice(old, new.astype(old.dtype), (0,) * old.ndim)

    entries = jax.tree.map(lambda x: jnp.where(real[:, None, :, None], x, 0), entries)
    return jax.tree.map(written, cache, LayerCache(entries, jnp.where(real, positions, -1)))


def extend_cache(
    cache: LayerCache,
    entries: Entries,
    positions: Int[Array, "batch time"],
    real: Bool[Array, "batch time"] | None,
) -> tuple[LayerCache, LayerCache]:
    """Add the real tokens. Returns the cache to keep, and all that the new tokens may attend to."""
    batch, size = cache.positions.shape
    real = jnp.ones(positions.shape, bool) if real is None else real
    positions = jnp.where(real, positions, -1)
    survives = real & (positions > positions.max(axis=1, keepdims=True) - size)
    slots = jnp.where(survives, positions % size, size)  # Slot `size` does not exist: the write is dropped.
    kept = LayerCache(
        jax.tree.map(lambda old, new: put_in_slots(old, new, slots), cache.entries, entries),
        cache.positions.at[jnp.arange(batch)[:, None], slots].set(positions, mode="drop"),
    )
    if positions.shape[1] == 1:
        return kept, kept
    # The first of several new tokens still need the slots that the last ones have just overwritten.
    return kept, LayerCache(
        jax.tree.map(lambda *both: jnp.concatenate(both, axis=2), cache.entries, entries),
        jnp.concatenate([cache.positions, positions], axis=1),
    )


def resize_cache(cache: LayerCache, size: int) -> LayerCache:
    """Grow or cut a cache that has not yet wrapped around."""
    same, slots = (0, 0, 0), (0, size - cache.size, 0)  # `lax.pad` cuts where the amount is negative.
    entries = jax.tree.map(
        lambda x: jax.lax.pad(x, jnp.zeros((), x.dtype), (same, same, slots, same)), cache.entries
    )
    return LayerCache(entries, jax.lax.pad(cache.positions, jnp.int32(-1), (same, slots)))
