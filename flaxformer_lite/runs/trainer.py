"""The arrays of a run on their devices: created or restored, stepped, validated, and handed to a saver."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxformer_lite.data.batches import Rows
from flaxformer_lite.inference.loading import StoredModel, open_model, read_base
from flaxformer_lite.inference.model import Model
from flaxformer_lite.layers.parameters import Param, Params, flatten, initialize, unflatten
from flaxformer_lite.runs.plan import Plan
from flaxformer_lite.storage.snapshot import read_arrays
from flaxformer_lite.training.objective import Sums


class Trainer:
    def __init__(self, plan: Plan, checkpoint: Path | None, base_folder: Path) -> None:
        self.plan, self.resolved, self.strategy = plan, plan.resolved, plan.strategy
        workload, base = self.resolved.workload, dict[str, Any]()
        if workload.keeps_base:
            stored = self.resolved.start_from is None
            base = (
                read_base(base_folder, workload.specs, self.strategy.layout, workload.base_dtype)
                if stored
                else self._starting_params()
            )
        self.state, self.base = self.strategy.spread(
            (self._restored(checkpoint) if checkpoint else self._fresh(base), base)
        )

    def _fresh(self, base: Params) -> Any:
        recipe, abstract = self.resolved.recipe, self.plan.abstract_state
        shardings = jax.tree.map(lambda leaf: leaf.sharding, abstract)
        if recipe.init and not recipe.lora.freezes_base:
            params = self._starting_params()
        else:
            params = initialize(
                jax.random.key(recipe.train.seed), self.resolved.workload.trained, shardings=shardings.params
            )
            frozen = flatten(base)  # What trains whole beside the adapters starts as the base has it.
            params = unflatten(
                {path: jnp.copy(frozen[path]) if path in frozen else x for path, x in flatten(params).items()}
            )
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

    @functools.cached_property
    def _start_from(self) -> StoredModel:
        """If every checkpoint was damaged, a run that was to resume starts again from its model."""
        request = self.resolved.request
        return self.resolved.start_from or open_model(
            request.model or self.resolved.recipe.init or "", parts=request.parts
        )

    def _starting_params(self) -> Params:
        layout, recipe, params = self.strategy.layout, self.resolved.recipe, dict[str, Any]()
        read = flatten(self._start_from.read_params(layout, recipe.lora.base_dtype))
        relabelled = self._start_from.config.labels != recipe.model.labels
        for path, spec in flatten(self.resolved.workload.specs).items():
            if path.startswith("head.") and relabelled:
                key, sharding = jax.random.key(recipe.train.seed), {path: layout.sharding(spec)}
                params |= flatten(initialize(key, {path: spec}, shardings=sharding))
            elif read[path].shape != spec.shape:  # The context may be shorter than the one that was learnt.
                params[path] = layout.put(read[path][: spec.shape[0]], spec)
            else:
                params[path] = read[path]
        return unflatten(params)

    def step(self, step: int, rows_seen: int) -> Sums:
        """Start update number `step`, counted from 0. Reading the result waits for it."""
        batch = self.strategy.place(self.plan.batch(step, rows_seen))
        self.state, sums = self.plan.train_step(self.state, self.base, batch)
        return sums

    def read(self, sums: Sums) -> dict[str, float]:
        """As numbers. Each value of a vector gets a name of its own."""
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
        """The means, over all of `rows`, of the loss and the task's other sums."""
        batches = rows.all_batches(self.plan.batch_size, self.plan.local_rows)
        each = [
            self.read(self.plan.eval_step(self.state.params, self.base, self.strategy.place(b)))
            for b in batches
        ]
        totals = {name: sum(sums[name] for sums in each) for name in each[0] if name != "tokens"}
        count = totals.pop("count")
        return {name: total / (count or np.nan) for name, total in totals.items()}

    def arrays(self) -> dict[str, Any]:
        """What a checkpoint holds. Its layout is the same under every strategy."""
        named = self._named_leaves(self.state.opt_state)
        return self.strategy.gather({"params": self.state.params} | ({"optimizer": named} if named else {}))

    def model(self) -> Model:
        recipe, tokenizer = self.resolved.recipe, self.resolved.tokenizer
        assert tokenizer is not None
        params = recipe.lora.merged(*self.strategy.gather((self.state.params, self.base)))
        return Model(params, recipe.model, tokenizer, self.resolved.request.parts)

    def _named_leaves(self, opt_state: Any) -> dict[str, Any]:
        """Names like `adam.direction.mu.embedding`, which leave out Optax's wrappers so that they may change.

        In the user's own optimizer two states may be alike, so there the names also hold places in chains.
        """
        numbered = bool(self.resolved.recipe.optimizer.function)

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
