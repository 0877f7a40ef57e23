"""Labelling or scoring texts, pairs of texts or pictures, with an encoder alone."""

import collections
import logging
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from flaxformer_lite.data.batches import Arrays, Blank, Indices, Rows
from flaxformer_lite.data.labels import are_numbers, are_scores
from flaxformer_lite.data.packing import Packed, Sequences
from flaxformer_lite.data.pairs import Pairs
from flaxformer_lite.data.pictures import Picture, Pictures, normalized
from flaxformer_lite.data.readers.headings import SCORES
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.text import Examples, Text
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.inference.encoding import encoder_ids
from flaxformer_lite.inference.model import Model, decoder_of
from flaxformer_lite.inference.scoring import batches_for_scoring, on_network
from flaxformer_lite.model.config import SCORE, ModelConfig
from flaxformer_lite.model.heads import label_logits, pool
from flaxformer_lite.tasks.data_task import DataTask, RowShape, Scoring, Settings, Validated, Validator
from flaxformer_lite.tasks.encoders import encoder_tuning, warn_of_cuts
from flaxformer_lite.tasks.label_scores import confusion_of, correlations, label_scores, warn_if_no_better
from flaxformer_lite.training.loss import Batch, position_losses
from flaxformer_lite.training.network import Network

logger = logging.getLogger(__name__)

MAX_LABELS = 32_768


class _PictureRows(Rows):
    def __init__(self, pictures: Pictures, shape: RowShape) -> None:
        self.settings = shape.tokenizer.preprocessing
        self.pixels = pictures.pixels(shape.config.picture_size, self.settings)
        numbers = _label_numbers(pictures, shape.config.labels)
        self.labels = np.array([numbers[label] for _, label in pictures], np.int32)
        self.count = self.tokens = len(self.labels)
        self.length = shape.config.context

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        pixels = normalized(np.asarray(self.pixels[indices]), self.settings)
        return {
            "pixels": pixels,
            "targets": self.labels[indices, None],
            "weights": np.ones((len(indices), 1), np.float32),
        }


class _TextRows(Packed):
    """An example is its tokens and then its label's number. Tokens of a second text are marked as counted."""

    def __init__(self, sequences: Sequences, length: int, scores: np.ndarray | None, has_types: bool) -> None:
        """If there are `scores`, the label's number is an index into them."""
        super().__init__(sequences, length)
        self.scores, self.has_types, self.tokens = scores, has_types, len(sequences.kept)

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        out = super().take(indices, draws)
        is_last = (np.diff(out["segments"], axis=1, append=0) != 0) & (out["segments"] > 0)
        if self.has_types:
            out["token_types"] = np.roll(out["weights"] * ~is_last, 1, axis=1).astype(np.int32)
        if self.scores is not None:
            out["scores"] = self.scores[np.where(is_last, out["targets"], 0)]
        return out | {"weights": is_last.astype(np.float32)}


