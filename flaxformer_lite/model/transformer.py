"""The whole model: embed, encode the source if there is one, decode, and project onto the vocabulary."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Num, PRNGKeyArray, Shaped

from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.meshes import with_explicit_sharding
from flaxformer_lite.layers.attention import keys_and_values
from flaxformer_lite.layers.dropout import row_keys
from flaxformer_lite.layers.masks import Mask
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.layers.positions import token_positions
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.context import Context
from flaxformer_lite.model.front_ends import AnyArray, embed, embed_source
from flaxformer_lite.model.heads import label_logits, pool, to_logits
from flaxformer_lite.model.parts import Parts, any_asks, checked_parts
from flaxformer_lite.model.precision import Stream, compute_dtype, matmul_precision
from flaxformer_lite.model.specs import check_params
from flaxformer_lite.model.stack import stack
from flaxformer_lite.model.taps import Earlier, Taps
from flaxformer_lite.model.visibility import check_can_follow, checked_positions, checked_visible
from flaxformer_lite.model.vision import Pictures, with_coordinates, with_pictures_placed

Tokens = Int[AnyArray, "batch time"]
Vectors = Float[AnyArray, "batch time _width"]
"""These stand for the tokens' embeddings, after any scaling and before positions are added."""
Positions = Num[AnyArray, "*_rows _time"]
Visible = Mask | Shaped[AnyArray, "*_batch _queries _keys"]
Real = Bool[AnyArray, "batch time"] | Tokens
"""True, or 1, at real tokens; False, or 0, at padding."""
SourceTokens = Int[AnyArray, "batch source"]
Source = SourceTokens | Float[AnyArray, "batch _frames _features"] | Float[AnyArray, "batch _side _side 3"]
"""Token ids, vectors, log-mel frames or pictures."""
SourceReal = Bool[AnyArray, "batch source"] | SourceTokens
Logits = Float[Array, "batch time vocab"]


@with_explicit_sharding
def forward(
    params: Params,
    config: ModelConfig,
    tokens: Tokens | Source,
    *,
    source: Source | None = None,
    mask: Real | None = None,
    source_mask: SourceReal | None = None,
    segments: Tokens | None = None,
    source_segments: SourceTokens | None = None,
    dropout_key: PRNGKeyArray | Array | None = None,
    parts: Parts | None = None,
    token_types: Tokens | None = None,
    positions: Positions | None = None,
    visible: Visible | None = None,
    pictures: Pictures | None = None,
) -> Float[Array, "batch *answers"]:
    """Compute float32 logits for the token after each of `tokens`, which are ids or vectors.

    `mask` and `source_mask` are True at real tokens. Texts that share a row carry different `segments`
    ids; a target sees the source with its own id. Dropout is on only if `dropout_key` is given.
    An encoder alone gives its head's logits: for each input's or token's labels, or for each masked token.
    Its `token_types` are 1 in the second text of a pair.

    `positions` are encoded in place of 0, 1, 2, ... `visible`, a `Mask` or truth values of [batch, queries,
    keys], takes the place of the causal rule. Padding, segments and windows still apply.
    `pictures` are for a model with a vision tower: the tokens' `cells`, and their `vectors` or `pixels`.

    >>> import flaxformer_lite as fl
    >>> config = fl.ModelConfig(vocab_size=50, width=16, heads=2, layers=1)
    >>> fl.forward(fl.init(jax.random.key(0), config), config, jnp.array([[3, 1, 4]])).shape
    (1, 3, 50)
    """
    if not (config.layers or config.labels or config.masked_head):
        raise UserError("This config has no decoder (layers=0) and no head. Call `encode` instead.")
    return _outputs(
        params, config, tokens, source=source, mask=mask, source_mask=source_mask, segments=segments,
        source_segments=source_segments, dropout_key=dropout_key, parts=parts, token_types=token_types,
        positions=positions, visible=visible, pictures=pictures,
    )  # fmt: skip


def _outputs(
    params: Params, config: ModelConfig, inputs: Any, token_types: Any = None, **options: Any
) -> Array:
    check_params(params, config, options.get("parts"))
    if token_types is not None and (config.layers or not config.token_types):
        raise UserError("token_types are for an encoder alone that has model.token_types.")
    if config.layers:
        return to_logits(params, config, final_states(params, config, inputs, **options))
    given = {name: value for name, value in options.items() if value is not None}
    if given.keys() & {"source", "pictures"} or (
        config.labels and not config.tags_tokens and "segments" in given
    ):
        raise UserError(
            "An encoder alone takes its input in place of tokens, and a classifier one input to a row."
        )
    states = encoder_states(params, config, inputs, token_types=token_types, **given)
    if config.tags_tokens:
        return label_logits(params, config, states)
    if config.labels:
        real = jnp.asarray(given.get("mask", jnp.ones(states.shape[:2])), jnp.int32)
        return label_logits(params, config, pool(config, states, real, 1)[:, 0])
    return to_logits(params, config, states) if config.masked_head else states


