"""The one place where a task is chosen: by its name, by the arguments, or by the data and the model."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

from flaxformer_lite.data import kinds
from flaxformer_lite.data.conversations import ONLY_CHAT
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.kinds import Kind
from flaxformer_lite.data.survey.context import Wanted
from flaxformer_lite.errors import UserError, argument, suggestion
from flaxformer_lite.inference.model import Model, provenance_of
from flaxformer_lite.tasks import TASKS
from flaxformer_lite.tasks.chat import Chat
from flaxformer_lite.tasks.combined import Combined
from flaxformer_lite.tasks.contrastive import Contrastive
from flaxformer_lite.tasks.distillation import Distillation
from flaxformer_lite.tasks.facts import Architecture
from flaxformer_lite.tasks.masked import Masked
from flaxformer_lite.tasks.own_batches import OwnBatches
from flaxformer_lite.tasks.policy_gradient import PolicyGradient
from flaxformer_lite.tasks.rewards import columns_wanted
from flaxformer_lite.tasks.tagging import Tagging
from flaxformer_lite.tasks.task import Task
from flaxformer_lite.tasks.transcription import Transcription
from flaxformer_lite.tokenizing.chat import undeclared_ends
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Choice:
    """All that bears on the task, besides the data."""

    model: Architecture = dataclasses.field(default_factory=Architecture)
    name: str | None = None
    """The built-in task that was asked for."""
    own: Task | None = None
    rewards: Sequence[Any] = ()
    has_teacher: bool = False
    began_with: Sequence[str] = ()
    """In a run that resumes, the task that read each source."""
    is_presumed: bool = False
    """Whether `name` only follows from the model, so that other data may overrule it."""
    read_tokenizer: Callable[[], Tokenizer] | None = None
    """Gives the tokenizer of a model that is trained already."""
    load_model: Callable[[], Model] | None = None
    """Reads the model that a run starts from."""

    def __post_init__(self) -> None:
        # A reward and a teacher each bring the loss, as a task of the user's does.
        given = [
            key for key, x in dict(reward=self.rewards, teacher=self.has_teacher, task=self.own).items() if x
        ]
        if len(given) > 1:
            raise UserError(
                f"{argument(given[0])} and {argument(given[1])} each bring a loss. Give one of them."
            )
        if self.name is not None and self.name not in TASKS:
            raise UserError(
                f"There is no task {self.name!r}. {suggestion(self.name, TASKS)} Your own is named "
                "module:Class."
            )
        needs = TASKS[self.name].needs if self.name else ()
        if missing := [key for key in ("reward", "teacher") if key in needs and key not in given]:
            raise UserError(f"The task {self.name} needs {argument(missing[0])}.")
        if self.rewards and self.name and "reward" not in needs:
            raise UserError(
                f"The task {self.name} has no use for {argument('reward')}. Leave out one of them."
            )

    @classmethod
    def for_scoring(
        cls, model: Model, name: str | None, own: Task | None, rewards: Sequence[Any]
    ) -> "Choice":
        """Presume the task that made a model, wherever it can read the data."""
        config, made = model.config, provenance_of(model)
        shape = Architecture(*(getattr(config, field) for field in Architecture._fields))
        if made.reward and not (rewards or own) and name in (None, PolicyGradient.name):
            if ":" in made.reward:
                logger.warning(
                    f"This model was trained by {made.reward}. To score it by that, pass it as reward."
                )
            else:
                logger.info(f"It is scored by its own reward, {made.reward}. For its loss, name a task.")
                rewards = made.reward.split(",")
        if made.task == Task.name and not (name or own):
            logger.warning(
                f"This model was trained by a task of your own. To score it by that, pass {argument('task')}."
            )
        if name or own or rewards:
            return cls(shape, name, own, rewards)
        if not (config.layers or config.labels or config.patch_size):
            name = Masked.name if config.masked_head else Contrastive.name
        elif config.tags_tokens:
            name = Tagging.name
        elif made.task in TASKS and not {"reward", "teacher"}.intersection(TASKS[made.task].needs):
            name = made.task
        return cls(shape, name, is_presumed=True, read_tokenizer=lambda: model.tokenizer)

    def wanted(self) -> Wanted:
        """Say how the survey should read data that could be read in several ways."""
        return dataclasses.replace(self._wanted(), media=bool(self.model.vision_layers))

    def _wanted(self) -> Wanted:
        if self.own and self.own.fields:
            return Wanted(fields=tuple(self.own.fields))
        if named := self._named(0):
            return Wanted(named.reads, extra_fields=columns_wanted(self.rewards))
        if self.model.mel_bins:
            return Wanted([kinds.SPEECH])
        if self.model.layers == 0:
            return Wanted([kinds.LABELS])
        preferred = [kinds.PAIRS] if self.model.encoder_layers else []
        return Wanted([*preferred, kinds.PROMPTS, kinds.TEXT] if self.has_teacher else preferred)

    def task_for(self, datasets: Sequence[Dataset], likely: Kind | None = None) -> Task:
        """Choose the task for the training data of each source, or without data for the `likely` kind."""
        source_tasks = [self._source_task(index, dataset) for index, dataset in enumerate(datasets)]
        source_tasks = source_tasks or [self._named(0) or detected(likely, self.model)]
        source_tasks = [
            dataclasses.replace(x, load_model=self.load_model) if isinstance(x, Transcription) else x
            for x in source_tasks
        ]
        first, sources = source_tasks[0], [dataset.kind.name for dataset in datasets]
        for source_task, dataset in zip(source_tasks[1:], datasets[1:], strict=True):
            if type(source_task) is not type(first) and not (
                source_task.predicts_tokens and first.predicts_tokens
            ):
                raise UserError(
                    f"{dataset.name} is for {source_task.name} and {datasets[0].name} for {first.name}. "
                    "They cannot be mixed."
                )
        learner = self.own or first
        if self.has_teacher and "teacher" not in first.needs:
            if not first.predicts_tokens:
                raise UserError(
                    f"A teacher helps to predict tokens, and this data is for the task {first.name}."
                )
            if shown := [dataset.name for dataset in datasets if dataset.has_media]:
                raise UserError(f"{shown[0]} holds pictures, which a teacher is not shown. Leave one out.")
            learner = Distillation()
        is_alone = all(type(source_task) is type(learner) for source_task in source_tasks)
        return learner if is_alone else Combined(learner, source_tasks, sources)

    def _named(self, source: int) -> Task | None:
        if self.rewards:
            return PolicyGradient(given=tuple(self.rewards))
        if self.own and self.own.fields:
            return self.own
        if self.began_with:
            return TASKS.get(self.began_with[source]) if source < len(self.began_with) else None
        return TASKS[self.name] if self.name else None

    def _source_task(self, source: int, dataset: Dataset) -> Task:
        kind, named = dataset.kind, self._named(source)
        if self.own and kind is kinds.BATCHES:
            return OwnBatches(has_own_fields=True)
        if named and (named is self.own or kind in named.reads):
            return named
        if named and source == 0 and not self.is_presumed:
            if dataset.has_media and kind is kinds.CONVERSATIONS:
                raise UserError(f"{dataset.name} holds pictures, and the task is {named.name}. {ONLY_CHAT}")
            raise UserError(
                f"The task {named.name} cannot learn from {dataset.name}, which holds {kind.name}. "
                f"Leave out {argument('task')}, or name the fields to read with --columns (data.columns)."
            )
        source_task = detected(kind, self.model)
        if kind is kinds.PAIRS and not self.model.encoder_layers and self._is_chat_model():
            return TASKS[Chat.name]  # It will be prompted through its template, so it must learn through it.
        # A decoder could learn to write the labels out, which is seldom what a table of them is for.
        if kind is kinds.PICTURES and self.model.layers:
            raise UserError(
                f"{dataset.name} holds pictures, and this model is a decoder. A classifier is an encoder "
                "alone: start from one, or size it with model.encoder_layers in place of model.layers."
            )
        is_meant = self.model.encoder_layers or self.began_with or (named and not self.is_presumed)
        if kind is kinds.LABELS and source_task.predicts_tokens and not is_meant:
            raise UserError(
                f"{dataset.name} holds texts with labels, and this model is a decoder. For a classifier, use "
                "an encoder, or size one with model.encoder_layers in place of model.layers. For the decoder "
                f"to write the labels, say {argument('task')} completion. For the texts alone, name their "
                "field with --columns (data.columns)."
            )
        return source_task

    def _is_chat_model(self) -> bool:
        tokenizer = self.read_tokenizer() if self.read_tokenizer and self.model.layers else None
        return tokenizer is not None and bool(tokenizer.chat_template()) and not undeclared_ends(tokenizer)


def detected(kind: Kind | None, model: Architecture) -> Task:
    return next(task for task in TASKS.values() if task.accepts(kind, model))
