"""A `Mixer`'s step, made into a layer: scanned over rows, restarted at each text, and held at padding."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.layout import constrain
from flaxformer_lite.hardware.meshes import varying_alike
from flaxformer_lite.layers.masks import Mask
from flaxformer_lite.layers.parameters import Params, Specs, as_own
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.context import Context
from flaxformer_lite.model.mixers.mixer import State, TokenMixer
from flaxformer_lite.model.parts import Mixer, Parts, asked_by
from flaxformer_lite.model.precision import Stream, compute_dtype
from flaxformer_lite.model.taps import Taps
from flaxformer_lite.model.tracing import abstract

Flags = Bool[Array, "batch time"]
_PER_TOKEN = ("tokens", "earlier", "positions")


@dataclasses.dataclass(frozen=True)
class Recurrent(TokenMixer):
    mixer: Mixer
    is_own: bool = False
    """A user's parameters lie under `part`, apart from any that a pretrained model brings."""
    products: Callable[[ModelConfig], int] | None = None
    """The multiplications in one step, apart from those with its matrices, where they are known."""

    def specs(self, config: ModelConfig, parts: Parts, layer: int) -> Specs:
        specs = self.mixer.specs(config.resolved())
        return {"part": as_own(specs)} if self.is_own else specs

    def start(self, config: ModelConfig, layer: int, batch: int, length: int) -> State:
        return jax.tree.map(
            lambda x: constrain(jnp.broadcast_to(x, (batch, *x.shape)), "batch"), self._first_state(config)
        )

    def flops_per_token(self, config: ModelConfig, layer: int, length: int) -> int:
        """By default, count one multiply-add to write each value of the state, and one to read it."""
        if self.products is not None:
            return 6 * self.products(config)
        return 12 * sum(x.size for x in jax.tree.leaves(jax.eval_shape(lambda: self._first_state(config))))

    def kept_bytes(self, config: ModelConfig, length: int) -> int:
        """Return what the backward pass keeps of one row. Only tracing can tell, for any code."""
        if asked_by(self.mixer.rows or self.mixer.step) & set(_PER_TOKEN):  # It runs only inside a model.
            return length * (self.flops_per_token(config, 0, length) + 32 * config.width)
        specs = self.specs(config, {}, 0)
        context = Context(config, {}, Taps(), Mask(causal=True), jnp.arange(length)[None])

        def kept(rows: int) -> int:
            x = jax.ShapeDtypeStruct((rows, length, config.width), compute_dtype(config))
            mix = functools.partial(self.mix, context=context, state=None)
            saved = jax.eval_shape(lambda *inputs: jax.vjp(mix, *inputs)[1], abstract(specs), x)
            return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(saved))

        return kept(3) - kept(2)

    def mix(self, params: Params, x: Stream, context: Context, state: State) -> tuple[Stream, State]:
        params, rows = params.get("part", {}) if self.is_own else params, self.mixer.rows
        real, is_packed = context.mask.key_real, context.mask.key_segments is not None
        starts = context.places == 0 if is_packed else None
        given = self.start(context.config, context.layer, *x.shape[:2]) if state is None else state
        given, x = varying_alike((given, x))
        if rows is not None and (state is None or "state" in asked_by(rows)):
            y, after = self._whole_rows(params, x, context, given, real, starts)
        else:
            y, after = self._scanned(params, x, context, given, real, starts)
        return y, None if state is None else after

    def _first_state(self, config: ModelConfig) -> State:
        # A bare number would have a weak type, and change it in the first step.
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), self.mixer.state(config.resolved()))

    def _scanned(
        self,
        params: Params,
        x: Stream,
        context: Context,
        state: State,
        real: Flags | None,
        starts: Flags | None,
    ) -> tuple[Stream, State]:
        first, asked = self._first_state(context.config), context.asked(self.mixer.step, "attention")
        if "tap" in asked:
            raise UserError(
                "A mixer's step runs inside a loop, which no tap can leave. Its `rows` may take one."
            )
        per_token = {name: asked.pop(name) for name in _PER_TOKEN if name in asked}

        def step(before: State, inputs: tuple) -> tuple[State, Array]:
            x, is_real, is_start, own = inputs
            y, after = self.mixer.step(params, x, _choose(is_start, first, before), **asked, **own)
            if jnp.shape(y) != x.shape:
                raise UserError(
                    f"A mixer's step must return a vector of shape {x.shape}, not {jnp.shape(y)}."
                )
            after = _like(after, before)
            return (after if is_real is None else _choose(is_real, after, before)), y

        by_time = jax.tree.map(lambda a: jnp.moveaxis(a, _time_axis(a), 0), (x, real, starts, per_token))
        state, y = jax.lax.scan(jax.vmap(step), state, by_time)
        return y.swapaxes(0, 1), state

    def _whole_rows(
        self,
        params: Params,
        x: Stream,
        context: Context,
        state: State,
        real: Flags | None,
        starts: Flags | None,
    ) -> tuple[Stream, State]:
        rows = self.mixer.rows
        assert rows is not None
        asked = context.asked(rows, "attention", state=state)
        segments = jnp.ones(x.shape[:2], jnp.int32)
        if starts is not None:
            segments = jnp.cumsum(starts if real is None else starts & real, axis=1, dtype=jnp.int32)
        if real is not None:
            segments = jnp.where(real, segments, 0)
        order = None
        if real is not None and x.shape[1] > 1 and not context.prefill:
            order = jnp.argsort(~real, axis=1, stable=True)  # Padding goes to the end, where it is harmless.
            per_token = {name: asked[name] for name in _PER_TOKEN if name in asked}
            x, segments, per_token = jax.tree.map(
                functools.partial(_reorder, order), (x, segments, per_token)
            )
            asked |= per_token
        y = rows(params, x, segments, **asked)
        y, after = y if "state" in asked else (y, state)
        return y if order is None else _reorder(jnp.argsort(order, axis=1), y), _like(after, state)


def _time_axis(array: Array) -> int:
    return 2 if array.ndim == 4 else 1  # Queries, keys and values have their heads first.


def _reorder(order: Array, array: Array) -> Array:
    return jax.vmap(functools.partial(jnp.take, axis=_time_axis(array) - 1))(array, order)


def _choose(flag: Bool[Array, ""] | None, chosen: State, otherwise: State) -> State:
    return otherwise if flag is None else jax.tree.map(functools.partial(jnp.where, flag), chosen, otherwise)


def _like(after: State, before: State) -> State:
    """Cast a new state to the precision that it was declared in."""

    def shapes(state: State) -> Any:
        return jax.tree.map(jnp.shape, state)

    if shapes(after) != shapes(before):
        raise UserError(f"A mixer took a state of shape {shapes(before)}, and returned {shapes(after)}.")
    for new, old in zip(jax.tree.leaves(after), jax.tree.leaves(before), strict=True):
        if jnp.issubdtype(jnp.result_type(new), jnp.floating) and not jnp.issubdtype(old.dtype, jnp.floating):
            raise UserError(
                f"A mixer's state starts as {old.dtype}, which would round what its step returns."
            )
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, before)
