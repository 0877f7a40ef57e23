"""Thin Flax modules over the same functions. Both keep the parameters as `init` lays them out."""

from typing import Any

import jax
from flax import linen, nnx
from jaxtyping import Array

from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.model.specs import check_shapes, init, model_specs
from flaxformer_lite.model.transformer import forward


class LinenTransformer(linen.Module):
    """Its variables are `{"params": {"model": params}}`. With `train`, it needs a "dropout" stream."""

    config: ModelConfig
    parts: Parts | None = None

    @linen.compact
    def __call__(self, tokens: Any, *, train: bool = False, **options: Any) -> Array:
        params = self.param("model", lambda key: init(key, self.config, parts=self.parts))
        key = self.make_rng("dropout") if train and _has_dropout(self.config) else None
        return forward(params, self.config, tokens, dropout_key=key, parts=self.parts, **options)


class NNXTransformer(nnx.Module):
    """Starts from `params` if they are given. Dropout is on when a call is given `rngs`."""

    def __init__(
        self,
        config: ModelConfig,
        *,
        rngs: nnx.Rngs | None = None,
        params: Params | None = None,
        parts: Parts | None = None,
    ) -> None:
        if params is None:
            params = init((rngs or nnx.Rngs(0)).params(), config, parts=parts)
        check_shapes(params, model_specs(config, parts), "params=")
        self.config, self.parts = config, tuple((parts or {}).items())
        self.weights = nnx.data(jax.tree.map(nnx.Param, params))

    @property
    def params(self) -> Params:
        """The plain arrays, as `forward` takes them."""
        return jax.tree.map(
            lambda leaf: leaf[...], self.weights, is_leaf=lambda node: isinstance(node, nnx.Param)
        )

    def __call__(self, tokens: Any, *, rngs: nnx.Rngs | None = None, **options: Any) -> Array:
        key = rngs.dropout() if rngs is not None and _has_dropout(self.config) else None
        return forward(self.params, self.config, tokens, dropout_key=key, parts=dict(self.parts), **options)


def _has_dropout(config: ModelConfig) -> bool:
    return config.dropout > 0 or config.attention_dropout > 0
