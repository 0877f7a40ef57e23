"""What is being learnt."""

import dataclasses
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flaxformer_lite.data.batches import Arrays
from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.model import Model
from flaxformer_lite.layers.parameters import Specs
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.tokenizing.tokenizer import Tokenizer
from flaxformer_lite.training.loss import Batch
from flaxformer_lite.training.network import Network, next_token_loss

START = "init"
"""Among a task's frozen models, the one that the run started from."""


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

    @property
    def has_weights(self) -> bool:
        """False while a run is only being sized up, or shown."""
        return self.make_model is not None

    @functools.cached_property
    def model(self) -> Model:
        """The model as it stands, on the run's own arrays and devices."""
        return self._made(None)

    def frozen(self, name: str) -> Model:
        """One of those that the task's `frozen` named."""
        return self._made(name)

    def _made(self, name: str | None) -> Model:
        if self.make_model is None:
            raise NoWeightsError("This task makes its batches with the model's weights, which are not here.")
        return self.make_model(name)


class Task:
    """Subclass it, and override whatever differs from predicting the next token.

    Unless it names `fields`, its data is read as it would be without it: as running text, conversations,
    pairs or a function's batches. Its settings are ordinary attributes.
    """

    fields: Sequence[str] = ()
    """The fields of each record that `example` is given."""
    defaults: Mapping[str, Any] = types.MappingProxyType({})
    """Values for recipe keys that the user leaves unsaid."""
    passes = 1
    """How often the loss runs each model on a row, for counting memory and FLOPs."""

    def example(self, record: dict[str, Any], tokenizer: Tokenizer) -> Mapping[str, Any]:
        """One row, from a record's `fields`: numbers, and lists that are padded with zeros."""
        raise UserError(f"{type(self).__name__} names fields, so it needs an example(record, tokenizer).")

    def specs(self, config: ModelConfig) -> Specs:
        """Parameters of its own, which train beside the model's. The loss finds them in `model.own`."""
        return {}

    def frozen(self) -> Mapping[str, Any]:
        """Other models that the loss runs, by name: a `Model`, what `load` takes, or "init"."""
        return {}

    def batch(self, batch: Arrays, step: Step) -> Arrays:
        """Add to the next batch, or change it, in NumPy. `batch["rows"]` numbers this process's rows."""
        return batch

    def encode(self, model: Network, batch: Batch) -> Batch:
        """For a loss in which rows meet each other: arrays for each row, computed wherever the row is.

        `loss` is then given the whole batch with these added, however it was split over devices and
        microbatches, and may return one number.
        """
        return {}

    def loss(self, model: Network, batch: Batch) -> Any:
        """A loss for each of the batch's `weights`, and perhaps a dict of metrics of the same shape.

        Training descends Σ weight · loss / Σ weight. A metric named "loss" is logged in place of it.
        """
        return next_token_loss(model, batch)

    def _definition(self) -> tuple[Any, ...]:
        """Return the task's code and settings, for the fingerprint that a run keeps."""
        classes = [kind for kind in type(self).__mro__ if kind not in Task.__mro__]
        members = [item for kind in classes for item in vars(kind).items() if not item[0].startswith("__")]
        return tuple(
            (name, repr(value) if isinstance(value, list | dict) else value)
            for name, value in (*members, *sorted(vars(self).items()))
        )


def overrides(task: Task, method: str) -> bool:
    return getattr(type(task), method) is not getattr(Task, method)
