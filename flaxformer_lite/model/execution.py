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
from flaxformer_lite.model.context import Context, Lent, Memory
from flaxformer_lite.model.layer import Layer
from flaxformer_lite.model.mixers.mixer import State
from flaxformer_lite.model.parts import Parts, any_asks, by_layer
from flaxformer_lite.model.precision import Stream, matmul_precision
from flaxformer_lite.model.reports import Reported, Reports
from flaxformer_lite.model.taps import Earlier
from flaxformer_lite.model.wiring import choose_block


def run_block(params: Params, x: Stream, layer: Layer, state: State) -> tuple[Stream, State]:
    with matmul_precision(layer.context.config):
        y, state = choose_block(layer.context)(params, x, layer, state)
    return layer.tap("residual", y.astype(x.dtype)), state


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
            {n: v for n, v in lent.items() if n not in context.lent},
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


def spans(context: Context, depth: int, *, decoding: bool) -> list[int | slice]:
    """List the layers in order: by number, or as a slice of whole repeats of their pattern, to be scanned."""
    config, parts = context.config, context.parts
    if not config.scan or decoding or context.taps.active:
        return list(range(depth))
    if any_asks(parts, "layer", "earlier"):
        raise UserError(
            "model.scan compiles one block for many layers, so it cannot serve a part that asks for its "
            "layer or for earlier activations. Set model.scan=false."
        )
    found: list[int | slice] = []
    for kind, group in itertools.groupby(range(depth), lambda layer: _kind(config, layer)):
        numbers = list(group)
        count = 0 if kind == "alone" else len(numbers) - len(numbers) % period_of(config, parts)
        found += [slice(numbers[0], numbers[0] + count)] * (count > 0) + numbers[count:]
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
    period, count, first = period_of(contexts[0].config, contexts[0].parts), len(blocks), contexts[0].layer
    inputs = [(params, each.memory, each.layer_input) for params, each in zip(blocks, contexts, strict=True)]
    repeats = [inputs[start : start + period] for start in range(0, count, period)]
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *repeats)

    def repeat(x: Stream, item: tuple) -> tuple[Stream, list[Reported]]:
        (start, group), reports = item, []
        for index, (params, memory, layer_input) in enumerate(group):
            layer = layers[index].with_context(
                memory=memory, layer_input=layer_input, scanned_layer=start + index
            )
            x, reported, *_ = _checkpointed(params, x, layer)
            reports.append(reported)
        return x, reports

    x, reports = jax.lax.scan(repeat, x, (jnp.arange(first, first + count, period), stacked))
    for number, context in enumerate(contexts):
        if context.taps.reports is not None:
            reported = jax.tree.map(lambda v, n=number: v[n // period], reports[number % period])
            context.taps.reports.include(context.taps.prefix, reported)
    return x
