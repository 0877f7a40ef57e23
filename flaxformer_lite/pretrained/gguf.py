"""Writing a language model as one GGUF file, for llama.cpp."""

import contextlib
import math
from pathlib import Path
from typing import Any

import numpy as np

from flaxformer_lite.errors import UserError, argument, import_extra
from flaxformer_lite.layers.parameters import Params, flatten
from flaxformer_lite.layers.positions import rotary_frequencies
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.gguf_hybrids import (
    add_hybrid_shape,
    hybrid_needs,
    hybrid_tensor,
    key_head_counts,
    with_heads_dealt_out,
)
from flaxformer_lite.pretrained.gguf_vocabulary import add_vocabulary
from flaxformer_lite.pretrained.writing import in_family_terms, joined
from flaxformer_lite.storage.files import atomic_path
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

TYPES = {16: "F16", 8: "Q8_0", 4: "Q4_0"}
"""llama.cpp's type for each number of bits."""

# llama.cpp's name for each family, and the activations that its code for that family computes.
_ARCHITECTURES = {
    "Llama": ("llama", ["silu"]),
    "Mixtral": ("llama", ["silu"]),
    "Qwen 2": ("qwen2", ["silu"]),
    "Qwen 3": ("qwen3", ["silu"]),
    "Qwen3.5": ("qwen35", ["silu"]),
    "LFM2": ("lfm2", ["silu"]),
    "Gemma 3": ("gemma3", ["gelu_tanh"]),
    "GPT-2": ("gpt2", ["gelu_tanh", "gelu"]),
    "GPT-NeoX": ("gptneox", ["gelu_tanh", "gelu"]),
}
_NAMES = {
    "embedding": "token_embd", "output": "output", "positions": "position_embd", "norm": "output_norm",
    "attention_norm": "attn_norm", "feed_forward_norm": "ffn_norm", "attention.output": "attn_output",
    "attention.query": "attn_q", "attention.key": "attn_k", "attention.value": "attn_v",
    "attention.query_norm": "attn_q_norm", "attention.key_norm": "attn_k_norm",
    "attention_output_norm": "post_attention_norm", "feed_forward_output_norm": "post_ffw_norm",
    "feed_forward.gate": "ffn_gate", "feed_forward.up": "ffn_up", "feed_forward.down": "ffn_down",
    "feed_forward.router": "ffn_gate_inp",
}  # fmt: skip


def write_gguf(params: Params, config: ModelConfig, tokenizer: Tokenizer, out: Path, bits: int) -> None:
    gguf = import_extra("gguf", "gguf")
    family, theirs, arrays = in_family_terms(config, flatten(params))
    if family.name not in _ARCHITECTURES:
        raise UserError(
            f"GGUF is written for {', '.join(_ARCHITECTURES)}, and this model is a {family.name}."
        )
    architecture, activations = _ARCHITECTURES[family.name]
    _check(theirs, config, architecture, activations)
    if out.exists():
        raise UserError(f"{out} exists. Choose a new file with {argument('out')}.")

    writer = gguf.GGUFWriter(None, architecture)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{TYPES[bits]}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, gguf, theirs, architecture)
    add_vocabulary(writer, tokenizer, theirs.vocab_size)
    for link in family.all_links(theirs):
        array = joined(link, with_heads_dealt_out(link, arrays, theirs), theirs).astype(np.float32)
        name, tensor = hybrid_tensor(link, array, architecture) or _tensor(
            link.ours, array, theirs, architecture
        )
        kind = gguf.GGMLQuantizationType[_type_of(name, tensor.shape, bits)]
        if kind.name != "F32" and np.abs(tensor).max() > np.finfo(np.float16).max:
            raise UserError(f"{link.ours[0]} has values too large for 16 bits.")
        writer.add_tensor(name, gguf.quants.quantize(np.ascontiguousarray(tensor), kind), raw_dtype=kind)
    with atomic_path(out) as partial, contextlib.closing(writer):
        writer.write_header_to_file(partial)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _type_of(name: str, shape: tuple[int, ...], bits: int) -> str:
    """Choose how a tensor is stored. The tables of tokens suffer most from rounding, so they keep 8 bits."""
    if len(shape) == 1 or any(word in name for word in ("position", "gate_inp", "conv1d", "conv.conv")):
        return "F32"
    is_table = "token_embd" in name or name == "output.weight"
    return TYPES[16 if shape[-1] % 32 else max(bits, 8) if is_table else bits]


