"""How good a classifier's answers are, beyond the share that is right."""

import collections
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

logger = logging.getLogger(__name__)

Confusion = Mapping[str, Mapping[str, int]]
"""For each true label, how often each label was given."""


def confusion_of(pairs: Iterable[tuple[str, str]]) -> Confusion:
    """Count pairs of the true label and the predicted one."""
    counts = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    for true, given in pairs:
        counts[true][given] += 1
    return {label: dict(row) for label, row in counts.items()}


def macro_f1(true: np.ndarray, given: np.ndarray) -> float:
    """Average F1 over the labels that were true or were given. Both arrays hold the labels' numbers."""
    counts = np.bincount(np.concatenate([true, given]).astype(int))
    hits = np.bincount(true[true == given].astype(int), minlength=len(counts))
    return float((2 * hits[counts > 0] / counts[counts > 0]).mean())


def label_scores(confusion: Confusion) -> dict[str, Any]:
    """Macro F1 is the mean over the labels that were true or were given. What is 0 / 0 counts as 0."""
    given: collections.Counter[str] = sum(map(collections.Counter, confusion.values()), collections.Counter())
    each, total, right = {}, given.total(), 0
    for label in dict.fromkeys([*confusion, *given]):
        row = confusion.get(label, {})
        hits, true = row.get(label, 0), sum(row.values())
        shares = dict(precision=hits / max(given[label], 1), recall=hits / max(true, 1))
        each[label], right = shares | dict(f1=2 * hits / (true + given[label]), examples=true), right + hits
    macro = float(np.mean([scores["f1"] for scores in each.values()]))
    majority = max(scores["examples"] for scores in each.values()) / total
    return dict(accuracy=right / total, macro_f1=macro, majority=majority, labels=each)


def warn_if_no_better(confusion: Confusion, where: str) -> None:
    scores = label_scores(confusion)
    if scores["accuracy"] <= scores["majority"] and len(confusion) > 1:
        label = max(confusion, key=lambda name: sum(confusion[name].values()))
        logger.warning(
            f"On {where} the model is right {scores['accuracy']:.1%} of the time, which is no better than "
            f"always saying {label[:40]!r} ({scores['majority']:.1%}). "
            f"Its macro F1 is {scores['macro_f1']:.2f}."
        )


def correlations(true: np.ndarray, given: np.ndarray) -> dict[str, float]:
    """Return Spearman's and Pearson's correlations. Both are 0 if either side is constant."""
    from scipy import stats  # Slow to import.

    if not (np.ptp(true) and np.ptp(given)):
        return dict(spearman=0.0, pearson=0.0)
    return dict(
        spearman=float(stats.spearmanr(true, given)[0]), pearson=float(stats.pearsonr(true, given)[0])
    )
