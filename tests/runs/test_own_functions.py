"""The user's optimizer, loss, parts, batches and callbacks, through our loop."""

import dataclasses
import functools
import json
import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flaxformer_lite as fl
from flaxformer_lite.layers import Param
from flaxformer_lite.runs.plan import Plan
from tests.helpers import TINY, assert_close, assert_identical, ids, metrics, story

HERE = "tests.runs.test_own_functions"
SHAPE = {"model.vocab_size": 11, "model.width": 16, "model.heads": 2, "model.layers": 1, "model.context": 8}
SHORT = SHAPE | {
    "model.init": "fan_in",
    "train.steps": 4,
    "train.log_every": 1,
    "parallel.strategy": "single",
}


def counting(step):
    return (ids(6, 1, below=11, seed=step) + np.arange(9)) % 11


def z_loss(logits, targets):
    return (
        optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        + 0.1 * jax.nn.logsumexp(logits, -1) ** 2
    )


def gate(params, queries, keys, values, *, x, tap, **options):
    opening = tap("gate", jax.nn.sigmoid(x @ params["kernel"]))
    tap.log("opening", opening.mean(-1))
    tap.add_loss("tightness", 0.5 * jnp.square(opening).sum(-1))
    return (
        fl.layers.dot_product_attention(queries, keys, values, tap=tap, **options)
        * opening.swapaxes(1, 2)[..., None]
    )


GATED = fl.Part(
    gate, lambda c: {"kernel": Param((c.width, c.heads), ("width", "heads"), std=c.ff_width**-0.5)}
)
NOISY = optax.chain(optax.add_noise(1e-4, 0.5, key=0), optax.scale_by_adam(), optax.adagrad(0.05))


def interrupt_after(step):
    return [lambda event: event.kind == "step" and event.step == step and signal.raise_signal(signal.SIGINT)]


@pytest.mark.slow
def test_everything_of_ones_own_equals_a_loop_by_hand_and_resumes_under_other_strategies(tmp_path):
    parts = {"attention": GATED}
    options = dict(data=counting, out=tmp_path, parts=parts, loss=z_loss, optimizer=NOISY, progress=False)
    with pytest.raises(KeyboardInterrupt):
        fl.train(SHORT | {"train.steps": 5}, **options, callbacks=interrupt_after(1))
    with pytest.raises(fl.UserError, match=rf"train\.loss is {HERE}:z_loss there and None here"):
        fl.train(**options | {"loss": None})
    with pytest.raises(KeyboardInterrupt):
        fl.train({"parallel.strategy": "pmap"}, **options, callbacks=interrupt_after(3))
    named = {
        "train.loss": f"{HERE}:z_loss",
        "optimizer.function": f"{HERE}:NOISY",
        "data.function": f"{HERE}:counting",
    }
    named |= {
        "parts.attention": f"{HERE}:GATED",
        "parallel.strategy": "fsdp",
        "parallel.tensor": 2,
        "model.remat": True,
    }
    model = fl.train(named | {"model.scan": True}, out=tmp_path, progress=False)

    def objective(params, rows):
        logits, seen = fl.probe(params, model.config, rows[:, :-1], capture="*.gate", parts=parts)
        opening = seen["decoder.0.attention.gate"]
        tightness = 0.5 * jnp.square(opening).sum(-1).mean()
        return (loss := z_loss(logits, rows[:, 1:]).mean()) + tightness, [loss, tightness, opening.mean()]

    @jax.jit
    def step(params, state, rows):
        grads, logged = jax.grad(objective, has_aux=True)(params, rows)
        updates, state = NOISY.update(grads, state, params)
        return optax.apply_updates(params, updates), state, logged

    params = fl.init(jax.random.key(0), model.config, parts=parts)
    state, names = (
        NOISY.init(params),
        ("own_loss", "decoder.0.attention.tightness", "decoder.0.attention.opening"),
    )
    for number, row in enumerate(row for row in metrics(tmp_path) if "train_loss" in row):
        params, state, logged = step(params, state, counting(number))
        assert_close([row[name] for name in names], logged, 1e-3)
    assert number == 4
    assert_close(model.params, params, 2e-3)


