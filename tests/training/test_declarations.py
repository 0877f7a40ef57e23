"""What a parameter's named axes decide, whatever its rank."""

import jax
import numpy as np

import flaxformer_lite as fl
from flaxformer_lite.layers import Param
from flaxformer_lite.storage.upgrade import with_roles_by_rank
from flaxformer_lite.training.costs import flops_per_token
from flaxformer_lite.training.lora import Lora
from flaxformer_lite.training.optimizers import OptimizerConfig, make_optimizer
from tests.helpers import assert_close, random_params

SPECS = {
    "cube": Param((8, 3, 4), ("width", "heads", "head_dim"), std=1.0),
    "stack": Param((3, 8, 12), ("experts", "width", "hidden"), std=1.0),
    "biases": Param((3, 12), ("experts", "hidden"), std=1.0),
    "flat": Param((8, 12), ("width", "hidden"), std=1.0),
}


def updates(specs, grads, **settings):
    optimizer, params = make_optimizer(OptimizerConfig(**settings), 10, specs), random_params(specs)
    return jax.device_get(jax.jit(optimizer.update)(grads, optimizer.init(params), params)[0])


def test_a_weight_of_three_axes_gets_muon_as_its_matrices_would():
    grads = jax.tree.map(np.array, random_params(SPECS, seed=1))
    grads["cube"], grads["stack"][1] = grads["flat"].reshape(8, 3, 4), grads["flat"]
    found = updates(SPECS, grads)
    assert_close([found["cube"].reshape(8, 12), found["stack"][1]], [found["flat"]] * 2, 1e-6)
    assert_close(found["biases"], -0.01 * np.sign(grads["biases"]), 1e-5)  # Adam's first step.

    as_before = updates(with_roles_by_rank(SPECS), grads)
    assert_close(as_before["cube"], -0.01 * np.sign(grads["cube"]), 1e-5)


def test_it_gets_adapters_flops_and_decay_and_stacked_biases_get_none():
    lora, base = Lora(rank=2), random_params(SPECS)
    merged = lora.merged(random_params(lora.trained(SPECS)), base)
    change = jax.tree.map(lambda new, old: np.asarray(new) - np.asarray(old), merged, base)
    ranks = np.linalg.matrix_rank(np.stack([change["cube"].reshape(8, 12), *change["stack"]]), tol=1e-4)
    assert ranks.tolist() == [2] * 4 and not change["biases"].any()

    config = fl.ModelConfig(vocab_size=9)
    assert flops_per_token(config, SPECS, 4) - flops_per_token(config, {}, 4) == 6 * 5 * 96
    decayed = updates(SPECS, jax.tree.map(np.zeros_like, base), kind="adamw", weight_decay=1.0)
    assert [name for name in SPECS if decayed[name].any()] == ["cube", "stack", "flat"]
