"""The Vision Transformer: a pre-norm encoder whose tokens are a picture's patches."""

from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.family import (
    Family,
    Json,
    Link,
    biased_block,
    convolution,
    linear,
    norm,
    our_activation,
    read_labels,
    read_sizes,
    require,
    their_activation,
    write_labels,
    write_sizes,
)

_SIZES = dict(
    width="hidden_size", heads="num_attention_heads", encoder_layers="num_hidden_layers",
    ff_width="intermediate_size", norm_epsilon="layer_norm_eps", patch_size="patch_size",
)  # fmt: skip
_BLOCK = {
    "attention_norm": "layernorm_before",
    **{f"attention.{name}": f"attention.attention.{name}" for name in ("query", "key", "value")},
    "attention.output": "attention.output.dense",
    "feed_forward_norm": "layernorm_after",
    "feed_forward.up": "intermediate.dense",
    "feed_forward.down": "output.dense",
}


def _read_config(theirs: Json) -> ModelConfig:
    theirs = dict(image_size=224, patch_size=16, layer_norm_eps=1e-12) | theirs
    require(theirs, num_channels=3, qkv_bias=True)
    if theirs["image_size"] % theirs["patch_size"]:
        raise ValueError("an image_size that the patches do not fill is not implemented.")
    classifies = str((theirs.get("architectures") or [""])[0]).endswith("Classification")
    return ModelConfig(
        **read_sizes(theirs, _SIZES), context=(theirs["image_size"] // theirs["patch_size"]) ** 2 + 1,
        vocab_size=0,
        layers=0, activation=our_activation(theirs.get("hidden_act", "gelu")), norm="layer",
        positions="learned",
        bias=True, qk_norm=False, pooling="first", labels=read_labels(theirs) if classifies else (),
    )  # fmt: skip


def _write_config(config: ModelConfig) -> Json:
    kind = dict(
        model_type="vit", architectures=["ViTForImageClassification" if config.labels else "ViTModel"]
    )
    sizes = write_sizes(config, _SIZES) | dict(
        patch_size=config.patch_size or 16, image_size=config.picture_size or 224
    )
    return kind | sizes | write_labels(config) | dict(hidden_act=their_activation(config))


def _links(config: ModelConfig) -> list[Link]:
    links = [
        Link("vit.embeddings.position_embeddings", ("encoder.positions",), lambda x: x[0], lambda x: x[None]),
        Link(
            "vit.embeddings.cls_token", ("front_end.class_token",), lambda x: x[0, 0], lambda x: x[None, None]
        ),
        *convolution(
            "vit.embeddings.patch_embeddings.projection", "front_end.patches", (config.patch_size or 0,) * 2
        ),
        *norm("vit.layernorm", "encoder.norm", bias=True),
    ]
    for layer in range(config.encoder_layers):
        links += biased_block(f"vit.encoder.layer.{layer}", f"encoder.blocks.{layer}", _BLOCK)
    return links + (linear("classifier", "head.labels", bias=True) if config.labels else [])


VIT = Family("ViT", ("vit",), _read_config, _write_config, _links, "vit.", r"(vit\.)?pooler\..*")
