"""The mixture of experts. test_transformer.py compares it with the reference, cached and not."""

import jax
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.hardware.layout import Layout, tracing_on
from flaxformer_lite.layers.experts import experts_specs, mix_experts
from flaxformer_lite.layers.kernels.quantized import dequantize, quantize
from flaxformer_lite.training.objective import Objective
from flaxformer_lite.training.step import gradients
from tests import reference
from tests.helpers import assert_close, ids, normal, random_params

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


@pytest.mark.parametrize("int8", [False, True])
def test_devices_share_the_experts_products_and_give_the_formulas_gradients(int8):
    specs = experts_specs(6, 20, 3, gated=True, bias=True)
    params = jax.tree.map(lambda spec: normal(*spec.shape, seed=spec.shape[-1]), specs)
    frozen = {name: quantize(np.asarray(params[name]["kernel"])) for name in ("up", "gate", "down")}
    adapters = {name: (normal(3, x.shape[1], 2), normal(3, 2, x.shape[2])) for name, x in frozen.items()}
    x, chosen, weights = (
        normal(4, 5, 6),
        jax.device_put(ids(4, 10, below=3).reshape(4, 5, 2)),
        normal(4, 5, 2),
    )

    def formula(params, x, chosen, weights, activation):
        def linear(name, h):
            kernels = dequantize(params[name]["kernel"])[chosen]
            return (h[..., None] * kernels).sum(axis=-2) + params[name]["bias"][chosen]

        hidden = jax.nn.silu(linear("gate", x[:, :, None])) * linear("up", x[:, :, None])
        return (weights[..., None] * linear("down", hidden)).sum(axis=2)

    def traced(function):
        def loss(params, adapters, x):
            for name in frozen if int8 else ():
                params = params | {name: params[name] | {"kernel": frozen[name].plus(*adapters[name])}}
            return (function(params, x, chosen, weights, activation="silu") ** 2).mean() / 100

        return jax.jit(jax.value_and_grad(loss, (0, 1, 2))).trace(params, adapters, x)

    layout = Layout.over(jax.devices(), tensor=4)
    x = jax.device_put(x, layout.whole)
    with tracing_on(layout.mesh.abstract_mesh):
        ours = traced(mix_experts)
    assert_close(*(each.lower().compile()(params, adapters, x) for each in (ours, traced(formula))), 1e-3)
    program = ours.lower().compile().as_text()
    assert ("s8[3,6,5]" in program) == int8 and ("f32[3,6,5]" in program) != int8
