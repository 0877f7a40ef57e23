"""A stack of blocks: an encoder, or a decoder."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.kernels.half import as_stream
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.layers.positions import sinusoidal_positions
from flaxformer_lite.model.context import Context, Memory
from flaxformer_lite.model.execution import recompute_block, run_block, scan_blocks, spans
from flaxformer_lite.model.layer import Layer
from flaxformer_lite.model.layer_inputs import layer_inputs
from flaxformer_lite.model.mixers.mixer import State
from flaxformer_lite.model.precision import Stream, compute_dtype


def stack(
    params: Params,
    x: Stream,
    context: Context,
    memories: Sequence[Memory] | None = None,
    states: Sequence[State] | None = None,
) -> tuple[Stream, tuple[State, ...]]:
    """Add positions, run every block, and apply the last norm. While decoding, each block has a state."""
    blocks = [params["blocks"][str(number)] for number in range(len(params["blocks"]))]
    context = dataclasses.replace(context, relative_bias=params.get("relative_bias"))
    nothing = [None] * len(blocks)
    new_states = list(states or nothing)

    x = _before_blocks(params, x, context)
    inputs = layer_inputs(params["layer_inputs"], x, context) if "layer_inputs" in params else None
    wide, x = x.dtype, as_stream(x, compute_dtype(context.config))
    contexts = map(context.at, range(len(blocks)), memories or nothing, inputs or nothing)
    layers = list(map(Layer.of, contexts))
    # A probed value cannot leave `checkpoint`, and decoding has no backward pass.
    recomputes = context.config.remat and not (context.taps.active or states)
    for span in spans(context, len(blocks), decoding=bool(states)):  # One block each, without model.scan.
        if isinstance(span, slice):
            x = scan_blocks(blocks[span], x, layers[span])
        elif recomputes:
            x = recompute_block(blocks[span], x, layers[span])
        else:
            x, new_states[span] = run_block(blocks[span], x, layers[span], new_states[span])
    return context.taps("output", final_norm(params, x.astype(wide), context)), tuple(new_states)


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
    if x.shape[1] > known and mask.key_real is None and mask.key_segments is None:
        raise UserError(f"{x.shape[1]} tokens are more than the {known} positions this model has.")
    return x + jnp.take(params["positions"], positions + config.position_offset, axis=0).astype(x.dtype)
