"""Labelling or scoring texts, pairs of texts or pictures, with an encoder alone."""

import collections
import dataclasses
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import special

from flaxformer_lite.data import kinds
from flaxformer_lite.data.batches import Arrays, Blank, Indices, Rows
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.examples import CUT, Columns
from flaxformer_lite.data.pictures import read_picture
from flaxformer_lite.data.survey.headings import SCORES
from flaxformer_lite.data.survey.labels import are_scores, is_number
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.inference.encoding import by_label, encoder_ids, length_limit, pooled
from flaxformer_lite.inference.model import Model, decoder_of
from flaxformer_lite.inference.scoring import batches_for_scoring, on_network
from flaxformer_lite.model.config import SCORE, ModelConfig
from flaxformer_lite.model.heads import label_logits, pool
from flaxformer_lite.storage.cache import cached_array
from flaxformer_lite.tasks.encoders import encoder_tuning
from flaxformer_lite.tasks.facts import (
    Architecture,
    Epoch,
    Examples,
    Facts,
    Prediction,
    RowShape,
    Scoring,
    Settings,
    of_model,
)
from flaxformer_lite.tasks.label_scores import confusion_of, correlations, label_scores, macro_f1
from flaxformer_lite.tasks.predictions import summary
from flaxformer_lite.tasks.settings import NO_SETTING
from flaxformer_lite.tasks.task import Task, laid_out
from flaxformer_lite.tokenizing.pictures import normalized
from flaxformer_lite.training.loss import Batch, position_losses
from flaxformer_lite.training.network import Network

logger = logging.getLogger(__name__)

MAX_LABELS = 32_768


class _PictureRows(Rows):
    def __init__(self, pictures: Dataset, shape: RowShape, numbers: dict[str, int]) -> None:
        self.settings, size = shape.tokenizer.preprocessing, shape.config.picture_size

        def read() -> Iterator[np.ndarray]:
            yield from (read_picture(picture.file, size, self.settings) for picture, _ in pictures)
            pictures.check_unchanged()

        self.labels = np.array([numbers[label] for _, label in pictures], np.int32)
        key = f"pictures {pictures.fingerprint} {size} {self.settings.get('resample')}"
        self.pixels = cached_array(key, np.uint8, read).reshape(-1, size * size, 3)
        self.count = self.tokens = self.examples = len(self.labels)
        self.length = shape.config.context

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        pixels = normalized(np.asarray(self.pixels[indices]), self.settings)
        return dict(
            pixels=pixels, labels=self.labels[indices, None], weights=np.ones((len(indices), 1), np.float32)
        )


