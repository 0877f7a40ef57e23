"""Learning from rewards, checked on a policy that is small enough to enumerate."""

import asyncio
import concurrent.futures
import itertools
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flaxformer_lite as fl
from flaxformer_lite.recipes.completing import complete
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.recipes.resolving import resolve
from flaxformer_lite.runs.plan import plan_training
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.tasks.answers import is_right, needs_math_verify
from flaxformer_lite.tasks.facts import Step
from flaxformer_lite.tokenizing.chat import render, with_template
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from tests import reference
from tests.helpers import assert_close, assert_identical, metrics, random_params, sets
from tests.inference.test_talking import dictate, talker

CONFIG = fl.ModelConfig(vocab_size=260, width=8, heads=2, layers=1, context=64, ff_width=8, output_bias=True)
A, B, END = 97, 98, 256
REPLIES = [(END,), *itertools.product((A, B), (A, B, END))]
"""All that the policy can write in two tokens."""
SHORT = {"train.steps": 4, "train.max_tokens": 2, "train.log_every": 1, "train.checkpoint_every": 2}
SHORT |= {"train.batch_size": 8, "train.group_size": 4, "optimizer.learning_rate": 0.01}
SHORT |= {"parallel.strategy": "single"}
PROMPTS = [{"prompt": f"{n}:", "Wanted": {"text": "ab"[n % 2]}} for n in range(12)]


def policy():
    """It writes only a, b and the end token, and would like to write padding, which it may not."""
    params = random_params(CONFIG)
    params["output_bias"] = jnp.full(260, -40.0).at[jnp.array([A, B, END, 257, 259])].set(0)
    return fl.Model(params, CONFIG, with_template(ByteTokenizer()))


def worth(text):
    return {"ab": 1.0, "a": 0.5, "ba": -0.5}.get(text, 0.0)


def by_text(completions, **_):
    return list(map(worth, completions))


def wanted(completions, **columns):
    return [float(text.startswith(w["text"])) for text, w in zip(completions, columns["Wanted"], strict=True)]


WORTH = np.array([worth(ByteTokenizer().decode(reply)) for reply in REPLIES])


def chances(params, temperature=1.0):
    """Of each reply to the prompt "q"."""
    logits = fl.forward(params, CONFIG, np.array([[END, ord("q"), first] for first in (A, B)]))
    steps = jax.nn.softmax(logits[:, 1:, jnp.array([A, B, END])] / temperature)
    return jnp.append(steps[0, 0, 2], (steps[0, 0, :2, None] * steps[:, 1]).ravel())


def train(out, settings=(), **options):
    options = dict(data=PROMPTS, reward=wanted, init=policy()) | options
    return fl.train(SHORT | dict(settings), out=out, progress=False, **options)


def latest(out):
    return fl.load(out, checkpoint="latest").params


def test_samples_follow_the_model_and_have_its_log_probabilities():
    model = policy()
    (samples,) = model.sample(["q"], n=2000, max_tokens=2, temperature=0.7, seed=0)
    shares = np.array([sum(tuple(s.ids) == reply for s in samples) for reply in REPLIES]) / 2000
    assert_close(shares, np.asarray(chances(model.params, 0.7)), 0.03)
    for sample in {tuple(sample.ids): sample for sample in samples}.values():
        logits = reference.logits(jax.device_get(model.params), CONFIG, [END, ord("q"), *sample.ids[:-1]])[1:]
        expected = reference.log_softmax(logits / 0.7)[range(len(sample.ids)), sample.ids]
        assert_close(sample.log_probs, expected)
        assert (sample.text, sample.finished) == (model.tokenizer.decode(sample.ids), END in sample.ids)


