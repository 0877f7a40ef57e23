"""Gemma 4's last layers make no keys and values, and attend to those of an earlier layer.

They need no cache of their own, and no weights for keys or values.
"""

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.attention import Keys
from flaxformer_lite.layers.cache import LayerCache
from flaxformer_lite.layers.parameters import Params, Specs
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.context import Context, Lent
from flaxformer_lite.model.mixers.attention import Attention
from flaxformer_lite.model.mixers.mixer import State
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.model.precision import Stream


def attention_at(config: ModelConfig, layer: int) -> Attention:
    if config.lender_of(layer) is not None:
        return Borrowing()
    return Lending() if config.lends(layer) else Attention()


class Lending(Attention):
    def remember(
        self, params: Params, x: Stream, keys: Keys, values: Keys, context: Context, state: State
    ) -> tuple[Keys, LayerCache | None, State]:
        """Lend what this layer's queries see, since its own KV cache may have dropped part of that."""
        values, visible, state = super().remember(params, x, keys, values, context, state)
        context.lent[context.layer] = (keys, values, visible)
        return values, visible, state


class Borrowing(Attention):
    def specs(self, config: ModelConfig, parts: Parts, layer: int) -> Specs:
        specs = super().specs(config, parts, layer)
        return {name: own for name, own in specs.items() if not name.startswith(("key", "value"))}

    def start(self, config: ModelConfig, layer: int, batch: int, length: int) -> State:
        return ()

    def keys_and_values(self, params: Params, x: Stream, context: Context) -> tuple[Keys, Keys]:
        keys, values, _ = _borrowed(context)
        return keys, values

    def remember(
        self, params: Params, x: Stream, keys: Keys, values: Keys, context: Context, state: State
    ) -> tuple[Keys, LayerCache | None, State]:
        return values, _borrowed(context)[2], state


def _borrowed(context: Context) -> Lent:
    lender = context.config.lender_of(context.layer)
    if lender is None or lender not in context.lent:
        raise UserError(
            f"Layer {context.layer} uses the keys and values of layer {lender} (model.shared_kv_layers), "
            "which has a mixer in place of attention."
        )
    return context.lent[lender]
