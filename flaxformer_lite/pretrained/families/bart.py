"""BART and Marian: the 2017 model. BART learns its positions and puts a norm on the embeddings."""

import functools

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

_SIZES = dict(
    vocab_size="vocab_size", width="d_model", heads="decoder_attention_heads", ff_width="decoder_ffn_dim",
    layers="decoder_layers", encoder_layers="encoder_layers", tie_output="tie_word_embeddings",
)  # fmt: skip


def read_shape(theirs: Json) -> Json:
    """Read the config fields that BART and Whisper share."""
    require(
        theirs,
        encoder_attention_heads=theirs["decoder_attention_heads"],
        encoder_ffn_dim=theirs["decoder_ffn_dim"],
    )
    activation = our_activation(theirs.get("activation_function", "gelu"))
    return read_sizes({"tie_word_embeddings": True} | theirs, _SIZES) | dict(
        activation=activation, norm="layer", bias=True, qk_norm=False
    )


def write_shape(config: ModelConfig) -> Json:
    return write_sizes(config, _SIZES) | dict(
        encoder_layers=config.encoder_layers or 1, encoder_attention_heads=config.heads,
        encoder_ffn_dim=config.hidden_width, activation_function=their_activation(config),
        is_encoder_decoder=True,
    )  # fmt: skip


def block_links(config: ModelConfig) -> list[Link]:
    links = []
    for stack, layers in (("encoder", config.encoder_layers), ("decoder", config.layers)):
        names = {
            "feed_forward.up": "fc1",
            "feed_forward.down": "fc2",
            "feed_forward_norm": "final_layer_norm",
        }
        for ours, theirs in [("attention", "self_attn"), ("cross_attention", "encoder_attn")][
            : 1 + (stack == "decoder")
        ]:
            projections = {"query": "q", "key": "k", "value": "v", "output": "out"}
            names |= {f"{ours}.{name}": f"{theirs}.{short}_proj" for name, short in projections.items()}
            names[f"{ours}_norm"] = f"{theirs}_layer_norm"
        for layer in range(layers):
            links += biased_block(f"model.{stack}.layers.{layer}", f"{stack}.blocks.{layer}", names)
    return links


def _read_config(theirs: Json) -> ModelConfig:
    require(theirs, share_encoder_decoder_embeddings=True, decoder_vocab_size=theirs["vocab_size"])
    if str((theirs.get("architectures") or [""])[0]).endswith(("Classification", "Answering", "CausalLM")):
        require(theirs, architectures=None)
    positions: Json = dict(positions="sinusoidal_halves")
    if theirs["model_type"] == "bart":
        positions = dict(positions="learned", position_offset=2, embedding_norm=True)
    return ModelConfig(
        **read_shape(theirs), **positions, context=theirs.get("max_position_embeddings", 1024),
        norm_position="post",
        scale_embeddings=theirs.get("scale_embedding", False), output_bias=True,
    )  # fmt: skip


def _write_config(model_type: str, architecture: str, config: ModelConfig) -> Json:
    return write_shape(config) | dict(
        model_type=model_type, architectures=[architecture], max_position_embeddings=config.context,
        scale_embedding=config.scale_embeddings, forced_eos_token_id=None,
    )  # fmt: skip


def _links(config: ModelConfig) -> list[Link]:
    links = [Link("model.shared.weight", ("embedding",)), *block_links(config)]
    links.append(Link("final_logits_bias", ("output_bias",), lambda bias: bias[0], lambda bias: bias[None]))
    for stack in ("encoder", "decoder") if config.embedding_norm else ():
        links.append(Link(f"model.{stack}.embed_positions.weight", (f"{stack}.positions",)))
        links += norm(f"model.{stack}.layernorm_embedding", f"{stack}.embedding_norm", bias=True)
    return links


def _family(name: str, architecture: str) -> Family:
    write_config = functools.partial(_write_config, name.lower(), architecture)
    copies = r"(model\.)?(en|de)coder\.(embed_(tokens|positions)\.weight|version)"
    return Family(
        name, (name.lower(),), _read_config, write_config, _links, "model.", copies, steers_search=True
    )


BART, MARIAN = _family("BART", "BartForConditionalGeneration"), _family("Marian", "MarianMTModel")