@pytest.mark.slow
@pytest.mark.parametrize("kl", [0.0, 0.3])
def test_the_mean_sampled_gradient_is_the_exact_one(kl, tmp_path):
    """A first step moves the policy away from its reference, and the others only add up their gradients."""

    def update(gradient, state, params=None):
        step, total = state
        total = jax.tree.map(lambda t, g: t + (step > 0) * g, total, gradient)
        moved = jax.tree.map(lambda g, t: -5 * g * (step == 0) - t / 40 * (step == 40), gradient, total)
        return moved, (step + 1, total)

    optimizer = optax.GradientTransformation(lambda p: (jnp.zeros(()), optax.tree.zeros_like(p)), update)
    settings = {"train.max_tokens": 2, "train.batch_size": 1024, "train.group_size": 2, "train.kl": kl}
    settings |= {"data.overlap": True}
    settings |= {"train.temperature": 1.5, "train.checkpoint_every": 40, "parallel.strategy": "single"}
    fl.train(
        settings | {"train.steps": 41}, data=[{"prompt": "q"}] * 40, reward=by_text, init=policy(),
        out=tmp_path, optimizer=optimizer, progress=False,
    )  # fmt: skip
    before, start = fl.load(tmp_path, checkpoint=40).params, chances(policy().params, 1.5)

    def objective(params):
        now = chances(params, 1.5)
        return now @ (WORTH - kl * jnp.log(now / start))

    exact, sampled = jax.jit(jax.grad(objective))(before), optax.tree.sub(latest(tmp_path), before)
    assert optax.tree.norm(optax.tree.sub(sampled, exact)) < 0.05 * optax.tree.norm(exact)


@pytest.mark.slow
def test_with_kl_it_reaches_the_reference_tilted_by_the_reward(tmp_path):
    settings = {"train.steps": 300, "train.batch_size": 64, "train.kl": 0.5, "optimizer.weight_decay": 0}
    settings |= {"train.checkpoint_every": 300, "data.overlap": True}
    train(tmp_path, settings, data=[{"prompt": "q"}] * 9, reward=by_text)
    tilted = chances(policy().params) * np.exp(WORTH / 0.5)
    assert_close(chances(latest(tmp_path)), tilted / tilted.sum(), 0.005)


@pytest.mark.slow
def test_every_strategy_gives_one_gradient_and_nothing_compiles_again(tmp_path):
    compiled = []

    def count(name, *_, **__):
        compiled.extend([name] * name.endswith("jaxpr_to_mlir_module_duration"))

    def run(name, **more):
        counts = {}
        settings = {key: value for key, value in SHORT.items() if "learning" not in key} | {"train.kl": 0.1}
        fl.train(
            settings | {"lora.rank": 2, "train.steps": 6} | more, data=PROMPTS, reward=wanted, init=policy(),
            callbacks=[lambda event: counts.update({(event.kind, event.step): len(compiled)})],
            optimizer=optax.sgd(0.1), out=tmp_path / name, progress=False,
        )  # fmt: skip
        # The first save, at step 2, may compile too.
        assert counts["start", 0] < counts["step", 3] == counts["validation", 6]
        return latest(tmp_path / name)

    jax.monitoring.register_event_duration_secs_listener(count)
    expected = run("one")
    assert optax.tree.norm(optax.tree.sub(expected, policy().params)) > 0.01
    assert_close(run("pmap", **{"parallel.strategy": "pmap"}), expected)
    assert_close(
        run("mesh", **{"parallel.strategy": "fsdp", "parallel.tensor": 2, "train.microbatches": 2}), expected
    )


@pytest.mark.slow
@pytest.mark.parametrize("at", [3, 4])
def test_a_failing_reward_is_named_and_the_saved_run_resumes_bit_for_bit(at, once, tmp_path):
    """After 3 updates it fails in a step, and after 4 in the last validation."""

    def failing(prompts, completions, trainer_state, **columns):
        if trainer_state.global_step == at and is_broken:
            raise ZeroDivisionError("oh")
        return wanted(completions, **columns)

    whole, is_broken = once("rewarded", train), [True]
    with pytest.raises(fl.UserError, match=rf"failing raised Zero.*prompt '\d+:'.*saved at step {at}"):
        train(tmp_path, reward=failing)
    is_broken.clear()
    train(tmp_path, reward=failing)
    assert_identical(latest(tmp_path), latest(whole))
    assert metrics(tmp_path) == metrics(whole)
    assert fl.describe(tmp_path)["parameters"] == fl.describe(whole)["parameters"] > 0
    with pytest.raises(fl.UserError, match="did not keep the model that it started from"):
        train(tmp_path, {"train.steps": 5, "train.kl": 0.1}, reward=failing)
    rewards = {
        row["step"]: row["valid_reward"] for row in metrics(whole) if row["step"] and "valid_reward" in row
    }
    best = max((4, 2), key=rewards.get)
    assert_identical(fl.load(tmp_path).params, fl.load(whole, checkpoint=best).params)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda prompts: [np.inf if p == "3:" else 1 for p in prompts], "returned inf for the prompt '3:'"),
        (lambda prompts: [None] * len(prompts), "None or NaN for every reply"),
        (
            lambda prompts: [1 / (p != "5:") for p in prompts],
            "raised ZeroDivisionError .* for the prompt '5:'",
        ),
        (lambda prompts: [1], "returned 1 values, .* each of the 96 completions.*'0:'"),
        (lambda prompts: 0.5, "returned 0.5, and must return a list"),
        (lambda prompts: ["1"] * len(prompts), "returned '1' for the prompt"),
        (lambda prompts, solution: [], "takes 'solution', and data= has no such field"),
        ("answer", "name the field of answers as answer=FIELD"),
        ("anser", "There is no reward 'anser'"),
    ],
)
def test_a_reward_that_breaks_its_contract_is_named(reward, message):
    with pytest.raises(fl.UserError, match=message):
        fl.evaluate(policy(), data=PROMPTS, reward=reward, overrides={"train.max_tokens": 2})


