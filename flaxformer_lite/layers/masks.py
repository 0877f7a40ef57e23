"""Which keys each query may see. A mask is a description; only some kernels make a matrix of it."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from flaxformer_lite.errors import UserError


class Mask(struct.PyTreeNode):
    """Query i sees key j when every rule that is set allows it.

    `a & b` allows what both allow, and `a | b` what either does. Without explicit positions, keys stand at
    0, 1, 2, ... and the queries are the last of them.
    """

    causal: bool = struct.field(pytree_node=False, default=False)
    window: int | None = struct.field(pytree_node=False, default=None)
    key_real: Bool[Array, "#batch keys"] | None = None
    query_segments: Int[Array, "#batch queries"] | None = None
    key_segments: Int[Array, "#batch keys"] | None = None
    query_positions: Int[Array, "#batch queries"] | None = None
    key_positions: Int[Array, "#batch keys"] | None = None
    matrix: Bool[Array, "#batch queries keys"] | None = None
    unions: tuple[tuple["Mask", ...], ...] = ()
    """In each of these, at least one mask must allow it."""
    has_distances: bool = struct.field(pytree_node=False, default=True)
    """False where the model was given positions, which the mask does not know."""

    def __and__(self, other: "Mask") -> "Mask":
        rules = {}
        for field in dataclasses.fields(self):
            mine, theirs = getattr(self, field.name), getattr(other, field.name)
            if mine is None or theirs is None:
                rules[field.name] = theirs if mine is None else mine
            elif field.name in _BOTH:
                rules[field.name] = _BOTH[field.name](mine, theirs)
            else:  # Segments and positions do not merge, so the other mask is kept whole.
                return self.replace(unions=(*self.unions, (other,)))
        return Mask(**rules)

    def __or__(self, other: "Mask") -> "Mask":
        return Mask(unions=((self, other),))

    @property
    def is_regular(self) -> bool:
        """Say whether it has only the rules that vendors' kernels know."""
        return self.matrix is None and not self.unions

    def positioned(self, queries: int, keys: int) -> "Mask":
        """Return this mask with its positions written out, so that it can be cut into blocks."""
        if self.key_positions is not None:
            return self
        return self.replace(
            query_positions=jnp.arange(keys - queries, keys)[None], key_positions=jnp.arange(keys)[None]
        )

    def cut(self, take: Callable[[Any, int, bool], Any]) -> "Mask":
        """Apply `take(array, axis, is_key)` along each axis of queries or of keys."""
        rules = {
            name: take(x, 1, name.startswith("key"))
            for name, x in vars(self).items()
            if name.startswith(("key", "query")) and x is not None
        }
        if self.matrix is not None:
            rules["matrix"] = take(take(self.matrix, 1, False), 2, True)
        return self.replace(**rules, unions=tuple(tuple(m.cut(take) for m in each) for each in self.unions))

    def distances(self, queries: int, keys: int) -> Int[Array, "_batch {queries} {keys}"]:
        """Count how many positions each key lies before each query. The batch axis may have length 1."""
        if not self.has_distances:
            raise UserError(
                "mask.distances counts tokens, and would ignore positions=. Let the part ask for those."
            )
        return self._distances(queries, keys)

    def _distances(self, queries: int, keys: int) -> Int[Array, "_batch {queries} {keys}"]:
        placed = self.positioned(queries, keys)
        assert placed.query_positions is not None and placed.key_positions is not None
        return placed.query_positions[:, :, None] - placed.key_positions[:, None, :]

    def dense(self, queries: int, keys: int) -> Bool[Array, "_batch {queries} {keys}"]:
        """Return the matrix that is True where a query may see a key. Its batch axis may have length 1."""
        return self._allowed(self._distances(queries, keys))

    def _allowed(self, distance: Int[Array, "_batch queries keys"]) -> Bool[Array, "_rows queries keys"]:
        shape = distance.shape[1:]
        distance = distance if self.key_positions is None else self._distances(*shape)
        allowed = jnp.ones((1, *shape), bool)
        if self.causal:
            allowed &= distance >= 0
        if self.window is not None:
            allowed &= jnp.abs(distance) < self.window
        if self.key_real is not None:
            allowed &= self.key_real[:, None, :]
        if self.query_segments is not None and self.key_segments is not None:
            allowed &= self.query_segments[:, :, None] == self.key_segments[:, None, :]
        if self.matrix is not None:
            allowed &= self.matrix
        for masks in self.unions:
            allowed &= functools.reduce(operator.or_, (mask._allowed(distance) for mask in masks))
        return allowed


_BOTH: dict = dict(
    causal=max,
    window=min,
    has_distances=min,
    key_real=jnp.logical_and,
    matrix=jnp.logical_and,
    unions=operator.add,
)


def causal_mask(*, window: int | None = None) -> Mask:
    """Let each token see itself and those before it: all of them, or `window` tokens in total."""
    return Mask(causal=True, window=window)


def padding_mask(real: Bool[Array | np.ndarray, "batch keys"]) -> Mask:
    """Nothing sees the keys where `real` is False."""
    return Mask(key_real=jnp.asarray(real))


def segment_mask(
    segments: Int[Array, "batch queries"], *, key_segments: Int[Array, "batch keys"] | None = None
) -> Mask:
    """Tokens see only tokens with the same segment id, so that several texts can share a row."""
    return Mask(query_segments=segments, key_segments=segments if key_segments is None else key_segments)
