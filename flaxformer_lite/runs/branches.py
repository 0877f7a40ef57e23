"""A branch: a new run that goes on from another's checkpoint, optimizer and place in the data."""

import dataclasses
import logging

import numpy as np

from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.recipes.resuming import another_run
from flaxformer_lite.recipes.schema import make_recipe
from flaxformer_lite.runs.plan import Plan
from flaxformer_lite.storage.checkpoints import read_checkpoint
from flaxformer_lite.storage.directory import RunConfig, RunDirectory
from flaxformer_lite.storage.snapshot import DamagedError, copy_snapshot, verify
from flaxformer_lite.training.optimizers import rate_factor

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Branch:
    parent: RunDirectory
    step: int

    @classmethod
    def named(cls, name: str) -> "Branch":
        place, _, step = name.rpartition("@")
        if not (place and step.isascii() and step.isdigit()):
            raise UserError(
                f"{argument('branch')} takes a run and a step, as in runs/long@2000, not {name!r}."
            )
        return cls(RunDirectory(place), int(step))

    @property
    def name(self) -> str:
        return f"{self.parent.path.name}@{self.step}"

    def origin_of(self, run: RunDirectory) -> RunDirectory:
        """Whose settings the run takes: its parent's, until it has a checkpoint of its own."""
        if run.has_trained:
            if (began := run.read_config().start.branch) != self.name:
                raise another_run(run, f"it is a branch of {began}" if began else "it is no branch")
            return run
        if not self.parent.is_run:
            raise UserError(
                f"{self.parent.name} is not a run directory, so {argument('branch')} cannot use it."
            )
        try:
            read_checkpoint(self.parent, self.step, lambda folder: None)
        except UserError as error:
            raise UserError(
                f"{error.wording} To keep more checkpoints, train with train.keep_every."
            ) from error
        return self.parent

    def check(self, plan: Plan, stored: RunConfig) -> None:
        if plan.steps <= self.step:
            raise UserError(
                f"A branch at step {self.step:,} needs a train.steps beyond that, not {plan.steps:,}."
            )
        recipes, steps = (make_recipe(stored.settings), plan.spec.recipe), np.arange(self.step)
        was, would_be = (
            each.optimizer.learning_rate * rate_factor(each.optimizer, each.train.steps or 0, steps, np)
            for each in recipes
        )
        if (differs := np.flatnonzero(~np.isclose(was, would_be, rtol=1e-6, atol=0))).size:
            logger.warning(
                f"From step {differs[0] + 1:,}, {self.parent.name} had other learning rates than this "
                "schedule has, so the branch will not equal a run that had it from the start. For that, "
                "branch before either rate begins to fall."
            )

    def copy_into(self, run: RunDirectory, stored: RunConfig) -> None:
        """The checkpoint comes last: until it is whole, the run has not begun."""
        parent = self.parent
        start = stored.start.model_copy(update={"branch": self.name})
        records = stored.model_dump(exclude={"format", "recipe", "tokenizer"}) | dict(start=start)
        run.write_config(stored.settings, parent.read_tokenizer(stored), **records)
        run.write_metrics([row for row in parent.read_metrics() if row["step"] <= self.step])
        if (base := parent.path / "base").exists():
            try:
                verify(parent.store.fetched(base))
            except DamagedError as error:
                raise UserError(f"The base weights in {parent.name} are damaged ({error}).") from error
            copy_snapshot(base, run.path / "base")
        read_checkpoint(
            parent, self.step, lambda folder: copy_snapshot(folder, run.checkpoints / folder.name)
        )
