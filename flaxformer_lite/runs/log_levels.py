"""Holding back the package's own log messages for a while."""

import contextlib
import logging
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def log_levels(levels: Mapping[str, int]) -> Iterator[None]:
    """Set loggers' levels, and restore them afterwards. A name such as ".tasks" follows the package's."""
    with contextlib.ExitStack() as stack:
        for name, level in levels.items():
            each = logging.getLogger(f"flaxformer_lite{name}")
            stack.callback(each.setLevel, each.level)
            each.setLevel(level)
        yield
