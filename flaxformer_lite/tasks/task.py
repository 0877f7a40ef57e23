"""What is being learnt. The built-in tasks are written on this class, as a user's are."""

import functools
import hashlib
import inspect
import math
import sys
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from flaxformer_lite.data.batches import Arrays, Blank, Rows
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.examples import Columns, Encode, Tokenized
from flaxformer_lite.data.kinds import RECORDS, TWO_TEXTS, Kind
from flaxformer_lite.data.packing import Packed, Padded
from flaxformer_lite.data.settings import Data
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.inference.model import Model
from flaxformer_lite.layers.parameters import Specs
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.tasks.facts import (
    Architecture,
    Epoch,
    Examples,
    Facts,
    Prediction,
    RowShape,
    Scoring,
    Settings,
    Step,
)
from flaxformer_lite.tokenizing.tokenizer import Tokenizer
from flaxformer_lite.training.loss import Batch
from flaxformer_lite.training.network import Network, next_token_loss

START = "init"
"""Among a task's frozen models, the one that the run started from."""


class Task:
    """Subclass it, and override whatever differs from predicting the next token.

    Unless it names `fields`, its data is read as it would be without it: as running text, conversations,
    pairs or a function's batches. Each annotated attribute that holds a number, a text or a truth value is
    also a key of the recipe's `train` section.
    """

    # What it reads, and how that becomes rows.

    fields: Sequence[str] = ()
    """The fields of each record that `example` is given."""
    layout: Literal["padded", "packed"] = "padded"
    """Whether each row holds one example, or as many as fit."""
    name: ClassVar[str] = "own records"
    """What `--task` calls a built-in task."""
    reads: ClassVar[Sequence[Kind]] = (RECORDS,)
    """The kinds of data that a built-in task learns from.

    A file that fits several is read as the earliest. The split keeps equal inputs on one side, as the kind
    defines them, so a task with another input needs a `Kind` of its own.
    """

    def accepts(self, kind: Kind | None, model: Architecture) -> bool:
        """Say whether this is the built-in task for such data, when none is named."""
        return False

    def example(self, record: Any, tokenizer: Tokenizer) -> Columns | Sequence[Columns]:
        """Turn a record into a dict of numbers and lists, or into several such.

        The usual loss takes `tokens`, `targets` and `weights`, as `next_tokens` makes them. By default
        each target has the weight 1 or, without `targets`, the whole example has. The batch also gets
        `segments`, which is 0 at padding. In the packed layout, every list must be as long as `tokens`.

        A task that `reads` a kind of data is given that kind's example, such as a `Pair`.
        """
        raise UserError(f"{type(self).__name__} names fields, so it needs an example(record, tokenizer).")

    def rows(self, dataset: Dataset, shape: RowShape) -> Rows:
        """Tokenize a dataset, and lay it out as the loss takes it."""
        return laid_out(self, dataset, shape, lambda record: self.example(record, shape.tokenizer))

    def blank_rows(self, shape: RowShape) -> Rows:
        """Make rows of the right shape, for sizing up a run whose data is not here."""
        return Blank(shape.length, dict.fromkeys(("tokens", "targets", "weights"), shape.length))

    def special_tokens(self, tokenizer: Tokenizer) -> list[str]:
        """List the special tokens that the task needs and the tokenizer lacks."""
        return []

    def prepare_tokenizer(self, tokenizer: Tokenizer, data: Data, datasets: Sequence[Dataset]) -> Tokenizer:
        """Return the tokenizer that the run trains with and keeps. A resumed run gives no `datasets`."""
        return tokenizer

    def prepared(self, datasets: Sequence[Dataset], shape: RowShape) -> "Task":
        """Return a copy that holds whatever its loss needs to know of the tokenizer and the data."""
        return self

    # Its defaults, and the models that it suits.

    defaults: Mapping[str, Any] = types.MappingProxyType({})
    """Values for recipe keys that the user leaves unsaid."""
    needs: ClassVar[Sequence[str]] = ()
    """The arguments that it cannot do without, of `init`, `reward` and `teacher`."""

    def suggest(self, facts: Facts) -> Settings:
        """Suggest values for recipe keys, where they depend on the data or the model."""
        if facts.start is None:  # A head of the task's own needs a model that is not the identity.
            return {"model.init": "fan_in"} if self.fields and facts.is_free else {}
        context = facts.given.get("model.context", facts.context)  # A longer one is there to be learnt.
        return {"train.sequence_length": context if context > facts.context else min(context, 256)}

    def default_steps(self, epoch: Epoch) -> int:
        """Choose the run's length. A default run makes at least one pass, whatever this gives."""
        if epoch.is_tuning:
            return min(max(math.ceil(3 * epoch.steps), 20), 200)
        # Past 20 tokens for each parameter a larger model would do better, so one pass is then enough.
        return max(math.ceil(min(8, 20 * epoch.parameters / epoch.tokens) * epoch.steps), 100)

    def check_model(self, config: ModelConfig, dataset: Dataset) -> None:
        """Refuse a model that cannot learn this. Only a task that names `fields` knows which it suits."""
        if not self.fields:
            check_has_decoder(config)
        if config.encoder_layers and dataset.kind in TWO_TEXTS:
            raise UserError(f"The task {self.name} needs a decoder alone, and this model has an encoder.")
        if config.encoder_layers and not self.fields:
            raise UserError(
                f"A model with an encoder trains on pairs and is scored on them, and {dataset.name} holds "
                f"none. Use {argument('source')} and {argument('target')} or, for running text, "
                f"{argument('task')} spans."
            )

    # What it minimizes.

    passes = 1
    """How often the loss runs each model on a row, for counting memory and FLOPs."""
    sequences: ClassVar[int] = 1
    """How many sequences of a row's length its logged `tokens` come from."""
    loss_keys: ClassVar[Sequence[str] | None] = None
    """This lists which of the `train` keys `loss`, `label_smoothing` and `consistency` its loss uses.

    By default the usual loss uses all.
    """
    predicts_tokens: ClassVar[bool] = True
    """Whether its loss is on target tokens, so that it can be distilled, or mixed with other such tasks."""
    generates: ClassVar[bool] = False
    """Whether each host samples from the model to make its batches."""

    def specs(self, config: ModelConfig) -> Specs:
        """Declare parameters of its own, which train beside the model's. The loss has them as `model.own`."""
        return {}

    def frozen(self) -> Mapping[str, Any]:
        """Name other models that the loss runs: each a `Model`, what `load` takes, or "init"."""
        return {}

    def batch(self, batch: Arrays, step: Step) -> Arrays:
        """Add to the next batch, or change it, in NumPy. `batch["rows"]` numbers this process's rows."""
        return batch

    def encode(self, model: Network, batch: Batch) -> Batch:
        """Compute arrays for each row, wherever the row is, for a loss in which rows meet each other.

        `loss` is then given the whole batch with these added, however it was split over devices and
        microbatches, and may return one number.
        """
        return {}

    def loss(self, model: Network, batch: Batch) -> Any:
        """Return a loss for each of the batch's `weights`, and perhaps a dict of metrics of the same shape.

        Training descends Σ weight · loss / Σ weight. A metric named "loss" is logged in place of it.
        """
        return next_token_loss(model, batch)

    # How it is scored, and what is said of it.

    validated_metrics: ClassVar[Sequence[str] | None] = None
    """A run logs only these results of `metrics`, and by default every number.

    A task without `metrics` that names some here is validated by its predictions.
    """
    validated_examples: ClassVar[int | None] = None
    """The most examples that each validation scores in that way."""
    predicted_at_once: ClassVar[int | None] = 64
    """The most examples that `predict` is given in one call. With None it gets them all."""
    lower_is_better: ClassVar[Sequence[str]] = ("loss", "cut_off")
    """These scores count errors. In all others, higher is better."""
    validation_keys: ClassVar[Sequence[str] | None] = None
    """A change to one of these settings changes what validation measures. By default any does."""
    evaluation_keys: ClassVar[Sequence[str] | None] = None
    """`evaluate` accepts only these of the task's settings. By default it accepts all."""
    evaluation_options: ClassVar[Sequence[str]] = ("window",)
    next_command: ClassVar[str] = ""
    """The command to suggest when training ends, with {} for the run. Without one, no sample is shown."""

    def metrics(self, model: Model, examples: Examples) -> Mapping[str, Any]:
        """Score a model on held-out examples, at each validation and in `evaluate`."""
        return {}

    def predict(self, model: Model, examples: Examples) -> Iterable[Prediction | None]:
        """Return a `Prediction` for each of a batch of examples, or None for one that the model cannot take.

        `evaluate` scores, writes and compares them, and a tuning run ends with their scores.
        """
        return ()

    def aggregate(self, scores: Mapping[str, np.ndarray]) -> Mapping[str, float]:
        """Score a set of predictions, given each of their `scores` as an array with a row for each.

        By default these are the means. The main score comes first. The bootstrap calls this on resamples.
        """
        known = {name: x[~np.isnan(x)] for name, x in scores.items() if not name.startswith("_")}
        return {name: x.mean() for name, x in known.items() if len(x)}

    def breakdown(self, predictions: Sequence[Prediction]) -> Mapping[str, Any]:
        """Report whatever else the predictions show, such as each label's precision and recall."""
        return {}

    def evaluate(self, model: Model, dataset: Dataset, shape: RowShape, options: Scoring) -> dict[str, Any]:
        """Return what `evaluate` reports beside the predictions' scores: the mean loss, and the `metrics`."""
        from flaxformer_lite.tasks.scoring import mean_loss_and_metrics

        return mean_loss_and_metrics(self, model, dataset, shape, options)

    def examples_in(self, row: Arrays) -> list[Arrays]:
        """Cut a row into its examples, each without padding, for a dry run to show."""

        def example(number: int) -> Arrays:
            cut = {}
            for name, array in row.items():
                side = "source_" if name == "source" else name[: name.rfind("_") + 1]
                segments = row.get(f"{side}segments", row.get("segments"))
                cut[name] = (
                    array[segments == number]
                    if segments is not None and segments.shape == array.shape
                    else array
                )
            return {name: array for name, array in cut.items() if not name.endswith("segments")}

        return [example(n) for n in range(1, int(row["segments"].max() if "segments" in row else 1) + 1)]

    def method_lines(self) -> dict[str, str]:
        """Return lines for the summary with which a run begins, by their titles."""
        return {}

    def verdict(self, best: Mapping[str, Any]) -> str:
        """Word the best checkpoint's result."""
        unit = (
            f" nats per token ({best['bits_per_byte']:.3f} bits per byte)" if "bits_per_byte" in best else ""
        )
        return f"Validation loss {best['valid_loss']:.4f}{unit}"

    def closing_prompts(self, dataset: Dataset) -> list[tuple[str, str]]:
        """Pick a few held-out prompts, with their answers, for `closing_sample`."""
        return []

    def closing_sample(self, model: Model, prompts: Sequence[tuple[str, str]]) -> str:
        """Return what the command shows of the model when training ends."""
        return ""

    def _definition(self) -> tuple[Any, ...]:
        """Return the task's code and settings, for the fingerprint that a run keeps."""
        classes = [kind for kind in type(self).__mro__ if kind not in Task.__mro__]
        members = [item for kind in classes for item in vars(kind).items() if not item[0].startswith("__")]
        return tuple(
            (name, repr(value) if isinstance(value, list | dict) else value)
            for name, value in (*members, *sorted(vars(self).items()))
        )


