"""Reading and replacing named activations."""

import dataclasses
import fnmatch
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from flaxformer_lite.errors import UserError, suggestion
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.reports import Reports

_ATTENTION = ("input", "queries", "keys", "values", "weights", "heads", "output", "stream")
_MIXERS = {
    "attention": _ATTENTION,
    "delta": ("input", "queries", "keys", "values", "strength", "log_decay", "heads", "output", "stream"),
    "convolution": ("input", "hidden", "output", "stream"),
}

_KEPT = re.compile(
    r"embeddings|[\d@]+\.(residual|attention\.(keys|values)|"
    r"(attention|cross_attention|feed_forward)\.(input|queries|heads|hidden|output|stream))"
)


def tap_names(config: ModelConfig) -> list[str]:
    """Return the built-in activations that `probe` can capture or replace, in the order they are computed."""
    names = []
    for stack, layers in (("encoder", config.encoder_layers), ("decoder", config.layers)):
        if not layers:
            continue
        block = []
        if stack == "decoder" and config.encoder_layers:
            block += [f"cross_attention.{name}" for name in _ATTENTION]
        block += [
            "feed_forward.input",
            f"feed_forward.{'router' if config.experts else 'hidden'}",
            "feed_forward.output",
            *["layer_input.output"] * (config.layer_embedding_width > 0),
            "residual",
        ]
        names.append(f"{stack}.embeddings")
        for layer in range(layers):
            mixer = _MIXERS[config.mixer_of(layer) if stack == "decoder" else "attention"]
            names += [f"{stack}.{layer}.attention.{name}" for name in mixer]
            names += [f"{stack}.{layer}.{name}" for name in block]
        names.append(f"{stack}.output")
    return names


@jax.tree_util.register_pytree_node_class
class Earlier(dict[str, Array]):
    """A stack's activations so far that have a vector for each token, by names like `0.attention.values`."""

    def __missing__(self, name: str) -> Array:
        raise UserError(f"There is no earlier activation {name!r} here. {suggestion(str(name), self)}")

    def tree_flatten(self) -> tuple[list[Array], tuple[str, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], arrays: Any) -> Any:
        return cls(zip(names, arrays, strict=True))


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
    earlier: Earlier | None = None  # None unless a part asks for it.

    @property
    def real(self) -> Bool[Array, "batch time"] | None:
        """While reports are gathered, True at the tokens that are not padding."""
        return None if self.reports is None else self.reports.real

    @property
    def active(self) -> bool:
        return bool(self.capture or self.replace)

    def wants(self, name: str) -> bool:
        return any(
            fnmatch.fnmatchcase(self.prefix + name, pattern) for pattern in (*self.capture, *self.replace)
        )

    def check_used(self, config: ModelConfig) -> None:
        """Refuse a name that matched nothing, once the model has run."""
        for pattern in (*self.capture, *self.replace):
            if fnmatch.filter(self.offered, pattern):
                continue
            if missed := fnmatch.filter(tap_names(config), pattern):
                raise UserError(
                    f"{missed[0]} was never computed: a swapped part does not pass it to `tap`, or this call "
                    "does not run it."
                )
            raise UserError(f"There is no activation {pattern!r}. {suggestion(pattern, self.offered)}")

    def within(self, name: str | int) -> "Taps":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def __call__(self, name: str, value: Array) -> Array:
        value = self._probed(name, value) if self.active else value
        if self.earlier is not None and _KEPT.fullmatch(local := (self.prefix + name).partition(".")[2]):
            self.earlier[local] = value
        return value

    def _probed(self, name: str, value: Array) -> Array:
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
        if self.reports is not None:
            self.reports.add(kind, self.prefix + name, value)
