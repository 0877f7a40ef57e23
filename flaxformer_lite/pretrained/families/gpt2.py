"""GPT-2: learned positions, LayerNorm, biases, and queries, keys and values in one tensor."""

from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.presets import preset
from flaxformer_lite.pretrained.family import (
    Family,
    Json,
    Link,
    norm,
    our_activation,
    require,
    their_activation,
)


def _read_config(theirs: Json) -> ModelConfig:
    require(theirs, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    sizes = dict(
        vocab_size="vocab_size", width="n_embd", heads="n_head", layers="n_layer", context="n_positions"
    )
    return preset(
        "gpt2",
        **{ours: theirs[name] for ours, name in sizes.items() if name in theirs},
        ff_width=theirs.get("n_inner"),
        activation=our_activation(theirs.get("activation_function", "gelu_new")),
        norm_epsilon=theirs.get("layer_norm_epsilon", 1e-5),
        attention_scale=None if theirs.get("scale_attn_weights", True) else 1.0,
        tie_output=theirs.get("tie_word_embeddings", True),
    )


def _write_config(config: ModelConfig) -> Json:
    return dict(
        model_type="gpt2",
        architectures=["GPT2LMHeadModel"],
        vocab_size=config.vocab_size,
        n_embd=config.width,
        n_head=config.heads,
        n_layer=config.layers,
        n_positions=config.context,
        n_inner=config.ff_width,
        activation_function=their_activation(config),
        layer_norm_epsilon=config.norm_epsilon,
        scale_attn_weights=config.attention_scale != 1,
        tie_word_embeddings=config.tie_output,
        resid_pdrop=config.dropout,
        embd_pdrop=config.dropout,
        attn_pdrop=config.attention_dropout,
    )


def _links(config: ModelConfig) -> list[Link]:
    links = [
        Link("transformer.wte.weight", ("embedding",)),
        Link("transformer.wpe.weight", ("decoder.positions",)),
    ]
    maps = {
        "attn.c_attn": ("attention.query", "attention.key", "attention.value"),
        "attn.c_proj": ("attention.output",),
        "mlp.c_fc": ("feed_forward.up",),
        "mlp.c_proj": ("feed_forward.down",),
    }
    for layer in range(config.layers):
        theirs, ours = f"transformer.h.{layer}", f"decoder.blocks.{layer}"
        links += norm(f"{theirs}.ln_1", f"{ours}.attention_norm", bias=True)
        links += norm(f"{theirs}.ln_2", f"{ours}.feed_forward_norm", bias=True)
        for name, parts in maps.items():  # GPT-2's weights are [inputs, outputs], as ours are.
            links.append(Link(f"{theirs}.{name}.weight", tuple(f"{ours}.{part}.kernel" for part in parts)))
            links.append(Link(f"{theirs}.{name}.bias", tuple(f"{ours}.{part}.bias" for part in parts)))
    return links + norm("transformer.ln_f", "decoder.norm", bias=True)


GPT2 = Family(
    "GPT-2", ("gpt2",), _read_config, _write_config, _links, "transformer.", r".*\.attn\.(masked_)?bias"
)
