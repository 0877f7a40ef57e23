"""Token classification: a tag for each word, such as its place in a named entity, with an encoder alone."""

import bisect
import collections
import dataclasses
import itertools
import json
import logging
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import regex
from jaxtyping import Array

from flaxformer_lite.data import kinds
from flaxformer_lite.data.batches import Blank, Rows
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.examples import Columns
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.tags import OUTSIDE, entities, in_iob2, marks_entities, split_tag
from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.model import Model, decoder_of
from flaxformer_lite.inference.tagging import WINDOW, TaggedWord, marks_around, span, tagged_words
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.heads import label_logits
from flaxformer_lite.tasks.encoders import check_reads_text, encoder_tuning, new_encoder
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
from flaxformer_lite.tasks.task import Task, laid_out
from flaxformer_lite.tokenizing.tokenizer import GENERATION_FILE, TAGS_SENTENCES, Tokenizer
from flaxformer_lite.tokenizing.words import UNSPACED, WordEncoder
from flaxformer_lite.training.loss import Batch, position_losses
from flaxformer_lite.training.network import Network

logger = logging.getLogger(__name__)

MAX_TAGS = 4096
_UNSPACED = regex.compile(f"[{UNSPACED}]")
_CLOSES = regex.compile(r"[\p{Pe}\p{Pf}.,:;!?%]+|['’]\p{L}{0,2}")
_OPENS = regex.compile(r"[\p{Ps}\p{Pi}]")


