"""A stack of blocks: an encoder, or a decoder."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.cache import LayerCache
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.layers.positions import sinusoidal_positions
from flaxformer_lite.model.block import Scope, Stream, block, normalize, true_precision


def stack(
    params: Params,
    x: Stream,
    scope: Scope,
    memories: Sequence[Any] | None = None,
    caches: Sequence[LayerCache] | None = None,
) -> tuple[Stream, tuple]:
    """Add positions, run every block, and apply the last norm. Returns the layers' caches too."""
    config, layers = scope.config, len(params["blocks"])
    if config.positions == "learned":
        if x.shape[1] > config.context and scope.mask.key_real is None and scope.mask.key_segments is None:
            raise UserError(
                f"{x.shape[1]} tokens are more than the {config.context} positions this model has."
            )
        x += jnp.take(params["positions"], scope.positions, axis=0).astype(x.dtype)
    elif config.positions == "sinusoidal":
        x += sinusoidal_positions(scope.positions, config.width)
    x = scope.dropout("embeddings", config.dropout)(scope.taps("embeddings", x))

    # A tapped value cannot leave `checkpoint` or `scan`, and decoding gains nothing from either.
    plain = scope.taps.active or caches is not None

    def layer(index: int, number: Any, x: Stream, weights: Params, memory: Any, cache: Any = None) -> Any:
        inner = dataclasses.replace(
            scope,
            taps=scope.taps.within(index),
            mask=scope.mask.replace(window=config.window_of(index)),
            relative_bias=params.get("relative_bias"),
            layer=number,
        )

        def run(weights: Params, x: Stream, memory: Any) -> Any:
            with true_precision(config):
                return block(weights, x, inner, memory, cache)

        return (jax.checkpoint(run) if config.remat and not plain else run)(weights, x, memory)

    inputs = [(params["blocks"][str(i)], memories[i] if memories else None) for i in range(layers)]
    scanned = 0
    if config.scan and not plain:
        period = config.full_every or 1
        scanned = layers - layers % period
        x = _scan(layer, x, inputs[:scanned], period) if scanned else x
    kept = []
    for index in range(scanned, layers):
        x, cache = layer(index, index, x, *inputs[index], caches[index] if caches else None)
        kept.append(cache)

    if config.norm_position == "pre":
        x = normalize(params.get("norm", {}), x, config=config, parts=scope.parts)
    return scope.taps("output", x), tuple(kept)


def _scan(layer: Callable[..., Any], x: Stream, inputs: list, period: int) -> Stream:
    """Compile one repeat of the pattern of windowed and full layers, and loop over the repeats."""
    repeats = [inputs[start : start + period] for start in range(0, len(inputs), period)]
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *repeats)

    def repeat(x: Stream, item: tuple) -> tuple[Stream, None]:
        start, group = item
        for index, (weights, memory) in enumerate(group):
            x, _ = layer(index, start + index, x, weights, memory)
        return x, None

    return jax.lax.scan(repeat, x, (jnp.arange(0, len(inputs), period), stacked))[0]
