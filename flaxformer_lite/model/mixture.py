"""The mixture of experts as a feed-forward part, on the hooks that any user's part has."""

import jax
from jaxtyping import Array, Float

from flaxformer_lite.layers.experts import balancing_loss, mix_experts, routing_probabilities
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.taps import Taps


def mixture_of_experts(
    params: Params, x: Float[Array, "batch time width"], *, config: ModelConfig, activation: str, tap: Taps
) -> Float[Array, "batch time width"]:
    """Send each token to its likeliest experts, and weigh their outputs by the router's probabilities."""
    probabilities = tap("router", routing_probabilities(params, x))
    weights, chosen = jax.lax.top_k(probabilities, config.experts_per_token)
    if config.experts_per_token > 1:  # A lone weight would always be 1, and the router would get no gradient.
        weights /= weights.sum(axis=-1, keepdims=True)
    if tap.real is not None:
        load = jax.nn.one_hot(chosen, config.experts).mean(axis=2)
        tap.log("load", load)
        tap.add_loss("balance", config.balance_weight * balancing_loss(probabilities, load, tap.real))
    return mix_experts(params, x, chosen, weights, activation=activation)
