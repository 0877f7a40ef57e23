"""A branch: a new run that goes on from another's checkpoint, optimizer and place in the data."""

import dataclasses
import json
import logging

import numpy as np
from jaxtyping import Float

from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.recipes.resuming import BOOKKEEPING, LENGTH_KEYS, another_run
from flaxformer_lite.recipes.schema import Recipe, make_recipe
from flaxformer_lite.runs.plan import Plan
from flaxformer_lite.storage.checkpoints import read_checkpoint
from flaxformer_lite.storage.directory import RunConfig, RunDirectory
from flaxformer_lite.storage.snapshot import DamagedError, copy_snapshot, verify
from flaxformer_lite.training.optimizers import rate_factor

logger = logging.getLogger(__name__)

_SCHEDULE_KEYS = (
    *LENGTH_KEYS, "optimizer.learning_rate", "optimizer.schedule", "optimizer.warmup_steps",
    "optimizer.decay_fraction", "optimizer.final_fraction",
)  # fmt: skip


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
        """Return the run whose settings apply: the parent, until the branch has a checkpoint of its own."""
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
        was, would_be = (self._rates(recipe) for recipe in (make_recipe(stored.settings), plan.spec.recipe))
        # A run stores only its last schedule. Its metrics show whether it had another before.
        rows = [x for x in self.parent.read_metrics() if "learning_rate" in x and 0 < x["step"] <= self.step]
        at, logged = [row["step"] - 1 for row in rows], [row["learning_rate"] for row in rows]
        if keys := [key for key in stored.changed_keys if key not in (*_SCHEDULE_KEYS, *BOOKKEEPING)]:
            logger.warning(
                f"{keys[0]} was changed when {self.parent.name} resumed, so no unbroken run with these "
                "settings equals this branch."
            )
        elif not np.allclose(logged, was[at], rtol=1e-4, atol=0):
            if not np.allclose(logged, would_be[at], rtol=1e-4, atol=0):
                logger.warning(
                    f"{self.parent.name} was lengthened, or given another schedule, when it resumed, so no "
                    "unbroken run equals this branch."
                )
        elif (differs := np.flatnonzero(~np.isclose(was, would_be, rtol=1e-6, atol=0))).size:
            logger.warning(
                f"From step {differs[0] + 1:,}, {self.parent.name} had other learning rates than this "
                "schedule has, so the branch will not equal a run that had it from the start. For that, "
                "branch before either rate begins to fall."
            )

    def _rates(self, recipe: Recipe) -> Float[np.ndarray, " steps"]:
        """Compute a recipe's learning rates up to the branch."""
        factors = rate_factor(recipe.optimizer, recipe.train.steps or 0, np.arange(self.step), np)
        return recipe.optimizer.learning_rate * np.asarray(factors)

    def copy_into(self, run: RunDirectory, stored: RunConfig) -> None:
        """Copy the parent's state. The checkpoint comes last: until it is whole, the run has not begun."""
        parent = self.parent
        start = stored.start.model_copy(update={"branch": self.name})
        records = stored.model_dump(exclude={"format", "recipe", "tokenizer"}) | dict(start=start)
        run.write_config(stored.settings, parent.read_tokenizer(stored), **records)
        run.write_data_plan(json.loads(parent.read_data_plan() or "null"))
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
