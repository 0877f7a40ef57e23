"""Backward passes written by hand, where autodiff's would cost more or be less exact."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from flaxformer_lite.hardware.meshes import varying_alike
from flaxformer_lite.hardware.target import current_target


def with_softmax_derivative(softmax: Callable[..., Array]) -> Callable[..., Array]:
    """dw = w ⊙ (ds - Σ w ⊙ ds). It needs only the weights, so training keeps one matrix per head."""
    function = jax.custom_jvp(softmax)

    @function.defjvp
    def derivative(inputs: tuple, tangents: tuple) -> tuple[Array, Array]:
        weights, change = function(*inputs), tangents[0]
        return weights, weights * (change - (weights * change).sum(axis=-1, keepdims=True))

    return function


def keeping_only_products(function: Callable[..., Array]) -> Callable[..., Array]:
    """Recompute all but the matrix products in the backward pass. A GPU would otherwise store more arrays."""
    if current_target().platform != "gpu":
        return function
    return jax.checkpoint(function, policy=jax.checkpoint_policies.dots_saveable)


def with_all_derivatives(
    fast: Callable[..., Array], plain: Callable[..., Array], precision: str | None
) -> Callable[..., Array]:
    """Give a kernel that has only a backward pass every other derivative, from the `plain` formula.

    Values and `grad` run the kernel. `jvp` and higher derivatives run the formula. `precision` is that of the
    products, because derivatives are traced after the caller has left `default_matmul_precision`.
    Neither function may close over an array, or `shard_map` would mistake its type.
    """

    @contextlib.contextmanager
    def settings() -> Iterator[None]:
        # JAX's own kernels rely on rank promotion, whatever the user has set.
        with jax.default_matmul_precision(precision), jax.numpy_rank_promotion("allow"):
            yield

    @jax.custom_jvp
    def kernel(*inputs: Any) -> Array:
        with settings():
            return fast(*inputs)

    def derivative(inputs: tuple, tangents: tuple) -> tuple[Array, Array]:
        moved = {n: t for n, t in enumerate(tangents) if _is_float(t)}  # The others are known to be zero.
        with settings():
            out, pull_back = jax.vjp(fast, *jax.lax.stop_gradient(inputs))

        def formula(changed: dict[int, Array]) -> Array:
            with settings():
                return plain(*(changed.get(number, x) for number, x in enumerate(inputs)))

        def forward(moved: dict[int, Array]) -> Array:
            return jax.jvp(formula, ({number: inputs[number] for number in moved},), (moved,))[1]

        def backward(d_out: Array) -> dict[int, Array]:
            with settings():
                gradients = pull_back(d_out)
            return {number: gradients[number] for number in moved}

        # The output too is a linear map, of the number 1, so that a second derivative sees the formula.
        scaling = (lambda s: s * formula({}), lambda s: s * out, lambda y: (out * y).sum())
        same = _linear_map(*scaling, 1 + _zero_from(inputs).astype(out.dtype), out, inputs)
        return same, _linear_map(forward, forward, backward, moved, out, inputs) if moved else 0 * out

    kernel.defjvp(derivative, symbolic_zeros=True)
    return lambda *inputs: kernel(*varying_alike(inputs))


def _linear_map(
    formula: Callable[[Any], Array],
    compute: Callable[[Any], Array],
    transposed: Callable[[Array], Any],
    x: Any,
    like: Array,
    inputs: Any,
) -> Array:
    """Return L x by `compute`, with `transposed` as Lᵀ, and `formula` for derivatives by the `inputs` of L.

    Of JAX's public functions, only `custom_linear_solve` takes a transpose and works under every
    transformation. So this solves u = x, y - L u = 0 for (u, y). JAX's rules for a solve fail if only some of
    its arrays have a derivative, so each is tied to the rest by a zero, which the compiler removes.
    """

    @jax.checkpoint  # Otherwise transposing would compute the formula's own values, and keep them.
    def equations(v: tuple) -> tuple:
        return jax.tree.map(lambda each: each * one.astype(each.dtype), (v[0], v[1] - formula(v[0])))

    one, zero = 1 + _zero_from(inputs), _zero_from(x)
    right = jax.tree.map(lambda each: each + zero.astype(each.dtype), (x, jnp.zeros_like(like)))
    u, y = jax.lax.custom_linear_solve(
        equations,
        right,
        solve=lambda _, v: (v[0], v[1] + compute(v[0])),
        transpose_solve=lambda _, v: (jax.tree.map(jnp.add, v[0], transposed(v[1])), v[1]),
    )
    return y + _zero_from(u).astype(y.dtype)


def _zero_from(tree: Any) -> Array:
    """Return 0, as the sum of an empty slice of each array."""
    return sum((x.ravel()[:0].sum() for x in jax.tree.leaves(tree) if _is_float(x)), jnp.zeros(()))


def _is_float(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)
