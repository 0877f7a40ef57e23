"""Beam search. A finished hypothesis scores log P(tokens) / length^penalty, the end token counted."""

import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from flaxformer_lite.decoding.decoder import Decoder, Padded, bucket
from flaxformer_lite.decoding.rules import Rules, apply_rules
from flaxformer_lite.decoding.selection import assign_rows, copy_rows, top_k
from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.layers.cache import LayerCache
from flaxformer_lite.layers.kernels.indexing import copy_slots
from flaxformer_lite.model.cached import Cache

HYPOTHESES_AT_ONCE = 64
LEAST_SLOTS = 2048
"""For all hypotheses together. A smaller cache would save less time than it takes to compile for."""


class Hypotheses(struct.PyTreeNode):
    """A place that holds no hypothesis scores -inf."""

    tokens: Int[Array | np.ndarray, "batch count length"]  # -1 after the last token.
    scores: Float[Array | np.ndarray, "batch count"]

    def best(self, count: int) -> tuple["Hypotheses", Int[Array, "batch count"]]:
        scores, chosen = jax.lax.top_k(self.scores, count)
        return Hypotheses(jnp.take_along_axis(self.tokens, chosen[..., None], axis=1), scores), chosen


class _Search(struct.PyTreeNode):
    """A batch of searches, each as far along as it has come."""

    written: Int[Array, " batch"]
    limits: Int[Array, " batch"]
    last: Int[Array, "batch beam"]
    live: Hypotheses  # In the order of the cache's rows.
    finished: Hypotheses  # Best first.
    ended: Int[Array, " batch"]  # How many have ended, kept or not.
    cache: Cache

    @property
    def searching(self) -> Bool[Array | np.ndarray, " batch"]:
        return self.live.scores.max(axis=1) > -np.inf

    def under_way(self) -> Int[np.ndarray, " searching"]:
        """Count how many tokens each unfinished search has written."""
        return np.asarray(self.written)[np.asarray(self.searching)]


