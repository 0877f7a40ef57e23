"""Static hyper-connections (Zhu et al. 2024): the residual stream becomes several, which sublayers share.

From the checkout, train with --set parts.stack=experiments.ideas.hyper_connections:hyper_connections
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

import flaxformer_lite as fl

Stream = Float[Array, "batch time width"]
STREAMS = 4


def run(params: dict[str, Array], x: Stream, blocks: Sequence[Any]) -> Stream:
    """The parameters are offsets from an ordinary residual network, in which sublayers take turns to read."""
    streams, identity = jnp.stack([x] * STREAMS), jnp.eye(STREAMS)
    sublayers = [sublayer for block in blocks for sublayer in (block.mix, block.feed_forward)]
    for n, sublayer in enumerate(sublayers):
        update = sublayer(jnp.tensordot(identity[n % STREAMS] + params["read"][n], streams, 1))
        streams = jnp.tensordot(identity + params["exchange"][n], streams, 1)
        streams += jnp.tensordot(1 + params["write"][n], update, 0)
    return streams.mean(axis=0)


def specs(config: fl.ModelConfig) -> dict[str, fl.layers.Param]:
    def weights(*shape: int) -> fl.layers.Param:
        axes = ("sublayers", *["streams"] * len(shape))
        return fl.layers.Param((2 * config.layers, *shape), axes, role="vector")  # Zero, and without Muon.

    return {"read": weights(STREAMS), "write": weights(STREAMS), "exchange": weights(STREAMS, STREAMS)}


hyper_connections = fl.Part(run, specs)