class Classification(DataTask):
    name, reads, reads_labels = "classification", (Pairs, Pictures), True
    loss_keys, predicts_tokens = ("loss", "label_smoothing"), False
    options = ()
    next_command = "classify {} --input FILE"

    def accepts(self, text: Text | None, shape: Settings) -> bool:
        layers, is_labelled = shape.get("model.layers"), isinstance(text, Pairs) and text.is_labelled
        return layers == 0 or isinstance(text, Pictures) or (is_labelled and not layers)

    def check(self, config: ModelConfig, text: Text) -> None:
        if config.layers:
            raise UserError(
                f"A classifier is an encoder alone, and this model has {config.layers} decoder layers "
                "(model.layers). Size it with model.encoder_layers, or start from an encoder."
            )
        if not isinstance(text, Pictures if config.patch_size else Pairs):
            needs = (
                "a folder with a subfolder of pictures for each class"
                if config.patch_size
                else "a table of texts and labels"
            )
            raise UserError(
                f"This model is an encoder, so it learns from and is scored on {needs}. "
                f"{text.name} is not one."
            )

    def settings_from_data(
        self, texts: Sequence[Any], start: ModelConfig | None, given: Settings
    ) -> Settings:
        """The labels' names. A model that has these labels already keeps them, with its head."""
        if not texts or not isinstance(texts[0], Pairs | Pictures):
            return {}
        names = given.get("model.labels") or _names(texts, start)
        if start and tuple(names) == start.labels:
            return {}
        settings: Settings = {"model.labels": list(names)}
        if not start and _has_two_texts(texts[0]):
            settings["model.token_types"] = 2
        if isinstance(texts[0], Pictures) and not start:
            settings |= {"model.patch_size": 4, "model.context": 65, "model.positions": "learned"}
            settings |= {"model.vocab_size": 0, "tokenizer.kind": "ids", "train.label_smoothing": 0.1}
        if start:  # The head that transformers would give this family, so that the model still exports.
            head = "linear" if start.norm_position != "post" else "tanh" if start.token_types else "relu"
            settings |= {
                "model.masked_head": False,
                "model.output_bias": False,
                "model.unit_embeddings": False,
            }
            settings |= {
                "model.head": start.head if start.labels or start.head == "normed" else head,
                "model.pooling": "first" if head != "linear" else start.pooling,
            }
        return settings

    def fitted_defaults(self, given: Settings, fitted: Settings) -> Settings:
        shape = {"model.layers": 0, "model.encoder_layers": 2, "model.init": "fan_in"}
        return shape | {"optimizer.learning_rate": 0.003}

    def tuning_defaults(self, given: Settings, config: ModelConfig) -> Settings:
        size = {"train.batch_tokens": 16 * config.context} if config.patch_size else {}
        return (size or super().tuning_defaults(given, config)) | encoder_tuning(given, config)

    def tuning_steps(self, steps_per_epoch: float) -> int:
        return min(max(math.ceil(3 * steps_per_epoch), 50), 10_000)

    def default_steps(self, steps_per_epoch: float, tokens: int, parameters: int) -> int:
        return max(math.ceil(6 * steps_per_epoch), 200)

    def loss(self, model: Network, batch: Batch) -> tuple[Array, dict[str, Array]]:
        """Cross-entropy over the labels, or the squared error of a score.

        An input's label is the target at its last place, with weight 1.
        """
        logits, weights, settings = _logits(model, batch), batch["weights"], model.settings
        real = batch["segments"] > 0 if "segments" in batch else jnp.ones((1, model.config.context), bool)
        tokens = {"tokens": weights.any(axis=1, keepdims=True) * real}
        if "scores" in batch:
            error = jnp.square(logits[..., 0] - batch["scores"])
            own = settings.token_loss and settings.token_loss(logits, batch["scores"])
            return error if own is None else own, tokens | {"loss": error}
        targets = jnp.where(weights > 0, batch["targets"], 0)
        descended, plain = position_losses(logits, targets, settings.label_smoothing, settings.token_loss)
        return descended, tokens | {"loss": plain, "accuracy": logits.argmax(axis=-1) == targets}

    def rows(self, text: Examples, shape: RowShape) -> Rows:
        if isinstance(text, Pictures):
            return _PictureRows(text, shape)
        scores, limit = _scores(text) if len(shape.config.labels) == 1 else None, shape.length
        numbers = (
            {name: n for n, name in enumerate(scores)}
            if scores
            else _label_numbers(text, shape.config.labels)
        )

        def encode(pair: tuple[Any, str]) -> list[tuple[list[int], list[bool]]]:
            ids, _, first = encoder_ids(shape.tokenizer, pair[0], limit)
            return [([*ids, numbers[pair[1]]], [place >= first for place in range(len(ids))] + [True])]

        sequences = shape.sequences(text, f"labels {numbers} {limit} with types", encode)
        warn_of_cuts(text.name, sequences.sizes, limit, shape.setting)
        values = np.array(list(scores.values()), np.float32) if scores else None
        return _TextRows(sequences, limit, values, shape.config.token_types > 1 and _has_two_texts(text))

    def validator(self, text: Examples, rows: Rows, data: Data) -> Validator:
        logits_of = on_network(_logits)

        def validate(model: Model) -> Validated:
            true, outputs, labels = [], [], model.config.labels
            for batch in batches_for_scoring(rows):
                counted, logits = batch["weights"] > 0, np.asarray(logits_of(decoder_of(model), batch))
                true += batch.get("scores", batch["targets"])[counted].tolist()
                outputs += (logits[..., 0] if len(labels) == 1 else logits.argmax(axis=-1))[counted].tolist()
            if len(labels) == 1:
                return Validated(
                    {"valid_spearman": correlations(np.array(true), np.array(outputs))["spearman"]}
                )
            confusion = confusion_of(
                ((labels[a], labels[b]) for a, b in zip(true, outputs, strict=True)), labels
            )
            return Validated({"valid_macro_f1": label_scores(confusion)["macro_f1"]}, confusion=confusion)

        return validate

    def blank_rows(self, config: ModelConfig, length: int) -> Rows:
        if not config.patch_size:
            names = ("tokens", "targets", "segments", "weights", *["scores"] * (len(config.labels) == 1))
            return Blank(length, dict.fromkeys(names, length))
        return Blank(length, {"pixels": 3 * config.picture_size**2, "targets": 1, "weights": 1})

    def evaluate(self, model: Model, text: Examples, scoring: Scoring) -> dict[str, Any]:
        inputs, names = zip(*(text := text.usable()), strict=True)
        labels = model.config.labels
        values = _scores(text) if len(labels) == 1 else _label_numbers(text, labels)
        found = model.classify([item.file.name if isinstance(item, Picture) else item for item in inputs])
        if len(labels) == 1:
            true, given = np.array([values[name] for name in names]), np.array([x[labels[0]] for x in found])
            return correlations(true, given) | dict(
                loss=float(np.square(true - given).mean()), examples=len(true)
            )
        right = [labels[int(values[name])] for name in names]
        confusion = confusion_of(zip(right, (next(iter(chances)) for chances in found), strict=True), labels)
        warn_if_no_better(confusion, text.name)
        nats = -np.log([max(chances[label], 1e-38) for chances, label in zip(found, right, strict=True)])
        scores = label_scores(confusion) | dict(confusion=confusion)
        return dict(accuracy=scores["accuracy"], loss=float(nats.mean()), examples=len(right)) | scores

    def closing_sample(self, model: Model, prompts: Sequence[tuple[str, str]]) -> str:
        return ""


