"""Writing a language model as one GGUF file, for llama.cpp."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from flaxformer_lite.errors import UserError, import_extra
from flaxformer_lite.layers.parameters import Params, flatten
from flaxformer_lite.layers.positions import rotary_frequencies
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.pretrained.family import Link
from flaxformer_lite.pretrained.gguf_hybrids import (
    add_hybrid_shape,
    hybrid_link,
    hybrid_needs,
    key_head_counts,
    with_heads_dealt_out,
)
from flaxformer_lite.pretrained.gguf_vocabulary import add_vocabulary, read_vocabulary
from flaxformer_lite.pretrained.writing import Reopened, in_family_terms, joined, reopening
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

TYPES = {16: "F16", 8: "Q8_0", 4: "Q4_0"}
"""llama.cpp's type for each number of bits."""

# llama.cpp's name for each family, and the activations that its code for that family computes.
_ARCHITECTURES = {
    "Llama": ("llama", ["silu"]),
    "Mixtral": ("llama", ["silu"]),
    "SmolLM3": ("smollm3", ["silu"]),
    "Qwen 2": ("qwen2", ["silu"]),
    "Qwen 3": ("qwen3", ["silu"]),
    "Qwen3.5": ("qwen35", ["silu"]),
    "LFM2": ("lfm2", ["silu"]),
    "Gemma 3": ("gemma3", ["gelu_tanh"]),
    "Gemma 4": ("gemma4", ["gelu_tanh"]),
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
    "layer_inputs.tables": "per_layer_token_embd", "layer_inputs.projection": "per_layer_model_proj",
    "layer_inputs.norm": "per_layer_proj_norm", "layer_input.gate": "inp_gate", "layer_input.down": "proj",
    "layer_input_norm": "post_norm", "stream_scale": "layer_output_scale",
}  # fmt: skip


def write_gguf(
    params: Params, config: ModelConfig, tokenizer: Tokenizer, out: Path, bits: int, about: Mapping[str, str]
) -> Reopened:
    """Write the file, with the metadata in `about`, and open it again."""
    gguf = import_extra("gguf", "gguf")
    family, theirs, arrays = in_family_terms(config, flatten(params))
    if family.name not in _ARCHITECTURES:
        raise UserError(
            f"GGUF is written for {', '.join(_ARCHITECTURES)}, and this model is a {family.name}."
        )
    architecture, activations = _ARCHITECTURES[family.name]
    _check(theirs, config, architecture, activations)

    writer = gguf.GGUFWriter(None, architecture)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{TYPES[bits]}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, text in about.items():
        writer.add_string(f"general.{key}", text)
    _add_shape(writer, gguf, theirs, architecture)
    add_vocabulary(writer, tokenizer, theirs.vocab_size)
    links = {link: _link(link, theirs, architecture) for link in family.all_links(theirs)}
    for link, own in links.items():
        whole = joined(link, with_heads_dealt_out(link, arrays, theirs), theirs)
        tensor = np.ascontiguousarray(own.to_theirs(whole.astype(np.float32, copy=False)))
        kind = gguf.GGMLQuantizationType[_type_of(str(own.theirs), tensor.shape, bits)]
        if kind.name != "F32" and max(tensor.max(), -tensor.min()) > np.finfo(np.float16).max:
            raise UserError(f"{link.ours[0]} has values too large for 16 bits.")
        writer.add_tensor(own.theirs, gguf.quants.quantize(tensor, kind), raw_dtype=kind)
    with contextlib.closing(writer):
        writer.write_header_to_file(out)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()

    def read_arrays() -> Iterator[tuple[str, np.ndarray]]:
        tensors, specs = {tensor.name: tensor for tensor in reader.tensors}, flatten(model_specs(theirs))
        for link, own in links.items():
            stored = tensors[own.theirs]
            whole = own.to_ours(gguf.quants.dequantize(stored.data, stored.tensor_type))
            yield from with_heads_dealt_out(link, link.split(whole, specs), theirs, back=True).items()

    with reopening():
        reader = gguf.GGUFReader(out)
        return Reopened(theirs, read_vocabulary(reader), read_arrays())


def _type_of(name: str, shape: tuple[int, ...], bits: int) -> str:
    """Choose how a tensor is stored. The tables of tokens suffer most from rounding, so they keep 8 bits."""
    if len(shape) == 1 or any(word in name for word in ("position", "gate_inp", "conv1d", "conv.conv")):
        return "F32"
    if shape[-1] % 32 or name.startswith("per_layer_model_proj"):
        return "F16"
    return TYPES[max(bits, 8) if "token_embd" in name or name == "output.weight" else bits]


