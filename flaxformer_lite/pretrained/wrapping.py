"""A text model that is stored inside a larger one, beside towers that read pictures or sound."""

import logging
import re

from flaxformer_lite.errors import UserError
from flaxformer_lite.pretrained.family import Json

logger = logging.getLogger(__name__)

_TOWER = (
    r"(model\.)?(vision_tower|vision_model|visual|multi_modal_projector|connector|embed_vision|audio_tower"
    r"|embed_audio)\."
)
_SPEAKS_FOR_BOTH = (
    "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id", "quantization_config", "is_causal",
)  # fmt: skip


def text_settings(wrapper: Json) -> Json:
    """Return the config that the text model would have if it stood alone."""
    text, kind = wrapper.get("text_config"), f"{wrapper['model_type']}_text"
    if not isinstance(text, dict) or text.get("model_type", kind) != kind:
        raise UserError(f"config.json lacks a text_config of type {kind!r}.")
    outer = {key: wrapper[key] for key in _SPEAKS_FOR_BOTH if wrapper.get(key) is not None}
    return text | outer | {"model_type": kind}


def warn_of_towers(wrapper: Json, name: str) -> None:
    if towers := [tower for tower in ("vision", "audio") if wrapper.get(f"{tower}_config") is not None]:
        left_out = " and ".join(towers) + (" towers are" if len(towers) > 1 else " tower is")
        logger.warning(f"Only the text model of {name} is used: its {left_out} left out, of exports too.")


def is_in_tower(tensor: str) -> bool:
    return bool(re.match(_TOWER, tensor))


def unwrapped(tensor: str) -> str:
    """Return a tensor's name in the text model alone. transformers moved its `language_model` in version
    4.52.
    """
    tensor = re.sub(r"^language_model\.(?=model\.|lm_head\.)", "", tensor)
    return re.sub(r"^(model\.)?(language|text)_model\.", "model.", tensor)


def wrapped(tensor: str, text_model: str = "language_model") -> str:
    """Return a tensor's name in the whole model, as transformers builds it."""
    return tensor if is_in_tower(tensor) else re.sub(r"^model\.", f"model.{text_model}.", tensor)
