"""The arrays of a run on their devices: created or restored, stepped, validated, and handed to a saver."""

import ctypes
import functools
import logging
import platform
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxformer_lite.data.batches import Arrays, Rows
from flaxformer_lite.errors import UserError, is_out_of_memory, suggestion
from flaxformer_lite.inference.editing import edited
from flaxformer_lite.inference.loading import open_model, read_base
from flaxformer_lite.inference.model import Model
from flaxformer_lite.inference.weights import LiveWeights
from flaxformer_lite.layers.kernels.quantized import dequantize
from flaxformer_lite.layers.parameters import Param, Params, flatten, initialize, unflatten
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.storing import put
from flaxformer_lite.runs.loss_scaling import LossScaling
from flaxformer_lite.runs.plan import Plan
from flaxformer_lite.storage.snapshot import read_arrays
from flaxformer_lite.tasks.facts import Step
from flaxformer_lite.tasks.scoring import task_batch
from flaxformer_lite.tasks.task import overrides
from flaxformer_lite.training.network import TASK
from flaxformer_lite.training.objective import FROZEN, Sums

logger = logging.getLogger(__name__)


class Trainer:
    state: Any

    def __init__(
        self, plan: Plan, checkpoint: Path | None, base_folder: Path, loss_scale: float | None = None
    ) -> None:
        self.plan, self.spec, self.strategy = plan, plan.spec, plan.strategy
        self._checkpoint, self._loss_scale, self._has_stepped = checkpoint, loss_scale, False
        workload, base = self.spec.workload, dict[str, Any]()
        own: Params = {}
        if workload.keeps_base:
            if self.spec.stored:
                base = read_base(base_folder, workload.specs, self.strategy.layout, workload.base_dtype)
            else:
                base, own = self._starting_params()
        others = {
            name: model.read(self.strategy.layout, model.dtype).params
            for name, model in self.spec.frozen.items()
            if model
        }
        self._learnt = own
        self._begin(base)
        self.base, others = self.strategy.spread((base, others))
        self.samples: list[tuple[str, str]] = []
        """What the task showed of the newest validation."""
        self.updates = int(checkpoint.name) if checkpoint else 0
        self.frozen = self.base | ({FROZEN: others} if others else {})
        if tower := self.spec.tower:
            tower.use(self.strategy.one_copy({"vision": self.base["vision"]}))
            weakref.finalize(self, tower.use, None)

    def _begin(self, base: Params) -> None:
        state = self._restored(self._checkpoint) if self._checkpoint else self._fresh(base, self._learnt)
        self.state = self.strategy.spread(state)
        self.scaling = (
            LossScaling(self.plan, self._loss_scale, self._update, self._numbers)
            if self.plan.is_float16
            else None
        )

    def _fresh(self, base: Params, learnt: Params) -> Any:
        """`learnt` are the task parameters of the starting model. Those that fit this task go on training."""
        recipe, abstract = self.spec.recipe, self.plan.abstract_state
        shardings = jax.tree.map(lambda leaf: leaf.sharding, abstract)
        if recipe.init and not self.spec.tuning.freezes_base:
            own = {name: specs for name, specs in self.spec.workload.trained.items() if name == TASK}
            params, learnt = self._starting_params()
            params |= initialize(jax.random.key(recipe.train.seed), own, shardings=shardings.params)
        else:
            params = initialize(
                jax.random.key(recipe.train.seed), self.spec.workload.trained, shardings=shardings.params
            )
            frozen = flatten(base)  # What trains whole beside the adapters starts as the base has it.
            params = unflatten(
                {
                    path: jnp.array(dequantize(frozen[path]), jnp.float32) if path in frozen else x
                    for path, x in flatten(params).items()
                }
            )
        if specs := flatten(self.spec.workload.trained.get(TASK, {})):
            fitting = {
                path: put(self.strategy.layout, specs[path], np.array(array), np.float32)
                for path, array in flatten(learnt).items()
                if path in specs and specs[path].shape == array.shape
            }
            params[TASK] = unflatten(flatten(params[TASK]) | fitting)
        opt_state = jax.jit(self.plan.optimizer.init, out_shardings=shardings.opt_state)(params)
        return abstract.replace(step=self._count(0), params=params, opt_state=opt_state)

    def _restored(self, checkpoint: Path) -> Any:
        abstract = self.plan.abstract_state
        named = self._named_leaves(abstract.opt_state)
        arrays = read_arrays(
            checkpoint, {"params": abstract.params} | ({"optimizer": named} if named else {})
        )
        opt_state = jax.tree.unflatten(
            jax.tree.structure(abstract.opt_state), [arrays["optimizer"][n] for n in named]
        )
        return abstract.replace(
            step=self._count(int(checkpoint.name)), params=arrays["params"], opt_state=opt_state
        )

    def _count(self, step: int) -> jax.Array:
        return self.strategy.layout.put(np.array(step, np.int32), Param((), ()))

    def _starting_params(self) -> tuple[Params, Params]:
        """Return the parameters of the starting model, and those of its task."""
        spec, recipe, layout = self.spec, self.spec.recipe, self.strategy.layout
        if not recipe.init:
            specs = spec.workload.specs
            shardings = jax.tree.map(layout.sharding, specs)
            return initialize(jax.random.key(recipe.train.seed), specs, shardings=shardings), {}
        if (start := spec.start_from) is None:  # Every checkpoint was damaged, so the run starts again.
            parts = spec.request.parts
            start = open_model(spec.request.model or recipe.init, parts=parts)
            start = edited(start, recipe.model, parts, spec.start.tokens, recipe.train.seed)
        arrays = start.read(layout, spec.tuning.base_dtype)
        return arrays.params, arrays.task_params

    def step(self, step: int, rows_seen: int) -> Sums:
        """Start update number `step`, counted from 0. Reading the result waits for it.

        If the first runs out of memory, it is tried again in less.
        """
        while not self._has_stepped:
            try:
                sums = self.update(step, self.batch(step, rows_seen))
                _return_freed_memory()
                self.read(sums)
                self._has_stepped = True
                return sums
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                # Other hosts would not know of it.
                if not (
                    is_out_of_memory(error) and jax.process_count() == 1 and (leaner := self.plan.leaner())
                ):
                    raise
            self.plan, self.updates, self.state = leaner, step, None  # The failed step was given the state.
            how = ", recomputing activations" if leaner.objective.config.remat else ""
            logger.warning(
                f"The device ran out of memory. Trying {leaner.microbatches:,} microbatch(es){how}."
            )
            self._begin(self.strategy.one_copy(self.base))
        return self.update(step, self.batch(step, rows_seen))

    def batch(self, step: int, rows_seen: int) -> Arrays:
        """Return a step's rows as the task has changed them, which may take sampling from the model."""
        if self.scaling and overrides(self.spec.task, "batch"):
            self.scaling.settle()
        return self._for_task(self.plan.batch(step, rows_seen), step, is_training=True)

    def update(self, step: int, batch: Arrays) -> Sums:
        sums = self.scaling.update(step, batch) if self.scaling else self._update(self.plan, batch)
        self.updates = step + 1
        return sums

    def _update(self, plan: Plan, batch: Arrays) -> Sums:
        self.state, sums = plan.train_step(self.state, self.frozen, self.strategy.place(batch))
        return sums

    def _for_task(self, batch: Arrays, number: int, *, is_training: bool) -> Arrays:
        step = Step(
            number, self.plan.objective.seed, is_training, self.updates, self.plan.steps, self._for_step
        )
        batch = task_batch(self.spec.task, batch, step)
        if step.samples:
            self.samples = step.samples
        return batch

    def _for_step(self, name: str | None) -> Model:
        """Return the model that trains, or a frozen one."""
        spec, placed = self.spec, self.strategy.for_decoding
        if name is None:
            return self.model(placed)
        if name not in spec.frozen:
            raise UserError(f"The task's frozen() names no model {name!r}. {suggestion(name, spec.frozen)}")
        other, tokenizer = spec.frozen[name], spec.tokenizer
        assert tokenizer is not None
        arrays = functools.cache(lambda: placed(self.frozen[FROZEN][name] if other else self.base))
        if other is None:
            return Model(LiveWeights(arrays, arrays), self._config, tokenizer, spec.request.parts)
        return Model(LiveWeights(arrays, arrays), other.config, other.read_tokenizer(), other.parts)

    def _evaluated(self, batch: Arrays) -> dict[str, float]:
        def run(plan: Plan, batch: Arrays) -> Sums:
            return plan.eval_step(self.state.params, self.frozen, self.strategy.place(batch))

        return self.read(self.scaling.evaluate(run, batch) if self.scaling else run(self.plan, batch))

    @property
    def _config(self) -> ModelConfig:
        """Return the model's config in the precision that the steps have now."""
        return (
            self.plan.in_float32 if self.scaling and not self.scaling.scale else self.plan
        ).objective.config

    def check_rows_are_apart(self, rows_seen: int) -> None:
        """Refuse a loss that compares rows, which would depend on how the batch is split."""
        task, rows = self.spec.request.task, self.plan.local_rows
        if (
            task is None
            or self.plan.objective.encode
            or not overrides(task, "loss")
            or rows.shape[2] == rows.size
        ):
            return
        batch = self.batch(0, rows_seen)
        moved = {n: np.roll(x.reshape(rows.size, -1), 1, axis=0).reshape(x.shape) for n, x in batch.items()}
        losses = [self._evaluated(each)["loss"] for each in (batch, moved)]
        if not np.isclose(losses[0], losses[1], rtol=1e-4, atol=1e-4, equal_nan=True):
            raise UserError(
                "The task's loss for a row depends on the other rows on its device or in its microbatch. "
                "Give the task an encode(), and its loss will see the whole batch."
            )

    def read(self, sums: Sums) -> dict[str, float]:
        """Fetch a step's sums as numbers. Each value of a vector gets a name of its own."""
        if self.scaling:
            self.scaling.settle(sums)
        return self._numbers(sums)

    def _numbers(self, sums: Sums) -> dict[str, float]:
        numbers: dict[str, float] = {}
        for name, array in self.strategy.gather(sums).items():
            values = np.asarray(array).tolist()
            numbers |= (
                {f"{name}.{i}": x for i, x in enumerate(values)}
                if isinstance(values, list)
                else {name: values}
            )
        return numbers

    def validate(self, rows: Rows) -> dict[str, float]:
        """Return the means, over all of `rows`, of the loss and the task's other sums."""
        batches = rows.all_batches(self.plan.batch_size, self.plan.local_rows)
        each = [self._evaluated(self._for_task(b, n, is_training=False)) for n, b in enumerate(batches)]
        totals = {name: sum(sums[name] for sums in each) for name in each[0] if name != "tokens"}
        count = totals.pop("count")
        return {name: total / (count or np.nan) for name, total in totals.items()}

    def arrays(self) -> dict[str, Any]:
        """Return what a checkpoint holds. Its layout is the same under every strategy."""
        named = self._named_leaves(self.state.opt_state)
        return self.strategy.gather({"params": self.state.params} | ({"optimizer": named} if named else {}))

    def model(self, placed: Callable[[Any], Any] | None = None) -> Model:
        """Return the model as it stands, on the run's own arrays.

        Nothing is copied or merged until it is used.
        """
        tokenizer, parts = self.spec.tokenizer, self.spec.request.parts
        assert tokenizer is not None
        held, specs, one_copy = (
            self.state.params,
            self.spec.workload.specs,
            placed or self.strategy.one_copy,
        )
        tuning = self.spec.tuning
        base = self.base if tuning.freezes_base else {}

        def arrays() -> tuple[Params, Params]:
            if any(x.is_deleted() for x in jax.tree.leaves(held)):
                raise UserError("Training has gone on, and overwritten this model. Use it in the callback.")
            return one_copy(({name: branch for name, branch in held.items() if name != TASK}, base))

        weights = LiveWeights(lambda: tuning.attached(*arrays(), specs), lambda: tuning.merged(*arrays()))
        return Model(weights, self._config, tokenizer, parts, task_params=one_copy(held.get(TASK, {})))

    def _named_leaves(self, opt_state: Any) -> dict[str, Any]:
        """Names like `adam.direction.mu.embedding`, which leave out Optax's wrappers so that they may change.

        In the user's own optimizer two states may be alike, so there the names also hold places in chains.
        """
        numbered = bool(self.spec.recipe.optimizer.function)

        def name(path: tuple) -> str:
            words = [
                getattr(e, "key", getattr(e, "name", getattr(e, "idx", None) if numbered else None))
                for e in path
            ]
            return (
                ".".join(
                    str(w)
                    for w in words
                    if w is not None and (numbered or not str(w).startswith("inner_state"))
                )
                or "state"
            )

        return {name(path): leaf for path, leaf in jax.tree.leaves_with_path(opt_state)}


def _return_freed_memory() -> None:
    """Give the system what loading and compiling have freed, which the steps would never use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
