"""Word dropout, as a task that a recipe can name: blank noising, in Xie et al. (2017)."""

from typing import Any

import numpy as np

import flaxformer_lite as fl

RATE = 0.1
BLANK = 0
"""The unknown token of a tokenizer that was learnt here. No text makes it."""


class WordDropout(fl.Task):
    """Some input tokens are hidden, so that no passage can be learnt by heart. Targets stay."""

    def batch(self, batch: dict[str, np.ndarray], step: Any) -> dict[str, np.ndarray]:
        if not step.is_training:
            return batch
        tokens = batch["tokens"].copy()
        for row, number in zip(tokens, batch["rows"], strict=True):
            row[np.random.default_rng([step.seed, step.number, number]).random(len(row)) < RATE] = BLANK
        return batch | {"tokens": tokens}
