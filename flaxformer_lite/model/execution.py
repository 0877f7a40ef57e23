"""How blocks are run, which never changes what they compute: recomputed to save memory, or scanned."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.context import Context, LayerInput, Lent, Memory
from flaxformer_lite.model.layer import Layer
from flaxformer_lite.model.mixers.mixer import State
from flaxformer_lite.model.parts import Parts, any_asks, by_layer
from flaxformer_lite.model.precision import Stream, matmul_precision
from flaxformer_lite.model.reports import Reported, Reports
from flaxformer_lite.model.taps import Earlier
from flaxformer_lite.model.wiring import choose_block

_OTHER_CACHE = (
    "The cache was made for another number of calls of the blocks. Give init_cache the same parts, and let "
    "the part 'stack' make the same calls for every input."
)


class Blocks:
    """This runs a stack's blocks. Each call gets its own dropout, names for `probe`, and decoding state."""

    def __init__(
        self,
        params: Params,
        context: Context,
        memories: Sequence[Memory] | None,
        inputs: Sequence[LayerInput] | None,
        states: Sequence[State] | None,
    ) -> None:
        self._params, self._context, self._memories, self._inputs = params, context, memories, inputs
        self._states, self._new_states = states, list[State]()
        self._called: dict[str, list[int]] = {"mix": [], "feed_forward": []}

    def in_order(self, numbers: Sequence[int], x: Stream) -> Stream:
        """Run whole blocks, each on the last one's output."""
        layers = [self._next(number, None) for number in numbers]
        for span in spans(self._context, numbers, decoding=self._states is not None):
            if isinstance(span, slice):  # Only under model.scan.
                x = scan_blocks([self._params[str(number)] for number in numbers[span]], x, layers[span])
            else:
                x = self._run(layers[span], x)
        return x

    def one(self, number: int, sublayer: str | None, x: Stream) -> Stream:
        return self._run(self._next(number, sublayer), x)

    def final_states(self) -> tuple[State, ...]:
        if self._states is not None and len(self._new_states) != len(self._states):
            raise UserError(_OTHER_CACHE)
        return tuple(self._new_states)

    def _next(self, number: int, sublayer: str | None) -> Layer:
        before = [called for name, called in self._called.items() if sublayer in (None, name)]
        context = self._context.at(
            number,
            repeat=max(called.count(number) for called in before),
            call=max(map(len, before)),
            sublayer=sublayer,
            memory=self._memories[number] if self._memories else None,
            layer_input=self._inputs[number] if self._inputs else None,
        )
        for called in before:
            called.append(number)
        return Layer.of(context)

    def _run(self, layer: Layer, x: Stream) -> Stream:
        context, params = layer.context, self._params[str(layer.context.layer)]
        if self._states is None or context.sublayer == "feed_forward":
            # A probed value cannot leave `checkpoint`, and decoding has no backward pass.
            recomputes = context.config.remat and not context.taps.active and self._states is None
            return recompute_block(params, x, layer) if recomputes else run_block(params, x, layer, None)[0]
        if len(self._new_states) == len(self._states):
            raise UserError(_OTHER_CACHE)
        x, state = run_block(params, x, layer, self._states[len(self._new_states)])
        self._new_states.append(state)
        return x


def run_block(params: Params, x: Stream, layer: Layer, state: State) -> tuple[Stream, State]:
    with matmul_precision(layer.context.config):
        y, state = choose_block(layer.context)(params, x, layer, state)
    y = y.astype(x.dtype)
    return y if layer.context.sublayer else layer.tap("residual", y), state


def recompute_block(params: Params, x: Stream, layer: Layer) -> Stream:
    """Run a block under `jax.checkpoint`, so that the backward pass computes its activations again."""
    context = layer.context
    x, reported, activations, lent = _checkpointed(params, x, layer)
    context.lent.update(lent)
    if context.taps.reports is not None:
        context.taps.reports.include(context.taps.prefix, reported)
    if context.taps.earlier is not None:
        context.taps.earlier.update(activations)
    return x


