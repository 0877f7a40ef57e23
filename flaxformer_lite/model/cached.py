"""Running the decoder a few tokens at a time, without computing earlier tokens again."""

import dataclasses

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.cache import LayerCache, empty_cache
from flaxformer_lite.layers.masks import Mask
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.layers.positions import token_positions
from flaxformer_lite.model.block import Scope, Stream, compute_dtype
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import Parts, checked_parts
from flaxformer_lite.model.stack import stack
from flaxformer_lite.model.taps import Taps
from flaxformer_lite.model.transformer import (
    Logits,
    Real,
    Source,
    SourceReal,
    Tokens,
    embed,
    remember_source,
    to_logits,
)


class Cache(struct.PyTreeNode):
    """What the decoder has seen so far."""

    layers: tuple[LayerCache, ...]
    lengths: Int[Array, " batch"]
    memories: tuple | None  # Each layer's cross-attention keys and values.
    source_mask: Mask | None
    capacity: int = struct.field(pytree_node=False)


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
            params, _for_decoding(config), source, source_mask, None, None, parts, Taps()
        )
    sizes = [min(length, config.window_of(layer) or length) for layer in range(config.layers)]
    layers = tuple(
        empty_cache(batch, config.key_heads, n, config.head_size, compute_dtype(config)) for n in sizes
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
) -> tuple[Stream, Cache]:
    if len(tokens) != len(cache.lengths):
        raise UserError(f"tokens has {len(tokens)} rows, and the cache was made for {len(cache.lengths)}.")
    real = jnp.ones(tokens.shape, bool) if mask is None else jnp.asarray(mask, bool)
    positions = jnp.where(real, cache.lengths[:, None] + token_positions(real), 0)
    causal = Mask(causal=True, key_real=real)
    scope = Scope(_for_decoding(config), checked_parts(parts), Taps(), causal, positions, cache.source_mask)
    x = embed(params["embedding"], config, tokens)
    hidden, layers = stack(params["decoder"], x, scope, cache.memories, cache.layers)
    return hidden, cache.replace(layers=layers, lengths=cache.lengths + real.sum(axis=1, dtype=jnp.int32))


def _for_decoding(config: ModelConfig) -> ModelConfig:
    """A kernel is named for training's shapes; decoding's are different, so it chooses for itself."""
    return config if config.kernel == "plain" else dataclasses.replace(config, kernel="auto")
