"""The parts of a transformer as pure functions. Each works alone under jit, grad, vmap and pmap."""

from flaxformer_lite.layers.attention import attention_specs, dot_product_attention, multi_head_attention
from flaxformer_lite.layers.dense import dense
from flaxformer_lite.layers.dropout import dropout
from flaxformer_lite.layers.feed_forward import feed_forward, feed_forward_specs
from flaxformer_lite.layers.masks import Mask, causal_mask, padding_mask, segment_mask
from flaxformer_lite.layers.norms import layer_norm, norm_specs, rms_norm
from flaxformer_lite.layers.parameters import Param, initialize
from flaxformer_lite.layers.positions import relative_position_bias, rotary_positions, sinusoidal_positions

__all__ = [
    "Mask",
    "Param",
    "attention_specs",
    "causal_mask",
    "dense",
    "dot_product_attention",
    "dropout",
    "feed_forward",
    "feed_forward_specs",
    "initialize",
    "layer_norm",
    "multi_head_attention",
    "norm_specs",
    "padding_mask",
    "relative_position_bias",
    "rms_norm",
    "rotary_positions",
    "segment_mask",
    "sinusoidal_positions",
]
