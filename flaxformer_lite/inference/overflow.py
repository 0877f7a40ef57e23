"""Whether a model's activations fit into float16."""

import jax
import jax.numpy as jnp
import numpy as np

from flaxformer_lite.hardware.layout import mesh_of, tracing_on
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.model.transformer import probe

LARGEST = 2.0**15
"""Half of what float16 holds, because other inputs may go further."""


def random_inputs(config: ModelConfig) -> tuple[np.ndarray, np.ndarray | None]:
    """Return one short input of the kind that a model reads, and its source if it takes one."""
    random = np.random.default_rng(0)
    tokens: np.ndarray = random.integers(max(config.vocab_size, 1), size=(1, min(config.context, 32)))
    source = tokens
    if config.patch_size:
        side = config.patch_size * round((config.context - 1) ** 0.5)
        tokens = random.normal(size=(1, side, side, 3))
    elif config.mel_bins:
        source = random.normal(size=(1, 2 * (config.source_context or config.context), config.mel_bins))
    return tokens, source if config.layers and config.encoder_layers else None


def overflows(params: Params, config: ModelConfig, parts: Parts) -> bool:
    """On one random input. The huge activations that some models have come on almost any."""
    tokens, source = random_inputs(config)

    def largest(params: Params) -> jax.Array:
        with tracing_on(mesh):
            out, seen = probe(params, config, tokens, source=source, parts=parts, capture="*.output")
        halves = [x for x in seen.values() if x.dtype == jnp.float16]
        return jnp.stack([jnp.abs(x).max().astype(jnp.float32) for x in (out, *halves)]).max()

    mesh = mesh_of(jax.tree.leaves(params)[0])
    return not jax.jit(largest)(params) < LARGEST
