"""A resolved recipe on the current target: its strategy, and the functions that it runs. No array is made."""

import copy
import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from flaxformer_lite.data.batches import Arrays, shaped
from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.process import Parallel
from flaxformer_lite.model.part_checks import part_faults
from flaxformer_lite.model.precision import compute_dtype, with_float16_if_faster
from flaxformer_lite.recipes.request import Request
from flaxformer_lite.recipes.resolving import resolve
from flaxformer_lite.recipes.schema import section
from flaxformer_lite.recipes.stages import Resolved
from flaxformer_lite.runs.placement import (
    check_fits,
    choose_loss_chunk,
    choose_microbatches,
    choose_strategy,
    estimated_bytes,
)
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.tasks.sampling import Sampling
from flaxformer_lite.tasks.task import Step, overrides
from flaxformer_lite.training.costs import Workload
from flaxformer_lite.training.objective import Objective
from flaxformer_lite.training.optimizers import make_optimizer, own_optimizer
from flaxformer_lite.training.step import LOSS_SCALE, create_state, eval_step, train_step

logger = logging.getLogger(__name__)


class Plan:
    def __init__(self, resolved: Resolved) -> None:
        self.resolved, recipe, workload = resolved, resolved.recipe, resolved.workload
        assert recipe.train.steps and recipe.train.batch_size
        self.steps, self.batch_size = recipe.train.steps, recipe.train.batch_size
        self.strategy = strategy = choose_strategy(workload, recipe.parallel)
        rows = resolved.train_rows
        self.microbatches = choose_microbatches(
            workload, strategy, rows, self.batch_size, recipe.train.microbatches
        )
        workload = choose_loss_chunk(workload, strategy, rows, self.batch_size, self.microbatches)
        self.estimated_bytes = estimated_bytes(workload, strategy, rows, self.batch_size, self.microbatches)
        self.local_rows = strategy.local_rows(self.batch_size, self.microbatches)
        self.objective = Objective(
            with_float16_if_faster(recipe.model),
            resolved.request.parts,
            loss=resolved.task.loss,
            encode=resolved.task.encode if overrides(resolved.task, "encode") else None,
            batch_size=self.batch_size,
            frozen={name: (m.config, m.parts) if m else None for name, m in workload.frozen.items()},
            token_loss=resolved.request.functions.get("train.loss"),
            lora=resolved.tuning,
            seed=recipe.train.seed,
            label_smoothing=recipe.train.label_smoothing,
            consistency=recipe.train.consistency,
            loss_chunk=workload.loss_chunk,
            clip=recipe.optimizer.clip,
        )

    @functools.cached_property
    def optimizer(self) -> optax.GradientTransformation:
        recipe, specs = self.resolved.recipe, self.resolved.workload.trained
        if (given := self.resolved.request.functions.get("optimizer.function")) is not None:
            return own_optimizer(given, recipe.optimizer, self.steps)
        dtype, axis_name = compute_dtype(recipe.model), self.strategy.axis_name
        return make_optimizer(recipe.optimizer, self.steps, specs, dtype=dtype, axis_name=axis_name)

    @functools.cached_property
    def abstract_state(self) -> Any:
        layout, specs = self.strategy.layout, self.resolved.workload.trained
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
        seed = self.resolved.recipe.train.seed
        return self.resolved.train_rows.training_batch(
            seed, step, self.batch_size, self.local_rows, rows_seen
        )

    def for_task(self, batch: Arrays, step: Step) -> Arrays:
        """What the task makes of a batch. It sees plain rows, however they are laid over the devices."""
        if not overrides(task := self.resolved.task, "batch"):
            return batch
        rows = batch["rows"]
        flat = {name: array.reshape(rows.size, *array.shape[rows.ndim :]) for name, array in batch.items()}
        counts = np.asarray(flat["weights"].any(axis=1))
        made = task.batch(flat, step)
        if not isinstance(made, Mapping) or np.ndim(made.get("weights", ())) != 2:
            raise UserError("A task's batch() must return a dict of arrays, with weights of two axes.")
        arrays = {name: np.asarray(array) for name, array in made.items() if name != "rows"}
        if odd := [name for name, array in arrays.items() if array.shape[:1] != (rows.size,)]:
            raise UserError(f"From the task's batch(), {odd[0]} must have the batch's {rows.size} rows.")
        return shaped(arrays | {"weights": arrays["weights"].astype(np.float32)}, rows, counts)

    def first_batch(self) -> Arrays:
        return self.for_task(self.batch(0, 0), Step(0, self.objective.seed, True))

    def lower(self) -> Any:
        """The training step, ready for the target's compiler."""
        strategy, batch = self.strategy, self.first_batch()
        batch = with_loss_scale(batch, 1.0) if self.is_float16 else batch
        frozen = self.resolved.workload.abstract_frozen(strategy.layout)
        return self.train_step.lower(
            *strategy.spread((self.abstract_state, frozen)), strategy.abstract_batch(batch)
        )


def with_loss_scale(batch: Arrays, scale: float) -> Arrays:
    return batch | {LOSS_SCALE: np.full(batch["rows"].shape, scale, np.float32)}


def plan_training(request: Request, run: RunDirectory) -> Plan:
    """Refuses a run that cannot fit, and does so before tokenizing if its state alone is too large."""

    def row_shards(workload: Workload) -> int:
        strategy = choose_strategy(workload, section(Parallel, request.settings))
        check_fits(workload, strategy, workload.state_bytes(strategy.layout))
        return strategy.row_shards

    plan = Plan(resolve(request, row_shards, run=run))
    check_fits(plan.resolved.workload, plan.strategy, plan.estimated_bytes)
    if isinstance(plan.resolved.task, Sampling) and plan.strategy.name != "pmap" and jax.process_count() > 1:
        raise UserError(
            "On several hosts, each writes its own replies, so it needs a whole copy of the model. "
            "Set parallel.strategy=pmap, or train on one host."
        )
    for fault in part_faults(plan.resolved.recipe.model, request.parts):
        logger.warning(fault)
    return plan
