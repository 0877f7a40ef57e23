"""Scoring a model on files. What the scores are is the task's business."""

import dataclasses
import logging
from typing import Any

from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.tokens import check_keeps_text
from flaxformer_lite.errors import UserError, argument, check_whole
from flaxformer_lite.inference.model import Model, provenance_of
from flaxformer_lite.recipes.request import Request
from flaxformer_lite.recipes.run_data import read_dataset
from flaxformer_lite.recipes.schema import section
from flaxformer_lite.tasks.choosing import Choice
from flaxformer_lite.tasks.combined import all_settings, configured
from flaxformer_lite.tasks.facts import RowShape, Scoring
from flaxformer_lite.tasks.predictions import summary
from flaxformer_lite.tasks.scoring import examples_of
from flaxformer_lite.tasks.task import Task, overrides

logger = logging.getLogger(__name__)


def evaluate_on(model: Model, request: Request, options: Scoring) -> dict[str, Any]:
    given, config = request.settings, model.config
    name = None if request.task else given.get("task")
    choice = Choice.for_scoring(model, name, request.task, request.rewards(given.get("reward")))
    if options.window is not None:
        check_whole("window", options.window, 1, config.context)
    made = provenance_of(model)
    columns = made.columns if choice.is_presumed or name == made.task else ()
    wanted = dataclasses.replace(
        choice.wanted(), columns=columns, label_names=made.label_names, labels=config.labels
    )
    dataset = read_dataset(request, wanted, ("test", "valid", "train"))
    task = choice.task_for([dataset])
    logger.info(f"Task: {given.get('task') or task.name}")
    settings = _task_settings(task, model, request)
    task = configured(task, settings)
    task.check_model(config, dataset)
    for option, value in vars(options).items():
        if option not in task.evaluation_options and value != getattr(Scoring(), option):
            raise UserError(f"{argument(option)} has no effect on the task {task.name}. Leave it out.")
    data, setting = section(Data, given), "window" if options.window else "model.context"
    options = dataclasses.replace(
        options, seed=settings.get("seed", 0), prefix=options.prefix or data.prefix or "",
        tokenized=options.tokenized or data.tokenized,
    )  # fmt: skip
    check_keeps_text(dataset, model.tokenizer, data.max_left_out)
    shape = RowShape(model.tokenizer, config, options.window or config.context, setting, data)
    task = task.prepared([dataset], shape)
    scores = task.evaluate(model, dataset, shape, options)
    if not overrides(task, "predict"):
        return scores
    return summary(task, list(task.predict(model, examples_of(dataset, None, options)))) | scores


def _task_settings(task: Task, model: Model, request: Request) -> dict[str, Any]:
    """Score with the settings that the model was trained with, unless others are given."""
    keys, made = (
        all_settings(task) if task.evaluation_keys is None else task.evaluation_keys,
        provenance_of(model),
    )
    usable = {"task", "reward", *(f"train.{key}" for key in keys)}
    for key in request.settings:
        if key not in usable and (not key.startswith("data.") or key.endswith("function")):
            raise UserError(
                f"Evaluating takes only the settings that say how to read and score files, and not {key}."
            )
    trained = {key: made.train[key] for key in keys if key in made.train}
    if request.task:  # A task that differs from the run's says so by its own attributes.
        own = {key.removeprefix("train."): x for key, x in request.own_settings.items()}
        trained = {
            key: x
            for key, x in trained.items()
            if key not in own or made.task_defaults.get(key, ...) == own[key]
        }
    if request.settings.get("reward", made.reward) != made.reward:
        trained.pop("reward_weights", None)
    if "max_tokens" in keys and not (request.task or trained.get("max_tokens")):
        trained["max_tokens"] = max(1, min(256, model.config.context // 2))
    return trained | {
        key.removeprefix("train."): x for key, x in request.settings.items() if key.startswith("train.")
    }
