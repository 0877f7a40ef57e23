import jax
import numpy as np
import optax
import pytest

from flaxformer_lite.layers import Param
from flaxformer_lite.training.lora import Lora, merge_adapters
from flaxformer_lite.training.optimizers import OptimizerConfig, make_optimizer, rate_factor
from tests.helpers import assert_close, random_params

SPECS = {
    "table": Param((9, 8), ("vocab", "width")),
    "wide": Param((8, 32), ("width", "hidden")),
    "tall": Param((32, 8), ("hidden", "width")),
    "scale": Param((8,), ("width",)),
}


def after_three_steps(optimizer):
    params = random_params(SPECS)
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for seed in (1, 2, 3):
        updates, state = update(random_params(SPECS, seed), state, params)
        params = optax.apply_updates(params, updates)
    return params


def test_adamw_equals_optax_and_spares_vectors():
    config = OptimizerConfig(kind="adamw", learning_rate=0.1, weight_decay=0.3, decay_fraction=0)
    theirs = optax.adamw(0.1, b2=0.99, weight_decay=0.3, mask={name: name != "scale" for name in SPECS})
    assert_close(after_three_steps(make_optimizer(config, 9, SPECS)), after_three_steps(theirs))


def test_muon_equals_the_formula_and_leaves_tables_to_adam():
    config = OptimizerConfig(learning_rate=0.1, adam_learning_rate=0.02, decay_fraction=0)
    ours, adam = (
        after_three_steps(make_optimizer(config, 9, SPECS)),
        after_three_steps(optax.adam(0.02, b2=0.99)),
    )
    assert_close([ours["table"], ours["scale"]], [adam["table"], adam["scale"]])
    for name, gain in (("wide", 2), ("tall", 1)):
        weights, momentum = np.array(random_params(SPECS)[name], np.float64), 0
        for seed in (1, 2, 3):
            gradient = np.array(random_params(SPECS, seed)[name], np.float64)
            momentum = 0.9 * momentum + gradient
            u, s, v = np.linalg.svd(gradient + 0.9 * momentum, full_matrices=False)
            s /= np.linalg.norm(s)
            for _ in range(5):
                s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
            weights -= 0.1 * gain * (u * s) @ v
        assert_close(ours[name], weights)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(), {0: 1, 30: 1, 65: 0.5, 99: 1 / 70}),
        (dict(schedule="cosine", warmup_steps=20, final_fraction=0.1), {0: 0.05, 19: 1, 60: 0.55, 100: 0.1}),
        (dict(schedule="cosine", warmup_steps=100), {49: 0.5, 99: 1}),
        (dict(schedule="inverse_sqrt", warmup_steps=4), {0: 0.25, 3: 1, 15: 0.5}),
    ],
)
def test_schedules(options, expected):
    assert_close(
        rate_factor(OptimizerConfig(**options), 100, list(expected)), np.array(list(expected.values()))
    )


def test_adapters_add_their_scaled_product_to_linear_maps_only():
    base, adapters = random_params(SPECS), random_params(Lora(rank=2).trained(SPECS))
    expected = base | {
        n: base[n] + 3 * np.asarray(adapters[n]["a"]) @ np.asarray(adapters[n]["b"]) for n in ("wide", "tall")
    }
    assert_close(merge_adapters(base, adapters, 6.0), expected)
