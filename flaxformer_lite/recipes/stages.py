"""The stages in which a recipe is resolved. Each is settled once, from those before it."""

import dataclasses
from collections.abc import Mapping

from flaxformer_lite.data.batches import Rows
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.text import Text
from flaxformer_lite.inference.stored import StoredModel
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.recipes.request import Request
from flaxformer_lite.recipes.schema import Recipe, TokenizerSettings, Train
from flaxformer_lite.storage.directory import RunConfig, RunDirectory, Start
from flaxformer_lite.tasks.data_task import DataTask, Settings
from flaxformer_lite.tasks.task import Task
from flaxformer_lite.tokenizing.tokenizer import Tokenizer
from flaxformer_lite.training.costs import Workload
from flaxformer_lite.training.optimizers import OptimizerConfig
from flaxformer_lite.training.tuning import Tuning


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a run comes from: its own checkpoints (`stored`), another model, or nothing."""

    request: Request
    run: RunDirectory | None
    stored: RunConfig | None
    start_from: StoredModel | None
    began_in_format: int
    asked: Settings
    """The request's settings, over those that were stored."""
    shape: Settings
    """These are `asked`, laid over the settings of the preset or of the starting model."""
    reader: DataTask | None
    """What reads the data, if that is not left to be detected."""
    teacher: StoredModel | None


@dataclasses.dataclass(frozen=True)
class DataStage:
    settings: Data
    splits: list[tuple[Text, Text]]
    """Training and validation text: of each source that has a weight, or else of all. Empty if not read."""

    @property
    def texts(self) -> list[Text]:
        return [train for train, _ in self.splits]

    @property
    def fingerprints(self) -> dict[str, str]:
        sides = enumerate(("training", "validation"))
        return {name: " ".join(split[side].fingerprint for split in self.splits) for side, name in sides}


@dataclasses.dataclass(frozen=True)
class TaskStage:
    name: str
    task: Task
    readers: list[DataTask]
    """For each source, what lays it out in rows. A built-in task reads for itself."""
    frozen: Mapping[str, StoredModel | None]
    """None is the model that the run started from."""
    settings: Settings
    """What was asked for, over the defaults that suit this task and this data."""


@dataclasses.dataclass(frozen=True)
class ModelStage:
    config: ModelConfig
    tokenizer_settings: TokenizerSettings
    tokenizer: Tokenizer | None
    tuning: Tuning
    workload: Workload
    row_shards: int
    start_from: StoredModel | None
    """The starting model already has its edits."""
    start: Start


@dataclasses.dataclass(frozen=True)
class Schedule:
    rows: Rows
    validation: list[tuple[Text, Rows]]
    train: Train
    optimizer: OptimizerConfig


@dataclasses.dataclass(frozen=True)
class Resolved:
    """This is all that a run needs. If the data was not read, the rows are blank and nothing validates."""

    recipe: Recipe
    request: Request
    task: Task
    reader: DataTask
    frozen: Mapping[str, StoredModel | None]
    workload: Workload
    tokenizer: Tokenizer | None
    data: DataStage
    train_rows: Rows
    validation: list[tuple[Text, Rows]]
    """One for each source that has a weight, or else one."""
    tuning: Tuning
    start_from: StoredModel | None
    start: Start
    stored: RunConfig | None
    """What the run's directory held, if it resumes."""
    began_in_format: int
