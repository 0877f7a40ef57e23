"""A file of predictions: JSON Lines, with a line for each example."""

import contextlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.storage.buckets import destination
from flaxformer_lite.storage.files import atomic_file
from flaxformer_lite.tasks.facts import Prediction

_OPENING = b'{"example": '


def prediction_record(number: int, ours: Prediction, theirs: Prediction | None) -> dict[str, Any]:
    def result(prediction: Prediction) -> dict[str, Any]:
        scores = {name: float(x) for name, x in prediction.scores.items() if not name.startswith("_")}
        return {"output": prediction.output} | {name: x for name, x in scores.items() if math.isfinite(x)}

    record = {"example": number, "input": ours.input, "reference": ours.reference} | result(ours)
    return record | ({"against": result(theirs)} if theirs else {})


@contextlib.contextmanager
def prediction_file(name: str | os.PathLike) -> Iterator[Callable[[dict[str, Any]], object]]:
    """Yield a function that writes a record. The file replaces only an earlier file of predictions."""
    if (suffix := Path(name).suffix.lower()) in (".csv", ".tsv", ".xlsx", ".parquet", ".gz"):
        raise UserError(f"{argument('predictions')} writes JSON Lines, and not {suffix}. Name a .jsonl file.")
    with destination(name) as path:
        if path.exists() and not (path.is_file() and _is_replaceable(path)):
            raise UserError(
                f"{name} exists, and is not a file of predictions. Choose another {argument('predictions')}."
            )
        with atomic_file(path.resolve()) as file:
            yield lambda record: file.write(f"{as_json(record)}\n".encode())


def as_json(value: Any) -> str:
    text = json.dumps(
        value, ensure_ascii=False, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)
    )
    # Some readers end a line at these, and UTF-8 cannot hold a lone surrogate.
    return re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _is_replaceable(path: Path) -> bool:
    with path.open("rb") as file:
        line = file.readline(2**24)
    return not line or (line.startswith(_OPENING) and b', "reference": ' in line and b', "output": ' in line)