def test_several_rewards_get_what_trl_gives_and_pass_at_k_counts_subsets():
    seen = {}

    async def first(prompts, completions, completion_ids, log_metric, **columns):
        seen.update(prompts=prompts, completions=completions, ids=completion_ids, **columns)
        log_metric("constant", 7)
        return [float(c[0]["content"][:1] == "a") for c in completions]

    def second(level):
        return [None if each == 0 else 2.0 for each in level]

    talk = [[{"role": "user", "content": f"{n}"}] for n in range(2)]
    data = [{"prompt": messages, "level": n} for n, messages in enumerate(talk)]
    settings = {"train.max_tokens": 2, "train.group_size": 4, "train.reward_weights": [1, 0.25]}
    found = fl.evaluate(policy(), data=data, reward=[first, second], overrides=settings)
    assert seen["prompts"] == [talk[0]] * 4 + [talk[1]] * 4 and seen["level"] == [0] * 4 + [1] * 4
    assert seen["completions"] == [
        [{"role": "assistant", "content": ByteTokenizer().decode(ids)}] for ids in seen["ids"]
    ]
    passed = np.array([ids[0] == A for ids in seen["ids"]]).reshape(2, 4)
    pairs = np.mean([any(two) for row in passed for two in itertools.combinations(row, 2)])
    assert 0 < passed.mean() < pairs
    assert_close(
        [found[name] for name in ("pass@1", "pass@2", "reward")], [passed.mean(), pairs, passed.mean() + 0.25]
    )
    assert (found["reward.second"], found["reward.constant"]) == (2, 7)


@pytest.mark.parametrize(
    ("reply", "expected", "is_it"),
    [
        ("2 + 3 = 5, so she has $1,234.50.", "She adds 2 and 3.\n#### 1234.5", True),
        ("#### 18 eggs", 18, True),
        ("#### 18 or 20", 18, False),
        ("#### Step 1: add\nThe answer is 7.", 7, True),
        ("\\boxed{\\frac{1}{2}}", 0.5, True),
        ("\\boxed{\\frac{1}{2}}", 1, False),
        ("\\boxed{2\\pi}", 2, False),
        ("\\boxed{\\$1{,}000}", 1000, True),
        ("<answer>3+4=7</answer>", 7, True),
        ("\\boxed{\\text{B}}", "B", True),
        ("0.00001", 1e-5, True),
        ("It is \\boxed{-4}, not 5", "-4", True),
        ("10-4", "-4", False),
        ("1, 2, 3", "3", True),
        ("5 or 6", "5", False),
        ("a half: 1/2", 0.5, True),
        ("It is .5", ".50", True),
        ("I think.\nThe answer is: **Paris**.", "paris", True),
        ("Paris, or Rome", "Paris", False),
        ("<answer> Rome </answer> and so on", "Rome", True),
        ("", "0", False),
        ("\\boxed{3 \\frac{2}{7}}", "3\\frac{2}{7}", True),
        ("\\boxed{1\\frac{1}{2}}", "1.5", True),
        ("\\boxed{1\\frac{1}{2}}", "5.5", False),
        ("\\boxed{\\frac{32}{7}}", "3\\frac{2}{7}", False),
        ("\\boxed{35}", "35^\\circ", True),
        ("\\boxed{35^\\circ}", "35", True),
        ("\\boxed{64}", "64\\text{ square units}", True),
        ("\\boxed{(1,2)}", "(1, 2)", True),
        ("\\boxed{5x}", "5", False),
        ("\\boxed{x<5}", "5", False),
        ("<think>perhaps \\boxed{5}</think>The answer is 7.", "7", True),
        ("2.5e3", "3", False),
        ("2.5e3", "2500", True),
        ("10^3", "3", False),
        ("1 000", "1000", True),
        ("–5", "5", False),
        ("–5", "-5", True),
        ("\\boxed{4\\ \\text{apples}}", "4", True),
        ("0.00001", "1e-05", True),
        ("red\ngreen", "red\ngreen", True),
        ("<think>It may be 7", "7", False),
        ("<|channel>thought\n\\boxed{5}<channel|>7", "7", True),
        ("It is 5x", "5", False),
        ("It is 5cm, or so.", "5", True),
        ("So it is 2\\sqrt{2}.", "2", False),
        ("So it is \\sqrt{8}.", "2\\sqrt2", True),
        ("She needs $\\frac{3}{4}$ of a cup.", "0.75", True),
        ("The point is (1, 2).", "(1,2)", True),
        ("\\boxed{1 + x}", "x+1", True),
        ("\\boxed{\\frac{\\sqrt{2^{2^{1}}}}{4}}", "0.5", True),
        ("\\boxed{50\\%}", "50%", True),
        ('{"answer": 7}', "7", True),
        ("=> <b>7</b>", "7", True),
        ("\\boxed{C}", "\\text{(C)}", True),
        ("\\boxed{ab+c}", "c+ab", True),
        ("eat", "tea", False),
        ("3, 2, 1", "1,2,3", False),
        ("1, 2, 3", "1,2,3", True),
        ("2:30", "1:15", False),
    ],
)
def test_the_final_answer(reply, expected, is_it):
    assert is_right(reply, expected) == is_it


