"""A thin Flax Linen module over the same functions. It keeps the parameters as `init` lays them out."""

import importlib
from typing import Any

from flax import linen
from flax.core import tracers
from jaxtyping import Array

from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.model.specs import init
from flaxformer_lite.model.transformer import forward

try:
    tracers.current_trace()
except AttributeError:  # Colab's Flax looks for this function where JAX kept it until 0.11.
    tracers.current_trace = importlib.import_module("jax.extend.core").get_opaque_trace_state


class LinenTransformer(linen.Module):
    """This is the model as a Linen module. Its variables are `{"params": {"model": params}}`.

    With `train`, it needs a "dropout" stream.
    """

    config: ModelConfig
    parts: Parts | None = None

    @linen.compact
    def __call__(self, tokens: Any, *, train: bool = False, **options: Any) -> Array:
        params = self.param("model", lambda key: init(key, self.config, parts=self.parts))
        key = (
            self.make_rng("dropout")
            if train and (self.config.dropout or self.config.attention_dropout)
            else None
        )
        return forward(params, self.config, tokens, dropout_key=key, parts=self.parts, **options)
