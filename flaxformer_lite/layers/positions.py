"""Attention treats its input as a set. These functions tell it the order."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Real

from flaxformer_lite.layers.dense import in_float32
from flaxformer_lite.layers.kernels.indexing import look_up_ascending, look_up_few


def token_positions(
    real: Bool[Array, "batch time"] | Int[Array, "batch time"],
    *,
    segments: Int[Array, "batch time"] | None = None,
) -> Int[Array, "batch time"]:
    """Count how many real tokens of its own segment precede each token. Padding takes up no position."""
    counts = real.astype(jnp.int32)
    before = jnp.cumsum(counts, axis=1) - counts
    if segments is None:
        return before
    starts = segments != jnp.roll(segments, 1, axis=1)
    return before - jax.lax.cummax(jnp.where(starts, before, 0), axis=1)


def sinusoidal_positions(positions: Real[Array, "*batch"], width: int) -> Float[Array, "*batch {width}"]:
    """Vectors to add to the embeddings: sin(p ωᵢ) at 2i and cos(p ωᵢ) at 2i + 1, ωᵢ = 10000^(-2i/width)."""
    angles = _angles(positions, rotary_frequencies(width))
    waves = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1)
    return waves.reshape(*positions.shape, -1)[..., :width]


def rotary_frequencies(
    head_dim: int,
    *,
    base: float = 10_000.0,
    scaling: tuple[float, float, float, int] | None = None,
    kind: str = "llama3",
) -> Float[np.ndarray, " pairs"]:
    """ωᵢ = base^(-2i/head_dim), in radians per position.

    `scaling` is (factor, low, high, original context), and slows waves so that a longer text looks like one
    of the original length. A wave that turns fewer than `low` times over the original context slows by
    `factor`, and one that turns more than `high` times stays. In between, "llama3" blends by the number of
    turns and "yarn" by the index i. "linear" slows every wave.
    """
    pairs = np.arange(0, head_dim, 2) / 2
    frequencies = base ** (-2 * pairs / head_dim)
    if scaling is not None:
        factor, low, high, context = scaling
        kept = (context * frequencies / (2 * math.pi) - low) / (high - low)
        if kind == "yarn":
            fast, slow = (
                head_dim / 2 * math.log(context / (2 * math.pi * turns), base) for turns in (high, low)
            )
            first, last = max(math.floor(fast), 0), min(math.ceil(slow), head_dim - 1)
            kept = 1 - (pairs - first) / (last - first or 1e-3)
        kept = np.clip(kept, 0, 0 if kind == "linear" else 1)
        frequencies = frequencies * (kept + (1 - kept) / factor)
    return frequencies.astype(np.float32)


def axial_frequencies(frequencies: Float[np.ndarray, " pairs"]) -> Float[np.ndarray, "2 pairs"]:
    """RoPE on a grid: half of the pairs turn with the row, and half with the column, at every other ωᵢ."""
    return np.kron(np.eye(2, dtype=np.float32), frequencies[::2])


def interleaved_frequencies(
    frequencies: Float[np.ndarray, " pairs"], sections: tuple[int, ...]
) -> Float[np.ndarray, "3 pairs"]:
    """Multimodal RoPE: time, height and width take the pairs in turn, up to `sections`. Time has the rest."""
    turn, axis = np.divmod(np.arange(len(frequencies)), 3)
    return np.eye(3, dtype=np.float32)[:, np.where(turn < np.take(sections, axis), axis, 0)] * frequencies


def rotary_positions(
    x: Float[Array, "batch heads time head_dim"],
    positions: Real[Array, "#batch time *axes"],
    *,
    frequencies: Float[np.ndarray, "*axes pairs"] | None = None,
) -> Float[Array, "batch heads time head_dim"]:
    """Rotate each pair (x[i], x[i + half]) of a query or key by the angle p ωᵢ.

    The product of a rotated query and a rotated key then depends only on the distance between them.
    With fewer `frequencies` than pairs, the remaining channels are left as they are. Where a position has
    several coordinates, each has a row of `frequencies`.
    """
    if frequencies is not None and (size := 2 * frequencies.shape[-1]) < x.shape[-1]:
        return jnp.concatenate(
            [rotary_positions(x[..., :size], positions, frequencies=frequencies), x[..., size:]], -1
        )
    angles = _angles(positions, rotary_frequencies(x.shape[-1]) if frequencies is None else frequencies)
    angles = angles[:, None, :, None]
    # Joining the halves last makes them tables. Otherwise XLA takes the cosine again for every head.
    cos, sin = (jnp.concatenate([wave(-angles), wave(angles)], axis=-2) for wave in (jnp.cos, jnp.sin))
    pairs = in_float32(x).reshape(*x.shape[:-1], 2, -1)
    rotated = pairs * cos + jnp.flip(pairs, axis=-2) * sin  # (a, b) becomes (a cos - b sin, b cos + a sin).
    return rotated.reshape(x.shape).astype(x.dtype)


def relative_position_bias(
    table: Float[Array, "buckets heads"],
    query_positions: Int[Array, "#batch queries"],
    key_positions: Int[Array, "#batch keys"],
    *,
    causal: bool,
    max_distance: int = 128,
) -> Float[Array, "#batch heads queries keys"]:
    """T5's positions: a learned number, per head and distance, added to each attention score.

    Half the buckets hold one distance each; the rest widen logarithmically up to `max_distance`.
    Without `causal`, keys that lie ahead get a second set of buckets.
    """
    buckets = len(table) if causal else len(table) // 2
    exact = buckets // 2
    distances = np.arange(max_distance + 1)
    far = np.log(np.maximum(distances, exact) / exact) / math.log(max_distance / exact) * (buckets - exact)
    # The small addend keeps a distance that lies exactly on a boundary in the upper bucket.
    bucket_of = np.where(
        distances < exact, distances, np.minimum(exact + (far + 1e-9).astype(int), buckets - 1)
    )

    behind = query_positions[:, :, None] - key_positions[:, None, :]
    distance = jnp.maximum(behind, 0) if causal else jnp.abs(behind)
    bucket = look_up_ascending(bucket_of, distance)
    if not causal:
        bucket = jnp.where(behind < 0, bucket + buckets, bucket)
    return look_up_few(table, bucket).transpose(0, 3, 1, 2)


def _angles(
    positions: Real[Array, "..."], frequencies: Float[np.ndarray, "*axes pairs"]
) -> Float[Array, "... pairs"]:
    return jnp.tensordot(
        positions.astype(jnp.float32), frequencies, axes=frequencies.ndim - 1, precision="highest"
    )