@dataclasses.dataclass(frozen=True)
class Tagging(Task):
    name, reads, layout = "tagging", (kinds.TAGGED,), "packed"
    loss_keys, predicts_tokens = ("loss", "label_smoothing"), False
    validated_metrics, validated_examples = ("entity_f1",), 2048
    evaluation_options, predicted_at_once = (), 512
    next_command = "tag {} --input FILE"

    def accepts(self, kind: kinds.Kind | None, model: Architecture) -> bool:
        return kind is kinds.TAGGED

    def check_model(self, config: ModelConfig, dataset: Dataset) -> None:
        check_reads_text(self.name, config)
        if not config.tags_tokens:
            raise UserError(
                f"{dataset.name} holds tagged words, and this model has no head for them (model.labels, with "
                "model.pooling=none). Train it on some first."
            )

    def suggest(self, facts: Facts) -> Settings:
        settings, start = super().suggest(facts) | new_encoder(facts) | encoder_tuning(facts), facts.start
        if facts.given.get("model.layers") or (start and start.layers):  # `check_model` says why not.
            return settings
        settings |= {"optimizer.learning_rate": 0.003} if facts.is_free else {}
        if start:  # The head that transformers would give this family, so that the model still exports.
            settings |= of_model(head="normed" if start.head == "normed" else "linear")
        settings |= of_model(pooling="none", masked_head=False, output_bias=False, unit_embeddings=False)
        return settings | of_model(labels=list(_tags_to_learn(facts)))

    def default_steps(self, epoch: Epoch) -> int:
        if epoch.is_tuning:  # A new head says that nothing is an entity for its first fifty steps or so.
            return min(max(math.ceil(3 * epoch.steps), 150), 10_000)
        return max(math.ceil(8 * epoch.steps), 200)

    def prepare_tokenizer(self, tokenizer: Tokenizer, data: Data, datasets: Sequence[Dataset]) -> Tokenizer:
        """Keep with the model whether nearly all its examples are short, for `tag` to read texts likewise."""
        first = (text for dataset in datasets for text in itertools.islice(dataset.pieces(), 1000))
        if not (sizes := [len(tokenizer.encode(text)) for text in first if text]):
            return tokenizer
        settings = {**tokenizer.generation, TAGS_SENTENCES: bool(np.quantile(sizes, 0.95) <= WINDOW)}
        return tokenizer.with_files({GENERATION_FILE: json.dumps(settings).encode()})

    def rows(self, dataset: Dataset, shape: RowShape) -> Rows:
        labels, encode = shape.config.labels, WordEncoder(shape.tokenizer)
        numbers = {split_tag(tag): number for number, tag in enumerate(labels)}
        before, after = marks_around(shape.tokenizer)
        room, joins_plain = max(shape.length - len(before) - len(after), 1), marks_entities(labels)

        def example(sentence: Any) -> list[Columns]:
            # Files part punctuation from its word, and people do not, so the model is shown both.
            text, starts = _joined(
                sentence.words, as_typed=zlib.crc32(ascii(sentence.words).encode()) % 2 == 1
            )
            ids, words = encode(text)
            # `tag` finds three words in U.S., so all that it finds are given a label.
            firsts = [
                bisect.bisect_left(words, start, key=lambda x: x.start) for start in (*starts, len(text))
            ]
            targets, found = np.full(len(ids), -1), [numbers.get(("", OUTSIDE), -1)] * len(words)
            for label, start, stop in entities(sentence.tags, joins_plain=joins_plain):
                found[firsts[start] : firsts[stop]] = _spelt(label, firsts[stop] - firsts[start], numbers)
            targets[[word.token for word in words]] = found
            pieces = np.array_split(np.arange(len(ids)), max(math.ceil(len(ids) / room), 1))
            return [row([ids[n] for n in piece], targets[piece]) for piece in pieces]

        def row(ids: list[int], targets: np.ndarray) -> Columns:
            targets = np.pad(targets, (len(before), len(after)), constant_values=-1)
            return dict(tokens=[*before, *ids, *after], tags=np.maximum(targets, 0), weights=targets >= 0)

        return laid_out(self, dataset, shape, example, labels, room)

    def blank_rows(self, shape: RowShape) -> Rows:
        return Blank(shape.length, dict.fromkeys(("tokens", "segments", "weights", "tags"), shape.length))

    def loss(self, model: Network, batch: Batch) -> tuple[Array, dict[str, Array]]:
        """Return the cross-entropy over the tags, which counts at each word's first token."""
        logits, settings = label_logits(model.params, model.config, model.states(batch)), model.settings
        descended, plain = position_losses(
            logits, batch["tags"], settings.label_smoothing, settings.token_loss
        )
        real = batch["weights"].any(axis=1, keepdims=True) * (batch["segments"] > 0)
        return descended, {"loss": plain, "tokens": real}

    def predict(self, model: Model, examples: Examples) -> Iterator[Prediction]:
        joins_plain = marks_entities(model.config.labels)
        texts, places = zip(*(_joined(sentence.words) for sentence in examples), strict=True)
        tagged = tagged_words(decoder_of(model), model.tokenizer, texts)
        for (words, tags), text, starts, found in zip(examples, texts, places, tagged, strict=True):
            ends = [start + len(word) for start, word in zip(starts, words, strict=True)]
            output = [_tag_at(start, end, found) for start, end in zip(starts, ends, strict=True)]
            both = [in_iob2(each, joins_plain=joins_plain) for each in (tags, output)]
            true, given = ([span(text, x, starts[a], ends[b - 1]) for x, a, b in entities(y)] for y in both)
            counts = [sum(each in true for each in given), len(given), len(true)]
            right = sum(a == b for a, b in zip(*both, strict=True))
            scores = dict(
                entity_f1=_shares(*counts)["f1"] if true or given else 1.0, accuracy=right / len(tags)
            )
            yield Prediction(text, true, given, scores | {"_counts": [*counts, right, len(tags)]})

    def aggregate(self, scores: Mapping[str, np.ndarray]) -> dict[str, float]:
        hits, given, true, right, words = scores["_counts"].sum(axis=0)
        shares = _shares(hits, given, true)
        return {"entity_f1": shares.pop("f1")} | shares | {"accuracy": right / words}

    def breakdown(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        hits, given, true = (collections.Counter[str]() for _ in range(3))
        for each in predictions:
            right = [entity for entity in each.output if entity in each.reference]
            for counts, counted in ((hits, right), (given, each.output), (true, each.reference)):
                counts.update(entity["label"] for entity in counted)
        types = {x: _shares(hits[x], given[x], true[x]) | {"examples": true[x]} for x in sorted(true | given)}
        return {"entities": true.total(), "labels": types}

    def evaluate(self, model: Model, dataset: Dataset, shape: RowShape, options: Scoring) -> dict[str, Any]:
        """Refuse types that may be the model's under other names. Any other that it lacks count as missed."""
        found, known = _types(dataset.label_counts), _types(dict.fromkeys(model.config.labels, 1))
        unknown, spare = [name for name in found if name not in known], sorted(known.keys() - found.keys())
        doubtful = [name for name in unknown if shape.data.label_names.get(name) != name]
        if spare and sum(found[name] for name in doubtful) > found.total() / 20:
            raise UserError(_ask_for_names(dataset, doubtful, list(known), spare))
        if unknown:
            logger.warning(f"The model lacks the types {', '.join(unknown)[:200]}, so they count as missed.")
        if len(set(model.config.labels)) < len(model.config.labels):
            return {}  # The loss would count only one of the outputs that share a tag.
        scores = super().evaluate(model, dataset, shape, options)
        return {name: x for name, x in scores.items() if name != "tokens"}


def _ask_for_names(
    dataset: Dataset, unknown: Sequence[str], known: Sequence[str], spare: Sequence[str]
) -> str:
    """Word the refusal. It pairs two types only where one's name begins with the other's."""
    names = [each for part in dataset.parts for each in part.file.label_names.items()]
    olds = {new: old for old, new in names if old != new}
    listed = ", ".join(f"{olds[name]} (read as {name})" if name in olds else name for name in unknown)
    pairs = (
        (name, own)
        for name, own in itertools.product(unknown, spare)
        if name.lower().startswith(own.lower()) or own.lower().startswith(name.lower())
    )
    name, own = next(pairs, (unknown[0], "TYPE"))
    old, new = (own, name) if name in olds else (name, own)  # What is renamed is not renamed again.
    return (
        f"{dataset.name} has the types {listed[:200]}, and the model has {', '.join(known)[:200]}. Say which "
        f"are the same, as in data.labels={old[:40]}={new[:40]}, beside any that you have named. One that is "
        f"given its own name ({name[:40]}={name[:40]}) counts as missed, and one that is given O does "
        "not count."
    )


def _types(tags: Mapping[str, int]) -> collections.Counter[str]:
    counts = collections.Counter[str]()
    for tag in (tag for tag in tags if tag != OUTSIDE):
        counts[split_tag(tag)[1]] += tags[tag]
    return counts


def _tags_to_learn(facts: Facts) -> Sequence[str]:
    """List the head's tags. A tagger that has all the data's types keeps its own."""
    counts = sum((collections.Counter(x.label_counts) for x in facts.data), collections.Counter[str]())
    types, start = sorted(_types(counts)), facts.start
    own = facts.given.get("model.labels") or (start.labels if start and start.tags_tokens else ())
    if own and not (lacking := set(types) - _types(dict.fromkeys(own, 1)).keys()):
        return own
    if facts.given.get("model.labels"):
        raise UserError(f"The data has the type {min(lacking)[:40]!r}, and model.labels has no tag for it.")
    if facts.data and not (len(counts) > 1 and len(types) <= MAX_TAGS):
        raise UserError(
            f"{facts.data[0].name} has {len(counts):,} different tag(s), such as {min(counts)[:40]!r}. Name "
            "the words and then their tags with --columns (data.columns in a recipe)."
        )
    if not marks_entities(counts):
        return sorted(counts)
    return [OUTSIDE, *(f"{prefix}-{name}" for name in types or ["ENTITY"] for prefix in "BI")]


def _spelt(label: str, count: int, numbers: Mapping[tuple[str, str], int]) -> list[int]:
    """Number the tags of an entity's words, in whichever scheme the model has. An unknown type gets -1."""
    choices = ["SBI"] if count == 1 else ["BI", *["IB"] * (count - 2), "EIB"][:count]
    each = ([numbers[x, label] for x in (*prefixes, "") if (x, label) in numbers] for prefixes in choices)
    return [next(iter(found), -1) for found in each]


def _joined(words: Sequence[str], *, as_typed: bool = False) -> tuple[str, list[int]]:
    """Join a sentence's words as its script does, and say where each starts."""
    unspaced = [bool(_UNSPACED.search(word)) for word in words]
    has_spaces, gaps = 2 * sum(unspaced) < sum(any(map(str.isalpha, word)) for word in words), [""]
    for n, (left, right) in enumerate(itertools.pairwise(words)):
        is_apart = has_spaces or not any(unspaced)
        is_apart |= not (unspaced[n] or unspaced[n + 1]) and min(len(left), len(right)) > 1
        is_attached = as_typed and (_OPENS.fullmatch(left) or _CLOSES.fullmatch(right))
        gaps.append(" " if is_apart and not is_attached else "")
    pieces = [gap + word for gap, word in zip(gaps, words, strict=True)]
    ends = itertools.accumulate(map(len, pieces))
    return "".join(pieces), [end - len(word) for end, word in zip(ends, words, strict=True)]


def _tag_at(start: int, end: int, found: Sequence[TaggedWord]) -> str:
    """Return the tag of the data's word at this place, which may share its token with the one before."""
    index = bisect.bisect_right(found, start, key=lambda word: word.end)
    if index == len(found) or found[index].start >= end:
        return OUTSIDE
    prefix, label = split_tag(found[index].tag)
    return f"I-{label}" if prefix and found[index].start < start else found[index].tag


def _shares(hits: float, given: float, true: float) -> dict[str, float]:
    """Return precision, recall and F1. What is 0 / 0 counts as 0, as in seqeval."""
    return dict(
        precision=hits / max(given, 1), recall=hits / max(true, 1), f1=2 * hits / max(given + true, 1)
    )
