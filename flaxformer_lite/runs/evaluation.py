"""Scoring a model on files. What the scores are is the task's business."""

import contextlib
import dataclasses
import datetime
import heapq
import itertools
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flaxformer_lite.data.dataset import Corpus, Dataset
from flaxformer_lite.data.locations import by_key, list_files
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.tags import OUTSIDE, renamed, split_tag
from flaxformer_lite.data.tokens import check_keeps_text
from flaxformer_lite.errors import UserError, argument, check_whole
from flaxformer_lite.inference.model import Model, decoder_of, provenance_of, with_labels
from flaxformer_lite.recipes.request import Location, Request
from flaxformer_lite.recipes.run_data import read_dataset
from flaxformer_lite.recipes.schema import section
from flaxformer_lite.runs.prediction_files import as_json, prediction_file, prediction_record
from flaxformer_lite.tasks.bootstrap import Difference, compare_predictions, compare_sums
from flaxformer_lite.tasks.choosing import Choice
from flaxformer_lite.tasks.combined import all_settings, check_visibility, configured, predictor
from flaxformer_lite.tasks.facts import Prediction, RowShape, Scoring
from flaxformer_lite.tasks.label_scores import warn_if_no_better
from flaxformer_lite.tasks.pictures import FrozenTower
from flaxformer_lite.tasks.predictions import badness, in_batches, summary
from flaxformer_lite.tasks.scoring import SUMS, examples_of
from flaxformer_lite.tasks.task import Task

logger = logging.getLogger(__name__)


WORST = 3


@dataclasses.dataclass(frozen=True)
class _Scorer:
    """A model, with the task that scores it on a dataset."""

    model: Model
    task: Task
    dataset: Dataset
    shape: RowShape
    options: Scoring
    name: str
    """Where there are two models, this says in messages which one is meant."""

    @property
    def predictor(self) -> Task | None:
        return predictor(self.task, self.dataset, self.model.config)

    def run(self, report: Callable[[str], None]) -> "_Result":
        model, dataset, options = self.model, self.dataset, self.options
        try:
            scores = dict(self.task.evaluate(model, dataset, self.shape, options))
        except UserError as error:
            if not self.name:
                raise
            raise UserError(f"In scoring {self.name}: {error.wording}") from error
        sums, made = scores.pop(SUMS, {}), list[Prediction | None]()
        if task := self.predictor:
            examples = examples_of(dataset, None, options)
            began = shown = time.monotonic()
            for batch in in_batches(task, model, examples, task.predicted_at_once):
                made += batch
                if (now := time.monotonic()) - shown > 5 and (left := len(examples) - len(made)):
                    wait, shown = datetime.timedelta(seconds=round((now - began) / len(made) * left)), now
                    report(f"{len(made):,}/{len(examples):,} {dataset.kind.unit}s, {wait} left")
            scores = {name: x for name, x in summary(task, made).items() if name != "samples"} | scores
        return _Result(scores, made, sums)


class _Result(NamedTuple):
    scores: dict[str, Any]
    predictions: list[Prediction | None]
    sums: dict[str, np.ndarray]


def evaluate_on(
    model: Model,
    request: Request,
    options: Scoring,
    *,
    limit: int | None,
    against: Model | None,
    predictions: Location | None,
    report: Callable[[str], None],
) -> dict[str, Any]:
    """Score a model, compare it with another, and write its predictions. `report` shows the progress."""
    scorers = _scorers([model, *filter(None, [against])], request, options, limit)
    task, dataset = scorers[0].predictor, scorers[0].dataset
    if predictions is not None and task is None:
        raise UserError(
            f"The task {scorers[0].task.name} gives a loss and no predictions, so leave out "
            f"{argument('predictions')}. A task of your own makes them in predict()."
        )
    with contextlib.ExitStack() as stack:
        write = None
        if predictions is not None:
            inputs = by_key(list_files(section(Data, request.settings), request.records)).values()
            write = stack.enter_context(prediction_file(predictions, {each.identity for each in inputs}))
        ours, *others = (scorer.run(report) for scorer in scorers)
        scores = ours.scores | ({"against": _compared(scorers, ours, *others)} if others else {})
        numbers, total = dataset.record_numbers()
        if limit is not None and limit < len(numbers):
            numbers, total = numbers[:limit], numbers[limit - 1]
        if empty := total - len(numbers):
            scores["left_out"] = ours.scores.get("left_out", 0) + empty
        if "confusion" in scores:
            warn_if_no_better(scores["confusion"], dataset.name)
        if write and task:
            places = numbers or range(1, len(ours.predictions) + 1)
            made = {number: each for number, each in zip(places, ours.predictions, strict=True) if each}
            theirs = dict(zip(places, others[0].predictions, strict=False)) if others else {}
            records = {
                number: prediction_record(number, each, theirs.get(number)) for number, each in made.items()
            }
            for record in records.values():
                write(record)
            worst = heapq.nlargest(WORST, made, key=lambda number: badness(task, made[number]))
            scores["worst"] = [json.loads(as_json(records[number])) for number in worst]
    return scores


