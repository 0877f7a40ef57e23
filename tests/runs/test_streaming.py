"""Training on streams."""

import itertools
import json
import os
import shutil
import socket
import subprocess
import time

import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.storage import remote
from flaxformer_lite.storage.checkpoints import folders
from flaxformer_lite.storage.directory import RunDirectory
from tests.helpers import TINY, assert_close, assert_identical, command, metrics, sets, story
from tests.servers import web_server, write_shards

STEPS = {"train.steps": 120, "train.checkpoint_every": 10, "data.stream": True}


def logged(run):
    return [{name: value for name, value in row.items() if name != "data_wait"} for row in metrics(run)]


def last(run):
    return fl.load(run, checkpoint="latest").params


@pytest.fixture(scope="module")
def shards(once):
    return once("shards", lambda folder: write_shards(folder, 200, count=3))


@pytest.fixture(scope="module")
def unbroken(once, shards):
    def train(out):
        with web_server(shards) as server:
            fl.train(TINY | STEPS, data=f"{server.address}/*.jsonl", out=out, progress=False)

    return once("streamed-run", train)


@pytest.mark.slow
def test_a_run_saves_and_names_the_shard_that_fails_and_then_ends_as_an_unbroken_one(
    shards, unbroken, tmp_path, monkeypatch
):
    monkeypatch.setattr(remote, "WAITS", (0.001,) * 3)
    with web_server(shards) as server:

        def fail_from_now(event):
            server.fault = (lambda *_: 503) if event.step >= 23 else server.fault

        given = dict(data=f"{server.address}/*.jsonl", out=tmp_path, progress=False)
        with pytest.raises(fl.UserError, match=r"/\d+\.jsonl, again and again: status 503.*saved at step"):
            fl.train(TINY | STEPS, callbacks=[fail_from_now], **given)
        assert 23 < int(folders(RunDirectory(tmp_path))[0].name) < 120
        server.fault = lambda *_: None
        fl.train(TINY | STEPS, **given)
    assert_identical(last(tmp_path), last(unbroken))
    assert logged(tmp_path) == logged(unbroken) and 0 <= metrics(tmp_path)[0]["data_wait"] <= 1
    assert logged(unbroken)[-1]["valid_loss"] < 1.5


@pytest.mark.slow
def test_killed_five_times_with_its_cache_wiped_a_run_in_a_bucket_ends_bit_for_bit(
    shards, unbroken, tmp_path
):
    bucket, cache = tmp_path / "bucket", tmp_path / "cache"
    compiled = os.environ["FLAXFORMER_LITE_CACHE"] + "/compiled"
    environment = os.environ | dict(FLAXFORMER_LITE_CACHE=str(cache), JAX_COMPILATION_CACHE_DIR=compiled)
    with web_server(shards) as server:
        arguments = command(
            "train", "--data", f"{server.address}/*.jsonl", "--out", f"file://{bucket}", *sets(TINY | STEPS)
        )
        for step in (20, 30, 50, 70, 90):
            with subprocess.Popen(arguments, env=environment, stderr=subprocess.DEVNULL) as process:
                while not (bucket / f"checkpoints/{step}").exists() and process.poll() is None:
                    time.sleep(0.002)
                time.sleep(step / 2000)  # While a checkpoint goes up, and a little later each time.
                process.kill()
            assert process.returncode == -9
            shutil.rmtree(cache)
        fl.train(TINY | STEPS, data=f"{server.address}/*.jsonl", out=f"file://{bucket}", progress=False)
    assert_identical(last(bucket), last(unbroken))
    assert logged(bucket) == logged(unbroken) and not (bucket / "damaged").exists()


@pytest.mark.slow
def test_two_hosts_without_a_shared_disk_train_as_one_does_and_one_resumes_it(shards, unbroken, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        hosts = (
            TINY
            | STEPS
            | {"parallel.coordinator": f"127.0.0.1:{probe.getsockname()[1]}", "parallel.processes": 2}
        )
    (tmp_path / "stopping.py").write_text(
        "def at_40(event):\n    if event.step == 39:\n        event.stop()\n"
    )
    hosts |= {"parallel.strategy": "fsdp", "parallel.cpu_devices": 1, "train.callback": "stopping:at_40"}
    with web_server(shards) as server:
        data, out = f"{server.address}/*.jsonl", f"file://{tmp_path}/bucket"
        processes = [
            subprocess.Popen(
                command("train", "--data", data, "--out", out, *sets(hosts | {"parallel.process_id": n})),
                cwd=tmp_path, stderr=subprocess.PIPE, text=True,
            )
            for n in (0, 1)
        ]  # fmt: skip
        try:
            logs = [process.communicate(timeout=300)[1] for process in processes]
        finally:
            for process in processes:
                process.kill()
        assert [process.returncode for process in processes] == [0, 0], logs
        newest = folders(RunDirectory(tmp_path / "bucket"))[0]
        marks = json.loads((newest / "progress.json").read_text())["streams"][0]["marks"]
        assert int(newest.name) < 60 and {row for row, *_ in marks} == {int(newest.name) - 1}
        fl.train({"parallel.strategy": "single"}, data=data, out=out, progress=False)
    ours, theirs = (
        [row for row in logged(run) if "train_loss" in row] for run in (tmp_path / "bucket", unbroken)
    )
    assert_close(ours, theirs, 5e-3)


def test_ids_need_their_tokenizer_and_are_scored_without_bytes(run, model, tmp_path):
    for name, seed in dict(train=0, val=1).items():
        np.array([*model.tokenizer.encode(story(seed)), 1], "<u2").tofile(tmp_path / f"{name}.bin")
    settings = {key: value for key, value in TINY.items() if key != "tokenizer.vocab_size"}
    with pytest.raises(fl.UserError, match="holds token ids, and does not say whose"):
        fl.train(settings, data=tmp_path, dry_run=True)
    trained = fl.train(
        settings | {"tokenizer.path": run}, data=tmp_path, out=tmp_path / "run", progress=False
    )
    scores = fl.evaluate(trained, data=tmp_path / "val.bin")
    assert (
        scores["loss"] == pytest.approx(metrics(tmp_path / "run")[-1]["valid_loss"], abs=1e-4)
        and scores["loss"] < 1.5
    )
    assert "bits_per_byte" not in scores and trained.tokenizer.fingerprint == model.tokenizer.fingerprint


@pytest.mark.parametrize("task", ["language modelling", "masked", "spans"])
def test_every_task_on_running_text_takes_an_endless_iterable(task, monkeypatch):
    monkeypatch.setattr("flaxformer_lite.data.readers.in_memory.LONG", 100_000)
    monkeypatch.setattr("flaxformer_lite.data.streams.lanes.CHUNK", 10_000)
    records = ({"text": story(seed, 5), "url": "x"} for seed in itertools.count())
    found = fl.train({"tokenizer.kind": "bytes", "train.steps": 3}, data=records, task=task, dry_run=True)
    training = found["sources"][0]["training"]
    assert training["streamed"] and training["unused_fields"] == ["url"] and len(found["examples"]) == 2
    assert "⟦" in str(found["examples"][0]) and "he " in str(found["examples"][0])
