"""The built-in delta rule and convolution, against their recurrences in float64."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.decoding import generate
from flaxformer_lite.decoding.decoder import make_decoder
from flaxformer_lite.decoding.generate import PrefixCache
from flaxformer_lite.hardware.strategies import Sharded, Single
from flaxformer_lite.layers.delta import FORGET, delta_rule
from flaxformer_lite.layers.kernels.chunked_delta import chunked_delta_rule
from flaxformer_lite.model.part_checks import part_faults
from flaxformer_lite.tokenizing.plain import IdTokenizer
from flaxformer_lite.training.objective import Objective
from flaxformer_lite.training.step import gradients
from tests import recurrences, reference
from tests.helpers import (
    assert_close,
    assert_matches_reference,
    greedy_reply,
    ids,
    normal,
    pretending,
    random_params,
    spread,
)

CONFIG = fl.ModelConfig(
    vocab_size=23, width=8, heads=2, layers=3, context=128, ff_width=12, bias=True, convolution_size=3,
    mixers=("delta", "convolution", "attention"),
    delta_heads=4, delta_key_heads=2, delta_key_dim=5, delta_value_dim=3,
)  # fmt: skip


def expected(params, tokens, config=CONFIG, source=None):
    return reference.logits(jax.tree.map(np.float64, jax.device_get(params)), config, tokens, source)


def rule_inputs(case, time=75):
    queries, keys, values = (normal(1, 2, time, 4, seed=seed) for seed in range(3))
    strength, log_decay = jax.nn.sigmoid(normal(1, 2, time, seed=3)), -0.1 * abs(normal(1, 2, time, seed=4))
    if case == "strong decay":
        log_decay = log_decay.at[..., 3::11].set(FORGET).at[..., 40:50].multiply(900)
    if case == "one token repeated":
        keys, strength, log_decay = keys.at[:].set(keys[:, :, :1]), 0 * strength + 1, 0 * log_decay
    keys /= jnp.linalg.norm(keys, axis=-1, keepdims=True)
    return normal(1, 2, 4, 4, seed=5), queries, keys, values, strength, log_decay


@pytest.mark.parametrize(
    ("rule", "case"),
    [
        (delta_rule, "usual"),
        *((chunked_delta_rule, case) for case in ("usual", "strong decay", "one token repeated")),
    ],
)
def test_the_rule_and_its_gradients_match_the_recurrence(rule, case):
    def by_head(*arrays):
        heads = [recurrences.delta_head(*(x[0, head] for x in arrays)) for head in range(2)]
        return np.stack([np.concatenate(each) for each in heads])[None]

    assert_matches_reference(lambda *x: jnp.concatenate(rule(*x), axis=2), by_head, *rule_inputs(case))


def test_packed_and_padded_texts_each_match_the_recurrence():
    params, tokens = random_params(CONFIG), ids(2, 70)
    segments = np.repeat([[3, 1, 2, 5, 4]], [7, 1, 24, 2, 36], axis=1).repeat(2, axis=0)
    real = np.stack([np.ones(70, bool), ids(70, below=4) > 0])
    forward = jax.jit(lambda tokens: fl.forward(params, CONFIG, tokens, mask=real, segments=segments))
    logits = np.asarray(forward(tokens))
    for row, text in ((row, real[row] & (segments[row] == n)) for row in (0, 1) for n in range(1, 6)):
        if text.any():
            assert_close(logits[row, text], expected(params, tokens[row, text]))
    last = real & (segments == 4)
    np.testing.assert_array_equal(forward(np.where(last, tokens, 0))[last], logits[last])


@pytest.mark.parametrize("piece", [1, 36])
def test_decoding_holds_the_state_at_padding(piece):
    params, tokens = random_params(CONFIG), ids(2, 72)
    real = np.stack([ids(72, below=3) > 0, np.arange(72) > 37])
    decode = jax.jit(lambda tokens, cache, real: fl.decode(params, CONFIG, tokens, cache, mask=real))
    cache, pieces = fl.init_cache(params, CONFIG, batch=2), []
    for start in range(0, 72, piece):
        logits, cache = decode(tokens[:, start : start + piece], cache, real[:, start : start + piece])
        pieces.append(logits)
    for logits, row, text in zip(np.concatenate(pieces, axis=1), tokens, real, strict=True):
        assert_close(logits[text], expected(params, row[text]))


def gradient(config, strategy):
    run = strategy.compile(functools.partial(gradients, Objective(config), step=0))
    rows = strategy.local_rows(4, 1)
    segments = np.repeat([[1, 2, 0]] * 4, [9, 28, 3], axis=1)
    batch = dict(
        tokens=ids(4, 40), targets=ids(4, 40, seed=1), segments=segments, weights=1.0 * (segments > 0)
    )
    batch = strategy.place({name: array[rows] for name, array in batch.items()} | {"rows": rows})
    return strategy.gather(run(spread(strategy, random_params(config), config), {}, batch)[0])


def test_scanning_recomputing_and_sharing_heads_between_devices_change_no_gradient():
    config = dataclasses.replace(CONFIG, mixers=("delta", "convolution"), layers=2)
    found = gradient(dataclasses.replace(config, scan=True, remat=True), Sharded(jax.devices()[:4], tensor=2))
    assert found["decoder"]["blocks"]["0"]["attention"]["value"]["kernel"].any()
    assert_close(found, gradient(config, Single(jax.devices())), 2e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_low_precision_stays_close(dtype, tmp_path):
    config = dataclasses.replace(CONFIG, width=32, layers=2, mixers=("delta", "convolution"))
    params, tokens = random_params(config), ids(1, 40)
    fl.Model(params, config, IdTokenizer(23)).save(tmp_path)
    model = fl.load(tmp_path, dtype=dtype)
    assert dtype in {
        x.dtype.name for x in jax.tree.leaves(model.params["decoder"]["blocks"]["0"]["attention"])
    }
    found = jax.jit(lambda p: fl.forward(p, model.config, tokens))(model.params)[0]
    assert 1e-4 < np.abs(found - expected(params, tokens[0], config)).mean() < 0.05


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_both_passes_lower_for_a_tpu_without_a_custom_kernel(dtype):
    config = dataclasses.replace(CONFIG, dtype=dtype, kernel="plain")
    with pretending("tpu"):
        backward = jax.jit(jax.grad(lambda p: fl.forward(p, config, ids(1, 128)).sum()))
        program = jax.export.export(backward, platforms=["tpu"])(random_params(config)).mlir_module()
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert "stablehlo.custom_call" not in program and all("HIGHEST" in x for x in products) == (
        dtype == "float32"
    )


def test_chat_goes_on_from_its_state_and_starts_again_where_it_would_have_to_rewind(monkeypatch):
    config = dataclasses.replace(CONFIG, layers=2, mixers=("delta", "convolution"))
    params, prefix = random_params(config), PrefixCache()
    fresh_reads = mock.Mock(wraps=generate.prefill)
    monkeypatch.setattr(generate, "prefill", fresh_reads)

    def greedy(row, count):
        return (
            row if not count else greedy([*row, int(expected(params, row, config)[-1].argmax())], count - 1)
        )

    def reply(prompt, end):
        decoder = make_decoder(params, config, {}, np.ones(23, bool), np.arange(23) == end)
        return prompt + greedy_reply(decoder, prompt, 3, prefix=prefix)

    *turn, end = greedy([3, 1, 4, 1], 2)
    assert reply([3, 1, 4, 1], end) == turn
    assert reply([*turn, end, 5], None) == greedy([*turn, end, 5], 3) and fresh_reads.call_count == 1
    assert reply([3, 1, 4, 2], None) == greedy([3, 1, 4, 2], 3) and fresh_reads.call_count == 2


def test_beam_search_moves_the_states_with_their_hypotheses():
    config = dataclasses.replace(CONFIG, layers=2, mixers=("delta", "convolution"), encoder_layers=1)
    model = fl.Model(random_params(config), config, IdTokenizer(23))
    (found,) = model.translate_n_best(["3 1 4"], n=3, beam=3, max_tokens=5, length_penalty=0.0)
    rescored = model.score([text for text, _ in found], sources=["3 1 4"] * 3)
    assert_close([score for _, score in found], [each.sum() for each in rescored])


def test_a_recipe_names_the_mixers_and_their_costs_do_not_grow_with_the_context(tmp_path):
    (recipe := tmp_path / "a.toml").write_text(
        '[model]\nmixers = ["delta", "convolution"]\nlayers = 2\nwidth = 8\nheads = 2\nvocab_size = 300'
    )
    short, long = (fl.describe(recipe, overrides={"model.context": n}) for n in (64, 4096))
    assert short["memory"]["cache"] == long["memory"]["cache"] == 4 * (2 * 4 * 4 + 3 * 24 + 3 * 8)
    matrices, steps = 5 * 64 + 2 * 16 + 4 * 64 + 2 * 512 + 300 * 8, 3 * 2 * 4 * 4 + 4 * 24 + 4 * 8
    assert short["flops_per_token"] == long["flops_per_token"] == 6 * (matrices + steps)


def test_parts_are_checked_in_a_hybrid():
    config = dataclasses.replace(CONFIG, mixers=("convolution", "attention"))
    assert part_faults(config, {"residual": jnp.add}) == []
