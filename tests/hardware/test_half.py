"""What an accelerator stores in half precision, and the forms that a TPU is given, against the plain path."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import flaxformer_lite as fl
from flaxformer_lite.decoding.decoder import make_decoder, pad_rows
from flaxformer_lite.decoding.generate import prefill
from flaxformer_lite.layers.kernels.half import (
    half_attention,
    half_cross_entropy,
    half_storage,
    softmax_logits,
)
from flaxformer_lite.layers.kernels.indexing import put_in_slots
from flaxformer_lite.layers.kernels.products import matmul, times_table
from flaxformer_lite.layers.kernels.splash import _block_size
from flaxformer_lite.training.objective import Objective
from flaxformer_lite.training.step import gradients
from tests.helpers import (
    FAMILY_SHAPES,
    assert_close,
    assert_matches_reference,
    ids,
    normal,
    pretending,
    random_params,
)


def test_the_cross_entropy_and_its_gradient_are_the_formulas():
    targets = ids(5, below=11)
    assert_matches_reference(
        lambda z: half_cross_entropy(z, targets),
        lambda z: -special.log_softmax(z, axis=1)[np.arange(5), targets],
        8 * normal(5, 11),
    )
    hopeless = jnp.array([[-300.0, 300.0]], jnp.bfloat16)
    assert jax.grad(lambda z: half_cross_entropy(z, np.array([0]))[0])(hopeless).tolist() == [[-1, 1]]


def test_logits_far_from_zero_keep_their_softmax():
    x, table = (1 + normal(64, 16)).astype(jnp.bfloat16), normal(50, 16, seed=1) / 4 - 8
    exact = special.log_softmax(np.asarray(x, np.float64) @ np.asarray(table, np.float64).T, axis=1)
    with pretending("gpu", 9.0), half_storage(True):
        found = softmax_logits(x, table)
    assert found.dtype == jnp.bfloat16
    assert np.abs(special.log_softmax(np.asarray(found, np.float64), axis=1)[:, :50] - exact).max() < 0.05


def test_attention_and_its_gradients_are_the_formulas():
    allowed = np.tri(5, k=-1, dtype=bool)[None, None]  # The first query sees nothing.

    def formula(q, k, v):
        weights = np.exp(0.3 * q @ k.repeat(2, axis=1).swapaxes(2, 3)) * allowed
        return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-30) @ v.repeat(2, axis=1)

    inputs = normal(2, 4, 5, 3), normal(2, 2, 5, 3, seed=1), normal(2, 2, 5, 3, seed=2)
    assert_matches_reference(lambda *x: half_attention(*x, allowed, 0.3), formula, *inputs)


@pytest.mark.parametrize(
    ("family", "dtype", "changes"),
    [("gpt2", "bfloat16", {}), ("gemma4", "bfloat16", {"scan": True}), ("llama", "float16", {"remat": True})],
)
def test_a_steps_gradient_is_float32s(family, dtype, changes):
    config, tokens = (
        dataclasses.replace(FAMILY_SHAPES[family], kernel="plain", **changes),
        jnp.array(ids(1, 4, 17)),
    )
    batch = dict(tokens=tokens[..., :-1], targets=tokens[..., 1:], weights=jnp.ones((1, 4, 16)))

    def gradient(dtype):
        objective = Objective(dataclasses.replace(config, dtype=dtype))
        found = jax.jit(lambda p: gradients(objective, p, {}, batch | {"rows": jnp.arange(4)[None]}, 0)[0])
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(found(random_params(config)))])

    exact = gradient("float32")
    with pretending("gpu", 9.0):
        error = np.linalg.norm(gradient(dtype) - exact) / np.linalg.norm(exact)
    assert 0 < error < (0.15 if dtype == "bfloat16" else 0.01)


def test_a_tpu_gets_t5s_bias_without_a_gather():
    table, places = normal(8, 3), np.arange(40)[None]
    for causal in (True, False):

        def bias(causal=causal):
            return jax.jit(
                lambda x, p: fl.layers.relative_position_bias(x, p, p, causal=causal, max_distance=20)
            )

        with pretending("tpu"):
            found, program = bias()(table, places), bias().lower(table, places).as_text()
        assert "gather" not in program
        assert_close(found, bias()(table, places), 1e-6)


def test_a_prompt_is_written_without_a_scatter_and_a_recurrence_is_not_rounded():
    config = dataclasses.replace(FAMILY_SHAPES["qwen3.5"], kernel="plain")
    with pretending("tpu"):
        decoder = make_decoder(random_params(config), config, {}, *np.ones((2, config.vocab_size), bool))
        read = jax.jit(lambda decoder, rows: prefill.__wrapped__(decoder, rows, None, 32))
        program = read.lower(decoder, pad_rows([[1, 2], [3]], 16)).as_text()
    assert "dynamic_update_slice" in program and not re.search(
        r"stablehlo.scatter(?s:.*?)-> tensor<2x2x32x8x", program
    )
    wide = [line for line in program.splitlines() if "dot_general" in line and "bf16" not in line]
    assert wide and all("HIGHEST" in line for line in wide)


@pytest.mark.parametrize("slots", [[[4, 0, 5], [5, 2, 3]], [[1], [5]]])
def test_a_tpu_writes_later_tokens_into_the_same_slots(slots):
    old, new = normal(2, 3, 5, 4), normal(2, 3, len(slots[0]), 4, seed=1)
    expected = np.array(old)
    for (row, token), slot in np.ndenumerate(slots):
        expected[row, :, slot : slot + 1] = new[row, :, token : token + 1]
    with pretending("tpu"):
        assert_close(put_in_slots(old, new, jnp.array(slots)), expected, 0)


def test_splash_gets_large_blocks():
    assert [_block_size(n) for n in (100, 600, 1024, 1400, 8192)] == [128, 640, 512, 768, 768]


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_gpus_padded_products_and_their_gradients_are_the_plain_ones(tokens):
    x, table = normal(tokens, 16), normal(21, 16, seed=1)

    def both(product):
        return jax.jit(jax.value_and_grad(lambda x, t: jnp.sin(product(x, t)).sum(), (0, 1)))(x, table)

    with pretending("gpu", 9.0):
        found = both(times_table), both(lambda x, table: matmul(x, table.T))
    assert_close(found, (both(jnp.inner),) * 2)
