"""The sampling loop: read the prompts once, then write one token at a time inside a compiled loop."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from flaxformer_lite.decoding.decoder import Decoder, Padded, bucket, common_length, pad_rows
from flaxformer_lite.decoding.sampling import Sampler, sample
from flaxformer_lite.model.cached import Cache, rewound

BURST = 64
"""The most tokens written before control returns to Python, which is when Ctrl-C is noticed."""
HEADROOM = 200
"""A cache begins with room for this many new tokens, and doubles when it is full."""


class Rows(struct.PyTreeNode):
    """Each row's progress. A row rests once its budget is spent."""

    last: Any  # Int[batch]: the newest token, which is not in the cache yet.
    budget: Any  # Int[batch]
    seen: Any  # Bool[batch, vocab], for the repetition penalty.
    written: Any  # Int[batch]
    numbers: Any  # Int[batch]: with the seed and `written`, this fixes a row's random draws.


@dataclasses.dataclass
class PrefixCache:
    """One row's cache, kept between calls, so that a prompt costs only what it adds to the last text."""

    tokens: list[int] = dataclasses.field(default_factory=list)
    """Exactly what the cache holds: a windowed or recurrent layer cannot take back even one token."""
    cache: Cache | None = None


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
    prefix: PrefixCache | None = None,
    has_stopped: Callable[[int], bool] = lambda row: False,
) -> Iterator[list[list[int]]]:
    """Yield each row's new tokens, up to `burst` at a time. The end token stops a row and is not yielded.

    When a row fills the context it starts again from its newest half. That depends on the row's own
    length alone, so its text is the same in any batch.
    """
    context, is_end, prefix = decoder.config.context, np.asarray(decoder.is_end), prefix or PrefixCache()
    count = len(prompts)
    spare = bucket(count, 2**30, least=1) - count  # Idle rows, so that few batch sizes are compiled.
    windows = [list(prompt[-context:]) for prompt in prompts] + [[0] for _ in range(spare)]
    left = np.pad(np.full(count, max_tokens, np.int32), (0, spare))
    numbers = np.pad(np.array(row_numbers or range(count), np.int32), (0, spare))
    if source is not None:
        source = np.pad(source[0], ((0, spare), (0, 0))), np.pad(source[1], ((0, spare), (0, 0)))
    seen = np.zeros((len(windows), len(is_end)), bool)
    for row, prompt in enumerate(prompts):
        seen[row, list(prompt)] = True

    while left.any():
        longest = max(map(len, windows))
        size = bucket(longest + min(int(left.max()), HEADROOM) - 1, context, least=64)
        cache = _holding(decoder, [window[:-1] for window in windows], source, size, prefix)
        budget = np.minimum(left, context - np.array(list(map(len, windows)), np.int32) + 1)
        while budget.any():
            room = (
                cache.capacity + 1 - max(len(window) for window, n in zip(windows, budget, strict=True) if n)
            )
            if room < 1:
                cache, room = decoder.with_room(cache, min(2 * cache.capacity, context)), 1
            # From NumPy each time, so that the first burst and the later ones are one compiled program.
            rows = Rows(
                np.array([w[-1] for w in windows], np.int32), budget, seen, max_tokens - left, numbers
            )
            prefix.cache = None
            cache, out = _write(
                decoder, cache, rows, sampler, np.uint32(seed % 2**32), min(burst, BURST, room)
            )
            new = [[token for token in tokens if token >= 0] for tokens in np.asarray(out).tolist()]
            if new[0]:  # The newest token, which may be the end token, has not been read yet.
                prefix.tokens = windows[0] + new[0][:-1]
            prefix.cache = cache
            for row, tokens in enumerate(new):
                seen[row, tokens] = True
                left[row] -= len(tokens)
                budget[row] -= len(tokens)
                if tokens and is_end[tokens[-1]]:
                    left[row] = budget[row] = 0
                    tokens.pop()
                windows[row] += tokens
            yield new[:count]
            for row in range(count):
                if new[row] and has_stopped(row):
                    left[row] = budget[row] = 0
        windows = [window[-max(context // 2, 1) :] for window in windows]


def _holding(
    decoder: Decoder, rows: list[list[int]], source: Padded | None, size: int, prefix: PrefixCache
) -> Cache:
    """A cache of at least `size` places that holds these tokens."""
    cache, kept = prefix.cache, common_length(prefix.tokens, rows[0])
    prefix.cache, prefix.tokens = None, rows[0]
    if cache is None or len(rows) > 1 or not kept or not cache.can_rewind(kept):
        longest = max(map(len, rows))
        return read_prompts(decoder, pad_rows(rows, longest and bucket(longest, size)), source, size)
    cache = decoder.with_room(cache, max(size, cache.capacity))
    return _read_more(
        decoder, cache, kept, pad_rows([rows[0][kept:]], bucket(len(rows[0]) - kept, size, least=32))
    )


@functools.partial(jax.jit, static_argnames="size")
def read_prompts(decoder: Decoder, prompts: Padded, source: Padded | None, size: int) -> Cache:
    tokens, real = map(jnp.asarray, prompts)
    cache = decoder.start(len(tokens), size, source)
    return decoder.advance(cache, tokens, real, first=True)[1] if tokens.size else cache


@functools.partial(jax.jit, donate_argnames="cache")
def _read_more(decoder: Decoder, cache: Cache, kept: Any, more: Padded) -> Cache:
    return decoder.advance(rewound(cache, kept), *map(jnp.asarray, more))[1]


@functools.partial(jax.jit, donate_argnames="cache")
def _write(
    decoder: Decoder, cache: Cache, rows: Rows, sampler: Sampler, seed: Any, steps: Any
) -> tuple[Cache, Array]:
    def step(state: tuple) -> tuple:
        index, cache, rows, out = state
        tokens, _, cache, rows = next_tokens(decoder, cache, rows, sampler, seed)
        return index + 1, cache, rows, out.at[:, index].set(tokens)

    def unfinished(state: tuple) -> Array:
        return (state[0] < steps) & state[2].budget.any()

    out = jnp.full((len(rows.last), BURST), -1, jnp.int32)
    _, cache, _, out = jax.lax.while_loop(unfinished, step, (0, cache, rows, out))
    return cache, out


def next_tokens(
    decoder: Decoder, cache: Cache, rows: Rows, sampler: Sampler, seed: Array
) -> tuple[Int[Array, " batch"], Float[Array, "batch vocab"], Cache, Rows]:
    """Each row's next token, or -1 if it has no budget, and the logits. Each row may have its own seed."""

    def key_for(seed: Array, number: Array, written: Array) -> Array:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), number), written)

    live = rows.budget > 0
    logits, cache = decoder.advance(cache, rows.last[:, None], live[:, None])
    allowed = jnp.where(decoder.allowed[None], logits, -jnp.inf)
    keys = jax.vmap(key_for, (0 if seed.ndim else None, 0, 0))(seed, rows.numbers, rows.written)
    token = sample(sampler, allowed, rows.seen, keys)
    rows = rows.replace(
        last=token,
        budget=jnp.where(live & ~decoder.is_end[token], rows.budget - 1, 0),
        seen=None if rows.seen is None else rows.seen.at[jnp.arange(len(token)), token].max(live),
        written=rows.written + live,
    )
    return jnp.where(live, token, -1), logits, cache, rows
