"""What the model needs to know of any way of mixing tokens."""

import abc
from typing import Any

from flaxformer_lite.layers.parameters import Params, Specs
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.context import Context
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.model.precision import Stream

State = Any
"""What a layer remembers while decoding: arrays whose first axis is the row. None outside decoding."""


class TokenMixer(abc.ABC):
    @abc.abstractmethod
    def specs(self, config: ModelConfig, parts: Parts, layer: int) -> Specs: ...

    @abc.abstractmethod
    def start(self, config: ModelConfig, layer: int, batch: int, length: int) -> State:
        """Return the state before any token, with room for `length` of them."""

    @abc.abstractmethod
    def mix(self, params: Params, x: Stream, context: Context, state: State) -> tuple[Stream, State]: ...

    @abc.abstractmethod
    def flops_per_token(self, config: ModelConfig, layer: int, length: int) -> int:
        """Forward and backward, apart from the products with its own matrices."""
