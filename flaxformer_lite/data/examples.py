"""The example store: examples are tokenized once into named columns, which are memory-mapped from then on."""

import array
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from flaxformer_lite.data.batches import Arrays
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.tokens import stored
from flaxformer_lite.errors import UserError
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

Columns = Mapping[str, Any]
"""One sequence: numbers, and lists of numbers, by name."""
Encode = Callable[[Any], Columns | Sequence[Columns]]
"""Turns an example into one sequence, or several."""

BYTES, CUT, _COUNT = "_bytes", "_cut", "_count"
"""A sequence may say how many bytes its targets spell, and whether it was truncated. No batch holds these."""


class Tokenized:
    """The sequences of every example of a dataset, in order."""

    def __init__(self, dataset: Dataset, tokenizer: Tokenizer, encode: Encode, form: str | None) -> None:
        """`form` names what `encode` does, as a key in the cache. Without one, nothing is cached."""
        self.name, self.unit = dataset.name, dataset.kind.unit
        words = stored(dataset, form, tokenizer, "i4", lambda: _written(dataset, encode))
        count, size = words[-2:].tolist()
        self.is_list: dict[str, bool] = json.loads(words[-2 - size : -2].tobytes())
        end = len(words) - 2 - size
        table = np.array(words[end - count * (1 + 2 * len(self.is_list)) : end]).reshape(count, -1)
        self.example: Int[np.ndarray, " sequences"] = table[:, 0]
        self._sizes, self._is_float = table[:, 1::2], table[:, 2::2] > 0
        self._starts = np.cumsum(self._sizes, dtype=np.int64).reshape(self._sizes.shape) - self._sizes
        self._words, self._numbers = np.asarray(words), {name: n for n, name in enumerate(self.is_list)}
        self.dtypes = {
            name: np.float32 if name == "weights" or self._is_float[:, n].any() else np.int32
            for name, n in self._numbers.items()
            if name not in (BYTES, CUT, _COUNT)
        }

    def lengths(self, name: str) -> Int[np.ndarray, " sequences"]:
        return self._sizes[:, self._numbers[name]]

    @property
    def longest(self) -> Int[np.ndarray, " sequences"]:
        """Return the length of each sequence's longest list."""
        return self._sizes.max(axis=1)

    def total(self, name: str, sequences: Int[np.ndarray, " chosen"]) -> int | None:
        """Sum a column of numbers over some sequences, or return None if there is no such column."""
        if name not in self._numbers:
            return None
        words = self._words[self._starts[sequences, self._numbers[name]]]
        return round(float(words.view(np.float32 if name == _COUNT else np.int32).sum(dtype=np.float64)))

    def targets(self, sequences: Int[np.ndarray, " chosen"]) -> int:
        """Count what the loss counts in these sequences."""
        return max(1, self.total(_COUNT, sequences) or 0)

    def read(self, sequence: int) -> Arrays:
        columns = {}
        for name in self.dtypes:
            start, size = self._starts[sequence, n := self._numbers[name]], self._sizes[sequence, n]
            words = self._words[start : start + size]
            values = words.view(np.float32) if self._is_float[sequence, n] else words
            columns[name] = values if self.is_list[name] else values[0]
        return columns


def next_tokens(ids: Sequence[int], counted: Sequence[bool], prefix: str = "") -> dict[str, Any]:
    """Make the columns for predicting each id from those before it. Only `counted` ids have weight."""
    return {f"{prefix}tokens": ids[:-1], f"{prefix}targets": ids[1:], f"{prefix}weights": counted[1:]}


def _written(dataset: Dataset, encode: Encode) -> Iterator[Any]:
    """Yield the store's words: all values, a table of their sizes, the columns' names, and two counts."""
    table, form, pending, count = array.array("i"), None, list[np.ndarray](), 0
    for index, example in enumerate(dataset):
        place = f"{dataset.name}, {dataset.kind.unit} {index + 1}"
        try:
            made = encode(example)
        except UserError as error:
            raise UserError(f"{place}: {error.wording}") from error
        for sequence in [made] if isinstance(made, Mapping) else made:
            columns = _checked(sequence, place)
            if (form := form or {name: x.ndim > 0 for name, x in columns.items()}) != {
                name: x.ndim > 0 for name, x in columns.items()
            }:
                raise UserError(f"{place}: the task's example() gave other arrays than for the first.")
            table.append(index)
            for name in form:
                is_float = columns[name].dtype.kind == "f" and columns[name].size > 0
                table.extend((columns[name].size, is_float))
                pending.append(columns[name].astype("<f4" if is_float else "<i4").ravel().view("<i4"))
            count += 1
        if len(pending) > 2**12:
            yield np.concatenate(pending)
            pending = []
    if form is None:
        raise UserError(f"{dataset.name} holds no {dataset.kind.unit}s.")
    names = json.dumps(form).encode()
    names += b" " * (-len(names) % 4)
    yield from (*pending, table, np.frombuffer(names, "<i4"), [count, len(names) // 4])


def _checked(sequence: Columns, place: str) -> Arrays:
    """Check a sequence, and add `weights` for its targets or for the whole of it."""
    if not isinstance(sequence, Mapping):
        raise UserError(f"{place}: the task's example() must give a dict, or a list of them.")
    columns = {name: np.asarray(value) for name, value in sequence.items()}
    for name, x in columns.items():
        if x.ndim > 1 or x.dtype.kind not in "biuf" or (x.dtype.kind == "f" and not np.isfinite(x).all()):
            raise UserError(
                f"{place}: the task's example() gave {str(sequence[name])[:40]!r} as {name}, which is not a "
                "number or a list of them."
            )
    columns.setdefault("weights", np.ones(np.shape(columns.get("targets", 0)), np.int32))
    lists = [x for name, x in columns.items() if name.endswith("weights") and x.ndim]
    return columns | {_COUNT: np.asarray(float(sum(x.sum() for x in lists or [columns["weights"]])))}
