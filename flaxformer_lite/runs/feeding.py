"""A run's streams: where they stand, and how long the run waits for them."""

import logging
import time
from typing import Any

from flaxformer_lite.data.batches import Rows
from flaxformer_lite.data.streams.rows import merged
from flaxformer_lite.hardware.process import from_every_host

logger = logging.getLogger(__name__)

LONG_WAIT, SECONDS_TO_JUDGE = 0.2, 20.0


class Feed:
    """This tracks the positions of a run's streams, and the time spent waiting for them."""

    def __init__(self, rows: Rows, positions: list[dict[str, Any]] | None, seen: int) -> None:
        self._rows, self._streams = rows, [stream for stream, _ in rows.streams(seen)]
        for (stream, own), position in zip(rows.streams(seen), positions or (), strict=False):
            stream.seek(position, own)
        self._before: tuple[float, float] | None = None
        self._since_row, self._in_all, self._has_warned = [0.0, 0.0], [0.0, 0.0], False

    def positions(self, seen: int) -> list[dict[str, Any]] | None:
        """Return each stream's position, merged over the hosts. All must call this at the same step."""
        if not self._streams:
            return None
        own = [stream.position(count) for stream, count in self._rows.streams(seen)]
        return [merged(each) for each in zip(*from_every_host(own), strict=True)]

    def after_step(self) -> None:
        before, self._before = self._before, (sum(s.waited for s in self._streams), time.perf_counter())
        for total in (self._since_row, self._in_all) if before else ():
            total[:] = (
                x + now - then for x, now, then in zip(total, self._before, before or (), strict=True)
            )
        waited, seconds = self._in_all
        if seconds > SECONDS_TO_JUDGE and waited > LONG_WAIT * seconds and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"The run has spent {waited / seconds:.0%} of its time waiting for data. Keep the shards "
                "nearer to this machine, give it more cores, or train on shards of token ids."
            )

    def pause(self) -> None:
        """Stop the clock, so that compiling, validating and saving do not count."""
        self._before = None

    def take_row(self) -> dict[str, float]:
        (waited, seconds), self._since_row = self._since_row, [0.0, 0.0]
        return {"data_wait": waited / seconds if seconds else 0.0} if self._streams else {}

    def close(self) -> None:
        for stream in self._streams:
            stream.close()
