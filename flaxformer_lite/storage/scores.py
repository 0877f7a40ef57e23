"""A run's scores on its held-out data, before and after training."""

import contextlib
from typing import NamedTuple

import pydantic

from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.directory import RunDirectory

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
    """This is what scores.json holds: how one checkpoint's predictions compare with the starting model's."""

    step: int
    scores: dict[str, HeldOutScore]


def held_out_scores(run: RunDirectory, step: int) -> dict[str, HeldOutScore]:
    """Return the scores of the checkpoint at `step` by name, the task's main score first and `loss` last."""
    config, found = run.read_config(), dict[str, HeldOutScore]()
    rows = {}
    with contextlib.suppress(UserError):  # A spoilt log does not keep the model from loading.
        rows = {row["step"]: row for row in run.read_metrics() if "valid_loss" in row}
    is_comparable = step > 0 and not any(change < step for change in config.rescaled_after)
    before = rows.get(0, {}) if is_comparable else {}
    with contextlib.suppress(OSError, pydantic.ValidationError):
        stored = StoredScores.model_validate_json((run.path / SCORES_FILE).read_bytes())
        found = stored.scores if stored.step == step else {}
    for key in sorted(rows.get(step, {}), key=lambda key: key == "valid_loss"):
        if key.startswith("valid_"):
            found.setdefault(key.removeprefix("valid_"), HeldOutScore(rows[step][key], before.get(key)))
    return found
