"""The precision in which a model multiplies."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.model.config import ModelConfig

Stream = Float[Array, "batch time width"]
"""The residual stream. It is float32, except under `half_storage`. Sublayers compute in `compute_dtype`."""


def compute_dtype(config: ModelConfig) -> Any:
    """Return the precision of matrix products."""
    return current_target().dtype if config.dtype == "auto" else jnp.dtype(config.dtype)


def matmul_precision(config: ModelConfig) -> contextlib.AbstractContextManager:
    """Unless they are told not to, accelerators round float32 before they multiply it."""
    exact = config.dtype == "float32" and not current_target().is_cpu
    return jax.default_matmul_precision("highest") if exact else contextlib.nullcontext()


def with_float16_if_faster(config: ModelConfig) -> ModelConfig:
    """Resolve the dtype `auto` to float16 where that is faster. The caller must watch for overflows."""
    is_faster = config.dtype == "auto" and 7 <= current_target().capability < 8
    return dataclasses.replace(config, dtype="float16") if is_faster else config


def held_dtype(config: ModelConfig) -> str:
    """Name the precision in which frozen weights are held: that of an accelerator's products."""
    return "float32" if current_target().is_cpu else compute_dtype(with_float16_if_faster(config)).name
