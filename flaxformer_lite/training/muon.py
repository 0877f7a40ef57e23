"""Muon's step: replace each matrix's update by the nearest matrix whose singular values are all 1.

Optax has Muon too. This one stacks matrices of one shape and shares them out among pmapped devices,
because for a small model orthogonalizing costs as much as the gradient, and compiles for longer.
"""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

STACK_LIMIT = 2**24
"""The most values in one stack, so that a large model is not copied whole."""


def orthogonalize(
    matrices: Float[Array, "stack rows columns"], dtype: Any
) -> Float[Array, "stack rows columns"]:
    """Five Newton-Schulz steps, X ← aX + (bA + cA²)X with A = XXᵀ, with Keller Jordan's coefficients.

    They bring the singular values to between about 0.7 and 1.2, which is close enough.
    """
    a, b, c = 3.4445, -4.7750, 2.0315

    def step(_: Any, x: Array) -> Array:
        gram = jnp.einsum("sik,sjk->sij", x, x)
        return a * x + (b * gram + c * (gram @ gram)) @ x

    x = matrices / (jnp.linalg.norm(matrices, axis=(1, 2), keepdims=True) + 1e-7)
    return jax.lax.fori_loop(0, 5, step, x.astype(dtype)).astype(matrices.dtype)


def scale_by_orthogonalizing(dtype: Any, axis_name: str | None) -> optax.GradientTransformation:
    """Orthogonalize `[inputs, outputs]` updates, and scale them by √max(1, outputs / inputs)."""

    def shared_out(stack: Array) -> Array:
        if axis_name is None:
            return orthogonalize(stack, dtype)
        devices = jax.lax.axis_size(axis_name)
        padded = jnp.pad(stack, [(0, -len(stack) % devices), (0, 0), (0, 0)])
        mine = padded.reshape(devices, -1, *stack.shape[1:])[jax.lax.axis_index(axis_name)]
        return jax.lax.all_gather(orthogonalize(mine, dtype), axis_name, tiled=True)[: len(stack)]

    def update(updates: Any, _: Any) -> Any:
        matrices, structure = jax.tree.flatten(updates)
        wide = [m.T if m.shape[0] > m.shape[1] else m for m in matrices]  # XXᵀ is then the smaller square.
        by_shape = collections.defaultdict(list)
        for index, matrix in enumerate(wide):
            by_shape[matrix.shape].append(index)
        for (rows, columns), indices in by_shape.items():
            at_once = max(1, STACK_LIMIT // (rows * columns))
            for start in range(0, len(indices), at_once):
                group = indices[start : start + at_once]
                for index, result in zip(group, shared_out(jnp.stack([wide[i] for i in group])), strict=True):
                    inputs, outputs = matrices[index].shape
                    matrices[index] = result.T if inputs > outputs else result * (outputs / inputs) ** 0.5
        return jax.tree.unflatten(structure, matrices)

    return optax.stateless(update)
