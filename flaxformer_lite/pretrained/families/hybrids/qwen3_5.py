"""Qwen3.5's dense text model: the delta rule in three layers of four, and gated attention in the fourth."""

import dataclasses
import logging

import numpy as np

from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.mixers.built_in import delta_sizes
from flaxformer_lite.pretrained.families import llama
from flaxformer_lite.pretrained.families.hybrids.layer_types import (
    ATTENDS,
    DELTA_FIELDS,
    filters,
    read_mixers,
    write_mixers,
)
from flaxformer_lite.pretrained.family import Family, Json, Link, linear, norm, read_sizes, require
from flaxformer_lite.pretrained.rotary import read_rotary

logger = logging.getLogger(__name__)

_RECURS = "linear_attention"
_DELTA_KEYS = (
    "linear_num_value_heads",
    "linear_num_key_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
)
_SIZES = llama.SIZES | dict(
    zip(DELTA_FIELDS, _DELTA_KEYS, strict=True), convolution_size="linear_conv_kernel_dim"
)
_DEFAULTS: Json = llama.DEFAULTS | dict(
    num_key_value_heads=4, head_dim=256, max_position_embeddings=32_768, partial_rotary_factor=0.25,
    linear_num_value_heads=32, linear_num_key_heads=16, linear_key_head_dim=128, linear_value_head_dim=128,
    linear_conv_kernel_dim=4, full_attention_interval=4,
)  # fmt: skip


def _read_config(theirs: Json) -> ModelConfig:
    theirs = _DEFAULTS | theirs
    require(theirs, hidden_act="silu", attention_bias=False, attn_output_gate=True, mlp_only_layers=[])
    require(theirs, mamba_ssm_dtype="float32")
    if theirs.get("output_gate_type") != "silu":
        require(theirs, output_gate_type="swish")
    if theirs.get("mtp_num_hidden_layers"):
        logger.info("The layers that draft tokens further ahead (mtp) are left out, of exports too.")
    layers, every = theirs["num_hidden_layers"], theirs["full_attention_interval"]
    kinds = theirs.get("layer_types") or [_RECURS if (n + 1) % every else ATTENDS for n in range(layers)]
    # mrope_section deals the waves out to time, height and width. In text, those are one position.
    rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    fraction = (theirs | rope)["partial_rotary_factor"]
    return ModelConfig(
        **read_sizes(theirs, _SIZES),
        **read_rotary(theirs, theirs["head_dim"], fraction=fraction),
        mixers=read_mixers(kinds, layers, theirs=_RECURS, ours="delta"),
        rotary_fraction=fraction,
        attention_gate=True,
        qk_norm_epsilon=theirs["rms_norm_eps"],
        activation="silu",
        gated=True,
    )


def _write_config(config: ModelConfig) -> Json:
    theirs = llama.write_shape(config, "qwen3_5_text", "Qwen3_5")
    waves = config.rotary_size // 2
    rope = (theirs.pop("rope_scaling") or {"rope_type": "default"}) | dict(
        rope_theta=theirs.pop("rope_theta"),
        partial_rotary_factor=config.rotary_fraction,
        mrope_section=rotary_sections(waves),
        mrope_interleaved=True,
    )
    return theirs | dict(
        zip(_DELTA_KEYS, delta_sizes(config), strict=True),
        hidden_act="silu",
        layer_types=write_mixers(config, theirs=_RECURS),
        linear_conv_kernel_dim=config.convolution_size,
        rope_parameters=rope,
        partial_rotary_factor=config.rotary_fraction,
    )


def rotary_sections(waves: int) -> list[int]:
    """Share the RoPE frequencies out in turn among time, height and width, and count each one's."""
    return [len(range(first, waves, 3)) for first in range(3)]


def _links(config: ModelConfig) -> list[Link]:
    links = [link for link in llama.links(config) if ".self_attn." not in str(link.theirs)]
    for layer in range(config.layers):
        theirs, ours = f"model.layers.{layer}", f"decoder.blocks.{layer}.attention"
        if config.mixer_of(layer) == "delta":
            links += _delta_links(f"{theirs}.linear_attn", ours)
        else:
            links += _attention_links(f"{theirs}.self_attn", ours, config.heads)
    # Its norms multiply by 1 + weight, but for the one inside the delta layer.
    shifted: Json = dict(to_ours=lambda w: w.astype(np.float32) + 1, to_theirs=lambda w: w - w.dtype.type(1))
    return [dataclasses.replace(link, **shifted) if _is_shifted(link.ours[0]) else link for link in links]


def _is_shifted(path: str) -> bool:
    return path.endswith(".scale") and not path.endswith("head_norm.scale")


def _delta_links(theirs: str, ours: str) -> list[Link]:
    three = [f"{ours}.{name}" for name in ("query", "key", "value")]
    return [
        Link(f"{theirs}.in_proj_qkv.weight", tuple(f"{x}.kernel" for x in three), np.transpose, np.transpose),
        filters(f"{theirs}.conv1d", tuple(f"{x}_filter" for x in three)),
        *linear(f"{theirs}.in_proj_z", f"{ours}.gate"),
        *linear(f"{theirs}.in_proj_b", f"{ours}.strength"),
        *linear(f"{theirs}.in_proj_a", f"{ours}.decay"),
        Link(f"{theirs}.dt_bias", (f"{ours}.decay_bias",)),
        Link(f"{theirs}.A_log", (f"{ours}.decay_log_rate",)),
        *norm(f"{theirs}.norm", f"{ours}.head_norm"),
        *linear(f"{theirs}.out_proj", f"{ours}.output"),
    ]


def _attention_links(theirs: str, ours: str, heads: int) -> list[Link]:
    # Their q_proj goes head by head, each with its query and then its gate.
    def to_ours(fused: np.ndarray) -> np.ndarray:
        return fused.reshape(heads, 2, -1).swapaxes(0, 1).reshape(fused.shape).T

    def to_theirs(joined: np.ndarray) -> np.ndarray:
        return joined.T.reshape(2, heads, -1).swapaxes(0, 1).reshape(joined.T.shape)

    links = [
        Link(f"{theirs}.q_proj.weight", (f"{ours}.query.kernel", f"{ours}.gate.kernel"), to_ours, to_theirs)
    ]
    for name in ("key", "value", "output"):
        links += linear(f"{theirs}.{name[0]}_proj", f"{ours}.{name}")
    return (
        links + norm(f"{theirs}.q_norm", f"{ours}.query_norm") + norm(f"{theirs}.k_norm", f"{ours}.key_norm")
    )


QWEN3_5 = Family(
    "Qwen3.5", ("qwen3_5_text",), _read_config, _write_config, _links, "model.", rf"mtp\..*|{llama.BUFFERS}"
)
