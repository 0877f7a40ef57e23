"""What is being minimized, and how."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxtyping import Array, Float, Key

from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.model.taps import Taps
from flaxformer_lite.training.lora import Lora
from flaxformer_lite.training.loss import Batch, TokenLoss, token_losses

Sums = dict[str, Any]
"""Named sums over a batch's `weights`. `loss` is the one that is logged and validated."""

BatchLoss = Callable[..., tuple[Float[Array, ""], Sums]]
"""Has the arguments and results of `next_token_loss`."""


def next_token_loss(
    objective: "Objective",
    params: Params,
    base: Params,
    batch: Batch,
    *,
    dropout_keys: Key[Array, " rows"] | None = None,
    taps: Taps | None = None,
) -> tuple[Float[Array, ""], Sums]:
    """The sum to descend, and the sums to log. The logged loss is always the plain cross-entropy."""
    descended, plain = token_losses(
        params,
        objective.config,
        batch,
        parts=objective.parts,
        dropout_keys=dropout_keys,
        taps=taps,
        label_smoothing=objective.label_smoothing,
        consistency=objective.consistency,
        loss=objective.token_loss,
        chunk=objective.loss_chunk,
    )
    return descended.sum(), {"loss": plain.sum()} | (
        {"own_loss": descended.sum()} if objective.token_loss else {}
    )


@dataclasses.dataclass(frozen=True)
class Objective:
    config: ModelConfig
    parts: Parts = dataclasses.field(default_factory=dict)
    batch_loss: BatchLoss = next_token_loss
    token_loss: TokenLoss | None = None
    lora: Lora = dataclasses.field(default_factory=Lora)
    seed: int = 0
    label_smoothing: float = 0.0
    consistency: float = 0.0
    loss_chunk: int | None = None
    clip: float = 0.0

    def sums(
        self, params: Params, base: Params, batch: Mapping[str, Any], **training: Any
    ) -> tuple[Array, Sums]:
        """`params` are what is trained, and `base` is the frozen model, if there is one."""
        return self.batch_loss(self, self.lora.attached(params, base, self.parts), base, batch, **training)
