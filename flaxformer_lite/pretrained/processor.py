"""The files of a processor, which prepares the pictures in a conversation. They travel with the tokenizer."""

import json

import pydantic

from flaxformer_lite.errors import UserError, first_problem
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.family import Json, Vision
from flaxformer_lite.pretrained.hub import Repository
from flaxformer_lite.pretrained.tokenizer_export import without_paths
from flaxformer_lite.tokenizing.tokenizer import PREPROCESSING_FILE, TEMPLATE_FILE, Tokenizer

_WHOLE, _VIDEO = "processor_config.json", "video_preprocessor_config.json"


class _Edges(pydantic.BaseModel, strict=True):
    longest_edge: pydantic.PositiveInt
    shortest_edge: pydantic.NonNegativeInt | None = None


class _Used(pydantic.BaseModel):
    size: _Edges
    resample: int = pydantic.Field(ge=0, le=5, strict=True)
    rescale_factor: float = 1.0
    image_mean: float | tuple[float, float, float] = 0.5
    image_std: float | tuple[float, float, float] = 0.5


def read_processor(repository: Repository, vision: Vision, config: ModelConfig) -> dict[str, bytes]:
    """Read the settings for pictures, with their defaults written out. Those for video are only passed on."""
    whole = repository.json(_WHOLE)  # transformers 5 nests the others in it.
    if not (given := whole.get("image_processor") or repository.json(PREPROCESSING_FILE)):
        return {}
    try:
        given = {name: value for name, value in without_paths(given).items() if value is not None}
        _Used.model_validate(settings := vision.read_processor(given, config))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        problem = first_problem(error) if isinstance(error, pydantic.ValidationError) else error
        raise UserError(f"Cannot use the picture processor of {repository.name}: {problem}") from error
    video = whole.get("video_processor") or repository.json(_VIDEO)
    files = {PREPROCESSING_FILE: settings} | ({_VIDEO: without_paths(video)} if video else {})
    return {name: json.dumps(content, sort_keys=True).encode() for name, content in files.items()}


def processor_files(tokenizer: Tokenizer, config: ModelConfig) -> dict[str, bytes]:
    """Return what AutoProcessor reads beside the tokenizer's own files."""
    if not (config.vision_layers and tokenizer.preprocessing):
        return {}
    whole: Json = {"processor_class": tokenizer.preprocessing["processor_class"]}
    if config.vision_kind == "tiles":
        whole["image_seq_len"] = config.tile_tokens
    files = {name: tokenizer.files[name] for name in (PREPROCESSING_FILE, _VIDEO) if name in tokenizer.files}
    if template := tokenizer.chat_template():
        files[TEMPLATE_FILE] = template.encode()
    return files | {_WHOLE: json.dumps(whole, indent=2).encode()}
