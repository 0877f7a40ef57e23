"""The learned linear map that every other layer is made of."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from flaxformer_lite.layers.kernels.products import times_kernel
from flaxformer_lite.layers.parameters import Param, Params, Specs


def dense_specs(
    inputs: int, outputs: int, axes: tuple[str, str], *, bias: bool, std: float | None = None
) -> Specs:
    """By default weights start at 1/√inputs, which keeps the outputs as large as the inputs."""
    specs = {"kernel": Param((inputs, outputs), axes, std=inputs**-0.5 if std is None else std)}
    if bias:
        specs["bias"] = Param((outputs,), axes[1:])
    return specs


def dense(params: Params, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
    """x W + b, computed in the precision of `x`."""
    # As one matrix of tokens: on a CPU, the gradient of a product with batch axes is far slower.
    y = times_kernel(x.reshape(-1, x.shape[-1]), jnp.asarray(params["kernel"]))
    if "bias" in params:
        y += params["bias"].astype(x.dtype)[None]
    return y.reshape(*x.shape[:-1], y.shape[-1])


def in_float32(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Widen half precision, in which sums and exponentials lose too much."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
