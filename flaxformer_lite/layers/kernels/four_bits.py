"""Matrices in four bits for each weight: NormalFloat (NF4) of Dettmers et al. (2023).

Qwix is not used, because installing it would replace Colab's Flax.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import special

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.kernels.derivatives import with_all_derivatives
from flaxformer_lite.layers.kernels.quantized import Quantized

BLOCK = 64
"""Each column is quantized in blocks of this many rows, with one scale for each block."""


def _levels() -> Float[np.ndarray, "16"]:
    """Return quantiles of the normal distribution, scaled to ±1: seven below zero, zero, and eight above."""
    edge = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (special.ndtri(np.linspace(0.5, edge, count)) for count in (8, 9))
    return (np.concatenate([-below[:0:-1], above]) / above[-1]).astype(np.float32)


LEVELS = _levels()


class FourBits(Quantized):
    """W ≈ LEVELS[code] · its block's scale + A B. A byte holds the codes of rows i and i + 32 of a block."""

    codes: Any  # UInt8[m / 2, n]
    scales: Any  # Float[m / BLOCK, n]
    adapter: Any = None

    @classmethod
    def of(cls, matrix: Float[np.ndarray, "m n"]) -> "FourBits":
        """Quantize a matrix a block at a time, so that no second copy of it is made."""
        _refuse_merged(matrix[: 16 * BLOCK].astype(np.float32))
        rows, columns = matrix.shape
        codes = np.empty((rows // BLOCK, BLOCK // 2, columns), np.uint8)
        scales, edges = np.empty((rows // BLOCK, columns), np.float32), (LEVELS[1:] + LEVELS[:-1]) / 2
        for index in range(rows // BLOCK):
            block = matrix[index * BLOCK : (index + 1) * BLOCK].astype(np.float32)
            scaled = block / (np.abs(block).max(axis=0) + 1e-30)
            nearest = sum((scaled > edge).view(np.uint8) for edge in edges)
            # The scale with the least squared error, given these codes.
            chosen = LEVELS[nearest]
            scales[index] = (block * chosen).sum(axis=0) / ((chosen * chosen).sum(axis=0) + 1e-30)
            codes[index] = nearest[: BLOCK // 2] | nearest[BLOCK // 2 :] << 4  # type: ignore[index]
        return cls(codes.reshape(-1, columns), scales)

    @property
    def shape(self) -> tuple[int, ...]:
        return 2 * self.codes.shape[0], self.codes.shape[1]

    def widened(self) -> Float[Array, "m n"]:
        return _widened(self.codes, self.scales)

    def product(
        self, x: Float[Array, "tokens inputs"], *, transposed: bool
    ) -> Float[Array, "tokens outputs"]:
        return _times(x, self.codes, self.scales, transposed)


def _refuse_merged(matrix: Float[np.ndarray, "m n"]) -> None:
    """Refuse weights that lie just beside the levels, as a four-bit base with a merged adapter does."""
    blocks = matrix.reshape(-1, BLOCK, matrix.shape[1])
    places = np.interp(blocks / (np.abs(blocks).max(axis=1, keepdims=True) + 1e-30), LEVELS, np.arange(16))
    # Zeros and each block's largest lie on a level anyway. Other weights lie a quarter of a step from one.
    offsets = np.abs(places - np.rint(places))[~np.isin(np.rint(places), (0, 7, 15))]
    if len(offsets) and 1e-4 < offsets.mean() < 0.25 - max(0.015, 0.8 / len(offsets) ** 0.5):
        raise UserError(
            "These weights were tuned in int4 and then merged, so rounding them to int4 again would undo the "
            "tuning. Use the run's own folder, which keeps its adapters apart, or use int8."
        )


def _widened(codes: Any, scales: Any, levels: Any = LEVELS) -> Float[Array, "m n"]:
    pairs = jnp.asarray(codes).reshape(len(scales), 1, BLOCK // 2, -1)
    nibbles = pairs >> 4 * jax.lax.broadcasted_iota(np.uint8, (1, 2, 1, 1), 1) & 15
    values = jnp.asarray(levels).at[nibbles].get(mode="promise_in_bounds") * scales[:, None, None]
    return values.reshape(2 * len(codes), -1)


@functools.partial(jax.jit, static_argnums=3)  # So that the layers share one trace.
def _times(x: Array, codes: Any, scales: Any, transposed: bool) -> Array:
    def plain(x: Array, *held: Any, transposed: bool = transposed) -> Array:
        matrix = _widened(*held).astype(x.dtype)
        return x @ (matrix.T if transposed else matrix)

    # Tied to `x`, the matrix is widened only when it is needed, and is not kept for the backward pass.
    tied = jax.lax.optimization_barrier
    fast = jax.custom_vjp(lambda *inputs: plain(*tied(inputs)))
    fast.defvjp(
        lambda *inputs: (fast(*inputs), inputs[1:]),
        lambda saved, d_out: (plain(*tied((d_out, *saved)), transposed=not transposed), None, None, None),
    )
    return with_all_derivatives(fast, plain, None)(
        x, codes, jax.lax.stop_gradient(scales), jnp.asarray(LEVELS)
    )
