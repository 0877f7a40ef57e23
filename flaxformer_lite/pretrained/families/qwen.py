"""Qwen 2 is Llama with biases on queries, keys and values. Qwen 3 has QK-norm in their place."""

from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.families import llama
from flaxformer_lite.pretrained.family import Family, Json, require


def _read_config(theirs: Json) -> ModelConfig:
    theirs = dict(max_position_embeddings=32_768, num_key_value_heads=32, rms_norm_eps=1e-6) | theirs
    window = theirs.get("sliding_window", 4096) if theirs.get("use_sliding_window") else None
    late = [
        window and layer >= theirs.get("max_window_layers", 28)
        for layer in range(theirs["num_hidden_layers"])
    ]
    kinds = theirs.get("layer_types") or [
        "sliding_attention" if slides else "full_attention" for slides in late
    ]
    windows = llama.read_windows(kinds, window)
    if theirs["model_type"] == "qwen2":
        return llama.read_shape(theirs, qkv_bias=True, **windows)
    require(theirs, attention_bias=False)
    return llama.read_shape(
        {"head_dim": 128} | theirs, qk_norm=True, qk_norm_epsilon=theirs["rms_norm_eps"], **windows
    )


def _family(version: int) -> Family:
    def write_config(config: ModelConfig) -> Json:
        windows = llama.write_windows(config) | dict(use_sliding_window=bool(config.window))
        return llama.write_shape(config, f"qwen{version}", f"Qwen{version}") | windows

    return Family(
        f"Qwen {version}",
        (f"qwen{version}",),
        _read_config,
        write_config,
        llama.links,
        "model.",
        llama.BUFFERS,
    )


QWEN2, QWEN3 = _family(2), _family(3)
