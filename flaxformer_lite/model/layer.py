"""One layer's functions, chosen once from the config and the user's parts so that the block need not ask."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from flaxformer_lite.hardware.layout import constrain
from flaxformer_lite.layers.feed_forward import feed_forward
from flaxformer_lite.layers.norms import layer_norm, rms_norm
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.context import Context
from flaxformer_lite.model.mixers import mixer_at
from flaxformer_lite.model.mixers.attention import cross_attention
from flaxformer_lite.model.mixers.mixer import State, TokenMixer
from flaxformer_lite.model.mixture import mixture_of_experts
from flaxformer_lite.model.precision import Stream, compute_dtype


@dataclasses.dataclass(frozen=True)
class Layer:
    """Each method takes the block's parameters. A sublayer returns its update, after dropout."""

    context: Context
    mixer: TokenMixer
    normalize: Callable[..., Any]
    network: Callable[..., Any]
    """The feed-forward network."""

    @classmethod
    def of(cls, context: Context) -> "Layer":
        config = context.config
        return cls(
            context,
            mixer=mixer_at(config, context.parts, context.layer, is_decoder=context.is_decoder),
            normalize=context.part("norm") or (rms_norm if config.norm == "rms" else layer_norm),
            network=context.part("feed_forward") or (mixture_of_experts if config.experts else feed_forward),
        )

    @property
    def has_source(self) -> bool:
        return self.context.memory is not None

    def norm(self, params: Params, name: str, x: Stream) -> Stream:
        config = self.context.config
        if not config.has_norm(self.context.layer, name):
            return x
        asked = self.context.asked(self.normalize, name)
        return self.normalize(params.get(name, {}), x, epsilon=config.norm_epsilon, **asked)

    def mix(self, params: Params, x: Stream, state: State) -> tuple[Stream, State]:
        own, h = params.get("attention", {}), self._input("attention", x)
        update, state = self.mixer.mix(own, h, self.context, state)
        return self._output(params, "attention", update, x.dtype), state

    def cross_attend(self, params: Params, x: Stream) -> Stream:
        update = cross_attention(params["cross_attention"], self._input("cross_attention", x), self.context)
        return self._output(params, "cross_attention", update, x.dtype)

    def feed_forward(self, params: Params, x: Stream) -> Stream:
        context = self.context
        options = dict(activation=context.config.activation, tap=context.taps.within("feed_forward"))
        options |= context.asked(self.network, "feed_forward")
        update = self.network(params.get("feed_forward", {}), self._input("feed_forward", x), **options)
        return self._output(params, "feed_forward", update, x.dtype)

    def tap(self, name: str, x: Stream) -> Stream:
        return self.context.taps(name, constrain(x, "batch"))

    def with_context(self, **changes: Any) -> "Layer":
        """Return the same functions with other inputs, as `checkpoint` and `scan` need them."""
        return dataclasses.replace(self, context=dataclasses.replace(self.context, **changes))

    def _input(self, sublayer: str, x: Stream) -> Stream:
        return self.tap(f"{sublayer}.input", x.astype(compute_dtype(self.context.config)))

    def _output(self, params: Params, sublayer: str, update: Stream, dtype: jnp.dtype) -> Stream:
        context = self.context
        if context.config.norm_position == "both":  # Gemma's sublayers end with a norm of their own.
            update = self.norm(params, f"{sublayer}_output_norm", update)
        update = context.taps(f"{sublayer}.output", update).astype(dtype)
        return context.dropout(sublayer, context.config.dropout)(update)
