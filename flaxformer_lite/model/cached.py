"""Running the decoder a few tokens at a time, without computing earlier tokens again."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.meshes import with_explicit_sharding
from flaxformer_lite.layers.cache import LayerCache, resize_cache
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
from flaxformer_lite.model.schedule import schedule_of
from flaxformer_lite.model.specs import check_params
from flaxformer_lite.model.stack import stack
from flaxformer_lite.model.taps import Taps
from flaxformer_lite.model.transformer import (
    Logits,
    Positions,
    Real,
    Source,
    SourceReal,
    Tokens,
    Vectors,
    Visible,
    any_kernel,
    checked_real,
    ids_in,
    remember_source,
    stack_taps,
)
from flaxformer_lite.model.visibility import (
    check_can_follow,
    checked_positions,
    checked_visible,
    key_count,
    sight_over_cache,
)
from flaxformer_lite.model.vision import Pictures, position_steps, with_coordinates, with_pictures_placed


class Cache(struct.PyTreeNode):
    """What the decoder has seen so far."""

    layers: tuple[State, ...]  # One for each call of a mixer.
    lengths: Int[Array, " batch"]
    has_padding: Bool[Array, " batch"]
    memories: tuple | None  # Each layer's cross-attention keys and values.
    source_mask: Mask | None
    capacity: int = struct.field(pytree_node=False)
    numbers: tuple[int, ...] = struct.field(pytree_node=False)  # The layer of each call.
    saved: Int[Array, " batch"] | None = None  # Under multimodal RoPE: tokens, less the positions they took.

    def can_rewind(self, length: int) -> bool:
        """Say whether the cache can go back to its first `length` tokens.

        A windowed layer overwrites its oldest tokens, and a recurrence keeps only its newest state.
        """
        held = int(self.lengths.max())
        return held == length or all(
            isinstance(c, LayerCache) and held <= c.size for c in self.layers if jax.tree.leaves(c)
        )


def rewound(cache: Cache, length: Int[Array, "*#batch"]) -> Cache:
    """Return the cache as it was after its first `length` tokens, if it `can_rewind` to there.

    Whoever takes back a picture's tokens must also correct `saved`.
    """
    layers = tuple(
        c.replace(positions=jnp.where(c.positions < length.reshape(-1, 1), c.positions, -1))
        if isinstance(c, LayerCache)
        else c
        for c in cache.layers
    )
    return cache.replace(layers=layers, lengths=jnp.minimum(cache.lengths, length))


def resized(cache: Cache, config: ModelConfig, length: int) -> Cache:
    """Return the KV cache with room for `length` tokens. A row that holds more is spoilt.

    Only a layer that has not yet wrapped around changes size.
    """

    layers = tuple(
        resize_cache(layer, keys_faced(config, number, length)) if isinstance(layer, LayerCache) else layer
        for number, layer in zip(cache.numbers, cache.layers, strict=True)
    )
    return cache.replace(layers=layers, capacity=length)


@with_explicit_sharding
def init_cache(
    params: Params,
    config: ModelConfig,
    *,
    batch: int,
    length: int | None = None,
    source: Source | None = None,
    source_mask: SourceReal | None = None,
    parts: Parts | None = None,
    replace: Mapping[str, Any] | None = None,
) -> Cache:
    """Return an empty cache for `length` tokens (by default the context).

    A source is encoded here, once. `replace` is `probe`'s, for the activations that are made from it.
    """
    check_params(params, config, parts)
    taps = Taps(replace=replace or {})
    cache = start_cache(params, config, batch, length, source, source_mask, parts, taps)
    taps.check_used(config)
    return cache


def start_cache(
    params: Params,
    config: ModelConfig,
    batch: int,
    length: int | None,
    source: Source | None,
    source_mask: SourceReal | None,
    parts: Parts | None,
    taps: Taps,
) -> Cache:
    length = length or config.context
    memories, seen = None, None
    if source is not None or config.encoder_layers:
        memories, seen = remember_source(
            params, any_kernel(config), source, source_mask, None, None, parts, taps
        )
    mixers = decoder_mixers(config, parts := checked_parts(parts))
    numbers = schedule_of(config, parts).layers("mix")
    layers = tuple(mixers[number].start(config, number, batch, length) for number in numbers)
    lengths, has_padding = jnp.zeros(batch, jnp.int32), jnp.zeros(batch, bool)
    saved = jnp.zeros(batch, jnp.int32) if config.rotary_sections else None
    return Cache(layers, lengths, has_padding, memories, seen, length, numbers, saved)


@with_explicit_sharding
def decode(
    params: Params,
    config: ModelConfig,
    tokens: Tokens | Vectors,
    cache: Cache,
    *,
    mask: Real | None = None,
    parts: Parts | None = None,
    positions: Positions | None = None,
    visible: Visible | None = None,
    replace: Mapping[str, Any] | None = None,
    pictures: Pictures | None = None,
) -> tuple[Logits, Cache]:
    """Return `forward`'s logits for `tokens` when they follow those in the cache, and the new cache.

    `visible` has a key for each new token, and leaves the cached ones in sight, or else a key for each
    token of the row. That gives NaN if it is too short or the row has padding. `replace` is `probe`'s.
    Past the cache's length the logits are NaN, unless every layer is a recurrence or has a window that fits.
    """
    check_params(params, config, parts)
    if config.visibility == "bidirectional" and visible is None:
        raise UserError(
            "This model sees both ways, so each new token would change the cached ones. Call forward, or say "
            "with visible= what the new tokens see."
        )
    taps = Taps(replace=replace or {})
    hidden, cache = cached_states(
        params, config, tokens, cache, mask=mask, parts=parts, positions=positions, visible=visible,
        taps=taps, pictures=pictures,
    )  # fmt: skip
    taps.check_used(config)
    logits = to_logits(params, config, hidden)
    calls = zip(cache.numbers, cache.layers, strict=True)
    windows = [config.window_of(number) for number, layer in calls if isinstance(layer, LayerCache)]
    if any((window or jnp.inf) > cache.capacity for window in windows):
        logits = jnp.where(cache.lengths[:, None, None] > cache.capacity, jnp.nan, logits)
    return logits, cache


def cached_states(
    params: Params,
    config: ModelConfig,
    tokens: Tokens | Vectors,
    cache: Cache,
    *,
    mask: Real | None,
    parts: Parts | None,
    first: bool = False,
    positions: Positions | None = None,
    visible: Visible | None = None,
    taps: Taps | None = None,
    pictures: Pictures | None = None,
) -> tuple[Stream, Cache]:
    """`first` promises an empty cache and padding only at the end, so the cache need not be read."""
    ids, parts, (batch, time) = ids_in(tokens), checked_parts(parts), jnp.shape(tokens)[:2]
    if batch != len(cache.lengths):
        raise UserError(f"tokens has {batch} rows, and the cache was made for {len(cache.lengths)}.")
    if positions is not None and config.positions == "relative":
        raise UserError("The cache does not keep positions of your own, which relative positions would need.")
    real = jnp.ones((batch, time), bool) if mask is None else checked_real(mask, time)
    places = jnp.where(real, cache.lengths[:, None] + token_positions(real), 0)
    rule, sight = Mask(causal=visible is None, key_real=real, has_distances=positions is None), None
    if visible is not None:
        check_can_follow(config, parts)
        own = checked_visible(visible, batch, time, None)
        rule, sight = (
            (rule & own, None) if first else (rule, sight_over_cache(own, real, places, cache.lengths))
        )
    context = Context(
        any_kernel(config), parts, stack_taps("decoder", parts, taps or Taps()), rule, places, ids,
        own_positions=checked_positions(positions, config, batch, time), sight=sight,
        source_mask=cache.source_mask, prefill=first,
    )  # fmt: skip
    x = with_pictures_placed(params, config, embed(params["embedding"], config, tokens), pictures)
    context = with_coordinates(context, pictures, cache.saved)
    if pictures is not None and cache.saved is not None:
        saved = (1 - position_steps(jnp.asarray(pictures["cells"]))).sum(axis=1, dtype=jnp.int32)
        cache = cache.replace(saved=cache.saved + saved)
    hidden, layers = stack(params["decoder"], x, context, cache.memories, cache.layers)
    lengths, has_padding = (
        cache.lengths + real.sum(axis=1, dtype=jnp.int32),
        cache.has_padding | ~real.all(axis=1),
    )
    if visible is not None and (keys := key_count(own) or time) > time:  # The mask's keys must be the row's.
        hidden = jnp.where((has_padding | (lengths > keys))[:, None, None], jnp.nan, hidden)
    return hidden, cache.replace(layers=layers, lengths=lengths, has_padding=has_padding)
