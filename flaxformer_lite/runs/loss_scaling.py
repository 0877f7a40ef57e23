"""Steps in float16, whose range is narrow: the loss is scaled, and a step that overflows is tried again."""

import logging
import math
from collections.abc import Callable
from typing import NamedTuple

from flaxformer_lite.data.batches import Arrays
from flaxformer_lite.runs.plan import Plan, with_loss_scale
from flaxformer_lite.training.objective import Sums

logger = logging.getLogger(__name__)

FIRST, LEAST, MOST = 2.0**10, 2.0**-14, 2.0**15
"""The loss is a sum over tokens, so its gradient is already far larger than a mean's."""
DOUBLE_EVERY = 200

Run = Callable[[Plan, Arrays], Sums]


class _Started(NamedTuple):
    step: int
    batch: Arrays
    scale: float
    sums: Sums


class LossScaling:
    """A `scale` of 0 means that the run has gone over to float32.

    A step is checked only once the next has started, so the device never waits for the host. After a step
    that overflowed, the next changes nothing, and both are run again.
    """

    def __init__(
        self, plan: Plan, scale: float | None, run: Run, read: Callable[[Sums], dict[str, float]]
    ) -> None:
        """`run` takes one step. If that fails, it leaves the state as it was."""
        self._plan, self._run, self._read = plan, run, read
        self.scale = FIRST if scale is None else scale
        self._unchecked: _Started | None = None

    def update(self, step: int, batch: Arrays) -> Sums:
        """Start a step. If it has to be run again, `settle` puts the new sums into the same dict."""
        started = self._start(step, batch, self._unchecked.scale if self._unchecked else self.scale)
        if self.settle():
            started = self._start(step, batch, self.scale)
        self._unchecked = started if started.scale else None
        return started.sums

    def settle(self, sums: Sums | None = None) -> bool:
        """Wait for the newest step, or only if it gave these `sums`. Say whether it had to be run again."""
        if (last := self._unchecked) is None or (sums is not None and sums is not last.sums):
            return False
        self._unchecked, self.scale = None, last.scale
        if self._is_finite(last.sums):
            return False
        last.sums.update(self._retried(last))
        return True

    def evaluate(self, run: Run, batch: Arrays) -> Sums:
        if self.scale and self._is_finite(sums := run(self._plan, batch)):
            return sums
        return self._widened(run, batch)

    def _start(self, step: int, batch: Arrays, scale: float) -> _Started:
        if not scale:
            return _Started(step, batch, scale, self._run(self._plan.in_float32, batch))
        scale = min(2 * scale, MOST) if (step + 1) % DOUBLE_EVERY == 0 else scale
        return _Started(step, batch, scale, self._run(self._plan, with_loss_scale(batch, scale, step)))

    def _retried(self, failed: _Started) -> Sums:
        scale, sums = failed.scale, failed.sums
        # No scale changes the forward pass.
        while (scale := scale / 2) >= LEAST and math.isfinite(self._read(sums)["loss"]):
            sums = self._run(self._plan, with_loss_scale(failed.batch, scale, failed.step))
            if self._is_finite(sums):
                self.scale = scale
                return sums
        return self._widened(self._run, failed.batch)

    def _widened(self, run: Run, batch: Arrays) -> Sums:
        sums = run(self._plan.in_float32, batch)
        if self.scale and self._is_finite(sums):  # Otherwise float16 was not the cause.
            self.scale = 0.0
            logger.warning("This model overflows float16, so the run goes on in float32, which is slower.")
        return sums

    def _is_finite(self, sums: Sums) -> bool:
        numbers = self._read(sums)
        return math.isfinite(numbers["loss"] + numbers.get("grad_norm", 0))
