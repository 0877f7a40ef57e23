"""Cross-entropy, summed over real tokens, without ever holding all the logits of a large vocabulary."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.layout import constrain, rows_per_device
from flaxformer_lite.layers.dense import in_float32
from flaxformer_lite.layers.kernels.half import half_cross_entropy
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.heads import to_logits
from flaxformer_lite.model.precision import Stream
from flaxformer_lite.model.transformer import encoder_states, final_states
from flaxformer_lite.model.visibility import prefix_mask, prefix_of

Batch = Mapping[str, Any]
"""Arrays with a leading axis of rows: `tokens`, their `targets`, `weights` that are 1 where a target
counts, and each row's number in the whole batch, `rows`. Packed rows add `segments`, where 0 is padding,
and pairs add `source` and `source_segments`. A task may add `positions` and `visible`."""

TokenLoss = Callable[[Array, Array], Array]
"""A token loss takes logits and targets, and gives a loss for each position."""

LOGITS_AT_ONCE = 2**26
"""How many logits a device holds, unless the chunk is given: 256 MB in float32."""
PREFIXES = (1 / 8, 1 / 4, 5 / 16, 3 / 8, 1 / 2, 3 / 4, 1)
"""Where few targets count, logits are made for one of these shares of the positions. Each is compiled."""


def batch_states(params: Params, config: ModelConfig, batch: Batch, **options: Any) -> Stream:
    """Return the last layer's vectors: the decoder's, or those of an encoder alone."""
    options |= {name: batch[name] for name in ("positions", "visible") if name in batch}
    if config.visibility == "prefix" and "visible" not in batch:
        options["visible"] = prefix_mask(prefix_of(batch))
    if not config.layers:
        marks = {name: batch.get(name) for name in ("segments", "token_types")}
        return encoder_states(params, config, batch["tokens"], **marks, **options)
    packing = {name: batch[name] for name in ("segments", "source", "source_segments") if name in batch}
    return final_states(params, config, batch["tokens"], **packing, **options)


def losses_from_states(
    params: Params,
    config: ModelConfig,
    passes: list[Stream],
    targets: Int[Array, "rows time"],
    *,
    label_smoothing: float = 0.0,
    consistency: float = 0.0,
    loss: TokenLoss | None = None,
    chunk: int | None = None,
    weights: Float[Array, "rows time"] | None = None,
) -> tuple[Float[Array, "rows time"], Float[Array, "rows time"]]:
    """For each target, return the loss to descend and the plain loss in nats.

    Of two `passes` with different dropout, `consistency` times their disagreement is added to their mean
    loss (R-Drop, Liang et al. 2021). Where `weights` are 0, the results may be 0 too.
    """

    def losses(passes: list[Stream], targets: Array) -> tuple[Array, Array]:
        logits = [to_logits(params, config, constrain(hidden, "batch")) for hidden in passes]
        if label_smoothing or len(passes) > 1:  # These cannot take the -∞ that pads half-precision logits.
            logits = [one[..., : config.vocab_size] for one in logits]
        each = [position_losses(one, targets, label_smoothing, loss) for one in logits]
        if len(each) == 1:
            return each[0]
        return (each[0][0] + each[1][0]) / 2 + consistency * disagreement(*logits), each[0][1]

    chunk = chunk or default_chunk(config, rows_per_device(len(targets)) * len(passes))
    return in_chunks(losses, chunk, passes, targets, weights=weights)


def in_chunks(
    function: Callable[..., Any], chunk: int, *arrays: Any, weights: Float[Array, "rows time"] | None = None
) -> Any:
    """Apply a function to each position, `chunk` positions of each row at a time.

    Its logits are made again in the backward pass, so that they are never all held. Positions whose
    `weights` are 0 may be skipped, and then give 0.
    """
    if weights is not None:
        return _where_counted(function, chunk, arrays, weights)
    rows, time = jax.tree.leaves(arrays)[0].shape[:2]
    if chunk >= time:
        return function(*arrays)

    def cut(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -time % chunk)] + [(0, 0)] * (x.ndim - 2))
        return constrain(x.reshape(rows, -1, chunk, *x.shape[2:]).swapaxes(0, 1), None, "batch")

    pieces = jax.lax.map(jax.checkpoint(lambda piece: function(*piece)), jax.tree.map(cut, arrays))
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, -1)[:, :time], pieces)


def _where_counted(
    function: Callable[..., Any], chunk: int, arrays: Any, weights: Float[Array, "rows time"]
) -> Any:
    """Sort each device's counted positions to the front, and take the shortest prefix that holds them."""
    together = math.gcd(len(weights), rows_per_device(len(weights)))
    is_counted = (weights != 0).reshape(len(weights) // together, -1)
    order, length = jnp.argsort(~is_counted, axis=1), is_counted.shape[1]

    def permuted(x: Array, order: Array) -> Array:
        take = jax.vmap(lambda values, places: values.at[places].get(unique_indices=True))
        return take(x.reshape(*order.shape, *x.shape[2:]), order)

    def on_prefix(size: int, arrays: Any) -> Any:
        equal = math.ceil(size / math.ceil(size / (together * chunk)))
        results = in_chunks(function, equal, *jax.tree.map(lambda x: x[:, :size], arrays))
        return jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, length - size))), results)

    sizes = sorted({math.ceil(share * length) for share in PREFIXES})
    # Without a checkpoint, each branch would fill the saved logits of all the others with zeros.
    branches = [jax.checkpoint(functools.partial(on_prefix, size)) for size in sizes]
    shortest = (jnp.array(sizes) < is_counted.sum(axis=1).max()).sum()
    results = jax.lax.switch(shortest, branches, jax.tree.map(lambda x: permuted(x, order), arrays))
    return jax.tree.map(lambda x: permuted(x, jnp.argsort(order, axis=1)).reshape(weights.shape), results)