@dataclasses.dataclass(frozen=True)
class Classification(Task):
    name, reads, layout = "classification", (kinds.LABELS, kinds.PICTURES), "packed"
    loss_keys, predicts_tokens = ("loss", "label_smoothing"), False
    validated_metrics, validated_examples = ("accuracy", "macro_f1", "spearman"), 0
    evaluation_options, predicted_at_once = (), 256
    next_command = "classify {} --input FILE"

    names: tuple[str, ...] = dataclasses.field(default=(), metadata=NO_SETTING)
    """The labels of all the data, of which one split may lack some."""

    def accepts(self, kind: kinds.Kind | None, model: Architecture) -> bool:
        return model.layers == 0 or kind is kinds.PICTURES or (kind is kinds.LABELS and not model.layers)

    def check_model(self, config: ModelConfig, dataset: Dataset) -> None:
        if config.layers:
            raise UserError(
                f"A classifier is an encoder alone, and this model has {config.layers} decoder layers "
                "(model.layers). Size it with model.encoder_layers, or start from an encoder."
            )
        if config.tags_tokens:
            raise UserError(
                f"This model tags each word (model.pooling=none), and {dataset.name} has no tagged words."
            )
        if dataset.kind is not (kinds.PICTURES if config.patch_size else kinds.LABELS):
            needs = (
                "a folder with a subfolder of pictures for each class"
                if config.patch_size
                else "a table of texts and labels"
            )
            raise UserError(
                f"This model is an encoder, so it learns from and is scored on {needs}. "
                f"{dataset.name} is not one."
            )

    def suggest(self, facts: Facts) -> Settings:
        settings = super().suggest(facts)
        if facts.start and facts.start.patch_size:
            settings = {"train.batch_tokens": 16 * facts.context}
        if facts.is_free:
            settings = of_model(layers=0, encoder_layers=2, init="fan_in") | {
                "optimizer.learning_rate": 0.003
            }
        has_labels = facts.data and facts.data[0].kind in self.reads
        return settings | encoder_tuning(facts) | (_head(facts) if has_labels else {})

    def default_steps(self, epoch: Epoch) -> int:
        if epoch.is_tuning:
            return min(max(math.ceil(3 * epoch.steps), 50), 10_000)
        return max(math.ceil(6 * epoch.steps), 200)

    def prepared(self, datasets: Sequence[Dataset], shape: RowShape) -> "Classification":
        return dataclasses.replace(self, names=tuple(x for each in datasets for x in each.label_counts))

    def rows(self, dataset: Dataset, shape: RowShape) -> Rows:
        labels = shape.config.labels
        if dataset.kind is kinds.PICTURES:
            return _PictureRows(dataset, shape, _label_numbers(dataset, labels, self.names))
        is_scorer, limit = len(labels) == 1, length_limit(shape.tokenizer, shape.length)
        values = _scores(dataset) if is_scorer else _label_numbers(dataset, labels, self.names)
        has_types = shape.config.token_types > 1 and _has_two_texts(dataset)

        def example(labelled: Any) -> Columns:
            ids, is_cut, first = encoder_ids(shape.tokenizer, labelled.input, limit)
            types = {"token_types": np.arange(len(ids)) >= first} if has_types else {}
            return {
                "tokens": ids,
                "scores" if is_scorer else "labels": values[labelled.label],
                CUT: is_cut,
            } | types

        return laid_out(self, dataset, shape, example, values, limit, has_types)

    def blank_rows(self, shape: RowShape) -> Rows:
        config, length = shape.config, shape.length
        if config.patch_size:
            return Blank(length, {"pixels": 3 * config.picture_size**2, "labels": 1, "weights": 1})
        names = ("tokens", "segments", "weights", "scores" if len(config.labels) == 1 else "labels")
        return Blank(length, dict.fromkeys(names, length))

    def loss(self, model: Network, batch: Batch) -> tuple[Array, dict[str, Array]]:
        """Cross-entropy over the labels, or the squared error of a score.

        An input counts at its last token.
        """
        logits, weights, settings = _logits(model, batch), batch["weights"], model.settings
        real = batch["segments"] > 0 if "segments" in batch else jnp.ones((1, model.config.context), bool)
        tokens = {"tokens": weights.any(axis=1, keepdims=True) * real}
        if "scores" in batch:
            error = jnp.square(logits[..., 0] - batch["scores"])
            own = settings.token_loss and settings.token_loss(logits, batch["scores"])
            return error if own is None else own, tokens | {"loss": error}
        targets = batch["labels"]
        descended, plain = position_losses(logits, targets, settings.label_smoothing, settings.token_loss)
        return descended, tokens | {"loss": plain, "accuracy": logits.argmax(axis=-1) == targets}

    def metrics(self, model: Model, examples: Examples) -> dict[str, Any]:
        """Score the validation rows, so that no file is read again."""
        assert examples.rows is not None
        config, made = model.config, []
        for batch in batches_for_scoring(examples.rows):
            counted = batch["weights"] > 0
            logits = np.asarray(decoder_of(model).finite(_compiled_logits, batch), np.float32)[counted]
            true = batch["scores" if len(config.labels) == 1 else "labels"][counted].tolist()
            outputs = logits if len(config.labels) == 1 else special.softmax(logits, axis=1)
            made += _predictions(config, [None] * len(true), true, outputs)
        return summary(self, made)

    def predict(self, model: Model, examples: Examples) -> list[Prediction]:
        labels, names = model.config.labels, [example.label for example in examples]
        values = (
            {name: float(name) for name in names}
            if len(labels) == 1
            else _numbers(self.names, labels, self.names) or _numbers(names, labels, self.names) or {}
        )
        inputs = [getattr(example.input, "file", example.input) for example in examples]
        outputs = pooled(decoder_of(model), model.tokenizer, inputs, labels=True, first=examples.first + 1)
        shown = [getattr(each, "name", each) for each in inputs]
        return _predictions(model.config, shown, [values[name] for name in names], outputs)

    def aggregate(self, scores: Mapping[str, np.ndarray]) -> dict[str, float]:
        true, given, loss = scores["_true"], scores["_given"], scores["loss"].mean()
        if "accuracy" not in scores:
            return correlations(true, given) | {"loss": loss}
        return {"accuracy": scores["accuracy"].mean(), "macro_f1": macro_f1(true, given), "loss": loss}

    def breakdown(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        if "accuracy" not in predictions[0].scores:
            return {}
        ordered = sorted(predictions, key=lambda each: each.scores["_true"])
        confusion = confusion_of((each.reference, each.output) for each in ordered)
        return label_scores(confusion) | {"confusion": confusion}

    def evaluate(self, model: Model, dataset: Dataset, shape: RowShape, options: Scoring) -> dict[str, Any]:
        """Only check that the data's labels are the model's, because the predictions give every score."""
        labels = model.config.labels
        _ = _scores(dataset) if len(labels) == 1 else _label_numbers(dataset, labels, self.names)
        return {}


def _predictions(
    config: ModelConfig,
    inputs: Sequence[Any],
    true: Sequence[Any],
    outputs: Float[np.ndarray, "inputs labels"],
) -> list[Prediction]:
    """`true` holds scores or the numbers of labels, and `outputs` scores or probabilities."""
    labels, numbers = config.labels, {label: number for number, label in enumerate(config.labels)}

    def prediction(shown: Any, value: Any, chances: dict[str, float]) -> Prediction:
        output, first = next(iter(chances.items()))
        if len(labels) == 1:
            return Prediction(shown, value, first, dict(loss=(first - value) ** 2, _true=value, _given=first))
        right = labels[value]
        scores = dict(accuracy=float(output == right), loss=-math.log(max(chances[right], 1e-38)))
        return Prediction(shown, right, output, scores | dict(_true=numbers[right], _given=numbers[output]))

    return list(map(prediction, inputs, true, by_label(config, outputs)))


def _logits(model: Network, batch: Batch) -> Float[Array, "rows places labels"]:
    """Compute, at each token, the logits of the input that it belongs to."""
    config, segments, size = model.config, batch.get("segments"), model.config.picture_size
    states = model.states({"tokens": batch["pixels"].reshape(-1, size, size, 3)} if size else batch)
    inputs = jnp.ones(states.shape[:2], int) if segments is None else segments
    vectors = pool(config, states, inputs, batch["weights"].shape[1])
    if segments is not None:
        vectors = jnp.take_along_axis(vectors, jnp.maximum(segments - 1, 0)[..., None], axis=1)
    return label_logits(model.params, config, vectors)


_compiled_logits = on_network(_logits)


def _head(facts: Facts) -> Settings:
    """Suggest the labels, and a head for them. A model that has these labels already keeps its own."""
    start, first = facts.start, facts.data[0]
    if start and start.tags_tokens:  # A tagger's head is of no use here.
        start = dataclasses.replace(start, labels=(), pooling="mean")
    names = facts.given.get("model.labels") or _label_names(facts.data, start)
    if start and tuple(names) == start.labels:
        return {}
    settings = of_model(labels=list(names))
    if start:  # The head that transformers would give this family, so that the model still exports.
        head = "linear" if start.norm_position != "post" else "tanh" if start.token_types else "relu"
        return settings | of_model(
            masked_head=False, output_bias=False, unit_embeddings=False,
            head=start.head if start.labels or start.head == "normed" else head,
            pooling="first" if head != "linear" else start.pooling,
        )  # fmt: skip
    if first.kind is kinds.PICTURES:
        settings |= of_model(patch_size=4, context=65, positions="learned", vocab_size=0)
        return settings | {"tokenizer.kind": "ids", "train.label_smoothing": 0.1}
    return settings | (of_model(token_types=2) if _has_two_texts(first) else {})


def _label_names(datasets: Sequence[Dataset], start: ModelConfig | None) -> Sequence[str]:
    counts = sum((collections.Counter(each.label_counts) for each in datasets), collections.Counter[str]())
    names, first = sorted(counts, key=lambda name: (len(name) * name.isdecimal(), name)), datasets[0]
    field = first.parts[0].file.columns.get("label")
    is_score = (start and len(start.labels) == 1) or field in SCORES
    is_score = (
        all(map(is_number, names)) if is_score else are_scores(names) and field not in ("class", "category")
    )
    if first.kind is kinds.LABELS and is_score:
        return start.labels if start and len(start.labels) == 1 else SCORE
    if start and len(start.labels) == len(names) and _numbers(names, start.labels, names):
        return start.labels
    if not 2 <= len(names) <= min(MAX_LABELS, max(10, first.count // 2)):
        limit = f" A classifier has at most {MAX_LABELS:,}." if len(names) > MAX_LABELS else ""
        raise UserError(
            f"{first.name} has {len(names):,} different label(s), such as {names[0][:40]!r}, in "
            f"{first.count:,} examples.{limit} Name the text and then the label with --columns (data.columns "
            f"in a recipe). For texts that belong together, say {argument('task')} contrastive."
        )
    if counts.total() > 10 * len(names) and (rare := [name for name in names if counts[name] == 1]):
        listed = ", ".join(repr(name[:40]) for name in rare[:5])
        logger.warning(f"{len(rare):,} label(s) have only one example, and may be mistakes: {listed}.")
    return names


def _has_two_texts(dataset: Dataset) -> bool:
    return any("text_pair" in part.file.columns for part in dataset.parts)


def _scores(dataset: Dataset) -> dict[str, float]:
    if odd := [name for name in dataset.label_counts if not is_number(name) or abs(float(name)) > 1e18]:
        raise UserError(
            f"This model gives a score, and {dataset.name} has {odd[0][:40]!r}, which is not one."
        )
    return {name: float(name) for name in dataset.label_counts}


def _numbers(names: Sequence[str], labels: Sequence[str], every: Sequence[str]) -> dict[str, int] | None:
    """Match the data's labels to the model's: by name, in any case, or by number from 0.

    Numbers count only if `every` label of the data together spans the model's. Otherwise they may count
    from 1, or be those of another task.
    """
    has_names = not all(re.fullmatch(r"LABEL_\d+", label) for label in labels)
    spans = {"0", str(len(labels) - 1)} <= set(every)
    are_places = not has_names or (spans and not any(map(is_number, labels)))
    places = [str(number) for number in range(len(labels))] if are_places else []
    for spelt, form in ((labels, str), ([label.lower() for label in labels], str.lower), (places, str)):
        known = {label: number for number, label in enumerate(spelt)}
        if all(form(name) in known for name in names):
            return {name: known[form(name)] for name in names}
    return None


def _label_numbers(dataset: Dataset, labels: Sequence[str], every: Sequence[str]) -> dict[str, int]:
    names = list(dataset.label_counts)
    if (numbers := _numbers(names, labels, [*every, *names])) is None:
        unknown = next(name for name in names if name not in labels)
        raise UserError(
            f"{dataset.name} has the label {unknown[:40]!r}. The model's are "
            f"{', '.join(labels[:10]) or 'none'}. "
            "Say which each of the data's stands for, as in "
            f'data.labels=["{unknown[:40]}=LABEL"].'
        )
    if not {name.lower() for name in names} <= {label.lower() for label in labels}:
        listed = ", ".join(f"{name} as {labels[number]!r}" for name, number in list(numbers.items())[:10])
        logger.warning(
            f"{dataset.name} numbers its labels from 0, and they are read in the model's order: {listed}. "
            "For another order, set data.labels."
        )
    return numbers
