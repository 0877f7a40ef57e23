"""Attention as a mixer. Its state is the key/value cache."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from flaxformer_lite.layers.attention import (
    Keys,
    Queries,
    attention_specs,
    keys_and_values,
    multi_head_attention,
)
from flaxformer_lite.layers.cache import Entries, LayerCache, empty_cache, extend_cache, fill_cache
from flaxformer_lite.layers.hooks import Transform, unchanged
from flaxformer_lite.layers.kernels.choice import kernel_attention, sharing_keys
from flaxformer_lite.layers.masks import Mask
from flaxformer_lite.layers.norms import rms_norm
from flaxformer_lite.layers.parameters import Param, Params, Specs, as_own
from flaxformer_lite.layers.positions import (
    axial_frequencies,
    interleaved_frequencies,
    relative_position_bias,
    rotary_frequencies,
    rotary_positions,
)
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.context import Context
from flaxformer_lite.model.mixers.mixer import State, TokenMixer
from flaxformer_lite.model.parts import Part, Parts, part_at
from flaxformer_lite.model.precision import Stream, compute_dtype


class Attention(TokenMixer):
    def specs(self, config: ModelConfig, parts: Parts, layer: int) -> Specs:
        config = config.attention_of(layer)
        own = {"part": part_specs(config, parts, "attention", layer)}
        return (
            projection_specs(config) | own | {"values": {"part": part_specs(config, parts, "values", layer)}}
        )

    def start(self, config: ModelConfig, layer: int, batch: int, length: int) -> State:
        config, size = config.attention_of(layer), keys_faced(config, layer, length)
        like = jax.ShapeDtypeStruct((1, config.key_heads, 1, config.head_size), compute_dtype(config))
        return empty_cache((like, like), batch, size)

    def flops_per_token(self, config: ModelConfig, layer: int, length: int) -> int:
        return 12 * config.heads * config.attention_of(layer).head_size * keys_faced(config, layer, length)

    def mix(self, params: Params, x: Stream, context: Context, state: State) -> tuple[Stream, State]:
        config = context.config.attention_of(context.layer)
        context = dataclasses.replace(context, config=config)
        kernel = _kernel_for("attention", params, x, context)

        def attend(queries: Queries, keys: Keys, values: Keys, *, mask: Mask, **options: Any) -> Queries:
            """While decoding, the keys and values of earlier tokens join these."""
            nonlocal state
            values, visible, state = self.remember(params, x, keys, values, context, state)
            keys, values = (keys, values) if visible is None else visible.entries
            mask, bias = mask_over(visible, context), position_bias(visible, context)
            return kernel(queries, keys, values, mask=mask, bias=bias, **options)

        tap, (keys, values) = context.taps.within("attention"), self.keys_and_values(params, x, context)
        y = multi_head_attention(
            params,
            x,
            heads=config.heads,
            memory=(tap("keys", keys), tap("values", values)),
            mask=context.mask,
            rotate=self.rotation(context),
            dropout=context.dropout("attention.weights", config.attention_dropout),
            epsilon=config.qk_norm_epsilon,
            tap=tap,
            attend=attend,
        )
        return y, state

    def keys_and_values(self, params: Params, x: Stream, context: Context) -> tuple[Keys, Keys]:
        config, epsilon = context.config, context.config.qk_norm_epsilon
        keys, values = keys_and_values(
            params, x, config.head_size, epsilon=epsilon, rotate=self.rotation(context)
        )
        if config.value_norm:
            values = rms_norm({"scale": jnp.ones(())}, values, epsilon=epsilon)
        return keys, values

    def remember(
        self, params: Params, x: Stream, keys: Keys, values: Keys, context: Context, state: State
    ) -> tuple[Keys, LayerCache | None, State]:
        """Return these tokens' values, the KV cache to attend to if it is read, and the new KV cache."""
        values = _own_values(params, x, values, context)
        return values, *cached((keys, values), context, state)

    def rotation(self, context: Context) -> Transform:
        config = context.config
        if config.positions != "rotary":
            return unchanged
        waves = rotary_frequencies(
            config.rotary_size,
            base=config.rotary_base,
            scaling=config.rotary_scaling,
            kind=config.rotary_scaling_kind,
        )
        waves[int(config.rotary_proportion * len(waves)) :] = 0
        if config.window_rotary_base and config.window_of(context.layer):
            waves = rotary_frequencies(config.rotary_size, base=config.window_rotary_base)
        if context.coordinates is None:
            return functools.partial(rotary_positions, positions=context.positions, frequencies=waves)
        sections = config.rotary_sections
        waves = interleaved_frequencies(waves, sections) if sections else axial_frequencies(waves)
        return functools.partial(rotary_positions, positions=context.coordinates, frequencies=waves)


