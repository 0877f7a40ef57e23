"""Tasks that are named, and tasks of the user's own."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flaxformer_lite as fl
from flaxformer_lite.hardware.strategies import Pmap, Sharded, Single
from flaxformer_lite.layers import Param
from flaxformer_lite.recipes.completing import complete
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.recipes.resolving import resolve
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.tasks import TASKS
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from flaxformer_lite.training.objective import Objective
from flaxformer_lite.training.step import gradients
from tests import reference
from tests.helpers import assert_close, assert_identical, ids, metrics, plan_for, random_params, spread
from tests.model.test_mixers import HYBRID

CONFIG = fl.ModelConfig(vocab_size=258, width=8, heads=2, layers=1, context=16, ff_width=8)
SHORT = {"train.steps": 2, "train.log_every": 1, "train.batch_size": 4, "parallel.strategy": "single"}
NEW = SHORT | {"model": dataclasses.asdict(CONFIG), "tokenizer.kind": "bytes"}
PAIRS = [{"source": f"{n} + 1", "target": "ab"[n % 2]} for n in range(40)]


def resolved(folder, recipe=None, **options):
    request = make_request(
        recipe, {"tokenizer.kind": "bytes"}, files={"data": options.pop("data", PAIRS)}, **options
    )
    return complete(resolve(request, RunDirectory(folder)))


@pytest.mark.parametrize("name", ["translation", "completion", "chat", "classification"])
def test_a_named_task_overrules_the_detected_one(name, tmp_path):
    recipe = resolved(tmp_path, task=name).recipe
    assert recipe.task == name
    assert (bool(recipe.model.encoder_layers), recipe.model.labels) == (
        name in ("translation", "classification"),
        ("a", "b") * (name == "classification"),
    )


def test_the_preset_applies_before_the_task_is_chosen(tmp_path):
    assert resolved(tmp_path, "gpt2").recipe.task == "completion"
    assert resolved(tmp_path, "original").recipe.task == "translation"


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ({}, dict(task="clasification"), "Did you mean classification"),
        ({}, dict(task="preference"), "cannot learn from data=, which holds pairs"),
        ("gpt2", dict(task="translation"), "needs an encoder"),
        ({}, dict(task=len), "subclass of Task"),
        ({"train.epochs": 2}, dict(data=lambda step: ids(2, 9)), "have no end"),
    ],
)
def test_a_task_that_does_not_suit_is_refused(recipe, options, message, tmp_path):
    with pytest.raises(fl.UserError, match=message):
        resolved(tmp_path, recipe, **options)


def test_dpo_is_costed_as_two_trained_passes_and_two_frozen_ones():
    chat, dpo = (plan_for(NEW | {"task": name}).spec.workload for name in ("chat", "preference"))
    assert dpo.flops_per_token(16) == pytest.approx(chat.flops_per_token(16) * 8 / 3, rel=1e-3)
    layout = Single(jax.devices()).layout
    assert (
        dpo.memory(layout, rows=1, length=16).activations
        == chat.memory(layout, rows=2, length=16).activations
    )


@pytest.mark.slow
def test_dpo_balances_the_experts_for_both_replies():
    config = dataclasses.replace(CONFIG, experts=4, balance_weight=1.0)
    params, ones, task = random_params(config), np.ones((1, 1, 9), np.int32), TASKS["preference"]
    sides = {"chosen": ids(1, 9), "rejected": ids(1, 9, seed=1)}
    batch = {"weights": ones[..., :1] * 1.0, "rows": np.zeros((1, 1), int)}
    for side, tokens in sides.items():
        batch |= {f"{side}_{name}": tokens[None] for name in ("tokens", "targets")}
        batch |= {f"{side}_{name}": ones for name in ("weights", "segments")}
    objective = Objective(config, loss=task.loss, frozen={"reference": None})
    _, sums = jax.jit(lambda p, batch: gradients(objective, p, params, batch, 0))(params, batch)

    router = jax.jit(lambda tokens: fl.probe(params, config, tokens, capture="*.router")[1])
    each = [np.asarray(*router(tokens).values())[0] for tokens in sides.values()]
    losses = [4 * np.bincount(np.argsort(p)[:, -2:].ravel(), minlength=4) / 18 @ p.mean(0) for p in each]
    assert abs(losses[0] - losses[1]) > 0.01
    assert_close(sums["decoder.0.feed_forward.balance"], np.mean(losses))


class Neighbours(fl.Task):
    """Each row's first vector should be nearest to its own last one, of all in the batch."""

    def encode(self, model, batch):
        return {"ends": model.states(batch)[:, [0, -1]]}

    def loss(self, model, batch):
        scores = batch["ends"][:, 0] @ batch["ends"][:, 1].T
        return -jnp.diagonal(jax.nn.log_softmax(scores)).mean()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "microbatches"), [(Single, 3), (Pmap, 1), (Sharded, 2)])
