"""Comparing two models on the same examples, by the paired bootstrap (Koehn 2004)."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from flaxformer_lite.tasks.facts import Prediction
from flaxformer_lite.tasks.predictions import aggregated, examples_with, score_columns
from flaxformer_lite.tasks.task import Task

RESAMPLES = 1000
FEWEST = 10
"""With fewer examples than this, the bootstrap's interval would be far too narrow, so there is none."""

Columns = Mapping[str, np.ndarray]
Aggregate = Callable[[Columns], Mapping[str, float]]


class Difference(NamedTuple):
    score: float
    other: float
    interval: tuple[float, float] | None = None
    """The 95% percentile interval of score - other."""
    examples: int | None = None
    """How many examples have this score, or how many parts of the data were resampled."""


def compare(ours: tuple[Aggregate, Columns], theirs: tuple[Aggregate, Columns]) -> dict[str, Difference]:
    """Compare the scores that both sides have. Each side's columns have a row for each example."""
    count, random = len(next(iter(ours[1].values()), ())), np.random.RandomState(0)

    def scores(rows: np.ndarray) -> dict[str, tuple[float, float]]:
        first, second = (f({name: x[rows] for name, x in columns.items()}) for f, columns in (ours, theirs))
        return {name: (first[name], second[name]) for name in first if name in second}

    resamples = [
        scores(random.randint(count, size=count)) for _ in range(RESAMPLES if count >= FEWEST else 0)
    ]

    def examples(name: str) -> int:
        return min(examples_with(name, columns) for _, columns in (ours, theirs))

    def interval(name: str) -> tuple[float, float] | None:
        gaps = [each[name][0] - each[name][1] for each in resamples if name in each]
        if examples(name) < FEWEST or not (gaps and np.isfinite(gaps).all()):
            return None
        low, high = np.percentile(gaps, [2.5, 97.5]).tolist()
        return low, high

    whole = scores(np.arange(count)) if count else {}
    return {name: Difference(*pair, interval(name), examples(name)) for name, pair in whole.items()}


def compare_predictions(
    tasks: tuple[Task, Task], pairs: Sequence[tuple[Prediction, Prediction]]
) -> dict[str, Difference]:
    ours, theirs = (
        (functools.partial(aggregated, task), score_columns([pair[side] for pair in pairs]))
        for side, task in enumerate(tasks)
    )
    return compare(ours, theirs)


def compare_sums(ours: Columns, theirs: Columns) -> dict[str, Difference]:
    """Compare scores that are ratios of sums, such as nats over tokens, on the rows that both sides scored.

    Each row holds its share of the two sums. A score whose denominators differ cannot be compared.
    """

    def ratios(columns: Columns) -> dict[str, float]:
        return {name: float(x[:, 0].sum() / x[:, 1].sum()) for name, x in columns.items()}

    found: dict[str, Difference] = {}
    for name in (name for name in ours if name in theirs and ours[name].shape == theirs[name].shape):
        shared = (ours[name][:, 1] > 0) & (theirs[name][:, 1] > 0)
        first, second = ours[name][shared], theirs[name][shared]
        if np.array_equal(first[:, 1], second[:, 1]):
            found |= compare((ratios, {name: first}), (ratios, {name: second}))
    return found
