"""Mixtral: Mistral, with a mixture of experts for each feed-forward network."""

from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.families import llama
from flaxformer_lite.pretrained.family import Family, Json, Link, linear


def _read_config(theirs: Json) -> ModelConfig:
    theirs = (
        dict(max_position_embeddings=131_072, num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6)
        | theirs
    )
    if (
        chosen := theirs.get("num_experts_per_tok", 2)
    ) < 2:  # Theirs weighs a lone expert by 1, and ours does not.
        raise ValueError("num_experts_per_tok = 1 is not implemented.")
    experts = dict(experts=theirs.get("num_local_experts", 8), experts_per_token=chosen)
    return llama.read_shape(theirs, window=theirs.get("sliding_window"), **experts)


def _write_config(config: ModelConfig) -> Json:
    experts = dict(
        num_local_experts=config.experts or 8, num_experts_per_tok=max(config.experts_per_token, 2)
    )
    return llama.write_shape(config, "mixtral", "Mixtral") | experts | dict(sliding_window=config.window)


def _links(config: ModelConfig) -> list[Link]:
    links = llama.links(config)
    for layer in range(config.layers):
        theirs, ours = f"model.layers.{layer}.block_sparse_moe", f"decoder.blocks.{layer}.feed_forward"
        links += linear(f"{theirs}.gate", f"{ours}.router")
        for short, name in (("w1", "gate"), ("w3", "up"), ("w2", "down")):
            links += linear(f"{theirs}.experts.{{}}.{short}", f"{ours}.{name}")
    return links


MIXTRAL = Family("Mixtral", ("mixtral",), _read_config, _write_config, _links, "model.", llama.BUFFERS)