def position_losses(
    logits: Float[Array, "*batch classes"],
    targets: Int[Array, "*batch"],
    smoothing: float,
    loss: TokenLoss | None,
) -> tuple[Float[Array, "*batch"], Float[Array, "*batch"]]:
    """Return the loss to descend, which may be the user's, and the plain cross-entropy."""
    smoothed, plain = cross_entropy(logits, targets, smoothing)
    own = smoothed if loss is None else loss(logits, targets)
    if jnp.shape(own) != targets.shape:
        raise UserError(
            f"The loss function must return a loss for each position, of shape {targets.shape}, and it "
            f"returned {jnp.shape(own)}. Leave out the mean: training takes it over the real tokens."
        )
    return own, plain


def default_chunk(config: ModelConfig, rows: int) -> int:
    """Return the largest power of two of positions whose logits fit in `LOGITS_AT_ONCE`."""
    return 1 << (max(1, LOGITS_AT_ONCE // (rows * config.vocab_size or 1)).bit_length() - 1)


def cross_entropy(
    logits: Float[Array, "*batch vocab"], targets: Int[Array, "*batch"], smoothing: float
) -> tuple[Float[Array, "*batch"], Float[Array, "*batch"]]:
    """-Σ q log softmax(logits), for q = (1 - smoothing) · one-hot + smoothing / vocab, and for one-hot."""
    if logits.dtype.itemsize == 2 and not smoothing:
        return (nats := half_cross_entropy(logits, targets)), nats
    log_total = jax.nn.logsumexp(logits := in_float32(logits), axis=-1)
    # A comparison, not a gather: its gradient fuses, where a gather's is a scatter into a matrix of zeros.
    is_target = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1) == targets[..., None]
    plain = log_total - jnp.where(is_target, logits, 0).sum(axis=-1)
    if not smoothing:
        return plain, plain
    return (1 - smoothing) * plain + smoothing * (log_total - logits.mean(axis=-1)), plain


def disagreement(
    first: Float[Array, "*batch vocab"], second: Float[Array, "*batch vocab"]
) -> Float[Array, "*batch"]:
    """(KL(p‖q) + KL(q‖p)) / 2 = Σ (p - q)(log p - log q) / 2, for the softmaxes p and q of two logits."""
    first, second = in_float32(first), in_float32(second)
    p, q = (jnp.exp(logits - jax.nn.logsumexp(logits, axis=-1, keepdims=True)) for logits in (first, second))
    return ((p - q) * (first - second)).sum(axis=-1) / 2  # Σ (p - q) = 0, so the normalizers drop out.