@pytest.mark.slow
def test_an_optimizer_starts_from_its_own_state_and_a_function_gets_the_schedule(tmp_path):
    settings = SHORT | {
        "optimizer.function": "optax:adagrad",
        "optimizer.learning_rate": 0.3,
        "optimizer.decay_fraction": 0,
    }
    named = fl.train(settings, data=counting, out=tmp_path / "a", progress=False)
    options = dict(data=counting, out=tmp_path / "b", progress=False)
    assert_close(fl.train(SHORT, **options, optimizer=optax.adagrad(0.3)).params, named.params, 1e-5)
    with pytest.raises(fl.UserError, match="another optimizer"):
        fl.train({"train.steps": 5}, **options, optimizer=optax.adam(0.3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(loss=lambda logits, targets: logits.mean()), "a loss for each position"),
        (dict(optimizer="lion"), "Optax transformation"),
        (dict(data=lambda step: counting(step) + 5), r"below model\.vocab_size \(11\)"),
        (dict(data=lambda step: {"inputs": counting(step)}), "dict with tokens and targets"),
        (dict(data=lambda step: counting(step)[: 6 - (step == 1)]), "batch of step 1.*one shape"),
        (dict(data=lambda step: ([counting(0)] * 4)[step]), "function for validation"),
    ],
)
def test_a_function_that_breaks_its_contract_is_named(tmp_path, options, message):
    with pytest.raises(fl.UserError, match=message):
        fl.train(SHORT, **dict(data=counting, out=tmp_path, progress=False) | options)


@pytest.mark.slow
def test_a_callback_logs_and_stops_the_run_cleanly(text, run, tmp_path):
    def watch(event):
        if event.kind == "step":
            event.log(double=2 * event.step)
        if event.kind == "validation":
            event.log(size=jnp.abs(event.model.params["embedding"]).mean())
        if event.kind == "validation" and event.step == 40:
            event.stop()

    model = fl.train(data=text, out=tmp_path, overrides=TINY, callbacks=[watch], progress=False)
    assert_identical(model.params, fl.load(run, checkpoint=40).params)
    assert all(row["double"] == 2 * row["step"] for row in metrics(tmp_path) if "train_loss" in row)
    assert metrics(tmp_path)[-1]["step"] == 40
    assert_close(metrics(tmp_path)[-1]["size"], np.abs(model.params["embedding"]).mean())
    assert fl.plot(tmp_path, metric="double", x="tokens").axes[0].lines[0].get_xydata()[1].tolist() == [
        2560,
        20,
    ]

    fl.train(out=tmp_path, overrides=TINY, callbacks=[lambda e: e.step == 42 and e.stop()], progress=False)
    assert [row["step"] for row in metrics(tmp_path)[-2:]] == [43, 43] and "valid_loss" in metrics(tmp_path)[
        -1
    ]


def test_a_signal_during_the_last_validation_is_not_swallowed(text, run, tmp_path):
    def interrupt(event):
        if event.kind == "validation" and event.step == 60:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit) as stopped:
        fl.train(data=text, out=tmp_path, overrides=TINY, callbacks=[interrupt], progress=False)
    assert stopped.value.code == 143 and metrics(tmp_path) == metrics(run)
    assert_identical(fl.load(tmp_path).params, fl.load(run).params)


