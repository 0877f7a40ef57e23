"""Declaring parameters. Initialization, sharding, weight decay and load checks all derive from this."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

Params = dict[str, Any]
"""Nested dicts of arrays."""

Specs = dict[str, Any]
"""Nested dicts of `Param`, in the shape of the `Params` they declare."""


@dataclasses.dataclass(frozen=True)
class Param:
    """One array: its shape, a name for each axis, and the normal distribution it starts from."""

    shape: tuple[int, ...]
    axes: tuple[str, ...]
    _: dataclasses.KW_ONLY
    mean: float = 0.0
    std: float = 0.0

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def initialize(key: PRNGKeyArray, specs: Specs, *, shardings: Params | None = None) -> Params:
    """Draw float32 parameters, each directly onto its sharding if `shardings` is given.

    An array's values depend on the key and its own path alone, so adding a parameter changes no other.
    """
    placed = flatten(shardings or {})
    arrays = {}
    for path, spec in flatten(specs).items():
        draw = _sampler(spec.shape, spec.std > 0, placed.get(path))
        arrays[path] = draw(key, zlib.crc32(path.encode()) >> 1, spec.mean, spec.std)
    return unflatten(arrays)


@functools.cache
def _sampler(shape: tuple[int, ...], random: bool, sharding: Any) -> Any:
    """One small program per shape: a single program for all arrays takes seconds to compile."""

    def draw(key: PRNGKeyArray, salt: Any, mean: Any, std: Any) -> Float[Array, "..."]:
        if not random:
            return jnp.full(shape, mean, jnp.float32)
        return mean + std * jax.random.normal(jax.random.fold_in(key, salt), shape, jnp.float32)

    return jax.jit(draw, out_shardings=sharding)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": x}}` as `{"a.b": x}`."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    """`{"a.b": x}` as `{"a": {"b": x}}`."""
    tree: dict[str, Any] = {}
    for path, value in flat.items():
        *parents, name = path.split(".")
        functools.reduce(lambda node, parent: node.setdefault(parent, {}), parents, tree)[name] = value
    return tree
