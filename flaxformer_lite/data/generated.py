"""Batches that come from the user's own function of the step."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from flaxformer_lite.data.batches import Arrays, Indices, Rows, shaped, with_dense_mask
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.kinds import BATCHES
from flaxformer_lite.errors import UserError

BatchFunction = Callable[[int], Any]

VALIDATION_STEPS = 8
UNSEEN_STEP = 2**30
"""Without a function for validation, the training function is asked for steps from here on."""

_NAMES = ("tokens", "targets", "weights", "segments", "source", "source_segments")
_OWN = ("positions", "visible")
_FORM = "an array of ids, [rows, length + 1], or a dict with tokens and targets, each [rows, length]"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batches(Dataset):
    """Stands where a dataset would."""

    function: BatchFunction
    first_step: int = 0

    @classmethod
    def of(cls, name: str, function: BatchFunction, first_step: int = 0) -> "Batches":
        return cls(name, BATCHES, "", lambda: iter(()), function=function, first_step=first_step)

    @property
    def statistics(self) -> dict[str, Any]:  # type: ignore[override]
        return dict(size=1_000_000, fingerprint="function")

    def pieces(self) -> Iterator[str]:
        raise UserError(
            "A tokenizer cannot be learnt from a function's batches. Set tokenizer.path or tokenizer.kind."
        )


class Generated(Rows):
    """For validation, `first_step` is where its few batches begin."""

    is_finite = False

    def __init__(
        self, function: BatchFunction, vocab_size: int, first_step: int = 0, has_own_fields: bool = False
    ) -> None:
        self.has_own_fields = has_own_fields
        self.function, self.vocab_size, self.first_step = function, vocab_size, first_step
        self._shapes: dict[str, tuple] = {}
        first = self._batch(first_step)
        self._shapes = {name: array.shape for name, array in first.items()}
        self.batch_size, self.length = first["tokens"].shape
        self.count, self.tokens = VALIDATION_STEPS * self.batch_size, VALIDATION_STEPS * first["tokens"].size
        self.packed = "segments" in first

    def training_batch(
        self, seed: int, step: int, batch_size: int, rows: np.ndarray, seen: int | None = None
    ) -> Arrays:
        batch = {name: array[rows.ravel() % batch_size] for name, array in self._batch(step).items()}
        return shaped(batch, rows, rows < batch_size)

    def all_batches(self, batch_size: int, rows: np.ndarray) -> Iterator[Arrays]:
        steps = [self._batch(self.first_step + step) for step in range(VALIDATION_STEPS)]
        self._all = {name: np.concatenate([batch[name] for batch in steps]) for name in steps[0]}
        return super().all_batches(batch_size, rows)

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        return {name: array[indices] for name, array in self._all.items()}

    def _batch(self, step: int) -> Arrays:
        try:
            given = self.function(step)
        except LookupError as error:
            if step < UNSEEN_STEP:
                raise
            raise UserError(
                f"The batch function failed for step {step:,}, which stands for unseen data in validation "
                f"({error!r}). Pass a function for validation too, as valid_data or data.valid_function."
            ) from error
        if not isinstance(given, Mapping) and np.ndim(given) == 2:
            given = {"tokens": np.asarray(given)[:, :-1], "targets": np.asarray(given)[:, 1:]}
        given = with_dense_mask(given) if isinstance(given, Mapping) else given
        own: Arrays = {}
        if self.has_own_fields and isinstance(given, Mapping) and "tokens" in given:
            own = {name: np.asarray(array) for name, array in given.items() if name not in _NAMES}
            given = {"targets": np.zeros_like(given["tokens"])} | {
                n: x for n, x in given.items() if n in _NAMES
            }
        elif isinstance(given, Mapping):
            own = {name: np.asarray(given[name]) for name in given.keys() & _OWN}
            given = {name: array for name, array in given.items() if name not in _OWN}
        if not isinstance(given, Mapping) or not {"tokens", "targets"} <= given.keys() <= set(_NAMES):
            more = ", ".join(_NAMES[2:] + _OWN)
            raise UserError(f"The batch function must return {_FORM}. It may add {more}.")
        batch = {name: np.asarray(array) for name, array in given.items()}
        shape = batch["tokens"].shape
        batch["weights"] = np.array(batch.get("weights", np.ones(shape)), np.float32)
        for name, array in batch.items():
            expected = self._shapes.get(
                name,
                shape[:1] + batch["source"].shape[1:2]
                if name.startswith("source") and "source" in batch
                else shape,
            )
            if name == "weights" and self.has_own_fields and array.shape == (shape[0], 1):
                expected = self._shapes.get(name, array.shape)
            if array.ndim != 2 or not array.size or array.shape != expected:
                raise UserError(
                    f"In the batch of step {step}, {name} has shape {array.shape}. "
                    f"It must be {_FORM}, of one shape at every step."
                )
            limit = self.vocab_size if name in ("tokens", "targets", "source") else np.inf
            if (
                name != "weights" and array.dtype.kind not in "iub"
            ) or not 0 <= array.min() <= array.max() < limit:
                raise UserError(
                    f"In the batch of step {step}, {name} has {array.dtype} values from {array.min()} to "
                    f"{array.max()}. Ids are whole numbers below model.vocab_size ({self.vocab_size}), and "
                    "nothing is negative."
                )
        for name, array in own.items():
            if array.shape[:1] != shape[:1] or array.shape != self._shapes.get(name, array.shape):
                raise UserError(
                    f"In the batch of step {step}, {name} has shape {array.shape}. It must have "
                    f"{shape[0]} rows, and one shape at every step."
                )
        return own | {
            name: array if name == "weights" else array.astype(np.int32) for name, array in batch.items()
        }
