"""Learning embeddings: each text must pick its partner from all in the batch (Henderson et al. 2017)."""

import collections
import dataclasses
import math
import zlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from flaxformer_lite.data import kinds
from flaxformer_lite.data.batches import Arrays, Blank, Indices, Rows
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.examples import CUT, Columns, Tokenized
from flaxformer_lite.data.packing import Packed
from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.encoding import as_embedded, encoder_ids, length_limit, retrieval_prompts
from flaxformer_lite.inference.model import Model
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.heads import pool
from flaxformer_lite.model.precision import matmul_precision
from flaxformer_lite.tasks.encoders import check_reads_text, encoder_tuning, new_encoder
from flaxformer_lite.tasks.facts import (
    Epoch,
    Examples,
    Facts,
    Prediction,
    RowShape,
    Scoring,
    Settings,
    of_model,
)
from flaxformer_lite.tasks.settings import Temperature
from flaxformer_lite.tasks.task import Task, tokenized
from flaxformer_lite.training.loss import Batch, cross_entropy
from flaxformer_lite.training.network import Network


class _TripletRows(Packed):
    """Several examples to a row. The texts of the nth have the segments 3n - 2, 3n - 1 and perhaps 3n.

    `_texts` has an id for each of those texts, and `_matches` the ids that are no negatives for the anchor.
    """

    def __init__(self, store: Tokenized, limit: int, setting: str, matches: dict[int, list[int]]) -> None:
        super().__init__(store, 3 * limit, setting)
        self._matches, self._most = matches, max(map(len, matches.values()))

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        packed, shape = super().take(indices, draws), (len(indices), self.most_in_a_row)
        segments = np.where(packed["segments"] > 0, 3 * packed["segments"] - 2 + packed["side"], 0)
        by_segment = np.zeros((len(indices), 3 * self.most_in_a_row + 1), np.int32)
        np.put_along_axis(by_segment, segments, packed["text"], axis=1)
        texts, matches = by_segment[:, 1:].reshape(*shape, 3), np.zeros((*shape, self._most), np.int32)
        for row, slot in zip(*np.nonzero(texts[..., 0]), strict=True):
            known = self._matches[texts[row, slot, 0]]
            matches[row, slot, : len(known)] = known
        weights = (texts[..., 0] > 0).astype(np.float32)
        return dict(
            tokens=packed["tokens"], segments=segments, weights=weights, _texts=texts, _matches=matches
        )


