"""The model as a task's loss sees it, inside the compiled step."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jaxtyping import Array, Float, Key

from flaxformer_lite.errors import UserError, suggestion
from flaxformer_lite.hardware.layout import rows_per_device
from flaxformer_lite.layers.kernels.half import half_storage
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.heads import to_logits
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.model.reports import Reports
from flaxformer_lite.model.specs import check_params
from flaxformer_lite.model.taps import Taps
from flaxformer_lite.training.loss import Batch, TokenLoss, batch_states, default_chunk, losses_from_states

TASK = "task"
"""Among the trained parameters, the branch that holds a task's own."""

PerTarget = Float[Array, "rows time"]


@dataclasses.dataclass(frozen=True)
class LossSettings:
    """What a recipe says about the cross-entropy."""

    label_smoothing: float = 0.0
    consistency: float = 0.0
    token_loss: TokenLoss | None = None
    chunk: int | None = None
    skips_uncounted: bool = False

    def counted(self, weights: PerTarget | None) -> PerTarget | None:
        """Return the weights for `in_chunks`, if so few targets count that it should skip the others."""
        return weights if self.skips_uncounted else None


@dataclasses.dataclass
class Network:
    """`params` are what `forward` takes. Dropout, the user's parts and what they report are seen to."""

    params: Params
    config: ModelConfig
    parts: Parts
    settings: LossSettings = LossSettings()
    dropout_keys: Key[Array, " rows"] | None = None
    """None in validation."""
    others: Mapping[str, "Network"] = dataclasses.field(default_factory=dict)
    reports: list[Reports] = dataclasses.field(default_factory=list)
    """Each forward pass adds its auxiliary losses and metrics here."""
    steering: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Activations to replace, while scoring."""

    @property
    def own(self) -> Params:
        """Return the parameters that the task's `specs` declared."""
        return self.params.get(TASK, {})

    def frozen(self, name: str) -> "Network":
        """Return one of the models that the task's `frozen` named."""
        if name not in self.others:
            raise UserError(f"The task's frozen() names no model {name!r}. {suggestion(name, self.others)}")
        return self.others[name]

    def states(self, batch: Batch, *, draw: int | None = None) -> Float[Array, "rows time width"]:
        """Return the last layer's vectors for `tokens`, with any `segments`, `source` and `source_segments`.

        A batch may also carry `forward`'s `positions` and `visible`, and its `pictures` as `picture_cells`
        and so on. Each call has dropout of its own, unless two are given the same `draw`.
        """
        keys, taps = self.dropout_keys, Taps(replace=self.steering)
        draw = len(self.reports) if draw is None else draw
        if keys is not None:
            if len(batch["tokens"]) != len(keys):
                raise UserError("A task runs the model on the batch's rows. For other texts, call it again.")
            keys = jax.vmap(jax.random.fold_in, (0, None))(keys, draw) if draw else keys
            self.reports.append(Reports())
            taps = Taps(reports=self.reports[-1])
        check_params(self.params, self.config, self.parts)
        options: dict[str, Any] = dict(parts=self.parts, dropout_key=keys, taps=taps)
        if pictures := {n.removeprefix("picture_"): x for n, x in batch.items() if n.startswith("picture_")}:
            options["pictures"] = pictures
        return batch_states(self.params, self.config, batch, **options)

    def logits(self, states: Float[Array, "*batch width"]) -> Float[Array, "*batch vocab"]:
        return to_logits(self.params, self.config, states)

    def chunk(self, states: Float[Array, "rows time width"], models: int = 1) -> int:
        """Count how many positions of each row may have their logits at once.

        With several models, never all.
        """
        fitting = default_chunk(self.config, rows_per_device(len(states)) * models)
        return min(self.settings.chunk or fitting, fitting if models > 1 else states.shape[1])

    def log_probs(self, batch: Batch, *, draw: int | None = None) -> PerTarget:
        """Return each target's log-probability, without ever holding all the logits."""
        passes = [self.states(batch, draw=draw)]
        chunk, weights = self.settings.chunk, self.settings.counted(batch.get("weights"))
        return -losses_from_states(
            self.params, self.config, passes, batch["targets"], chunk=chunk, weights=weights
        )[1]


def next_token_loss(model: Network, batch: Batch) -> tuple[PerTarget, dict[str, PerTarget]]:
    """Return the loss to descend, and what to log. The logged loss is always the plain cross-entropy."""
    settings, is_training = model.settings, model.dropout_keys is not None
    # A loss of the user's may read more from the logits than their softmax.
    with half_storage(is_training and not settings.token_loss):
        passes = [model.states(batch)]
        if settings.consistency and is_training:
            passes.append(dataclasses.replace(model, reports=[]).states(batch, draw=1))
        descended, plain = losses_from_states(
            model.params, model.config, passes, batch["targets"], label_smoothing=settings.label_smoothing,
            consistency=settings.consistency, loss=settings.token_loss, chunk=settings.chunk,
            weights=settings.counted(batch["weights"]),
        )  # fmt: skip
    return descended, {"loss": plain} | ({"own_loss": descended} if settings.token_loss else {})
