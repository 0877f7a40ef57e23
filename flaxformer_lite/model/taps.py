"""Reading and replacing named activations."""

import dataclasses
import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from flaxformer_lite.errors import UserError, suggestion
from flaxformer_lite.model.config import ModelConfig

_ATTENTION = ("queries", "keys", "values", "weights", "heads", "output")


def tap_names(config: ModelConfig) -> list[str]:
    """Every activation that `probe` can capture or replace, in the order they are computed."""
    names = []
    for stack, layers in (("encoder", config.encoder_layers), ("decoder", config.layers)):
        if not layers:
            continue
        block = [f"attention.{name}" for name in _ATTENTION]
        if stack == "decoder" and config.encoder_layers:
            block += [f"cross_attention.{name}" for name in _ATTENTION]
        block += ["feed_forward.hidden", "feed_forward.output", "residual"]
        names.append(f"{stack}.embeddings")
        names += [f"{stack}.{layer}.{name}" for layer in range(layers) for name in block]
        names.append(f"{stack}.output")
    return names


@dataclasses.dataclass(frozen=True)
class Taps:
    """A tap that knows where in the model it stands. It runs while JAX traces, so unused it costs nothing."""

    capture: frozenset[str] = frozenset()
    replace: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    seen: dict[str, Array] = dataclasses.field(default_factory=dict)
    prefix: str = ""

    @property
    def active(self) -> bool:
        return bool(self.capture or self.replace)

    def wants(self, name: str) -> bool:
        return self.prefix + name in self.capture or self.prefix + name in self.replace

    def within(self, name: str | int) -> "Taps":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def __call__(self, name: str, value: Array) -> Array:
        if not self.wants(name):
            return value
        name = self.prefix + name
        if name in self.replace:
            new = self.replace[name]
            new = jnp.asarray(new(value) if callable(new) else new, value.dtype)
            try:
                value = jnp.broadcast_to(new, value.shape)
            except ValueError as error:
                raise UserError(
                    f"{name} has shape {value.shape}; its replacement has {new.shape}."
                ) from error
        self.seen[name] = value
        return value


def make_taps(config: ModelConfig, capture: str | Iterable[str], replace: Mapping[str, Any]) -> Taps:
    """Resolve names, in which `*` stands for anything."""
    known = tap_names(config)

    def matches(pattern: str) -> list[str]:
        if not (names := fnmatch.filter(known, pattern)):
            raise UserError(f"There is no activation {pattern!r}. {suggestion(pattern, known)}")
        return names

    patterns = [capture] if isinstance(capture, str) else capture
    return Taps(
        frozenset(name for pattern in patterns for name in matches(pattern)),
        {name: new for pattern, new in replace.items() for name in matches(pattern)},
    )