def beam_search(
    decoder: Decoder,
    source: Any,
    start: int,
    limits: Int[np.ndarray, " sources"],
    length_penalty: float,
    *,
    length: int,
    beam: int,
    n_best: int = 1,
    rules: Rules | None = None,
) -> Hypotheses:
    """Return the `n_best` outputs for each source.

    A row's hypotheses are cut off at its limit, at most `length`.

    Some searches take twice as long as others, so one that ends hands its place in the batch to the next.
    Each step reads the whole cache, so on a CPU it grows and shrinks with the longest search under way.
    """
    total = len(limits)
    size = bucket(total, max(1, HYPOTHESES_AT_ONCE // beam), least=1)
    source, limits = jax.tree.map(
        lambda x: np.pad(x, [(0, -total % size)] + [(0, 0)] * (x.ndim - 1)), (source, limits)
    )
    tokens = np.full((len(limits), n_best, length), -1, np.int32)
    scores = np.full((len(limits), n_best), -np.inf, np.float32)
    on_cpu, abandoned = current_target().is_cpu, threading.Event()
    least = bucket(LEAST_SLOTS // (size * beam), length, least=32) if on_cpu else length

    def begin(first: int) -> _Search:
        rows = slice(first, first + size)
        own = jax.tree.map(lambda x: x[rows], source)
        return _begin(decoder, own, start, limits[rows], length, least, beam, n_best)

    def with_room(search: _Search, capacity: int) -> _Search:
        return search.replace(cache=decoder.with_room(search.cache, capacity))

    def run(search: _Search, owners: np.ndarray, *, until_free: int) -> _Search:
        while len(written := search.under_way()) > size - until_free:
            search = with_room(search, bucket(int(written.max()) + 1, length, least=least))
            search = _advance(decoder, rules or Rules(), search, float(length_penalty), size - until_free)
        tokens[owners], scores[owners] = jax.device_get((search.finished.tokens, search.finished.scores))
        return search

    def search_batches(firsts: range) -> None:
        # On an accelerator, a return to the host costs as much as a step.
        search, together = begin(firsts[0]), 1 if on_cpu else max(1, size // 4)
        owners = firsts[0] + np.arange(size)  # Which source each place in the batch belongs to.
        for first in itertools.takewhile(lambda _: not abandoned.is_set(), firsts[1:]):
            fresh, waiting = begin(first), np.arange(min(size, total - first))
            while len(waiting):
                search = run(search, owners, until_free=min(len(waiting), together))
                free = np.flatnonzero(~np.asarray(search.searching))[: len(waiting)]
                taken = np.full(size, -1, np.int32)
                taken[free], waiting = waiting[: len(free)], waiting[len(free) :]
                fresh = with_room(fresh, search.cache.capacity)
                owners[free], search = first + taken[free], _refill(search, fresh, taken)
        run(search, owners, until_free=size)

    # Between the products a CPU's step uses one core, so a second batch runs beside it if there is room.
    config, firsts = decoder.config, range(0, total, size)
    cache_bytes = 8 * config.layers * config.width * size * (beam * length + 2 * config.context)
    if on_cpu and decoder.mesh is None and len(firsts) >= 4 and cache_bytes < current_target().memory / 8:
        with ThreadPoolExecutor(1) as thread:
            try:
                other = thread.submit(search_batches, firsts[1::2])
                search_batches(firsts[::2])
                other.result()
            finally:
                abandoned.set()  # After Ctrl-C, the thread takes no more sources.
    else:
        search_batches(firsts)
    return Hypotheses(tokens[:total], scores[:total])


@functools.partial(jax.jit, static_argnames=("length", "capacity", "beam", "n_best"))
def _begin(
    decoder: Decoder,
    source: Padded,
    start: Any,
    limits: Array,
    length: int,
    capacity: int,
    beam: int,
    n_best: int,
) -> _Search:
    batch = len(limits)

    def empty(scores: Float[Array, "batch count"]) -> Hypotheses:
        return Hypotheses(jnp.full((*scores.shape, length), -1, jnp.int32), scores.astype(jnp.float32))

    live = empty(jnp.where((limits[:, None] > 0) & (jnp.arange(beam)[None] == 0), 0.0, -jnp.inf))
    last, finished = jnp.full((batch, beam), start, jnp.int32), empty(jnp.full((batch, n_best), -jnp.inf))
    cache = decoder.start(batch * beam, capacity, source)
    return _Search(
        jnp.zeros(batch, jnp.int32), limits, last, live, finished, jnp.zeros(batch, jnp.int32), cache
    )


@functools.partial(jax.jit, donate_argnames="search")
def _refill(search: _Search, fresh: _Search, taken: Int[Array, " batch"]) -> _Search:
    """Put the search `taken[i]` of `fresh` into each place i where that is not -1."""
    return copy_rows(search, taken, fresh)


@functools.partial(jax.jit, donate_argnames="search")
def _advance(decoder: Decoder, rules: Rules, search: _Search, length_penalty: Any, remaining: Any) -> _Search:
    """Take steps until at most `remaining` searches go on, or one of them has filled the cache."""

    def goes_on(search: _Search) -> Bool[Array, ""]:
        is_full = search.searching & (search.written >= search.cache.capacity)
        return (search.searching.sum() > remaining) & ~is_full.any()

    return jax.lax.while_loop(goes_on, functools.partial(_step, decoder, rules, length_penalty), search)


def _step(decoder: Decoder, rules: Rules, length_penalty: Any, search: _Search) -> _Search:
    (batch, beam), live = search.last.shape, search.live
    written, limits = search.written[:, None] + 1, search.limits[:, None]

    def normalized(log_probs: Any, lengths: Int[Array, "batch 1"]) -> Float[Array, "batch count"]:
        return log_probs / jnp.maximum(lengths, 1).astype(jnp.float32) ** length_penalty

    busy = jnp.repeat(search.searching, beam)[:, None]
    logits, cache = decoder.advance(search.cache, search.last.reshape(-1, 1), busy)

    # Twice the beam, so that it stays full however many of the candidates end here.
    so_far: Any = (
        live.tokens.reshape(batch * beam, -1),
        *(jnp.repeat(x, beam, axis=0) for x in (written - 1, limits)),
    )
    allowed, log_total = apply_rules(rules, logits, decoder.allowed, decoder.is_end, *so_far)
    gains, tokens = top_k(allowed, 2 * beam)
    totals = live.scores.reshape(-1, 1) + gains - log_total
    scores, chosen = jax.lax.top_k(totals.reshape(batch, -1), min(2 * beam, totals.size // batch))
    parents = chosen // gains.shape[1]
    tokens = jnp.take_along_axis(tokens.reshape(batch, -1), chosen, axis=1)
    texts = jnp.take_along_axis(live.tokens, parents[..., None], axis=1)
    texts = texts.at[jnp.arange(batch), :, search.written].set(tokens, mode="drop")

    ends = decoder.is_end[tokens] | (written >= limits)
    accepted = ends & (jnp.arange(ends.shape[1]) < beam)[None]
    ended = Hypotheses(texts, jnp.where(accepted, normalized(scores, written), -jnp.inf))
    both = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), search.finished, ended)
    finished, _ = both.best(search.finished.scores.shape[1])
    # A beam of one is greedy decoding: when its hypothesis ends, no runner-up takes its place.
    stopped = ends[:, :1] if beam == 1 else ends
    live, kept = Hypotheses(texts, jnp.where(stopped, -jnp.inf, scores)).best(beam)

    # Log-probabilities only fall, so this is the best that a live hypothesis can still score.
    upper_bound = jnp.maximum(
        normalized(live.scores[:, :1], limits), normalized(live.scores[:, :1], written + 1)
    )
    count = search.ended + (ended.scores > -jnp.inf).sum(axis=1, dtype=jnp.int32)
    goes_on = (upper_bound > finished.scores[:, -1:]) & (rules.exact | (count < beam))[:, None]
    live = live.replace(scores=jnp.where(goes_on, live.scores, -jnp.inf))

    parents, tokens = (jnp.take_along_axis(x, kept, axis=1) for x in (parents, tokens))
    order = jax.vmap(assign_rows)(parents)
    live, parents, tokens = jax.tree.map(
        lambda x: x[jnp.arange(batch)[:, None], order], (live, parents, tokens)
    )
    if beam > 1:
        cache = _inherited(cache, search.live, parents, live.scores > -jnp.inf)
    return _Search(written[:, 0], search.limits, tokens, live, finished, count, cache)


def _inherited(
    cache: Cache, before: Hypotheses, parents: Int[Array, "batch beam"], is_live: Bool[Array, "batch beam"]
) -> Cache:
    """Give each live hypothesis its parent's state. The cache holds the start token and those of `before`."""
    batch, beam = parents.shape
    moves = is_live & (parents != jnp.arange(beam)[None])
    origins = jnp.where(moves, jnp.arange(batch)[:, None] * beam + parents, -1).reshape(-1)
    if not current_target().is_cpu:
        return cache.replace(layers=copy_rows(cache.layers, origins))
    # Hypotheses mostly differ in their last few tokens, so a row already holds the keys of the others.
    differs = before.tokens != jnp.take_along_axis(before.tokens, parents[..., None], axis=1)
    first = jnp.where(before.scores > -jnp.inf, 1 + differs.argmax(axis=2), 0).reshape(-1)
    in_order = {
        call: layer.entries
        for call, layer in enumerate(cache.layers)
        if isinstance(layer, LayerCache) and layer.size == cache.capacity  # A smaller one wraps around.
    }
    others = copy_rows({n: layer for n, layer in enumerate(cache.layers) if n not in in_order}, origins)
    in_order = copy_slots(in_order, origins, first, cache.lengths - 1)
    layers = (
        others[n] if n in others else x.replace(entries=in_order[n]) for n, x in enumerate(cache.layers)
    )
    return cache.replace(layers=tuple(layers))
