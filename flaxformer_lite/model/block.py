"""The one block that encoders, decoders, training and cached decoding all run."""

from typing import Any

from jaxtyping import Array

from flaxformer_lite.hardware.layout import constrain
from flaxformer_lite.layers.attention import attend, keys_and_values
from flaxformer_lite.layers.cache import LayerCache, extend_cache
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.scope import Scope, Stream, compute_dtype


def block(
    params: Params, x: Stream, scope: Scope, memory: tuple[Array, Array] | None, cache: LayerCache | None
) -> tuple[Stream, LayerCache | None]:
    """Self-attention, cross-attention to the keys and values in `memory`, and the feed-forward network.

    Each of these sublayers f reads the residual stream x and adds to it: x + f(norm(x)) with pre-norm, or
    norm(x + f(x)) with post-norm. Adding leaves gradients a path that no layer can shrink. Pre-norm keeps
    the norm off that path too, which is why it trains without a warm-up.
    """
    entering = x
    h = read(params, "attention", x, scope)
    update, cache = self_attention(params["attention"], h, scope, cache)
    x = scope.taps("attention.stream", write(params, "attention", x, update, scope))

    if memory is not None:
        h = read(params, "cross_attention", x, scope)
        update = cross_attention(params["cross_attention"], h, scope, memory)
        x = scope.taps("cross_attention.stream", write(params, "cross_attention", x, update, scope))

    h = read(params, "feed_forward", entering if scope.config.parallel_residual else x, scope)
    update = scope.feed_forward(params.get("feed_forward", {}), h)
    x = write(params, "feed_forward", x, update, scope)
    return scope.taps("residual", x), cache


def read(params: Params, sublayer: str, x: Stream, scope: Scope) -> Stream:
    """A sublayer's input: norm(x) with pre-norm, and x with post-norm."""
    if scope.config.norm_position != "post":
        x = scope.norm(params, f"{sublayer}_norm", x)
    return scope.taps(f"{sublayer}.input", constrain(x.astype(compute_dtype(scope.config)), "batch"))


def write(params: Params, sublayer: str, x: Stream, update: Stream, scope: Scope) -> Stream:
    """The stream after a sublayer: x + update with pre-norm, and norm(x + update) with post-norm."""
    if scope.config.norm_position == "both":
        update = scope.norm(params, f"{sublayer}_output_norm", update)
    update = scope.taps(f"{sublayer}.output", update).astype(x.dtype)
    update = scope.dropout(sublayer, scope.config.dropout)(update)
    x = constrain(scope.add(params, f"{sublayer}_residual", x, update), "batch")
    return x if scope.config.norm_position != "post" else scope.norm(params, f"{sublayer}_norm", x)


def self_attention(
    params: Params, h: Stream, scope: Scope, cache: LayerCache | None
) -> tuple[Stream, LayerCache | None]:
    """Queries, keys and values all come from `h`. With a cache, earlier tokens' keys and values join them."""
    hooks: dict[str, Any] = dict(
        tap=scope.taps.within("attention"), rotate=scope.rotation(), epsilon=scope.config.qk_norm_epsilon
    )
    keys, values = keys_and_values(params, h, scope.config.head_size, **hooks)
    mask, key_positions = scope.mask, scope.positions
    if cache is not None:
        cache, visible = extend_cache(cache, keys, values, scope.positions, mask.key_real)
    if cache is not None and not scope.prefill:
        keys, values, key_positions = visible.keys, visible.values, visible.positions
        mask = mask.replace(
            key_real=key_positions >= 0, query_positions=scope.positions, key_positions=key_positions
        )
    kernel, bias = scope.attention("attention", params, h), scope.position_bias(key_positions)
    return attend(params, h, keys, values, kernel=kernel, mask=mask, bias=bias, **hooks), cache


def cross_attention(params: Params, h: Stream, scope: Scope, memory: tuple[Array, Array]) -> Stream:
    """Queries come from `h`; keys and values were made once from the encoder's output."""
    kernel, tap = scope.attention("cross_attention", params, h), scope.taps.within("cross_attention")
    return attend(
        params,
        h,
        *memory,
        kernel=kernel,
        mask=scope.source_mask,
        tap=tap,
        epsilon=scope.config.qk_norm_epsilon,
    )
