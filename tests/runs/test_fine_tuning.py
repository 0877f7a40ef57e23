import json
import shutil

import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.inference.loading import inference_layout, read_base
from flaxformer_lite.layers.parameters import flatten
from flaxformer_lite.model.specs import model_specs
from tests.helpers import assert_close, assert_identical, contents, metrics

FEW = {"train.steps": 20, "train.batch_size": 4, "train.checkpoint_every": 10, "parallel.strategy": "single"}


@pytest.fixture
def new_text(tmp_path):
    (tmp_path / "new.txt").write_text("the moon sees The cat.\n" * 200)
    return tmp_path / "new.txt"


@pytest.mark.slow
def test_lora_trains_adapters_alone_and_stores_the_base_once(run, model, new_text, tmp_path):
    base, out = shutil.copytree(run, tmp_path / "base"), tmp_path / "lora"
    tuned = fl.train(init=base, data=new_text, out=out, overrides=FEW | {"lora.rank": 2}, progress=False)
    losses = [row["valid_loss"] for row in metrics(out) if "valid_loss" in row]
    assert losses[-1] < losses[0] - 0.1
    (tmp_path / "held.txt").write_bytes(new_text.read_bytes()[-460:])
    assert_close(
        [fl.evaluate(each, data=tmp_path / "held.txt")["loss"] for each in (model, tuned)],
        [losses[0], losses[-1]],
    )

    assert_identical(
        read_base(out / "base", model_specs(model.config), inference_layout(model.config, 1)), model.params
    )
    for path, array in flatten(tuned.params).items():
        change = np.atleast_2d(np.asarray(array) - np.asarray(flatten(model.params)[path]))
        assert np.linalg.matrix_rank(change, tol=1e-5) == (2 if path.endswith("kernel") else 0)
    stored = [
        path.name
        for path in (out / "checkpoints/20/arrays").iterdir()
        if path.is_dir() and "metadata" not in path.name
    ]
    assert stored and all(name.endswith((".a", ".b", "count")) for name in stored)

    shutil.rmtree(base)
    before = contents(out / "base")
    fl.train(
        init=base, data=new_text, out=out, overrides=FEW | {"lora.rank": 2, "train.steps": 21}, progress=False
    )
    assert contents(out / "base") == before and metrics(out)[-1]["step"] == 21


@pytest.mark.slow
def test_without_a_sound_checkpoint_it_starts_again_from_its_model(run, new_text, tmp_path):
    out, options = tmp_path / "run", dict(data=new_text, overrides=FEW, progress=False)
    first, rows = fl.train(init=run, out=out, **options), metrics(out)
    for checksums in out.glob("checkpoints/*/checksums.json"):
        checksums.unlink()
    assert_identical(fl.train(init=run, out=out, **options).params, first.params)
    assert metrics(out) == rows
    with pytest.raises(fl.UserError, match="init is"):
        fl.train(init=shutil.copytree(run, tmp_path / run.name), out=out, **options)


def test_only_completions_count(run, model, tmp_path):
    (tmp_path / "a.jsonl").write_text(
        (json.dumps({"prompt": "The cat sees", "completion": " bread"}) + "\n") * 40
    )
    fl.train(
        init=run,
        data=tmp_path / "a.jsonl",
        out=tmp_path / "run",
        overrides=FEW | {"data.overlap": True},
        progress=False,
    )
    prompt, completion = model.tokenizer.encode("The cat sees"), model.tokenizer.source_ids(" bread")
    first, *_, last = metrics(tmp_path / "run")
    assert_close(first["valid_loss"], -model.score([prompt + completion])[0][len(prompt) :].mean())
    assert last["valid_loss"] < first["valid_loss"]


def test_the_shape_cannot_change(run, new_text, tmp_path):
    with pytest.raises(fl.UserError, match=r"model\.width cannot be set with init="):
        fl.train(init=run, data=new_text, out=tmp_path / "run", overrides={"model.width": 64})
