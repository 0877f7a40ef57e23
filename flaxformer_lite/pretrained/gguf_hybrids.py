"""What llama.cpp needs of Qwen3.5 and LFM2, beyond what `gguf.py` writes for every family."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.mixers.built_in import delta_sizes
from flaxformer_lite.pretrained.families.hybrids.qwen3_5 import rotary_sections
from flaxformer_lite.pretrained.family import Link

_NAMES = {
    "qwen35": {
        "post_attention_layernorm.weight": "post_attention_norm.weight",
        "self_attn.q_proj.weight": "attn_q.weight",
        "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
        "linear_attn.in_proj_z.weight": "attn_gate.weight",
        "linear_attn.in_proj_b.weight": "ssm_beta.weight",
        "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
        "linear_attn.conv1d.weight": "ssm_conv1d.weight",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.norm.weight": "ssm_norm.weight",
        "linear_attn.out_proj.weight": "ssm_out.weight",
    },
    "lfm2": {
        "model.embedding_norm.weight": "token_embd_norm.weight",
        "conv.in_proj.weight": "shortconv.in_proj.weight",
        "conv.conv.weight": "shortconv.conv.weight",
        "conv.out_proj.weight": "shortconv.out_proj.weight",
    },
}
"""For the tensors that a Llama lacks or calls otherwise, by their names in transformers."""

_BY_HEAD = {
    "value.kernel": -1, "value_filter": -1, "gate.kernel": -1, "strength.kernel": -1, "decay.kernel": -1,
    "decay_bias": -1, "decay_log_rate": -1, "output.kernel": 0,
}  # fmt: skip
"""The parameters of a delta layer that go head by head, and along which axis."""


def hybrid_needs(config: ModelConfig, architecture: str) -> Iterator[str]:
    if architecture not in _NAMES:
        return
    attends = _attends(config)
    if all(attends) or not any(attends):
        yield "model.mixers with both attention and its recurrence"
    elif architecture == "qwen35" and attends != [
        (n + 1) % _interval(config) == 0 for n in range(config.layers)
    ]:
        yield "model.mixers with attention in every nth layer, and in no other"
    if architecture == "qwen35" and len(set(delta_sizes(config)[2:])) > 1:
        yield "model.delta_value_dim equal to model.delta_key_dim"
    if architecture == "lfm2" and config.heads * config.head_size != config.width:
        yield "a model.head_dim of model.width / model.heads"


def _attends(config: ModelConfig) -> list[bool]:
    return [config.mixer_of(layer) == "attention" for layer in range(config.layers)]


def _interval(config: ModelConfig) -> int:
    return _attends(config).index(True) + 1


def key_head_counts(config: ModelConfig, architecture: str) -> int | list[int]:
    """LFM2's convolutions are known by having no key heads."""
    return (
        [config.key_heads * each for each in _attends(config)] if architecture == "lfm2" else config.key_heads
    )


def add_hybrid_shape(writer: Any, config: ModelConfig, architecture: str) -> None:
    if architecture == "lfm2":
        writer.add_shortconv_l_cache(config.convolution_size)
    if architecture == "qwen35":
        heads, key_heads, key_dim, value_dim = delta_sizes(config)
        writer.add_full_attention_interval(_interval(config))
        writer.add_rope_dimension_sections([*rotary_sections(config.rotary_size // 2), 0])
        writer.add_ssm_conv_kernel(config.convolution_size)
        writer.add_ssm_time_step_rank(heads)
        writer.add_ssm_group_count(key_heads)
        writer.add_ssm_state_size(key_dim)
        writer.add_ssm_inner_size(heads * value_dim)


def with_heads_dealt_out(
    link: Link, arrays: dict[str, Any], config: ModelConfig, *, back: bool = False
) -> dict[str, Any]:
    """Return the arrays, with a link's delta heads in llama.cpp's order, or `back` in ours.

    Our neighbouring heads share a key head. There, the heads take the key heads in turn.
    """
    heads, key_heads, _, _ = delta_sizes(config)
    moved = {}
    for path in link.ours if ".linear_attn." in str(link.theirs) else ():
        if (axis := _BY_HEAD.get(path.partition(".attention.")[2])) is not None:
            channels = np.arange(arrays[path].shape[axis]).reshape(key_heads, heads // key_heads, -1)
            order = channels.swapaxes(0, 1).ravel()
            moved[path] = np.asarray(arrays[path]).take(order.argsort() if back else order, axis)
    return arrays | moved


def hybrid_link(link: Link, architecture: str) -> Link | None:
    """Return a link to the tensor as llama.cpp names and shapes it, or None if it goes as a Llama's does."""
    in_layer = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", str(link.theirs))
    block, theirs = (f"blk.{in_layer[1]}.", in_layer[2]) if in_layer else ("", str(link.theirs))
    if (name := _NAMES.get(architecture, {}).get(theirs)) is None:
        return None
    if name == "ssm_a":
        return Link(block + name, link.ours, lambda x: np.log(-x), lambda x: -np.exp(x))
    if link.ours[0].endswith(".kernel"):
        return dataclasses.replace(link, theirs=block + name)
    return Link(block + name, link.ours, np.transpose, np.transpose)  # A filter turns, and a vector stays.
