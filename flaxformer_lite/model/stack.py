"""A stack of blocks: an encoder, or a decoder."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.layout import constrain
from flaxformer_lite.layers.cache import LayerCache
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.layers.positions import sinusoidal_positions
from flaxformer_lite.model.block import block
from flaxformer_lite.model.scope import Scope, Stream, matmul_precision
from flaxformer_lite.model.taps import Reports, no_reports


def stack(
    params: Params,
    x: Stream,
    scope: Scope,
    memories: Sequence[Any] | None = None,
    caches: Sequence[LayerCache] | None = None,
) -> tuple[Stream, tuple]:
    """Add positions, run every block, and apply the last norm. Returns the layers' caches too."""
    config, layers = scope.config, len(params["blocks"])
    x = _with_positions(params, x, scope)
    if "token_types" in params:  # BERT marks a second sentence by another type. One text is all of the first.
        x += params["token_types"][0][None, None]
    if config.embedding_norm:
        x = scope.norm(params, "embedding_norm", x)
    x = scope.dropout("embeddings", config.dropout)(scope.taps("embeddings", constrain(x, "batch")))

    # A tapped value cannot leave `checkpoint` or `scan`, and decoding gains nothing from either.
    plain = scope.taps.active or caches is not None
    scope = dataclasses.replace(scope, relative_bias=params.get("relative_bias"))
    layer = functools.partial(_layer, scope, config.remat and not plain)
    inputs = [(params["blocks"][str(i)], memories[i] if memories else None) for i in range(layers)]
    reports: list[Reports] = []
    if config.scan and not plain and layers >= (period := config.full_every or 1):
        x, reports = _scan(layer, x, inputs[: layers - layers % period], period)
    kept = []
    for index in range(len(reports), layers):
        x, cache, reported = layer(index, index, x, *inputs[index], caches[index] if caches else None)
        kept.append(cache)
        reports.append(reported)
    for kind, gathered in (scope.taps.reports or {}).items():
        for index, reported in enumerate(reports):
            gathered |= {f"{scope.taps.prefix}{index}.{name}": v for name, v in reported[kind].items()}

    if config.norm_position != "post":
        x = scope.norm(params, "norm", x)
    return scope.taps("output", x), tuple(kept)


def _with_positions(params: Params, x: Stream, scope: Scope) -> Stream:
    config, mask = scope.config, scope.mask
    if config.positions.startswith("sinusoidal"):
        waves = sinusoidal_positions(scope.positions, config.width)
        halves = config.positions == "sinusoidal_halves"  # All the sines, then all the cosines.
        return x + (jnp.concatenate([waves[..., ::2], waves[..., 1::2]], axis=-1) if halves else waves)
    if config.positions != "learned":
        return x
    known = len(params["positions"]) - config.position_offset
    if x.shape[1] > known and mask.key_real is None and mask.key_segments is None:
        raise UserError(f"{x.shape[1]} tokens are more than the {known} positions this model has.")
    return x + jnp.take(params["positions"], scope.positions + config.position_offset, axis=0).astype(x.dtype)


def _layer(
    scope: Scope, remat: bool, index: int, number: Any, x: Stream, params: Params, memory: Any, cache: Any
) -> tuple[Stream, Any, Reports]:
    """One block. What its parts report is returned, because nothing else can leave `checkpoint` or `scan`."""
    mask = scope.mask.replace(window=scope.config.window_of(index))

    def run(params: Params, x: Stream, memory: Any) -> tuple[Stream, Any, Reports]:
        reports = no_reports()
        taps = dataclasses.replace(scope.taps.within(index), reports=reports)
        with matmul_precision(scope.config):
            x, kept = block(
                params, x, dataclasses.replace(scope, taps=taps, mask=mask, layer=number), memory, cache
            )
        local = {kind: {n.removeprefix(taps.prefix): v for n, v in reports[kind].items()} for kind in reports}
        return x, kept, local

    return (jax.checkpoint(run) if remat else run)(params, x, memory)


def _scan(layer: Callable[..., Any], x: Stream, inputs: list, period: int) -> tuple[Stream, list[Reports]]:
    """Compile one repeat of the pattern of windowed and full layers, and loop over the repeats."""
    repeats = [inputs[start : start + period] for start in range(0, len(inputs), period)]
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *repeats)

    def repeat(x: Stream, item: tuple) -> tuple[Stream, list[Reports]]:
        (start, group), reports = item, []
        for index, (params, memory) in enumerate(group):
            x, _, reported = layer(index, start + index, x, params, memory, None)
            reports.append(reported)
        return x, reports

    x, reports = jax.lax.scan(repeat, x, (jnp.arange(0, len(inputs), period), stacked))
    return x, [jax.tree.map(lambda v, i=i: v[i // period], reports[i % period]) for i in range(len(inputs))]
