"""Optimizers and learning-rate schedules."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
import pydantic
from jaxtyping import Array, Float

from flaxformer_lite.layers.parameters import Param, Specs
from flaxformer_lite.training.muon import scale_by_orthogonalizing


class OptimizerConfig(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The `optimizer` section of a recipe."""

    kind: Literal["muon", "adamw"] = "muon"
    learning_rate: float = pydantic.Field(default=0.01, gt=0)
    adam_learning_rate: float | None = pydantic.Field(default=None, gt=0)
    momentum: float = pydantic.Field(default=0.9, ge=0, lt=1)
    beta1: float = pydantic.Field(default=0.9, ge=0, lt=1)
    beta2: float = pydantic.Field(default=0.99, ge=0, lt=1)
    epsilon: float = pydantic.Field(default=1e-8, gt=0)
    weight_decay: float = pydantic.Field(default=0.0, ge=0)
    clip: float = pydantic.Field(default=1.0, ge=0)
    schedule: Literal["linear", "cosine", "inverse_sqrt"] = "linear"
    warmup_steps: int = pydantic.Field(default=0, ge=0)
    decay_fraction: float = pydantic.Field(default=0.7, ge=0, le=1)
    final_fraction: float = pydantic.Field(default=0.0, ge=0, le=1)


def rate_factor(config: OptimizerConfig, steps: int, step: Any) -> Float[Array, ""]:
    """The share of the peak learning rate in update `step`, counted from 0, of `steps`."""
    step = jnp.asarray(step, jnp.float32)
    warmup = max(config.warmup_steps, 1)
    if config.schedule == "inverse_sqrt":
        return jnp.minimum((step + 1) / warmup, jnp.sqrt(warmup / (step + 1)))
    flat = steps * (1 - config.decay_fraction) if config.schedule == "linear" else 0
    start = max(config.warmup_steps, flat)
    done = jnp.clip((step - start) / max(steps - start, 1), 0, 1)
    left = 1 - done if config.schedule == "linear" else (1 + jnp.cos(jnp.pi * done)) / 2
    return jnp.minimum((step + 1) / warmup, 1) * (config.final_fraction + (1 - config.final_fraction) * left)


def make_optimizer(
    config: OptimizerConfig,
    steps: int,
    specs: Specs,
    *,
    dtype: Any = jnp.float32,
    axis_name: str | None = None,
) -> optax.GradientTransformation:
    """AdamW for everything, or Muon for the blocks' matrices and AdamW for the rest.

    Vectors (norms and biases) never decay. Clipping is left to the step, which has the norm already.
    """

    def descend(direction: optax.GradientTransformation, peak: float) -> optax.GradientTransformation:
        return optax.named_chain(
            ("direction", direction),
            (
                "decay",
                optax.add_decayed_weights(
                    config.weight_decay, lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
                ),
            ),
            ("rate", optax.scale_by_learning_rate(lambda step: peak * rate_factor(config, steps, step))),
        )

    adam = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    if config.kind == "adamw":
        return descend(adam, config.learning_rate)
    muon = optax.chain(
        optax.trace(config.momentum, nesterov=True), scale_by_orthogonalizing(dtype, axis_name)
    )
    return optax.partition(
        {
            "muon": descend(muon, config.learning_rate),
            "adam": descend(adam, config.adam_learning_rate or config.learning_rate),
        },
        jax.tree.map(lambda spec: "muon" if is_linear_map(spec) else "adam", specs),
    )


def is_linear_map(spec: Param) -> bool:
    """A matrix that multiplies activations, as opposed to a table whose rows are looked up."""
    return len(spec.shape) == 2 and spec.axes[0] not in ("vocab", "position")
