"""This traces a user's `stack` function to list the blocks that it calls, for the cache and the FLOPs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.masks import Mask
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.context import Context
from flaxformer_lite.model.mixers.attention import part_specs
from flaxformer_lite.model.parts import Part, Parts, asked_by
from flaxformer_lite.model.precision import Stream
from flaxformer_lite.model.taps import Taps
from flaxformer_lite.model.tracing import abstract, multiply_adds

Run = Callable[[int, str | None, Stream], Stream]
"""Runs the block of a layer, or only one sublayer's update."""

_MARK = "flaxformer_lite_block"


@dataclasses.dataclass(frozen=True)
class Block:
    """One layer, as the part `stack` is given it. Calling it runs the whole block.

    A stack must make the same calls for every input, outside `lax.scan` and `cond`; it skips by `jnp.where`.
    It may ask for `config`, `tokens`, `positions`, `tap` and `dropout_keys`, which holds a key for each row,
    or None outside training. `model.scan` compiles one block only if the stack just chains whole blocks.
    """

    layer: int
    _run: Run

    def __call__(self, x: Stream) -> Stream:
        return self._run(self.layer, None, x)

    def mix(self, x: Stream) -> Stream:
        """Return what attention adds to `x`, with its norm and any cross-attention."""
        return self._run(self.layer, "mix", x)

    def feed_forward(self, x: Stream) -> Stream:
        """Return what the feed-forward network adds to `x`, with its norm."""
        return self._run(self.layer, "feed_forward", x)


@dataclasses.dataclass(frozen=True)
class Schedule:
    calls: tuple[tuple[int, str | None], ...]
    """Each call's layer, and its sublayer unless it is the whole block."""
    is_chain: bool = True
    """Whether each whole block takes the last one's output, and nothing else is computed."""
    multiply_adds: int = 0
    """In the part's own products, for each token."""

    def layers(self, sublayer: str) -> tuple[int, ...]:
        """List the layer of each call that runs this sublayer."""
        return tuple(layer for layer, called in self.calls if called in (None, sublayer))


def run_own_stack(params: Params, x: Stream, context: Context, depth: int, run: Run) -> Stream:
    def checked(layer: int, sublayer: str | None, given: Any) -> Stream:
        if jnp.shape(given) != x.shape:
            raise UserError(
                f"A block takes an array of shape {x.shape}, and the stack gave {jnp.shape(given)}."
            )
        return run(layer, sublayer, given)

    part, blocks = context.parts["stack"], [Block(layer, checked) for layer in range(depth)]
    asked = context.asked(part, "stack", dropout_keys=context.dropout_keys)
    y = part(*[params] if isinstance(part, Part) else [], x, blocks, **asked)
    if getattr(y, "shape", None) != x.shape:
        found = getattr(y, "shape", type(y).__name__)
        raise UserError(f"The part 'stack' must return an array of shape {x.shape}, not {found}.")
    return y


def schedule_of(config: ModelConfig, parts: Parts, *, is_decoder: bool = True) -> Schedule:
    depth, length = (
        (config.layers, config.context) if is_decoder else (config.encoder_layers, config.encoder_context)
    )
    if "stack" not in parts or not depth:
        return Schedule(tuple((layer, None) for layer in range(depth)))
    if unknown := asked_by(parts["stack"]) & {"layer", "earlier"}:
        raise UserError(f"The part 'stack' cannot ask for {min(unknown)}: it runs the layers itself.")
    calls = []

    def note(layer: int, sublayer: str | None, x: Stream) -> Stream:
        calls.append((layer, sublayer))
        return checkpoint_name(x, _MARK)

    def run(params: Params, x: Stream, ids: Any) -> Stream:
        return run_own_stack(params, x, Context(config, parts, Taps(), Mask(), ids, ids), depth, note)

    x, ids = (
        jax.ShapeDtypeStruct((1, length, config.width), "float32"),
        jax.ShapeDtypeStruct((1, length), "int32"),
    )
    jaxpr = jax.make_jaxpr(run)(abstract(part_specs(config, parts, "stack", 0)), x, ids).jaxpr
    marks = [equation for equation in jaxpr.eqns if equation.params.get("name") == _MARK]
    if len(marks) != len(calls):
        raise UserError(
            "The part 'stack' must call its blocks from plain Python, and not inside scan, cond, jit, vmap "
            "or checkpoint: each call has a cache of its own. Use model.scan, model.remat and jnp.where."
        )
    are_whole = all(sublayer is None for _, sublayer in calls)
    if "residual" in parts and not are_whole:
        raise UserError(
            "The part 'residual' runs only in whole blocks, and this stack adds the updates itself."
        )
    made = [jaxpr.invars[-2], *(mark.outvars[0] for mark in marks)]
    taken = [*(mark.invars[0] for mark in marks), jaxpr.outvars[0]]
    is_linked = all(a is b for a, b in zip(made, taken, strict=True))
    is_chain = are_whole and is_linked and not asked_by(parts["stack"]) & {"tap", "dropout_keys"}
    return Schedule(tuple(calls), is_chain, multiply_adds(jaxpr) // length)
