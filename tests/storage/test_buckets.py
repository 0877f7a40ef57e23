"""Runs and models in a bucket. Here that is fsspec's file system in memory; tests/verify has servers."""

import uuid

import fsspec
import pytest

import flaxformer_lite as fl
from flaxformer_lite.storage import buckets, remote
from flaxformer_lite.storage.directory import RunDirectory
from tests.helpers import FAMILY_SHAPES, TINY, assert_identical, metrics, random_params

MEMORY = fsspec.filesystem("memory")


@pytest.fixture
def out(monkeypatch):
    monkeypatch.setattr(remote, "WAITS", (0.001,) * 3)
    return f"memory://{uuid.uuid4().hex}/run"


def steps_in(out):
    return sorted(
        {name.split("/checkpoints/")[1].split("/")[0] for name in MEMORY.find(f"{out}/checkpoints")}
    )


@pytest.mark.slow
def test_a_failed_upload_leaves_earlier_checkpoints_whole_and_another_machine_resumes(
    text, run, out, tmp_path, monkeypatch, caplog
):
    upload = buckets._upload

    def failing(path, address):
        if "/40/" in address and path.name == "checksums.json":
            raise fl.UserError("The bucket is away.")
        upload(path, address)

    with monkeypatch.context() as patch:
        patch.setattr(buckets, "_upload", failing)
        with pytest.raises(fl.UserError, match=r"The bucket is away\. Earlier checkpoints are whole"):
            fl.train(TINY, data=text, out=out, progress=False)
    assert steps_in(out) == [".saving-40", "20", "40"]
    with pytest.raises(fl.UserError, match="no sound checkpoint at step 40; it has 20"):
        fl.load(out, checkpoint=40)
    monkeypatch.setenv("FLAXFORMER_LITE_CACHE", str(tmp_path))
    fl.train(TINY, data=text, out=out, progress=False)
    assert steps_in(out) == ["40", "60"] and MEMORY.exists(f"{out}/loss.png")
    assert RunDirectory(out).read_metrics() == metrics(run) and "damaged" not in caplog.text
    assert_identical(fl.load(out).params, fl.load(run).params)
    assert not list(RunDirectory(out).checkpoints.glob("40/arrays"))  # Only what is read is fetched.


def test_a_damaged_checkpoint_is_passed_over_and_then_set_aside(text, run, out, caplog):
    MEMORY.put(str(run), out, recursive=True)
    victim = max(MEMORY.find(f"{out}/checkpoints/60/arrays"), key=MEMORY.size)
    MEMORY.pipe(victim, b"\0" * MEMORY.size(victim))
    assert_identical(fl.load(out).params, fl.load(run, checkpoint=40).params)
    assert "step 60 is damaged" in caplog.text
    assert_identical(fl.train(TINY, data=text, out=out, progress=False).params, fl.load(run).params)
    assert MEMORY.exists(f"{out}/damaged/60/progress.json") and steps_in(out) == ["40", "60"]


def test_the_earlier_of_two_trainers_stops_before_it_writes(text, out):
    def take_over(event):
        if event.step == 5:
            buckets.Bucket(out, "another").claim()

    with pytest.raises(fl.UserError, match="Another process has begun to train"):
        fl.train(TINY, data=text, out=out, callbacks=[take_over], progress=False)
    assert not MEMORY.exists(f"{out}/checkpoints")


def test_exports_saved_models_and_plots_go_there_and_nothing_is_overwritten(model, run, text, out):
    ours = fl.Model(random_params(config := FAMILY_SHAPES["llama"]), config, model.tokenizer)
    for name, write in dict(saved=ours.save, exported=lambda to: fl.export(ours, out=to)).items():
        write(f"{out}/{name}")
        assert_identical(fl.load(f"{out}/{name}").params, ours.params)
        with pytest.raises(fl.UserError, match="is not empty"):
            write(f"{out}/{name}")
    fl.export(ours, out=f"{out}/a.gguf", format="gguf")
    assert MEMORY.cat(f"{out}/a.gguf").startswith(b"GGUF") and b"-m a.gguf" in MEMORY.cat(
        f"{out}/a.README.md"
    )
    with pytest.raises(fl.UserError, match=r"a\.gguf exists"):
        fl.export(ours, out=f"{out}/a.gguf", format="gguf")
    MEMORY.pipe(f"{out}/b.README.md", b"Mine.")
    with pytest.raises(fl.UserError, match="would replace"):
        fl.export(ours, out=f"{out}/b.gguf", format="gguf")
    fl.plot(run, out=f"{out}/a.png")
    assert MEMORY.cat(f"{out}/a.png").startswith(b"\x89PNG")
    with pytest.raises(fl.UserError, match="holds other files"):
        fl.train(TINY, data=text, out=out)
    with pytest.raises(fl.UserError, match="There is nothing in"):
        fl.load(f"{out}/absent")


@pytest.mark.slow
def test_lora_keeps_its_base_there(run, text, out, tmp_path, monkeypatch):
    settings = {"lora.rank": 2, "train.steps": 2, "parallel.strategy": "single"}
    fl.train(settings, init=run, data=text, out=out, progress=False)
    monkeypatch.setenv("FLAXFORMER_LITE_CACHE", str(tmp_path))
    longer = fl.train({"train.steps": 4}, branch=f"{out}@2", out=f"{out}-longer", progress=False)
    assert_identical(fl.load(f"{out}-longer").params, longer.params)
