"""Predicting running text."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from flaxformer_lite.data import kinds
from flaxformer_lite.data.batches import Rows, Windows
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.tokens import marks_between, text_store, windows_of
from flaxformer_lite.decoding.decoder import bucket
from flaxformer_lite.errors import check_whole
from flaxformer_lite.inference.model import Model
from flaxformer_lite.tasks.facts import Architecture, Facts, RowShape, Scoring, Settings
from flaxformer_lite.tasks.scoring import token_scores
from flaxformer_lite.tasks.task import Task


def small_text_defaults(given: Settings) -> Settings:
    """Suggest settings for a text so small that it is read many times. They were tuned on two of 1 MB."""
    rate = given.get("optimizer.learning_rate", 0.025)
    return {
        "optimizer.learning_rate": rate,
        "optimizer.adam_learning_rate": min(rate, 0.005),
        "optimizer.weight_decay": round(min(0.0025 / rate, 0.4), 4),  # A step decays by this times the rate.
        "optimizer.momentum": 0.95,
        "optimizer.decay_fraction": 0.6,
        "model.dropout": 0.06,
    }


@dataclasses.dataclass(frozen=True)
class LanguageModelling(Task):
    name, reads = "language modelling", (kinds.TEXT, kinds.IDS)
    evaluation_options = ("window", "stride")
    next_command = 'generate {} --prompt "The"'

    def accepts(self, kind: kinds.Kind | None, model: Architecture) -> bool:
        return True

    def suggest(self, facts: Facts) -> Settings:
        given = facts.given
        is_muon = given.get("optimizer.kind") != "adamw" and not given.get("optimizer.function")
        if facts.is_free and is_muon and facts.size <= 2e6 and not given.get("train.flops"):
            return small_text_defaults(given)
        return super().suggest(facts)

    def rows(self, dataset: Dataset, shape: RowShape) -> Rows:
        tokenizer, always_start = shape.tokenizer, shape.tokenizer.starts_every_window
        return windows_of(
            dataset, tokenizer, shape.length, marks_between(tokenizer), always_start=always_start
        )

    def evaluate(self, model: Model, dataset: Dataset, shape: RowShape, options: Scoring) -> dict[str, Any]:
        store, length = text_store(dataset, model.tokenizer), shape.length
        stride = None if options.stride is None else check_whole("stride", options.stride, 1, length)
        if len(store) <= length:  # A short file needs no long window.
            length, stride = bucket(len(store), length), None
        start, always_start = model.tokenizer.start_id, model.tokenizer.starts_every_window
        rows = Windows(store, length, start, always_start=always_start, stride=stride)
        rows.bytes = dataset.size
        return token_scores(model, rows)

    def closing_sample(self, model: Model, prompts: Sequence[tuple[str, str]]) -> str:
        return model.generate([""], max_tokens=min(model.config.context, 128), seed=0)[0].strip()
