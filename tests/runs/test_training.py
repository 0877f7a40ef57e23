import json
import math
import shutil
import signal

import jax
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.runs.progress import DivergedError
from flaxformer_lite.runs.trainer import Trainer
from tests import reference
from tests.helpers import TINY, assert_close, assert_identical, contents, metrics, story


def train(text, out, changes=None, **options):
    return fl.train(data=text, out=out, overrides=TINY | (changes or {}), **{"progress": False, **options})


def interrupt_at(step):
    def callback(event):
        if event.kind == "step" and event.step == step:
            signal.raise_signal(signal.SIGINT)

    return [callback]


def test_a_run_learns_logs_and_stands_alone(run, model, tmp_path):
    rows = metrics(run)
    logged = [row for row in rows if "train_loss" in row]
    assert [(row["step"], row["tokens"]) for row in logged] == [
        (step, step * 8 * 32) for step in range(5, 61, 5)
    ]
    assert all(row["grad_norm"] > 0 for row in logged)
    assert [row["step"] for row in rows if "valid_loss" in row] == [20, 40, 60]
    assert rows[-1]["valid_loss"] < math.log(model.config.vocab_size) / 3
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["40", "60"]
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert not any(str(run).encode() in content for content in contents(run).values())
    moved = shutil.copytree(run, tmp_path / "moved [1], 日本")
    assert fl.load(moved).generate(["The"], max_tokens=20, seed=0) == model.generate(
        ["The"], max_tokens=20, seed=0
    )


def test_scores_and_evaluation_equal_the_reference(model, tmp_path):
    text = story(5, lines=9)
    tokens = np.array([model.tokenizer.start_id, *model.tokenizer.encode(text)])
    windows = [tokens[start : start + 33] for start in range(0, len(tokens) - 1, 32)]
    params = jax.device_get(model.params)
    expected = np.concatenate(
        [
            reference.log_softmax(reference.logits(params, model.config, w[:-1]))[range(len(w) - 1), w[1:]]
            for w in windows
        ]
    )
    assert len(windows) > 2
    assert_close(model.score([text, ""]), [expected, np.zeros(0)])
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    loss, bits = -expected.mean(), -expected.sum() / math.log(2) / len(text.encode())
    assert_close(
        fl.evaluate(model, data=tmp_path / "a.txt"),
        dict(loss=loss, perplexity=math.exp(loss), bits_per_byte=bits, tokens=len(expected)),
    )


@pytest.mark.slow
def test_the_logged_validation_loss_is_that_of_the_held_out_text(text, tmp_path):
    folder = tmp_path / "texts"
    folder.mkdir()
    shutil.copy(text, folder)
    (folder / "held.txt").write_text("zqzqzq zqzqzq\n" * 200)
    model = train(folder, tmp_path / "run", {"train.steps": 20}, valid_data=folder / "held.txt")
    assert len(model.tokenizer.encode("zqzqzq")) == 6  # The tokenizer never saw it.
    assert_close(
        metrics(tmp_path / "run")[-1]["valid_loss"], fl.evaluate(model, data=folder / "held.txt")["loss"]
    )


@pytest.mark.slow
def test_an_interrupted_run_saves_and_resumes_bit_for_bit(text, run, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out = tmp_path / "a [1], b/ŕün"
    with pytest.raises(KeyboardInterrupt):
        train(text, "a [1], b/ŕün", callbacks=interrupt_at(26))
    assert (out / "checkpoints/27").is_dir()
    assert_identical(train(text, out).params, model.params)
    assert metrics(out) == metrics(run)


@pytest.mark.slow
def test_more_steps_continue_a_finished_run(text, run, tmp_path, caplog):
    out = shutil.copytree(run, tmp_path / "run")
    train(text, out)
    assert "already trained for 60" in caplog.text and contents(out / "checkpoints") == contents(
        run / "checkpoints"
    )
    fl.train(out=out, overrides={"train.steps": 70}, progress=False)
    assert "follows the new total" in caplog.text
    assert metrics(out)[:-3] == metrics(run) and metrics(out)[-1]["step"] == 70
    assert (
        fl.load(out, checkpoint=70).params["output"] != fl.load(out, checkpoint=60).params["output"]
    ).any()


@pytest.mark.slow
def test_the_best_checkpoint_is_kept_and_loaded(text, tmp_path, monkeypatch):
    losses = iter([3.0, 1.0, 2.0, 4.0, 5.0, 6.0])
    monkeypatch.setattr(Trainer, "validate", lambda *_: {"loss": next(losses)})
    out, changes = tmp_path / "run", {"train.checkpoint_every": 10}
    with pytest.raises(KeyboardInterrupt):
        train(text, out, changes, callbacks=interrupt_at(33))
    best = train(text, out, changes)
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["20", "50", "60"]
    assert_identical(best.params, fl.load(out, checkpoint=20).params)
    assert_identical(fl.load(out, checkpoint="latest").params, fl.load(out, checkpoint=60).params)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.width": 64}, "model.width is 32 there and 64 here"),
        ({"tokenizer.kind": "bytes"}, "tokenizer.kind"),
        ({"train.seed": 1}, "train.seed"),
        ({}, "training text"),
    ],
)
def test_a_different_run_is_refused_and_nothing_changes(text, run, tmp_path, changes, message):
    (tmp_path / "other.txt").write_text(story(1), encoding="utf-8")
    before = contents(run)
    with pytest.raises(fl.UserError, match=message):
        train(text if changes else tmp_path / "other.txt", run, changes)
    assert contents(run) == before


