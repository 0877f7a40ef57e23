"""Masks and positions that a caller gives in place of the causal rule and the count of tokens."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Real

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.masks import Mask, causal_mask, padding_mask
from flaxformer_lite.layers.positions import token_positions
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.mixers import decoder_mixers
from flaxformer_lite.model.mixers.recurrent import Recurrent
from flaxformer_lite.model.parts import Parts

_noticed: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("noticed", default=None)


@contextlib.contextmanager
def noticing_masks(noticed: set[str]) -> Iterator[None]:
    """Add "visible" to `noticed` if a decoder that is traced here is given a mask."""
    token = _noticed.set(noticed)
    try:
        yield
    finally:
        _noticed.reset(token)


def prefix_mask(is_prefix: Bool[Array, "batch time"]) -> Mask:
    """Let each token see those before it, and the whole prefix."""
    return causal_mask() | padding_mask(is_prefix)


def prefix_of(batch: Any) -> Bool[Array, "batch time"]:
    """Mark each text's tokens up to the one from which its first counted target is predicted."""
    if jnp.shape(batch.get("weights", ())) != jnp.shape(batch["tokens"])[:2]:
        raise UserError("With model.visibility=prefix, a batch needs a weight for each token, or `visible`.")
    segments = None if "segments" not in batch else jnp.asarray(batch["segments"])
    return token_positions(jnp.asarray(batch["weights"]) != 0, segments=segments) == 0


def checked_positions(
    positions: Any, config: ModelConfig, batch: int, time: int
) -> Real[Array, "#batch time"] | None:
    if positions is None:
        return None
    positions = jnp.atleast_2d(jnp.asarray(positions))
    if positions.shape not in ((1, time), (batch, time)):
        raise UserError(f"positions must have the shape {(batch, time)}, not {positions.shape}.")
    if config.positions in ("learned", "relative") and not jnp.issubdtype(positions.dtype, jnp.integer):
        raise UserError(
            f"{config.positions.capitalize()} positions are looked up, so they must be whole numbers."
        )
    return positions


def checked_visible(visible: Any, batch: int, time: int, keys: int | None) -> Mask:
    """Make a `Mask` of what the caller gave. With `keys=None`, it may be for any number of keys."""
    if not isinstance(visible, Mask):
        matrix = jnp.asarray(visible)
        if matrix.ndim not in (2, 3) or jnp.issubdtype(matrix.dtype, jnp.floating):
            raise UserError(
                "visible must be a Mask, or truth values of shape [batch, queries, keys], not "
                f"{matrix.dtype} of shape {matrix.shape}."
            )
        visible = Mask(matrix=matrix.astype(bool).reshape(-1, *matrix.shape[-2:]))
    visible = jax.tree.map(jnp.asarray, visible)
    keys = keys or key_count(visible)

    def check(x: Array, axis: int, is_key: bool) -> Array:
        if x.ndim <= axis or len(x) not in (1, batch) or x.shape[axis] != (keys if is_key else time):
            raise UserError(
                f"visible holds an array of shape {x.shape}, and is for {batch} row(s) of {time} queries and "
                f"{keys} keys."
            )
        return x

    return visible.cut(check)


def check_can_follow(config: ModelConfig, parts: Parts) -> None:
    """Refuse a mask for a decoder that would ignore it in some layers."""
    if any(isinstance(mixer, Recurrent) for mixer in decoder_mixers(config, parts)):
        raise UserError(
            "This model has a recurrence, which reads from left to right whatever `visible` says."
        )
    if (noticed := _noticed.get()) is not None:
        noticed.add("visible")


def sight_over_cache(
    visible: Mask,
    real: Bool[Array, "batch time"],
    places: Int[Array, "batch time"],
    held: Int[Array, " batch"],
) -> Callable[[Int[Array, "batch slots"]], Mask]:
    """Return a function from the places of a cache's keys to the caller's mask for those keys.

    A mask with a key for each new token leaves the `held` ones in sight. A longer one is by place.
    """
    (batch, time), keys = real.shape, key_count(visible)
    if keys is None:
        return lambda _: visible
    if keys < time:
        raise UserError(f"visible has {keys} keys, fewer than the {time} new tokens.")
    if keys > time:
        visible = Mask(unions=((visible,),), query_positions=places, key_positions=jnp.arange(keys)[None])
    matrix, first = jnp.broadcast_to(visible.dense(time, keys), (batch, time, keys)), jnp.zeros_like(held)
    if keys == time:  # Padding takes no place.
        matrix, first = jnp.take_along_axis(matrix, jnp.argsort(~real, axis=1)[:, None], axis=2), held

    def sight(key_places: Int[Array, "batch slots"]) -> Mask:
        index = (key_places - first[:, None])[:, None]
        found = jnp.take_along_axis(matrix, jnp.maximum(index, 0), axis=2, mode="fill", fill_value=False)
        return Mask(matrix=found | (index < 0))

    return sight


def key_count(mask: Mask) -> int | None:
    counts = []

    def count(x: Array, axis: int, is_key: bool) -> Array:
        if is_key and x.ndim > axis:
            counts.append(x.shape[axis])
        return x

    mask.cut(count)
    return max(counts, default=None)
