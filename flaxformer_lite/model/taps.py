"""Reading and replacing named activations, and reporting losses and metrics from inside the model."""

import dataclasses
import fnmatch
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from flaxformer_lite.errors import UserError
from flaxformer_lite.model.config import ModelConfig

_ATTENTION = ("input", "queries", "keys", "values", "weights", "heads", "output", "stream")

Reports = dict[str, dict[str, Float[Array, "batch *rest"]]]
"""Under "losses" and "metrics", each reported value's mean over a row's real tokens."""


def tap_names(config: ModelConfig) -> list[str]:
    """The built-in activations that `probe` can capture or replace, in the order they are computed."""
    names = []
    for stack, layers in (("encoder", config.encoder_layers), ("decoder", config.layers)):
        if not layers:
            continue
        block = [f"attention.{name}" for name in _ATTENTION]
        if stack == "decoder" and config.encoder_layers:
            block += [f"cross_attention.{name}" for name in _ATTENTION]
        block += [
            "feed_forward.input",
            f"feed_forward.{'router' if config.experts else 'hidden'}",
            "feed_forward.output",
            "residual",
        ]
        names.append(f"{stack}.embeddings")
        names += [f"{stack}.{layer}.{name}" for layer in range(layers) for name in block]
        names.append(f"{stack}.output")
    return names


def no_reports() -> Reports:
    return {"losses": {}, "metrics": {}}


@dataclasses.dataclass(frozen=True)
class Taps:
    """A tap that knows where in the model it stands. It runs while JAX traces, so unused it costs nothing.

    Names in `capture` and `replace` may hold `*`, which stands for anything.
    """

    capture: tuple[str, ...] = ()
    replace: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    seen: dict[str, Array] = dataclasses.field(default_factory=dict)
    offered: list[str] = dataclasses.field(default_factory=list)
    prefix: str = ""
    reports: Reports | None = None  # None unless a loss is being computed.
    real: Bool[Array, "batch time"] | None = None
    """While reports are gathered, True at the tokens that are not padding."""

    @property
    def active(self) -> bool:
        return bool(self.capture or self.replace)

    def wants(self, name: str) -> bool:
        return any(
            fnmatch.fnmatchcase(self.prefix + name, pattern) for pattern in (*self.capture, *self.replace)
        )

    def within(self, name: str | int) -> "Taps":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def offered_to(self, part: Callable[..., Any], name: str) -> dict[str, "Taps"]:
        """Norms and residuals get a tap only if they name one among their arguments."""
        try:
            asks = "tap" in inspect.signature(getattr(part, "apply", part)).parameters
        except ValueError:  # A built-in, which has no signature.
            asks = False
        return {"tap": self.within(name)} if asks else {}

    def __call__(self, name: str, value: Array) -> Array:
        if not self.active:
            return value
        name = self.prefix + name
        self.offered.append(name)
        if found := [new for pattern, new in self.replace.items() if fnmatch.fnmatchcase(name, pattern)]:
            new = jnp.asarray(found[-1](value) if callable(found[-1]) else found[-1], value.dtype)
            try:
                value = jnp.broadcast_to(new, value.shape)
            except ValueError as error:
                raise UserError(
                    f"{name} has shape {value.shape}; its replacement has {new.shape}."
                ) from error
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in self.capture):
            self.seen[name] = value
        return value

    def add_loss(self, name: str, value: Any) -> None:
        """Add a term to the training loss, and log it. It is averaged as `log` says."""
        self._report("losses", name, value)

    def log(self, name: str, value: Any) -> None:
        """Log the mean of `value`: one number, one for each row, or [batch, time] over the real tokens.

        [batch, time, n] logs n means.
        """
        self._report("metrics", name, jax.lax.stop_gradient(value))

    def _report(self, kind: str, name: str, value: Any) -> None:
        if self.reports is None or self.real is None:
            return
        value, real = jnp.asarray(value, jnp.float32), self.real
        if value.shape[:2] != real.shape[: value.ndim] or value.ndim > (3 if kind == "metrics" else 2):
            raise UserError(
                f"{self.prefix}{name} has shape {value.shape}. Report one number, one for each row, or "
                f"one for each token: {real.shape}."
            )
        if value.ndim < 2:
            self.reports[kind][self.prefix + name] = jnp.broadcast_to(value, len(real))
            return
        real = real.reshape(real.shape + (1,) * (value.ndim - 2))
        total = jnp.where(real, value, 0).sum(axis=1)
        self.reports[kind][self.prefix + name] = total / jnp.maximum(real.sum(axis=1), 1)
