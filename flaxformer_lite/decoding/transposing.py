"""A CPU multiplies a few tokens faster by a matrix that is stored as [outputs, inputs]."""

import jax
import jax.numpy as jnp

from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.layers.kernels.products import Transposed
from flaxformer_lite.layers.parameters import Kernel, Params, Specs, flatten

SMALLEST = 2**16
"""A matrix with fewer values stays in the CPU's cache, where its layout does not matter."""


def transpose_for_decoding(arrays: Params, specs: Specs) -> None:
    """Transpose a flat dict's matrices in place, one at a time, so that each original is freed at once."""
    for path, spec in flatten({"decoder": specs.get("decoder", {})}).items():
        x = arrays.get(path)
        if isinstance(spec, Kernel) and isinstance(x, jax.Array) and current_target().is_cpu:
            suits = x.ndim == 2 and x.dtype == jnp.float32 and x.size >= SMALLEST and len(x.devices()) == 1
            arrays[path] = Transposed(x.T.block_until_ready()) if suits else x


def as_declared(arrays: Params) -> Params:
    return {path: x.table.T if isinstance(x, Transposed) else x for path, x in arrays.items()}
