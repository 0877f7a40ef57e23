"""A model as the decoding loops see it, and the padding that keeps their compiled shapes few."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from flaxformer_lite.decoding.steering import replacements
from flaxformer_lite.hardware.layout import mesh_of, tracing_on
from flaxformer_lite.layers.kernels.quantized import Quantized
from flaxformer_lite.layers.masks import Mask
from flaxformer_lite.layers.parameters import Own, Params, flatten, role_of, unflatten
from flaxformer_lite.model.cached import Cache, cached_states, resized, start_cache
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.heads import to_logits
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.model.precision import compute_dtype
from flaxformer_lite.model.specs import check_params, model_specs
from flaxformer_lite.model.taps import Taps
from flaxformer_lite.model.vision import Pictures

Padded = tuple[Int[np.ndarray, "rows length"], Bool[np.ndarray, "rows length"]]
"""Token ids, and True where they are real."""

Result = TypeVar("Result")

_resized = jax.jit(resized, static_argnums=(1, 2))


class Decoder(struct.PyTreeNode):
    params: Params
    allowed: Any  # Bool[vocab]: False for padding and other ids that are never written.
    is_end: Any  # Bool[vocab]
    config: ModelConfig = struct.field(pytree_node=False)
    parts: tuple[tuple[str, Any], ...] = struct.field(pytree_node=False, default=())
    mesh: Any = struct.field(pytree_node=False, default=None)
    steering: dict[str, Any] = struct.field(default_factory=dict)  # Replacements of activations, by name.

    @property
    def may_overflow(self) -> bool:
        return self.config.dtype == "float16"

    def in_float32(self) -> "Decoder":
        """Return a decoder that multiplies in float32, with the same weights."""
        return self.replace(config=dataclasses.replace(self.config, dtype="float32"))

    def steered(self, replace: Any) -> "Decoder":
        """Return a decoder that replaces these activations, if any are given."""
        return (
            self
            if replace is None
            else self.replace(steering=replacements(replace, self.config, dict(self.parts)))
        )

    def finite(
        self,
        compute: Callable[..., Result],
        *arguments: Any,
        checked: Callable[[Result], Any] = lambda x: x,
        **options: Any,
    ) -> Result:
        """Call `compute(self, ...)`, and again in float32 if its `checked` part has overflowed float16."""
        result = compute(self, *arguments, **options)
        if self.may_overflow and not all(np.isfinite(x).all() for x in jax.tree.leaves(checked(result))):
            return compute(self.in_float32(), *arguments, **options)
        return result

    def start(self, batch: int, length: int, source: Padded | None) -> Cache:
        ids, real = source or (None, None)
        with tracing_on(self.mesh):
            taps = Taps(replace=self.steering)
            return start_cache(self.params, self.config, batch, length, ids, real, dict(self.parts), taps)

    def with_room(self, cache: Cache, length: int) -> Cache:
        """Return the cache, grown or cut to `length` tokens."""
        return cache if length == cache.capacity else _resized(cache, self.config, length)

    def advance(
        self,
        cache: Cache,
        tokens: Int[Array, "batch time"],
        real: Bool[Array, "batch time"] | None = None,
        *,
        first: bool = False,
        visible: Mask | None = None,
        pictures: Pictures | None = None,
    ) -> tuple[Float[Array, "batch vocab"], Cache]:
        """Return the logits after each row's last real token. Only that one position is projected."""
        with tracing_on(self.mesh):
            hidden, cache = cached_states(
                self.params, self.config, tokens, cache, mask=real, parts=dict(self.parts), first=first,
                visible=visible, taps=Taps(replace=self.steering), pictures=pictures,
            )  # fmt: skip
            if real is not None and tokens.shape[1] > 1:
                hidden = jnp.take_along_axis(
                    hidden, jnp.maximum(real.sum(axis=1) - 1, 0)[:, None, None], axis=1
                )
            return to_logits(self.params, self.config, hidden[:, -1]), cache


def make_decoder(params: Params, config: ModelConfig, parts: Parts, allowed: Any, is_end: Any) -> Decoder:
    """Matrices are put into the precision of the products here, once.

    The compiler would do it on every call.
    """
    check_params(params, config, parts)
    dtype, arrays = compute_dtype(config), flatten(jax.device_put(params))
    for path, spec in flatten(model_specs(config, parts)).items():
        if (
            path in arrays
            and role_of(spec) != "vector"
            and not isinstance(spec, Own)
            and not isinstance(arrays[path], Quantized)
            and arrays[path].dtype.itemsize > dtype.itemsize
        ):
            arrays[path] = arrays[path].astype(dtype)
    mesh = mesh_of(jax.tree.leaves(arrays)[0])
    allowed, is_end = jax.device_put((allowed, is_end))
    return Decoder(unflatten(arrays), allowed, is_end, config, tuple(sorted(parts.items())), mesh)


def bucket(length: int, limit: int, *, least: int = 16) -> int:
    """Return the next power of two, up to `limit`, so that nearby lengths share one compiled program."""
    return min(limit, max(least, 1 << (length - 1).bit_length()))


def group_by_length(
    rows: Sequence[Sequence[int]], room: Callable[[int], int], most: int | None = None
) -> list[tuple[int, list[int]]]:
    """Group the rows' indices, shortest first, because every row of a batch costs what its longest does.

    A group holds up to `most` rows, of up to `room(its shortest row's length)` tokens, and comes with that.
    """
    groups: list[tuple[int, list[int]]] = []
    for index in sorted(range(len(rows)), key=lambda index: len(rows[index])):
        if not groups or len(rows[index]) > groups[-1][0] or len(groups[-1][1]) == most:
            groups.append((room(len(rows[index])), []))
        groups[-1][1].append(index)
    return groups


def equal_batches(items: Sequence[Any], most: int, filler: Any) -> list[list[Any]]:
    """Cut items into batches of one size, which is a power of two or `most`, and fill up the last."""
    size = bucket(len(items), max(1, most), least=1)
    filled = [*items, *[filler] * (-len(items) % size)]
    return [filled[start : start + size] for start in range(0, len(filled), size)]


def pad_rows(rows: Sequence[Sequence[int]], length: int) -> Padded:
    ids, real = np.zeros((len(rows), length), np.int32), np.zeros((len(rows), length), bool)
    for index, row in enumerate(rows):
        ids[index, : len(row)], real[index, : len(row)] = row, True
    return ids, real


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    """Count how many tokens two rows begin with alike."""
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