def test_formulas_are_compared_in_any_thread():
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(is_right, ["\\boxed{2^5}", "\\boxed{2^6}"], [32, 32])) == [True, False]


def test_without_math_verify_formulas_are_refused_and_plain_answers_are_not(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "math_verify", None)

    def data(answer):
        return [{"prompt": f"{n}", "answer": answer} for n in range(4)]

    for plain in ("1e-05", "$1,000", "Route 66", "(B)", "2024-01-05", "well-known", "\\text{Al}", "C++"):
        assert not needs_math_verify(plain)
    with pytest.raises(fl.UserError, match=r"is the formula.*extra 'math'"):
        train(tmp_path, data=data("\\frac{1}{2}"), reward="answer", dry_run=True)
    assert is_right("\\boxed{\\frac{1}{2}}", 0.5) is None and is_right("\\boxed{\\$1{,}000}", 1000)
    dictate(monkeypatch, [*b"\\boxed{2^3}", END])
    with pytest.raises(fl.UserError, match=r"A reply gives its answer as a formula.*extra 'math'"):
        fl.evaluate(policy(), data=data(8), reward="answer")


def test_a_reply_that_stops_within_its_reasoning_has_no_answer(monkeypatch):
    for text, expected in ((b"7", 0), (b"5</think>7", 1)):
        dictate(monkeypatch, [*text, END])
        data = [{"question": "q", "answer": 7}]
        assert fl.evaluate(talker("opens a thought"), data=data, reward="answer")["reward"] == expected


@pytest.mark.parametrize("missing", [None, float("nan")])
def test_a_reply_that_nothing_scores_is_left_out_of_its_group(missing, monkeypatch):
    dictate(monkeypatch, [A, END])
    request = make_request(
        SHORT, files={"data": PROMPTS}, init=policy(), reward=lambda: [-1, -2, -3, missing]
    )
    spec = complete(resolve(request))
    rows = spec.train_rows.take(np.arange(4)) | {"rows": np.arange(4)}
    batch = spec.task.batch(rows, Step(0, 0, True, make_model=lambda _: policy()))
    assert batch["_advantages"].tolist() == [-1 + 2.5, -2 + 2, -3 + 1.5, 0]
    assert batch["weights"].ravel().tolist() == [1, 1, 1, 0]


SEMAPHORE = asyncio.Semaphore(1)


def test_an_asynchronous_reward_keeps_its_event_loop(monkeypatch):
    async def one():
        async with SEMAPHORE:  # It joins a loop only when someone has to wait.
            return await asyncio.sleep(0, 1.0)

    async def reward(completions):
        return await asyncio.gather(*(one() for _ in completions))

    dictate(monkeypatch, [A, END])
    assert [fl.evaluate(policy(), data=PROMPTS, reward=reward)["reward"] for _ in range(3)] == [1] * 3


