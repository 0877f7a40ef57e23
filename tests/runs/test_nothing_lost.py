"""What was trained is what is saved and exported, or there is a refusal."""

import dataclasses
import errno
import itertools
import shutil
import uuid
from pathlib import Path

import optax
import pytest

import flaxformer_lite as fl
from flaxformer_lite.layers import Param
from flaxformer_lite.storage import buckets
from flaxformer_lite.storage.snapshot import SnapshotWriter
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from tests.helpers import FAMILY_SHAPES, assert_close, assert_identical, contents, random_params, story
from tests.pretrained.test_round_trips import edit, exported
from tests.tasks import test_rewards

LLAMA = FAMILY_SHAPES["llama"]
SHORT = {"train.steps": 2, "train.batch_size": 2, "optimizer.learning_rate": 0.03}
SHORT |= {"parallel.strategy": "single"}
LORA = SHORT | {"lora.rank": 2}
DATA = dict(data=[{"text": story()}], progress=False)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_checkpoint_that_awaits_its_validation_survives_a_failure_at_any_write(
    place, tmp_path, monkeypatch
):
    def failing(completions, trainer_state, **columns):
        assert not (trainer_state.global_step == 2 and is_broken)
        return test_rewards.wanted(completions, **columns)

    def fail_at(number, write):
        def counted(*arguments):
            if "checkpoints/2" in str(arguments) and next(writes) == number:
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(*arguments)

        return counted

    out = tmp_path if place == "disk" else f"memory://{uuid.uuid4().hex}/run"
    is_broken, train = [True], lambda: test_rewards.train(out, {"train.steps": 2}, reward=failing)
    with pytest.raises(fl.UserError, match="saved at step 2"):
        train()
    expected = fl.load(out).params
    is_broken.clear()
    for number in range(2):
        writes = itertools.count()
        with monkeypatch.context() as patch, pytest.raises(fl.UserError, match="checkpoints are whole"):
            patch.setattr(SnapshotWriter, "begin", fail_at(0, None))
            owner, name = (Path, "replace") if place == "disk" else (buckets, "_upload")
            patch.setattr(owner, name, fail_at(number, getattr(owner, name)))
            train()
        assert_identical(fl.load(out, checkpoint=2).params, expected)
    finished = []
    test_rewards.train(out, {"train.steps": 2}, reward=failing, callbacks=[finished.append])
    assert -1 <= finished[-1].metrics["valid_loss"] <= 0
    assert_identical(fl.load(out).params, expected)


class Tagger(fl.Task):
    def specs(self, config):
        return {"head": Param((config.width, 2), ("width", "tags"), std=0.1)}

    def loss(self, model, batch):
        logits = model.states(batch) @ model.own["head"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"] % 2)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [SHORT, LORA], ids=["whole", "lora"])
def test_a_tasks_own_parameters_are_saved_and_trained_on_and_never_dropped_by_an_export(recipe, tmp_path):
    exported(tmp_path / "base")
    tagger = fl.train(recipe, init=tmp_path / "base", task=Tagger, out=tmp_path / "run", **DATA)
    dataclasses.replace(tagger, params=tagger.params).save(tmp_path / "saved")
    assert_identical(fl.load(tmp_path / "saved").task_params, tagger.task_params)

    heads = []
    look = [lambda event: event.kind == "validation" and heads.append(event.model.task_params["head"].copy())]
    fl.train(recipe, init=tmp_path / "saved", task=Tagger, out=tmp_path / "more", callbacks=look, **DATA)
    assert_identical(heads[0], tagger.task_params["head"])

    for format in ("transformers", "peft", "gguf"):
        with pytest.raises(fl.UserError, match=r"parameters of its own \(head\)"):
            fl.export(tmp_path / "run", out=tmp_path / "out", format=format)
    fl.export(dataclasses.replace(tagger, task_params={}), out=tmp_path / "out")
    assert_identical(fl.load(tmp_path / "out").params, tagger.params)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_an_adapter_is_exported_only_on_the_base_that_it_was_trained_on(dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("FLAXFORMER_LITE_CACHE", str(tmp_path / "cache"))  # It knows other tests' bases.

    def refused(run, message):
        with pytest.raises(fl.UserError, match=message):
            fl.export(tmp_path / run, out=tmp_path / "refused", format="peft")
        assert not (tmp_path / "refused").exists()

    base, recipe = exported(tmp_path / "base"), LORA | {"lora.dtype": dtype}
    fl.train(recipe, init=tmp_path / "base", out=tmp_path / "one", **DATA)
    fl.export(tmp_path / "one", out=tmp_path / "first", format="peft")
    fl.train(recipe, init=tmp_path / "first", out=tmp_path / "two", **DATA)
    fl.export(tmp_path / "two", out=tmp_path / "second", format="peft")
    assert_close(
        *(fl.load(tmp_path / name).params for name in ("second", "two")), 0.02 if dtype == "int8" else 1e-5
    )
    shutil.rmtree(tmp_path / "first")
    refused("two", "began from .*first, which an adapter needs")

    (words := tmp_path / "base/tokenizer.json").write_text(words.read_text().replace("<0x41>", "A"))
    refused("one", "has changed since .* tokenizer differs")
    with pytest.raises(fl.UserError, match="has changed since the adapter was made"):
        fl.load(tmp_path / "second")
    edit(tmp_path / "base/config.json", rms_norm_eps=0.5)
    refused("one", r"has changed since .* model\.norm_epsilon differs")
    shutil.rmtree(tmp_path / "base")
    changed = base.params | {"embedding": base.params["embedding"].at[7].multiply(1.1)}
    fl.export(dataclasses.replace(base, params=changed), out=tmp_path / "base")
    refused("one", "has changed since .* embedding differs")
    with pytest.raises(fl.UserError, match="has changed since the adapter was made"):
        fl.load(tmp_path / "second")

    fl.train(recipe, init=tmp_path / "one", out=tmp_path / "three", **DATA)
    refused("three", "which PEFT cannot open")


@pytest.mark.slow
def test_an_adapter_holds_no_path_and_finds_its_base_here_and_on_another_machine(tmp_path, monkeypatch):
    fl.export(fl.Model(random_params(LLAMA), LLAMA, ByteTokenizer()), out=(base := tmp_path / "private/base"))
    tuned = fl.train(LORA, init=base, out=tmp_path / "run", **DATA)
    fl.export(tmp_path / "run", out=(adapter := tmp_path / "shared/adapter"), format="peft")
    assert not any(b"private" in content for content in contents(adapter).values())
    assert_close(fl.load(adapter).params, tuned.params)
    monkeypatch.setenv("FLAXFORMER_LITE_CACHE", str(tmp_path / "another cache"))
    with pytest.raises(fl.UserError, match="Put the model beside the adapter's folder"):
        fl.load(adapter)
    base.rename(adapter.with_name("base"))
    assert_close(fl.load(adapter).params, tuned.params)
