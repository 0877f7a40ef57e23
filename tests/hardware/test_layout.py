import dataclasses
import re

import jax
import pytest

import flaxformer_lite as fl
from flaxformer_lite.hardware.layout import DATA, TENSOR, Layout
from flaxformer_lite.hardware.process import Parallel, start_devices
from flaxformer_lite.hardware.target import current_target, targeting
from flaxformer_lite.layers import Param
from flaxformer_lite.runs.placement import estimated_bytes
from tests.helpers import assert_close, plan_for, pretending


@pytest.mark.parametrize(
    ("shape", "axes", "options", "expected"),
    [
        ((16, 999), ("width", "hidden"), dict(fsdp=True), (DATA, None)),
        ((1024, 16), ("vocab", "width"), dict(fsdp=True), (None, DATA)),
        ((3, 16), ("width", "mine"), dict(fsdp=True), (None, DATA)),
        ((64, 16), ("hidden", "width"), dict(tensor=2), (TENSOR, None)),
        ((4, 16, 64), ("experts", "width", "hidden"), dict(tensor=2, fsdp=True), (None, DATA, TENSOR)),
        ((3,), ("width",), dict(fsdp=True), (None,)),
    ],
)
def test_arrays_are_split_by_the_names_of_their_axes(shape, axes, options, expected):
    assert tuple(Layout.over(jax.devices(), **options).sharding(Param(shape, axes)).spec) == expected


@pytest.mark.parametrize(
    ("platform", "gigabytes", "settings", "strategy", "microbatches"),
    [
        ("tpu", 64, {}, "pmap", 1),
        ("tpu", 5, {}, "pmap", 2),
        ("tpu", 3, {}, "fsdp", 2),
        ("tpu", 64, {"parallel.tensor": 2}, "tensor", 1),
        ("tpu", 1.7, {"parallel.tensor": 2}, "fsdp", 8),
        ("tpu", 64, {"train.microbatches": 99}, "pmap", 8),
        ("cpu", 640, {}, "single", 32),
        ("cpu", 640, {"train.batch_size": 4, "train.sequence_length": 256}, "single", 1),
        ("cpu", 640, {"train.batch_size": 4, "train.sequence_length": 256, "lora.rank": 8}, "single", 4),
        ("cpu", 640, {"model.layers": 1, "model.vocab_size": 512, "train.batch_size": 8}, "pmap", 1),
    ],
)
def test_auto_chooses_the_strategy_and_the_fewest_microbatches(
    platform, gigabytes, settings, strategy, microbatches
):
    with pretending(platform, memory=gigabytes * 10**9):
        plan = plan_for({"preset": "gpt2", "train.batch_size": 64} | settings)
    assert (plan.strategy.name, plan.microbatches) == (strategy, microbatches)
    if microbatches > 1 and "train.microbatches" not in settings and platform != "cpu":
        with pretending(platform):
            fewer = estimated_bytes(
                plan.spec.workload, plan.strategy, plan.spec.train_rows, 64, microbatches // 2
            )
        assert plan.estimated_bytes <= 0.8e9 * gigabytes < fewer


@pytest.mark.parametrize(
    ("platform", "gigabytes", "chunk"), [("gpu", 64, 1024), ("gpu", 5, None), ("cpu", 640, None)]
)
def test_only_an_accelerator_with_room_holds_all_the_logits(platform, gigabytes, chunk):
    with pretending(platform, 9.0 * (platform == "gpu"), gigabytes * 10**9):
        assert plan_for({"preset": "gpt2", "train.batch_size": 64}).objective.loss_chunk == chunk


def test_the_default_batch_leaves_no_device_with_only_padding():
    for context in (1024, 228, 64):
        plan = plan_for({"model.context": context})
        assert (plan.local_rows < plan.batch_size).any(axis=(1, 2)).tolist() == [True] * 8
    assert plan_for({"train.batch_size": 3}).batch_size == 3


@pytest.mark.slow
def test_under_fsdp_no_loop_gathers_rows_and_muon_does_not_communicate():
    settings = {
        "model.width": 32,
        "model.layers": 1,
        "model.context": 64,
        "train.batch_size": 24,
        "train.loss_chunk": 16,
    }
    program = plan_for(settings | {"parallel.strategy": "fsdp"}).lower().compile().as_text()
    collectives = [
        line for line in program.splitlines() if re.search(r" (all-\w+(-all)?|collective-permute)\(", line)
    ]
    assert collectives and not [line for line in collectives if re.search(r"f32\[(4,)?24,|f32\[384,", line)]
    assert not [line for line in collectives if "while/body" in line and "jvp" not in line]


@pytest.mark.parametrize("tensor", [2, None])
def test_sharded_weights_write_and_score_as_one_device_does(run, model, translator_run, translator, tensor):
    def load(folder, whole):
        size = sum(x.nbytes for x in jax.tree.leaves(whole.params))
        with pretending("gpu", 7.5, memory=size * (9 if tensor else 0.5)):
            return fl.load(folder, tensor=tensor, dtype="float32")

    sharded, prompts = load(run, model), ["The cat", "A dog sees the", "My"]
    assert len(sharded.params["decoder"]["blocks"]["0"]["feed_forward"]["up"]["kernel"].devices()) == (
        tensor or 8
    )
    assert sharded.generate(prompts, max_tokens=20, temperature=0) == model.generate(
        prompts, max_tokens=20, temperature=0
    )
    assert_close(sharded.score(prompts[:1]), model.score(prompts[:1]))
    if tensor:
        assert load(translator_run, translator).translate(["un deux"]) == translator.translate(["un deux"])
        with pytest.raises(fl.UserError, match=r"tensor= is 4, which does not divide model\.heads"):
            fl.load(run, tensor=4)


def test_a_pod_that_has_not_joined_is_refused_at_once(text, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(fl.UserError, match=r"one of 4 hosts.*parallel\.distributed=true"):
        fl.train(data=text, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_gpus_that_slurm_gave_and_nobody_uses_get_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    for on_node, warned in ((4, False), (8, True)):
        monkeypatch.setenv("SLURM_GPUS_ON_NODE", str(on_node))
        with targeting(dataclasses.replace(current_target(), platform="gpu")):
            start_devices(Parallel())
        assert ("16 GPUs, and this run uses 8" in caplog.text) == warned == bool(caplog.text)


def test_describe_names_the_devices_and_the_missing_compiler(monkeypatch):
    with pytest.raises(fl.UserError, match=r"v5e-8.*v6e-1.*h100, a100.*t4"):
        fl.describe("gpt2", on="v9")
    monkeypatch.setattr("importlib.metadata.distributions", list)
    for device, extra in (("v6e-256", "tpu"), ("a100x2", "cuda13")):
        with pytest.raises(fl.UserError, match=rf"pip install '\.\[{extra}\]'"):
            fl.describe("gpt2", on=device)


def test_a_run_says_once_that_jax_has_other_devices(text, tmp_path, caplog):
    fl.train(
        {"parallel.cpu_devices": 3, "tokenizer.kind": "bytes"},
        data=text,
        out=tmp_path,
        dry_run=True,
        progress=False,
    )
    assert caplog.text.count("so it cannot have 3") == 1
