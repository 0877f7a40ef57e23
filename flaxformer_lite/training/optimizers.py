"""Optimizers and learning-rate schedules."""

import inspect
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
import pydantic
from jaxtyping import Array, Float

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.parameters import Specs, role_of
from flaxformer_lite.training.muon import scale_by_orthogonalizing


class OptimizerConfig(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The `optimizer` section of a recipe."""

    kind: Literal["muon", "adamw"] = "muon"
    function: str | None = None
    learning_rate: float = pydantic.Field(default=0.01, gt=0)
    adam_learning_rate: float | None = pydantic.Field(default=None, gt=0)
    momentum: float = pydantic.Field(default=0.9, ge=0, lt=1)
    beta1: float = pydantic.Field(default=0.9, ge=0, lt=1)
    beta2: float = pydantic.Field(default=0.99, ge=0, lt=1)
    epsilon: float = pydantic.Field(default=1e-8, gt=0)
    weight_decay: float = pydantic.Field(default=0.0, ge=0)
    clip: float = pydantic.Field(default=1.0, ge=0)
    schedule: Literal["linear", "cosine", "inverse_sqrt"] = "linear"
    warmup_steps: int = pydantic.Field(default=0, ge=0, lt=2**31)
    decay_fraction: float = pydantic.Field(default=0.7, ge=0, le=1)
    final_fraction: float = pydantic.Field(default=0.0, ge=0, le=1)


def rate_factor(config: OptimizerConfig, steps: int, step: Any, xp: Any = jnp) -> Float[Array, "..."]:
    """Return the share of the peak learning rate in update `step`, counted from 0, of `steps`.

    `xp` may be NumPy.
    """
    step = xp.asarray(step, xp.float32)
    warmup = max(config.warmup_steps, 1)
    if config.schedule == "inverse_sqrt":
        return xp.minimum((step + 1) / warmup, xp.sqrt(warmup / (step + 1)))
    flat = steps * (1 - config.decay_fraction) if config.schedule == "linear" else 0
    start = max(config.warmup_steps, flat)
    done = xp.clip((step - start) / max(steps - start, 1), 0, 1)
    left = 1 - done if config.schedule == "linear" else (1 + xp.cos(xp.pi * done)) / 2
    return xp.minimum((step + 1) / warmup, 1) * (config.final_fraction + (1 - config.final_fraction) * left)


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

    roles = jax.tree.map(role_of, specs)
    declared = dict(jax.tree.leaves_with_path(roles))

    def decays(params: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: declared[path] != "vector", params)

    def descend(direction: optax.GradientTransformation, peak: float) -> optax.GradientTransformation:
        return optax.named_chain(
            ("direction", direction),
            ("decay", optax.add_decayed_weights(config.weight_decay, decays)),
            ("rate", optax.scale_by_learning_rate(lambda step: peak * rate_factor(config, steps, step))),
        )

    adam = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    if config.kind == "adamw":
        return descend(adam, config.learning_rate)
    muon = optax.chain(
        optax.trace(config.momentum, nesterov=True), scale_by_orthogonalizing(specs, dtype, axis_name)
    )
    return optax.partition(
        {
            "muon": descend(muon, config.learning_rate),
            "adam": descend(adam, config.adam_learning_rate or config.learning_rate),
        },
        jax.tree.map(lambda role: "muon" if role == "matrix" else "adam", roles),
    )


def follows_schedule(given: Any) -> bool:
    """Say whether the user's optimizer, if there is one, takes the recipe's learning rate."""
    return given is None or bool(callable(given) and inspect.signature(given).parameters)


def own_optimizer(given: Any, config: OptimizerConfig, steps: int) -> optax.GradientTransformation:
    """Return the user's transformation, or the one that their function makes from the recipe's schedule."""
    if callable(given):
        schedule = [lambda step: config.learning_rate * rate_factor(config, steps, step)]
        given = given(*schedule[: len(inspect.signature(given).parameters)])
    if not (hasattr(given, "init") and hasattr(given, "update")):
        raise UserError(
            "The optimizer must be an Optax transformation, such as optax.lion(3e-4), or a function that "
            f"makes one from a learning rate. This is a {type(given).__name__}."
        )
    return _with_plain_keys(optax.with_extra_args_support(given))


def _with_plain_keys(inner: optax.GradientTransformationExtraArgs) -> optax.GradientTransformation:
    """Keep any random keys in an optimizer's state as plain numbers, which can be copied and saved."""

    def is_key(x: Any) -> bool:
        return jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)

    def plain(state: Any) -> Any:
        return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, state)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        typed = jax.eval_shape(inner.init, params)
        state = jax.tree.map(lambda x, like: jax.random.wrap_key_data(x) if is_key(like) else x, state, typed)
        updates, state = inner.update(updates, state, params, **extra)
        return updates, plain(state)

    return optax.GradientTransformationExtraArgs(lambda params: plain(inner.init(params)), update)
