"""What a layer knows besides its parameters and its input: where it stands, and what the row holds."""

import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key, Real

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.attention import Keys
from flaxformer_lite.layers.cache import LayerCache
from flaxformer_lite.layers.dropout import dropout
from flaxformer_lite.layers.hooks import Transform, unchanged
from flaxformer_lite.layers.masks import Mask
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import Parts, asked_by, part_at
from flaxformer_lite.model.taps import Taps

Memory = tuple[Float[Array, "sources kv_heads source head_dim"], ...]
"""The keys and values that one layer's cross-attention reads."""
Lent = tuple[Keys, Keys, LayerCache | None]
"""A layer's keys and values for these tokens and, while decoding, all that its queries could see."""
LayerInput = Float[Array, "batch time size"]


@dataclasses.dataclass(frozen=True)
class Context:
    config: ModelConfig
    parts: Parts
    taps: Taps
    mask: Mask
    places: Int[Array, "#batch time"]  # How many tokens of its text precede each.
    tokens: Int[Array, "batch time"] | None = None  # None where the input is pictures, sound or vectors.
    is_decoder: bool = True
    own_positions: Real[Array, "#batch time"] | None = None  # Given by the caller, to encode in their place.
    coordinates: Int[Array, "batch time _axes"] | None = None  # In and among pictures, RoPE takes these.
    sight: Callable[..., Mask] | None = None  # While decoding: the caller's mask, given the keys' places.
    token_types: Int[Array, "batch time"] | None = None  # 1 in the second text of a pair.
    source_mask: Mask | None = None
    relative_bias: Float[Array, "buckets heads"] | None = None
    dropout_keys: Key[Array, " batch"] | None = None  # None outside training.
    prefill: bool = False  # The cache is empty, so it is written and not read.
    memory: Memory | None = None
    layer_input: LayerInput | None = None  # The tokens' embeddings for this layer.
    lent: dict[int, Lent] = dataclasses.field(default_factory=dict)  # By earlier layers, to later ones.
    layer: int = 0
    call: int | Int[Array, ""] = 0  # How many blocks ran before this one. It sets the dropout.
    sublayer: str | None = None  # "mix" or "feed_forward", where only that update of the block is wanted.

    @property
    def positions(self) -> Real[Array, "#batch time"]:
        return self.places if self.own_positions is None else self.own_positions

    def at(self, layer: int, repeat: int = 0, **more: Any) -> "Context":
        """Move into a layer. If it has run before, its activations are named as in `3@1.residual`."""
        mask = self.mask & Mask(window=self.config.window_of(layer))
        taps = self.taps.within(f"{layer}@{repeat}" if repeat else layer)
        return dataclasses.replace(self, layer=layer, mask=mask, taps=taps, **more)

    def part(self, name: str) -> Any:
        return part_at(self.parts, name, self.layer)

    def asked(self, part: Callable[..., Any], site: str, **more: Any) -> dict[str, Any]:
        """Return the arguments that a part asks for by name."""
        offered = more | dict(layer=self.layer, tokens=self.tokens, earlier=self.taps.earlier)
        offered |= dict(config=self.config, positions=self.positions, tap=self.taps.within(site))
        asked = {name: offered[name] for name in asked_by(part) & offered.keys()}
        if "positions" in asked and self.tokens is not None:
            asked["positions"] = jnp.broadcast_to(self.positions, self.tokens.shape)
        if "tokens" in asked and self.tokens is None:
            raise UserError(
                f"The part at {self.taps.prefix}{site} asks for tokens, and this input has no ids."
            )
        return asked

    def dropout(self, site: str, rate: float) -> Transform:
        if self.dropout_keys is None or rate == 0:
            return unchanged
        stack = self.taps.prefix.partition(".")[0]
        number = (zlib.crc32(f"{stack}.{site}".encode()) >> 2) + self.call
        return functools.partial(dropout, key=self.dropout_keys, rate=rate, site=number)
