"""A thin Flax NNX module over the same functions. It keeps the parameters as `init` lays them out."""

from typing import Any

import flax
import jax
from jaxtyping import Array

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import Parts, checked_parts
from flaxformer_lite.model.specs import check_shapes, init, model_specs
from flaxformer_lite.model.transformer import forward

try:
    from flax import nnx

    Module: Any = nnx.Module
except (ImportError, AttributeError) as error:
    _cause = str(error).partition(" (")[0]

    class Module:  # type: ignore[no-redef]
        """Naming the class must still work, or `from flaxformer_lite import *` would not."""

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            raise UserError(
                f"NNXTransformer needs flax.nnx, which Flax {flax.__version__} cannot import beside JAX "
                f"{jax.__version__} ({_cause}). Run: pip install -U flax. LinenTransformer works as it is."
            )


class NNXTransformer(Module):
    """Starts from `params` if they are given. Dropout is on when a call is given `rngs`."""

    def __init__(
        self,
        config: ModelConfig,
        *,
        rngs: Any = None,
        params: Params | None = None,
        parts: Parts | None = None,
    ) -> None:
        if params is None:
            params = init((rngs or nnx.Rngs(0)).params(), config, parts=parts)
        check_shapes(params, model_specs(config, parts), "params=")
        self.config, self.parts = config, tuple(checked_parts(parts).items())
        self.weights = nnx.data(jax.tree.map(nnx.Param, params))

    @property
    def params(self) -> Params:
        """Return the plain arrays, as `forward` takes them."""
        return jax.tree.map(
            lambda leaf: leaf[...], self.weights, is_leaf=lambda node: isinstance(node, nnx.Param)
        )

    def __call__(self, tokens: Any, *, rngs: Any = None, **options: Any) -> Array:
        drops = self.config.dropout or self.config.attention_dropout
        key = rngs.dropout() if rngs is not None and drops else None
        return forward(self.params, self.config, tokens, dropout_key=key, parts=dict(self.parts), **options)
