"""Quantized matrices, their form in a byte for each weight, and products with them."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Shaped

from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.layers.kernels.derivatives import with_all_derivatives

FEW_ROWS = 64
"""Up to this many tokens, a CPU multiplies whole numbers sooner than it could widen the matrix."""


class Transposed(struct.PyTreeNode):
    """A matrix that is stored as its transpose."""

    table: Shaped[Array, "outputs inputs"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.shape[::-1]

    @property
    def dtype(self) -> Any:
        return self.table.dtype


def untransposed(matrix: Any) -> Any:
    return matrix.table.T if isinstance(matrix, Transposed) else matrix


class Quantized(struct.PyTreeNode):
    """A matrix in a few bits for each weight. Beside it may lie LoRA's (A, B), which rounding would lose."""

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def widened(self) -> Float[Array, "*copies m n"]:
        """Return the matrix in float32, without its adapter."""
        raise NotImplementedError

    def product(
        self, x: Float[Array, "tokens inputs"], *, transposed: bool
    ) -> Float[Array, "tokens outputs"]:
        """Compute x W or x Wᵀ, without the adapter."""
        raise NotImplementedError

    def plus(self: Any, a: Float[Array, "*copies m rank"], b: Float[Array, "*copies rank n"]) -> "Quantized":
        """Add the adapter A B, beside any adapter that the matrix has."""
        if self.adapter is not None:
            a, b = jnp.concatenate([self.adapter[0], a], -1), jnp.concatenate([self.adapter[1], b], -2)
        return self.replace(adapter=(a, b))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(dequantize(self), dtype)


class Int8(Quantized):
    """W ≈ rows ⊙ values ⊙ columns + means + A B.

    With both scales, a large row or column hurts no other. The means matter for columns that are nearly
    constant and meet huge activations, as five in GPT-2's embeddings do.
    """

    values: Any  # Int8[*copies, m, n], which may be Transposed.
    rows: Any  # Float[*copies, m, 1]
    columns: Any  # Float[*copies, 1, n]
    means: Any  # Float[*copies, 1, n]
    adapter: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def widened(self) -> Float[Array, "*copies m n"]:
        return jnp.asarray(untransposed(self.values)) * self.rows * self.columns + self.means

    def product(
        self, x: Float[Array, "tokens inputs"], *, transposed: bool
    ) -> Float[Array, "tokens outputs"]:
        """The scales are applied to the activations, which are far smaller than the matrix."""
        before, after = (self.columns, self.rows.T) if transposed else (self.rows.T, self.columns)
        scaled = (x * before).astype(x.dtype)
        flipped = isinstance(self.values, Transposed)
        values, axis = self.values.table if flipped else self.values, int(transposed != flipped)
        is_cpu = current_target().is_cpu
        # JAX 0.12 would fuse each sum with what surrounds it, into a loop that is ten times slower.
        apart = jax.lax.optimization_barrier if is_cpu and len(x) <= FEW_ROWS else lambda x: x
        y = _times_bytes(scaled, values, axis, is_cpu) * after
        if transposed:
            return apart(y + apart((x * self.means).sum(axis=1, keepdims=True)))
        return apart(y + apart(x.sum(axis=1, keepdims=True, dtype=jnp.float32)) * self.means)


def quantize(matrix: Float[np.ndarray, "*copies m n"]) -> Int8:
    """Quantize a matrix to int8, a few rows at a time, so that no second copy of a large table is made."""
    blocks = [np.s_[..., start : start + 256, :] for start in range(0, matrix.shape[-2], 256)]
    rows = np.empty((*matrix.shape[:-1], 1), np.float32)
    columns = np.full((*matrix.shape[:-2], 1, matrix.shape[-1]), 1e-12, np.float32)
    means = matrix.mean(axis=-2, keepdims=True, dtype=np.float32)
    for block in blocks:
        part = matrix[block].astype(np.float32) - means
        # A typical size, which the few large values hardly move.
        rows[block] = np.sqrt(np.abs(part)).mean(axis=-1, keepdims=True) ** 2 + 1e-12
        columns = np.maximum(columns, np.abs(part / rows[block]).max(axis=-2, keepdims=True))
    values, lost = np.empty(matrix.shape, np.int8), np.zeros_like(means)
    for block in blocks:
        part = (matrix[block].astype(np.float32) - means) / columns
        rows[block] = np.abs(part).max(axis=-1, keepdims=True) / 127 + 1e-20
        values[block] = np.rint(part / rows[block])
        lost += (part - values[block] * rows[block]).sum(axis=-2, keepdims=True)
    # Inputs such as GELU's share an offset, which would add up a column's rounding errors.
    return Int8(values, rows, columns, means + lost * columns / matrix.shape[-2])


