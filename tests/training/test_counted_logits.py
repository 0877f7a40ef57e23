import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import flaxformer_lite as fl
from flaxformer_lite.hardware.strategies import Sharded
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.runs.plan import plan_training
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from flaxformer_lite.training.loss import cross_entropy, in_chunks
from flaxformer_lite.training.objective import Objective
from flaxformer_lite.training.step import gradients
from tests.helpers import assert_close, ids, normal, random_params
from tests.training.test_step import DECODER, batch_for, spread


@pytest.mark.parametrize("chunk", [16, 3])
def test_every_count_of_targets_gives_the_formula_and_few_others_are_computed(chunk):
    states, table, targets = normal(2, 16, 4), normal(4, 9, seed=1), ids(2, 16, below=9)

    def loss(states, weights):
        def nats(x, targets):
            return cross_entropy(x @ table, targets, 0.0)[1]

        each = in_chunks(nats, chunk, states, targets, weights=weights)
        return (each * weights).sum(), each

    run, log_p = jax.jit(jax.grad(loss, has_aux=True)), special.log_softmax(states @ table, axis=-1)
    for count in range(33):
        weights = 0.5 * (np.random.default_rng(count).permutation(32) < count).reshape(2, 16)
        gradient, each = run(states, weights)
        assert_close(each * weights, -np.take_along_axis(log_p, targets[..., None], -1)[..., 0] * weights)
        assert_close(gradient, (np.exp(log_p) - np.eye(9)[targets]) @ table.T * weights[..., None])
        assert jnp.count_nonzero(each) <= max(4, 2 * count)


def test_a_mesh_gives_the_same_gradient():
    strategy = Sharded(jax.devices())
    params = spread(strategy, random_params(DECODER), DECODER)
    batch = batch_for(DECODER, strategy.local_rows(11, 1))
    batch["weights"] = batch["weights"] * (batch["targets"] % 4 == 0)

    def gradient(**options):
        objective = Objective(DECODER, **options)
        run = strategy.compile(lambda params, base, batch: gradients(objective, params, base, batch, 0))
        return run(params, {}, strategy.place(batch))

    assert_close(gradient(skips_uncounted=True), gradient(), 2e-5)


class ReadsThePrompt(fl.Task):
    def loss(self, model, batch):
        return jnp.flip(model.log_probs(batch), axis=1)


ANSWERS = [{"prompt": f"What follows the number {n}?", "completion": str(n + 1)} for n in range(40)]
CHOICES = [{"prompt": x["prompt"], "chosen": x["completion"], "rejected": "No."} for x in ANSWERS]


@pytest.mark.parametrize(
    ("case", "skips"),
    [("answers", True), ("choices", True), ("taught", True), ("text", False), ("own", False)],
)
def test_a_built_in_loss_on_few_targets_skips_and_loses_nothing(case, skips, tmp_path, monkeypatch):
    monkeypatch.setattr("flaxformer_lite.runs.plan.LARGE_TABLE", 0)
    config = fl.ModelConfig(vocab_size=258, width=16, heads=2, layers=1, context=128)
    model = fl.Model(random_params(config), config, ByteTokenizer())
    data = {"choices": CHOICES, "text": [{"text": x["prompt"] * 9} for x in ANSWERS]}.get(case, ANSWERS)
    options = {"own": dict(task=ReadsThePrompt), "taught": dict(teacher=model)}.get(case, {})
    plan = plan_training(make_request(files={"data": data}, init=model, **options), RunDirectory(tmp_path))
    assert plan.objective.skips_uncounted == skips
    if skips:
        other = jax.tree.map(lambda x: 0.9 * x, model.params)
        base = other | {"frozen": {"teacher": other}}
        batch = {name: x.reshape(1, -1, *x.shape[3:]) for name, x in plan.first_batch().items()}
        found, whole = (
            jax.jit(functools.partial(gradients, objective))(model.params, base, batch, 0)
            for objective in (plan.objective, dataclasses.replace(plan.objective, skips_uncounted=False))
        )
        assert_close(found, whole, 2e-5)