def _logits(model: Network, batch: Batch) -> Float[Array, "rows places labels"]:
    """At each place, those of the input that it belongs to."""
    config, segments, size = model.config, batch.get("segments"), model.config.picture_size
    states = model.states({"tokens": batch["pixels"].reshape(-1, size, size, 3)} if size else batch)
    inputs = jnp.ones(states.shape[:2], int) if segments is None else segments
    vectors = pool(config, states, inputs, batch["weights"].shape[1])
    if segments is not None:
        vectors = jnp.take_along_axis(vectors, jnp.maximum(segments - 1, 0)[..., None], axis=1)
    return label_logits(model.params, config, vectors)


def _names(texts: Sequence[Examples], start: ModelConfig | None) -> Sequence[str]:
    names = sorted(
        {name for text in texts for name in _labels(text)}, key=lambda n: (len(n) * n.isdecimal(), n)
    )
    fields = texts[0].understood()["fields"]
    is_score = (start and len(start.labels) == 1) or set(fields) & set(SCORES)
    if isinstance(texts[0], Pairs) and (are_scores(names) or (is_score and are_numbers(names))):
        return start.labels if start and len(start.labels) == 1 else SCORE
    if start and len(start.labels) == len(names) and _numbers(names, start.labels):
        return start.labels
    if not 2 <= len(names) <= min(MAX_LABELS, max(10, texts[0].count // 2)):
        raise UserError(
            f"{texts[0].name} has {len(names):,} different label(s), such as {names[0][:40]!r}, in "
            f"{texts[0].count:,} examples. Name the text and then the label with --columns (data.columns in "
            f"a recipe). For texts that belong together, say {argument('task')} contrastive."
        )
    counts = collections.Counter(label for text in texts for _, label in text)
    if rare := [name for name in names if counts[name] == 1 and counts.total() > 10 * len(names)]:
        listed = ", ".join(repr(name[:40]) for name in rare[:5])
        logger.warning(f"{len(rare):,} label(s) have only one example, and may be mistakes: {listed}.")
    return names


def _has_two_texts(text: Examples) -> bool:
    return isinstance(text, Pairs) and not isinstance(next(iter(text))[0], str)


def _scores(text: Examples) -> dict[str, float]:
    if odd := [name for name in _labels(text) if not are_numbers([name]) or abs(float(name)) > 1e18]:
        raise UserError(f"This model gives a score, and {text.name} has {odd[0][:40]!r}, which is not one.")
    return {name: float(name) for name in _labels(text)}


def _labels(text: Examples) -> list[str]:
    return text.remember("labels", lambda: sorted({label for _, label in text}))


def _numbers(names: Sequence[str], labels: Sequence[str]) -> dict[str, int] | None:
    """Data may give a label by its name, in any case, or by its number."""
    for spelt, form in (
        (labels, str),
        ([label.lower() for label in labels], str.lower),
        (map(str, range(len(labels))), str),
    ):
        known = {label: number for number, label in enumerate(spelt)}
        if all(form(name) in known for name in names):
            return {name: known[form(name)] for name in names}
    return None


def _label_numbers(text: Examples, labels: Sequence[str]) -> dict[str, int]:
    if (numbers := _numbers(names := _labels(text), labels)) is None:
        unknown = next(name for name in names if name not in labels)
        raise UserError(
            f"{text.name} has the label {unknown[:40]!r}. The model's are {', '.join(labels[:10]) or 'none'}."
        )
    if not {name.lower() for name in names} <= {label.lower() for label in labels}:
        listed = ", ".join(f"{name} as {labels[number]!r}" for name, number in list(numbers.items())[:10])
        logger.warning(
            f"{text.name} numbers its labels, and the model names them. They are read in the model's order: "
            f"{listed}. If that is not meant, write the names in the data."
        )
    return numbers
