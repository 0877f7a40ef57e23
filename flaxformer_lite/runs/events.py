"""What the training loop tells its callbacks. The loop itself prints and draws nothing."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from flaxformer_lite.runs.model import Model


@dataclasses.dataclass(frozen=True, kw_only=True)
class Event:
    """Something that happened after `step` of `steps` updates.

    - "start": `metrics` has `parameters`.
    - "step", after every update: `train_loss`, `tokens_per_second` and, where known, `utilization`.
    - "log" and "validation": `metrics` is the row written to metrics.jsonl. A validation also has the
      `model` as it stands (copy its arrays to keep them) and, for a translator, `samples`.
    - "finish": the `valid_loss` and `step` of the best checkpoint.
    """

    kind: Literal["start", "step", "log", "validation", "finish"]
    step: int
    steps: int
    metrics: Mapping[str, Any]
    model: Model | None = None
    samples: Sequence[tuple[str, str]] = ()


Callback = Callable[[Event], None]