def overrides(task: Task, method: str) -> bool:
    """Say whether a task has its own version of a method. A setting of the same name is none."""
    found = getattr(task, method)
    return callable(found) and getattr(found, "__func__", found) is not getattr(Task, method)


def laid_out(task: Task, dataset: Dataset, shape: RowShape, encode: Encode, *variant: object) -> Rows:
    """Make rows in the task's layout. `variant` is whatever `encode` depends on, besides the tokenizer."""
    store = tokenized(task, dataset, shape, encode, *variant)
    return (Packed if task.layout == "packed" else Padded)(store, shape.length, shape.setting)


def tokenized(task: Task, dataset: Dataset, shape: RowShape, encode: Encode, *variant: object) -> Tokenized:
    """Tokenize a dataset's examples. A built-in task's are cached by its source, settings and `variant`."""
    module, form = type(task).__module__, None
    if module.startswith(f"{__package__}."):
        settings = {
            name: x for name, x in vars(task).items() if isinstance(x, int | float | str | tuple | dict)
        }
        form = f"{_source_hash(module)} {task.name} {dataset.kind.name} {settings} {variant}"
    return Tokenized(dataset, shape.tokenizer, encode, form)


def check_has_decoder(config: ModelConfig) -> None:
    if not config.layers:
        raise UserError("Training needs a decoder: model.layers must be at least 1.")
    if config.mel_bins:
        raise UserError("This model turns speech into text, so its task is transcription.")


@functools.cache
def _source_hash(module: str) -> str:
    return hashlib.sha256(inspect.getsource(sys.modules[module]).encode()).hexdigest()