def _compared(scorers: Sequence[_Scorer], ours: _Result, theirs: _Result) -> dict[str, dict[str, Any]]:
    """Give each difference on the examples that both models scored."""
    found, (first, second) = {}, (scorer.predictor for scorer in scorers)
    if first and second:
        pairs = [(a, b) for a, b in zip(ours.predictions, theirs.predictions, strict=True) if a and b]
        found = compare_predictions((first, second), pairs)
    found |= compare_sums(ours.sums, theirs.sums)
    for name, x in ours.scores.items():  # What a task's `metrics` gives cannot be resampled.
        is_shared = isinstance(x, float) and isinstance(theirs.scores.get(name), float)
        if is_shared and name not in (*found, *ours.sums, *theirs.sums, "perplexity", "majority"):
            found[name] = Difference(x, theirs.scores[name])
    if not found:
        raise UserError(
            "These two models have no score in common: they are scored by other tasks, or per token of other "
            f"tokenizers. Name one {argument('task')} for both, or leave out {argument('against')}."
        )
    return {
        name: dict(
            score=x.score,
            other=x.other,
            difference=x.score - x.other,
            interval=x.interval and list(x.interval),
            examples=x.examples,
        )
        for name, x in found.items()
    }


def _scorers(models: Sequence[Model], request: Request, options: Scoring, limit: int | None) -> list[_Scorer]:
    """Read the data once, as the first of the models that a run made would read it.

    Each model is then scored as it would be alone, except that a reward and its settings hold for both.
    """
    given, lead = request.settings, next((x for x in models if provenance_of(x).task), models[0])
    name, rewards = None if request.task else given.get("task"), request.rewards(given.get("reward"))
    choice, made = Choice.for_scoring(lead, name, request.task, rewards), provenance_of(lead)
    columns = made.columns if choice.is_presumed or name == made.task else ()
    wanted = dataclasses.replace(
        choice.wanted(), columns=columns, label_names=made.label_names, labels=lead.config.labels
    )
    dataset = read_dataset(request, wanted, ("test", "valid", "train"))
    dataset = dataset if limit is None else _limited(dataset, check_whole("limit", limit, 1))
    shared, data = choice.task_for([dataset]), section(Data, given)

    def scorer(model: Model) -> _Scorer:
        task, config = shared, model.config
        if lead.config.labels and not (config.labels or config.layers):
            raise UserError(
                f"{provenance_of(model).name} has no head for labels, so it cannot be compared with a model "
                f"that has. Name another trained one as {argument('against')}."
            )
        if model is not lead and choice.is_presumed:
            with contextlib.suppress(UserError):  # As for a base model, and labels that the run wrote out.
                own = Choice.for_scoring(model, None, None, ()).task_for([dataset])
                task = shared if own.generates else own
        logger.info(f"Task: {given.get('task') or task.name}")
        settings = _task_settings(task, lead if task.generates or request.task else model, request)
        task = configured(task, settings)
        task.check_model(config, dataset)
        check_visibility(task, config, dataset)
        for option, value in vars(options).items():
            if option not in task.evaluation_options and value != getattr(Scoring(), option):
                hint = "Set train.max_tokens." if option in all_settings(task) else "Leave it out."
                raise UserError(f"{argument(option)} has no effect on the task {task.name}. {hint}")
        for option, most in (("window", config.context), ("max_tokens", 2**26)):
            if getattr(options, option) is not None:
                check_whole(option, getattr(options, option), 1, most)
        own_options = dataclasses.replace(
            options, seed=settings.get("seed", 0), prefix=options.prefix or data.prefix or "",
            tokenized=options.tokenized or data.tokenized,
        )  # fmt: skip
        check_keeps_text(dataset, model.tokenizer, data.max_left_out)
        setting = "window" if options.window else "model.context"
        relabelled = _relabelled(model, {**made.label_names, **data.label_names})
        tower = FrozenTower(config, decoder_of(model).params) if config.vision_layers else None
        length = options.window or config.context
        shape = RowShape(model.tokenizer, relabelled.config, length, setting, data, tower)
        shown = provenance_of(model).name if len(models) > 1 else ""
        return _Scorer(relabelled, task.prepared([dataset], shape), dataset, shape, own_options, shown)

    return list(map(scorer, models))


def _relabelled(model: Model, names: Mapping[str, str]) -> Model:
    """Rename a model's labels as the data's were, so that one which has the file's own names still agrees."""
    config, changes = model.config, {old: new for old, new in names.items() if old != new}
    own = {*config.labels, *(split_tag(tag)[1] for tag in config.labels if config.tags_tokens)}
    targets = set(changes.values()) - {"", OUTSIDE}
    # In 1=0,2=1 a name is both old and new. A model that has the new ones is not to be shifted too.
    if targets & changes.keys() and (targets <= own or own & changes.keys() <= targets):
        return model
    labels = tuple(renamed(x, changes) if config.tags_tokens else changes.get(x) or x for x in config.labels)
    return model if labels == config.labels else with_labels(model, labels)


def _limited(dataset: Dataset, limit: int) -> Dataset:
    if isinstance(dataset, Corpus):
        raise UserError(
            f"{argument('limit')} counts examples, and {dataset.name} is running text. Leave it out."
        )
    head = dataclasses.replace(
        dataset, key=f"{dataset.key} first {limit}", read=lambda: itertools.islice(dataset, limit)
    )
    if dataset.label_counts:  # How labels match the model's follows from all of them.
        head.statistics["labels"] = dataset.label_counts
    return head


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
