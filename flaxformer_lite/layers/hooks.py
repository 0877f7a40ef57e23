"""The functions that a caller may hand to a layer, and their do-nothing defaults."""

from collections.abc import Callable

from jaxtyping import Array

Transform = Callable[[Array], Array]
"""Applied to an activation on its way: dropout, or a rotation by position."""

Tap = Callable[[str, Array], Array]
"""Shown each named activation. The layer goes on with whatever it returns."""


def unchanged(value: Array) -> Array:
    return value


def no_tap(name: str, value: Array) -> Array:
    return value
