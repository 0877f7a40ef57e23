"""Running the decoder a few tokens at a time, without computing earlier tokens again."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.cache import LayerCache, empty_cache
from flaxformer_lite.layers.masks import Mask
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.layers.positions import token_positions
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.front_ends import embed
from flaxformer_lite.model.heads import to_logits
from flaxformer_lite.model.parts import Parts, checked_parts
from flaxformer_lite.model.scope import Scope, Stream, compute_dtype
from flaxformer_lite.model.stack import stack
from flaxformer_lite.model.taps import Taps
from flaxformer_lite.model.transformer import (
    Logits,
    Real,
    Source,
    SourceReal,
    Tokens,
    any_kernel,
    remember_source,
)


class Cache(struct.PyTreeNode):
    """What the decoder has seen so far."""

    layers: tuple[LayerCache, ...]
    lengths: Int[Array, " batch"]
    memories: tuple | None  # Each layer's cross-attention keys and values.
    source_mask: Mask | None
    capacity: int = struct.field(pytree_node=False)

    def can_rewind(self, length: int) -> bool:
        """A windowed layer overwrites its oldest tokens, and cannot get them back."""
        held = int(self.lengths.max())
        return held == length or all(held <= layer.keys.shape[2] for layer in self.layers)


def rewound(cache: Cache, length: Int[Array, ""]) -> Cache:
    """The cache as it was after its first `length` tokens."""
    layers = tuple(
        c.replace(positions=jnp.where(c.positions < length, c.positions, -1)) for c in cache.layers
    )
    return cache.replace(layers=layers, lengths=jnp.minimum(cache.lengths, length))


def grown(cache: Cache, config: ModelConfig, length: int) -> Cache:
    """The same tokens, with room for `length`. Only a layer that has not yet wrapped around gets larger."""

    def padded(layer: LayerCache, size: int) -> LayerCache:
        more = size - layer.keys.shape[2]
        keys, values = (jnp.pad(x, ((0, 0), (0, 0), (0, more), (0, 0))) for x in (layer.keys, layer.values))
        return LayerCache(keys, values, jnp.pad(layer.positions, ((0, 0), (0, more)), constant_values=-1))

    return cache.replace(layers=tuple(map(padded, cache.layers, _sizes(config, length))), capacity=length)


def _sizes(config: ModelConfig, length: int) -> list[int]:
    return [min(length, config.window_of(layer) or length) for layer in range(config.layers)]


def init_cache(
    params: Params,
    config: ModelConfig,
    *,
    batch: int,
    length: int | None = None,
    source: Source | None = None,
    source_mask: SourceReal | None = None,
    parts: Parts | None = None,
) -> Cache:
    """An empty cache for `length` tokens (by default the context). A source is encoded here, once."""
    length = length or config.context
    memories, seen = None, None
    if source is not None or config.encoder_layers:
        memories, seen = remember_source(
            params, any_kernel(config), source, source_mask, None, None, parts, Taps()
        )
    layers = tuple(
        empty_cache(batch, config.key_heads, n, config.head_size, compute_dtype(config))
        for n in _sizes(config, length)
    )
    return Cache(layers, jnp.zeros(batch, jnp.int32), memories, seen, length)


def decode(
    params: Params,
    config: ModelConfig,
    tokens: Tokens,
    cache: Cache,
    *,
    mask: Real | None = None,
    parts: Parts | None = None,
) -> tuple[Logits, Cache]:
    """The logits that `forward` gives for `tokens` when they follow those in the cache, and the new cache.

    Past the cache's length the logits are NaN, unless every layer has a window that fits in it.
    """
    hidden, cache = cached_states(params, config, tokens, cache, mask=mask, parts=parts)
    logits = to_logits(params, config, hidden)
    if any((config.window_of(layer) or jnp.inf) > cache.capacity for layer in range(config.layers)):
        logits = jnp.where(cache.lengths[:, None, None] > cache.capacity, jnp.nan, logits)
    return logits, cache


def cached_states(
    params: Params,
    config: ModelConfig,
    tokens: Tokens,
    cache: Cache,
    *,
    mask: Real | None,
    parts: Parts | None,
    first: bool = False,
) -> tuple[Stream, Cache]:
    """`first` promises an empty cache and padding only at the end, so the cache need not be read."""
    if len(tokens) != len(cache.lengths):
        raise UserError(f"tokens has {len(tokens)} rows, and the cache was made for {len(cache.lengths)}.")
    real = jnp.ones(tokens.shape, bool) if mask is None else jnp.asarray(mask, bool)
    positions = jnp.where(real, cache.lengths[:, None] + token_positions(real), 0)
    causal = Mask(causal=True, key_real=real)
    scope = Scope(
        any_kernel(config), checked_parts(parts), Taps(), causal, positions, cache.source_mask, prefill=first
    )
    x = embed(params["embedding"], config, tokens)
    hidden, layers = stack(params["decoder"], x, scope, cache.memories, cache.layers)
    return hidden, cache.replace(layers=layers, lengths=cache.lengths + real.sum(axis=1, dtype=jnp.int32))
