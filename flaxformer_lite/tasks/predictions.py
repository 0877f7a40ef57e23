"""A task's predictions, and the scores that follow from them."""

import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.model import Model
from flaxformer_lite.tasks.facts import Examples, Prediction
from flaxformer_lite.tasks.task import Task, overrides


def in_batches(
    task: Task, model: Model, examples: Examples, size: int | None, most: int | None = None
) -> Iterator[list[Prediction | None]]:
    """Yield the predictions for the first `most` examples, `size` at a time."""
    count = min(len(examples), most or len(examples))
    for start in range(0, count, size := size or max(1, count)):
        batch = examples.batch(start, min(start + size, count))
        made = task.predict(model, batch)
        made = list(made) if isinstance(made, Iterable) else []
        if len(made) != len(batch) or not all(
            each is None or (isinstance(each, Prediction) and isinstance(each.scores, Mapping))
            for each in made
        ):
            raise UserError(
                f"A task's predict() must give a Prediction with a dict of scores, or None, for each of the "
                f"{len(batch):,} examples that it is given."
            )
        yield made


def score_columns(predictions: Sequence[Prediction]) -> dict[str, np.ndarray]:
    """Stack each score over the examples. An example that lacks one has NaN there."""
    names = dict.fromkeys(name for each in predictions for name in each.scores)
    try:
        return {name: np.array([x.scores.get(name, np.nan) for x in predictions], float) for name in names}
    except (TypeError, ValueError) as error:
        raise UserError(
            f"A Prediction's scores must be numbers, or arrays of one shape ({error})."
        ) from error


def aggregated(task: Task, columns: Mapping[str, np.ndarray]) -> dict[str, float]:
    found = task.aggregate(columns)
    if not isinstance(found, Mapping) or not all(isinstance(x, numbers.Real) for x in found.values()):
        raise UserError(f"A task's aggregate() must return a dict of numbers, not {found!r:.80}.")
    return {name: float(x) for name, x in found.items()}


def summary(task: Task, predictions: Sequence[Prediction | None]) -> dict[str, Any]:
    """Return all that `evaluate` reports of these predictions."""
    if not (made := [each for each in predictions if each is not None]):
        return {}
    means = aggregated(task, columns := score_columns(made))
    fewer = {f"{name}_examples": n for name in means if (n := examples_with(name, columns)) < len(made)}
    return means | {"examples": len(made)} | fewer | dict(task.breakdown(made))


def examples_with(name: str, columns: Mapping[str, np.ndarray]) -> int:
    """Count the examples on which a score rests. One without a column of its own rests on all."""
    if name in columns and columns[name].ndim == 1:
        return int((~np.isnan(columns[name])).sum())
    return len(next(iter(columns.values()), ()))


def badness(task: Task, prediction: Prediction) -> list[float]:
    """Return a key that sorts the worst predictions last."""
    scores = {name: float(x) for name, x in prediction.scores.items() if not name.startswith("_")}
    return [x if name in task.lower_is_better else -x for name, x in scores.items() if not np.isnan(x)]


def validates_examples(task: Task) -> bool:
    return overrides(task, "metrics") or (overrides(task, "predict") and bool(task.validated_metrics))


def validation_scores(task: Task, model: Model, examples: Examples) -> Mapping[str, Any]:
    """Score a run's held-out examples by the task's `metrics`, or else by its predictions."""
    if not overrides(task, "metrics"):
        return summary(task, [x for batch in in_batches(task, model, examples, None) for x in batch])
    if not isinstance(found := task.metrics(model, examples), Mapping):
        raise UserError(f"A task's metrics() must return a dict of numbers, not {found!r}.")
    return found
