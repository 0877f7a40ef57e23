"""Qwen3.5 whole: its text model, and a tower that reads a picture at its native size."""

import dataclasses
import math

from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.families.hybrids.qwen3_5 import QWEN3_5
from flaxformer_lite.pretrained.family import (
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
from flaxformer_lite.pretrained.wrapping import text_settings

_SIZES = dict(
    vision_layers="depth", vision_width="hidden_size", vision_heads="num_heads", vision_patch="patch_size",
    vision_ff_width="intermediate_size", vision_merge="spatial_merge_size",
    vision_frames="temporal_patch_size",
)  # fmt: skip
_DEFAULTS = dict(
    depth=27, hidden_size=1152, num_heads=16, patch_size=16, intermediate_size=4304, spatial_merge_size=2,
    temporal_patch_size=2, num_position_embeddings=2304,
)  # fmt: skip
_FIXED: Json = dict(in_channels=3, hidden_act="gelu_pytorch_tanh", deepstack_visual_indexes=[])
_BLOCK = {
    "attention_norm": "norm1", "attention.output": "attn.proj", "feed_forward_norm": "norm2",
    "feed_forward.up": "mlp.linear_fc1", "feed_forward.down": "mlp.linear_fc2",
}  # fmt: skip
_TOKENS = dict(
    image_token_id=248_056, video_token_id=248_057, vision_start_token_id=248_053, vision_end_token_id=248_054
)
_PROCESSOR: Json = dict(
    resample=3, image_mean=[0.48145466, 0.4578275, 0.40821073], patch_size=14, merge_size=2,
    image_std=[0.26862954, 0.26130258, 0.27577711], temporal_patch_size=2,
)  # fmt: skip


def _read_config(theirs: Json) -> ModelConfig:
    text, tower = text_settings(theirs), _DEFAULTS | theirs["vision_config"]
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    require(tower | (tower.get("rope_parameters") or {}), **_FIXED, rope_theta=10_000, rope_type="axial")
    require(rope, mrope_interleaved=True)
    return dataclasses.replace(
        QWEN3_5.read_config(text),
        **read_sizes(tower, _SIZES),
        vision_kind="native",
        vision_grid=math.isqrt(tower["num_position_embeddings"]),
        rotary_sections=tuple(rope.get("mrope_section", (11, 11, 10))),
    )


def _write_config(config: ModelConfig) -> Json:
    text, tower = QWEN3_5.write_config(config), write_sizes(config, _SIZES) | _FIXED
    tower |= dict(out_hidden_size=config.width, num_position_embeddings=config.vision_grid**2)
    del text["architectures"]
    if config.rotary_sections:
        text["rope_parameters"]["mrope_section"] = list(config.rotary_sections)
    return dict(
        model_type="qwen3_5", architectures=["Qwen3_5ForConditionalGeneration"], text_config=text,
        vision_config=tower, tie_word_embeddings=config.tie_output,
    )  # fmt: skip


def _links(config: ModelConfig) -> list[Link]:
    tower, patch = "model.visual", (config.vision_frames, config.vision_patch, config.vision_patch)
    links = [
        *QWEN3_5.links(config),
        *convolution(f"{tower}.patch_embed.proj", "vision.patches", patch),
        Link(f"{tower}.pos_embed.weight", ("vision.positions",)),
        *norm(f"{tower}.merger.norm", "vision.encoder.norm", bias=True),
        *linear(f"{tower}.merger.linear_fc1", "vision.connector.up", bias=True),
        *linear(f"{tower}.merger.linear_fc2", "vision.connector.down", bias=True),
    ]
    for layer in range(config.vision_layers):
        theirs, ours = f"{tower}.blocks.{layer}", f"vision.encoder.blocks.{layer}"
        three = (f"{ours}.attention.{name}" for name in ("query", "key", "value"))
        links += linear(f"{theirs}.attn.qkv", *three, bias=True) + biased_block(theirs, ours, _BLOCK)
    return links


def _read_processor(theirs: Json, config: ModelConfig) -> Json:
    theirs = _PROCESSOR | theirs
    patches = dict(patch_size=config.vision_patch, temporal_patch_size=config.vision_frames)
    require(theirs, do_resize=True, merge_size=config.vision_merge, **patches)
    size = theirs.get("size", {})
    limits = dict(
        shortest_edge=theirs.pop("min_pixels", size.get("shortest_edge", 56 * 56)),
        longest_edge=theirs.pop("max_pixels", size.get("longest_edge", 28 * 28 * 1280)),
    )
    names = dict(image_processor_type="Qwen2VLImageProcessor", processor_class="Qwen3VLProcessor")
    return theirs | names | dict(size=limits)


QWEN3_5_VISION = dataclasses.replace(
    QWEN3_5, name="Qwen3.5 with vision", model_types=("qwen3_5",), read_config=_read_config,
    write_config=_write_config, links=_links, vision=Vision("language_model", _TOKENS, _read_processor),
)  # fmt: skip
