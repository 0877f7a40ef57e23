"""Turning Ctrl-C and SIGTERM into a request to stop, so that the loop can save first."""

import signal
import threading
from typing import Any

import jax
import numpy as np

FINISH = 1
"""A request, from a callback, to end as if the run were complete. Any signal outranks it."""


class StopRequests:
    """Within this context a first signal is only noted, and is raised on leaving.

    A second Ctrl-C stops at once.
    """

    def __init__(self) -> None:
        self._request = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequests":
        if threading.current_thread() is threading.main_thread():
            self._previous = {
                number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if kind is None and self.pending(in_step=True) > FINISH:
            raise KeyboardInterrupt() if self._request == signal.SIGINT else SystemExit(128 + self._request)

    def _note(self, number: int, _: object) -> None:
        if self._request == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._request = number

    def finish(self) -> None:
        self._request = self._request or FINISH

    def pending(self, *, in_step: bool) -> int:
        """0, FINISH or a signal's number. Hosts must stop together, so they confer when all are `in_step`."""
        if jax.process_count() == 1:
            return self._request
        if not in_step:
            return 0
        from jax.experimental import multihost_utils

        agreed = int(multihost_utils.process_allgather(np.int32(self._request)).max())
        self._request = max(self._request, agreed)
        return agreed
