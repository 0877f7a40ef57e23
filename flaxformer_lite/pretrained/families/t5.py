"""T5, both generations: an encoder and a decoder, relative position buckets, and unscaled attention."""

from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.family import (
    Family,
    Json,
    Link,
    linear,
    norm,
    our_activation,
    their_activation,
)


def _read_config(theirs: Json) -> ModelConfig:
    network = theirs.get("feed_forward_proj", "relu")
    activation = "gelu_new" if network == "gated-gelu" else network.removeprefix("gated-")
    tied = theirs.get("tie_word_embeddings", True)
    return ModelConfig(
        vocab_size=theirs["vocab_size"],
        width=theirs["d_model"],
        heads=theirs["num_heads"],
        layers=theirs.get("num_decoder_layers") or theirs["num_layers"],
        encoder_layers=theirs["num_layers"],
        context=theirs.get("n_positions", 512),
        head_dim=theirs["d_kv"],
        qk_norm=False,
        attention_scale=1.0,
        ff_width=theirs["d_ff"],
        activation=our_activation(theirs.get("dense_act_fn", activation)),
        gated=theirs.get("is_gated_act", network.startswith("gated-")),
        norm_epsilon=theirs.get("layer_norm_epsilon", 1e-6),
        positions="relative",
        relative_buckets=theirs.get("relative_attention_num_buckets", 32),
        relative_max_distance=theirs.get("relative_attention_max_distance", 128),
        tie_output=tied,
        # transformers 5 calls every T5 tied, and notes the scale apart.
        scale_output=bool(theirs.get("scale_decoder_outputs", tied)),
    )


def _write_config(config: ModelConfig) -> Json:
    activation = their_activation(config)
    return dict(
        model_type="t5",
        architectures=["T5ForConditionalGeneration"],
        is_encoder_decoder=True,
        vocab_size=config.vocab_size,
        d_model=config.width,
        num_heads=config.heads,
        num_decoder_layers=config.layers,
        num_layers=config.encoder_layers or 1,
        n_positions=config.context,
        d_kv=config.head_size,
        d_ff=config.hidden_width,
        feed_forward_proj=f"gated-{activation}".replace("gelu_new", "gelu") if config.gated else activation,
        dense_act_fn=activation,
        layer_norm_epsilon=config.norm_epsilon,
        relative_attention_num_buckets=config.relative_buckets,
        relative_attention_max_distance=config.relative_max_distance,
        tie_word_embeddings=config.tie_output,
        scale_decoder_outputs=config.scale_output,
        dropout_rate=config.dropout,
    )


def _links(config: ModelConfig) -> list[Link]:
    links = [Link("shared.weight", ("embedding",))]
    for stack, layers in (("encoder", config.encoder_layers), ("decoder", config.layers)):
        bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        links += [
            Link(bias, (f"{stack}.relative_bias",)),
            *norm(f"{stack}.final_layer_norm", f"{stack}.norm"),
        ]
        attention = {"q": "query", "k": "key", "v": "value", "o": "output"}
        network = {"wi_0": "gate", "wi_1": "up", "wo": "down"} if config.gated else {"wi": "up", "wo": "down"}
        sublayers = [("SelfAttention", "attention", attention), ("DenseReluDense", "feed_forward", network)]
        if stack == "decoder":
            sublayers.insert(1, ("EncDecAttention", "cross_attention", attention))
        for layer in range(layers):
            for index, (their_name, our_name, maps) in enumerate(sublayers):
                theirs, ours = f"{stack}.block.{layer}.layer.{index}", f"{stack}.blocks.{layer}.{our_name}"
                links += norm(f"{theirs}.layer_norm", f"{ours}_norm")
                for short, name in maps.items():
                    links += linear(f"{theirs}.{their_name}.{short}", f"{ours}.{name}")
    return links


_IGNORED = r"(encoder|decoder)\.embed_tokens\.weight|.*\.EncDecAttention\.relative_attention_bias\.weight"
T5 = Family("T5", ("t5",), _read_config, _write_config, _links, "", _IGNORED)
