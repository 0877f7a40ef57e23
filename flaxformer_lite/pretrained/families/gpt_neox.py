"""GPT-NeoX and Pythia: attention beside the feed-forward network, and only part of each head rotated."""

from typing import Any

import numpy as np

from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.family import (
    Family,
    Json,
    Link,
    biased_block,
    norm,
    our_activation,
    read_sizes,
    require,
    their_activation,
    write_sizes,
)
from flaxformer_lite.pretrained.rotary import read_rotary, write_rotary

_SIZES = dict(
    vocab_size="vocab_size", width="hidden_size", heads="num_attention_heads", layers="num_hidden_layers",
    ff_width="intermediate_size", context="max_position_embeddings", norm_epsilon="layer_norm_eps",
    tie_output="tie_word_embeddings", parallel_residual="use_parallel_residual",
)  # fmt: skip
_DEFAULTS = dict(
    max_position_embeddings=2048, layer_norm_eps=1e-5, tie_word_embeddings=False, use_parallel_residual=True
)
_BLOCK = {
    "attention_norm": "input_layernorm",
    "attention.output": "attention.dense",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward.up": "mlp.dense_h_to_4h",
    "feed_forward.down": "mlp.dense_4h_to_h",
}


def _read_config(theirs: Json) -> ModelConfig:
    require(theirs, attention_bias=True)
    fraction: Any = (theirs.get("rope_parameters") or {}).get(
        "partial_rotary_factor", theirs.get("rotary_pct", 0.25)
    )
    return ModelConfig(
        **read_sizes(_DEFAULTS | theirs, _SIZES),
        **read_rotary({"rope_theta": theirs.get("rotary_emb_base", 10_000)} | theirs, 1, fraction=fraction),
        rotary_fraction=fraction,
        activation=our_activation(theirs.get("hidden_act", "gelu")),
        norm="layer",
        bias=True,
        qk_norm=False,
    )


def _write_config(config: ModelConfig) -> Json:
    kind = dict(
        model_type="gpt_neox", architectures=["GPTNeoXForCausalLM"], hidden_act=their_activation(config)
    )
    rotary = write_rotary(config) | dict(
        rotary_pct=config.rotary_fraction, rotary_emb_base=config.rotary_base
    )
    return kind | write_sizes(config, _SIZES) | rotary


def _links(config: ModelConfig) -> list[Link]:
    # Their one tensor goes head by head, each with its query, key and value.
    def to_ours(fused: np.ndarray) -> np.ndarray:
        return fused.reshape(config.heads, 3, -1).swapaxes(0, 1).reshape(fused.shape).T

    def to_theirs(joined: np.ndarray) -> np.ndarray:
        return joined.T.reshape(3, config.heads, -1).swapaxes(0, 1).reshape(joined.T.shape)

    links = [
        Link("gpt_neox.embed_in.weight", ("embedding",)),
        *norm("gpt_neox.final_layer_norm", "decoder.norm", bias=True),
    ]
    for layer in range(config.layers):
        theirs, ours = f"gpt_neox.layers.{layer}", f"decoder.blocks.{layer}"
        links += biased_block(theirs, ours, _BLOCK)
        for their_name, our_name in (("weight", "kernel"), ("bias", "bias")):
            three = tuple(f"{ours}.attention.{name}.{our_name}" for name in ("query", "key", "value"))
            links.append(Link(f"{theirs}.attention.query_key_value.{their_name}", three, to_ours, to_theirs))
    return links


_BUFFERS = r".*\.attention\.(bias|masked_bias|rotary_emb\.inv_freq)"
GPT_NEOX = Family(
    "GPT-NeoX", ("gpt_neox",), _read_config, _write_config, _links, "gpt_neox.", _BUFFERS, "embed_out.weight"
)