@with_explicit_sharding
def encode(
    params: Params,
    config: ModelConfig,
    source: Source,
    *,
    mask: SourceReal | None = None,
    dropout_key: PRNGKeyArray | Array | None = None,
    parts: Parts | None = None,
    positions: Positions | None = None,
    visible: Visible | None = None,
) -> Float[Array, "batch _source _width"]:
    """Run the encoder alone, in which every token sees every other.

    `source` is ids, vectors, pictures or sound.
    """
    check_params(params, config, parts, only_encoder=True)
    options = dict(mask=mask, dropout_key=dropout_key, parts=parts, positions=positions, visible=visible)
    return encoder_states(params, config, source, **options)  # type: ignore[arg-type]


def encoder_states(
    params: Params,
    config: ModelConfig,
    source: Source,
    *,
    mask: SourceReal | None = None,
    segments: SourceTokens | None = None,
    dropout_key: PRNGKeyArray | Array | None = None,
    parts: Parts | None = None,
    taps: Taps | None = None,
    **own: Any,
) -> Stream:
    """`own` are any `token_types`, `positions` and `visible`."""
    states, _ = _encoder(params, config, source, mask, segments, dropout_key, parts, taps or Taps(), **own)
    return states


@with_explicit_sharding
def probe(
    params: Params,
    config: ModelConfig,
    tokens: Tokens | Source,
    *,
    capture: str | Iterable[str] = (),
    replace: Mapping[str, Any] | None = None,
    **options: Any,
) -> tuple[Array, dict[str, Array]]:
    """`forward`, which also returns the activations named in `capture`. `*` in a name matches anything.

    `replace` maps names to an array, or to a function of the activation, to use in its place.
    An encoder without a head gives its output in place of logits.
    """
    taps = Taps((capture,) if isinstance(capture, str) else tuple(capture), replace or {})
    logits = _outputs(params, config, tokens, taps=taps, **options)
    taps.check_used(config)
    return logits, taps.seen


def final_states(
    params: Params,
    config: ModelConfig,
    tokens: Tokens | Vectors,
    *,
    source: Source | None = None,
    mask: Real | None = None,
    source_mask: SourceReal | None = None,
    segments: Tokens | None = None,
    source_segments: SourceTokens | None = None,
    dropout_key: PRNGKeyArray | Array | None = None,
    parts: Parts | None = None,
    taps: Taps | None = None,
    positions: Positions | None = None,
    visible: Visible | None = None,
    pictures: Pictures | None = None,
) -> Stream:
    """Return the decoder's output before the projection, which the loss makes a piece at a time."""
    ids = ids_in(tokens)
    if source is not None and (segments is None) != (source_segments is None):
        raise UserError("Pass both segments and source_segments, or neither.")
    taps = taps or Taps()
    memories, cross_mask = None, None
    if source is not None or config.encoder_layers:
        memories, cross_mask = remember_source(
            params, config, source, source_mask, source_segments, dropout_key, parts, taps
        )
        if source is not None and len(source) != len(tokens):
            raise UserError(f"tokens has {len(tokens)} rows and source has {len(source)}; they must match.")
        cross_mask = cross_mask.replace(query_segments=None if segments is None else jnp.asarray(segments))
    x = with_pictures_placed(params, config, embed(params["embedding"], config, tokens), pictures)
    context = make_context("decoder", config, x, ids, mask, segments, dropout_key, parts, taps)
    context = with_coordinates(_with_own(context, x, positions, visible), pictures)
    return stack(params["decoder"], x, dataclasses.replace(context, source_mask=cross_mask), memories)[0]


def checked_real(mask: Any, time: int) -> Bool[Array, "_batch {time}"]:
    if jnp.shape(mask := jnp.asarray(mask, bool))[1:] != (time,):
        raise UserError(
            f"mask marks the real tokens, so its shape is [batch, {time}], not {mask.shape}. Which tokens "
            "see which is visible=."
        )
    return mask


def ids_in(tokens: Any) -> Int[Array, "batch time"] | None:
    """Return a decoder's input if it is ids, and None if it is vectors."""
    is_float = jnp.issubdtype(jnp.asarray(tokens).dtype, jnp.floating)
    if jnp.ndim(tokens) != (3 if is_float else 2):
        raise UserError(
            f"tokens must be ids of shape [batch, time], or vectors of shape [batch, time, width], not "
            f"{jnp.asarray(tokens).dtype} of shape {jnp.shape(tokens)}."
        )
    return None if is_float else jnp.asarray(tokens)