@pytest.mark.slow
def test_a_new_batch_size_goes_on_where_the_data_was_left(text, run, model, tmp_path, monkeypatch):
    seen, batch = [], Plan.batch
    monkeypatch.setattr(Plan, "batch", lambda *arguments: seen.append(batch(*arguments)) or seen[-1])
    out = shutil.copytree(run, tmp_path / "run")
    fl.train(out=out, overrides=TINY | {"train.batch_size": 4, "train.steps": 62}, progress=False)
    held_in = [{"text": story().encode()[: len(story().encode()) * 9 // 10].decode()}]
    expected = fl.batches(held_in, model.tokenizer, batch_size=8, length=32)(60)
    assert np.concatenate([each["tokens"][0, 0] for each in seen]).tolist() == expected["tokens"].tolist()


def test_epochs_fix_the_steps(text, model, tmp_path):
    events = []
    fl.train(
        TINY | {"train.steps": None, "train.epochs": 1.5},
        data=text,
        out=tmp_path,
        callbacks=[events.append],
        progress=False,
    )
    tokens = len(model.tokenizer.encode(story().encode()[: len(story().encode()) * 9 // 10].decode()))
    assert events[-1].steps == np.ceil(1.5 * np.ceil(tokens / 32) / 8)


@pytest.mark.slow
def test_sources_are_mixed_by_weight_and_each_is_validated(tmp_path, monkeypatch):
    seen, batch = [], Plan.batch
    monkeypatch.setattr(Plan, "batch", lambda *arguments: seen.append(batch(*arguments)) or seen[-1])
    (tmp_path / "letters.txt").write_text("abcd" * 900)
    (tmp_path / "sums.jsonl").write_text((json.dumps({"prompt": "1+1=", "completion": "2"}) + "\n") * 50)
    settings = TINY | {
        "tokenizer.kind": "bytes",
        "train.steps": 10,
        "data.weights": "1,3",
        "data.overlap": True,
    }
    model = fl.train(
        settings,
        data=[tmp_path / "letters.txt", tmp_path / "sums.jsonl"],
        out=tmp_path / "run",
        progress=False,
    )
    assert [int(np.isin(each["targets"][..., 0], list(b"abcd")).sum()) for each in seen] == [2] * 10
    row, sums = metrics(tmp_path / "run")[-1], fl.evaluate(model, data=tmp_path / "sums.jsonl")["loss"]
    assert_close(
        [row["valid_loss.sums"], row["valid_loss"]], [sums, 0.25 * row["valid_loss.letters"] + 0.75 * sums]
    )
    with pytest.raises(fl.UserError, match="one weight for each source"):
        fl.train(settings, data=tmp_path / "letters.txt", out=tmp_path / "other")


@pytest.mark.slow
def test_a_saved_model_opens_everywhere_and_a_model_in_memory_can_be_tuned(model, text, tmp_path):
    before, few = (
        jax.device_get(model.params),
        {"train.steps": 2, "train.batch_size": 4, "parallel.strategy": "single"},
    )
    fl.Model(before, model.config, model.tokenizer).save(saved := tmp_path / "saved")
    assert_identical(fl.load(saved).params, before)
    assert fl.evaluate(saved, data=text) == fl.evaluate(model, data=text) and fl.describe(saved)["parameters"]
    page = fl.inspect(model, "The").html
    assert fl.inspect(saved, "The").html == page.replace("story-run", saved.name)
    tuned = [
        fl.train(few, init=init, data=text, out=tmp_path / name, progress=False)
        for name, init in (("a", saved), ("b", model))
    ]
    assert_identical(tuned[0].params, tuned[1].params)
    assert_identical(model.params, before)
    for wrong, message in (
        (lambda: model.save(saved), "not empty"),
        (lambda: fl.train(data=text, out=saved), "is a saved model"),
        (lambda: fl.train(few, init=tuned[0], data=text, out=tmp_path / "b"), "init is <Model"),
        (lambda: dataclasses.replace(model, params={}).save(tmp_path / "c"), "do not fit"),
    ):
        with pytest.raises(fl.UserError, match=message):
            wrong()


def test_a_missing_part_is_named_so_that_it_imports_and_another_part_warns(model, tmp_path, caplog):
    parts = {"attention": GATED}
    fl.Model(
        fl.init(jax.random.key(0), model.config, parts=parts), model.config, model.tokenizer, parts
    ).save(tmp_path)
    with pytest.raises(fl.UserError, match=f"--part attention={HERE}:GATED"):
        fl.load(tmp_path)
    fl.load(tmp_path, parts=parts)
    assert not caplog.text
    fl.load(
        tmp_path, parts={"attention": fl.Part(functools.partial(z_loss), GATED.specs), "residual": jnp.add}
    )
    assert f"trained with {HERE}:GATED as its attention" in caplog.text and "built-in residual" in caplog.text
