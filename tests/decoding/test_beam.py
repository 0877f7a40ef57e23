import dataclasses
import itertools
import threading

import jax
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.decoding.beam import _begin, beam_search
from flaxformer_lite.decoding.decoder import Decoder, pad_rows
from flaxformer_lite.decoding.rules import Rules
from tests import reference
from tests.helpers import assert_close, random_params

CONFIG = fl.ModelConfig(vocab_size=4, width=8, heads=2, layers=1, encoder_layers=1, context=8)
PARAMS = jax.device_get(random_params(CONFIG, seed=3))
END, SOURCES, LIMITS = 0, [[1, 2, 3], [3], [2, 2, 1, 3]], np.array([4, 3, 4], np.int32)


def search(beam, n_best, penalty):
    decoder = Decoder(PARAMS, np.ones(4, bool), np.arange(4) == END, CONFIG)
    found = beam_search(
        decoder, pad_rows(SOURCES, 5), END, LIMITS, penalty, length=4, beam=beam, n_best=n_best
    )
    return [[[t for t in text if t >= 0] for text in row] for row in found.tokens.tolist()], np.asarray(
        found.scores
    )


def log_probs(source, text):
    return reference.log_softmax(reference.logits(PARAMS, CONFIG, np.array([END, *text]), np.array(source)))


@pytest.mark.parametrize("penalty", [0.0, 0.6, 1.0, 3.0, -0.5])
def test_a_wide_beam_equals_exhaustive_search(penalty):
    texts, scores = search(128, 5, penalty)
    for row, (source, limit) in enumerate(zip(SOURCES, LIMITS, strict=True)):
        every = {
            text: log_probs(source, text)[range(length), text].sum() / length**penalty
            for length in range(1, limit + 1)
            for text in itertools.product(range(4), repeat=length)
            if END not in text[:-1] and (text[-1] == END or length == limit)
        }
        best = sorted(every, key=every.get, reverse=True)[:5]
        assert texts[row] == [list(text) for text in best]
        assert_close(scores[row], np.array([every[text] for text in best]))


def test_a_narrow_beam_over_a_large_vocabulary_equals_a_plain_search():
    config, beam, length = dataclasses.replace(CONFIG, vocab_size=1601), 3, 6
    params = jax.device_get(random_params(config, seed=1))
    allowed = np.arange(1601) % 5 > 0
    decoder = Decoder(params, allowed, np.zeros(1601, bool), config)
    limits = np.full(3, length, np.int32)
    found = beam_search(
        decoder, pad_rows(SOURCES, 5), END, limits, 0.0, length=length, beam=beam, n_best=beam
    )
    for row, source in enumerate(SOURCES):
        live = {(): 0.0}
        for _ in range(length):
            longer = {}
            for text, score in live.items():
                logits = reference.logits(params, config, np.array([END, *text]), np.array(source))
                gains = reference.log_softmax(logits)[-1]
                longer |= {(*text, token): score + gains[token] for token in np.flatnonzero(allowed)}
            live = {text: longer[text] for text in sorted(longer, key=longer.get, reverse=True)[:beam]}
        assert found.tokens[row].tolist() == [list(text) for text in live]
        assert_close(found.scores[row], np.array(list(live.values())))


@pytest.mark.parametrize("count", [11, 19])  # From four batches on, a CPU runs two at a time.
def test_searches_that_take_over_a_place_find_what_they_would_alone(count):
    decoder = Decoder(PARAMS, np.ones(4, bool), np.arange(4) == END, CONFIG)
    sources = [*SOURCES[:2], *map(list, itertools.product((1, 2, 3), repeat=3))][:count]
    limits = np.resize(np.array([7, 1, 2, 8, 3, 1, 6, 2, 5, 8, 4], np.int32), count)

    def run(rows):
        padded = pad_rows(sources[rows], 5)
        return beam_search(decoder, padded, END, limits[rows], 1.0, length=8, beam=16, n_best=2)

    alone = [run(slice(row, row + 1)) for row in range(count)]
    assert_close(run(slice(None)), jax.tree.map(lambda *x: np.concatenate(x), *alone))


def test_an_interrupted_search_leaves_no_thread_at_work(monkeypatch):
    decoder, begun = Decoder(PARAMS, np.ones(4, bool), np.arange(4) == END, CONFIG), []

    def interrupted(*arguments):
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        begun.append(1)
        return _begin(*arguments)

    monkeypatch.setattr("flaxformer_lite.decoding.beam._begin", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sources, limits = pad_rows(SOURCES[:1] * 800, 5), np.full(800, 8, np.int32)
        beam_search(decoder, sources, END, limits, 1.0, length=8, beam=16, n_best=2)
    assert 0 < len(begun) < 50


@pytest.mark.parametrize(
    "changes", [{}, dict(layers=3, window=40, full_every=2, mixers=("attention", "attention", "convolution"))]
)
def test_a_cache_that_grows_and_shrinks_changes_no_result(changes, monkeypatch):
    config, sizes = dataclasses.replace(CONFIG, context=70, **changes), []
    decoder = Decoder(random_params(config, seed=3), np.ones(4, bool), np.zeros(4, bool), config)
    sources = pad_rows([list(source) for source in itertools.product((1, 2, 3), repeat=2)], 5)
    limits, with_room = np.array([50, 5, 33, 32, 2, 9, 4, 20, 70], np.int32), Decoder.with_room

    def watched(decoder, cache, length):
        sizes.append((cache.capacity, length))
        return with_room(decoder, cache, length)

    monkeypatch.setattr(Decoder, "with_room", watched)
    found = beam_search(decoder, sources, END, limits, 0.0, length=70, beam=32)
    assert {(32, 64), (64, 32), (64, 70)} <= set(sizes)
    forward = jax.jit(
        lambda tokens: fl.forward(decoder.params, config, tokens, source=sources[0], source_mask=sources[1])
    )
    texts = found.tokens[:, 0]
    scores = reference.log_softmax(np.asarray(forward(np.pad(texts.clip(0), ((0, 0), (1, 0)))[:, :-1])))
    each = np.take_along_axis(scores, texts.clip(0)[..., None], axis=2)[..., 0]
    assert (texts >= 0).sum(axis=1).tolist() == limits.tolist()
    assert_close(found.scores[:, 0], (each * (texts >= 0)).sum(axis=1))


@pytest.mark.parametrize("penalty", [0.0, 5.0])
def test_a_beam_of_one_is_greedy(penalty):
    for found, source, limit in zip(search(1, 1, penalty)[0], SOURCES, LIMITS, strict=True):
        text = []
        while len(text) < limit and END not in text:
            text.append(int(log_probs(source, text)[-1].argmax()))
        assert found == [text]


@pytest.mark.parametrize("temperature", [None, 2.0])
def test_renormalized_scores_are_log_probabilities_among_the_allowed_tokens(temperature):
    allowed, limits = np.array([True, True, False, True]), np.full(3, 8, np.int32)
    decoder, greedy = Decoder(PARAMS, allowed, np.zeros(4, bool), CONFIG), True
    rules = Rules(renormalizes=True, temperature=temperature)
    found = beam_search(decoder, pad_rows(SOURCES, 5), END, limits, 0.0, length=8, beam=1, rules=rules)
    for source, (text,), (score,) in zip(SOURCES, found.tokens, found.scores, strict=True):
        expected = reference.log_softmax(np.where(allowed, log_probs(source, text[:-1]), -np.inf))
        assert_close(score, expected[range(8), text].sum())
        greedy &= (expected.argmax(axis=1) == text).all()
    assert greedy == (temperature is None)
