"""Learning from a teacher, against the formulas in NumPy."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import flaxformer_lite as fl
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from flaxformer_lite.tokenizing.sentencepiece import train_sentencepiece
from tests import reference
from tests.helpers import assert_close, assert_identical, ids, metrics, plan_for, random_params, story
from tests.tasks.test_rewards import CONFIG, chances, latest, policy

TEACHER = fl.ModelConfig(vocab_size=300, width=12, heads=1, layers=1, context=16, mixers=("convolution",))
SHORT = {"train.steps": 2, "train.log_every": 1, "parallel.strategy": "single"}


def teacher(config=TEACHER, tokenizer=None):
    return fl.Model(random_params(config, seed=1), config, tokenizer or ByteTokenizer())


def test_on_given_text_the_gradient_is_that_of_the_formula(tmp_path):
    rows, student = ids(2, 7, below=256), teacher(CONFIG)
    settings = SHORT | {
        "train.steps": 1,
        "train.temperature": 2,
        "train.teacher_weight": 0.7,
        "train.loss_chunk": 4,
    }
    fl.train(
        settings,
        init=student,
        teacher=teacher(),
        data=lambda step: rows,
        optimizer=optax.sgd(1.0),
        out=tmp_path,
    )

    def logits(params, config):
        return np.array([reference.logits(params, config, row[:-1]) for row in rows])

    def losses(params):
        ours, theirs = logits(params, CONFIG), logits(jax.device_get(teacher().params), TEACHER)
        p, q = (reference.log_softmax(x[..., :258] / 2) for x in (theirs, ours))
        plain = -np.take_along_axis(reference.log_softmax(ours), rows[:, 1:, None], -1).mean()
        return np.array([plain, (np.exp(p) * (p - q)).sum(-1).mean()])

    start, logged = jax.tree.map(np.float64, student.params), metrics(tmp_path)[1]
    assert_close(np.array([logged["train_loss"], logged["kl"]]), losses(start))
    gradient = jax.tree.map(lambda a, b: a - np.asarray(b), start, latest(tmp_path))
    up, down = (losses(jax.tree.map(lambda x, g, e=e: x + e * g, start, gradient)) for e in (1e-5, -1e-5))
    assert_close((up - down) @ [0.3, 0.7 * 4] / 2e-5, logged["grad_norm"] ** 2, 1e-3)


@pytest.mark.slow
def test_on_its_own_samples_a_student_comes_to_write_as_its_teacher(tmp_path):
    model = policy()
    wiser = dataclasses.replace(
        model, params=random_params(CONFIG, 1) | {"output_bias": model.params["output_bias"]}
    )
    settings = SHORT | {"train.steps": 150, "train.max_tokens": 2, "optimizer.learning_rate": 0.02}
    settings |= {"data.overlap": True}
    fl.train(settings, init=model, teacher=wiser, data=[{"prompt": "q"}] * 9, out=tmp_path, progress=False)
    assert np.abs(chances(model.params) - chances(wiser.params)).max() > 0.1
    assert_close(chances(latest(tmp_path)), chances(wiser.params), 0.01)


@pytest.mark.slow
def test_a_new_student_takes_an_int8_teachers_tokenizer_and_resumes(run, text, tmp_path):
    settings = SHORT | {
        "model.width": 16,
        "model.layers": 1,
        "train.teacher_dtype": "int8",
        "train.batch_size": 4,
    }

    def stop(event):
        if event.kind == "validation":
            event.stop()

    settings |= {"train.checkpoint_every": 1}
    student = fl.train(settings, teacher=run, data=text, out=tmp_path / "a", progress=False)
    assert student.tokenizer.files == fl.load(run).tokenizer.files and student.config.context == 32
    fl.train(settings, teacher=run, data=text, out=tmp_path / "b", callbacks=[stop], progress=False)
    fl.train(out=tmp_path / "b", overrides=SHORT, progress=False)
    assert_identical(latest(tmp_path / "b"), latest(tmp_path / "a"))


def test_the_teachers_logits_are_never_all_held():
    large = dataclasses.replace(TEACHER, vocab_size=2**17, width=4, context=512)
    settings = {"model": dataclasses.asdict(large), "train.batch_size": 4, "parallel.strategy": "single"}
    program = (
        plan_for(settings | {"train.loss_chunk": 512, "train.microbatches": 1}, teacher=teacher(large))
        .lower()
        .as_text()
    )
    assert (
        f"4x64x{2**17}x" in program and f"4x512x{2**17}x" not in program and f"2048x{2**17}x" not in program
    )


@pytest.mark.parametrize(
    ("data", "task"),
    [
        ([{"prompt": "a", "id": 1}], "on-policy distillation"),
        ([{"messages": [{"role": "user", "content": "a"}]}], "on-policy distillation"),
        ([{"prompt": "a", "completion": "b"}], "completion"),
        ([{"question": "a", "answer": "b"}], "completion"),
        ([{"instruction": "a", "output": "b"}], "chat"),
        ([{"text": "a" * 99}], "language modelling"),
    ],
)
def test_only_prompts_are_sampled_from(data, task):
    found = fl.train({"data.overlap": True}, data=data * 9, teacher=policy(), dry_run=True, progress=False)
    assert found["task"] == task and found["method"]["Teacher"].startswith("<Model") and found["examples"]


def test_a_teacher_that_cannot_teach_is_refused():
    def refused(message, teacher, settings=None, **options):
        options = dict(data=[{"text": story(lines=20)}], init=policy()) | options
        with pytest.raises(fl.UserError, match=message):
            fl.train(
                {"data.overlap": True} | (settings or {}),
                teacher=teacher,
                dry_run=True,
                progress=False,
                **options,
            )

    one, other = (train_sentencepiece([text], 9999, 270) for text in (story(), story().upper()))
    assert one.size == other.size
    refused("vocabularies differ: token", teacher(tokenizer=one), init=teacher(tokenizer=other))
    refused("258 tokens and the teacher 270", teacher(tokenizer=one))
    refused("teacher's context holds 16", teacher(), {"train.sequence_length": 32})
    refused("teacher has an encoder", teacher(dataclasses.replace(TEACHER, encoder_layers=1)))
    refused("for the task preference", teacher(), data=[{"prompt": "a", "chosen": "b", "rejected": "c"}] * 3)
