"""Gemma 3's text model: norms on both sides of each sublayer, and windows with their own rotary base."""

import dataclasses

import numpy as np

from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.families import llama
from flaxformer_lite.pretrained.family import Family, Json, Link, norm, require, their_activation

_DEFAULTS: Json = dict(
    vocab_size=262_208, num_attention_heads=8, num_key_value_heads=4, head_dim=256, rms_norm_eps=1e-6,
    max_position_embeddings=131_072, tie_word_embeddings=True, hidden_activation="gelu_pytorch_tanh",
    query_pre_attn_scalar=256, sliding_window=4096, rope_theta=1e6, rope_local_base_freq=1e4,
    hidden_size=2304, intermediate_size=9216, num_hidden_layers=26,
)  # fmt: skip


def style(theirs: Json) -> Json:
    """Return the config fields in which every Gemma differs from Llama."""
    return dict(
        qk_norm=True, qk_norm_epsilon=theirs["rms_norm_eps"], norm_position="both", scale_embeddings=True
    )


def layer_kinds(layers: int, every: int) -> list[str]:
    return ["sliding_attention" if number % every else "full_attention" for number in range(1, layers + 1)]


def write_activation(config: ModelConfig) -> str:
    return their_activation(config).replace("gelu_new", "gelu_pytorch_tanh")


def _read_config(theirs: Json) -> ModelConfig:
    theirs = _DEFAULTS | theirs
    require(
        theirs,
        final_logit_softcapping=None,
        attn_logit_softcapping=None,
        attention_bias=False,
        use_bidirectional_attention=False,
    )
    every = theirs.get("sliding_window_pattern") or theirs.get("_sliding_window_pattern", 6)
    kinds = layer_kinds(theirs["num_hidden_layers"], every)
    by_kind = theirs.get("rope_parameters") or {}
    local = by_kind.get("sliding_attention") or {}
    require(local, rope_type="default")
    theirs |= dict(hidden_act=theirs["hidden_activation"], rope_parameters=by_kind.get("full_attention"))
    config = llama.read_shape(
        theirs,
        **style(theirs),
        window_rotary_base=float(local.get("rope_theta") or theirs["rope_local_base_freq"]),
        attention_scale=theirs["query_pre_attn_scalar"] ** -0.5,
        **llama.read_windows(theirs.get("layer_types") or kinds, theirs["sliding_window"]),
    )
    require({"rope_type": config.rotary_scaling and config.rotary_scaling_kind}, rope_type="linear")
    return config


def _write_config(config: ModelConfig) -> Json:
    theirs = llama.write_shape(config, "gemma3_text", "Gemma3") | llama.write_windows(config)
    scalar = (config.attention_scale or config.head_size**-0.5) ** -2
    return theirs | dict(
        hidden_activation=write_activation(config),
        sliding_window=config.window or 4096,
        query_pre_attn_scalar=max(1, round(scalar)),
        rope_local_base_freq=config.window_rotary_base or config.rotary_base,
    )


def links(config: ModelConfig) -> list[Link]:
    found = [link for link in llama.links(config) if "post_attention" not in str(link.theirs)]
    norms = {
        "post_attention": "attention_output",
        "pre_feedforward": "feed_forward",
        "post_feedforward": "feed_forward_output",
    }
    for layer in range(config.layers):
        for theirs, ours in norms.items():
            found += norm(f"model.layers.{layer}.{theirs}_layernorm", f"decoder.blocks.{layer}.{ours}_norm")
    return found


def _shifted_links(config: ModelConfig) -> list[Link]:
    """Gemma 3's norms multiply by 1 + weight."""
    shifted: Json = dict(to_ours=lambda w: w.astype(np.float32) + 1, to_theirs=lambda w: w - w.dtype.type(1))
    return [
        dataclasses.replace(link, **shifted) if link.ours[0].endswith(".scale") else link
        for link in links(config)
    ]


GEMMA3 = Family(
    "Gemma 3",
    ("gemma3_text",),
    _read_config,
    _write_config,
    _shifted_links,
    "model.",
    llama.BUFFERS,
    keeps_wrapper=True,
)