def test_a_loss_of_the_whole_batch_has_one_gradient(kind, microbatches):
    strategy, params, tokens, task = kind(jax.devices()), random_params(CONFIG), ids(11, 6), Neighbours()

    def by_hand(params):
        states = fl.probe(params, CONFIG, tokens, capture="decoder.output")[1]["decoder.output"]
        return optax.softmax_cross_entropy_with_integer_labels(
            states[:, 0] @ states[:, -1].T, jnp.arange(11)
        ).mean()

    rows = strategy.local_rows(11, microbatches)
    batch = {"tokens": tokens[rows % 11], "weights": np.float32(rows < 11)[..., None], "rows": rows}
    objective = Objective(CONFIG, loss=task.loss, encode=task.encode, batch_size=11)
    run = strategy.compile(
        lambda p, base, batch, axis_name=None: gradients(objective, p, base, batch, 0, axis_name)
    )
    grads, sums = strategy.gather(run(spread(strategy, params, CONFIG), {}, strategy.place(batch)))
    assert_close((sums["loss"] / sums["count"], grads), jax.jit(jax.value_and_grad(by_hand))(params))


class Unsplittable(Neighbours):
    encode = fl.Task.encode

    def loss(self, model, batch):
        return jnp.square(model.states(batch) - model.states(batch)[:1]).sum(-1)


class Mean(fl.Task):
    def loss(self, model, batch):
        return model.log_probs(batch).mean()


@pytest.mark.parametrize(
    ("task", "message"), [(Unsplittable, "other rows"), (Mean, "training takes the mean")]
)
def test_a_loss_that_would_depend_on_the_split_is_refused(task, message, tmp_path):
    with pytest.raises(fl.UserError, match=message):
        fl.train(
            NEW | {"train.microbatches": 2},
            data=lambda step: ids(4, 9),
            task=task,
            out=tmp_path,
            progress=False,
        )


@dataclasses.dataclass
class Regression(fl.Task):
    """Fields, a head, a frozen model and a batch field of its own."""

    judge: fl.Model
    noise: float = 0.1
    fields = ("text", "score")
    defaults = {"optimizer.learning_rate": 0.05}  # noqa: RUF012

    def example(self, record, tokenizer):
        return {"tokens": tokenizer.encode(record["text"]), "score": float(record["score"])}

    def specs(self, config):
        return {"head": Param((config.width,), ("width",), std=1.0)}

    def frozen(self):
        return {"judge": self.judge}

    def batch(self, batch, step):
        noise = [np.random.default_rng([step.seed, step.number, row]).normal() for row in batch["rows"]]
        return batch | {"noise": self.noise * step.is_training * np.array(noise)}

    def loss(self, model, batch):
        guess = model.states(batch)[:, 1] @ model.own["head"] + model.frozen("judge").states(batch)[:, 1, 0]
        return (guess - batch["score"] - batch["noise"]) ** 2, {"guess": guess}


@pytest.mark.slow
def test_a_task_with_everything_of_its_own_trains_under_lora_resumes_and_loads_without_its_code(tmp_path):
    other = dataclasses.replace(CONFIG, width=4)
    start, judge = (fl.Model(random_params(c), c, ByteTokenizer()) for c in (CONFIG, other))
    (data := tmp_path / "a.csv").write_text("text,score\n" + "".join(f"ab{n},{n % 3}\n" for n in range(40)))
    records = [{"text": "xyz", "score": 1}, {"text": "pq", "score": 2}]
    options = dict(init=start, data=data, valid_data=records, task=Regression(judge), progress=False)
    recipe = SHORT | {"lora.rank": 2, "train.steps": 4}
    fl.train(recipe, **options, out=tmp_path / "whole")
    fl.train(
        recipe, **options, out=tmp_path / "cut", callbacks=[lambda event: event.step == 1 and event.stop()]
    )
    with pytest.raises(fl.UserError, match=r"task is .*:Regression there"):
        fl.train(**options | {"task": None}, out=tmp_path / "cut")
    fl.train(recipe, **options, out=tmp_path / "cut")
    model, resumed = (fl.load(tmp_path / name, checkpoint="latest") for name in ("whole", "cut"))
    assert_identical((resumed.params, resumed.task_params), (model.params, model.task_params))

    def state(model, text):
        p, tokens = jax.device_get(model.params), list(text.encode())
        return reference.stack(p["decoder"], model.config, p["embedding"][tokens], None, True)[1]

    guesses = [
        state(model, r["text"]) @ model.task_params["head"] + state(judge, r["text"])[0] for r in records
    ]
    last = metrics(tmp_path / "whole")[-1]
    assert_close(
        [last["valid_loss"], last["valid_guess"]],
        [np.mean((np.array(guesses) - [1, 2]) ** 2), np.mean(guesses)],
    )
    assert RunDirectory(tmp_path / "whole").read_config().settings["optimizer.learning_rate"] == 0.05


