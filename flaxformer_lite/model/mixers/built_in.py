"""The recurrences that `model.mixers` names, each a `Mixer` like a user's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from flaxformer_lite.layers.convolution import Recent, Segments, gated_convolution, gated_convolution_specs
from flaxformer_lite.layers.delta import delta_net, delta_net_specs
from flaxformer_lite.layers.hooks import Tap, no_tap
from flaxformer_lite.layers.kernels.chunked_delta import chunked_delta_rule
from flaxformer_lite.layers.parameters import Params, Specs
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.mixers.mixer import State
from flaxformer_lite.model.mixers.recurrent import Recurrent
from flaxformer_lite.model.parts import Mixer
from flaxformer_lite.model.precision import Stream, compute_dtype


def delta_sizes(config: ModelConfig) -> tuple[int, int, int, int]:
    """Heads, key heads, and the sizes of a key and of a value."""
    heads, key_dim = config.delta_heads or config.heads, config.delta_key_dim or config.head_size
    return heads, config.delta_key_heads or heads, key_dim, config.delta_value_dim or key_dim


def _delta_specs(config: ModelConfig) -> Specs:
    heads, key_heads, key_dim, value_dim = delta_sizes(config)
    sizes = dict(key_heads=key_heads, key_dim=key_dim, value_dim=value_dim, size=config.convolution_size)
    return delta_net_specs(config.width, heads, **sizes, bias=config.bias)


def _delta_state(config: ModelConfig) -> dict[str, Array]:
    heads, key_heads, key_dim, value_dim = delta_sizes(config)
    return {
        "memory": jnp.zeros(
            (heads, key_dim, value_dim), jnp.float32
        ),  # Half precision would lose small writes.
        "query": _no_inputs(config, key_heads * key_dim),
        "key": _no_inputs(config, key_heads * key_dim),
        "value": _no_inputs(config, heads * value_dim),
    }


def _delta_rows(
    params: Params, x: Stream, segments: Segments, *, state: State, config: ModelConfig, tap: Tap = no_tap
) -> tuple[Stream, State]:
    return delta_net(
        params, x, segments, state, epsilon=config.norm_epsilon, tap=tap, rule=chunked_delta_rule
    )


def _delta_products(config: ModelConfig) -> int:
    """Count the delta rule's multiply-adds for a token: the memory is recalled, written and read."""
    heads, key_heads, key_dim, value_dim = delta_sizes(config)
    channels = 2 * key_heads * key_dim + heads * value_dim
    return 3 * heads * key_dim * value_dim + config.convolution_size * channels


def _convolution_rows(
    params: Params, x: Stream, segments: Segments, *, state: Recent, config: ModelConfig, tap: Tap = no_tap
) -> tuple[Stream, Recent]:
    return gated_convolution(params, x, segments, state, tap=tap)


def _no_inputs(config: ModelConfig, channels: int) -> Float[Array, "_ {channels}"]:
    return jnp.zeros((config.convolution_size - 1, channels), compute_dtype(config))


def _from_rows(specs: Callable[..., Specs], state: Callable[..., State], rows: Callable[..., Any]) -> Mixer:
    """Make a mixer from its form for whole rows. Its step is a row of one token."""

    def step(params: Params, x: Array, state: State, *, config: ModelConfig) -> tuple[Array, State]:
        before = jax.tree.map(lambda array: array[None], state)
        y, after = rows(params, x[None, None], jnp.ones((1, 1), jnp.int32), state=before, config=config)
        return y[0, 0], jax.tree.map(lambda array: array[0], after)

    return Mixer(specs, state, step, rows)


_CONVOLUTION = _from_rows(
    lambda config: gated_convolution_specs(config.width, config.convolution_size, bias=config.bias),
    lambda config: _no_inputs(config, config.width),
    _convolution_rows,
)
RECURRENCES = {
    "delta": Recurrent(_from_rows(_delta_specs, _delta_state, _delta_rows), products=_delta_products),
    "convolution": Recurrent(_CONVOLUTION, products=lambda config: config.convolution_size * config.width),
}
