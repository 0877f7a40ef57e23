"""Choosing the next token from logits."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key

from flaxformer_lite.decoding import selection
from flaxformer_lite.errors import check_number, check_whole


class Sampler(struct.PyTreeNode):
    """None switches a rule off. The numbers are traced, so that changing one compiles nothing."""

    temperature: float | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    top_k: int | None = struct.field(pytree_node=False, default=None)


def make_sampler(temperature: float, top_k: int | None, top_p: float, repetition_penalty: float) -> Sampler:
    # The limits are those within which float32 neither overflows nor rounds a setting to zero.
    check_number("temperature", temperature, lambda x: 0 <= x <= 1e20, "from 0 (greedy) to 1e20")
    check_number("top_p", top_p, lambda x: 1e-20 <= x <= 1, "from 1e-20 to 1")
    check_number(
        "repetition_penalty",
        repetition_penalty,
        lambda x: 1e-10 <= x <= 1e10,
        "from 1e-10 to 1e10 (1 is none)",
    )
    top_k = None if top_k is None else check_whole("top_k", top_k, 1)
    penalty = None if repetition_penalty == 1 else float(repetition_penalty)
    if temperature < 1e-20:  # Dividing by less would overflow float32.
        return Sampler(repetition_penalty=penalty)
    return Sampler(float(temperature), None if top_p == 1 else float(top_p), penalty, top_k)


def filtered_logits(
    sampler: Sampler, logits: Float[Array, "batch vocab"], seen: Bool[Array, "batch vocab"]
) -> Float[Array, "batch vocab"]:
    """Apply, in order: the penalty on `seen` tokens, the temperature, top-k and top-p."""
    if sampler.repetition_penalty is not None:
        penalty = sampler.repetition_penalty
        logits = jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)
    if sampler.temperature is not None:
        logits /= sampler.temperature
    if sampler.top_k is None and sampler.top_p is not None:
        return jnp.where(selection.nucleus(logits, sampler.top_p), logits, -jnp.inf)
    if sampler.top_k is None:
        return logits
    best = selection.top_k(logits, sampler.top_k)[0]
    if sampler.top_p is not None:
        shares = jax.nn.softmax(best)
        best = jnp.where(jnp.cumsum(shares, axis=-1) - shares < sampler.top_p, best, jnp.inf)
    return jnp.where(logits >= best.min(axis=-1, keepdims=True), logits, -jnp.inf)


def sample(
    sampler: Sampler,
    logits: Float[Array, "batch vocab"],
    seen: Bool[Array, "batch vocab"],
    keys: Key[Array, " batch"],
) -> Int[Array, " batch"]:
    logits = filtered_logits(sampler, logits, seen)
    if sampler.temperature is None:
        return jnp.argmax(logits, axis=-1).astype(jnp.int32)
    return jax.vmap(jax.random.categorical)(keys, logits).astype(jnp.int32)
