"""A run on the current target: its strategy, and the functions that it runs. No array is made."""

import copy
import dataclasses
import functools
from typing import Any

import jax
import numpy as np
import optax

from flaxformer_lite.data.batches import Arrays
from flaxformer_lite.errors import UserError
from flaxformer_lite.model.part_checks import check_behaviour
from flaxformer_lite.model.precision import compute_dtype, with_float16_if_faster
from flaxformer_lite.recipes.completing import complete
from flaxformer_lite.recipes.request import Request
from flaxformer_lite.recipes.resolving import resolve
from flaxformer_lite.recipes.spec import Draft, RunSpec
from flaxformer_lite.runs.placement import (
    check_fits,
    choose_loss_chunk,
    choose_microbatches,
    choose_strategy,
    estimated_bytes,
    needs_remat,
)
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.tasks.facts import Step
from flaxformer_lite.tasks.scoring import task_batch
from flaxformer_lite.tasks.task import overrides
from flaxformer_lite.training.objective import Objective
from flaxformer_lite.training.optimizers import make_optimizer, own_optimizer
from flaxformer_lite.training.step import LOSS_SCALE, STEP, create_state, eval_step, train_step

LARGE_TABLE = 2**22
"""With fewer values in the output table, the logits take too little time to be worth skipping."""


class Plan:
    def __init__(self, spec: RunSpec, *, microbatches: int | None = None, remat: bool = False) -> None:
        """Microbatches and recomputing suit the machine, so those that are chosen here are not stored."""
        self.spec, recipe, workload = spec, spec.recipe, spec.workload
        assert recipe.train.steps and recipe.train.batch_size
        self.steps, self.batch_size = recipe.train.steps, recipe.train.batch_size
        self.strategy = strategy = choose_strategy(workload, recipe.parallel)
        rows = spec.train_rows
        microbatches = microbatches or recipe.train.microbatches
        if remat or (
            self._may_recompute and needs_remat(workload, strategy, rows, self.batch_size, microbatches)
        ):
            workload = workload.recomputing()
        self.microbatches = choose_microbatches(workload, strategy, rows, self.batch_size, microbatches)
        self.workload = workload = choose_loss_chunk(
            workload, strategy, rows, self.batch_size, self.microbatches
        )
        self.estimated_bytes = estimated_bytes(workload, strategy, rows, self.batch_size, self.microbatches)
        self.local_rows = strategy.local_rows(self.batch_size, self.microbatches)
        self.objective = Objective(
            with_float16_if_faster(workload.config),
            spec.request.parts,
            loss=spec.task.loss,
            encode=spec.task.encode if overrides(spec.task, "encode") else None,
            batch_size=self.batch_size,
            frozen={name: (m.config, m.parts) if m else None for name, m in workload.frozen.items()},
            token_loss=spec.request.functions.get("train.loss"),
            lora=spec.tuning,
            seed=recipe.train.seed,
            label_smoothing=recipe.train.label_smoothing,
            consistency=recipe.train.consistency,
            loss_chunk=workload.loss_chunk,
            skips_uncounted=_few_targets_count(spec),
            clip=recipe.optimizer.clip,
        )

    @property
    def _may_recompute(self) -> bool:
        return self.spec.request.settings.get("model.remat") is not False

    def leaner(self) -> "Plan | None":
        """Return a plan with the same gradient that needs less memory, if there is one."""
        remat = self.objective.config.remat
        if self.local_rows.shape[2] > 1:
            return Plan(self.spec, microbatches=2 * self.microbatches, remat=remat)
        return (
            Plan(self.spec, microbatches=self.microbatches, remat=True)
            if self._may_recompute and not remat
            else None
        )

    @functools.cached_property
    def optimizer(self) -> optax.GradientTransformation:
        recipe, specs = self.spec.recipe, self.spec.workload.trained
        if (given := self.spec.request.functions.get("optimizer.function")) is not None:
            return own_optimizer(given, recipe.optimizer, self.steps)
        dtype, axis_name = compute_dtype(with_float16_if_faster(recipe.model)), self.strategy.axis_name
        return make_optimizer(recipe.optimizer, self.steps, specs, dtype=dtype, axis_name=axis_name)

    @functools.cached_property
    def abstract_state(self) -> Any:
        layout, specs = self.strategy.layout, self.spec.workload.trained
        state = jax.eval_shape(
            functools.partial(create_state, optimizer=self.optimizer), layout.abstract(specs)
        )
        return layout.abstract_like(state, specs)

    @functools.cached_property
    def train_step(self) -> Any:
        return self.strategy.compile(functools.partial(train_step, self.objective), state=self.abstract_state)

    @functools.cached_property
    def eval_step(self) -> Any:
        return self.strategy.compile(functools.partial(eval_step, self.objective))

    @functools.cached_property
    def in_float32(self) -> "Plan":
        """Return this plan in float32, with the same state and batches, for when float16 overflows."""
        state, wide = self.abstract_state, copy.copy(self)
        config = dataclasses.replace(self.objective.config, dtype="float32")
        wide.objective, wide.abstract_state = dataclasses.replace(self.objective, config=config), state
        for name in ("train_step", "eval_step"):
            vars(wide).pop(name, None)
        return wide

    @property
    def is_float16(self) -> bool:
        return self.objective.config.dtype == "float16"

    def batch(self, step: int, rows_seen: int) -> dict[str, np.ndarray]:
        """This process's rows of update number `step`, counted from 0."""
        seed = self.spec.recipe.train.seed
        return self.spec.train_rows.training_batch(seed, step, self.batch_size, self.local_rows, rows_seen)

    def first_batch(self) -> Arrays:
        return task_batch(self.spec.task, self.batch(0, 0), Step(0, self.objective.seed, True))

    def lower(self) -> Any:
        """Lower the training step for the target's compiler."""
        strategy, batch = self.strategy, self.first_batch()
        batch = with_loss_scale(batch, 1.0, 0) if self.is_float16 else batch
        frozen = self.spec.workload.abstract_frozen(strategy.layout)
        return self.train_step.lower(
            *strategy.spread((self.abstract_state, frozen)), strategy.abstract_batch(batch)
        )


