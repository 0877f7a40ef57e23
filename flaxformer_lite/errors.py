"""The exception for mistakes that a user can mend, and helpers that word it."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class UserError(ValueError):
    """Bad input or settings. The message names the cause; the command prints it without a traceback."""


def is_out_of_memory(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
    )


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to a misspelt one."""
    choices = list(known)
    if near := difflib.get_close_matches(name, choices, n=3):
        return f"Did you mean {' or '.join(near)}?"
    return f"Choose from {', '.join(choices[:12])}{', ...' if len(choices) > 12 else '.'}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(
            f"This needs {module}, which comes with the extra '{extra}'. "
            f"In your copy of the project, run: pip install '.[{extra}]'"
        ) from error
