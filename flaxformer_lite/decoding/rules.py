"""What a model's makers allow its search to write, beyond what the model itself prefers."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int


class Rules(struct.PyTreeNode):
    opening: Any = None  # Bool[steps, vocab]: the only tokens that may stand in each of the first places.
    min_tokens: int = struct.field(pytree_node=False, default=0)
    no_repeat: int = struct.field(pytree_node=False, default=0)  # No run of this many tokens occurs twice.
    forces_end: bool = struct.field(pytree_node=False, default=False)
    renormalizes: bool = struct.field(pytree_node=False, default=False)
    temperature: Any = None  # With one, the next token is drawn, and the same draws are made each time.
    exact: bool = struct.field(pytree_node=False, default=True)
    """Search while any hypothesis can still win. Otherwise stop once as many have ended as the beam holds."""


def apply_rules(
    rules: Rules,
    logits: Float[Array, "rows vocab"],
    allowed: Bool[Array, " vocab"],
    is_end: Bool[Array, " vocab"],
    texts: Int[Array, "rows length"],
    written: Int[Array, "rows 1"],
    limits: Int[Array, "rows 1"],
) -> tuple[Float[Array, "rows vocab"], Float[Array, "rows 1"]]:
    """Return the logits of what may come next, and the log of the total that makes log-probabilities of them.

    A token that is forced costs nothing. One that is forbidden leaves its probability unspent, unless the
    rules renormalize, which shares it among the rest.
    """
    may = jnp.broadcast_to(allowed, logits.shape)
    if rules.min_tokens:
        may &= ~(is_end[None] & (written < rules.min_tokens))
    if rules.no_repeat:
        may &= ~_would_repeat(texts, written, rules.no_repeat, logits.shape[1])
    if rules.opening is not None:
        opens = written < len(rules.opening)
        choice = rules.opening[jnp.minimum(written[:, 0], len(rules.opening) - 1)]
        logits, may = jnp.where(opens & ~choice, -jnp.inf, logits), may | opens
    if rules.forces_end:
        ends = written + 1 >= limits
        logits, may = jnp.where(ends, jnp.where(is_end[None], 0, -jnp.inf), logits), may | ends
    left = jnp.where(may, logits, -jnp.inf)
    log_total = jax.nn.logsumexp(left if rules.renormalizes else logits, axis=1, keepdims=True)
    if rules.temperature is not None:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), written[:, 0])
        drawn = jax.vmap(jax.random.categorical)(keys, left / rules.temperature)
        left = jnp.where(jax.nn.one_hot(drawn, left.shape[1], dtype=bool), left, -jnp.inf)
    return left, jnp.where(log_total == -jnp.inf, 0, log_total)  # With nothing left, -inf less -inf is NaN.


def _would_repeat(
    texts: Int[Array, "rows length"], written: Int[Array, "rows 1"], n: int, vocab: int
) -> Bool[Array, "rows vocab"]:
    """Return the tokens that have followed the last n - 1 tokens before."""
    places = jnp.arange(texts.shape[1])[None]
    follows = (places >= n - 1) & (places < written)
    for back in range(1, n):
        follows &= jnp.roll(texts, back, axis=1) == jnp.take_along_axis(
            texts, jnp.maximum(written - back, 0), axis=1
        )
    rows = jnp.arange(len(texts))[:, None]
    return (
        jnp.zeros((len(texts), vocab), bool).at[rows, jnp.where(follows, texts, vocab)].set(True, mode="drop")
    )
