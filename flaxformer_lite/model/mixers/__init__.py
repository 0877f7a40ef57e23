"""How tokens see each other: by attention, or by a recurrence."""

from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.mixers.built_in import RECURRENCES
from flaxformer_lite.model.mixers.mixer import TokenMixer
from flaxformer_lite.model.mixers.own_attention import OwnAttention
from flaxformer_lite.model.mixers.recurrent import Recurrent
from flaxformer_lite.model.mixers.sharing import attention_at
from flaxformer_lite.model.parts import AttentionLayer, Parts, part_at


def mixer_at(config: ModelConfig, parts: Parts, layer: int, *, is_decoder: bool = True) -> TokenMixer:
    """Choose a layer's token mixer.

    A recurrence reads from left to right, so an encoder keeps its attention.
    """
    if is_decoder and (own := part_at(parts, "mixer", layer)) is not None:
        return Recurrent(own, is_own=True)
    if is_decoder and config.mixer_of(layer) in RECURRENCES:
        return RECURRENCES[config.mixer_of(layer)]
    part = part_at(parts, "attention", layer)
    return OwnAttention(part) if isinstance(part, AttentionLayer) else attention_at(config, layer)


def decoder_mixers(config: ModelConfig, parts: Parts) -> list[TokenMixer]:
    return [mixer_at(config, parts, layer) for layer in range(config.layers)]
