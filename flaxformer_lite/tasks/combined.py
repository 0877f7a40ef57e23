"""One task's loss on the rows that other tasks make.

This is how a teacher, or a user's task without `fields`, learns from text, conversations or pairs, and how
a mixture has a task for each source.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from flaxformer_lite.data.batches import Rows
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.kinds import BATCHES, CONVERSATIONS, IDS, TEXT
from flaxformer_lite.data.settings import Data
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.inference.model import Model
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.tasks.facts import Facts, RowShape, Scoring, Settings
from flaxformer_lite.tasks.predictions import validates_examples
from flaxformer_lite.tasks.scoring import mean_loss_and_metrics
from flaxformer_lite.tasks.settings import loss_keys_of, settings_of, with_settings
from flaxformer_lite.tasks.task import Task, overrides
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

_OF_THE_LEARNER = (
    "specs",
    "frozen",
    "batch",
    "encode",
    "loss",
    "passes",
    "generates",
    "needs",
    "method_lines",
)
_OF_THE_SOURCE_TASK = ("name", "sequences", "next_command", "blank_rows", "examples_in", "closing_prompts")
_OF_EITHER = ("special_tokens", "default_steps")
_OF_THE_SCORER = (
    "metrics", "predict", "aggregate", "breakdown", "validated_metrics", "validated_examples",
)  # fmt: skip


class Combined(Task):
    def __init__(self, learner: Task, source_tasks: Sequence[Task], sources: Sequence[str]) -> None:
        """Take the task of each source, and in `sources` the kind of data that each was chosen for."""
        self.learner, self.source_tasks, self.sources = learner, source_tasks, sources
        first = source_tasks[0]
        vars(self).update({name: getattr(learner, name) for name in _OF_THE_LEARNER})
        vars(self).update({name: getattr(first, name) for name in _OF_THE_SOURCE_TASK})
        vars(self).update(
            {name: getattr(learner if overrides(learner, name) else first, name) for name in _OF_EITHER}
        )
        scorer = learner if validates_examples(learner) else first
        vars(self).update({name: getattr(scorer, name) for name in _OF_THE_SCORER})
        if overrides(first, "predict") and not overrides(learner, "predict"):
            vars(self).update(evaluation_options=("window", *first.evaluation_options))
        vars(self).update(loss_keys=loss_keys_of(learner), validation_keys=learner.validation_keys)

    def suggest(self, facts: Facts) -> Settings:
        own = self.learner.suggest(facts) if overrides(self.learner, "suggest") else {}
        return self.source_tasks[0].suggest(facts) | own

    def check_model(self, config: ModelConfig, dataset: Dataset) -> None:
        self._source_task(dataset).check_model(config, dataset)

    def prepare_tokenizer(self, tokenizer: Tokenizer, data: Data, datasets: Sequence[Dataset]) -> Tokenizer:
        for source_task in self.source_tasks:
            tokenizer = source_task.prepare_tokenizer(tokenizer, data, datasets)
        return tokenizer

    def prepared(self, datasets: Sequence[Dataset], shape: RowShape) -> Task:
        *source_tasks, learner = (task.prepared(datasets, shape) for task in members(self))
        return Combined(learner, source_tasks, self.sources)

    def rows(self, dataset: Dataset, shape: RowShape) -> Rows:
        return self._source_task(dataset).rows(dataset, shape)

    def evaluate(self, model: Model, dataset: Dataset, shape: RowShape, options: Scoring) -> dict[str, Any]:
        return mean_loss_and_metrics(self, model, dataset, shape, options)

    def _source_task(self, dataset: Dataset) -> Task:
        return self.source_tasks[self.sources.index(dataset.kind.name)]


def members(task: Task) -> Sequence[Task]:
    return (*task.source_tasks, task.learner) if isinstance(task, Combined) else (task,)


def predictor(task: Task, dataset: Dataset, config: ModelConfig) -> Task | None:
    """Return the task that makes predictions for this data, if there is one."""
    candidates = (task.learner, task._source_task(dataset)) if isinstance(task, Combined) else (task,)
    if config.layers and not config.predicts_next_token:  # The task that read the data would sample from it.
        candidates = candidates[:1]
    return next((each for each in candidates if overrides(each, "predict")), None)


def source_task_names(task: Task, sources: int) -> list[str]:
    """Name the built-in task that reads each source."""
    return (
        [each.name for each in task.source_tasks]
        if isinstance(task, Combined)
        else [type(task).name] * sources
    )


def all_settings(task: Task) -> dict[str, Any]:
    return {name: value for member in members(task) for name, value in settings_of(member).items()}


def configured(task: Task, values: Mapping[str, Any]) -> Task:
    """Give a task, and any that it combines, their settings from a recipe's `train` section."""
    if not isinstance(task, Combined):
        return with_settings(task, values)
    source_tasks = [with_settings(source_task, values) for source_task in task.source_tasks]
    return Combined(with_settings(task.learner, values), source_tasks, task.sources)


def check_visibility(task: Task, config: ModelConfig, dataset: Dataset, *, trains: bool = False) -> None:
    """Refuse next-token targets for a model that may see them, and a prefix in data with no one prompt."""
    learner = members(task)[-1]
    is_own = not type(learner).__module__.startswith(f"{__package__}.")
    makes_targets = is_own and any(overrides(learner, name) for name in ("example", "batch", "loss"))
    if (
        trains
        and config.visibility == "prefix"
        and not makes_targets
        and dataset.kind in (TEXT, IDS, CONVERSATIONS)
    ):
        raise UserError(
            f"model.visibility=prefix needs one prompt in each example, and {dataset.name} holds "
            f"{dataset.kind.name}. Give prompts and completions, or a task that makes its own masks."
        )
    if config.layers and not (config.predicts_next_token or makes_targets or dataset.kind is BATCHES):
        raise UserError(
            f"With model.visibility={config.visibility} a token may see the next one, so predicting that "
            f"would mean nothing. Give {argument('task')} a task that makes its own targets, or change that "
            "setting."
        )
