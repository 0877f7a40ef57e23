"""The one block that encoders, decoders, training and cached decoding all run."""

import contextlib
import dataclasses
import functools
import operator
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from flaxformer_lite.layers.attention import attend, keys_and_values
from flaxformer_lite.layers.cache import LayerCache, extend_cache
from flaxformer_lite.layers.dropout import dropout
from flaxformer_lite.layers.feed_forward import feed_forward
from flaxformer_lite.layers.hooks import Transform, unchanged
from flaxformer_lite.layers.kernels.choice import kernel_attention
from flaxformer_lite.layers.masks import Mask
from flaxformer_lite.layers.mesh import keep_rows_split
from flaxformer_lite.layers.norms import layer_norm, rms_norm
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.layers.positions import relative_position_bias, rotary_frequencies, rotary_positions
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.model.taps import Taps

Stream = Float[Array, "batch time width"]
"""The residual stream. It stays in float32; each sublayer computes in `compute_dtype`."""


@dataclasses.dataclass(frozen=True)
class Scope:
    """What a block needs besides its parameters and its input."""

    config: ModelConfig
    parts: Parts
    taps: Taps
    mask: Mask
    positions: Int[Array, "#batch time"]
    source_mask: Mask | None = None
    relative_bias: Float[Array, "buckets heads"] | None = None
    dropout_keys: Key[Array, " batch"] | None = None  # None outside training.
    layer: Any = 0  # Traced under `scan`.

    def dropout(self, site: str, rate: float) -> Transform:
        if self.dropout_keys is None or rate == 0:
            return unchanged
        stack = self.taps.prefix.partition(".")[0]
        number = (zlib.crc32(f"{stack}.{site}".encode()) >> 2) + self.layer
        return functools.partial(dropout, key=self.dropout_keys, rate=rate, site=number)


def block(
    params: Params, x: Stream, scope: Scope, memory: tuple[Array, Array] | None, cache: LayerCache | None
) -> tuple[Stream, LayerCache | None]:
    """Self-attention, cross-attention to the keys and values in `memory`, and the feed-forward network."""
    config = scope.config

    def sublayer(name: str, x: Stream, f: Callable[[Array], Array]) -> Stream:
        """Pre-norm: x + f(norm(x)). Post-norm: norm(x + f(x)).

        Adding to x leaves gradients a path that no layer can shrink. Pre-norm keeps the norm off that
        path too, which is why it trains without a warm-up.
        """
        norm = functools.partial(normalize, params.get(f"{name}_norm", {}), config=config, parts=scope.parts)
        update = f((norm(x) if config.norm_position == "pre" else x).astype(compute_dtype(config)))
        update = scope.dropout(name, config.dropout)(scope.taps(f"{name}.output", update).astype(x.dtype))
        x = scope.parts.get("residual", operator.add)(x, update)
        return x if config.norm_position == "pre" else norm(x)

    def self_attention(h: Array) -> Array:
        nonlocal cache
        out, cache = _self_attention(params["attention"], h, scope, cache)
        return out

    def cross_attention(h: Array) -> Array:
        assert memory is not None
        # In beam search several rows share a source. They ask as one row, so its keys are never copied.
        asking = h.reshape(len(memory[0]), -1, config.width)
        options = _attention_options(scope, "cross_attention")
        return attend(params["cross_attention"], asking, *memory, mask=scope.source_mask, **options).reshape(
            h.shape
        )

    def network(h: Array) -> Array:
        apply = scope.parts.get("feed_forward", feed_forward)
        tap = scope.taps.within("feed_forward")
        return apply(params.get("feed_forward", {}), h, activation=config.activation, tap=tap)

    x = sublayer("attention", keep_rows_split(x), self_attention)
    if memory is not None:
        x = sublayer("cross_attention", x, cross_attention)
    x = sublayer("feed_forward", x, network)
    return scope.taps("residual", x), cache


def _self_attention(
    params: Params, h: Stream, scope: Scope, cache: LayerCache | None
) -> tuple[Stream, LayerCache | None]:
    config, mask, positions = scope.config, scope.mask, scope.positions
    options = _attention_options(scope, "attention")
    rotate: Transform = unchanged
    if config.positions == "rotary":
        frequencies = rotary_frequencies(
            config.head_size, base=config.rotary_base, scaling=config.rotary_scaling
        )
        rotate = functools.partial(rotary_positions, positions=positions, frequencies=frequencies)
    keys, values = keys_and_values(params, h, config.head_size, rotate=rotate, tap=options["tap"])

    key_positions = positions
    if cache is not None:
        assert mask.key_real is not None
        cache, visible = extend_cache(cache, keys, values, positions, mask.key_real)
        keys, values, key_positions = visible.keys, visible.values, visible.positions
        mask = mask.replace(
            key_real=key_positions >= 0, query_positions=positions, key_positions=key_positions
        )

    bias = None
    if scope.relative_bias is not None:
        bias = relative_position_bias(
            scope.relative_bias,
            positions,
            key_positions,
            causal=mask.causal,
            max_distance=config.relative_max_distance,
        )
    return attend(params, h, keys, values, rotate=rotate, mask=mask, bias=bias, **options), cache


def _attention_options(scope: Scope, name: str) -> dict[str, Any]:
    config, tap = scope.config, scope.taps.within(name)
    built_in = functools.partial(kernel_attention, kernel=config.kernel, weights_wanted=tap.wants("weights"))
    return dict(
        kernel=scope.parts.get(name, built_in),
        scale=config.attention_scale,
        dropout=scope.dropout(f"{name}.weights", config.attention_dropout),
        tap=tap,
    )


def normalize(params: Params, x: Stream, *, config: ModelConfig, parts: Parts) -> Stream:
    norm = parts.get("norm", rms_norm if config.norm == "rms" else layer_norm)
    return norm(params, x, epsilon=config.norm_epsilon)


def compute_dtype(config: ModelConfig) -> Any:
    """The precision of matrix products: for "auto", bfloat16 on accelerators and float32 on a CPU."""
    if config.dtype == "auto":
        return jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    return jnp.dtype(config.dtype)


def true_precision(config: ModelConfig) -> contextlib.AbstractContextManager:
    """Unless they are told not to, accelerators round float32 before they multiply it."""
    exact = config.dtype == "float32" and jax.default_backend() != "cpu"
    return jax.default_matmul_precision("highest") if exact else contextlib.nullcontext()