def _few_targets_count(spec: RunSpec) -> bool:
    """Say whether skipping the logits of prompts and padding saves more than making the others twice costs.

    A user's own loss may read any position, so it gets them all.
    """
    task, rows, config = spec.task, spec.train_rows, spec.recipe.model
    share = rows.tokens / (rows.count * rows.length * task.sequences)
    is_built_in = getattr(task.loss, "__module__", "").startswith("flaxformer_lite.")
    return (
        is_built_in and config.vocab_size * config.width >= LARGE_TABLE and (task.generates or share < 0.55)
    )


def with_loss_scale(batch: Arrays, scale: float, step: int) -> Arrays:
    shape = batch["rows"].shape
    return batch | {LOSS_SCALE: np.full(shape, scale, np.float32), STEP: np.full(shape, step, np.int32)}


def plan_draft(draft: Draft) -> Plan:
    """Choose the strategy, and complete the draft for it. A run's state must fit before it is tokenized."""
    strategy = choose_strategy(draft.workload, draft.recipe.parallel)
    if draft.run:
        check_fits(draft.workload, strategy, draft.recipe.train.sequence_length or draft.recipe.model.context)
    return Plan(complete(draft, strategy.row_shards))


def plan_training(request: Request, run: RunDirectory) -> Plan:
    plan = plan_draft(resolve(request, run))
    check_fits(plan.workload, plan.strategy, plan.spec.train_rows.length, plan.estimated_bytes)
    if plan.spec.task.generates and plan.strategy.name != "pmap" and jax.process_count() > 1:
        raise UserError(
            "On several hosts, each writes its own replies, so it needs a whole copy of the model. "
            "Set parallel.strategy=pmap, or train on one host."
        )
    check_behaviour(plan.spec.recipe.model, request.parts)
    return plan
