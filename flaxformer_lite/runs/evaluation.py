"""Scoring a model on files. What the scores are is the task's business."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.settings import Data
from flaxformer_lite.errors import UserError, argument, check_whole
from flaxformer_lite.inference.model import Model, provenance_of
from flaxformer_lite.recipes.request import Request, own_code
from flaxformer_lite.recipes.schema import Train, model_settings, section
from flaxformer_lite.tasks import task_for, task_named
from flaxformer_lite.tasks.contrastive import Contrastive
from flaxformer_lite.tasks.data_task import DataTask, Scoring, Settings
from flaxformer_lite.tasks.distillation import OnPolicyDistillation
from flaxformer_lite.tasks.masked import Masked
from flaxformer_lite.tasks.policy_gradient import PolicyGradient
from flaxformer_lite.tasks.spans import Spans, SpanSettings

logger = logging.getLogger(__name__)

_SAMPLING_KEYS = tuple(f"train.{name}" for name in (*PolicyGradient.scoring_keys, "group_size", "seed"))


def evaluate_on(model: Model, request: Request, scoring: Scoring) -> dict[str, Any]:
    named, settings = _named(model, request)
    own: Sequence[str] = _SAMPLING_KEYS if isinstance(named, PolicyGradient) else ()
    if isinstance(named, Masked | Spans):
        own = [f"train.{name}" for name in type(named.settings).model_fields]
    usable = {"task", "reward", *own}
    for key in request.settings:
        if key not in usable and (not key.startswith("data.") or key.endswith("function")):
            raise UserError(
                f"Evaluating takes only the settings that say how to read and score files, and not {key}."
            )
    if scoring.window is not None:
        check_whole("window", scoring.window, 1, model.config.context)
    labels, reader = (named.reads_labels, named.data_reader) if named else (not model.config.layers, None)
    data = Dataset(section(Data, request.settings), request.records, labels=labels, reader=reader)
    if (text := data.text()) is None:
        raise UserError(
            f"Give the text to score: {argument('data')}, or {argument('source')} and {argument('target')}."
        )
    if named and request.settings.get("task"):
        named.check_reads(text)
    task = named if named and isinstance(text, named.reads) else task_for(text, model_settings(model.config))
    task.check(model.config, text)
    for name, value in vars(scoring).items():
        if name not in task.options and value != getattr(Scoring(), name):
            logger.warning(f"The option {name} has no effect on the task {task.name}.")
    return task.evaluate(model, text, dataclasses.replace(scoring, seed=settings.get("train.seed", 0)))


def _named(model: Model, request: Request) -> tuple[DataTask | None, Settings]:
    """The task that was asked for, or else one that the data would not reveal but the model does."""
    name, config = request.settings.get("task"), model.config
    if name in (None, PolicyGradient.name) and (found := _rewarded(model, request))[0]:
        return found
    if (
        request.task
        or name in (PolicyGradient.name, OnPolicyDistillation.name)
        or request.settings.get("reward")
    ):
        raise UserError(
            f"Evaluating cannot use the task {name} here. A reward goes alone, as {argument('reward')}."
        )
    trained, keys = provenance_of(model).task, provenance_of(model).train
    if not (config.layers or config.labels or config.patch_size):
        name = name or (Masked.name if config.masked_head else Contrastive.name)
    if not (name := name or (trained if trained == Spans.name else None)):
        return None, {}
    settings = {
        f"train.{key}": keys[key] for key in SpanSettings.model_fields if key in keys
    } | request.settings
    return task_named(name).configured(section(Train, settings)), settings


def _rewarded(model: Model, request: Request) -> tuple[PolicyGradient | None, Settings]:
    """A model that a reward trained samples as it did then. A built-in reward need not be named again."""
    name, trained = provenance_of(model).reward, provenance_of(model).train
    settings = {"train.max_tokens": max(1, min(256, model.config.context // 2))}
    settings |= {key: trained[key[6:]] for key in _SAMPLING_KEYS if key[6:] in trained}
    if "reward" not in request.settings and name and own_code("reward", name):
        logger.warning(
            f"This model was trained by {name}. To score it by that, pass it as {argument('reward')}."
        )
        name = None
    if name and "reward" not in request.settings:
        logger.info(
            f"It is scored by its own reward, {name}. For its loss, name a task with the option task."
        )
    if not (given := request.rewards(request.settings.get("reward", name))):
        return None, {}
    if request.settings.get("reward", name) != provenance_of(model).reward:
        settings.pop("train.reward_weights", None)
    settings |= request.settings
    return PolicyGradient(given).configured(section(Train, settings)), settings
