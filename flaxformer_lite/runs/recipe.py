"""A recipe: every setting of a training run. docs/recipes.md describes each key."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import Field

from flaxformer_lite.errors import UserError, suggestion
from flaxformer_lite.layers.parameters import flatten, unflatten
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import PART_NAMES
from flaxformer_lite.training.optimizers import OptimizerConfig

Settings = dict[str, Any]
"""Values by dotted key, such as `train.steps`."""

Count = Annotated[int, Field(ge=1, lt=2**31)]
Paths = Annotated[
    tuple[str, ...], pydantic.BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]
Columns = Annotated[
    tuple[str | int, ...],
    pydantic.BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value),
    Field(min_length=1, max_length=2),
]


class Section(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    pass


class Data(Section, frozen=True):
    train: Paths = ()
    source: str | None = None
    target: str | None = None
    valid: Paths = ()
    valid_source: str | None = None
    valid_target: str | None = None
    columns: Columns | None = None
    encoding: str | None = None
    tokenized: bool = False


class TokenizerSettings(Section, frozen=True):
    kind: Literal["sentencepiece", "bytes"] = "sentencepiece"
    vocab_size: Annotated[int, Field(ge=260, le=2**24)] | None = None
    path: str | None = None


class Train(Section, frozen=True):
    """What is None here is fitted to the data before a run starts."""

    steps: Count | None = None
    epochs: Annotated[float, Field(gt=0)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    batch_size: Annotated[int, Field(ge=1, le=2**24)] | None = None
    batch_tokens: Count = 2048
    sequence_length: Count | None = None
    microbatches: Count | None = None
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0
    loss_chunk: Count | None = None
    log_every: Count = 10
    checkpoint_every: Count | None = None
    tensorboard: bool = False


class Parallel(Section, frozen=True):
    strategy: Literal["auto", "single", "pmap", "fsdp"] = "auto"
    cpu_devices: Annotated[int, Field(ge=1, le=1024)] | None = None
    distributed: bool = False
    coordinator: str | None = None
    processes: Count | None = None
    process_id: Annotated[int, Field(ge=0)] | None = None


class Lora(Section, frozen=True):
    rank: Annotated[int, Field(ge=0, le=2**16)] = 0
    alpha: Annotated[float, Field(gt=0)] = 16.0


class Recipe(Section, frozen=True):
    preset: str | None = None
    init: str | None = None
    data: Data = Data()
    tokenizer: TokenizerSettings = TokenizerSettings()
    model: ModelConfig
    parts: dict[str, str] = {}
    train: Train = Train()
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: Lora = Lora()
    parallel: Parallel = Parallel()

    def settings(self) -> Settings:
        return flatten(self.model_dump(mode="json"))


SECTIONS: dict[str, type[pydantic.BaseModel]] = {
    "data": Data,
    "tokenizer": TokenizerSettings,
    "train": Train,
    "optimizer": OptimizerConfig,
    "lora": Lora,
    "parallel": Parallel,
}

KEY_TYPES: dict[str, Any] = {
    "preset": str | None,
    "init": str | None,
    **{f"model.{field.name}": field.type for field in dataclasses.fields(ModelConfig)},
    **{f"parts.{name}": str for name in PART_NAMES},
    **{
        f"{section}.{name}": field.rebuild_annotation()
        for section, kind in SECTIONS.items()
        for name, field in kind.model_fields.items()
    },
}


def checked_settings(settings: Mapping[str, Any]) -> Settings:
    """Convert each value to its key's type, so that `"3e-4"` is a number and `"True"` a truth value."""
    return {key: _checked(key, value) for key, value in settings.items()}


def _checked(key: str, value: Any) -> Any:
    if key not in KEY_TYPES:
        elsewhere = [known for known in KEY_TYPES if known.rpartition(".")[2] == key.rpartition(".")[2]]
        hint = f"Did you mean {' or '.join(elsewhere)}?" if elsewhere else suggestion(key, KEY_TYPES)
        raise UserError(f"There is no setting {key!r}. {hint}")
    adapter = pydantic.TypeAdapter(KEY_TYPES[key], config=pydantic.ConfigDict(allow_inf_nan=False))
    readings = [value]
    if isinstance(value, str):
        readings += [value.lower(), *([None] if value.lower() in ("none", "null") else [])]
        readings += [float(value)] if _is_number(value) else []
    problem = ""
    for reading in readings:
        try:
            result = adapter.validate_python(reading)
        except pydantic.ValidationError as error:
            problem = problem or error.errors()[0]["msg"].replace("Input should", "it should")
            continue
        if isinstance(value, bool) and not isinstance(result, bool):
            problem = "it should be a number"
            break
        return adapter.dump_python(result, mode="json")
    raise UserError(f"{key} cannot be {value!r}: {problem}.")


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def make_recipe(settings: Settings) -> Recipe:
    try:
        return Recipe.model_validate(unflatten(settings))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = first.get("ctx", {}).get("error")
        raise UserError(str(cause or f"{'.'.join(map(str, first['loc']))}: {first['msg']}")) from error


SectionType = TypeVar("SectionType", bound=pydantic.BaseModel)


def section(kind: type[SectionType], settings: Settings) -> SectionType:
    """One section alone, for when the model is not known yet."""
    name = next(name for name, known in SECTIONS.items() if known is kind)
    return kind.model_validate(unflatten(settings).get(name, {}))


def model_settings(config: ModelConfig) -> Settings:
    return checked_settings({f"model.{name}": value for name, value in dataclasses.asdict(config).items()})
