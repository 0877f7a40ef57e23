"""What the built-in tasks add to `Task`: recognizing their data, laying it out, their defaults and scores."""

import abc
import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import pydantic

from flaxformer_lite.data.batches import Arrays, Blank, Rows
from flaxformer_lite.data.dataset import Reader
from flaxformer_lite.data.packing import Sequences
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.text import Examples, Text
from flaxformer_lite.data.tokens import Encode, example_store
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.inference.model import Model, decoder_of
from flaxformer_lite.inference.scoring import batches_for_scoring, on_network, row_log_probs
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.storage.directory import FORMAT
from flaxformer_lite.tasks.label_scores import Confusion
from flaxformer_lite.tasks.task import Task, overrides
from flaxformer_lite.tokenizing.tokenizer import Tokenizer
from flaxformer_lite.training.objective import Objective

Settings = dict[str, Any]
"""Values by dotted key, such as `train.steps`."""


class Validated(NamedTuple):
    metrics: dict[str, float]
    """Beyond the loss."""
    samples: Sequence[tuple[str, str]] = ()
    """Some inputs, with the model's outputs."""
    confusion: Confusion | None = None


Validator = Callable[[Model], Validated]


@dataclasses.dataclass(frozen=True)
class RowShape:
    tokenizer: Tokenizer
    config: ModelConfig
    length: int
    setting: str = "model.context"
    """What to name if an example is too long."""
    began_in_format: int = FORMAT
    """A run that resumes keeps the tokens that it began with."""

    def sequences(
        self, text: Examples, form: str, encode: Encode, sides: int = 1, *, source: bool = False
    ) -> Sequences:
        store = example_store(text, self.tokenizer, form, encode)
        return Sequences(
            store,
            sides,
            name=text.name,
            unit=text.unit,
            context=self.length,
            setting=self.setting,
            source=source,
        )


@dataclasses.dataclass(frozen=True)
class Scoring:
    """`evaluate`'s options."""

    beam: int | None = None
    length_penalty: float | None = None
    prefix: str = ""
    split_sentences: bool = False
    exact: bool = False
    tokenized: bool = False
    bleu_tokenizer: str | None = None
    window: int | None = None
    stride: int | None = None
    seed: int = 0