def _check(config: ModelConfig, original: ModelConfig, architecture: str, activations: list[str]) -> None:
    """llama.cpp has these built in for each family, and would compute another model without a word."""
    usual = (
        config.width // config.heads if architecture == "gemma3" and config.layers == 62 else config.head_size
    ) ** -0.5
    if config.rotary_scaling and config.rotary_scaling_kind == "yarn":
        usual *= (1 + 0.1 * math.log(config.rotary_scaling[0])) ** 2
    own = config.layers - config.shared_kv_layers
    needs = {
        f"model.activation={activations[0]} (it is {original.activation})": config.activation
        not in activations,
        "the usual model.attention_scale": config.attention_scale
        and not math.isclose(config.attention_scale, 1 if architecture == "gemma4" else usual),
        "no model.window": config.window and "gemma" not in architecture and config.window < config.context,
        "model.unrotated_every=4": architecture == "smollm3" and config.unrotated_every != 4,
        "no model.bias": architecture == "smollm3" and config.bias,
        "a model.window": architecture == "gemma4" and not config.window,
        "model.shared_kv_layers that begin after a layer with full attention": config.shared_kv_layers
        and config.window_of(own - 1),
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
    widths = list(map(config.hidden_width_of, range(config.layers)))
    writer.add_feed_forward_length(widths if config.shared_ff_width else config.hidden_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(key_head_counts(config, architecture))
    writer.add_key_length(config.full_head_dim or config.head_size)
    writer.add_value_length(config.full_head_dim or config.head_size)
    (writer.add_layer_norm_rms_eps if config.norm == "rms" else writer.add_layer_norm_eps)(
        config.norm_epsilon
    )
    if config.positions == "rotary":
        writer.add_rope_freq_base(config.rotary_base)
        writer.add_rope_dimension_count(config.full_head_dim or config.rotary_size)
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
    if architecture == "gemma4":
        _add_gemma4_shape(writer, config)
    elif config.rotary_scaling and config.rotary_scaling_kind == "llama3":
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


def _add_gemma4_shape(writer: Any, config: ModelConfig) -> None:
    writer.add_sliding_window(config.window)
    writer.add_sliding_window_pattern([bool(config.window_of(layer)) for layer in range(config.layers)])
    writer.add_key_length_swa(config.head_size)
    writer.add_value_length_swa(config.head_size)
    writer.add_rope_dimension_count_swa(config.head_size)
    writer.add_rope_freq_base_swa(config.window_rotary_base or config.rotary_base)
    writer.add_shared_kv_layers(config.shared_kv_layers)
    writer.add_embedding_length_per_layer_input(config.layer_embedding_width)
    writer.add_final_logit_softcapping(config.logit_cap or 0.0)  # Left out, it would be 30.
    # These divide the frequencies of the layers with full attention. A huge one stops its rotation.
    pairs = (config.full_head_dim or config.head_size) // 2
    divisors = np.full(pairs, 1e30, np.float32)
    divisors[: int(config.rotary_proportion * pairs)] = (config.rotary_scaling or (1,))[0]
    writer.add_tensor("rope_freqs.weight", divisors)


def _link(link: Link, config: ModelConfig, architecture: str) -> Link:
    """Turn a link to a tensor of transformers into one to llama.cpp's, which is [outputs, inputs]."""
    if own := hybrid_link(link, architecture):
        return own
    words = link.ours[0].removeprefix("decoder.").split(".")
    leaf = words.pop() if words[-1] in ("kernel", "bias", "scale") else ""
    block, words = (f"blk.{words[1]}.", words[2:]) if words[0] == "blocks" else ("", words)
    part = ".".join(words[:2])
    name = (
        "attn_qkv" if block and len(link.ours) == 3 else _NAMES[part] + "_exps" * ("{}" in str(link.theirs))
    )
    # Its Llama rotates neighbouring channels, where ours pairs the two halves of a head.
    is_paired = architecture in ("llama", "smollm3") and part in ("attention.query", "attention.key")

    def regrouped(x: np.ndarray, *head: int) -> np.ndarray:
        return x.reshape(*x.shape[:-1], -1, *head).swapaxes(-1, -2).reshape(x.shape) if is_paired else x

    def turned(x: np.ndarray) -> np.ndarray:
        return x.swapaxes(-1, -2) if leaf == "kernel" else x

    return Link(
        f"{block}{name}.{'bias' if leaf == 'bias' else 'weight'}",
        link.ours,
        to_ours=lambda x: regrouped(turned(x), config.head_size // 2, 2),
        to_theirs=lambda x: turned(regrouped(x, 2, config.head_size // 2)),
    )
