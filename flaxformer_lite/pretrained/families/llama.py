"""Llama and Mistral: rotary positions, RMSNorm, a gated feed-forward network and grouped-query heads."""

from flaxformer_lite.errors import UserError
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.family import (
    Family,
    Json,
    Link,
    linear,
    norm,
    our_activation,
    require,
    their_activation,
)

_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def _read_config(theirs: Json) -> ModelConfig:
    mistral = theirs["model_type"] == "mistral"
    # transformers 4 writes rope_theta and rope_scaling; 5 writes rope_parameters.
    rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise UserError(f"rotary scaling of type {kind!r} is not implemented.")
    bias = not mistral and theirs.get("attention_bias", False)
    require(
        {"mlp_bias": False} | theirs | rope, mlp_bias=bias, partial_rotary_factor=1, rope_interleaved=False
    )
    require(theirs, layer_types=None)
    return ModelConfig(
        vocab_size=theirs["vocab_size"],
        width=theirs["hidden_size"],
        heads=theirs["num_attention_heads"],
        layers=theirs["num_hidden_layers"],
        context=theirs.get("max_position_embeddings", 131_072 if mistral else 2048),
        kv_heads=theirs.get("num_key_value_heads", 8 if mistral else None),
        head_dim=theirs.get("head_dim"),
        qk_norm=False,
        window=theirs.get("sliding_window", 4096) if mistral else None,
        ff_width=theirs["intermediate_size"],
        activation=our_activation(theirs.get("hidden_act", "silu")),
        gated=True,
        norm_epsilon=theirs.get("rms_norm_eps", 1e-6),
        rotary_base=float((theirs | rope).get("rope_theta", 10_000)),
        rotary_scaling=tuple(rope[name] for name in _SCALING) if kind == "llama3" else None,
        bias=bias,
        tie_output=theirs.get("tie_word_embeddings", False),
    )


def _write_config(config: ModelConfig) -> Json:
    scaling = config.rotary_scaling and dict(
        zip(_SCALING, config.rotary_scaling, strict=True), rope_type="llama3"
    )
    kind: Json = dict(
        model_type="llama",
        architectures=["LlamaForCausalLM"],
        attention_bias=config.bias,
        mlp_bias=config.bias,
    )
    if config.window:
        kind = dict(model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=config.window)
    return kind | dict(
        vocab_size=config.vocab_size,
        hidden_size=config.width,
        num_attention_heads=config.heads,
        num_hidden_layers=config.layers,
        max_position_embeddings=config.context,
        num_key_value_heads=config.key_heads,
        head_dim=config.head_size,
        intermediate_size=config.hidden_width,
        hidden_act=their_activation(config),
        rms_norm_eps=config.norm_epsilon,
        rope_theta=config.rotary_base,
        rope_scaling=scaling,
        tie_word_embeddings=config.tie_output,
    )


def _links(config: ModelConfig) -> list[Link]:
    links = [Link("model.embed_tokens.weight", ("embedding",)), *norm("model.norm", "decoder.norm")]
    for layer in range(config.layers):
        theirs, ours = f"model.layers.{layer}", f"decoder.blocks.{layer}"
        links += norm(f"{theirs}.input_layernorm", f"{ours}.attention_norm")
        links += norm(f"{theirs}.post_attention_layernorm", f"{ours}.feed_forward_norm")
        for name in ("query", "key", "value", "output"):
            links += linear(
                f"{theirs}.self_attn.{name[0]}_proj", f"{ours}.attention.{name}", bias=config.bias
            )
        for name in ("gate", "up", "down"):
            links += linear(f"{theirs}.mlp.{name}_proj", f"{ours}.feed_forward.{name}", bias=config.bias)
    return links


LLAMA = Family(
    "Llama", ("llama", "mistral"), _read_config, _write_config, _links, "model.", r".*\.rotary_emb\.inv_freq"
)