def dequantize(kernel: Any) -> Array:
    """Return an ordinary array, whether or not it was quantized."""
    if not isinstance(kernel, Quantized):
        return jnp.asarray(kernel)
    whole, adapter = kernel.widened(), vars(kernel)["adapter"]
    return whole if adapter is None else whole + jnp.matmul(*adapter, precision="highest")


def look_up(table: Any, ids: Any) -> Float[Array, "*batch width"]:
    """Rows of a table, in float32. An id outside it gives NaN."""

    def rows(array: Any) -> Array:
        return jnp.asarray(array).at[ids].get(mode="fill", wrap_negative_indices=False).astype(jnp.float32)

    if not isinstance(table, Int8):
        return rows(table)
    columns, means = (jnp.expand_dims(x[0], range(jnp.ndim(ids))) for x in (table.columns, table.means))
    found = rows(table.values) * rows(table.rows) * columns + means
    return found if table.adapter is None else found + rows(table.adapter[0]) @ table.adapter[1]


def quantized_product(
    x: Float[Array, "tokens inputs"], kernel: Any, *, transposed: bool = False
) -> Float[Array, "tokens outputs"]:
    """Compute x W or x Wᵀ for a quantized W, with its adapter."""
    y = kernel.product(x, transposed=transposed)
    if kernel.adapter is None:
        return y
    a, b = kernel.adapter
    return y + (x @ b.T @ a.T if transposed else x @ a @ b)


@functools.partial(jax.jit, static_argnums=(2, 3))  # So that the layers share one trace.
def _times_bytes(x: Array, values: Any, axis: int, is_cpu: bool) -> Array:
    """Multiply by int8 values, and contract their `axis`."""

    def backward(saved: tuple, d_out: Any) -> tuple[Array, None]:
        like, values = saved
        d_x = _bytes_product(jnp.asarray(d_out, like.dtype), values, 1 - axis, is_cpu)
        return d_x.astype(like.dtype), None

    fast = jax.custom_vjp(lambda x, values: _bytes_product(x, values, axis, is_cpu))
    fast.defvjp(lambda x, values: (fast(x, values), (x[:0], values)), backward)
    return with_all_derivatives(fast, functools.partial(_widened_product, axis=axis), None)(x, values)


def _bytes_product(x: Array, values: Any, axis: int, is_cpu: bool) -> Array:
    if is_cpu and len(x) <= FEW_ROWS:
        return _whole_number_product(x, values, axis)
    # Tied to `x`, the matrix is widened only when it is needed, and is not kept for the backward pass.
    return _widened_product(*jax.lax.optimization_barrier((x, values)), axis=axis)


def _whole_number_product(x: Array, values: Any, axis: int) -> Array:
    """Round each activation to 16 bits and multiply by both bytes. In one, outliers would drown the rest."""
    largest = jax.lax.optimization_barrier(jnp.abs(x).max(axis=1, keepdims=True))
    step = largest.astype(jnp.float32) / (127 * 256) + 1e-30
    unsigned = jnp.rint(x * (1 / step)).astype(jnp.int32) + 0x8080
    # By shifts, because XLA does not vectorize a concatenation.
    shifts = 8 * jax.lax.broadcasted_iota(jnp.int32, (2, 1, 1), 0)
    both = ((unsigned[None] >> shifts & 255) - 128).astype(jnp.int8).reshape(-1, x.shape[1])
    product = functools.partial(jnp.tensordot, preferred_element_type=jnp.int32)
    # The right side is repacked on every call. Before JAX 0.12, a matrix on the left costs even more.
    if axis == 1 and len(x) <= 8 and jax.__version_info__ >= (0, 12):
        sums = jax.lax.optimization_barrier(product(values, both, (1, 1))).T
    else:
        sums = product(both, values, (1, axis))
    low, high = jnp.split(sums.astype(jnp.float32), 2)
    return (low + 256 * high) * step


def _widened_product(x: Array, values: Any, *, axis: int) -> Array:
    return jnp.tensordot(x, values.astype(x.dtype), (1, axis), preferred_element_type=jnp.float32)
