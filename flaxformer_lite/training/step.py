"""The one training step, written for a single device, with an optional axis to sum over."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from flaxformer_lite.layers.dropout import row_keys
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.training.lora import merge_adapters
from flaxformer_lite.training.loss import Batch, token_losses


@dataclasses.dataclass(frozen=True)
class Objective:
    """What is being minimized, and how. With LoRA, `params` are the adapters and `base` is the model."""

    config: ModelConfig
    parts: Parts | None = None
    seed: int = 0
    label_smoothing: float = 0.0
    loss_chunk: int | None = None
    clip: float = 0.0
    lora_alpha: float = 0.0

    def weights(self, params: Params, base: Params) -> Params:
        return merge_adapters(base, params, self.lora_alpha) if base else params


def create_state(params: Params, optimizer: optax.GradientTransformation) -> TrainState:
    return TrainState(jnp.zeros((), jnp.int32), None, params, optimizer, optimizer.init(params))  # type: ignore[arg-type]


def gradients(
    objective: Objective, params: Params, base: Params, batch: Batch, step: Any, axis_name: str | None = None
) -> tuple[Params, Float[Array, ""], Float[Array, ""]]:
    """The gradient of the mean loss per real token, the summed plain loss, and the count of those tokens.

    `batch` has a leading axis of microbatches. Sums are divided once, by the global count, so every way
    of splitting a batch gives the same gradient.
    """
    key = jax.random.fold_in(jax.random.key(objective.seed), step)

    def summed_loss(params: Params, rows: Batch) -> tuple[Array, Array]:
        smoothed, plain = token_losses(
            objective.weights(params, base),
            objective.config,
            rows,
            parts=objective.parts,
            dropout_keys=row_keys(key, rows["rows"]),
            label_smoothing=objective.label_smoothing,
            chunk=objective.loss_chunk,
        )
        return smoothed.sum(), plain.sum()

    def add(totals: Any, rows: Batch) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, totals, jax.grad(summed_loss, has_aux=True)(params, rows)), None

    zeros = (jax.tree.map(jnp.zeros_like, params), jnp.zeros(()))
    if len(batch["tokens"]) == 1:
        totals, _ = add(zeros, jax.tree.map(lambda x: x[0], batch))
    else:
        totals, _ = jax.lax.scan(add, zeros, batch)
    grads, loss, count = _over_devices((*totals, batch["weights"].sum()), axis_name)
    return jax.tree.map(lambda grad: grad / jnp.maximum(count, 1), grads), loss, count


def train_step(
    objective: Objective, state: TrainState, base: Params, batch: Batch, *, axis_name: str | None = None
) -> tuple[TrainState, Float[Array, "3"]]:
    """One update. Also returns [summed loss, tokens, gradient norm before clipping].

    If the loss or the gradient is not finite, only the step count moves.
    """
    grads, loss, count = gradients(objective, dict(state.params), base, batch, state.step, axis_name)
    norm = optax.tree.norm(grads)
    if objective.clip:
        grads = optax.tree.scale(objective.clip / jnp.maximum(norm, objective.clip), grads)
    finite = jnp.isfinite(loss) & jnp.isfinite(norm)
    updated = jax.tree.map(
        lambda new, old: jnp.where(finite, new, old), state.apply_gradients(grads=grads), state
    )
    return updated.replace(step=state.step + 1), jnp.stack([loss, count, norm])


def eval_step(
    objective: Objective, params: Params, base: Params, batch: Batch, *, axis_name: str | None = None
) -> Float[Array, "2"]:
    """[summed loss, tokens] without dropout or smoothing."""
    weights = objective.weights(params, base)

    def summed_loss(rows: Batch) -> Array:
        return token_losses(
            weights, objective.config, rows, parts=objective.parts, chunk=objective.loss_chunk
        )[1].sum()

    return _over_devices(
        jnp.stack([jax.lax.map(summed_loss, batch).sum(), batch["weights"].sum()]), axis_name
    )


def _over_devices(totals: Any, axis_name: str | None) -> Any:
    if axis_name is None:
        return totals
    if jax.default_backend() != "cpu":
        return jax.lax.psum(totals, axis_name)
    joined, split = ravel_pytree(totals)  # CPU devices wait for each other once for every array.
    return split(jax.lax.psum(joined, axis_name))