def _check(config: ModelConfig, original: ModelConfig, architecture: str, activations: list[str]) -> None:
    """llama.cpp has these built in for each family, and would compute another model without a word."""
    usual = (
        config.width // config.heads if architecture == "gemma3" and config.layers == 62 else config.head_size
    ) ** -0.5
    if config.rotary_scaling and config.rotary_scaling_kind == "yarn":
        usual *= (1 + 0.1 * math.log(config.rotary_scaling[0])) ** 2
    needs = {
        f"model.activation={activations[0]} (it is {original.activation})": config.activation
        not in activations,
        "the usual model.attention_scale": config.attention_scale
        and not math.isclose(config.attention_scale, usual),
        "no model.window": config.window and architecture != "gemma3" and config.window < config.context,
        "Llama 3's scaling only in a Llama": config.rotary_scaling_kind == "llama3"
        and config.rotary_scaling
        and architecture != "llama",
    }
    if unmet := [need for need, lacking in needs.items() if lacking] + list(
        hybrid_needs(config, architecture)
    ):
        raise UserError(f"llama.cpp's {architecture} needs {' and '.join(unmet)}.")


def _add_shape(writer: Any, gguf: Any, config: ModelConfig, architecture: str) -> None:
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.hidden_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(key_head_counts(config, architecture))
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    (writer.add_layer_norm_rms_eps if config.norm == "rms" else writer.add_layer_norm_eps)(
        config.norm_epsilon
    )
    if config.positions == "rotary":
        writer.add_rope_freq_base(config.rotary_base)
        writer.add_rope_dimension_count(config.rotary_size)
    if architecture == "gptneox":
        writer.add_parallel_residual(config.parallel_residual)
    if architecture == "gemma3" and config.window:
        writer.add_sliding_window(config.window)
        writer.add_sliding_window_pattern(config.full_every or config.layers + 1)
        writer.add_rope_freq_base_swa(config.window_rotary_base)
    add_hybrid_shape(writer, config, architecture)
    if config.experts:
        writer.add_expert_count(config.experts)
        writer.add_expert_used_count(config.experts_per_token)
    if config.rotary_scaling and config.rotary_scaling_kind == "llama3":
        plain, scaled = (
            rotary_frequencies(config.head_size, base=config.rotary_base, scaling=s)
            for s in (None, config.rotary_scaling)
        )
        writer.add_tensor("rope_freqs.weight", plain / scaled)
    elif config.rotary_scaling:
        writer.add_rope_scaling_type(gguf.RopeScalingType(config.rotary_scaling_kind))
        writer.add_rope_scaling_factor(config.rotary_scaling[0])
        writer.add_rope_scaling_orig_ctx_len(
            config.rotary_scaling[3] if config.rotary_scaling_kind == "yarn" else config.context
        )


def _tensor(
    paths: tuple[str, ...], array: np.ndarray, config: ModelConfig, architecture: str
) -> tuple[str, np.ndarray]:
    """Our parameters, side by side, under llama.cpp's name and as [outputs, inputs]."""
    words = paths[0].removeprefix("decoder.").split(".")
    leaf = words.pop() if words[-1] in ("kernel", "bias", "scale") else ""
    block, part = (f"blk.{words[1]}.", ".".join(words[2:])) if words[0] == "blocks" else ("", words[0])
    if architecture == "llama" and part in ("attention.query", "attention.key"):
        # Its Llama rotates neighbouring channels, where ours pairs the two halves of a head.
        array = (
            array.reshape(*array.shape[:-1], -1, 2, config.head_size // 2)
            .swapaxes(-1, -2)
            .reshape(array.shape)
        )
    name = "attn_qkv" if len(paths) == 3 else _NAMES[part] + ("_exps" if array.ndim == 3 else "")
    return f"{block}{name}.{'bias' if leaf == 'bias' else 'weight'}", array.swapaxes(
        -1, -2
    ) if leaf == "kernel" else array
