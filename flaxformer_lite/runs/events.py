"""What the training loop tells its callbacks, and what they may ask of it.

The loop prints and draws nothing.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.model import Model
from flaxformer_lite.storage.scores import HeldOutScore
from flaxformer_lite.tasks.facts import Prediction

_RESERVED = ("step", "tokens", "train_loss", "valid_loss")


@dataclasses.dataclass
class Replies:
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    stop: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Event:
    """Something that happened after `step` of `steps` updates.

    - "start": `metrics` has `parameters`.
    - "step", after every update: `train_loss`, the task's metrics, `tokens_per_second`, any `utilization`.
    - "log" and "validation": `metrics` is the row for metrics.jsonl. A validation also has the `model` as it
      stands, which costs nothing unless it is used (copy its arrays to keep them), and perhaps `samples`.
    - "finish": the `valid_loss` and `step` of the best checkpoint. `samples` has any held-out prompts.
      `scores` has its held-out scores, and `predictions` a few of a tuning run's, after and before.
    """

    kind: Literal["start", "step", "log", "validation", "finish"]
    step: int
    steps: int
    metrics: Mapping[str, Any]
    model: Model | None = None
    samples: Sequence[tuple[str, str]] = ()
    scores: Mapping[str, HeldOutScore] = dataclasses.field(default_factory=dict)
    predictions: Sequence[tuple[Prediction, Prediction]] = ()
    replies: Replies = dataclasses.field(default_factory=Replies, init=False, repr=False, compare=False)

    def log(self, **metrics: Any) -> None:
        """Add numbers to this row of metrics.jsonl or, between rows, to the next."""
        for name, value in metrics.items():
            if name in _RESERVED:
                raise UserError(f"The loop logs {name} itself. Give your metric another name.")
            try:
                self.replies.metrics[name] = float(value)
            except (TypeError, ValueError) as error:
                raise UserError(f"The metric {name} must be one number, not {value!r}.") from error

    def stop(self) -> None:
        """End the run as if it were finished: validate, save, and return the best model."""
        self.replies.stop = True


Callback = Callable[[Event], None]
