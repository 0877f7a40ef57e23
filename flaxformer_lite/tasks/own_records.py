"""Reading records for a task that names its own fields: one example to a row."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flaxformer_lite.data.batches import Arrays, Indices, Rows
from flaxformer_lite.data.records import Records
from flaxformer_lite.data.text import Text
from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.model import Model
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.tasks.data_task import DataTask, RowShape, Settings
from flaxformer_lite.tasks.task import Task

logger = logging.getLogger(__name__)


class RecordRows(Rows):
    packed = True

    def __init__(self, examples: Sequence[Mapping[str, Any]], name: str, shape: RowShape) -> None:
        every = [
            _completed(example, f"Record {number} of {name}") for number, example in enumerate(examples, 1)
        ]
        forms = [{key: x.ndim for key, x in example.items()} for example in every]
        if odd := [number for number, form in enumerate(forms, 1) if form != forms[0]]:
            raise UserError(
                f"The task's example() gave other arrays for record {odd[0]} of {name} than for the first."
            )
        sizes = [max(x.size for x in example.values()) for example in every]
        self.examples = [example for example, size in zip(every, sizes, strict=True) if size <= shape.length]
        self.count, self.left_out = len(self.examples), len(every) - len(self.examples)
        too_long = f"longer than {shape.length} tokens ({shape.setting})"
        if not self.count:
            raise UserError(f"Every record in {name} is {too_long}.")
        if self.left_out:
            logger.warning(f"{name}: left out {self.left_out:,} {too_long}; the longest has {max(sizes):,}.")
        self.length = min(shape.length, -(-max(size for size in sizes if size <= shape.length) // 8) * 8)
        self.tokens = max(1, round(sum(float(example["weights"].sum()) for example in self.examples)))
        self._dtypes = {
            key: np.float32 if key == "weights" or any(e[key].dtype.kind == "f" for e in every) else np.int32
            for key in forms[0]
        }

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        def stacked(key: str) -> np.ndarray:
            values = [self.examples[index][key] for index in indices]
            padded = [np.pad(x, (0, self.length - len(x))) if x.ndim else x for x in values]
            return np.array(padded, self._dtypes[key])

        out = {key: stacked(key) for key in self._dtypes}
        return out | {"weights": out["weights"].reshape(len(indices), -1)}


def _completed(example: Mapping[str, Any], place: str) -> Arrays:
    """Check an example, and add `segments` for its padding and `weights` for its targets or its row."""
    arrays = {name: np.asarray(value) for name, value in example.items()}
    for name, array in arrays.items():
        if array.ndim > 1 or array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise UserError(
                f"{place}: the task's example() gave {str(example[name])[:40]!r} as {name}, which is not a "
                "number or a list of them."
            )
    marks = {mark: np.ones(len(arrays[name]), int) for name, mark in _MARKS.items() if name in arrays}
    return marks | {"weights": np.ones(np.shape(arrays.get("targets", 0)))} | arrays


_MARKS = {"tokens": "segments", "source": "source_segments"}


class OwnRecords(DataTask):
    name, reads = "own records", (Records,)

    def __init__(self, task: Task) -> None:
        self.task = task

    def rows(self, text: Records, shape: RowShape) -> Rows:
        return RecordRows([self.task.example(record, shape.tokenizer) for record in text], text.name, shape)

    def check(self, config: ModelConfig, text: Text) -> None:
        """Accept any model, since only the user's task knows which it suits."""

    def fitted_defaults(self, given: Settings, fitted: Settings) -> Settings:
        return {"model.init": "fan_in"}  # A head of the task's own needs a model that is not the identity.

    def closing_sample(self, model: Model, prompts: Sequence[tuple[str, str]]) -> str:
        return ""
