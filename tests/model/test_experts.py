"""The mixture of experts. test_transformer.py compares it with the reference, cached and not."""

import jax
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.training.objective import Objective
from flaxformer_lite.training.step import gradients
from tests import reference
from tests.helpers import assert_close, ids, random_params

SHAPE = dict(vocab_size=23, width=16, heads=2, layers=1, context=12, ff_width=24, experts=4)


def test_no_token_is_dropped_when_all_choose_one_expert():
    config = fl.ModelConfig(**SHAPE, experts_per_token=1)
    params, tokens = jax.tree.map(np.array, random_params(config)), ids(1, 12)
    params["decoder"]["blocks"]["0"]["feed_forward"]["router"]["kernel"][:] = 0
    assert_close(fl.forward(params, config, tokens)[0], reference.logits(params, config, tokens[0]))


def test_the_load_and_the_balancing_loss_count_real_tokens_only():
    config, real = fl.ModelConfig(**SHAPE, balance_weight=0.5), np.arange(12)[None] < 7
    params, tokens = random_params(config), ids(1, 12)
    batch = dict(tokens=tokens, targets=tokens, segments=1 * real, weights=1.0 * real, rows=np.arange(1))
    stacked = jax.device_put({name: array[None] for name, array in batch.items()})
    _, sums = jax.jit(lambda p: gradients(Objective(config), p, {}, stacked, 0))(params)

    (chances,) = fl.probe(params, config, tokens[:, :7], capture="*.router")[1].values()
    load = np.bincount(np.argsort(chances[0])[:, -2:].ravel(), minlength=4) / 14
    assert_close(sums["decoder.0.feed_forward.load"] / 7, load)
    assert_close(sums["decoder.0.feed_forward.balance"] / 7, 0.5 * 4 * load @ np.mean(chances[0], axis=0))


def test_describe_counts_active_and_total_parameters(tmp_path):
    (recipe := tmp_path / "a.toml").write_text("".join(f"model.{k} = {v}\n" for k, v in SHAPE.items()))
    sparse, dense = (fl.describe(recipe, overrides={"model.experts": n}) for n in (4, 0))
    network, router = 2 * 16 * 24, 16 * 4
    assert sparse["parameters"] == dense["parameters"] + 3 * network + router
    assert sparse["active_parameters"] == dense["parameters"] + network + router
    assert sparse["flops_per_token"] == dense["flops_per_token"] + 6 * (network + router)
    with pytest.raises(fl.UserError, match="experts_per_token"):
        fl.describe(recipe, overrides={"model.experts_per_token": 5})
