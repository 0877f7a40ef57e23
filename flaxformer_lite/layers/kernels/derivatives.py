"""Backward passes written by hand, where autodiff's would cost more or be less exact."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jaxtyping import Array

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


def in_precision(kernel: Callable[..., Array], precision: str | None) -> Callable[..., Array]:
    """Run both passes of a kernel at one matmul precision.

    A custom backward rule is traced after the forward pass has left `default_matmul_precision`, so on an
    accelerator its float32 products would be rounded.
    """

    @contextlib.contextmanager
    def settings() -> Iterator[None]:
        # JAX's own kernels rely on rank promotion, whatever the user has set.
        with jax.default_matmul_precision(precision), jax.numpy_rank_promotion("allow"):
            yield

    def run(*arrays: Any) -> Array:
        with settings():
            return kernel(*arrays)

    def backward(pull_back: Callable[[Array], tuple], d_out: Any) -> tuple:
        with settings():
            return pull_back(d_out)

    def forward(*arrays: Any) -> tuple:
        with settings():
            return jax.vjp(kernel, *arrays)

    function = jax.custom_vjp(run)
    function.defvjp(forward, backward)
    return function
