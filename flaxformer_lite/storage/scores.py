"""A run's scores on its held-out data, before and after training."""

import contextlib
import json
import re
from typing import NamedTuple

import pydantic

from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.storage.files import write_atomically

SCORES_FILE = "scores.json"


class HeldOutScore(NamedTuple):
    after: float
    before: float | None = None
    """The starting model's score, if the run fine-tuned one."""
    interval: tuple[float, float] | None = None
    """The 95% paired bootstrap interval of after - before."""
    examples: int | None = None
    """How many held-out examples it was measured on. None stands for the run's usual validation."""


class StoredScores(pydantic.BaseModel):
    """This is what scores.json holds: the scores of one checkpoint's predictions, and no example."""

    step: int
    valid_loss: float | None
    """With the step, this identifies the checkpoint, since a run may come to a step twice."""
    scores: dict[str, HeldOutScore]
    counts: list[int]
    """How many held-out examples of each source were tried."""


def held_out_scores(run: RunDirectory, step: int) -> dict[str, HeldOutScore]:
    """Return the scores of the checkpoint at `step` by name, the task's main score first and `loss` last."""
    config, rows = run.read_config(), _validations(run)
    stored = _read(run, step, rows)
    is_comparable = step > 0 and not any(change < step for change in config.rescaled_after)
    before, found = rows.get(0, {}) if is_comparable else {}, stored.scores if stored else {}
    for key in sorted(rows.get(step, {}), key=lambda key: key == "valid_loss"):
        if re.fullmatch(
            r"valid_(loss.*|(?!.*\.\d+$).*)", key
        ):  # Not a vector's items, such as experts' loads.
            found.setdefault(key.removeprefix("valid_"), HeldOutScore(rows[step][key], before.get(key)))
    return found


def read_scores(run: RunDirectory, step: int) -> StoredScores | None:
    return _read(run, step, _validations(run))


def _read(run: RunDirectory, step: int, rows: dict[int, dict[str, float]]) -> StoredScores | None:
    with contextlib.suppress(OSError, ValueError):
        stored = StoredScores.model_validate(json.loads((run.path / SCORES_FILE).read_bytes()))
        if (stored.step, stored.valid_loss) == (step, rows.get(step, {}).get("valid_loss")):
            return stored
    return None


def write_scores(run: RunDirectory, step: int, scores: dict[str, HeldOutScore], counts: list[int]) -> None:
    loss = _validations(run).get(step, {}).get("valid_loss")
    stored = dict(
        step=step, valid_loss=loss, scores={name: x._asdict() for name, x in scores.items()}, counts=counts
    )
    write_atomically(run.path / SCORES_FILE, json.dumps(stored, indent=2) + "\n")
    run.store.publish()


def _validations(run: RunDirectory) -> dict[int, dict[str, float]]:
    try:
        return {row["step"]: row for row in run.read_metrics() if "valid_loss" in row}
    except UserError:  # A spoilt log does not keep the model from loading.
        return {}
