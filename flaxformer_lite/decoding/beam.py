"""Beam search. A finished hypothesis scores log P(tokens) / length^penalty, the end token counted."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from flaxformer_lite.decoding.decoder import Decoder, Padded


class Hypotheses(struct.PyTreeNode):
    """Best first. A place that holds no hypothesis scores -inf."""

    tokens: Int[Array, "batch count length"]  # -1 after the last token.
    scores: Float[Array, "batch count"]

    def best(self, count: int) -> tuple["Hypotheses", Int[Array, "batch count"]]:
        scores, chosen = jax.lax.top_k(self.scores, count)
        return Hypotheses(jnp.take_along_axis(self.tokens, chosen[..., None], axis=1), scores), chosen


@functools.partial(jax.jit, static_argnames=("length", "beam", "n_best"))
def beam_search(
    decoder: Decoder,
    source: Padded,
    start: Any,
    limits: Int[Array, " batch"],
    length_penalty: Any,
    *,
    length: int,
    beam: int,
    n_best: int = 1,
) -> Hypotheses:
    """The `n_best` outputs for each source. A row's hypotheses are cut off at its limit, at most `length`."""
    batch = len(limits)
    first_row = jnp.arange(batch)[:, None] * beam

    def nothing(count: int) -> Hypotheses:
        return Hypotheses(jnp.full((batch, count, length), -1, jnp.int32), jnp.full((batch, count), -jnp.inf))

    def normalized(log_probs: Float[Array, "batch count"], lengths: Any) -> Float[Array, "batch count"]:
        return log_probs / jnp.asarray(lengths, jnp.float32) ** length_penalty

    def step(state: tuple) -> tuple:
        time, last, live, finished, cache = state
        logits, cache = decoder.advance(cache, last.reshape(-1, 1))

        # Twice the beam, so that it stays full however many of the candidates end here.
        gains, tokens = jax.lax.top_k(
            jnp.where(decoder.allowed[None], logits, -jnp.inf), min(2 * beam, logits.shape[1])
        )
        totals = live.scores.reshape(-1, 1) + gains - jax.nn.logsumexp(logits, axis=1, keepdims=True)
        scores, chosen = jax.lax.top_k(totals.reshape(batch, -1), min(2 * beam, totals.size // batch))
        parents = chosen // gains.shape[1]
        tokens = jnp.take_along_axis(tokens.reshape(batch, -1), chosen, axis=1)
        texts = jnp.take_along_axis(live.tokens, parents[..., None], axis=1).at[:, :, time].set(tokens)

        ends = decoder.is_end[tokens] | (time + 1 >= limits[:, None])
        accepted = ends & (jnp.arange(ends.shape[1]) < beam)[None]
        ended = Hypotheses(texts, jnp.where(accepted, normalized(scores, time + 1), -jnp.inf))
        finished, _ = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), finished, ended).best(n_best)
        # A beam of one is greedy decoding: when its hypothesis ends, no runner-up takes its place.
        live, kept = Hypotheses(texts, jnp.where(ends[:, :1] if beam == 1 else ends, -jnp.inf, scores)).best(
            beam
        )

        # Log-probabilities only fall, so this is the best that a live hypothesis can still score.
        hope = jnp.maximum(
            normalized(live.scores[:, :1], limits[:, None]), normalized(live.scores[:, :1], time + 2)
        )
        live = live.replace(scores=jnp.where(hope > finished.scores[:, -1:], live.scores, -jnp.inf))

        if beam > 1:
            origin = (first_row + jnp.take_along_axis(parents, kept, axis=1)).reshape(-1)
            cache = cache.replace(layers=jax.tree.map(lambda x: x[origin], cache.layers))
        return time + 1, jnp.take_along_axis(tokens, kept, axis=1), live, finished, cache

    live = nothing(beam)
    live = live.replace(scores=live.scores.at[:, 0].set(jnp.where(limits > 0, 0, -jnp.inf)))
    last = jnp.full((batch, beam), start, jnp.int32)
    state = (0, last, live, nothing(n_best), decoder.start(batch * beam, length, source))
    return jax.lax.while_loop(lambda state: (state[2].scores > -jnp.inf).any(), step, state)[3]
