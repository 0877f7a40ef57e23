"""Refusing a recipe whose settings do not go together."""

from collections.abc import Sequence

from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.errors import UserError, argument, suggestion
from flaxformer_lite.inference.editing import EDITABLE_FIELDS
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.recipes.idle_keys import check_model_keys
from flaxformer_lite.recipes.resuming import EXECUTION_KEYS
from flaxformer_lite.recipes.schema import Recipe, model_settings, section
from flaxformer_lite.tasks.combined import check_visibility, members
from flaxformer_lite.tasks.facts import Settings
from flaxformer_lite.tasks.settings import COLDEST, Temperature, loss_keys_of, setting_types
from flaxformer_lite.tasks.task import START, Task

EDIT_KEYS = ("model.context", "tokenizer.add", *(f"model.{field}" for field in EDITABLE_FIELDS))
_FINE_TUNABLE = (
    *EXECUTION_KEYS,
    "model.dropout",
    "model.attention_dropout",
    "model.balance_weight",
    "model.labels",
    "model.pooling",
    *EDIT_KEYS,
)


def check_changes(given: Settings, base: ModelConfig) -> None:
    """Refuse the settings that may not differ from the model that a run starts from."""
    inherited = model_settings(base)
    for key, value in given.items():
        if key.startswith(("model.", "tokenizer.", "preset")) and key not in _FINE_TUNABLE:  # noqa: SIM102
            if value != inherited.get(key):
                raise UserError(
                    f"{key} cannot be set with {argument('init')}: "
                    f"the model and its tokenizer come from {given['init']}."
                )
    if base.positions == "learned" and given.get("model.context", 0) > base.context:
        raise UserError(f"model.context cannot grow: {given['init']} has learnt {base.context} positions.")


def config_after(given: Settings, base: ModelConfig, name: str) -> tuple[ModelConfig, tuple[str, ...]]:
    """Apply settings to a model that is edited without training. Return its config, and the tokens to add."""
    if others := [key for key in given if key not in EDIT_KEYS]:
        raise UserError(f"{others[0]} cannot be changed in loading. {suggestion(others[0], EDIT_KEYS)}")
    check_changes(given | {"init": name}, base)
    config = section(ModelConfig, model_settings(base) | given) if given else base
    check_model_keys(given, config)
    return config, tuple(given.get("tokenizer.add", ()))


def check_training(recipe: Recipe, task: Task, datasets: Sequence[Dataset]) -> None:
    name, config, train, lora = recipe.task, recipe.model, recipe.train, recipe.lora
    for dataset in datasets:
        task.check_model(config, dataset)
        check_visibility(task, config, dataset, trains=True)
    needs_start = START in task.frozen().values() or "init" in task.needs
    if not recipe.init and (lora.rank or needs_start):
        what = f"The task {name}" if needs_start else "lora.rank"
        raise UserError(f"{what} adapts a trained model, so it needs {argument('init')}.")
    if lora.dtype not in ("auto", "float32") and not lora.rank:
        raise UserError("lora.dtype is for the frozen base of LoRA, so it needs lora.rank.")
    if any(
        kind == Temperature and getattr(each, key) < COLDEST
        for each in members(task)
        for key, kind in setting_types(each).items()
    ):
        raise UserError(
            f"train.temperature must be at least {COLDEST} in training. Only evaluate can be greedy."
        )
    if train.loss and "loss" not in loss_keys_of(task):
        raise UserError(f"A loss of your own takes logits and target tokens, and {name} has its own loss.")
    if train.consistency and "consistency" not in loss_keys_of(task):
        raise UserError(f"train.consistency is for models that predict tokens, not for {name}.")
    if train.consistency and not (config.dropout or config.attention_dropout):
        raise UserError("train.consistency compares two passes with dropout, so it needs model.dropout.")
    if (train.sequence_length or 0) > config.context:
        raise UserError(f"train.sequence_length is more than model.context ({config.context}).")
