"""The exception for mistakes that a user can mend, and helpers that word it."""

import difflib
import numbers
import re
from collections.abc import Callable, Iterable
from importlib import import_module
from types import ModuleType
from typing import Any

from flaxformer_lite.addresses import redacted_text

_ARGUMENT = re.compile("\ue000(\\w+)\ue001")


class UserError(ValueError):
    """Bad input or settings. The message names the cause; the command prints it without a traceback."""

    def __init__(self, message: str = "") -> None:
        self.wording = redacted_text(message)
        super().__init__(_ARGUMENT.sub(r"\1=", self.wording))

    def for_command(self) -> str:
        """Return the message, with flags in place of Python's arguments."""
        return _ARGUMENT.sub(lambda found: "--" + found[1].replace("_", "-"), self.wording)


def argument(name: str) -> str:
    """Name an argument in a `UserError`: as `top_k=` in Python, and `--top-k` on the command line."""
    return f"\ue000{name}\ue001"


def check_whole(name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise UserError(f"{argument(name)} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)


def check_number(name: str, value: Any, allowed: Callable[[float], bool], rule: str) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__") or not allowed(value):
        raise UserError(f"{argument(name)} must be {rule}, not {value!r}.")
    return float(value)


def is_out_of_memory(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
    )


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known names nearest to a misspelt one."""
    choices = list(known)
    if near := difflib.get_close_matches(name, choices, n=3):
        return f"Did you mean {' or '.join(near)}?"
    return f"Choose from {', '.join(choices[:12])}{', ...' if len(choices) > 12 else '.'}"


def first_problem(error: Any) -> str:
    """Word the first problem of a pydantic `ValidationError` in one line."""
    first = error.errors()[0]
    return str(first.get("ctx", {}).get("error") or f"{'.'.join(map(str, first['loc']))}: {first['msg']}")


def missing_extra(what: str, extra: str) -> UserError:
    return UserError(
        f"This needs {what}, which comes with the extra '{extra}'. "
        f"In your copy of the project, run: pip install '.[{extra}]'"
    )


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise missing_extra(module, extra) from error