@pytest.mark.parametrize(
    ("content", "changes", "message"),
    [
        (None, {}, "no file"),
        ("", {}, "is empty"),
        ("\n \n", {}, "is empty"),
        ("Too short.", {}, "too short"),
        ("a", {}, "too short"),
        (story(), {"train.stpes": 1}, "Did you mean train.steps"),
        (story(), {"model.heads": 5}, "does not divide"),
        (story(), {"model.vocab_size": 100, "tokenizer.kind": "bytes"}, "tokenizer has 258"),
        (story(), {"model.encoder_layers": 1}, "trains on pairs"),
        (story(), {"lora.rank": 2}, "init="),
        (story(), {"train.batch_size": 2**24}, "train.batch_size is 16,777,216 rows"),
        (story(), {"train.steps": None, "train.epochs": 2**31}, "train.epochs"),
        (story(), {"model.rotary_scaling": [0, 0, 0, 0]}, "rotary_scaling"),
        (story(), {"parallel.strategy": "auto", "parallel.tensor": 3}, "does not divide the 8"),
        (story(), {"model.width": 65536, "model.layers": 99}, "memory.*smaller model"),
        (story(), {"tokenizer.path": "nowhere.model"}, "no file"),
    ],
    ids=lambda value: str(value)[:14],
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, content, changes, message):
    if content is not None:
        (tmp_path / "a.txt").write_text(content, encoding="utf-8")
    with pytest.raises(fl.UserError, match=message):
        train(tmp_path / "a.txt", tmp_path / "run", changes)
    assert not (tmp_path / "run").exists()


def test_an_existing_tokenizer_is_used(text, run, tmp_path):
    (tmp_path / "other.txt").write_text(story(1), encoding="utf-8")
    train(tmp_path / "other.txt", tmp_path / "run", {"tokenizer.path": run / "tokenizer.model"})
    assert (tmp_path / "run/tokenizer.model").read_bytes() == (run / "tokenizer.model").read_bytes()


def test_running_out_of_memory_names_what_helps(text, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: np.ones(2**60, np.uint8))
    with pytest.raises(fl.UserError, match=r"out of memory.*train\.microbatches"):
        train(text, tmp_path / "run")


@pytest.mark.slow
def test_a_run_saved_on_eight_devices_resumes_under_other_strategies(text, run, tmp_path):
    out = tmp_path / "run"
    for strategy, stop in (("fsdp", 7), ("pmap", 13)):
        with pytest.raises(KeyboardInterrupt):
            train(text, out, {"parallel.strategy": strategy}, callbacks=interrupt_at(stop))
    train(text, out)
    assert_close(metrics(out), metrics(run), 2e-3)


def test_utilization_is_logged_on_known_accelerators(text, tmp_path, monkeypatch):
    monkeypatch.setattr("flaxformer_lite.hardware.target.Target.peak_flops", 1e12)
    events = []
    train(text, tmp_path / "run", callbacks=[events.append])
    step = [event for event in events if event.kind == "step"][-1].metrics
    flops = 6 * (12 * 32**2 + 300 * 32) + 12 * 32 * 32
    assert step["utilization"] == pytest.approx(step["tokens_per_second"] * flops / 1e12)
    assert metrics(tmp_path / "run")[-2]["utilization"] == step["utilization"]


def sharp_attention(queries, keys, values, *, scale, **options):
    return fl.layers.dot_product_attention(queries, keys, values, scale=2.0, **options)


@pytest.mark.slow
def test_a_part_is_named_in_a_recipe_but_never_imported_by_loading(text, tmp_path):
    out = tmp_path / "run"
    model = train(
        text, out, {"parts.attention": "tests.runs.test_training:sharp_attention", "train.steps": 20}
    )
    assert json.loads((out / "config.json").read_text())["recipe"]["parts"]["attention"].endswith(
        "sharp_attention"
    )
    with pytest.raises(fl.UserError, match="its own attention"):
        fl.load(out)
    with pytest.raises(fl.UserError, match=r"parts\.attention"):
        train(text, out)
    scores = fl.load(out, parts={"attention": sharp_attention}).score(["The cat"])
    assert_identical(scores, model.score(["The cat"]))
    assert (scores[0] != fl.Model(model.params, model.config, model.tokenizer).score(["The cat"])[0]).any()


@pytest.mark.slow
def test_divergence_stops_the_run_before_any_checkpoint_holds_it(text, tmp_path):
    with pytest.raises(DivergedError, match=r"step \d+.*learning_rate"):
        train(text, tmp_path / "run", {"optimizer": dict(learning_rate=1e30, adam_learning_rate=1e30)})
    assert not list((tmp_path / "run").glob("checkpoints/*"))
    assert train(text, tmp_path / "run").config.width == 32  # Nothing was saved, so it may start again.
