"""The block that encoders, decoders, training and cached decoding all run.

A block has two sublayers f: one mixes tokens (attention), and one works on each token alone. A translator's
decoder has cross-attention between them. Each reads the residual stream x, and adds its result to it.
`layer` holds the functions that were chosen for this layer, and `state` is what its mixer remembers of
earlier tokens while decoding. `layer.tap` gives the stream a name for `probe`, and changes nothing.
"""

from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.layer import Layer
from flaxformer_lite.model.mixers.mixer import State
from flaxformer_lite.model.precision import Stream


def block(params: Params, x: Stream, layer: Layer, state: State) -> tuple[Stream, State]:
    """Pre-norm: x + f(norm(x)).

    Adding leaves gradients a path that no layer can shrink. The norm is kept off that path too, which is
    why this trains without a warm-up.
    """
    update, state = layer.mix(params, layer.norm(params, "attention_norm", x), state)
    x = layer.tap("attention.stream", x + update)
    if layer.has_source:
        update = layer.cross_attend(params, layer.norm(params, "cross_attention_norm", x))
        x = layer.tap("cross_attention.stream", x + update)
    x = x + layer.feed_forward(params, layer.norm(params, "feed_forward_norm", x))
    return x, state


def post_norm_block(params: Params, x: Stream, layer: Layer, state: State) -> tuple[Stream, State]:
    """Run a block with the 2017 wiring, which BERT kept: norm(x + f(x))."""
    update, state = layer.mix(params, x, state)
    x = layer.tap("attention.stream", layer.norm(params, "attention_norm", x + update))
    if layer.has_source:
        update = layer.cross_attend(params, x)
        x = layer.tap("cross_attention.stream", layer.norm(params, "cross_attention_norm", x + update))
    x = layer.norm(params, "feed_forward_norm", x + layer.feed_forward(params, x))
    return x, state


def parallel_block(params: Params, x: Stream, layer: Layer, state: State) -> tuple[Stream, State]:
    """GPT-NeoX's wiring: x + f(norm(x)) + g(norm(x)). Neither sublayer has to wait for the other."""
    update, state = layer.mix(params, layer.norm(params, "attention_norm", x), state)
    mixed = layer.tap("attention.stream", x + update)
    if layer.has_source:
        update = layer.cross_attend(params, layer.norm(params, "cross_attention_norm", mixed))
        mixed = layer.tap("cross_attention.stream", mixed + update)
    return mixed + layer.feed_forward(params, layer.norm(params, "feed_forward_norm", x)), state
