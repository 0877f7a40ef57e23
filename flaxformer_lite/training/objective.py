"""What is being minimized, and how."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.training.lora import Lora
from flaxformer_lite.training.loss import Batch, TokenLoss
from flaxformer_lite.training.network import TASK, LossSettings, Network, next_token_loss

Sums = dict[str, Any]
"""Named sums over a batch's `weights`. `loss` is the one that is logged and validated."""

FROZEN = "frozen"
"""Among the arrays that do not train, the branch that holds a task's other models."""


@dataclasses.dataclass(frozen=True)
class Objective:
    config: ModelConfig
    parts: Parts = dataclasses.field(default_factory=dict)
    loss: Callable[[Network, Batch], Any] = next_token_loss
    encode: Callable[[Network, Batch], Batch] | None = None
    """If this is given, `loss` sees the whole batch, together with what this gave for each row."""
    batch_size: int | None = None
    frozen: Mapping[str, tuple[ModelConfig, Parts] | None] = dataclasses.field(default_factory=dict)
    """A task's frozen models. None is the one that the run started from."""
    token_loss: TokenLoss | None = None
    lora: Lora = dataclasses.field(default_factory=Lora)
    seed: int = 0
    label_smoothing: float = 0.0
    consistency: float = 0.0
    loss_chunk: int | None = None
    skips_uncounted: bool = False
    clip: float = 0.0
    noticed: set[str] = dataclasses.field(default_factory=set)
    """Once the step is traced, this holds "visible" if the task gives the decoder masks of its own."""

    def network(self, params: Params, base: Params, keys: Key[Array, " rows"] | None = None) -> Network:
        """`params` are what is trained, and `base` is all that is frozen."""
        settings = LossSettings(
            self.label_smoothing, self.consistency, self.token_loss, self.loss_chunk, self.skips_uncounted
        )
        start = {name: branch for name, branch in base.items() if name != FROZEN}
        others = {
            name: Network(base[FROZEN][name], *shape, settings)
            if shape
            else Network(start, self.config, self.parts, settings)
            for name, shape in self.frozen.items()
        }
        whole = self.lora.attached(params, start, model_specs(self.config, self.parts))
        own = {TASK: params[TASK]} if TASK in params else {}
        return Network(whole | own, self.config, self.parts, settings, keys, others)

    def sums(self, model: Network, batch: Batch) -> tuple[Float[Array, ""], Sums]:
        """Return the sum to descend, and the sums to log.

        The step divides them by the sum of all the weights.
        """
        result, weights = self.loss(model, batch), batch["weights"]
        loss, metrics = result if isinstance(result, tuple) else (result, {})
        if taken := metrics.keys() & {"count", "grad_norm", "step", "train_loss"}:
            raise UserError(f"The loop logs {min(taken)} itself. Give the task's metric another name.")

        def summed(name: str, values: Any) -> Array:
            if name == "tokens":  # A count, for the speed, and not a mean.
                return jnp.sum(values)
            if jnp.shape(values) == weights.shape[:1] and weights.shape[1] == 1:
                values = values[:, None]
            if jnp.shape(values) != weights.shape and not (self.encode and jnp.ndim(values) == 0):
                raise UserError(
                    f"The task's {name} has shape {jnp.shape(values)}, and must have that of the batch's "
                    f"weights, {weights.shape}: training takes the mean. For a loss of the whole batch, give "
                    "the task an encode()."
                )
            return (values * weights).sum()

        total = summed("loss", loss)
        return total, {"loss": total} | {name: summed(name, values) for name, values in metrics.items()}


def reported_sums(model: Network, counts: Float[Array, " rows"]) -> tuple[Sums, Sums]:
    """Return the losses and metrics that parts reported: means over the passes, once for each target."""

    def sums(kind: str) -> Sums:
        passes = [reports.values[kind] for reports in model.reports]
        totals = {}
        for name in sorted({name for values in passes for name in values}):
            each = [values[name] for values in passes if name in values]
            mean = each[0] if len(each) == 1 else functools.reduce(jnp.add, each) / len(each)
            totals[name] = jnp.tensordot(counts, mean, 1, precision="highest")
        return totals

    return sums("losses"), sums("metrics")
