"""What a block needs besides its parameters and its input, and the parts that it is built from."""

import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.layers.dropout import dropout
from flaxformer_lite.layers.feed_forward import feed_forward
from flaxformer_lite.layers.hooks import Transform, unchanged
from flaxformer_lite.layers.kernels.choice import kernel_attention, sharing_keys
from flaxformer_lite.layers.masks import Mask
from flaxformer_lite.layers.norms import layer_norm, rms_norm
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.layers.positions import relative_position_bias, rotary_frequencies, rotary_positions
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.mixture import mixture_of_experts
from flaxformer_lite.model.parts import Part, Parts
from flaxformer_lite.model.taps import Taps

Stream = Float[Array, "batch time width"]
"""The residual stream. It stays in float32; each sublayer computes in `compute_dtype`."""


@dataclasses.dataclass(frozen=True)
class Scope:
    config: ModelConfig
    parts: Parts
    taps: Taps
    mask: Mask
    positions: Int[Array, "#batch time"]
    source_mask: Mask | None = None
    relative_bias: Float[Array, "buckets heads"] | None = None
    dropout_keys: Key[Array, " batch"] | None = None  # None outside training.
    prefill: bool = False  # The cache is empty, so it is written and not read.
    layer: Any = 0  # Traced under `scan`.

    def dropout(self, site: str, rate: float) -> Transform:
        if self.dropout_keys is None or rate == 0:
            return unchanged
        stack = self.taps.prefix.partition(".")[0]
        number = (zlib.crc32(f"{stack}.{site}".encode()) >> 2) + self.layer
        return functools.partial(dropout, key=self.dropout_keys, rate=rate, site=number)

    def rotation(self) -> Transform:
        config = self.config
        if config.positions != "rotary":
            return unchanged
        waves = rotary_frequencies(
            config.rotary_size,
            base=config.rotary_base,
            scaling=config.rotary_scaling,
            kind=config.rotary_scaling_kind,
        )
        if config.window_rotary_base and self.mask.window:
            waves = rotary_frequencies(config.rotary_size, base=config.window_rotary_base)
        return functools.partial(rotary_positions, positions=self.positions, frequencies=waves)

    def position_bias(self, key_positions: Array) -> Float[Array, "#batch heads queries keys"] | None:
        if self.relative_bias is None:
            return None
        reach = dict(causal=self.mask.causal, max_distance=self.config.relative_max_distance)
        return relative_position_bias(self.relative_bias, self.positions, key_positions, **reach)  # type: ignore[arg-type]

    def attention(self, name: str, params: Params, x: Stream) -> Callable[..., Array]:
        """A function of (queries, keys, values, mask, bias): the user's, or the best kernel."""
        config, part = self.config, self.parts.get(name)
        options: dict[str, Any] = dict(
            scale=config.attention_scale, dropout=self.dropout(f"{name}.weights", config.attention_dropout)
        )
        if part is None:
            wanted = self.taps.wants(f"{name}.weights")
            part = functools.partial(kernel_attention, kernel=config.kernel, weights_wanted=wanted)
        elif isinstance(part, Part):
            part, options["x"] = functools.partial(part, params.get("part", {})), x
        return functools.partial(sharing_keys(part), **options)

    def feed_forward(self, params: Params, x: Stream) -> Stream:
        config = self.config
        mixture = functools.partial(mixture_of_experts, config=config)
        network = self.parts.get("feed_forward", mixture if config.experts else feed_forward)
        return network(params, x, activation=config.activation, tap=self.taps.within("feed_forward"))  # type: ignore[operator]

    def norm(self, params: Params, name: str, x: Stream) -> Stream:
        return normalize(params, name, x, self.config, self.parts, self.taps)

    def add(self, params: Params, name: str, x: Stream, update: Stream) -> Stream:
        part = self.parts.get("residual")
        if isinstance(part, Part):
            return part(params.get(name, {}), x, update, **self.taps.offered_to(part, name))
        return x + update if part is None else part(x, update, **self.taps.offered_to(part, name))


def normalize(params: Params, name: str, x: Stream, config: ModelConfig, parts: Parts, taps: Taps) -> Stream:
    norm = parts.get("norm", rms_norm if config.norm == "rms" else layer_norm)
    return norm(params.get(name, {}), x, epsilon=config.norm_epsilon, **taps.offered_to(norm, name))


def compute_dtype(config: ModelConfig) -> Any:
    """The precision of matrix products."""
    return current_target().dtype if config.dtype == "auto" else jnp.dtype(config.dtype)


def matmul_precision(config: ModelConfig) -> contextlib.AbstractContextManager:
    """Unless they are told not to, accelerators round float32 before they multiply it."""
    exact = config.dtype == "float32" and not current_target().is_cpu
    return jax.default_matmul_precision("highest") if exact else contextlib.nullcontext()
