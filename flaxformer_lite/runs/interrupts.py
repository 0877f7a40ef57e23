"""Turning Ctrl-C and SIGTERM into a request to stop, so that the loop can save first."""

import signal
import threading
from typing import Any

import jax
import numpy as np


class StopRequests:
    """Within this context a first signal is only noted. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self._signal = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequests":
        if threading.current_thread() is threading.main_thread():
            self._previous = {
                number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: object) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    def pending(self, *, in_step: bool) -> BaseException | None:
        """What to raise after saving. Hosts must stop together, so they confer when all are `in_step`."""
        number = self._signal
        if jax.process_count() > 1:
            from jax.experimental import multihost_utils

            number = int(multihost_utils.process_allgather(np.int32(number)).max()) if in_step else 0
        if not number:
            return None
        return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
