"""The sampling loop: prefill each prompt once, then write one token at a time inside a compiled loop.

Samples are written in a fixed number of slots, and one that ends gives its slot to one that waits
(continuous batching). The samples of one prompt share its prefill.
"""

import collections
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
from flaxformer_lite.decoding.pictures import Seen, forget_others, pictures_in
from flaxformer_lite.decoding.sampling import Sampler, filtered_logits, sample
from flaxformer_lite.hardware.layout import constrain, tracing_on
from flaxformer_lite.model.cached import Cache, rewound
from flaxformer_lite.model.visibility import prefix_mask
from flaxformer_lite.model.vision import Pictures, cells_of, position_steps

BURST = 64
"""The most tokens written before control returns to Python, which is when Ctrl-C is noticed."""


@dataclasses.dataclass
class Draw:
    """One sample as it is written. The seed and the number fix its random numbers, whichever slot it gets."""

    prompt: tuple[int, ...]
    seed: int
    number: int
    source: tuple[int, ...] = ()
    ids: list[int] = dataclasses.field(default_factory=list)
    """The new tokens, with the end token if it came."""
    log_probs: list[float] = dataclasses.field(default_factory=list)
    """The model's log-probability of each, at the sampler's temperature."""
    log_chance: float = 0.0
    """The log-probability of drawing all of `ids`, after banned tokens and the sampler's filters."""
    finished: bool = False
    forgotten: int = 0
    """How many tokens have left the context."""

    @property
    def window(self) -> tuple[int, ...]:
        return (*self.prompt, *self.ids)[self.forgotten :]


@dataclasses.dataclass(frozen=True)
class Shapes:
    """The sizes of the compiled programs. While these stay the same, nothing is compiled again."""

    slots: int
    prompts: int
    """How many prompts are prefilled together."""
    cache: int
    """The KV cache's first length. It doubles when it is full."""
    prompt_length: int | None = None
    """By default, what suits the prompts that are prefilled together."""


@dataclasses.dataclass
class PrefixCache:
    """One row's KV cache, kept between calls, so that a prompt costs only what it adds to the last text."""

    tokens: list[int] = dataclasses.field(default_factory=list)
    """Exactly what the cache holds: a windowed or recurrent layer cannot take back even one token."""
    cache: Cache | None = None
    seen: Seen = dataclasses.field(default_factory=dict)
    """The last prompt's pictures, for when the cache cannot be used."""