def _checkpointed(
    params: Params, x: Stream, layer: Layer
) -> tuple[Stream, Reported, dict[str, Array], dict[int, Lent]]:
    """Return also what the block reports, keeps or lends: nothing else can leave `checkpoint` or `scan`."""
    context, outer = layer.context, layer.context.taps

    def run(params: Params, x: Stream, memory: Memory | None) -> tuple:
        reports = Reports(real=outer.real)
        earlier = None if outer.earlier is None else Earlier(outer.earlier)
        taps = dataclasses.replace(outer, reports=outer.reports and reports, earlier=earlier)
        lent = dict(context.lent)
        x, _ = run_block(params, x, layer.with_context(taps=taps, memory=memory, lent=lent), None)
        reported = {
            kind: {name.removeprefix(outer.prefix): value for name, value in values.items()}
            for kind, values in reports.values.items()
        }
        return (
            x,
            reported,
            {n: v for n, v in (earlier or {}).items() if n not in (outer.earlier or ())},
            {n: v for n, v in lent.items() if v is not context.lent.get(n)},
        )

    if context.config.remat:
        return jax.checkpoint(run)(params, x, context.memory)
    return jax.checkpoint(run, policy=_is_product, prevent_cse=False)(params, x, context.memory)


def _is_product(primitive: Any, *_: Any, **__: Any) -> bool:
    """Say what a scan keeps for the backward pass: the results of matrix products and of attention's kernels.

    It would otherwise keep every value between them, which the compiler fuses away in unrolled layers.
    """
    return primitive.name.startswith(("dot_", "ragged_dot", "pallas_call"))


def period_of(config: ModelConfig, parts: Parts) -> int:
    """Return the number of layers after which their kinds repeat."""
    built_in = (config.full_every or 1, config.unrotated_every or 1, len(config.mixers) or 1)
    return math.lcm(*built_in, *(len(by_layer(given)) for given in parts.values()))


def spans(context: Context, numbers: Sequence[int], *, decoding: bool) -> list[int | slice]:
    """List the calls in order: by index, or as a slice of whole repeats of a pattern, to be scanned."""
    config, parts = context.config, context.parts
    if not config.scan or decoding or context.taps.active:
        return list(range(len(numbers)))
    if any_asks(parts, "layer", "earlier"):
        raise UserError(
            "model.scan compiles one block for many layers, so it cannot serve a part that asks for its "
            "layer or for earlier activations. Set model.scan=false."
        )
    found: list[int | slice] = []
    period = period_of(config, parts)
    patterns = [(_kind(config, layer), (layer - index) % period) for index, layer in enumerate(numbers)]
    for (kind, _), group in itertools.groupby(range(len(numbers)), patterns.__getitem__):
        calls = list(group)
        count = 0 if kind == "alone" else len(calls) - len(calls) % period
        found += [slice(calls[0], calls[0] + count)] * (count > 0) + calls[count:]
    return found


def _kind(config: ModelConfig, layer: int) -> str:
    """Layers of one kind differ only by their place in the pattern."""
    if config.lends(layer) or not config.has_norm(layer, "attention_norm"):
        return "alone"
    return (
        "shared" if config.shared_kv_layers and layer >= config.layers - config.shared_kv_layers else "usual"
    )


def scan_blocks(blocks: Sequence[Params], x: Stream, layers: Sequence[Layer]) -> Stream:
    """Compile one repeat of the layers' pattern, and loop over the repeats."""
    contexts = [layer.context for layer in layers]
    period, count, first = period_of(contexts[0].config, contexts[0].parts), len(blocks), contexts[0].call
    inputs = [(params, each.memory, each.layer_input) for params, each in zip(blocks, contexts, strict=True)]
    repeats = [inputs[start : start + period] for start in range(0, count, period)]
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *repeats)

    def repeat(x: Stream, item: tuple) -> tuple[Stream, list[Reported]]:
        (start, group), reports = item, []
        for index, (params, memory, layer_input) in enumerate(group):
            layer = layers[index].with_context(memory=memory, layer_input=layer_input, call=start + index)
            x, reported, *_ = _checkpointed(params, x, layer)
            reports.append(reported)
        return x, reports

    x, reports = jax.lax.scan(repeat, x, (jnp.arange(first, first + count, period), stacked))
    for number, context in enumerate(contexts):
        if context.taps.reports is not None:
            reported = jax.tree.map(lambda v, n=number: v[n // period], reports[number % period])
            context.taps.reports.include(context.taps.prefix, reported)
    return x