class NoSettings(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    pass


class Temperature(NoSettings, frozen=True):
    temperature: Annotated[float, pydantic.Field(ge=1e-3, le=1e3)] = 1.0


class BuiltIn(Task):
    """A task whose settings are keys of the recipe."""

    settings: Any = NoSettings()
    """These are the task's own keys of the recipe's `train` section."""
    loss_keys: tuple[str, ...] = ("loss", "label_smoothing", "consistency")
    """The keys of that section that shape a cross-entropy, as far as its loss heeds them."""
    scoring_keys: tuple[str, ...] | None = None
    """These settings change what validation measures. None means that all of them do."""

    @staticmethod
    def keys_of(task: Task) -> set[str]:
        """Return the task-specific `train` keys that this task uses."""
        if isinstance(task, BuiltIn):
            return {*task.loss_keys, *type(task.settings).model_fields}
        return set() if overrides(task, "loss") else set(BuiltIn.loss_keys)

    def configured(self, train: pydantic.BaseModel) -> Self:
        task, kind = copy.copy(self), type(self.settings)
        task.settings = kind(**{name: getattr(train, name) for name in kind.model_fields})
        return task

    def understood(self) -> dict[str, str]:
        """Lines for the summary with which a run begins, by their titles."""
        return {}


class DataTask(BuiltIn, abc.ABC):
    name: str
    reads: tuple[type[Text], ...]
    """The kinds of data that it can be named for."""
    data_reader: Reader | None = None
    """For records that it reads in a way of its own."""
    reads_labels = False
    """Whether the second of two columns is a label."""
    predicts_tokens = True
    """Whether its loss is on target tokens, so that other such tasks may be mixed in."""
    sequences = 1
    """How many sequences of a row's length its logged `tokens` come from."""
    keeps_beside_preset: tuple[str, ...] = ()
    """These keys of `fitted_defaults` hold even where a preset gives the model's shape."""
    options: tuple[str, ...] = ("window",)
    """The task uses these options of `evaluate`."""
    decay_for_little_data = 0.1
    """Muon's default weight decay, where the data is so small that it is read many times."""

    def accepts(self, text: Text | None, shape: Settings) -> bool:
        """Whether it is the task for this data, when none is named.

        `shape` has as much of the model's settings as is known. Without text, they alone decide.
        """
        return False

    def check_reads(self, text: Text) -> None:
        if not isinstance(text, self.reads):
            holds = (
                f"{text.unit}s" if isinstance(text, Examples) else ("running text" if text.sources else "")
            )
            raise UserError(
                f"The task {self.name} cannot learn from {text.name}, which holds {holds or 'batches'}. "
                f"Leave out {argument('task')}, or name the fields to read with --columns (data.columns)."
            )

    @abc.abstractmethod
    def rows(self, text: Any, shape: RowShape) -> Rows:
        """Tokenize, once, and lay the tokens out as the loss takes them."""

    def blank_rows(self, config: ModelConfig, length: int) -> Rows:
        """Rows of the right shape, for sizing up a run whose data is not here."""
        return Blank(length, dict.fromkeys(("tokens", "targets", "weights"), length))

    def examples_in(self, row: Arrays) -> list[Arrays]:
        """The examples that share a row, each without padding, for a dry run to show."""

        def example(number: int) -> Arrays:
            cut = {}
            for name, array in row.items():
                side = "source_" if name == "source" else name[: name.rfind("_") + 1]
                segments = row.get(f"{side}segments", row.get("segments", np.zeros(0)))
                cut[name] = array[segments == number] if segments.shape == array.shape else array
            return {name: array for name, array in cut.items() if not name.endswith("segments")}

        return [example(number) for number in range(1, int(np.max(row.get("segments", 1))) + 1)]

    def check(self, config: ModelConfig, text: Text) -> None:
        """Refuse a model that cannot learn this."""
        if not config.layers:
            raise UserError("Training needs a decoder: model.layers must be at least 1.")
        if config.mel_bins:
            raise UserError(
                "This model turns speech into text. It can transcribe, but not be trained or scored here."
            )
        if config.encoder_layers:
            raise UserError(
                f"A model with an encoder trains on pairs and is scored on them, and {text.name} holds none. "
                f"Use {argument('source')} and {argument('target')} or, for running text, "
                f"{argument('task')} spans."
            )

    def settings_from_data(
        self, texts: Sequence[Any], start: ModelConfig | None, given: Settings
    ) -> Settings:
        """What the training data settles about the model, which may `start` from a trained one."""
        return {}

    def fitted_defaults(self, given: Settings, fitted: Settings) -> Settings:
        """Changes to the settings `fitted` to the size of the data, for a model trained from scratch."""
        return {}

    def tuning_defaults(self, given: Settings, config: ModelConfig) -> Settings:
        context = given.get("model.context", config.context)  # A longer one is there to be learnt.
        return {"train.sequence_length": context if context > config.context else min(context, 256)}

    def special_tokens(self, tokenizer: Tokenizer) -> list[str]:
        """Return the special tokens that the task needs and the tokenizer lacks."""
        return []

    def prepare_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer

    def default_steps(self, steps_per_epoch: float, tokens: int, parameters: int) -> int:
        # Past 20 tokens for each parameter a larger model would do better, so one pass is then enough.
        return max(math.ceil(min(8, max(1, 20 * parameters / tokens)) * steps_per_epoch), 100)

    def tuning_steps(self, steps_per_epoch: float) -> int:
        return min(max(math.ceil(3 * steps_per_epoch), 20), 200)

    def validator(self, text: Any, rows: Rows, data: Data) -> Validator | None:
        """Make a function for extra validation metrics. It must not read the user's files again."""
        return None

    def held_out_prompts(self, text: Any) -> list[tuple[str, str]]:
        """A few prompts with the answers in the data, for the closing sample."""
        return []

    def evaluate(self, model: Model, text: Any, scoring: Scoring) -> dict[str, Any]:
        length, setting = (
            scoring.window or model.config.context,
            "window" if scoring.window else "model.context",
        )
        return loss_scores(model, self.rows(text, RowShape(model.tokenizer, model.config, length, setting)))

    def verdict(self, best: dict[str, Any]) -> str:
        """What the command says of the best checkpoint."""
        unit = (
            f" nats per token ({best['bits_per_byte']:.3f} bits per byte)" if "bits_per_byte" in best else ""
        )
        return f"Validation loss {best['valid_loss']:.4f}{unit}"

    def closing_sample(self, model: Model, prompts: Sequence[tuple[str, str]]) -> str:
        """What the command shows when training ends."""
        return model.generate([""], max_tokens=min(model.config.context, 128), seed=0)[0].strip()

    next_command = 'generate {} --prompt "The"'


def loss_scores(model: Model, rows: Rows) -> dict[str, Any]:
    """Every figure covers exactly the targets in `rows`."""
    nats = -sum(float(part.sum(dtype=np.float64)) for part in row_log_probs(decoder_of(model), rows))
    loss = nats / rows.tokens
    scores = dict(
        loss=loss,
        perplexity=math.exp(min(loss, 700)),
        bits_per_byte=nats / math.log(2) / (rows.bytes or 1),
        tokens=rows.tokens,
    )
    if rows.bytes == 0:  # Token ids, without their text.
        del scores["bits_per_byte"]
    return scores | ({"left_out": rows.left_out} if rows.left_out else {})


def validation_means(task: Task, model: Model, rows: Rows) -> dict[str, Any]:
    """The task's loss and metrics, as a run would validate them."""
    objective = Objective(model.config, model.parts, task.loss)
    sums = on_network(lambda net, batch: objective.sums(net, batch)[1] | {"count": batch["weights"].sum()})
    each = [sums(decoder_of(model), batch) for batch in batches_for_scoring(rows)]
    totals = {name: sum(float(one[name]) for one in each) for name in each[0] if name != "tokens"}
    count = totals.pop("count")
    return {name: total / max(count, 1) for name, total in totals.items()} | {"tokens": round(count)}


def target_bytes(text: Examples, sequences: Sequences, targets: Callable[[Any], Sequence[str]]) -> int:
    """The bytes of the targets, in the examples that were kept."""
    left_out = set(sequences.left_out.tolist())

    def count() -> int:
        kept = (example for index, example in enumerate(text) if index not in left_out)
        return sum(len(target.encode()) for example in kept for target in targets(example))

    return text.remember(f"target bytes without {sorted(left_out)}", count)
