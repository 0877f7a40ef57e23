"""Matrix products, arranged as XLA's kernels like them."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier
from jaxtyping import Array, Float

from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.layers.kernels.derivatives import with_all_derivatives
from flaxformer_lite.layers.kernels.quantized import Quantized, Transposed, quantized_product


def matmul(x: Float[Array, "*batch inputs"], kernel: Any) -> Float[Array, "*batch outputs"]:
    """x @ kernel, in the precision of `x`."""
    # As one matrix of tokens: on a CPU, the gradient of a product with batch axes is far slower.
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) == 1 and current_target().capability >= 8:
        return matmul(_as_eight(rows), kernel)[0].reshape(*x.shape[:-1], -1)
    if isinstance(kernel, Quantized):
        y = quantized_product(rows, kernel)
    elif isinstance(kernel, Transposed):
        y = times_table(rows, kernel.table)
    else:
        y = _rows_times(rows, jnp.asarray(kernel))
    return y.astype(x.dtype).reshape(*x.shape[:-1], kernel.shape[1])


def _as_eight(x: Float[Array, "1 width"]) -> Float[Array, "8 width"]:
    """Pad one token. XLA would make a reduction of its product, which takes longer than multiplying eight."""
    return barrier(jnp.pad(x, ((0, 7), (0, 0))))


def _rows_times(
    x: Float[Array, "tokens inputs"], kernel: Float[Array, "inputs outputs"]
) -> Float[Array, "tokens outputs"]:
    on_cpu = current_target().is_cpu
    if on_cpu and x.dtype == jnp.bfloat16:
        return _bfloat16_product(x, kernel)
    if on_cpu and len(x) == 1 and kernel.size > 2**18 and len(kernel) % 4 == 0:
        # One token's product is bound by memory, and XLA reads a large matrix faster in bands of rows.
        bands = kernel.astype(x.dtype).reshape(4, -1, kernel.shape[1])
        return jnp.einsum("bi,bio->bo", x.reshape(4, -1), bands).sum(axis=0, keepdims=True)
    if current_target().platform == "gpu" and len(x) <= 256:
        # XLA joins products that share an input, and copies their matrices for every token to do so.
        x, kernel = barrier((x, kernel))
    return (_cpu_product if on_cpu else jnp.matmul)(x, kernel.astype(x.dtype))


def times_table(
    x: Float[Array, "tokens width"], table: Float[Array, "vocab width"] | Quantized
) -> Float[Array, "tokens vocab"]:
    """x Eᵀ, in float32."""
    if len(x) == 1 and current_target().capability >= 8:
        return times_table(_as_eight(x), table)[:1]
    if isinstance(table, Quantized):
        return quantized_product(x, table, transposed=True)
    if not current_target().is_cpu:
        if len(x) < x.shape[1]:  # For few tokens, copying the table would cost more.
            return _logits(x, table.astype(x.dtype))
        return _logits(x, aligned_rows(table.astype(x.dtype)))[:, : len(table)]
    if len(x) <= (64 if len(table) < 2**14 else 32):  # A large result is slow to transpose.
        # The right side is repacked on every call, so while decoding the table must stand on the left.
        return barrier(_product("vw,wt->vt", table.astype(x.dtype), barrier(x.T))).T
    return (
        _bfloat16_product(x, table.T) if x.dtype == jnp.bfloat16 else _cpu_product(x, table.T.astype(x.dtype))
    )


def aligned_rows(table: Float[Array, "vocab width"]) -> Float[Array, "aligned_vocab width"]:
    """Pad a table with zeros on a GPU, which takes far longer over 50,257 rows than over 50,304."""
    if current_target().platform != "gpu" or len(table) % 8 == 0:
        return table
    return jnp.pad(table, ((0, -len(table) % 128), (0, 0)))


def _product(subscripts: str, left: Array, right: Array) -> Array:
    return jnp.einsum(subscripts, left, right.astype(left.dtype), preferred_element_type=jnp.float32)


@jax.custom_jvp
def _logits(
    x: Float[Array, "tokens width"], table: Float[Array, "vocab width"]
) -> Float[Array, "tokens vocab"]:
    """Logits need float32. Their gradient's two products do not, so they keep the precision of `x`."""
    return _product("tw,vw->tv", x, table)


_logits.defjvps(
    lambda d_x, out, x, table: (d_x @ table.T).astype(out.dtype),
    lambda d_table, out, x, table: (x @ d_table.T).astype(out.dtype),
)


@jax.custom_vjp
def _native_product(
    x: Float[Array, "tokens inputs"], kernel: Float[Array, "inputs outputs"]
) -> Float[Array, "tokens outputs"]:
    """Multiply in bfloat16 on a CPU.

    A CPU's bfloat16 instructions are used only where the result is float32 and the left side is not
    transposed. Autodiff would break both rules, so the backward products are written out."""
    return _product("ti,io->to", x, kernel)


def _backward(saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    (x, kernel), d_out = saved, d_out.astype(jnp.bfloat16)
    transposed = barrier(x.T)
    d_x, d_kernel = _product("to,io->ti", d_out, kernel), _product("it,to->io", transposed, d_out)
    return d_x.astype(x.dtype), d_kernel.astype(kernel.dtype)


_native_product.defvjp(lambda x, kernel: (_native_product(x, kernel), (x, kernel)), _backward)
# Under `jit`, the layers share one trace.
_bfloat16_product = jax.jit(with_all_derivatives(_native_product, partial(_product, "ti,io->to"), None))


@jax.custom_jvp
def _cpu_product(
    x: Float[Array, "tokens inputs"], kernel: Float[Array, "inputs outputs"]
) -> Float[Array, "tokens outputs"]:
    """Multiply on a CPU, with a backward pass of our own.

    The kernel's gradient is xᵀ d_out, and a CPU's fast routine takes no transposed left side.

    So xᵀ is made as an array of its own. The barriers keep XLA from folding it back into the product.
    """
    return x @ kernel


_cpu_product.defjvps(
    lambda d_x, _, x, kernel: d_x @ kernel,
    lambda d_kernel, _, x, kernel: jnp.einsum("it,io->to", barrier(x.T), barrier(d_kernel)),
)
