"""Learning embeddings: each text must pick its partner from all in the batch (Henderson et al. 2017)."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from flaxformer_lite.data.batches import Arrays, Blank, Indices, Rows
from flaxformer_lite.data.packing import Packed, Sequences
from flaxformer_lite.data.pairs import Pairs
from flaxformer_lite.data.partners import PartnerReader, Partners
from flaxformer_lite.data.text import Examples, Text
from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.encoding import as_embedded, encoder_ids, length_limit
from flaxformer_lite.inference.model import Model
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.heads import pool
from flaxformer_lite.model.precision import matmul_precision
from flaxformer_lite.tasks.data_task import DataTask, RowShape, Scoring, Settings, Temperature
from flaxformer_lite.tasks.encoders import check_reads_text, encoder_shape, encoder_tuning, warn_of_cuts
from flaxformer_lite.training.loss import Batch, cross_entropy
from flaxformer_lite.training.network import Network

_USUAL = {"train.temperature": 0.05, "train.batch_tokens": 2048}


class _PartnerRows(Packed):
    """Several examples to a row. The texts of the nth have the segments 3n - 2, 3n - 1 and perhaps 3n."""

    def __init__(self, sequences: Sequences, limit: int) -> None:
        """Each text has at most `limit` tokens."""
        super().__init__(sequences, 3 * limit)
        self.tokens = len(sequences.kept)

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        packed = super().take(indices, draws)
        examples, is_last = packed["segments"], packed["weights"].astype(np.int32)
        before = np.cumsum(is_last, axis=1) - is_last
        starts = np.where(np.diff(examples, axis=1, prepend=0) != 0, before, 0)
        segments = np.where(
            examples > 0, 3 * examples - 2 + before - np.maximum.accumulate(starts, axis=1), 0
        )
        is_there = np.zeros((len(indices), 3 * self.most_in_a_row + 1), np.float32)
        np.put_along_axis(is_there, segments, 1, axis=1)
        marks = dict(weights=is_there[:, 1::3].copy(), _has_negative=is_there[:, 3::3])
        return dict(tokens=packed["tokens"], segments=segments.astype(np.int32), **marks)


class Contrastive(DataTask):
    name, reads, data_reader = "contrastive", (Pairs, Partners), PartnerReader()
    settings, loss_keys, predicts_tokens = Temperature(), (), False
    keeps_beside_preset = tuple(_USUAL)
    options = ()
    next_command = "embed {} --input FILE"

    def check(self, config: ModelConfig, text: Text) -> None:
        check_reads_text(self.name, config)
        if isinstance(text, Examples) and text.is_labelled:
            raise UserError(
                f"{text.name} has labels, and the task contrastive takes every pair as a match. Keep only "
                "those that are, and name their two texts with --columns (data.columns)."
            )

    def rows(self, text: Examples, shape: RowShape) -> Rows:
        tokenizer, limit = shape.tokenizer, length_limit(shape.tokenizer, shape.length)

        def encode(example: Any) -> list[tuple[list[int], list[bool]]]:
            """Encode an example's texts as one sequence, with a mark after the last token of each."""
            texts = [
                encoder_ids(tokenizer, as_embedded(tokenizer, each), limit)[0] for each in example if each
            ]
            marks = [place == len(ids) - 1 for ids in texts for place in range(len(ids))]
            return [([*(token for ids in texts for token in ids), 0], [False, *marks])]

        roomy = RowShape(tokenizer, shape.config, 3 * limit, shape.setting)
        sequences = roomy.sequences(text, f"partners {limit}", encode)
        rows = _PartnerRows(sequences, limit)
        warn_of_cuts(text.name, sequences.counted_gaps(), limit, shape.setting)
        return rows

    def blank_rows(self, config: ModelConfig, length: int) -> Rows:
        return Blank(length, dict(tokens=length, segments=length, weights=1, _has_negative=1))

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
        """Cross-entropy over the cosines with every partner and hard negative, divided by the temperature."""
        weights, vectors = batch["weights"], batch["vectors"]
        anchors, partners, negatives = vectors.reshape(weights.size, 3, -1).swapaxes(0, 1)
        is_there = jnp.concatenate([weights.ravel(), (weights * batch["_has_negative"]).ravel()]) > 0
        with matmul_precision(model.config):
            cosines = anchors @ jnp.concatenate([partners, negatives]).T
        logits, own = (
            jnp.where(is_there[None], cosines / self.settings.temperature, -1e9),
            jnp.arange(weights.size),
        )
        loss, is_first = cross_entropy(logits, own, 0.0)[1], logits.argmax(axis=1) == own
        tokens = (batch["segments"] > 0) * weights.any(axis=1, keepdims=True)
        return loss.reshape(weights.shape), {"accuracy": is_first.reshape(weights.shape), "tokens": tokens}

    def settings_from_data(
        self, texts: Sequence[Any], start: ModelConfig | None, given: Settings
    ) -> Settings:
        if start and (start.layers or not (start.labels or start.masked_head)):
            return {}
        headless = dict(masked_head=False, output_bias=False, labels=[], unit_embeddings=True)
        return {f"model.{name}": value for name, value in headless.items()}

    def fitted_defaults(self, given: Settings, fitted: Settings) -> Settings:
        return encoder_shape(given, fitted) | _USUAL | {"optimizer.learning_rate": 0.003}

    def tuning_defaults(self, given: Settings, config: ModelConfig) -> Settings:
        return super().tuning_defaults(given, config) | encoder_tuning(given, config) | _USUAL

    def tuning_steps(self, steps_per_epoch: float) -> int:
        return min(max(math.ceil(steps_per_epoch), 50), 10_000)

    def evaluate(self, model: Model, text: Examples, scoring: Scoring) -> dict[str, Any]:
        """Each text seeks its partner among all partners and negatives. One that repeats counts once."""
        examples = list(text.usable())
        others = {other: None for example in examples for other in example[1:] if other}
        places = {other: place for place, other in enumerate(others)}
        anchors, candidates = model.embed([example[0] for example in examples]), model.embed(list(others))
        candidates = candidates / np.maximum(np.linalg.norm(candidates, axis=1, keepdims=True), 1e-12)
        ranks = np.zeros(len(examples))
        for number, (anchor, example) in enumerate(zip(anchors, examples, strict=True)):
            scores = candidates @ anchor
            ranks[number] = (scores >= scores[places[example[1]]]).sum()
        return dict(
            accuracy=float((ranks == 1).mean()), mrr=float((1 / ranks).mean()), examples=len(examples)
        )

    def closing_sample(self, model: Model, prompts: Sequence[tuple[str, str]]) -> str:
        return ""
