"""What may change when a run resumes, and what makes it another run."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.model.config import EXECUTION_FIELDS
from flaxformer_lite.recipes.request import Request, own_code
from flaxformer_lite.recipes.schema import FUNCTION_KEYS, Recipe, make_recipe
from flaxformer_lite.recipes.secrets import with_addresses_given
from flaxformer_lite.storage.directory import RunConfig, RunDirectory
from flaxformer_lite.storage.functions import arguments_fingerprint, code_fingerprint, names_of
from flaxformer_lite.tasks.combined import all_settings
from flaxformer_lite.tasks.distillation import TEACHER
from flaxformer_lite.tasks.facts import Settings
from flaxformer_lite.tasks.task import Task, overrides

EXECUTION_KEYS = tuple(f"model.{field}" for field in EXECUTION_FIELDS)
_FIXED = (
    "model.",
    "tokenizer.kind",
    "tokenizer.vocab_size",
    "tokenizer.add",
    "train.only",
    "train.group_size",
    "train.variables",
    "train.language",
    "lora.",
    "preset",
    "train.seed",
    "optimizer.kind",
    "data.prefix",
)
"""These keys and the user's functions define a run. Anything else may change when it resumes."""
LENGTH_KEYS = ("train.steps", "train.epochs", "train.flops")
BOOKKEEPING = (
    "train.log_every", "train.checkpoint_every", "train.keep_every", "train.tensorboard", "train.wandb",
    "train.profile", "train.microbatches", "train.loss_chunk",
)  # fmt: skip


def resumed_settings(
    request: Request, stored: RunConfig, run: RunDirectory
) -> tuple[Settings, dict[str, str]]:
    """Lay the request over the run's own settings, so that a later release's defaults cannot change it.

    Also return a notice for each key that changes.
    """
    if not stored.text:
        raise UserError(
            f"{run.name} is a saved model. To train it, pass it as {argument('init')}, with a new "
            f"{argument('out')}."
        )
    before, given = make_recipe(stored.settings).settings() | {"train.callback": None}, request.settings
    given = {key: x for key, x in given.items() if (key, x) != ("lora.dtype", "auto")}
    rate, adam_rate = "optimizer.learning_rate", "optimizer.adam_learning_rate"
    if given.get(rate, math.inf) < (before[adam_rate] or 0) <= (before[rate] or 0):
        given = {adam_rate: given[rate]} | given  # Whoever lowers the rate means no part to learn faster.
    for key in given.keys() & {"init", "teacher"}:
        is_checked_later = key == TEACHER and given[key] and f"frozen.{TEACHER}" in stored.start.fingerprints
        if not is_checked_later and not _same_model(Path(given[key] or ""), Path(before[key] or "")):
            raise another_run(run, f"{key} is {before[key]} there and {given[key]} here")
    changed = [key for key, value in given.items() if value != before.get(key) and key not in FUNCTION_KEYS]
    refused = [key for key in changed if key.startswith(_FIXED) and key not in EXECUTION_KEYS]
    notices: dict[str, str] = {}
    for key in FUNCTION_KEYS:
        if not _same_function(key, own_code(key, before.get(key)), request, stored, notices):
            refused.append(key)
    if not request.task and before["task"] and given.get("task") not in (None, before["task"]):
        refused = list(dict.fromkeys([*refused, "task"]))
    if "reward" not in request.functions and given.get("reward", before["reward"]) != before["reward"]:
        refused = list(dict.fromkeys([*refused, "reward"]))
    if refused:
        raise another_run(
            run,
            "; ".join(f"{key} is {before.get(key)} there and {given.get(key)} here" for key in refused[:4]),
        )
    if given.get("train.kl") and not before["train.kl"] and not (run.path / "base").exists():
        raise UserError(
            f"{run.name} did not keep the model that it started from, which train.kl compares with. "
            f"Pass the run as {argument('init')} to a new one."
        )
    for key in changed:
        if key.startswith(("train.", "optimizer.", "data.weights")):
            effect = ", and the learning rate follows the new total" if key in LENGTH_KEYS else ""
            notices[key] = (
                f"{key} was {before.get(key)} in this run; from here on it is {given[key]}{effect}."
            )
    # The task's own attributes count as given only if they are not the ones that it had.
    own = {
        k: x
        for k, x in request.own_settings.items()
        if stored.task_defaults.get(k.removeprefix("train."), ...) != x
    }
    return with_addresses_given(before | own, given, run), notices


def _same_function(
    key: str, name: str | None, request: Request, stored: RunConfig, notices: dict[str, str]
) -> bool:
    """Code is never imported from a run directory, so each function must be given again."""
    if key == "train.callback" or (name is None and key not in request.functions):
        return True
    if name is None or key not in request.functions:
        return False
    function = request.functions[key]
    same_name = name in (request.settings[key], *names_of(function))
    if stored.code.get(key) != code_fingerprint(function):
        if same_name and key in stored.code:
            notices[key] = f"The code of {key} ({name}) has changed since this run began."
        return same_name
    if has_other_arguments(key, function, stored):
        notices[key] = (
            f"{key} was {name} in this run. From here on it is another function, or has other arguments, "
            "unless only its library has changed."
        )
    return True


def has_other_arguments(key: str, function: Any, stored: RunConfig) -> bool:
    return key in stored.arguments and stored.arguments[key] != arguments_fingerprint(function)


def rescales_validation(recipe: Recipe, task: Task, request: Request, stored: RunConfig) -> bool:
    """Say whether the validation loss will measure something else than it did."""
    before, now = make_recipe(stored.settings).settings(), recipe.settings()
    for settings in (before, now):
        weights = settings["data.weights"]
        settings["data.weights"] = [round(weight / sum(weights), 9) for weight in weights]
    names = all_settings(task) if task.validation_keys is None else task.validation_keys
    names = [
        name for name in names if f"train.{name}" not in request.own_settings or name in stored.task_defaults
    ]
    keys = ["data.weights", "train.sequence_length", *(f"train.{name}" for name in names)]
    keys += ["train.batch_size"] * overrides(task, "encode")
    scored = {"task", "reward", "data.valid_function" if recipe.data.valid_function else "data.function"}
    return any(before.get(key) != now.get(key) for key in keys) or any(
        stored.code[key] != code_fingerprint(request.functions[key]) for key in scored & stored.code.keys()
    )


def _same_model(given: Path, stored: Path) -> bool:
    """Say whether the name or folder is the stored one, or a folder of that name which has been moved."""
    if given.exists() and not stored.exists():
        return given.name == stored.name
    return given.resolve() == stored.resolve()


def check_has_steps_left(changes: Mapping[str, str], run: RunDirectory, step: int, steps: int) -> None:
    """Refuse changes to a finished run, which would return its old model as if they had been made."""
    idle = [key for key in changes if key not in BOOKKEEPING and not (key in LENGTH_KEYS and steps == step)]
    if idle:
        raise UserError(
            f"{run.name} has already trained for {step:,} steps, so a change to {idle[0]} would do nothing. "
            f"To train anew, choose another {argument('out')}. To go on with the change, raise train.steps."
        )


def another_run(run: RunDirectory, difference: str) -> UserError:
    return UserError(f"{run.name} holds a different run: {difference}. Choose another {argument('out')}.")
