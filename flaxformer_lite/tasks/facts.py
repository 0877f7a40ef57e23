"""What a task is told: about the model, the data, the rows, the step, and what it is to score."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from flaxformer_lite.data.batches import Rows
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.settings import Data
from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.model import Model
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.tasks.pictures import FrozenTower
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

Settings = dict[str, Any]
"""Values by dotted key, such as `train.steps`."""


def of_model(**fields: Any) -> Settings:
    return {f"model.{name}": value for name, value in fields.items()}


class Architecture(NamedTuple):
    """As much of the model as is known before the task is. None is undecided."""

    layers: int | None = None
    encoder_layers: int | None = None
    masked_head: bool | None = None
    mel_bins: int | None = None
    vision_layers: int | None = None


@dataclasses.dataclass(frozen=True)
class Facts:
    """What a task's defaults may depend on."""

    data: Sequence[Dataset]
    """The training data of each source. It is empty where a run is only being sized up."""
    size: int
    """The bytes of its text."""
    given: Settings
    """What the user has set, which overrules any suggestion."""
    start: ModelConfig | None
    """The model that is fine-tuned, if any."""
    width: int
    layers: int
    context: int
    """These three are the starting model's or the preset's, or else they suit the size of the data."""
    read_tokenizer: Callable[[], Tokenizer | None] = lambda: None
    """Reads the tokenizer of the starting model, or else the teacher's."""

    @property
    def is_free(self) -> bool:
        """Say whether the task may shape the model, as it may not a preset or a trained one."""
        return self.start is None and not self.given.get("preset")

    @property
    def has_lora(self) -> bool:
        return bool(self.given.get("lora.rank"))


@dataclasses.dataclass(frozen=True)
class Epoch:
    """One pass over the training rows, for choosing a run's length."""

    steps: float
    tokens: int
    parameters: int
    is_tuning: bool


@dataclasses.dataclass(frozen=True)
class RowShape:
    tokenizer: Tokenizer
    config: ModelConfig
    length: int
    """The most tokens that a row may have."""
    setting: str = "model.context"
    """The setting to name if an example is too long."""
    data: Data = dataclasses.field(default_factory=Data)
    tower: FrozenTower | None = None
    """Makes the vectors of pictures before the step. Without it, rows hold their pixels."""


class NoWeightsError(UserError):
    pass


@dataclasses.dataclass(frozen=True)
class Step:
    """This says which step a batch is for. Noise seeded by it and the row's number resumes exactly."""

    number: int
    """This counts updates from 0, or in validation batches."""
    seed: int
    is_training: bool
    updates: int = 0
    """How many the model has had."""
    steps: int = 0
    """How many the run will make."""
    make_model: Callable[[str | None], Model] | None = dataclasses.field(default=None, repr=False)
    samples: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    """In validation, add inputs with the model's outputs here, and a few are shown."""

    @property
    def has_weights(self) -> bool:
        """This is False while a run is only being sized up, or shown."""
        return self.make_model is not None

    @functools.cached_property
    def model(self) -> Model:
        """Return the model as it stands, on the run's own arrays and devices."""
        return self._made(None)

    def frozen(self, name: str) -> Model:
        """Return one of the models that the task's `frozen` named."""
        return self._made(name)

    def _made(self, name: str | None) -> Model:
        if self.make_model is None:
            raise NoWeightsError("This task makes its batches with the model's weights, which are not here.")
        return self.make_model(name)


@dataclasses.dataclass(frozen=True)
class Scoring:
    """The options of `evaluate`."""

    beam: int | None = None
    length_penalty: float | None = None
    prefix: str = ""
    split_sentences: bool | None = None
    exact: bool = False
    tokenized: bool = False
    bleu_tokenizer: str | None = None
    window: int | None = None
    stride: int | None = None
    max_tokens: int | None = None
    seed: int = 0


class Prediction(NamedTuple):
    """This is what a model made of one example. `input`, `reference` and `output` are any JSON values."""

    input: Any
    reference: Any
    output: Any
    scores: Mapping[str, Any]
    """The example's own scores, of which the first ranks it.

    A name that begins with `_` is only for the task's `aggregate`, and may hold an array, such as counts.
    """


class Examples(list[Any]):
    """These are the examples that a task scores, with the `options`. `metrics` also has them as `rows`."""

    def __init__(
        self, examples: Iterable[Any], rows: Rows | None, options: Scoring, *, is_validation: bool = False
    ) -> None:
        super().__init__(examples)
        self.rows, self.options, self.is_validation = rows, options, is_validation
        self.whole, self.first = self, 0
        """For a batch, these are the examples that it was cut from, and its place among them."""

    def batch(self, start: int, stop: int) -> "Examples":
        batch = Examples(self[start:stop], None, self.options, is_validation=self.is_validation)
        batch.whole, batch.first = self, start
        return batch
