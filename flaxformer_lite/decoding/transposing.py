"""A CPU multiplies a few tokens faster by a matrix that is stored as [outputs, inputs]."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.layers.kernels.quantized import Int8, Transposed, untransposed
from flaxformer_lite.layers.parameters import Kernel, Params, Specs, flatten

SMALLEST = 2**16
"""A matrix with fewer values stays in the CPU's cache, where its layout does not matter."""


def transpose_for_decoding(arrays: Params, specs: Specs) -> None:
    """Transpose a flat dict's matrices in place, one at a time, so that each original is freed at once."""
    for path, spec in flatten({"decoder": specs.get("decoder", {})}).items():
        if isinstance(spec, Kernel) and path in arrays and current_target().is_cpu:
            arrays[path] = _with_values(_transposed, arrays[path])


def as_declared(arrays: Params) -> Params:
    return {path: _with_values(untransposed, x) for path, x in arrays.items()}


def _with_values(change: Callable[[Any], Any], x: Any) -> Any:
    return x.replace(values=change(x.values)) if isinstance(x, Int8) else change(x)


def _transposed(x: Any) -> Any:
    suits = isinstance(x, jax.Array) and x.ndim == 2 and x.dtype in (jnp.float32, jnp.int8)
    return (
        Transposed(x.T.block_until_ready()) if suits and x.size >= SMALLEST and len(x.devices()) == 1 else x
    )