@dataclasses.dataclass(frozen=True)
class Contrastive(Task):
    temperature: Temperature = 1.0

    name, reads = "contrastive", (kinds.TRIPLETS, *kinds.TWO_TEXTS, kinds.LABELS)
    predicts_tokens, evaluation_keys, evaluation_options = False, (), ()
    predicted_at_once = None
    next_command = "embed {} --input FILE"

    def suggest(self, facts: Facts) -> Settings:
        settings = super().suggest(facts) | new_encoder(facts) | encoder_tuning(facts)
        settings |= {"train.temperature": 0.05, "train.batch_tokens": 2048}
        settings |= {"optimizer.learning_rate": 0.003} if facts.is_free else {}
        if (start := facts.start) and (start.layers or not (start.labels or start.masked_head)):
            return settings
        settings |= of_model(pooling="mean") if start and start.tags_tokens else {}
        return settings | of_model(masked_head=False, output_bias=False, labels=[], unit_embeddings=True)

    def default_steps(self, epoch: Epoch) -> int:
        return max(math.ceil(epoch.steps), 50) if epoch.is_tuning else super().default_steps(epoch)

    def check_model(self, config: ModelConfig, dataset: Dataset) -> None:
        check_reads_text(self.name, config)
        if dataset.kind is kinds.LABELS:
            raise UserError(
                f"{dataset.name} has labels, and the task contrastive takes every pair as a match. Keep only "
                "those that are, and name their two texts with --columns (data.columns)."
            )

    def rows(self, dataset: Dataset, shape: RowShape) -> Rows:
        tokenizer, limit = shape.tokenizer, length_limit(shape.tokenizer, shape.length)
        query, document = retrieval_prompts(tokenizer)

        def example(texts: tuple[str, ...]) -> Columns:
            sides = [
                encoder_ids(tokenizer, as_embedded(tokenizer, text, document if side else query), limit)
                for side, text in enumerate(filter(None, texts))
            ]
            side = np.repeat(np.arange(len(sides)), [len(each.ids) for each in sides])
            tokens, ids = [token for each in sides for token in each.ids], np.array(list(map(_id, texts)))
            return {"tokens": tokens, "side": side, "text": ids[side], CUT: any(x.was_cut for x in sides)}

        def by_id() -> list[Any]:
            found = collections.defaultdict[int, set[int]](set)
            for anchor, texts in _matches(dataset).items():
                found[_id(anchor)].update(map(_id, texts))
            return [(anchor, sorted(ids)) for anchor, ids in found.items()]

        matches = dataset.remember("matches", by_id)
        return _TripletRows(
            tokenized(self, dataset, shape, example, limit), limit, shape.setting, dict(matches)
        )

    def blank_rows(self, shape: RowShape) -> Rows:
        sizes = dict(tokens=shape.length, segments=shape.length, weights=1, _texts=(1, 3), _matches=(1, 2))
        return Blank(shape.length, sizes)

    def examples_in(self, row: Arrays) -> list[Arrays]:
        def example(number: int) -> Arrays:
            texts = (row["tokens"][row["segments"] == 3 * number + side] for side in (1, 2, 3))
            named = zip(("anchor_tokens", "partner_tokens", "negative_tokens"), texts, strict=True)
            return {name: ids for name, ids in named if len(ids)} | {"weights": np.ones(1)}

        return list(map(example, np.flatnonzero(row["weights"]).tolist()))

    def encode(self, model: Network, batch: Batch) -> Batch:
        count, segments = batch["weights"].shape[1], batch["segments"]
        # A row may be longer than the model has positions, so its padding is cut into spare segments.
        spare = 3 * count + 1 + jnp.arange(segments.shape[1])[None] // model.config.context
        states = model.states({**batch, "segments": jnp.where(segments > 0, segments, spare)})
        vectors = pool(model.config, states, segments, 3 * count)
        vectors *= jax.lax.rsqrt(jnp.square(vectors).sum(axis=-1, keepdims=True) + 1e-12)
        return {"vectors": vectors.reshape(len(vectors), count, 3, -1)}

    def loss(self, model: Network, batch: Batch) -> tuple[Array, dict[str, Array]]:
        """Cross-entropy over the cosines with every partner and hard negative, divided by the temperature.

        An anchor's other partners, and copies of itself or of its partner, are no negatives.
        """
        weights, own = batch["weights"], jnp.arange(batch["weights"].size)
        anchors, partners, negatives = batch["vectors"].reshape(weights.size, 3, -1).swapaxes(0, 1)
        ids = jnp.where(weights[..., None] > 0, batch["_texts"], 0).reshape(-1, 3)[:, 1:].T.ravel()
        is_match = (batch["_matches"].reshape(weights.size, -1, 1) == ids[None, None]).any(axis=1)
        is_rival = (ids[None] > 0) & (~is_match | (own[:, None] == jnp.arange(len(ids))[None]))
        with matmul_precision(model.config):
            cosines = anchors @ jnp.concatenate([partners, negatives]).T
        logits = jnp.where(is_rival, cosines / self.temperature, -1e9)
        loss, is_first = cross_entropy(logits, own, 0.0)[1], logits.argmax(axis=1) == own
        tokens = (batch["segments"] > 0) * weights.any(axis=1, keepdims=True)
        return loss.reshape(weights.shape), {"accuracy": is_first.reshape(weights.shape), "tokens": tokens}

    def predict(self, model: Model, examples: Examples) -> list[Prediction]:
        """Let each anchor seek its partner among all partners and negatives, less its other matches."""
        matches, (query, document) = _matches(examples), retrieval_prompts(model.tokenizer)
        others = list({other: None for example in examples for other in example[1:] if other})
        places = {other: place for place, other in enumerate(others)}
        anchors = model.embed([example[0] for example in examples], prompt=query)
        candidates = model.embed(others, prompt=document)
        candidates = candidates / np.maximum(np.linalg.norm(candidates, axis=1, keepdims=True), 1e-12)

        def prediction(example: tuple[str, ...], anchor: np.ndarray) -> Prediction:
            own = (scores := candidates @ anchor)[places[example[1]]]
            scores[[places[text] for text in matches[example[0]] if text in places]] = -np.inf
            rank = 1 + int((scores >= own).sum())
            found = example[1] if rank == 1 else others[scores.argmax()]
            return Prediction(example[0], example[1], found, dict(accuracy=float(rank == 1), mrr=1 / rank))

        return list(map(prediction, examples, anchors))

    def evaluate(self, model: Model, dataset: Dataset, shape: RowShape, options: Scoring) -> dict[str, Any]:
        return {}


def _matches(dataset: Iterable[Any]) -> dict[str, set[str]]:
    """For each anchor, collect itself and every text that it is paired with, on either side."""
    pairs, found = [example[:2] for example in dataset], collections.defaultdict[str, set[str]](set)
    for anchor, partner in pairs:
        found[anchor] |= {anchor, partner}
    for anchor, partner in pairs:
        if partner in found:
            found[partner].add(anchor)
    return found


def _id(text: str) -> int:
    """Hash a text to a positive number. Two texts that share one by chance merely lose a negative."""
    return zlib.crc32(text.encode()) >> 1 or 1
