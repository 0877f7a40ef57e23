"""Which block a layer runs."""

import functools
from collections.abc import Callable

from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.block import block, parallel_block, post_norm_block
from flaxformer_lite.model.context import Context
from flaxformer_lite.model.layer import Layer
from flaxformer_lite.model.layer_inputs import add_layer_input
from flaxformer_lite.model.mixers.mixer import State
from flaxformer_lite.model.parts import Part
from flaxformer_lite.model.precision import Stream

Block = Callable[[Params, Stream, Layer, State], tuple[Stream, State]]


def choose_block(context: Context) -> Block:
    if context.sublayer:
        return _mix_update if context.sublayer == "mix" else _feed_forward_update
    wiring = _choose_wiring(context)
    return wiring if context.layer_input is None else functools.partial(_with_layer_input, wiring)


def _choose_wiring(context: Context) -> Block:
    if context.part("residual") is not None:
        return _with_own_residual
    if context.config.norm_position == "post":
        return post_norm_block
    return parallel_block if context.config.parallel_residual else block


def _with_layer_input(
    wiring: Block, params: Params, x: Stream, layer: Layer, state: State
) -> tuple[Stream, State]:
    x, state = wiring(params, x, layer, state)
    return add_layer_input(params, x, layer), state


def _mix_update(params: Params, x: Stream, layer: Layer, state: State) -> tuple[Stream, State]:
    """Return what the block adds to `x` before its feed-forward network."""
    if layer.context.config.norm_position == "post":
        update, state = layer.mix(params, x, state)
        y = layer.norm(params, "attention_norm", x + update)
        if layer.has_source:
            y = layer.norm(params, "cross_attention_norm", y + layer.cross_attend(params, y))
        return y - x, state
    update, state = layer.mix(params, layer.norm(params, "attention_norm", x), state)
    if layer.has_source:
        update += layer.cross_attend(params, layer.norm(params, "cross_attention_norm", x + update))
    return update, state


def _feed_forward_update(params: Params, x: Stream, layer: Layer, state: State) -> tuple[Stream, State]:
    """Return what the rest of the block adds to `x`."""
    if layer.context.config.norm_position == "post":
        update = layer.norm(params, "feed_forward_norm", x + layer.feed_forward(params, x)) - x
    else:
        update = layer.feed_forward(params, layer.norm(params, "feed_forward_norm", x))
    if layer.context.layer_input is not None:
        update = add_layer_input(params, x + update, layer) - x
    return update, state


def _with_own_residual(params: Params, x: Stream, layer: Layer, state: State) -> tuple[Stream, State]:
    """Any of the wirings, with the user's function in place of +."""
    context, entering = layer.context, x
    part, is_post = context.part("residual"), context.config.norm_position == "post"

    def before(name: str, x: Stream) -> Stream:
        return x if is_post else layer.norm(params, f"{name}_norm", x)

    def after(name: str, x: Stream, update: Stream) -> Stream:
        own = [params.get(f"{name}_residual", {})] if isinstance(part, Part) else []
        x = part(*own, x, update, **context.asked(part, f"{name}_residual"))
        return layer.norm(params, f"{name}_norm", x) if is_post else x

    update, state = layer.mix(params, before("attention", x), state)
    x = layer.tap("attention.stream", after("attention", x, update))
    if layer.has_source:
        update = layer.cross_attend(params, before("cross_attention", x))
        x = layer.tap("cross_attention.stream", after("cross_attention", x, update))
    h = before("feed_forward", entering if context.config.parallel_residual else x)
    return after("feed_forward", x, layer.feed_forward(params, h)), state