def cached(entries: Entries, context: Context, state: State) -> tuple[LayerCache | None, State]:
    """Cache these tokens' entries. Return what to attend to if the cache is read, and the new cache."""
    if state is None:
        return None, None
    new = (entries, context.places, context.mask.key_real)
    if context.prefill:
        return None, fill_cache(state, *new)
    state, visible = extend_cache(state, *new)
    return visible, state


def mask_over(visible: LayerCache | None, context: Context) -> Mask:
    """Return the mask for the keys in `visible` or, without it, for these tokens' own."""
    if visible is None:
        return context.mask
    places = visible.positions
    mask = context.mask.replace(key_real=places >= 0, query_positions=context.places, key_positions=places)
    return mask & context.sight(places) if context.sight else mask


def cross_attention(params: Params, x: Stream, context: Context) -> Stream:
    """Queries come from `x`; keys and values were made once from the encoder's output."""
    config = context.config
    return multi_head_attention(
        params,
        x,
        heads=config.heads,
        memory=context.memory,
        mask=context.source_mask,
        dropout=context.dropout("cross_attention.weights", config.attention_dropout),
        epsilon=config.qk_norm_epsilon,
        tap=context.taps.within("cross_attention"),
        attend=_kernel_for("cross_attention", params, x, context),
    )


def keys_faced(config: ModelConfig, layer: int, length: int) -> int:
    return min(length, config.window_of(layer) or length)


def projection_specs(config: ModelConfig) -> Specs:
    specs = attention_specs(
        config.width,
        config.heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        qk_norm=config.qk_norm,
        gate=config.attention_gate,
        bias=config.bias,
    )
    for name in ("query", "key", "value") if config.qkv_bias else ():
        specs[name] = specs[name] | {"bias": Param(specs[name]["kernel"].shape[1:], ("heads",))}
    return specs


def part_specs(
    config: ModelConfig, parts: Parts, name: str, layer: int, built_in: Specs | None = None
) -> Specs:
    """Declare what a part reads: its own parameters, or for a plain function those that it replaces."""
    if (part := part_at(parts, name, layer)) is None:
        return built_in or {}
    return as_own(part.specs(config.resolved()) if isinstance(part, Part) else built_in or {})


def _own_values(params: Params, x: Stream, values: Keys, context: Context) -> Keys:
    if (part := context.part("values")) is None:
        return values
    own = [params.get("values", {}).get("part", {})] if isinstance(part, Part) else []
    return part(*own, values, **context.asked(part, "attention", x=x)).astype(values.dtype)


def position_bias(
    visible: LayerCache | None, context: Context
) -> Float[Array, "#batch heads queries keys"] | None:
    if context.relative_bias is None:
        return None
    return relative_position_bias(
        context.relative_bias,
        context.positions,
        context.positions if visible is None else visible.positions,
        causal=context.is_decoder and context.config.visibility != "bidirectional",
        max_distance=context.config.relative_max_distance,
    )


def _kernel_for(name: str, params: Params, x: Stream, context: Context) -> Callable[..., Array]:
    """Choose what computes softmax(Q Kᵀ) V: the user's part, or else the best kernel."""
    config = context.config
    if context.part(name) is not None:
        return functools.partial(_own_kernel, name, params, x, context, scale=config.attention_scale)
    options: dict[str, Any] = dict(
        scale=config.attention_scale, weights_wanted=context.taps.wants(f"{name}.weights")
    )
    kernel = functools.partial(kernel_attention, kernel=config.kernel, **options)
    return sharing_keys(kernel) if name == "cross_attention" else kernel


def _own_kernel(
    name: str, params: Params, x: Stream, context: Context, queries: Array, *memory: Array, **options: Any
) -> Array:
    part = context.part(name)
    options |= context.asked(part, name, x=x)
    if options.keys() & {"tokens", "earlier", "positions"} and (beam := len(queries) // len(memory[0])) > 1:
        # These are each hypothesis's own, so the hypotheses of a source cannot ask as one row.
        memory, options["mask"] = jax.tree.map(lambda a: jnp.repeat(a, beam, 0), (memory, options["mask"]))
    if isinstance(part, Part):
        part, options["x"] = functools.partial(part, params.get("part", {})), x
    return sharing_keys(part)(queries, *memory, **options)
