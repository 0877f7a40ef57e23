"""Text for a terminal. Users' and models' text is shown, never obeyed."""

import contextlib
import datetime
import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any


def printable(text: str) -> str:
    """Control characters, which could recolour or rewrite the screen, as visible escapes."""
    return re.sub(
        "[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda found: ascii(found[0])[1:-1], text
    )


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextlib.contextmanager
def showing_notices() -> Iterator[None]:
    """Print the package's log on standard error, unless the caller has given it a handler."""
    logger = logging.getLogger("flaxformer_lite")
    if logger.handlers:
        yield
        return
    handler, level, propagate = _Notices(), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def tracker(label: str) -> Callable[[Sequence[Any]], Iterable[Any]]:
    """Iterate with a bar, if standard error is a terminal."""

    def track(items: Sequence[Any]) -> Iterable[Any]:
        if not sys.stderr.isatty():
            return items
        from rich import console, progress

        return progress.track(items, label, console=console.Console(stderr=True), transient=True)

    return track


def in_blocks(
    items: Sequence[Any], unit: str, *, first_size: int = 32
) -> Iterator[tuple[int, Sequence[Any]]]:
    """Yield each block with the index of its first item, and show progress on standard error.

    Results can then be written as they come, and an interruption loses at most one block.
    """
    first, size, start = 0, first_size, time.monotonic()
    shown = start
    while first < len(items):
        began = time.monotonic()
        yield first, items[first : first + size]
        first, now = first + size, time.monotonic()
        size = min(2 * size, 1024) if now - began < 5 else size  # Larger blocks make fuller batches.
        if first < len(items) and (now - shown > 5 or first == first_size):
            left = datetime.timedelta(seconds=round((now - start) / first * (len(items) - first)))
            say(f"{first:,}/{len(items):,} {unit}" + (f", {left} left" if first > first_size else ""))
            shown = now


@contextlib.contextmanager
def download_bar() -> Iterator[Any]:
    """Give an fsspec callback that draws a bar, if standard error is a terminal."""
    import fsspec
    from rich import console, progress

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    hidden = not sys.stderr.isatty()
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, disable=hidden
    ) as bar:
        task = bar.add_task("", total=None)
        yield fsspec.Callback(
            hooks={"bar": lambda size, value: bar.update(task, total=size, completed=value)}
        )
