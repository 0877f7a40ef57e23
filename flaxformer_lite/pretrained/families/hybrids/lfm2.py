"""LFM2: a gated short convolution in most layers, and Qwen 3's attention in the rest."""

import math

import numpy as np

from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.families import llama
from flaxformer_lite.pretrained.families.hybrids.layer_types import (
    ATTENDS,
    filters,
    read_mixers,
    write_mixers,
)
from flaxformer_lite.pretrained.family import Family, Json, Link, linear, norm, require

_RECURS = "conv"
_DEFAULTS: Json = dict(
    num_key_value_heads=8, max_position_embeddings=128_000, norm_eps=1e-5, tie_word_embeddings=True,
    rope_theta=1e6, conv_L_cache=3, intermediate_size=12_288, block_auto_adjust_ff_dim=True,
    block_ffn_dim_multiplier=1.0, block_multiple_of=256,
)  # fmt: skip
_NORMS = {"attention_norm": "operator_norm", "feed_forward_norm": "ffn_norm"}
_FEED_FORWARD = {"gate": "w1", "up": "w3", "down": "w2"}
_ATTENTION = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"}


def _read_config(theirs: Json) -> ModelConfig:
    theirs = _DEFAULTS | theirs
    width, layers, epsilon = theirs["hidden_size"], theirs["num_hidden_layers"], theirs["norm_eps"]
    require(theirs, conv_bias=False, block_use_swiglu=True, use_pos_enc=True, hidden_act="silu")
    # Published configs say these twice, and transformers reads only one of each.
    require(theirs, block_dim=width, conv_dim=width, conv_dim_out=width, block_norm_eps=epsilon)
    require(theirs, num_heads=theirs["num_attention_heads"], sliding_window=None)
    attending = range(layers) if theirs.get("full_attn_idxs") is None else theirs["full_attn_idxs"]
    kinds = theirs.get("layer_types") or [ATTENDS if n in attending else _RECURS for n in range(layers)]
    theirs |= dict(
        rms_norm_eps=epsilon,
        intermediate_size=_hidden_width(theirs),
        tie_word_embeddings=theirs.get("tie_embedding", theirs["tie_word_embeddings"]),
    )
    return llama.read_shape(
        theirs,
        mixers=read_mixers(kinds, layers, theirs=_RECURS, ours="convolution"),
        convolution_size=theirs["conv_L_cache"],
        qk_norm=True,
        qk_norm_epsilon=epsilon,
    )


def _hidden_width(theirs: Json) -> int:
    """Read the feed-forward network's hidden width.

    The config may give the size for a network without a gate, which has two matrices and not three.
    """
    size: int = theirs.get("block_ff_dim") or theirs["intermediate_size"]
    if not theirs["block_auto_adjust_ff_dim"]:
        return size
    size, multiplier, unit = 2 * size // 3, theirs["block_ffn_dim_multiplier"], theirs["block_multiple_of"]
    return size if multiplier is None else unit * math.ceil(int(multiplier * size) / unit)


def _write_config(config: ModelConfig) -> Json:
    theirs = llama.write_shape(config, "lfm2", "Lfm2")
    del theirs["hidden_act"], theirs["rms_norm_eps"]
    return theirs | dict(
        norm_eps=config.norm_epsilon,
        layer_types=write_mixers(config, theirs=_RECURS),
        conv_L_cache=config.convolution_size,
        conv_bias=False,
        block_ff_dim=config.hidden_width,
        block_auto_adjust_ff_dim=False,
    )


def _links(config: ModelConfig) -> list[Link]:
    # Despite its name, embedding_norm comes after the last layer.
    links = [Link("model.embed_tokens.weight", ("embedding",)), *norm("model.embedding_norm", "decoder.norm")]
    for layer in range(config.layers):
        theirs, ours = f"model.layers.{layer}", f"decoder.blocks.{layer}"
        for name, their_name in _NORMS.items():
            links += norm(f"{theirs}.{their_name}", f"{ours}.{name}")
        for name, their_name in _FEED_FORWARD.items():
            links += linear(f"{theirs}.feed_forward.{their_name}", f"{ours}.feed_forward.{name}")
        if config.mixer_of(layer) == "convolution":
            links += _convolution_links(f"{theirs}.conv", f"{ours}.attention")
        else:
            links += _attention_links(f"{theirs}.self_attn", f"{ours}.attention")
    return links


def _convolution_links(theirs: str, ours: str) -> list[Link]:
    three = tuple(f"{ours}.{name}.kernel" for name in ("input_gate", "gate", "value"))
    return [
        Link(f"{theirs}.in_proj.weight", three, np.transpose, np.transpose),
        filters(f"{theirs}.conv", (f"{ours}.filter",)),
        *linear(f"{theirs}.out_proj", f"{ours}.output"),
    ]


def _attention_links(theirs: str, ours: str) -> list[Link]:
    links = [
        link for name, their in _ATTENTION.items() for link in linear(f"{theirs}.{their}", f"{ours}.{name}")
    ]
    for name in ("query", "key"):
        links += norm(f"{theirs}.{name[0]}_layernorm", f"{ours}.{name}_norm")
    return links


LFM2 = Family("LFM2", ("lfm2",), _read_config, _write_config, _links, "model.", llama.BUFFERS)