def write_draws(
    decoder: Decoder,
    draws: Sequence[Draw],
    sampler: Sampler,
    max_tokens: int,
    shapes: Shapes,
    *,
    scored: bool = True,
    burst: int = BURST,
    has_stopped: Callable[[Draw], bool] = lambda draw: False,
    prefix: PrefixCache | None = None,
) -> Iterator[None]:
    """Fill in the draws, and yield after every `burst` tokens or fewer. One prompt's draws stand together.

    A draw that fills the context starts again from its newest half. That depends on its own length alone,
    so its text is the same in any batch. Log-probabilities are computed only if it is `scored`.
    A `prefix` is for a single slot.
    """
    context, is_end = decoder.config.context, np.asarray(decoder.is_end)
    for draw in draws:
        draw.forgotten = max(0, len(draw.prompt) - context)
    scored = scored or decoder.may_overflow
    pool = _Pool(decoder, shapes, draws if max_tokens else (), prefix)
    while pool.fill():
        rows = _rows(pool.running, max_tokens, context, len(is_end) if sampler.repetition_penalty else 0)
        # Handing over a slot copies the cache, so wait until a few are free.
        keep = shapes.slots - max(1, shapes.slots // 8) if pool.waiting else 0
        steps = min(burst, BURST, pool.make_room())
        pool.cache, out = _write(decoder, pool.cache, rows, sampler, steps, keep, scored)
        out = jax.device_get(out)
        if decoder.may_overflow and not np.isfinite(out[1][out[0] >= 0]).all():
            # The burst is dropped, and the unfinished draws go on in float32 from their tokens so far.
            if prefix:
                prefix.tokens, prefix.cache, prefix = [], None, None
            decoder, unfinished = decoder.in_float32(), [*filter(None, pool.running), *pool.waiting]
            pool = _Pool(decoder, shapes, unfinished, None)
            continue
        for slot, (draw, ids, *scores) in enumerate(zip(pool.running, *out, strict=True)):
            if draw is None:
                continue
            draw.ids += ids[new := ids >= 0].tolist()
            if scored:
                draw.log_probs += scores[0][new].tolist()
                draw.log_chance += float(scores[1][new].sum(dtype=np.float64))
            if prefix:  # The newest token, which may be the end token, has not been read yet.
                prefix.tokens, prefix.cache = list(draw.window[:-1]), pool.cache
            draw.finished = bool(is_end[draw.ids[-1]] or has_stopped(draw))
            if draw.finished or len(draw.ids) == max_tokens:
                pool.running[slot] = None
            elif len(draw.window) > context:
                draw.forgotten += len(draw.window) - max(context // 2, 1)
                pool.running[slot] = None
                pool.waiting.append(draw)
        yield


class _Pool:
    """The slots with their KV cache, and the draws that wait for one."""

    def __init__(
        self, decoder: Decoder, shapes: Shapes, draws: Sequence[Draw], prefix: PrefixCache | None
    ) -> None:
        self.decoder, self.shapes, self.waiting = decoder, shapes, collections.deque(draws)
        self.running: list[Draw | None] = [None] * shapes.slots
        self.cache: Any = None
        self._prefix, self._capacity = prefix, shapes.cache
        self._sees_prompt = decoder.config.visibility == "prefix"
        self._source_length = max((len(draw.source) for draw in draws), default=0)
        self._seen: Seen = prefix.seen if prefix else {}
        self._prefilled: Any = None
        self._places: dict[tuple, int] = {}
        """The row of `_prefilled` that holds each prompt."""

    def fill(self) -> bool:
        """Hand out the free slots, and say whether any is in use."""
        free = [slot for slot, draw in enumerate(self.running) if draw is None]
        while free and self.waiting:
            if not any(self.running):
                self.cache = None
            if _given(self.waiting[0]) not in self._places:
                self._prefill_next()
            taken = np.full(self.shapes.slots, -1, np.int32)
            while free and self.waiting and (place := self._places.get(_given(self.waiting[0]))) is not None:
                slot = free.pop(0)
                self.running[slot], taken[slot] = self.waiting.popleft(), place
            self._start(taken)
        if self._prefix and any(self.running):
            self._prefix.cache = None  # Writing consumes the cache, and may be interrupted.
        return any(self.running)

    def make_room(self) -> int:
        """Grow the cache if it is full, and return how many tokens every running draw has room for."""
        longest = max(len(draw.window) for draw in self.running if draw)
        if longest > self._capacity:
            self._capacity = min(2 * self._capacity, self.decoder.config.context)
            self.cache = self.decoder.with_room(self.cache, self._capacity)
        return self._capacity + 1 - longest

    def _start(self, taken: Int[np.ndarray, " slots"]) -> None:
        prefilled = self.decoder.with_room(self._prefilled, self._capacity)
        is_in_order = self.shapes.prompts == len(taken) and all(n in (-1, i) for i, n in enumerate(taken))
        if is_in_order and self.cache is None and not self.waiting and self.decoder.mesh is None:
            self.cache = prefilled
        else:
            self.cache = _started(self.decoder, self.cache, prefilled, taken)
        if not self.waiting:
            self._prefilled, self._places = None, {}

    def _prefill_next(self) -> None:
        shapes, self._places = self.shapes, {}
        for draw in self.waiting:
            self._places.setdefault(_given(draw), len(self._places))
            if len(self._places) == shapes.prompts:
                break
        spare = [((0,), (), 0)] * (shapes.prompts - len(self._places))
        windows, sources, prompt_lengths = zip(*self._places, *spare, strict=True)
        rows = [window if self._sees_prompt else window[:-1] for window in windows]
        forget_others(self._seen, rows)
        if self._prefix and not self._sees_prompt and (resumed := self._from_prefix(self._prefix, rows[0])):
            self._prefilled = resumed
            return
        longest = max(map(len, rows))
        length = shapes.prompt_length or (longest and bucket(longest, self._capacity))
        source_length = self._source_length and bucket(self._source_length, self.decoder.config.context)
        source = pad_rows(sources, source_length) if source_length else None
        length = max(length, longest) if self._sees_prompt else length
        padded, pictures = pad_rows(rows, length), pictures_in(self.decoder, rows, length, self._seen)
        if self._sees_prompt:
            self._prefilled = _prefill_both_ways(
                self.decoder, padded, np.array(prompt_lengths), self._capacity, pictures
            )
        else:
            self._prefilled = prefill(self.decoder, padded, source, self._capacity, pictures)

    def _from_prefix(self, prefix: PrefixCache, row: Sequence[int]) -> Cache | None:
        cache, kept, prefix.cache = prefix.cache, common_length(prefix.tokens, row), None
        if cache is None or not kept or not cache.can_rewind(kept):
            return None
        length = bucket(len(row) - kept, self._capacity, least=32)
        more, pictures = (
            pad_rows([row[kept:]], length),
            pictures_in(self.decoder, [row[kept:]], length, self._seen),
        )
        if cache.saved is not None:
            saved = np.array([kept - position_steps(cells_of(row)[:kept]).sum()], np.int32)
            cache = cache.replace(saved=jax.device_put(saved, cache.saved.sharding))
        self._capacity = max(self._capacity, cache.capacity)
        return _prefill_more(
            self.decoder, self.decoder.with_room(cache, self._capacity), kept, more, pictures
        )


def _given(draw: Draw) -> tuple:
    return draw.window, draw.source, len(draw.prompt) - draw.forgotten


class Rows(struct.PyTreeNode):
    """Each slot's progress. A slot rests once its budget is spent."""

    last: Any  # Int[slots]: the newest token, which is not in the cache yet.
    budget: Any  # Int[slots]
    seen: Any  # Bool[slots, vocab] for the repetition penalty, or None.
    written: Any  # Int[slots]
    numbers: Any  # Int[slots]: with the seed and `written`, this fixes a slot's random numbers.
    seeds: Any  # UInt32[slots]


def _rows(running: Sequence[Draw | None], max_tokens: int, context: int, vocab_size: int) -> Rows:
    """Build the sampling loop's state for each row.

    These come from NumPy each time, so that the first burst and the later ones are one program.
    """
    last, budget, written, numbers = np.zeros((4, len(running)), np.int32)
    seen, seeds = np.zeros((len(running), vocab_size), bool), np.zeros(len(running), np.uint32)
    for slot, draw in enumerate(running):
        if draw is None:
            continue
        last[slot], written[slot] = draw.window[-1], len(draw.ids)
        numbers[slot], seeds[slot] = draw.number, draw.seed
        budget[slot] = min(max_tokens - len(draw.ids), context - len(draw.window) + 1)
        seen[slot, [*draw.prompt, *draw.ids] if vocab_size else []] = True
    return Rows(last, budget, seen if vocab_size else None, written, numbers, seeds)


@functools.partial(jax.jit, static_argnames="size")
def prefill(
    decoder: Decoder, prompts: Padded, source: Padded | None, size: int, pictures: Pictures | None = None
) -> Cache:
    tokens, real = map(jnp.asarray, prompts)
    cache = decoder.start(len(tokens), size, source)
    return decoder.advance(cache, tokens, real, first=True, pictures=pictures)[1] if tokens.size else cache


@functools.partial(jax.jit, static_argnames="size")
def _prefill_both_ways(
    decoder: Decoder, texts: Padded, prompt_lengths: Int[Array, " rows"], size: int, pictures: Pictures | None
) -> Cache:
    """Prefill a prefix language model. The others see the last token, which the loop then reads again."""
    tokens, real = map(jnp.asarray, texts)
    visible = prefix_mask(jnp.arange(tokens.shape[1])[None] < prompt_lengths[:, None])
    _, cache = decoder.advance(
        decoder.start(len(tokens), size, None), tokens, real, first=True, visible=visible, pictures=pictures
    )
    return rewound(cache, cache.lengths - 1)


@functools.partial(jax.jit, donate_argnames="cache")
def _prefill_more(
    decoder: Decoder, cache: Cache, kept: Any, more: Padded, pictures: Pictures | None
) -> Cache:
    return decoder.advance(rewound(cache, kept), *map(jnp.asarray, more), pictures=pictures)[1]


@functools.partial(jax.jit, donate_argnames="cache")
def _started(decoder: Decoder, cache: Cache | None, prefilled: Cache, taken: Int[Array, " slots"]) -> Cache:
    """Give each slot the prompt that `taken` names, or for -1 leave it what it held."""

    def choose(new: Array, old: Array) -> Array:
        return jnp.where(jnp.expand_dims(taken >= 0, range(1, new.ndim)), new, old)

    copies = jax.tree.map(lambda x: x[jnp.maximum(taken, 0)], prefilled)
    return _sharded(decoder, copies if cache is None else jax.tree.map(choose, copies, cache))


def _sharded(decoder: Decoder, cache: Cache) -> Cache:
    """Keep one sharding between the calls, so that a mesh gives none of them a reason to compile again."""
    with tracing_on(decoder.mesh):
        return jax.tree.map(lambda x: constrain(x, "batch", "heads" if x.ndim == 4 else None), cache)


@functools.partial(jax.jit, donate_argnames="cache", static_argnames="scored")
def _write(
    decoder: Decoder, cache: Cache, rows: Rows, sampler: Sampler, steps: Any, keep: Any, scored: bool
) -> tuple[Cache, list[Array]]:
    """Take up to `steps` steps, until no more than `keep` slots go on. A slot that rests writes -1."""

    def key_for(seed: Array, number: Array, written: Array) -> Array:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), number), written)

    def step(state: tuple) -> tuple:
        index, cache, rows, out = state
        live = rows.budget > 0
        logits, cache = decoder.advance(cache, rows.last[:, None], live[:, None])
        allowed = jnp.where(decoder.allowed[None], logits, -jnp.inf)
        token = sample(sampler, allowed, rows.seen, jax.vmap(key_for)(rows.seeds, rows.numbers, rows.written))
        new = [jnp.where(live, token, -1)]
        if scored:
            tempered = logits if sampler.temperature is None else logits / sampler.temperature
            new += [_log_prob(x, token) for x in (tempered, filtered_logits(sampler, allowed, rows.seen))]
        rows = rows.replace(
            last=token,
            budget=jnp.where(live & ~decoder.is_end[token], rows.budget - 1, 0),
            seen=None if rows.seen is None else rows.seen.at[jnp.arange(len(token)), token].max(live),
            written=rows.written + live,
        )
        return index + 1, cache, rows, [x.at[:, index].set(y) for x, y in zip(out, new, strict=True)]

    def unfinished(state: tuple) -> Array:
        return (state[0] < steps) & ((state[2].budget > 0).sum() > keep)

    tokens = jnp.full((len(rows.last), BURST), -1, jnp.int32)
    out = [tokens, jnp.zeros(tokens.shape), jnp.zeros(tokens.shape)] if scored else [tokens]
    _, cache, _, out = jax.lax.while_loop(unfinished, step, (0, cache, rows, out))
    return _sharded(decoder, cache), out


def _log_prob(logits: Float[Array, "slots vocab"], tokens: Int[Array, " slots"]) -> Float[Array, " slots"]:
    return jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0] - jax.nn.logsumexp(logits, axis=1)
