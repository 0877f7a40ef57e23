"""A CPU multiplies a few tokens faster by a matrix that is stored as [outputs, inputs]."""

import re

import jax
import jax.numpy as jnp

from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.layers.kernels.products import Transposed
from flaxformer_lite.layers.parameters import Params

SMALLEST = 2**16
"""A matrix with fewer values stays in the CPU's cache, where its layout does not matter."""


def transpose_for_decoding(arrays: Params) -> Params:
    """In place in a flat dict, and one matrix at a time, so that the weights are never held twice."""
    for path in filter(re.compile(r"decoder\.blocks\..*\.kernel").fullmatch, arrays):
        x = arrays[path]
        suits = isinstance(x, jax.Array) and x.ndim == 2 and x.dtype == jnp.float32 and x.size >= SMALLEST
        if suits and current_target().is_cpu and len(x.devices()) == 1:
            arrays[path] = Transposed(x.T.block_until_ready())
    return arrays


def transpose_back(arrays: Params) -> Params:
    for path, x in arrays.items():
        if isinstance(x, Transposed):
            arrays[path] = x.table.T.block_until_ready()
    return arrays
