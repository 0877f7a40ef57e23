"""A user's `AttentionLayer` as a mixer. What it chooses to keep takes the place of the keys and values."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.cache import Entries, empty_cache
from flaxformer_lite.layers.masks import Mask
from flaxformer_lite.layers.parameters import Params, Specs, as_own, flatten, role_of
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.context import Context
from flaxformer_lite.model.mixers.attention import cached, keys_faced, mask_over, position_bias
from flaxformer_lite.model.mixers.mixer import State, TokenMixer
from flaxformer_lite.model.parts import AttentionLayer, Parts
from flaxformer_lite.model.precision import Stream, compute_dtype
from flaxformer_lite.model.taps import Taps
from flaxformer_lite.model.tracing import abstract, multiply_adds


@dataclasses.dataclass(frozen=True)
class OwnAttention(TokenMixer):
    part: AttentionLayer

    def specs(self, config: ModelConfig, parts: Parts, layer: int) -> Specs:
        return {"part": as_own(self.part.specs(config.resolved()))}

    def start(self, config: ModelConfig, layer: int, batch: int, length: int) -> State:
        def entries(params: Params, x: Stream, context: Context) -> Entries:
            return _as_entries(self._kept(params, x, context))

        like = self._traced(entries, config, layer, 1).out_info
        return empty_cache(like, batch, keys_faced(config, layer, length))

    def flops_per_token(self, config: ModelConfig, layer: int, length: int) -> int:
        """Count the products that its code makes on a whole row."""
        traced = self._traced(functools.partial(self.mix, state=None), config, layer, length)
        matrices = sum(
            x.size for x in flatten(self.specs(config, {}, layer)).values() if role_of(x) == "matrix"
        )
        return 6 * (multiply_adds(traced.jaxpr) // length - matrices)

    def mix(self, params: Params, x: Stream, context: Context, state: State) -> tuple[Stream, State]:
        kept = self._kept(params, x, context)
        visible, state = cached(_as_entries(kept), context, state)
        if visible is not None:
            kept = jax.tree.map(
                lambda new, old: old.reshape(len(x), -1, *new.shape[2:]), kept, visible.entries
            )
        offered = dict(
            mask=mask_over(visible, context),
            bias=position_bias(visible, context),
            dropout=context.dropout("attention.weights", context.config.attention_dropout),
        )
        y = self.part(params.get("part", {}), x, kept, **context.asked(self.part, "attention", **offered))
        if jnp.shape(y) != x.shape:
            raise UserError(f"An AttentionLayer must return an array of shape {x.shape}, not {jnp.shape(y)}.")
        return y, state

    def _kept(self, params: Params, x: Stream, context: Context) -> Any:
        kept = self.part.cache(params.get("part", {}), x, **context.asked(self.part.cache, "attention"))
        if odd := [jnp.shape(a) for a in jax.tree.leaves(kept) if jnp.shape(a)[:2] != x.shape[:2]]:
            raise UserError(
                f"An AttentionLayer's cache must return arrays that begin with [batch, time], {x.shape[:2]}, "
                f"and one has shape {odd[0]}."
            )
        return jax.tree.map(lambda a: a.astype(x.dtype) if jnp.issubdtype(a.dtype, jnp.floating) else a, kept)

    def _traced(self, function: Any, config: ModelConfig, layer: int, length: int) -> Any:
        def run(params: Params, x: Stream) -> Any:
            places = jnp.arange(length)[None]
            return function(
                params, x, Context(config, {}, Taps(), Mask(causal=True), places, places).at(layer)
            )

        x = jax.ShapeDtypeStruct((1, length, config.width), compute_dtype(config))
        return jax.jit(run).trace(abstract(self.specs(config, {}, layer)), x)


def _as_entries(kept: Any) -> Entries:
    return jax.tree.map(lambda a: a.reshape(len(a), 1, a.shape[1], math.prod(a.shape[2:])), kept)
