"""The feed-forward network works on each token alone; only attention moves information between tokens."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from flaxformer_lite.layers.dense import dense, dense_specs
from flaxformer_lite.layers.hooks import Tap, Transform, no_tap
from flaxformer_lite.layers.kernels.derivatives import keeping_only_products
from flaxformer_lite.layers.parameters import Params, Specs

ACTIVATIONS: dict[str, Transform] = {
    "relu": jax.nn.relu,
    "squared_relu": lambda x: jnp.square(jax.nn.relu(x)),
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
}


def feed_forward_specs(width: int, hidden: int, *, gated: bool = False, bias: bool = False) -> Specs:
    """Declare the parameters of `feed_forward`."""
    up = dense_specs(width, hidden, ("width", "hidden"), bias=bias)
    down = dense_specs(hidden, width, ("hidden", "width"), bias=bias)
    return {"gate": up, "up": up, "down": down} if gated else {"up": up, "down": down}


def feed_forward(
    params: Params, x: Float[Array, "*batch width"], *, activation: str = "relu", tap: Tap = no_tap
) -> Float[Array, "*batch width"]:
    """f(x W_up) W_down or, with a gate, (f(x W_gate) ⊙ x W_up) W_down.

    Gated SiLU is known as SwiGLU, and gated GELU as GEGLU.
    """
    activate = ACTIVATIONS[activation]

    @keeping_only_products
    def hidden(params: Params, x: Array) -> Array:
        up = dense(params["up"], x)
        return activate(dense(params["gate"], x)) * up if "gate" in params else activate(up)

    return dense(params["down"], tap("hidden", hidden(params, x)))
