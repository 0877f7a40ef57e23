"""Finding out whether a run from an earlier release still gets the tokens that it had.

The old readers and reply masks are gone, so what the run logged is the evidence.
"""

import itertools
import math

import numpy as np

from flaxformer_lite.runs.plan import Plan
from flaxformer_lite.runs.progress import Progress
from flaxformer_lite.runs.trainer import Trainer
from flaxformer_lite.storage import checkpoints
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.storage.snapshot import read_progress
from flaxformer_lite.tasks.task import overrides


def gets_other_tokens(plan: Plan, run: RunDirectory, progress: Progress) -> bool:
    return _counts_other_targets(plan, run, progress) or _validates_otherwise(plan, run)


def _counts_other_targets(plan: Plan, run: RunDirectory, progress: Progress) -> bool:
    """Make the last few batches again, and compare their number of targets with the log's."""
    spec, rows = plan.spec, plan.spec.train_rows
    logged = [row for row in run.read_metrics() if "tokens" in row and row["step"] < progress.step]
    if overrides(spec.task, "loss") or overrides(spec.task, "batch") or rows.streams(0) or rows.batch_size:
        return False
    assert spec.stored is not None
    before, size = (logged or [dict(step=0, tokens=0)])[-1], spec.stored.settings["train.batch_size"]
    steps = zip(
        range(progress.step - 1, before["step"] - 1, -1), itertools.count(progress.rows - size, -size)
    )
    batches = (
        rows.training_batch(spec.recipe.train.seed, n, size, np.arange(size), seen) for n, seen in steps
    )
    return (
        sum(round(float(batch["weights"].sum())) for batch in batches) != progress.tokens - before["tokens"]
    )


def _validates_otherwise(plan: Plan, run: RunDirectory) -> bool:
    """Validate the newest checkpoint that has a validation loss, and compare."""
    folder = next(
        (each for each in checkpoints.folders(run) if checkpoints.valid_loss(each) < math.inf), None
    )
    if folder is None:
        return False
    scale = read_progress(folder).get("loss_scale")
    trainer = Trainer(plan, run.store.fetched(folder), run.store.fetched(run.path / "base"), scale)
    losses = [trainer.validate(rows)["loss"] for _, rows in plan.spec.validation]
    loss = np.average(losses, weights=plan.spec.recipe.data.weights if len(losses) > 1 else None)
    return not math.isclose(loss, checkpoints.valid_loss(folder), rel_tol=1e-3, abs_tol=1e-5)
