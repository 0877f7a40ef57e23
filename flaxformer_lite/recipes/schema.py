"""A recipe: every setting of a training run. docs/recipes.md describes each key."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import Field

from flaxformer_lite.addresses import redacted
from flaxformer_lite.data.settings import Data
from flaxformer_lite.errors import UserError, first_problem, suggestion
from flaxformer_lite.hardware.process import Parallel
from flaxformer_lite.layers.parameters import flatten, unflatten
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import PART_NAMES
from flaxformer_lite.tasks import SETTING_DEFAULTS, SETTING_TYPES
from flaxformer_lite.tasks.facts import Settings
from flaxformer_lite.training.lora import Lora
from flaxformer_lite.training.optimizers import OptimizerConfig

Count = Annotated[int, Field(ge=1, lt=2**31)]
Names = Annotated[
    tuple[str, ...],
    pydantic.BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value),
]


class Section(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    pass


class TokenizerSettings(Section, frozen=True):
    kind: Literal["sentencepiece", "words", "bytes", "ids"] = "sentencepiece"
    vocab_size: Annotated[int, Field(ge=260, le=2**24)] | None = None
    path: str | None = None
    add: Names = ()

    @property
    def is_learnt(self) -> bool:
        return self.kind in ("sentencepiece", "words") and not self.path


class Train(Section, frozen=True, extra="allow"):
    """What is None here is fitted to the data before a run starts. Other keys are the settings of tasks."""

    steps: Count | None = None
    epochs: Annotated[float, Field(gt=0, le=2**31)] | None = None
    flops: Annotated[float, Field(ge=1e6, le=1e27)] | None = None
    only: Names = ()
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    batch_size: Annotated[int, Field(ge=1, le=2**24)] | None = None
    batch_tokens: Count = 2048
    sequence_length: Count | None = None
    microbatches: Count | None = None
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0
    consistency: Annotated[float, Field(ge=0)] = 0.0
    loss: str | None = None
    callback: str | None = None
    loss_chunk: Count | None = None
    log_every: Count = 10
    checkpoint_every: Count | None = None
    keep_every: Count | None = None
    tensorboard: bool = False
    wandb: str | None = None
    profile: Count | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _with_task_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {name: list(x) if isinstance(x, tuple) else x for name, x in SETTING_DEFAULTS.items()} | values

    @property
    def task_settings(self) -> dict[str, Any]:
        return self.model_extra or {}


class Recipe(Section, frozen=True):
    preset: str | None = None
    init: str | None = None
    task: str | None = None
    reward: str | None = None
    teacher: str | None = None
    data: Data = Data()
    tokenizer: TokenizerSettings = TokenizerSettings()
    model: ModelConfig
    parts: dict[str, str] = {}
    train: Train = Train.model_validate({})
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

FUNCTION_KEYS = (
    "task",
    "reward",
    *(f"parts.{name}" for name in PART_NAMES),
    *("train.loss", "train.callback", "optimizer.function", "data.function", "data.valid_function"),
)
"""Keys whose values name the user's own code, as `module:function`. A task or a reward may be built in."""

PartNames = Annotated[
    str,
    pydantic.BeforeValidator(lambda value: ",".join(map(str, value)) if isinstance(value, list) else value),
]
"""One name, or one for each layer with commas between them."""

KEY_TYPES: dict[str, Any] = {
    "preset": str | None,
    "init": str | None,
    "task": str | None,
    "reward": PartNames | None,
    "teacher": str | None,
    **{f"model.{field.name}": field.type for field in dataclasses.fields(ModelConfig)},
    "model.mixers": Names,
    **{f"parts.{name}": PartNames for name in PART_NAMES},
    **{
        f"{section}.{name}": field.rebuild_annotation()
        for section, kind in SECTIONS.items()
        for name, field in kind.model_fields.items()
    },
    **{f"train.{name}": kind for name, kind in SETTING_TYPES.items()},
}


def checked_settings(settings: Mapping[str, Any], own_types: Mapping[str, Any] | None = None) -> Settings:
    """Convert each value to its key's type, so that `"3e-4"` is a number and `"True"` a truth value.

    `own_types` has the keys of the user's task. Until that is known, keys that a task may have are let pass.
    """
    types = KEY_TYPES | dict(own_types or {})
    if nested := {key: x for key, x in settings.items() if key.startswith("train.variables.")}:
        others = {key: value for key, value in settings.items() if key not in nested}
        settings = others | {"train.variables": unflatten(nested)["train"]["variables"]}
    return {
        key: value if own_types is None and is_task_key(key) else _checked(key, value, types)
        for key, value in settings.items()
    }


def is_task_key(key: str) -> bool:
    return key.startswith("train.") and key.removeprefix("train.") not in Train.model_fields


def _checked(key: str, value: Any, types: Mapping[str, Any]) -> Any:
    if key not in types:
        elsewhere = [known for known in types if known.rpartition(".")[2] == key.rpartition(".")[2]]
        hint = f"Did you mean {' or '.join(elsewhere)}?" if elsewhere else suggestion(key, types)
        raise UserError(f"There is no setting {key!r}. {hint}")
    adapter = pydantic.TypeAdapter(types[key], config=pydantic.ConfigDict(allow_inf_nan=False))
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
    shown = "so large" if isinstance(value, int) and abs(value) > 10**99 else repr(redacted(value))[:200]
    raise UserError(f"{key} cannot be {shown}: {problem}.")


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


Kind = TypeVar("Kind")


def make_recipe(settings: Settings) -> Recipe:
    return _validated(Recipe, unflatten(settings))


def section(kind: type[Kind], settings: Settings) -> Kind:
    """Validate one section alone, where it is needed before the others are known."""
    name = next((name for name, known in SECTIONS.items() if known is kind), "model")
    return _validated(kind, unflatten(settings).get(name, {}))


def _validated(kind: type[Kind], values: dict[str, Any]) -> Kind:
    try:
        return pydantic.TypeAdapter(kind).validate_python(values)
    except pydantic.ValidationError as error:
        raise UserError(first_problem(error)) from error


def model_settings(config: ModelConfig) -> Settings:
    fields = {f"model.{name}": value for name, value in dataclasses.asdict(config).items()}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in fields.items()}
