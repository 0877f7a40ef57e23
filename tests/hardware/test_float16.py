"""float16, as `auto` chooses it on a T4."""

import dataclasses
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.runs import loss_scaling
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from flaxformer_lite.training.step import LOSS_SCALE, STEP
from tests.helpers import (
    FAMILY_SHAPES,
    TINY,
    assert_close,
    assert_identical,
    ids,
    metrics,
    pretending,
    random_params,
)


def scale_of(run, step):
    return json.loads((run / f"checkpoints/{step}/progress.json").read_text())["loss_scale"]


@pytest.mark.slow
def test_it_trains_to_float32s_loss_retries_overflows_and_resumes_exactly(text, run, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scaling, "FIRST", 2.0**20)
    monkeypatch.setattr(loss_scaling, "DOUBLE_EVERY", 7)
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    with pretending("gpu", 7.5):
        fl.train(TINY, data=text, out=whole, progress=False)
        fl.train(TINY, data=text, out=broken, callbacks=[lambda e: e.step == 30 and e.stop()], progress=False)
        fl.train(TINY, data=text, out=broken, progress=False)
    assert metrics(whole)[-1]["valid_loss"] == pytest.approx(metrics(run)[-1]["valid_loss"], rel=0.01)
    assert 1 < scale_of(whole, 60) < 2**15 and not any("skipped" in row for row in metrics(whole))
    assert_identical(fl.load(broken).params, fl.load(whole).params)


@pytest.fixture
def huge(model, tmp_path):
    """As in T5, the feed-forward's output is beyond float16, and the next norm undoes that."""
    params = fl.load(model.save(tmp_path / "usual") or tmp_path / "usual").params
    down = params["decoder"]["blocks"]["0"]["feed_forward"]["down"]
    down["kernel"] = down["kernel"] * 3e5
    dataclasses.replace(model, params=params).save(tmp_path / "huge")
    return tmp_path / "huge"


def test_a_loaded_model_computes_in_float16_unless_it_overflows(run, model, huge, caplog):
    with pretending("gpu", 7.5):
        half = fl.load(run, dtype="auto")
        assert half.params["embedding"].dtype == jnp.float16 and "overflow" not in caplog.text
        written = half.generate(["The cat"], max_tokens=9, temperature=0)
        assert fl.load(huge, dtype="auto").config.dtype == "float32" and "overflow float16" in caplog.text
    assert written == model.generate(["The cat"], max_tokens=9, temperature=0)


@pytest.mark.slow
def test_a_run_that_overflows_goes_on_in_float32_and_skips_nothing(huge, text, tmp_path, caplog):
    settings = {"train.steps": 3, "train.batch_size": 4, "parallel.strategy": "single"}
    half, wide = (
        fl.train(
            settings | {"model.dtype": dtype}, init=huge, data=text, out=tmp_path / dtype, progress=False
        )
        for dtype in ("float16", "float32")
    )
    assert caplog.text.count("goes on in float32") == 1 and scale_of(tmp_path / "float16", 3) == 0
    assert_identical(half.params, wide.params)


@pytest.mark.parametrize("family", ["t5", "qwen3.5", "gemma3", "bert"])
def test_a_call_that_overflows_is_done_again_in_float32(family):
    config = FAMILY_SHAPES[family]
    params = random_params(config)
    network = params["decoder" if config.layers else "encoder"]["blocks"]["0"]["feed_forward"]
    for name in ("up", "down"):
        network[name]["kernel"] *= 2000
    params = jax.tree.map(lambda x: x.astype(jnp.float16).astype(jnp.float32), params)
    half, wide = (
        fl.Model(params, dataclasses.replace(config, dtype=x), ByteTokenizer())
        for x in ("float16", "float32")
    )
    given = {"source": ids(1, 4)} if family == "t5" else {}
    assert not jnp.isfinite(fl.forward(params, half.config, ids(1, 4), **given)).all()
    if family == "bert":
        return assert_close(half.embed(["abc"]), wide.embed(["abc"]))
    sources, options = ["de"] if given else None, dict(max_tokens=6, seed=1)
    assert_close(half.score(["abc"], sources=sources), wide.score(["abc"], sources=sources))
    assert half.generate(["abc", "d"], **options) == wide.generate(["abc", "d"], **options)
    assert not given or half.translate(["abc"], max_tokens=4) == wide.translate(["abc"], max_tokens=4)


def test_a_step_is_checked_only_once_the_next_has_started():
    events, done = [], []

    def run(plan, batch):
        step, scale = int(batch[STEP][0]), float(batch[LOSS_SCALE][0])
        events.append(("run", step))
        is_finite = step != 1 or scale <= 256
        done.extend([step] if is_finite and step == len(done) else [])
        return {"step": step, "loss": 1.0, "grad_norm": 1.0 if is_finite else math.inf}

    scaling = loss_scaling.LossScaling(None, None, run, lambda x: events.append(("read", x["step"])) or x)
    results = [scaling.update(step, {"rows": np.zeros(1)}) for step in range(4)]
    scaling.settle()
    assert events[:5] == [("run", 0), ("run", 1), ("read", 0), ("run", 2), ("read", 1)]
    assert done == [0, 1, 2, 3] and scaling.scale == 256 and [x["grad_norm"] for x in results] == [1] * 4
