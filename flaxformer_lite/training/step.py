"""The one training step, written for a single device, with an optional axis to sum over."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.layers.dropout import row_keys
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.precision import matmul_precision
from flaxformer_lite.model.visibility import noticing_masks
from flaxformer_lite.training.loss import Batch
from flaxformer_lite.training.objective import Objective, Sums, reported_sums
from flaxformer_lite.training.whole_batch import whole_batch_sums

LOSS_SCALE = "loss_scale"
"""This key of a batch holds the loss scale, which keeps float16 gradients from underflowing."""
STEP = "for_step"
"""With a loss scale, this key says which update the batch is for. At any other, it changes nothing."""


def create_state(params: Params, optimizer: optax.GradientTransformation) -> TrainState:
    return TrainState(jnp.zeros((), jnp.int32), None, params, optimizer, optimizer.init(params))  # type: ignore[arg-type]


def gradients(
    objective: Objective, params: Params, base: Params, batch: Batch, step: Any, axis_name: str | None = None
) -> tuple[Params, Sums]:
    """Return the gradient of the mean loss, and the sums to log, with the `count` of what was summed.

    `batch` has a leading axis of microbatches. Sums are divided once, by the global count, so every way
    of splitting a batch gives the same gradient.
    """
    key = jax.random.fold_in(jax.random.key(objective.seed), step)
    scale = batch[LOSS_SCALE].max() if LOSS_SCALE in batch else None
    batch = {name: array for name, array in batch.items() if name not in (LOSS_SCALE, STEP)}

    def scaled(loss: Array, sums: Sums) -> tuple[Array, Sums]:
        return loss if scale is None else loss * scale, sums

    def summed_loss(params: Params, rows: Batch) -> tuple[Array, Sums]:
        model = objective.network(params, base, row_keys(key, rows["rows"]))
        loss, sums = objective.sums(model, rows)
        counts = rows["weights"].sum(axis=1)
        losses, metrics = reported_sums(model, counts)
        return scaled(loss + sum(losses.values()), sums | losses | metrics | {"count": counts.sum()})

    def whole_loss(params: Params) -> tuple[Array, Sums]:
        return scaled(*whole_batch_sums(objective, params, base, batch, key, axis_name))

    gradient = jax.grad(summed_loss, has_aux=True)
    first = jax.tree.map(lambda x: x[0], batch)
    if objective.encode:
        totals = jax.grad(whole_loss, has_aux=True)(params)
    elif len(batch["weights"]) == 1:
        totals = gradient(params, first)
    else:

        def add(total: Params, rows: Batch) -> tuple[Params, Sums]:
            grads, sums = gradient(params, rows)
            return jax.tree.map(jnp.add, total, grads), sums

        grads, each = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), batch)
        totals = grads, _summed(each)
    grads, sums = _over_devices(totals, axis_name)
    count = jnp.where(sums["count"] > 0, sums["count"], 1)
    return jax.tree.map(lambda grad: grad / (count if scale is None else count * scale), grads), sums


def train_step(
    objective: Objective, state: TrainState, base: Params, batch: Batch, *, axis_name: str | None = None
) -> tuple[TrainState, Sums]:
    """Make one update. The sums also hold `grad_norm`, from before clipping.

    If the loss or the gradient is not finite, only the step count moves. With a loss scale not even that
    does, so that the step can be tried again.
    """
    with noticing_masks(objective.noticed):
        grads, sums = gradients(objective, dict(state.params), base, batch, state.step, axis_name)
    if objective.config.scan:
        # Cut from their stack here, the layers' updates are the same kernels, which compile once.
        grads = jax.lax.optimization_barrier(grads)
    norm = optax.tree.norm(grads)
    if objective.clip:
        grads = optax.tree.scale(objective.clip / jnp.maximum(norm, objective.clip), grads)
    optimizer, loss = optax.with_extra_args_support(state.tx), sums["loss"] / jnp.maximum(sums["count"], 1)
    with matmul_precision(objective.config):
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params, value=loss)
    updated = state.replace(params=optax.apply_updates(state.params, updates), opt_state=opt_state)
    finite = jnp.isfinite(loss) & jnp.isfinite(norm)
    if STEP in batch:
        finite &= batch[STEP].max() == state.step
    updated = jax.tree.map(lambda new, old: jnp.where(finite, new, old), updated, state)
    step = state.step + (finite if STEP in batch else 1)
    return updated.replace(step=step), sums | {"grad_norm": norm}


def eval_step(
    objective: Objective, params: Params, base: Params, batch: Batch, *, axis_name: str | None = None
) -> Sums:
    """Compute a batch's sums without dropout."""
    if objective.encode:
        return _over_devices(whole_batch_sums(objective, params, base, batch, None, axis_name)[1], axis_name)
    sums = _summed(jax.lax.map(lambda rows: objective.sums(objective.network(params, base), rows)[1], batch))
    return _over_devices(sums | {"count": batch["weights"].sum()}, axis_name)


def _summed(each: Sums) -> Sums:
    return jax.tree.map(lambda x: x.sum(axis=0), each)


def _over_devices(totals: Any, axis_name: str | None) -> Any:
    if axis_name is None:
        return totals
    if not current_target().is_cpu:
        return jax.lax.psum(totals, axis_name)
    joined, split = ravel_pytree(totals)  # CPU devices wait for each other once for every array.
    return split(jax.lax.psum(joined, axis_name))
