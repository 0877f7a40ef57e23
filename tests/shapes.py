"""Checks the shapes in the annotations of `layers` and `model` on every call that a test makes."""

from beartype import beartype


def checked(function):
    # JAX fills pytrees with placeholders, so their constructors cannot be held to their annotations.
    return function if function.__name__ == "__init__" else beartype(function)
