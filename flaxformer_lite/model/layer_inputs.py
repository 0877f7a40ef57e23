"""Gemma 4's embeddings for each layer.

Besides its place in the stream, a token gives every layer a short vector of its own. Rows that are looked up
cost no arithmetic, so a small model can know much more about its tokens than its width would let it.
"""

import jax.numpy as jnp

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.dense import dense, dense_specs
from flaxformer_lite.layers.feed_forward import ACTIVATIONS
from flaxformer_lite.layers.kernels.quantized import look_up
from flaxformer_lite.layers.norms import norm_specs, rms_norm
from flaxformer_lite.layers.parameters import Param, Params, Specs
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.context import Context, LayerInput
from flaxformer_lite.model.layer import Layer
from flaxformer_lite.model.precision import Stream, compute_dtype, matmul_precision


def layer_inputs_specs(config: ModelConfig) -> Specs:
    """Declare the per-layer embeddings. The tables lie outside the blocks, which `scan` would copy."""
    size = config.layer_embedding_width
    table = Param((config.vocab_size, size), ("vocab", "width"), std=size**-0.5)
    return {
        "tables": {str(layer): table for layer in range(config.layers)},
        "projection": dense_specs(config.width, config.layers * size, ("width", "hidden"), bias=False),
        "norm": norm_specs(size),
    }


def layer_inputs(params: Params, x: Stream, context: Context) -> list[LayerInput]:
    """Compute each layer's e = (norm(x W / √width) + table[token] · √size) / √2 from the first stream x."""
    config, tokens, size = context.config, context.tokens, context.config.layer_embedding_width
    if tokens is None:
        raise UserError("Each layer of this model looks up its tokens' ids, so it cannot take vectors.")
    with matmul_precision(config):
        projected = dense(params["projection"], x.astype(compute_dtype(config))).astype(x.dtype)
    projected = projected.reshape(*x.shape[:2], -1, size) * config.width**-0.5
    projected = rms_norm(params["norm"], projected, epsilon=config.norm_epsilon)
    return [
        (projected[:, :, layer] + look_up(params["tables"][str(layer)], tokens) * size**0.5) * 0.5**0.5
        for layer in range(config.layers)
    ]


def addition_specs(config: ModelConfig, norm: Specs) -> Specs:
    """Declare one block's parameters for `add_layer_input`."""
    width, size = config.width, config.layer_embedding_width
    return {
        "layer_input": {
            "gate": dense_specs(width, size, ("width", "hidden"), bias=False),
            "down": dense_specs(size, width, ("hidden", "width"), bias=False),
        },
        "layer_input_norm": norm,
        "stream_scale": Param((1,), ("scalar",), mean=1.0),
    }


def add_layer_input(params: Params, x: Stream, layer: Layer) -> Stream:
    """End a block with (x + norm((f(x W_gate) ⊙ e) W_down)) · scale. The stream chooses what it takes."""
    config, own = layer.context.config, params["layer_input"]
    gate = ACTIVATIONS[config.activation](dense(own["gate"], x.astype(compute_dtype(config))))
    update = dense(own["down"], gate * jnp.asarray(layer.context.layer_input, gate.dtype))
    update = layer.tap("layer_input.output", layer.norm(params, "layer_input_norm", update))
    return (x + update.astype(x.dtype)) * params["stream_scale"][0].astype(x.dtype)
