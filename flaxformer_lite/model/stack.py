"""A stack of blocks: an encoder, or a decoder."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.kernels.half import as_stream
from flaxformer_lite.layers.kernels.quantized import look_up
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.layers.positions import sinusoidal_positions
from flaxformer_lite.model.context import Context, Memory
from flaxformer_lite.model.execution import Blocks
from flaxformer_lite.model.layer import Layer
from flaxformer_lite.model.layer_inputs import layer_inputs
from flaxformer_lite.model.mixers.mixer import State
from flaxformer_lite.model.precision import Stream, compute_dtype
from flaxformer_lite.model.schedule import run_own_stack, schedule_of


def stack(
    params: Params,
    x: Stream,
    context: Context,
    memories: Sequence[Memory] | None = None,
    states: Sequence[State] | None = None,
) -> tuple[Stream, tuple[State, ...]]:
    """Add positions, run the blocks, and apply the last norm. While decoding, each call has a state."""
    context = dataclasses.replace(context, relative_bias=params.get("relative_bias"))
    x = _before_blocks(params, x, context)
    inputs = layer_inputs(params["layer_inputs"], x, context) if "layer_inputs" in params else None
    wide, x = x.dtype, as_stream(x, compute_dtype(context.config))

    blocks = Blocks(params["blocks"], context, memories, inputs, states)
    schedule = schedule_of(context.config, context.parts, is_decoder=context.is_decoder)
    if schedule.is_chain:  # Without the part `stack`, this is each layer once.
        x = blocks.in_order(schedule.layers("mix"), x)
    else:
        x = run_own_stack(params.get("stack", {}), x, context, len(params["blocks"]), blocks.one)
    return context.taps("output", final_norm(params, x.astype(wide), context)), blocks.final_states()


def final_norm(params: Params, x: Stream, context: Context) -> Stream:
    """Pre-norm never normalizes the stream itself, so that is done once at the end."""
    last = Layer.of(dataclasses.replace(context, layer=len(params["blocks"]) - 1))
    return x if context.config.norm_position == "post" else last.norm(params, "norm", x)


def _before_blocks(params: Params, x: Stream, context: Context) -> Stream:
    config, first = context.config, Layer.of(context)
    x = with_positions(params, x, context)
    if "token_types" in params:  # BERT marks a second sentence by another type. One text is all of the first.
        table, types = jnp.asarray(params["token_types"]), context.token_types
        x += table[0][None, None] if types is None else jnp.take(table, types, axis=0)
    if config.embedding_norm:
        x = first.norm(params, "embedding_norm", x)
    return context.dropout("embeddings", config.dropout)(first.tap("embeddings", x))


def with_positions(params: Params, x: Stream, context: Context) -> Stream:
    config, mask, positions = context.config, context.mask, context.positions
    if config.positions.startswith("sinusoidal"):
        waves = sinusoidal_positions(positions, config.width)
        halves = config.positions == "sinusoidal_halves"  # All the sines, then all the cosines.
        return x + (jnp.concatenate([waves[..., ::2], waves[..., 1::2]], axis=-1) if halves else waves)
    if config.positions != "learned":
        return x
    known = len(params["positions"]) - config.position_offset
    is_counted = mask.key_real is None and mask.key_segments is None and context.own_positions is None
    if x.shape[1] > known and is_counted:
        raise UserError(f"{x.shape[1]} tokens are more than the {known} positions this model has.")
    return x + look_up(params["positions"][config.position_offset :], positions).astype(x.dtype)
