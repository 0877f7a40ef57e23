"""The arrays of a run on their devices: created or restored, stepped, validated, and handed to a saver."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from flaxformer_lite.layers.parameters import Params, flatten, initialize, unflatten
from flaxformer_lite.model.block import compute_dtype
from flaxformer_lite.runs.loading import abstract_params, read_base
from flaxformer_lite.runs.model import Model
from flaxformer_lite.runs.plan import Plan
from flaxformer_lite.runs.snapshot import read_arrays
from flaxformer_lite.training.lora import adapter_specs
from flaxformer_lite.training.optimizers import make_optimizer
from flaxformer_lite.training.step import Objective, create_state, eval_step, train_step


class Trainer:
    def __init__(self, plan: Plan, checkpoint: Path | None, base_folder: Path) -> None:
        self.plan, recipe, strategy = plan, plan.recipe, plan.strategy
        assert recipe.train.steps and recipe.train.batch_size
        self.batch_size = recipe.train.batch_size
        self.rows = strategy.local_rows(self.batch_size, plan.microbatches)
        self.objective = Objective(
            recipe.model,
            plan.parts,
            seed=recipe.train.seed,
            label_smoothing=recipe.train.label_smoothing,
            loss_chunk=recipe.train.loss_chunk,
            clip=recipe.optimizer.clip,
            lora_alpha=recipe.lora.alpha,
        )
        specs = adapter_specs(plan.specs, recipe.lora.rank) if recipe.lora.rank else plan.specs
        optimizer = make_optimizer(
            recipe.optimizer,
            recipe.train.steps,
            specs,
            dtype=compute_dtype(recipe.model),
            axis_name=strategy.axis_name,
        )
        wanted = abstract_params(specs, strategy)
        blank = jax.eval_shape(functools.partial(create_state, optimizer=optimizer), wanted)

        base: Params = {}
        if recipe.lora.rank:
            base = self._pretrained() if plan.start_from else read_base(base_folder, plan.specs, strategy)
        if checkpoint is not None:
            state = self._restored(blank, wanted, checkpoint)
        elif plan.start_from and not recipe.lora.rank:
            state = self._fresh(blank, self._pretrained())
        else:
            shardings = jax.tree.map(strategy.sharding, wanted)
            state = self._fresh(
                blank, initialize(jax.random.key(recipe.train.seed), specs, shardings=shardings)
            )
        self.state, self.base = strategy.spread(state), strategy.spread(base)
        self._train = strategy.compile(functools.partial(train_step, self.objective), state=self.state)
        self._evaluate = strategy.compile(functools.partial(eval_step, self.objective))

    def _fresh(self, blank: Any, params: Params) -> Any:
        """Counters and moments all start at zero, and are made directly where they will live."""

        def zeros(leaf: Any) -> Array:
            return self.plan.strategy.put(np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape))

        return jax.tree.map(zeros, blank.replace(params={})).replace(params=params)

    def _restored(self, blank: Any, wanted: Params, checkpoint: Path) -> Any:
        named = _named_leaves(blank.opt_state)
        moments = {
            name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self.plan.strategy.sharding(leaf))
            for name, leaf in named.items()
        }
        arrays = read_arrays(checkpoint, {"params": wanted, "optimizer": moments})
        opt_state = jax.tree.unflatten(
            jax.tree.structure(blank.opt_state), [arrays["optimizer"][name] for name in named]
        )
        return blank.replace(step=np.int32(checkpoint.name), params=arrays["params"], opt_state=opt_state)

    def _pretrained(self) -> Params:
        assert self.plan.start_from is not None
        params = flatten(self.plan.start_from.read_params(self.plan.strategy, jnp.float32))
        context = self.plan.recipe.model.context  # It may be shorter than the one that was learnt.
        return unflatten(
            {path: x[:context] if path.endswith(".positions") else x for path, x in params.items()}
        )

    def step(self, step: int) -> Float[Array, "..."]:
        """Start update number `step`, counted from 0. Reading the result waits for it."""
        batch = self.plan.train_rows.training_batch(
            self.plan.recipe.train.seed, step, self.batch_size, self.rows
        )
        self.state, result = self._train(self.state, self.base, self.plan.strategy.place(batch))
        return result

    def read(self, result: Array) -> list[float]:
        return np.asarray(self.plan.strategy.gather(result)).tolist()

    def valid_loss(self) -> float:
        batches = self.plan.valid_rows.all_batches(self.batch_size, self.rows)
        results = [
            self.read(self._evaluate(self.state.params, self.base, self.plan.strategy.place(b)))
            for b in batches
        ]
        loss, count = np.sum(results, axis=0)
        return float(loss / count)

    def arrays(self) -> dict[str, Any]:
        """What a checkpoint holds. Its layout is the same under every strategy."""
        return self.plan.strategy.gather(
            {"params": self.state.params, "optimizer": _named_leaves(self.state.opt_state)}
        )

    def model(self) -> Model:
        params, base = self.plan.strategy.gather((self.state.params, self.base))
        return Model(
            self.objective.weights(params, base), self.plan.recipe.model, self.plan.tokenizer, self.plan.parts
        )


def _named_leaves(opt_state: Any) -> dict[str, Any]:
    """Names like `adam.direction.mu.embedding`, which leave out Optax's wrappers so that they may change."""

    def name(path: tuple) -> str:
        words = [getattr(entry, "key", getattr(entry, "name", None)) for entry in path]
        return ".".join(word for word in words if word is not None and not word.startswith("inner_state"))

    return {name(path): leaf for path, leaf in jax.tree.leaves_with_path(opt_state)}
