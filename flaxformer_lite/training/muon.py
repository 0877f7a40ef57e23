"""Muon's step: replace each matrix's update by the nearest matrix whose singular values are all 1.

Optax has Muon too. This one stacks matrices of one shape and shares them out among the devices,
because for a small model orthogonalizing costs as much as the gradient, and compiles for longer.
"""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from flaxformer_lite.hardware.layout import deal_out, mesh_size
from flaxformer_lite.layers.parameters import Specs, as_matrices

STACK_LIMIT = 2**24
"""The most values in one device's stack, so that a large model is not copied whole."""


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


def scale_by_orthogonalizing(specs: Specs, dtype: Any, axis_name: str | None) -> optax.GradientTransformation:
    """Orthogonalize the updates of declared matrices, and scale them by √max(1, outputs / inputs)."""
    declared = dict(jax.tree.leaves_with_path(specs))

    def shared_out(stack: Array) -> Array:
        """Shard a stack of matrices over the devices.

        Each device takes whole matrices, so that the iterations need no communication.
        """
        devices = mesh_size() if axis_name is None else jax.lax.axis_size(axis_name)
        padded = jnp.pad(stack, [(0, -len(stack) % devices), (0, 0), (0, 0)])
        if axis_name is None:
            return deal_out(orthogonalize(deal_out(padded), dtype))[: len(stack)]
        mine = padded.reshape(devices, -1, *stack.shape[1:])[jax.lax.axis_index(axis_name)]
        return jax.lax.all_gather(orthogonalize(mine, dtype), axis_name, tiled=True)[: len(stack)]

    def update(updates: Any, _: Any) -> Any:
        leaves, structure = jax.tree.flatten_with_path(updates)
        stacks = [x.reshape(-1, *as_matrices(declared[path]).shape[-2:]) for path, x in leaves]
        wide = [x.mT if x.shape[1] > x.shape[2] else x for x in stacks]  # XXᵀ is then the smaller square.
        by_shape = collections.defaultdict(list)
        for index, stack in enumerate(wide):
            by_shape[stack.shape].append(index)
        for (copies, rows, columns), indices in by_shape.items():
            at_once = max(1, mesh_size() * max(1, STACK_LIMIT // (rows * columns)) // copies)
            for start in range(0, len(indices), at_once):
                group = indices[start : start + at_once]
                results = jnp.split(shared_out(jnp.concatenate([wide[i] for i in group])), len(group))
                for index, result in zip(group, results, strict=True):
                    _, inputs, outputs = stacks[index].shape
                    stacks[index] = result.mT if inputs > outputs else result * (outputs / inputs) ** 0.5
        return jax.tree.unflatten(
            structure, (new.reshape(old.shape) for new, (_, old) in zip(stacks, leaves, strict=True))
        )

    return optax.stateless(update)
