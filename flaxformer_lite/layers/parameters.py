"""Declaring parameters. Initialization, sharding, the optimizer, LoRA and counting all derive from this."""

import dataclasses
import functools
import math
import zlib
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import traverse_util
from jaxtyping import Array, Float, PRNGKeyArray

from flaxformer_lite.errors import UserError

Params = dict[str, Any]
"""Nested dicts of arrays."""

Specs = dict[str, Any]
"""Nested dicts of `Param`, in the shape of the `Params` they declare."""


@dataclasses.dataclass(frozen=True)
class Param:
    """One array: its shape, a name for each axis, and the normal distribution it starts from.

    Its `role` follows from the axes, unless it is given:

    - A "table" begins with `vocab` or `position`, and its rows are looked up.
    - A "vector" has one axis, or one for each of the `experts`. It does not decay.
    - A "matrix" is anything else. It multiplies activations, so it gets Muon and LoRA, and costs FLOPs.

    Given neither `mean` nor `std`, a matrix starts at random with std 1/√inputs, and the others at zero.
    """

    shape: tuple[int, ...]
    axes: tuple[str, ...]
    _: dataclasses.KW_ONLY
    mean: float = 0.0
    std: float | None = None
    role: Literal["matrix", "table", "vector"] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def initial_std(self) -> float:
        if self.std is None and not self.mean and len(self.shape) > 1 and role_of(self) == "matrix":
            return as_matrices(self).shape[-2] ** -0.5
        return self.std or 0.0


@dataclasses.dataclass(frozen=True)
class Kernel(Param):
    """A matrix that only `dense` reads, so it may be held transposed, or with an adapter beside it."""


@dataclasses.dataclass(frozen=True)
class FineKernel(Kernel):
    """A kernel that is never rounded to fewer than 8 bits."""


@dataclasses.dataclass(frozen=True)
class Own(Param):
    """An array that the user's code reads, so it is always held as a plain array."""


def as_own(specs: Specs) -> Specs:
    if not isinstance(specs, dict) or not all(isinstance(spec, Param) for spec in flatten(specs).values()):
        raise UserError(f"specs(config) must return a dict of layers.Param, not {specs!r}.")
    return unflatten({path: Own(**vars(spec)) for path, spec in flatten(specs).items()})


def role_of(spec: Param) -> str:
    if spec.role:
        return spec.role
    if len(spec.shape) < (3 if spec.axes[:1] == ("experts",) else 2):
        return "vector"
    return "table" if spec.axes[0] in ("vocab", "position") else "matrix"


def as_matrices(spec: Param) -> Param:
    """Return a matrix's declaration as [*copies, inputs, outputs].

    One that begins with `width` maps it to all the other axes; otherwise the last two are the matrix.
    """
    if spec.axes[0] != "width":
        return spec
    return dataclasses.replace(spec, shape=(spec.shape[0], math.prod(spec.shape[1:])), axes=spec.axes[:2])


def initialize(key: PRNGKeyArray, specs: Specs, *, shardings: Params | None = None) -> Params:
    """Draw float32 parameters, each directly onto its sharding if `shardings` is given.

    An array's values depend on the key and its own path alone, so adding a parameter changes no other.
    """
    placed = flatten(shardings or {})
    arrays = {}
    for path, spec in flatten(specs).items():
        draw = _sampler(spec.shape, spec.initial_std > 0, placed.get(path))
        arrays[path] = draw(key, zlib.crc32(path.encode()) >> 1, spec.mean, spec.initial_std)
    return unflatten(arrays)


@functools.cache
def _sampler(shape: tuple[int, ...], random: bool, sharding: Any) -> Any:
    """Compile the initializer of one array.

    One small program per shape: a single program for all arrays takes seconds to compile.
    """

    def draw(key: PRNGKeyArray, salt: Any, mean: Any, std: Any) -> Float[Array, "..."]:
        if not random:
            return jnp.full(shape, mean, jnp.float32)
        return mean + std * jax.random.normal(jax.random.fold_in(key, salt), shape, jnp.float32)

    return jax.jit(draw, out_shardings=sharding)


def flatten(tree: dict[str, Any]) -> dict[str, Any]:
    """`{"a": {"b": x}}` as `{"a.b": x}`."""
    return traverse_util.flatten_dict(tree, sep=".")


def unflatten(flat: dict[str, Any]) -> dict[str, Any]:
    return traverse_util.unflatten_dict(flat, sep=".")