def _with_own(context: Context, x: Stream, positions: Positions | None, visible: Visible | None) -> Context:
    """Use the caller's positions and mask."""
    (batch, time, _), mask = x.shape, context.mask
    if visible is not None:
        if context.is_decoder:
            check_can_follow(context.config, context.parts)
        rule = checked_visible(visible, batch, time, time)
        # Whatever positions the rule has, and its padding and segments, stay its own.
        mask = mask.replace(causal=False) & (Mask(unions=((rule,),)) if jax.tree.leaves(rule) else rule)
    own = checked_positions(positions, context.config, batch, time)
    return dataclasses.replace(context, mask=mask.replace(has_distances=own is None), own_positions=own)


def remember_source(
    params: Params,
    config: ModelConfig,
    source: Any,
    mask: SourceReal | None,
    segments: SourceTokens | None,
    key: PRNGKeyArray | Array | None,
    parts: Parts | None,
    taps: Taps,
) -> tuple[tuple, Mask]:
    """Encode a source, and make from it each decoder layer's cross-attention keys and values, once."""
    if source is None:
        raise UserError("This model has an encoder, so it needs source=.")
    encoded, seen = _encoder(params, config, source, mask, segments, key, parts, taps)
    with matmul_precision(config):
        memories = tuple(
            keys_and_values(
                params["decoder"]["blocks"][str(layer)]["cross_attention"],
                encoded.astype(compute_dtype(config)),
                config.head_size,
                epsilon=config.qk_norm_epsilon,
                tap=taps.within(f"decoder.{layer}.cross_attention"),
            )
            for layer in range(config.layers)
        )
    return memories, seen.replace(query_positions=None, key_positions=None)  # The queries are others now.


def _encoder(
    params: Params,
    config: ModelConfig,
    source: Any,
    mask: SourceReal | None,
    segments: SourceTokens | None,
    key: PRNGKeyArray | Array | None,
    parts: Parts | None,
    taps: Taps,
    token_types: SourceTokens | None = None,
    positions: Positions | None = None,
    visible: Visible | None = None,
) -> tuple[Stream, Mask]:
    if not config.encoder_layers:
        raise UserError("This model has no encoder (encoder_layers=0), so it takes no source.")
    x = embed_source(params, config, source)
    tokens = source if jnp.ndim(source) == 2 else None
    context = make_context("encoder", config, x, tokens, mask, segments, key, parts, taps)
    if token_types is not None:
        context = dataclasses.replace(context, token_types=jnp.asarray(token_types))
    return stack(params["encoder"], x, _with_own(context, x, positions, visible))[0], context.mask


def make_context(
    name: str,
    config: ModelConfig,
    x: Stream,
    tokens: Tokens | None,
    real: Real | None,
    segments: Tokens | None,
    key: PRNGKeyArray | Array | None,
    parts: Parts | None,
    taps: Taps,
) -> Context:
    """Make the context for whole rows in the stack `name`, which is "encoder" or "decoder"."""
    batch, time, _ = x.shape
    real = None if real is None else checked_real(real, time)
    segments = None if segments is None else jnp.asarray(segments)
    positions = jnp.arange(time)[None]
    if real is not None or segments is not None:
        positions = token_positions(
            jnp.ones((batch, time), bool) if real is None else real, segments=segments
        )
    if key is not None and not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    if key is not None and key.ndim == 0:
        key = row_keys(key, jnp.arange(batch))
    is_causal = name == "decoder" and config.visibility != "bidirectional"
    mask = Mask(causal=is_causal, key_real=real, query_segments=segments, key_segments=segments)
    parts = checked_parts(parts)
    if real is not None and (config.window or "attention" in parts):
        # Padding inside a row takes up no distance, just as it takes no slot in the cache.
        places = jnp.cumsum(real, axis=1) - 1
        mask, config = mask.replace(query_positions=places, key_positions=places), any_kernel(config)
    if taps.reports is not None:  # In training's rows, segment 0 is padding.
        counted = jnp.ones((batch, time), bool) if segments is None else segments > 0
        taps = dataclasses.replace(taps, reports=dataclasses.replace(taps.reports, real=counted))
    ids = None if tokens is None else jnp.asarray(tokens)
    taps = stack_taps(name, parts, taps)
    return Context(config, parts, taps, mask, positions, ids, is_decoder=name == "decoder", dropout_keys=key)


def stack_taps(name: str, parts: Parts, taps: Taps) -> Taps:
    """Activations are kept for later layers only if a part asks for them."""
    return dataclasses.replace(taps.within(name), earlier=Earlier() if any_asks(parts, "earlier") else None)


def any_kernel(config: ModelConfig) -> ModelConfig:
    """Let the attention kernel be chosen afresh, because the named one suits only training's shapes."""
    return config if config.kernel == "plain" else dataclasses.replace(config, kernel="auto")
