"""A model as the decoding loops see it, and the padding that keeps their compiled shapes few."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.cached import Cache, cached_states, init_cache
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.transformer import to_logits

Padded = tuple[Int[np.ndarray, "rows length"], Bool[np.ndarray, "rows length"]]
"""Token ids, and True where they are real."""


class Decoder(struct.PyTreeNode):
    params: Params
    allowed: Any  # Bool[vocab]: False for padding and other ids that are never written.
    is_end: Any  # Bool[vocab]
    config: ModelConfig = struct.field(pytree_node=False)
    parts: tuple[tuple[str, Callable[..., Any]], ...] = struct.field(pytree_node=False, default=())

    def start(self, batch: int, length: int, source: Padded | None) -> Cache:
        ids, real = source or (None, None)
        return init_cache(
            self.params,
            self.config,
            batch=batch,
            length=length,
            source=ids,
            source_mask=real,
            parts=dict(self.parts),
        )

    def advance(
        self, cache: Cache, tokens: Int[Array, "batch time"], real: Bool[Array, "batch time"] | None = None
    ) -> tuple[Float[Array, "batch vocab"], Cache]:
        """The logits after each row's last real token. Only that one position is projected."""
        hidden, cache = cached_states(
            self.params, self.config, tokens, cache, mask=real, parts=dict(self.parts)
        )
        if real is not None and tokens.shape[1] > 1:
            hidden = jnp.take_along_axis(hidden, jnp.maximum(real.sum(axis=1) - 1, 0)[:, None, None], axis=1)
        return to_logits(self.params, self.config, hidden[:, -1]), cache


def bucket(length: int, limit: int, *, least: int = 16) -> int:
    """The next power of two, up to `limit`, so that nearby lengths share one compiled program."""
    return min(limit, max(least, 1 << (length - 1).bit_length()))


def pad_rows(rows: Sequence[Sequence[int]], length: int) -> Padded:
    ids, real = np.zeros((len(rows), length), np.int32), np.zeros((len(rows), length), bool)
    for index, row in enumerate(rows):
        ids[index, : len(row)], real[index, : len(row)] = row, True
    return ids, real
