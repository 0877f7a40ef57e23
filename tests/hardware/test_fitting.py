"""A run takes what it needs to fit, or is refused with the setting that would."""

import jax
import pytest

import flaxformer_lite as fl
from flaxformer_lite.runs.placement import check_fits
from flaxformer_lite.runs.trainer import Trainer
from tests.helpers import TINY, assert_close, metrics, plan_for, pretending

T4 = 11_838_000_000
LORA = {"preset": "llama3-8b", "lora.rank": 16, "optimizer.kind": "adamw", "parallel.strategy": "single"}
LORA |= {"train.sequence_length": 512, "train.batch_size": 2}


def checked(settings):
    plan = plan_for(settings)
    check_fits(plan.workload, plan.strategy, plan.spec.train_rows.length, plan.estimated_bytes)
    return plan


def test_a_base_that_exceeds_the_device_is_refused_with_the_dtype_that_fits():
    with pretending("gpu", 7.5, T4):
        with pytest.raises(fl.UserError, match=r"It would fit with lora\.dtype=int4"):
            checked(LORA)
        assert checked(LORA | {"lora.dtype": "int4"}).estimated_bytes < T4
    with pretending("tpu", memory=16_000_000_000), pytest.raises(fl.UserError, match=r"each has 16\.0 GB"):
        checked(LORA | {"train.sequence_length": 8})  # Its 16.1 GB of weights are known exactly.


def test_microbatches_come_first_and_then_recomputing():
    settings = {"preset": "gpt2", "train.batch_size": 8, "parallel.strategy": "single"}
    found = []
    for memory, more in ((80e9, {}), (5e9, {}), (2.6e9, {}), (2.6e9, {"model.remat": False})):
        with pretending("gpu", 7.5, memory):
            plan = plan_for(settings | more)
        found.append((plan.microbatches > 1, plan.objective.config.remat))
        assert not plan.spec.recipe.model.remat
    assert found == [(False, False), (True, False), (True, True), (True, False)]


@pytest.mark.slow
def test_a_first_step_that_runs_out_of_memory_is_tried_again_with_the_same_gradient(
    text, tmp_path, monkeypatch, caplog
):
    settings, update = TINY | {"train.steps": 5, "train.batch_size": 2}, Trainer._update
    fl.train(settings, data=text, out=tmp_path / "roomy", progress=False)

    def only_when_lean(trainer, plan, batch):
        sums = update(trainer, plan, batch)
        if not plan.objective.config.remat:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return sums

    monkeypatch.setattr(Trainer, "_update", only_when_lean)
    fl.train(settings, data=text, out=tmp_path / "tight", progress=False)
    assert "Trying 2 microbatch(es)." in caplog.text and "recomputing activations" in caplog.text
    assert_close(metrics(tmp_path / "tight"), metrics(tmp_path / "roomy"))
