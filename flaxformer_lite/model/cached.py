"""Running the decoder a few tokens at a time, without computing earlier tokens again."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.cache import LayerCache
from flaxformer_lite.layers.masks import Mask
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.layers.positions import token_positions
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.context import Context
from flaxformer_lite.model.front_ends import embed
from flaxformer_lite.model.heads import to_logits
from flaxformer_lite.model.mixers import decoder_mixers
from flaxformer_lite.model.mixers.attention import keys_faced
from flaxformer_lite.model.mixers.mixer import State
from flaxformer_lite.model.parts import Parts, checked_parts
from flaxformer_lite.model.precision import Stream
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
    stack_taps,
)


class Cache(struct.PyTreeNode):
    """What the decoder has seen so far."""

    layers: tuple[State, ...]  # Each mixer's.
    lengths: Int[Array, " batch"]
    memories: tuple | None  # Each layer's cross-attention keys and values.
    source_mask: Mask | None
    capacity: int = struct.field(pytree_node=False)

    def can_rewind(self, length: int) -> bool:
        """Say whether the cache can go back to its first `length` tokens.

        A windowed layer overwrites its oldest tokens, and a recurrence keeps only its newest state.
        """
        held = int(self.lengths.max())
        return held == length or all(
            isinstance(c, LayerCache) and held <= c.keys.shape[2] for c in self.layers if jax.tree.leaves(c)
        )


def rewound(cache: Cache, length: Int[Array, ""]) -> Cache:
    """Return the cache as it was after its first `length` tokens, if it `can_rewind` to there."""
    layers = tuple(
        c.replace(positions=jnp.where(c.positions < length, c.positions, -1))
        if isinstance(c, LayerCache)
        else c
        for c in cache.layers
    )
    return cache.replace(layers=layers, lengths=jnp.minimum(cache.lengths, length))


def resized(cache: Cache, config: ModelConfig, length: int) -> Cache:
    """Return the KV cache with room for `length` tokens. A row that holds more is spoilt.

    Only a layer that has not yet wrapped around changes size.
    """

    def padded(number: int, layer: State) -> State:
        if not isinstance(layer, LayerCache):
            return layer
        more = keys_faced(config, number, length) - layer.keys.shape[2]
        same, slots = (0, 0, 0), (0, more, 0)  # `lax.pad` cuts where `more` is negative.
        keys, values = (
            jax.lax.pad(x, jnp.zeros((), x.dtype), (same, same, slots, same))
            for x in (layer.keys, layer.values)
        )
        return LayerCache(keys, values, jax.lax.pad(layer.positions, jnp.int32(-1), (same, slots)))

    return cache.replace(layers=tuple(padded(*each) for each in enumerate(cache.layers)), capacity=length)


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
    """Return an empty cache for `length` tokens (by default the context). A source is encoded here, once."""
    length = length or config.context
    memories, seen = None, None
    if source is not None or config.encoder_layers:
        memories, seen = remember_source(
            params, any_kernel(config), source, source_mask, None, None, parts, Taps()
        )
    mixers = decoder_mixers(config, checked_parts(parts))
    layers = tuple(mixer.start(config, number, batch, length) for number, mixer in enumerate(mixers))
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
    """Return the logits that `forward` gives for `tokens` when they follow those in the cache, and the new
    cache.

    Past the cache's length the logits are NaN, unless every layer is a recurrence or has a window that fits.
    """
    hidden, cache = cached_states(params, config, tokens, cache, mask=mask, parts=parts)
    logits = to_logits(params, config, hidden)
    windows = [config.window_of(n) for n, layer in enumerate(cache.layers) if isinstance(layer, LayerCache)]
    if any((window or jnp.inf) > cache.capacity for window in windows):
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
    taps = stack_taps("decoder", parts := checked_parts(parts), Taps())
    context = Context(
        any_kernel(config),
        parts,
        taps,
        causal,
        positions,
        jnp.asarray(tokens),
        source_mask=cache.source_mask,
        prefill=first,
    )
    x = embed(params["embedding"], config, tokens)
    hidden, layers = stack(params["decoder"], x, context, cache.memories, cache.layers)
    return hidden, cache.replace(layers=layers, lengths=cache.lengths + real.sum(axis=1, dtype=jnp.int32))
