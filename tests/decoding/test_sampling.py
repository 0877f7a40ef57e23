import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.decoding.sampling import make_sampler, sample
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from tests import reference
from tests.helpers import assert_close, random_params

SHARES = np.array([0.15, 0.5, 0.05, 0.3])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, SHARES),
        (dict(temperature=0), [0, 1, 0, 0]),
        (dict(temperature=0.5), SHARES**2),
        (dict(top_k=3), [0.15, 0.5, 0, 0.3]),
        (dict(top_k=99), SHARES),
        (dict(top_p=0.7), [0, 0.5, 0, 0.3]),
        (dict(top_p=0.01), [0, 1, 0, 0]),
        (dict(repetition_penalty=2), [0.15, 0.25, 0.05, 0.3]),
    ],
)
def test_tokens_are_drawn_in_the_right_shares(options, expected):
    sampler = make_sampler(**(dict(temperature=1, top_k=None, top_p=1, repetition_penalty=1) | options))
    logits, seen = np.tile(np.log(SHARES), (8000, 1)), np.tile([False, True, False, False], (8000, 1))
    drawn = jax.jit(sample)(sampler, logits, seen, jax.random.split(jax.random.key(0), 8000))
    shares, expected = np.bincount(drawn, minlength=4) / 8000, np.divide(expected, np.sum(expected))
    assert_close(shares, expected, 0.02)
    assert ((shares == 0) == (expected == 0)).all()


@pytest.fixture(scope="module")
def babbler():
    """Random weights, whose text is sensitive to any slip, and full of broken characters."""
    config = fl.ModelConfig(vocab_size=264, width=16, heads=2, layers=1, context=16, positions="learned")
    return fl.Model(random_params(config), config, ByteTokenizer())


def slow_greedy(model, prompt, count):
    params, context = jax.device_get(model.params), model.config.context
    window, out = [256, *prompt.encode()][-context:], []
    while len(out) < count:
        token = int(reference.logits(params, model.config, np.array(window))[-1, :257].argmax())
        if token == 256:
            break
        out.append(token)
        window = [*window, token][-(context // 2 if len(window) == context else context) :]
    return bytes(out).decode(errors="replace")


def test_greedy_text_equals_the_reference_alone_and_in_a_batch_as_the_window_slides(babbler, caplog):
    prompts = ["", "a", "日本語", "fifteen letters", "a prompt that is longer than the context"]
    expected = [slow_greedy(babbler, prompt, 40) for prompt in prompts]
    assert babbler.generate(prompts, max_tokens=40, temperature=0) == expected
    assert [babbler.generate([prompt], max_tokens=40, temperature=0)[0] for prompt in prompts] == expected
    assert "slides" in caplog.text and "only the last 16" in caplog.text


def test_sampling_is_seeded_rows_differ_and_the_stream_equals_the_whole(babbler):
    options = dict(max_tokens=150, temperature=1.0, repetition_penalty=1.2)
    texts = babbler.generate(["é"] * 5, seed=1, **options)
    assert len(set(texts)) == 5
    assert (
        babbler.generate(["é"] * 5, seed=1, **options)
        == texts
        != babbler.generate(["é"] * 5, seed=2, **options)
    )
    pieces = list(babbler.stream("é", seed=1, **options))
    assert len(pieces) > 1 and "".join(pieces) == texts[0]


def rigged(babbler, ranking):
    """A model that prefers the given tokens, in order, whatever it reads."""
    params = jax.tree.map(np.array, babbler.params)
    params["embedding"][:, 0], params["decoder"]["norm"]["scale"][0] = 1000, 1
    params["output"][ranking, 0] = 100 * np.arange(len(ranking), 0, -1)
    return fl.Model(params, babbler.config, babbler.tokenizer)


def test_padding_is_never_written_and_the_end_token_stops(babbler):
    assert rigged(babbler, [257, 260, ord("x")]).generate(["a"], max_tokens=5, temperature=0) == ["xxxxx"]
    assert rigged(babbler, [256, ord("x")]).generate(["a"], max_tokens=5, temperature=0) == [""]
    assert babbler.generate(["a"], max_tokens=0) == [""] and babbler.generate([]) == []


def test_new_lengths_and_temperatures_compile_nothing(babbler, caplog):
    babbler.generate(["ab"], max_tokens=3, temperature=0.7)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        babbler.generate(["abcdefg"], max_tokens=6, temperature=0.9)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(jnp.zeros(3))
        assert "Compiling" in caplog.text


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1, 999]], {}, "999 is out of range"),
        ([[-1]], {}, "out of range"),
        ("text", {}, "takes a list"),
        (["a"], dict(temperature=-1), "temperature"),
        (["a"], dict(top_p=0), "top_p="),
        (["a"], dict(top_k=-1), "top_k="),
        (["a"], dict(max_tokens=-1), "max_tokens="),
        (["a"], dict(top_p=1e-50), "top_p="),
        (["a"], dict(temperature=1e39), "temperature="),
        (["a"], dict(temperature=float("nan")), "temperature="),
        (["a"], dict(repetition_penalty=1e39), "repetition_penalty="),
        (["a"], dict(top_k=2.5), "top_k= must be a whole"),
        (["a"], dict(max_tokens=2.5), "max_tokens= must be a whole"),
        (["a"], dict(seed=0.5), "seed="),
        (["a"], dict(stop=[""]), "stop="),
        ([None], {}, "text or a list of token ids, not None"),
        ([float("nan")], {}, "text or a list of token ids, not nan"),
        (["a"], dict(chat=True), "chat template"),
    ],
)
def test_bad_requests_are_named(babbler, prompts, options, message):
    with pytest.raises(fl.UserError, match=message):
        babbler.generate(prompts, **options)
