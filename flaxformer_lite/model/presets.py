"""Published models, as configs."""

import dataclasses
from typing import Any

from flaxformer_lite.errors import UserError, suggestion
from flaxformer_lite.model.config import ModelConfig

GPT2_STYLE: dict[str, Any] = dict(
    positions="learned", norm="layer", activation="gelu_tanh", bias=True, qk_norm=False, init="gpt2"
)
LLAMA_STYLE: dict[str, Any] = dict(activation="silu", gated=True, qk_norm=False)

PRESETS = {
    "original": ModelConfig(
        vocab_size=37_000, width=512, heads=8, layers=6, encoder_layers=6, context=256, ff_width=2048,
        activation="relu", norm="layer", norm_position="post", positions="sinusoidal", bias=True,
        qk_norm=False, scale_embeddings=True, tie_output=True, dropout=0.1,
    ),
    "gpt2": ModelConfig(
        vocab_size=50_257, width=768, heads=12, layers=12, context=1024, tie_output=True, **GPT2_STYLE
    ),
    "gpt3-175b": ModelConfig(
        vocab_size=50_257, width=12_288, heads=96, layers=96, context=2048, tie_output=True, **GPT2_STYLE
    ),
    "llama3-8b": ModelConfig(
        vocab_size=128_256, width=4096, heads=32, kv_heads=8, layers=32, context=8192, ff_width=14_336,
        rotary_base=500_000.0, **LLAMA_STYLE,
    ),
    "llama3-405b": ModelConfig(
        vocab_size=128_256, width=16_384, heads=128, kv_heads=8, layers=126, context=8192, ff_width=53_248,
        rotary_base=500_000.0, rotary_scaling=(8.0, 1.0, 4.0, 8192), **LLAMA_STYLE,
    ),
}  # fmt: skip


def preset(name: str, **changes: Any) -> ModelConfig:
    """Return the config of a published model, with any fields changed.

    >>> preset("gpt2", layers=2).width
    768
    """
    if name not in PRESETS:
        raise UserError(f"There is no preset {name!r}. {suggestion(name, PRESETS)}")
    return dataclasses.replace(PRESETS[name], **changes)
