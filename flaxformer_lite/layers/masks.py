"""Which keys each query may see. A mask is a description; only some kernels make a matrix of it."""

import dataclasses

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from flaxformer_lite.errors import UserError


class Mask(struct.PyTreeNode):
    """Query i sees key j when every rule that is set allows it. `a & b` allows what both allow.

    Without explicit positions, keys stand at 0, 1, 2, ... and the queries are the last of them.
    """

    causal: bool = struct.field(pytree_node=False, default=False)
    window: int | None = struct.field(pytree_node=False, default=None)
    key_real: Bool[Array, "#batch keys"] | None = None
    query_segments: Int[Array, "#batch queries"] | None = None
    key_segments: Int[Array, "#batch keys"] | None = None
    query_positions: Int[Array, "#batch queries"] | None = None
    key_positions: Int[Array, "#batch keys"] | None = None

    def __and__(self, other: "Mask") -> "Mask":
        rules = {}
        for field in dataclasses.fields(self):
            mine, theirs = getattr(self, field.name), getattr(other, field.name)
            if mine is None or theirs is None:
                rules[field.name] = theirs if mine is None else mine
            elif field.name in _BOTH:
                rules[field.name] = _BOTH[field.name](mine, theirs)
            else:
                raise UserError(f"Both masks set {field.name}; only one of them may.")
        return Mask(**rules)

    def positioned(self, queries: int, keys: int) -> "Mask":
        """Return this mask with its positions written out, so that it can be cut into blocks."""
        if self.key_positions is not None:
            return self
        return self.replace(
            query_positions=jnp.arange(keys - queries, keys)[None], key_positions=jnp.arange(keys)[None]
        )

    def distances(self, queries: int, keys: int) -> Int[Array, "_batch {queries} {keys}"]:
        """Count how many positions each key lies before each query."""
        placed = self.positioned(queries, keys)
        assert placed.query_positions is not None and placed.key_positions is not None
        return placed.query_positions[:, :, None] - placed.key_positions[:, None, :]

    def dense(self, queries: int, keys: int) -> Bool[Array, "_batch {queries} {keys}"]:
        """Return the matrix that is True where a query may see a key. Its batch axis may have length 1."""
        distance = self.distances(queries, keys)
        allowed = jnp.ones((1, queries, keys), bool)
        if self.causal:
            allowed &= distance >= 0
        if self.window is not None:
            allowed &= jnp.abs(distance) < self.window
        if self.key_real is not None:
            allowed &= self.key_real[:, None, :]
        if self.query_segments is not None and self.key_segments is not None:
            allowed &= self.query_segments[:, :, None] == self.key_segments[:, None, :]
        return allowed


_BOTH: dict = {"causal": max, "window": min, "key_real": jnp.logical_and}


def causal_mask(*, window: int | None = None) -> Mask:
    """Let each token see itself and those before it: all of them, or `window` tokens in total."""
    return Mask(causal=True, window=window)


def padding_mask(real: Bool[Array, "batch keys"]) -> Mask:
    """Nothing sees the keys where `real` is False."""
    return Mask(key_real=real)


def segment_mask(
    segments: Int[Array, "batch queries"], *, key_segments: Int[Array, "batch keys"] | None = None
) -> Mask:
    """Tokens see only tokens with the same segment id, so that several texts can share a row."""
    return Mask(query_segments=segments, key_segments=segments if key_segments is None else key_segments)
