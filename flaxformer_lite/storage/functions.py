"""A run records each of the user's functions by a name that imports it, and a fingerprint of its code."""

import ast
import contextlib
import functools
import hashlib
import inspect
import sys
import textwrap
import types
from collections.abc import Iterator
from typing import Any

from flaxformer_lite.model.parts import Mixer, Part


def names_of(function: Any) -> list[str]:
    """Every `module:name` that it goes by. Those that would import this very object come first."""
    if isinstance(function, str):  # A built-in reward among the user's.
        return [function]
    if isinstance(function, tuple) and not hasattr(function, "_fields"):  # A part for each layer, or rewards.
        return [",".join("none" if part is None else names_of(part)[0] for part in function)]
    inner = function.step if isinstance(function, Mixer) else function
    inner = getattr(inner, "apply", getattr(inner, "func", inner))
    home = getattr(inner, "__module__", None) or type(inner).__module__
    found = [
        f"{module}:{name}"
        for module in sorted(sys.modules, key=lambda name: (name != home, name == "__main__"))
        for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items())
        if value is function
        and not (name.strip("_").isdigit() or not name.strip("_"))  # Not a notebook's outputs.
    ]
    own = f"{home}:{getattr(inner, '__qualname__', type(inner).__name__)}"
    return [own, *found] if own in found else [*found, own]


def code_fingerprint(function: Any) -> str:
    """Changes with its source, and with the helpers and constants of the user's that it names."""
    return _digest(_contents(function, set()))


def arguments_fingerprint(function: Any) -> str:
    """Changes with what a library's function is, or was made with: `optax.adam(0.01)` or `adam(1.0)`."""
    return _digest(_arguments(function, set()))


def _digest(contents: Iterator[str]) -> str:
    return hashlib.sha256("\n".join(contents).encode(errors="replace")).hexdigest()[:16]


def _arguments(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, int | float | str) or (hasattr(value, "item") and getattr(value, "size", 0) == 1):
        yield str(value)
    if id(value) in seen:
        return
    seen.add(id(value))
    inner: list[Any] = []
    if isinstance(value, Part | Mixer):
        inner = list(vars(value).values())
    elif isinstance(value, functools.partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, tuple | list | dict):
        inner = list(value.values() if isinstance(value, dict) else value)
    elif callable(value) and inspect.isfunction(value := inspect.unwrap(value)) and _is_installed(value):
        yield value.__qualname__
        inner = [cell.cell_contents for cell in value.__closure__ or () if not _is_empty(cell)]
    for item in inner:
        yield from _arguments(item, seen)


def _contents(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, int | float | str | None):
        yield repr(value)
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    inner: list[Any] = []
    if isinstance(value, Part | Mixer):
        inner = list(vars(value).values())
    elif hasattr(type(value), "_definition"):  # A task.
        inner = list(value._definition())
    elif isinstance(value, functools.partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, tuple):
        inner = list(value)
    elif callable(value) and not _is_installed(value := inspect.unwrap(value)):
        with contextlib.suppress(OSError, TypeError, SyntaxError):  # Typed at a prompt, it has no source.
            source = inspect.getsource(
                value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
            )
            yield ast.unparse(ast.parse(textwrap.dedent(source)))  # Without comments and layout.
        if inspect.isfunction(value):
            names = list(_names_used(value.__code__))
            inner = [value.__globals__[name] for name in names if name in value.__globals__]
            modules = [item for item in inner if inspect.ismodule(item) and not _is_installed(item)]
            inner += [vars(module)[name] for module in modules for name in names if name in vars(module)]
            inner += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            inner += inspect.getclosurevars(value).nonlocals.values()
    for item in inner:
        yield from _contents(item, seen)


def _is_empty(cell: types.CellType) -> bool:
    try:
        return cell.cell_contents is cell
    except ValueError:
        return True


def _names_used(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_used(constant)


def _is_installed(value: Any) -> bool:
    """Upgrading a library does not make the user's function another one."""
    name = getattr(module := inspect.getmodule(value), "__name__", "").partition(".")[0]
    path = getattr(module, "__file__", None) or ""
    return (
        name in (*sys.stdlib_module_names, "flaxformer_lite")
        or "site-packages" in path
        or "dist-packages" in path
    )
