"""A file of predictions: JSON Lines, with a line for each example."""

import contextlib
import json
import math
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from flaxformer_lite.addresses import is_remote
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.storage.buckets import destination
from flaxformer_lite.storage.files import atomic_file
from flaxformer_lite.tasks.facts import Prediction

_FIELDS = ["example", "input", "reference", "output"]


def prediction_record(number: int, ours: Prediction, theirs: Prediction | None) -> dict[str, Any]:
    def result(prediction: Prediction) -> dict[str, Any]:
        scores = {name: float(x) for name, x in prediction.scores.items() if not name.startswith("_")}
        return {"output": prediction.output} | {name: x for name, x in scores.items() if math.isfinite(x)}

    record = {"example": number, "input": ours.input, "reference": ours.reference} | result(ours)
    return record | ({"against": result(theirs)} if theirs else {})


@contextlib.contextmanager
def prediction_file(
    name: str | os.PathLike, inputs: Collection[str]
) -> Iterator[Callable[[dict[str, Any]], object]]:
    """Yield a function that writes a record. The file replaces only an earlier file of predictions.

    `inputs` are the real paths or the addresses of the data.
    """
    if (suffix := Path(name).suffix.lower()) in (".csv", ".tsv", ".xlsx", ".parquet", ".gz"):
        raise UserError(f"{argument('predictions')} writes JSON Lines, and not {suffix}. Name a .jsonl file.")
    given = os.fspath(name)
    if (given if is_remote(given) else os.path.realpath(os.path.expanduser(given))) in inputs:
        raise UserError(f"{name} is the data that is scored. Choose another {argument('predictions')}.")
    refusal = UserError(
        f"{name} exists, and is not a file of predictions as they were written. Choose another "
        f"{argument('predictions')}."
    )
    with destination(name) as path:
        if (old := _scores_in(path) if path.exists() else set()) is None:
            raise refusal
        with atomic_file(path.resolve()) as file:
            new = set[str]()

            def write(record: dict[str, Any]) -> None:
                new.update(_scores(record))
                file.write(f"{as_json(record)}\n".encode())

            yield write
            if new < old:  # An added number shows only beside the scores that this task gives.
                raise refusal


def as_json(value: Any) -> str:
    text = json.dumps(
        value, ensure_ascii=False, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)
    )
    # Some readers end a line at these, and UTF-8 cannot hold a lone surrogate.
    return re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _scores(record: dict[str, Any]) -> set[str]:
    """Name a record's scores, apart from one that only some examples have."""
    return record.keys() - {*_FIELDS, "against", "valid_json"}


def _scores_in(path: Path) -> set[str] | None:
    """Name the scores in a file of predictions, or return None if it holds anything else."""
    names = set[str]()
    with contextlib.suppress(OSError, ValueError, AttributeError, RecursionError):
        if not path.is_file():
            return None
        with path.open("rb") as file:
            for record in map(json.loads, iter(lambda: file.readline(2**26), b"")):
                names |= (own := _scores(record))
                if list(record)[: len(_FIELDS)] != _FIELDS or any(type(record[x]) is not float for x in own):
                    return None
        return names
    return None
