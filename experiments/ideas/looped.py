"""A looped model (Geiping et al. 2025): the middle blocks run several times, and reread the input each time.

From the checkout, train with --set parts.stack=experiments.ideas.looped:looped
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

import flaxformer_lite as fl

Stream = Float[Array, "batch time width"]
LOOPS = 3


def run(params: dict[str, Array], x: Stream, blocks: Sequence[Any]) -> Stream:
    prelude, *core, coda = blocks
    state = x = prelude(x)
    for _ in range(LOOPS):
        state += jnp.concatenate([state, x], axis=-1) @ params["inject"]
        for block in core:
            state = block(state)
    return coda(state)


def specs(config: fl.ModelConfig) -> dict[str, fl.layers.Param]:
    return {"inject": fl.layers.Param((2 * config.width, config.width), ("hidden", "width"), std=0)}


looped = fl.Part(run, specs)
