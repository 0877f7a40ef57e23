"""The sampling loop: read the prompts once, then write one token at a time inside a compiled loop."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array

from flaxformer_lite.decoding.decoder import Decoder, Padded, bucket, pad_rows
from flaxformer_lite.decoding.sampling import Sampler, sample
from flaxformer_lite.model.cached import Cache

BURST = 64
"""The most tokens written before control returns to Python, which is when Ctrl-C is noticed."""


class _Rows(struct.PyTreeNode):
    """Each row's progress. A row rests once its budget is spent."""

    last: Any  # Int[batch]: the newest token, which is not in the cache yet.
    budget: Any  # Int[batch]
    seen: Any  # Bool[batch, vocab]
    written: Any  # Int[batch]
    numbers: Any  # Int[batch]: with the seed and `written`, this fixes a row's random draws.


def generate_tokens(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    sampler: Sampler,
    *,
    max_tokens: int,
    seed: int = 0,
    row_numbers: Sequence[int] | None = None,
    source: Padded | None = None,
    burst: int = BURST,
) -> Iterator[list[list[int]]]:
    """Yield each row's new tokens, up to `burst` at a time. The end token stops a row and is not yielded.

    When a row fills the context it starts again from its newest half. That depends on the row's own
    length alone, so its text is the same in any batch.
    """
    context, is_end = decoder.config.context, np.asarray(decoder.is_end)
    windows = [list(prompt[-context:]) for prompt in prompts]
    left = np.full(len(prompts), max_tokens, np.int32)
    seen = np.zeros((len(prompts), len(is_end)), bool)
    for row, prompt in enumerate(prompts):
        seen[row, list(prompt)] = True
    numbers = np.array(row_numbers or range(len(prompts)), np.int32)
    size = bucket(max(map(len, windows)) + max_tokens - 1, context, least=64)

    while left.any():
        lengths = np.array([len(window) for window in windows], np.int32)
        budget = np.minimum(left, context - lengths + 1)
        if earlier := int(lengths.max()) - 1:
            cache = _read(decoder, pad_rows([w[:-1] for w in windows], bucket(earlier, size)), source, size)
        else:
            cache = _empty(decoder, len(windows), size, source)
        rows = _Rows(np.array([w[-1] for w in windows], np.int32), budget, seen, max_tokens - left, numbers)
        rows = jax.device_put(rows)
        while budget.any():
            cache, rows, out = _write(
                decoder, cache, rows, sampler, np.uint32(seed % 2**32), min(burst, BURST)
            )
            new = [[token for token in tokens if token >= 0] for tokens in np.asarray(out).tolist()]
            budget = np.asarray(rows.budget)
            for row, tokens in enumerate(new):
                left[row] -= len(tokens)
                if tokens and is_end[tokens[-1]]:
                    left[row] = 0
                    tokens.pop()
                windows[row] += tokens
            yield new
        seen = np.asarray(rows.seen)
        windows = [window[-max(context // 2, 1) :] for window in windows]


_empty = jax.jit(Decoder.start, static_argnums=(1, 2))


@functools.partial(jax.jit, static_argnames="size")
def _read(decoder: Decoder, prompts: Padded, source: Padded | None, size: int) -> Cache:
    tokens, real = map(jnp.asarray, prompts)
    return decoder.advance(decoder.start(len(tokens), size, source), tokens, real)[1]


@functools.partial(jax.jit, donate_argnames="cache")
def _write(
    decoder: Decoder, cache: Cache, rows: _Rows, sampler: Sampler, seed: Any, steps: Any
) -> tuple[Cache, _Rows, Array]:
    def key_for(number: Array, written: Array) -> Array:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), number), written)

    def step(state: tuple) -> tuple:
        index, cache, rows, out = state
        live = rows.budget > 0
        logits, cache = decoder.advance(cache, rows.last[:, None], live[:, None])
        logits = jnp.where(decoder.allowed[None], logits, -jnp.inf)
        token = sample(sampler, logits, rows.seen, jax.vmap(key_for)(rows.numbers, rows.written))
        rows = rows.replace(
            last=token,
            budget=jnp.where(live & ~decoder.is_end[token], rows.budget - 1, 0),
            seen=rows.seen.at[jnp.arange(len(token)), token].max(live),
            written=rows.written + live,
        )
        return index + 1, cache, rows, out.at[:, index].set(jnp.where(live, token, -1))

    def unfinished(state: tuple) -> Array:
        return (state[0] < steps) & state[2].budget.any()

    out = jnp.full((len(rows.last), BURST), -1, jnp.int32)
    return jax.lax.while_loop(unfinished, step, (0, cache, rows, out))[1:]
