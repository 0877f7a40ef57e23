"""All that the loop remembers besides the arrays, and its speed."""

import dataclasses
import math
import time
from typing import Any

from flaxformer_lite.errors import UserError
from flaxformer_lite.tasks.label_scores import Confusion

MAX_SKIPPED_IN_A_ROW = 10


class DivergedError(UserError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"Training diverged: the loss is not finite at step {step}, and no checkpoint holds that state. "
            "Try a lower optimizer.learning_rate, more optimizer.warmup_steps, or model.dtype=float32."
        )


@dataclasses.dataclass
class Progress:
    """This is the loop's state besides the arrays, and is saved with each checkpoint."""

    step: int = 0
    rows: int = 0
    """How far the data has been read. It is kept apart from the step, because the batch size may change."""
    tokens: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    grad_norm: float = 0.0
    unlogged_loss: float = 0.0
    unlogged_tokens: float = 0
    unlogged_sums: dict[str, float] = dataclasses.field(default_factory=dict)
    valid_loss: float | None = None
    bits_per_byte: float | None = None
    confusion: Confusion | None = None
    is_kept: bool = False
    """Whether its checkpoint is never pruned."""
    streams: list[dict[str, Any]] | None = None
    loss_scale: float | None = None
    is_upgraded: bool = False
    """Whether it was read from an earlier release's checkpoint."""

    def add(self, sums: dict[str, float], *, batch_size: int, steps: int) -> float:
        """Account for one step, and return its tokens."""
        sums = dict(sums)
        loss, count, grad_norm = (sums.pop(name) for name in ("loss", "count", "grad_norm"))
        tokens = round(sums.pop("tokens", count))
        self.step, self.rows, self.tokens = self.step + 1, self.rows + batch_size, self.tokens + tokens
        if math.isfinite(loss) and math.isfinite(grad_norm):
            self.skipped_in_a_row, self.grad_norm = 0, grad_norm
            self.unlogged_loss += loss
            self.unlogged_tokens += count
            self.unlogged_sums = {
                name: self.unlogged_sums.get(name, 0) + value for name, value in sums.items()
            }
            return tokens
        self.skipped += 1
        self.skipped_in_a_row += 1
        if self.skipped_in_a_row >= min(MAX_SKIPPED_IN_A_ROW, steps):
            raise DivergedError(self.step - self.skipped_in_a_row + 1)
        return tokens

    def take_row(self) -> dict[str, float]:
        """Return the means since the last row of metrics.jsonl."""
        row = {
            "train_loss": self.unlogged_loss / self.unlogged_tokens,
            "grad_norm": self.grad_norm,
            "tokens": self.tokens,
        }
        row |= {name: total / self.unlogged_tokens for name, total in self.unlogged_sums.items()}
        self.unlogged_loss, self.unlogged_tokens, self.unlogged_sums = 0.0, 0, {}
        return row | ({"skipped": self.skipped} if self.skipped else {})


class Speedometer:
    """A moving average over steps alone, without compiling, validating and saving."""

    def __init__(self, peak_tokens_per_second: float | None) -> None:
        self._peak, self._tokens, self._seconds = peak_tokens_per_second, 0.0, 0.0
        self._steps, self._clock = 0.0, 0.0

    def pause(self) -> None:
        self._clock = 0.0

    def seconds_for(self, steps: int) -> float | None:
        """Estimate how long so many steps take, once a few have been timed."""
        return steps * self._seconds / self._steps if self._steps > 3 else None

    def after(self, tokens: float) -> dict[str, float]:
        before, self._clock = self._clock, time.perf_counter()
        if before:
            self._steps = 0.95 * self._steps + 1
            self._tokens = 0.95 * self._tokens + tokens
            self._seconds = 0.95 * self._seconds + self._clock - before
        if not self._seconds:
            return {}
        speed = self._tokens / self._seconds
        return {"tokens_per_second": speed} | ({"utilization": speed / self._peak} if self._peak else {})
