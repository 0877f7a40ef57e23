"""Running a model on one input, and keeping as much of what it computed as a page can show."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from flaxformer_lite.decoding.decoder import Decoder, bucket, pad_rows
from flaxformer_lite.decoding.selection import top_k
from flaxformer_lite.hardware.layout import tracing_on
from flaxformer_lite.layers.attention import scaled_scores
from flaxformer_lite.layers.positions import relative_position_bias
from flaxformer_lite.model.front_ends import embed, embed_source
from flaxformer_lite.model.heads import pool, to_logits
from flaxformer_lite.model.layer_inputs import layer_inputs
from flaxformer_lite.model.stack import final_norm, with_positions
from flaxformer_lite.model.taps import Taps
from flaxformer_lite.model.transformer import make_context, probe

CHANNELS, HEAD_CHANNELS, GUESSES = 24, 8, 5
"""The page gets the first few channels of each vector, and the norm of the whole."""
REPEATED = 16

_STREAMS = ("embeddings", "input", "output", "stream", "residual", "hidden")
_HEADS = ("queries", "keys", "values", "heads")


def activations(decoder: Decoder, inputs: Any, source: list[int] | None) -> dict[str, np.ndarray]:
    """Compute the activations of one row of ids or one picture, by tap name.

    Rows are padded, so that nearby lengths compile once.
    """
    config = decoder.config
    if config.patch_size:
        return jax.device_get(_look(decoder, inputs, {}))
    tokens, mask = pad_rows([inputs], bucket(len(inputs), config.context, least=32))
    options = {"mask": mask}
    if source:
        options["source"], options["source_mask"] = pad_rows(
            [source], bucket(len(source), config.context, least=32)
        )
    return jax.device_get(_look(decoder, tokens, options))


@jax.jit
def _look(decoder: Decoder, inputs: Array, options: dict[str, Any]) -> dict[str, Array]:
    params, config = decoder.params, decoder.config
    with tracing_on(decoder.mesh):
        outputs, seen = probe(params, config, inputs, capture="*", parts=dict(decoder.parts), **options)
        kept = _guesses(decoder, inputs, outputs, seen)
        if config.encoder_layers:
            seen["encoder.tokens.input"] = embed_source(params, config, options.get("source", inputs))
        if config.layers:
            seen["decoder.tokens.input"] = embed(params["embedding"], config, inputs)
        for stack in {"encoder", "decoder"} & params.keys():
            nothing = jnp.zeros_like(seen[f"{stack}.tokens.input"])
            context = make_context(
                stack, config, nothing, None, jnp.ones(nothing.shape[:2], bool), None, None, None, Taps()
            )
            seen[f"{stack}.positions.input"] = with_positions(params[stack], nothing, context)
        if config.layer_embedding_width:
            context = dataclasses.replace(context, tokens=inputs)
            own = layer_inputs(params["decoder"]["layer_inputs"], seen["decoder.embeddings"], context)
            seen |= {f"decoder.{layer}.layer_input.input": e for layer, e in enumerate(own)}
        if config.labels and not config.tags_tokens:
            states = seen["encoder.output"]
            real = options.get("mask", jnp.ones(states.shape[:2])).astype(jnp.int32)
            seen["encoder.pooled.input"] = pool(config, states, real, 1)
    for name, value in seen.items():
        stem, _, last = name.rpartition(".")
        if last == "queries" and f"{stem}.weights" in seen:
            kept[f"{stem}.scores"] = scaled_scores(value, seen[f"{stem}.keys"], 1.0)[0]
        if last in ("weights", "router"):
            kept[name] = value[0]
        elif last in ("strength", "log_decay") and value.ndim == 3:
            kept[name] = value[0, ..., None]
        elif (last in _HEADS and value.ndim == 4) or (last in _STREAMS and value.ndim == 3):
            kept[name] = _sketch(value[0], HEAD_CHANNELS if last in _HEADS else CHANNELS)
    for stack in ("encoder", "decoder"):
        if "relative_bias" in params.get(stack, {}):
            places = jnp.arange(seen[f"{stack}.output"].shape[1])[None]
            table, reach = params[stack]["relative_bias"], config.relative_max_distance
            bias = relative_position_bias(
                table, places, places, causal=stack == "decoder", max_distance=reach
            )
            kept[f"{stack}.bias"] = bias[0]
    return {name: x if x.dtype.kind == "i" else x.astype(jnp.float32) for name, x in kept.items()}


def _sketch(x: Float[Array, "*rows width"], channels: int) -> Float[Array, "*rows _"]:
    length = jnp.linalg.norm(x.astype(jnp.float32), axis=-1, keepdims=True)
    return jnp.concatenate([length, x[..., :channels].astype(jnp.float32)], axis=-1)


def _guesses(decoder: Decoder, inputs: Array, outputs: Array, seen: dict[str, Array]) -> dict[str, Array]:
    """Return the likeliest answers.

    For a decoder also the logit lens: each layer's output read as if it were the last.
    """
    params, config = decoder.params, decoder.config
    if not (config.layers or len(config.labels) > 1 or config.masked_head):
        return {}

    def lens(layer: int) -> Array:
        return to_logits(
            params, config, final_norm(params["decoder"], seen[f"decoder.{layer}.residual"], context)
        )

    if config.layers:
        x, parts = seen["decoder.output"], dict(decoder.parts)
        context = make_context("decoder", config, x, inputs, None, None, None, parts, Taps())
        for name, value in seen.items():  # The last norm may be a part that reads earlier activations.
            if name.startswith("decoder."):
                context.taps(name.removeprefix("decoder."), value)
    each = [*map(lens, range(config.layers - 1)), outputs]
    chances, answers = zip(
        *(top_k(jax.nn.softmax(x.reshape(-1, x.shape[-1])), GUESSES) for x in each), strict=True
    )
    return {"chances": jnp.stack(chances), "answers": jnp.stack(answers)}


def head_roles(decoder: Decoder, start_id: int) -> dict[str, Float[np.ndarray, "layers heads"]]:
    """Show a language model random tokens twice, and measure where each head looks during the repeat.

    A previous-token head looks one place back. An induction head looks at the token that followed the
    present one's earlier copy, which is the one to predict.
    """
    count = min(REPEATED, (decoder.config.context - 1) // 2)
    if count < 3 or "attention" in dict(decoder.parts):
        return {}
    ordinary = np.flatnonzero(np.asarray(decoder.allowed) & ~np.asarray(decoder.is_end))[:20_000]
    rows = np.tile(np.random.RandomState(0).choice(ordinary, (4, count)), 2)
    return jax.device_get(_roles(decoder, np.pad(rows, ((0, 0), (1, 0)), constant_values=start_id), count))


@functools.partial(jax.jit, static_argnames="count")
def _roles(decoder: Decoder, tokens: Array, count: int) -> dict[str, Array]:
    config = dataclasses.replace(decoder.config, kernel="plain")
    with tracing_on(decoder.mesh):
        _, seen = probe(
            decoder.params, config, tokens, capture="*.attention.weights", parts=dict(decoder.parts)
        )
    nowhere = jnp.zeros((len(tokens), config.heads, 2 * count + 1, 2 * count + 1))  # For a recurrence.
    weights = jnp.stack([seen.get(f"decoder.{n}.attention.weights", nowhere) for n in range(config.layers)])
    repeat = jnp.arange(count + 1, 2 * count + 1)
    backs = {"previous": 1, "induction": count - 1}
    return {name: weights[..., repeat, repeat - back].mean(axis=(1, 3)) for name, back in backs.items()}
