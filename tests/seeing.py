"""Tiny models that take pictures, laid out as the published ones are."""

import json

import numpy as np
from PIL import Image

import flaxformer_lite as fl
from flaxformer_lite.pretrained.peft import open_pretrained
from flaxformer_lite.tokenizing.huggingface import _BYTES
from tests.helpers import random_params
from tests.pretrained.test_hybrids import QWEN3_5

_PARTS = "{% for part in message.content %}{{ part.text if part.type == 'text' else 'PICTURE' }}{% endfor %}"
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:CONTENT<end>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
_TEXT = dict(
    model_type="llama", vocab_size=320, hidden_size=32, num_attention_heads=4, num_key_value_heads=2,
    num_hidden_layers=2, intermediate_size=24, max_position_embeddings=256, eos_token_id=256,
)  # fmt: skip
_ROPE = QWEN3_5["text_config"]["rope_parameters"] | dict(mrope_section=[3, 2, 1], partial_rotary_factor=0.5)
FAMILIES = {
    "smolvlm": dict(
        config=dict(
            model_type="idefics3", text_config=_TEXT, scale_factor=2, image_token_id=257,
            vision_config=dict(
                hidden_size=16, num_attention_heads=2, num_hidden_layers=2, intermediate_size=24,
                patch_size=3, image_size=12,
            ),
        ),
        pictures=dict(
            image_processor_type="Idefics3ImageProcessor", size={"longest_edge": 36},
            max_image_size={"longest_edge": 12}, image_mean=[0.4, 0.5, 0.6], image_std=[0.3, 0.2, 0.4],
        ),
        markers=["<image>", "<fake_token_around_image>", "<global-img>", *_TILES],
        # As in the first templates for SmolVLM, a content that is plain text is lost.
        template=_TEMPLATE.replace("CONTENT", _PARTS.replace("PICTURE", "<image>")),
    ),
    "qwen3.5": dict(
        config=QWEN3_5 | dict(
            text_config=QWEN3_5["text_config"] | dict(rope_parameters=_ROPE, max_position_embeddings=256),
            image_token_id=257, video_token_id=258, vision_start_token_id=259, vision_end_token_id=260,
            vision_config=dict(
                hidden_size=16, num_heads=2, depth=2, intermediate_size=24, out_hidden_size=32, patch_size=3,
                num_position_embeddings=25,
            ),
        ),
        pictures=dict(
            image_processor_type="Qwen2VLImageProcessor", patch_size=3,
            size={"shortest_edge": 12**2, "longest_edge": 30**2},
        ),
        markers=["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
        template=_TEMPLATE.replace(
            "CONTENT",
            "{% if message.content is string %}{{ message.content }}{% else %}"
            + _PARTS.replace("PICTURE", "<|vision_start|><|image_pad|><|vision_end|>") + "{% endif %}",
        ),
    ),
}  # fmt: skip


def write_settings(family, folder):
    """Everything but the weights."""
    own = FAMILIES[family]
    names = ["<end>", *own["markers"]]
    names += [f"<{number}>" for number in range(256 + len(names), 320)]
    flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False)
    added = [
        dict(id=number, content=name, special=not name[1].isdigit(), **flags)
        for number, name in enumerate(names, 256)
    ]
    in_bytes = dict(type="ByteLevel", add_prefix_space=False, trim_offsets=True, use_regex=True)
    tokenizer = dict(version="1.0", added_tokens=added, pre_tokenizer=in_bytes, decoder=in_bytes)
    files = {
        "tokenizer": tokenizer | dict(model=dict(type="BPE", vocab=_BYTES, merges=[])),
        "config": own["config"],
        "generation_config": dict(eos_token_id=256),
        "preprocessor_config": own["pictures"],
        "chat_template": dict(chat_template=own["template"]),
        "tokenizer_config": dict(tokenizer_class="PreTrainedTokenizerFast", eos_token="<end>"),
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def seeing_model(family, folder):
    """A random model, with its settings written into an empty folder."""
    source = open_pretrained(str(write_settings(family, folder)))
    return fl.Model(random_params(source.config), source.config, source.read_tokenizer())


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def asking(*parts):
    """A user's message. Whatever is not text is a picture."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": "user", "content": content}