def test_a_tables_column_of_numbers_reaches_a_reward_as_from_json(tmp_path, monkeypatch):
    (table := tmp_path / "a.csv").write_text("prompt,Count,share,code\n1,2,0.5,007\n2,-3,,12\n")
    seen = {}
    dictate(monkeypatch, [A, END])
    fl.evaluate(
        policy(), data=table, reward=lambda **given: seen.update(given) or [0] * len(given["prompts"])
    )
    found = [seen[name][::8] for name in ("prompts", "Count", "share", "code")]
    assert found == [["1", "2"], [2, -3], [0.5, None], ["007", "12"]]


@pytest.mark.slow
def test_the_command_shows_the_reward_and_warns_when_nothing_can_be_learnt(tmp_path, invoke, capsys):
    policy().save(start := tmp_path / "start")
    (table := tmp_path / "sums.csv").write_text(
        "ID;Question;Answer\n" + "".join(f"{n};{n}+1?;{n + 1}\n" for n in range(9))
    )
    words = [
        "train",
        "--init",
        start,
        "--data",
        table,
        "--reward",
        "answer",
        "--out",
        tmp_path / "run",
        *sets(SHORT),
    ]
    found = json.loads(invoke(*words, "--dry-run", "--json"))
    text = found["examples"][0]["tokens"]
    question = [{"role": "user", "content": text["text"].partition("?")[0][-3:] + "?"}]
    assert text["ids"] == render(policy().tokenizer, question, reply=True)
    assert found["sources"][0]["training"]["unused_fields"] == ["id"]
    assert "Validation reward 0.0000" in invoke(*words)
    assert {"reward", "reply_tokens", "cut_off", "tied"} <= metrics(tmp_path / "run")[1].keys()
    assert json.loads(invoke("evaluate", tmp_path / "run", "--data", table, "--json"))["pass@4"] == 0
    fl.train(out=tmp_path / "run", overrides=SHORT | {"train.steps": 5})
    shown = capsys.readouterr().err
    assert "In step 5, every group tied" in shown
    assert "validation reward 0.0000 (" in shown and "% cut off" in shown and "[reward 0]" in shown


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, dict(init=None), "needs init"),
        ({}, dict(task="chat"), "has no use for reward"),
        ({}, dict(task="reward", reward=None), "needs reward"),
        ({}, dict(teacher="x"), "each bring a loss"),
        ({"train.batch_size": 6}, {}, "multiple of train.group_size"),
        ({"train.max_tokens": 64}, {}, "Every prompt in data= is too long"),
        ({"train.reward_weights": [1, 2]}, {}, "2 number.* 1 reward"),
        ({"train.teacher_weight": 0.3}, {}, "has no effect on the task reward"),
        (
            {},
            dict(data=[{"prompt": a, "answer": ""} for a in "abc"], reward="answer"),
            "the answer to '.' is ''",
        ),
        ({}, dict(data=[{"a": "b"}] * 3), "no field of prompts"),
    ],
)
def test_what_cannot_work_is_refused(settings, options, message, tmp_path):
    with pytest.raises(fl.UserError, match=message):
        train(tmp_path, settings, dry_run=True, **options)


def test_a_system_prompt_leaves_a_text_a_text():
    data = [{"prompt": "a", "system": "s"}, {"prompt": "b", "system": ""}]

    def are_texts(prompts, completions):
        return [float(isinstance(p + c, str)) for p, c in zip(prompts, completions, strict=True)]

    assert (
        fl.evaluate(policy(), data=data, reward=are_texts, overrides={"train.max_tokens": 2})["reward"] == 1
    )


def test_mixed_sources_keep_their_groups_whole(tmp_path):
    (lines := tmp_path / "a.txt").write_text("x\n\nyy\nzzz\n")
    settings = SHORT | {"data.weights": [1, 1], "train.batch_size": 16}
    request = make_request(settings, files={"data": [PROMPTS, lines]}, init=policy(), reward=by_text)
    groups = plan_training(request, RunDirectory(tmp_path / "run")).first_batch()["tokens"].reshape(4, 4, -1)
    assert (groups == groups[:, :1]).all() and len(np.unique(groups[:, 0], axis=0)) == 4
    assert [ord(":") in group for group in groups] == [True, False] * 2
