"""SmolVLM (Idefics 3): a Llama, and a SigLIP tower that reads a picture in square tiles."""

import dataclasses

from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.families import llama
from flaxformer_lite.pretrained.family import (
    Family,
    Json,
    Link,
    Vision,
    biased_block,
    convolution,
    linear,
    norm,
    read_sizes,
    require,
    write_sizes,
)

_SIZES = dict(
    vision_layers="num_hidden_layers", vision_width="hidden_size", vision_heads="num_attention_heads",
    vision_ff_width="intermediate_size", vision_patch="patch_size",
)  # fmt: skip
_DEFAULTS = dict(
    num_hidden_layers=12, hidden_size=1152, num_attention_heads=16, intermediate_size=3072, patch_size=32,
    image_size=224,
)  # fmt: skip
_FIXED: Json = dict(num_channels=3, hidden_act="gelu_pytorch_tanh", layer_norm_eps=1e-6)
_BLOCK = {
    "attention_norm": "layer_norm1",
    **{f"attention.{name}": f"self_attn.{name[0]}_proj" for name in ("query", "key", "value")},
    "attention.output": "self_attn.out_proj",
    "feed_forward_norm": "layer_norm2",
    "feed_forward.up": "mlp.fc1",
    "feed_forward.down": "mlp.fc2",
}


def _read_config(theirs: Json) -> ModelConfig:
    text, tower = dict(model_type="llama") | theirs["text_config"], _DEFAULTS | theirs["vision_config"]
    if text["model_type"] not in llama.LLAMA.model_types:
        raise ValueError(f"a text_config of type {text['model_type']!r} is not implemented.")
    require(tower, **_FIXED)
    return dataclasses.replace(
        llama.LLAMA.read_config(text | dict(tie_word_embeddings=theirs.get("tie_word_embeddings", False))),
        **read_sizes(tower, _SIZES),
        vision_grid=tower["image_size"] // tower["patch_size"],
        vision_merge=theirs.get("scale_factor", 2),
    )


def _write_config(config: ModelConfig) -> Json:
    tower = write_sizes(config, _SIZES) | _FIXED | dict(image_size=config.vision_grid * config.vision_patch)
    return dict(
        model_type="idefics3", architectures=["Idefics3ForConditionalGeneration"], vision_config=tower,
        text_config=llama.LLAMA.write_config(config), scale_factor=config.vision_merge,
        tie_word_embeddings=config.tie_output,
    )  # fmt: skip


def _links(config: ModelConfig) -> list[Link]:
    tower, patch = "model.vision_model", (config.vision_patch,) * 2
    links = [
        *llama.links(config),
        *convolution(f"{tower}.embeddings.patch_embedding", "vision.patches", patch),
        Link(f"{tower}.embeddings.position_embedding.weight", ("vision.positions",)),
        *norm(f"{tower}.post_layernorm", "vision.encoder.norm", bias=True),
        *linear("model.connector.modality_projection.proj", "vision.connector.down"),
    ]
    for layer in range(config.vision_layers):
        links += biased_block(f"{tower}.encoder.layers.{layer}", f"vision.encoder.blocks.{layer}", _BLOCK)
    return links


def _read_processor(theirs: Json, config: ModelConfig) -> Json:
    sizes = dict(size={"longest_edge": 4 * 364}, max_image_size={"longest_edge": 364})
    theirs = sizes | dict(resample=1, do_resize=True, do_image_splitting=True) | theirs
    if theirs["max_image_size"]["longest_edge"] // config.vision_patch != config.vision_grid:
        raise ValueError("max_image_size is not the image_size of its tower.")
    return theirs | dict(image_processor_type="Idefics3ImageProcessor", processor_class="Idefics3Processor")


SMOLVLM = Family(
    "SmolVLM", ("idefics3",), _read_config, _write_config, _links, "model.", llama.BUFFERS,
    keeps_wrapper=True, vision=Vision("text_model", dict(image_token_id=128_257), _read_processor),
)  # fmt: skip
