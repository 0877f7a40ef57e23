"""Products in which each run of rows has a matrix of its own, at the cost of the rows alone."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Int

from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.layers.kernels.derivatives import with_all_derivatives
from flaxformer_lite.layers.kernels.quantized import Int8


def grouped_matmul(
    x: Float[Array, "rows inputs"],
    kernels: Float[Array, "groups inputs outputs"] | Int8,
    sizes: Int[Array, " groups"],
) -> Float[Array, "rows outputs"]:
    """Multiply the first `sizes[0]` rows by `kernels[0]`, the next `sizes[1]` by `kernels[1]`, and so on."""
    if isinstance(kernels, Int8):
        return _quantized(x, kernels, sizes)
    # Except on a TPU, `ragged_dot` multiplies every row by every matrix.
    return _by(_ragged if current_target().platform == "tpu" else _tiled, x, kernels.astype(x.dtype), sizes)


def _by(kernel: Any, *inputs: Array) -> Array:
    return with_all_derivatives(kernel, _plain, jax.config.values["jax_default_matmul_precision"])(*inputs)


def _plain(x: Array, kernels: Array, sizes: Array) -> Array:
    """Multiply every row by every matrix, and keep its own group's product."""
    groups = jnp.repeat(jnp.arange(len(sizes)), sizes, total_repeat_length=len(x))
    chosen = jax.nn.one_hot(groups, len(sizes), dtype=x.dtype)
    return jnp.einsum("rg,ri,gio->ro", chosen, x, kernels.astype(x.dtype))


@jax.custom_vjp
def _ragged(x: Array, kernels: Array, sizes: Array) -> Array:
    """Call `ragged_dot`. JAX cannot `vmap` it over the rows alone, so there both passes loop."""
    return sequential_vmap(jax.lax.ragged_dot)(x, kernels, sizes)


@sequential_vmap
def _ragged_backward(saved: tuple, d_out: Any) -> tuple:
    x, kernels, sizes = saved
    return *jax.vjp(lambda x, kernels: jax.lax.ragged_dot(x, kernels, sizes), x, kernels)[1](d_out), None


_ragged.defvjp(lambda *inputs: (_ragged(*inputs), inputs), _ragged_backward)


def _quantized(x: Array, kernels: Int8, sizes: Array) -> Array:
    """Multiply groups of rows by int8 matrices.

    The scales are applied to the activations, and each tile widens only its own matrix.
    """
    groups = jnp.repeat(jnp.arange(len(sizes)), sizes, total_repeat_length=len(x))
    scaled = (x * kernels.rows[groups, :, 0]).astype(x.dtype)
    y = _by(_tiled, scaled, kernels.values, sizes) * kernels.columns[groups, 0]
    y += x.sum(axis=1, keepdims=True, dtype=jnp.float32) * kernels.means[groups, 0]
    if kernels.adapter is not None:
        y += grouped_matmul(grouped_matmul(x, kernels.adapter[0], sizes), kernels.adapter[1], sizes)
    return y.astype(x.dtype)


def _tiles(x: Array, sizes: Array) -> tuple[int, Array, Array, Array, Array]:
    """Cut each group into tiles: their height, their number, and each one's group, first row and end."""
    height = min(len(x), 128 if current_target().is_cpu else 1024)
    counts, ends = -(-sizes // height), jnp.cumsum(sizes)
    most = len(x) // height + len(sizes)
    groups = jnp.repeat(jnp.arange(len(sizes)), counts, total_repeat_length=most)
    within = jnp.arange(most) - (jnp.cumsum(counts) - counts)[groups]
    return height, counts.sum(), groups, (ends - sizes)[groups] + within * height, ends[groups]


def _products(x: Array, kernels: Array, sizes: Array, subscripts: str, width: int) -> Array:
    height, count, groups, starts, _ = _tiles(x, sizes)
    padded = jnp.pad(x, ((0, height), (0, 0)))

    def tile(i: Array, out: Array) -> Array:
        # A tile that runs past its group's end writes rows that the next group then overwrites.
        rows = jax.lax.dynamic_slice_in_dim(padded, starts[i], height)
        product = jnp.einsum(subscripts, rows, kernels[groups[i]].astype(x.dtype))
        return jax.lax.dynamic_update_slice_in_dim(out, product, starts[i], 0)

    return jax.lax.fori_loop(0, count, tile, jnp.zeros_like(x, shape=(len(padded), width)))[: len(x)]


@jax.custom_vjp
def _tiled(x: Array, kernels: Array, sizes: Array) -> Array:
    return _products(x, kernels, sizes, "ri,io->ro", kernels.shape[2])


def _backward(saved: tuple, d_out: Any) -> tuple[Array, Array | None, None]:
    x, kernels, sizes = map(jnp.asarray, saved)
    d_x = _products(jnp.asarray(d_out), kernels, sizes, "ro,io->ri", x.shape[1])
    if kernels.dtype == jnp.int8:
        return d_x, None, None
    height, count, groups, starts, ends = _tiles(x, sizes)
    padded = [jnp.pad(array, ((0, height), (0, 0))) for array in (x, d_out)]

    def tile(i: Array, total: Array) -> Array:
        rows, changes = (jax.lax.dynamic_slice_in_dim(array, starts[i], height) for array in padded)
        rows = jnp.where((starts[i] + jnp.arange(height) < ends[i])[:, None], rows, 0)
        added = total[groups[i]] + jnp.einsum("ri,ro->io", rows, changes, preferred_element_type=jnp.float32)
        return jax.lax.dynamic_update_index_in_dim(total, added, groups[i], 0)

    d_kernels = jax.lax.fori_loop(0, count, tile, jnp.zeros_like(kernels, jnp.float32))
    return d_x, d_kernels.astype(kernels.dtype), None


_tiled.defvjp(lambda *inputs: (_tiled(*inputs), inputs), _backward)