class Vowels(fl.Task):
    """Says at each letter whether it is a vowel."""

    fields, layout = ("word",), "packed"
    vowels: str = "aeiou"
    weight: float = 1.0

    def example(self, record, tokenizer):
        word = record["word"]
        return {"tokens": tokenizer.encode(word), "targets": [letter in self.vowels for letter in word]}

    def loss(self, model, batch):
        return self.weight * (model.states(batch)[..., 0] - batch["targets"]) ** 2

    def metrics(self, model, examples):
        return {"words": len(examples), "weight": self.weight}


WORDS = [{"word": "".join(letters)} for n in (2, 3) for letters in itertools.product("abe", repeat=n)]


def test_a_task_of_ones_own_is_packed_and_evaluated_with_its_settings(tmp_path):
    model = fl.Model(random_params(CONFIG), CONFIG, ByteTokenizer())
    assert resolved(tmp_path, data=WORDS, task=Vowels).train_rows.count < len(WORDS) / 2
    scores = fl.evaluate(model, data=WORDS, task=Vowels, overrides={"train.vowels": "b", "train.weight": 2})
    params, errors = jax.device_get(model.params), []
    for word in (record["word"] for record in WORDS):
        states = reference.stack(
            params["decoder"], CONFIG, params["embedding"][list(word.encode())], None, True
        )
        errors += list((states[:, 0] - [letter == "b" for letter in word]) ** 2)
    assert_close(scores, dict(loss=2 * np.mean(errors), tokens=len(errors), words=len(WORDS), weight=2))
    with pytest.raises(fl.UserError, match=r"train\.weight"):
        resolved(tmp_path, {"train.weight": "heavy"}, data=WORDS, task=Vowels)


@pytest.mark.slow
def test_a_run_keeps_its_tasks_settings_and_logs_its_metrics(tmp_path):
    options = dict(data=WORDS, task=Vowels, out=tmp_path, progress=False)
    fl.train(NEW | {"train.weight": 3}, **options)
    fl.train({"train.steps": 3, "parallel.strategy": "single"}, **options)
    assert [(row["step"], row["valid_weight"]) for row in metrics(tmp_path) if "valid_loss" in row] == [
        (2, 3),
        (3, 3),
    ]
    assert fl.evaluate(tmp_path, data=WORDS, task=Vowels)["weight"] == 3


@pytest.mark.slow
def test_a_hybrid_is_named_in_a_recipe_trains_sharded_and_is_used_by_a_command(tmp_path, invoke):
    recipe = NEW | {"model": NEW["model"] | {"layers": 2}}
    names, data = (
        ["tests.model.test_mixers:LEAK", "none"],
        [{"prompt": r["source"], "completion": "b"} for r in PAIRS],
    )
    sharded = {"parts.mixer": names, "parallel.strategy": "fsdp", "parallel.tensor": 2}
    model = fl.train(recipe, data=data, parts=HYBRID, out=tmp_path / "a", progress=False)
    fl.train(recipe | sharded, data=data, out=tmp_path / "b", progress=False)
    assert_close(metrics(tmp_path / "b"), metrics(tmp_path / "a"), 1e-3)
    with pytest.raises(fl.UserError, match=r"parts=\{'mixer': \[LEAK, None\]\}"):
        fl.load(tmp_path / "a")
    words = ("--prompt", "a", "--temperature", 0, "--max-tokens", 5, "--part", f"mixer={','.join(names)}")
    assert (
        invoke("generate", tmp_path / "a", *words)
        == model.generate(["a"], temperature=0, max_tokens=5)[0] + "\n"
    )


@pytest.mark.slow
def test_a_validation_merges_no_adapter_unless_it_is_asked(tmp_path):
    config = dataclasses.replace(CONFIG, ff_width=77)
    fl.Model(random_params(config), config, ByteTokenizer()).save(tmp_path / "start")
    held = []

    def count(event):
        if event.kind == "validation":
            held.append(len({x.unsafe_buffer_pointer() for x in jax.live_arrays() if x.shape == (8, 77)}))
            assert event.step == 0 or event.model.params["decoder"]["blocks"]["0"]["feed_forward"][
                "up"
            ].keys() == {"kernel"}

    options = dict(init=tmp_path / "start", data=lambda step: ids(4, 9), callbacks=[count], progress=False)
    fl.train(SHORT | {"lora.rank": 2}, **options, out=tmp_path / "run")
    assert held == [1, 1]
