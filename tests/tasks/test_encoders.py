"""Masked tokens, corrupted spans, contrastive pairs, and classifiers of pairs and scores."""

import collections
import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
from PIL import Image

import flaxformer_lite as fl
from flaxformer_lite.data.batches import shaped
from flaxformer_lite.hardware.strategies import Pmap, Single
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.runs.plan import plan_training
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.tasks.label_scores import confusion_of, correlations, label_scores
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from flaxformer_lite.training.step import gradients
from tests import reference
from tests.helpers import FAMILY_SHAPES, assert_close, metrics, number_pairs, random_params, spread, story

NEW = {"model.width": 32, "model.heads": 2, "model.context": 32, "parallel.strategy": "single"}
ENCODER = NEW | {"model.encoder_layers": 1}
TEXT, BYTES = [{"text": story()}], {"tokenizer.kind": "bytes"}
BERT = dataclasses.replace(FAMILY_SHAPES["bert"], masked_head=False, output_bias=False)
TRIPLES = [
    {"anchor": a, "positive": b} | ({"negative": b[::-1]} if n % 2 else {})
    for n, (a, b) in enumerate(dict(number_pairs(count=60)).items())
]


def planned(tmp_path, settings, data, **options):
    request = make_request(settings, {"data.overlap": True}, files={"data": data}, **options)
    return plan_training(request, RunDirectory(tmp_path / "never-made"))


def test_masks_follow_berts_shares_and_are_fresh_in_each_pass_but_not_in_validation(tmp_path):
    plan = planned(tmp_path, ENCODER | BYTES | {"model.context": 101}, TEXT, task="masked")
    rows, valid = plan.spec.train_rows, plan.spec.validation[0][1]
    batch, text = rows.draw(0, np.arange(3 * rows.count)), story().encode()
    assert (batch["weights"].sum(axis=1) == 15).all() and (batch["tokens"][:, -1] == 256).all()
    shown = np.take_along_axis(batch["tokens"], batch["places"], axis=1)
    assert_close(
        np.array([(shown == 258).mean(), (shown == batch["targets"]).mean()]), np.array([0.8, 0.1]), 0.02
    )
    np.put_along_axis(batch["tokens"], batch["places"], batch["targets"], axis=1)
    assert all(bytes(row[:-1].tolist()) in text for row in batch["tokens"])
    assert len({places.tobytes() for places in batch["places"]}) == 3 * rows.count
    assert_close(jax.tree.map(lambda x: x[1:], valid.take(np.arange(3))), valid.take(np.arange(1, 3)), 0)


def test_spans_and_their_source_give_back_the_text(tmp_path):
    plan = planned(tmp_path, NEW | BYTES | {"model.context": 91}, TEXT, task="spans")
    batch, decode = plan.spec.train_rows.draw(0, np.arange(40)), plan.spec.tokenizer.decode
    assert batch["source"].shape[1] == 91 and batch["source_segments"].all()
    assert (batch["tokens"][:, 1:] == batch["targets"][:, :-1]).all() and batch["weights"].all()
    for source, target in zip(batch["source"].tolist(), batch["targets"].tolist(), strict=True):
        spans = collections.defaultdict(list)
        for token in target[:-1]:
            spans[token].clear() if token >= 258 else spans[max(spans)].append(token)
        assert list(spans) == [258 + n for n in range(5)] and sum(map(len, spans.values())) == 15
        assert bytes(t for token in source[:-1] for t in spans.get(token, [token])) in story().encode()
    assert decode([258]) == "<extra_id_0>"


@pytest.mark.slow
def test_a_masked_model_learns_fills_masks_and_starts_a_classifier(tmp_path, invoke):
    settings = ENCODER | {"train.steps": 400, "tokenizer.vocab_size": 400, "train.checkpoint_every": 400}
    model = fl.train(settings, data=TEXT, task="masked", out=tmp_path / "a", progress=False)
    assert next(iter(model.unmask(["A dog sees the <mask> café."])[0][0])) == "old"
    assert fl.evaluate(tmp_path / "a", data=TEXT)["accuracy"] > 0.6
    data = [{"text": line, "label": "dog" in line} for line in story(lines=99).splitlines()]
    tuning = {
        "train.steps": 30,
        "lora.rank": 2,
        "optimizer.learning_rate": 0.02,
        "parallel.strategy": "single",
    }
    tuned = fl.train(tuning, init=tmp_path / "a", data=data, out=tmp_path / "b", progress=False)
    assert fl.evaluate(tuned, data=data)["macro_f1"] > 0.9


@pytest.mark.slow
def test_spans_go_on_from_a_translator_resume_and_start_another(translator_run, pairs, tmp_path):
    settings = {"train.steps": 2, "lora.rank": 2, "train.batch_size": 2, "parallel.strategy": "single"}
    options = dict(data=pairs["target"], out=tmp_path / "a", progress=False)
    fl.train(settings, init=translator_run, task="spans", **options)
    model = fl.train(settings | {"train.steps": 3}, **options)
    assert model.config.vocab_size == fl.load(translator_run).config.vocab_size + 100
    assert fl.evaluate(tmp_path / "a", data=pairs["target"])["loss"] > 0
    assert fl.train(init=tmp_path / "a", **pairs, dry_run=True, progress=False)["task"] == "translation"


def test_the_contrastive_loss_is_the_formula_and_has_one_gradient(tmp_path):
    model = fl.Model(random_params(BERT), BERT, ByteTokenizer())
    settings = {"train.batch_size": 5, "model.dropout": 0, "parallel.strategy": "single"}
    plan = planned(tmp_path, settings, TRIPLES, init=model, task="contrastive")

    def gradient(strategy, microbatches):
        rows = strategy.local_rows(5, microbatches)
        batch = strategy.place(shaped(plan.spec.train_rows.draw(0, rows.ravel()), rows, rows < 5))
        run = strategy.compile(functools.partial(gradients, plan.objective, step=0))
        return strategy.gather(run(spread(strategy, model.params, BERT), {}, batch))

    expected, sums = gradient(Single(jax.devices()), 1)
    assert_close(gradient(Pmap(jax.devices()[:2]), 2)[0], expected)
    batch = plan.spec.train_rows.draw(0, np.arange(5))
    examples = [e for n in range(5) for e in plan.spec.task.examples_in({k: x[n] for k, x in batch.items()})]
    by_anchor = {each["anchor"]: each for each in TRIPLES}
    chosen = [by_anchor[model.tokenizer.decode(example["anchor_tokens"])] for example in examples]

    def embed(side):
        params, texts = jax.device_get(model.params), [each[side] for each in chosen if side in each]
        vectors = np.array([reference.encode(params, BERT, [*text.encode(), 256]).mean(0) for text in texts])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    logits = 20 * embed("anchor") @ np.vstack([embed("positive"), embed("negative")]).T
    assert sums["count"] == len(chosen) > 5
    assert_close(float(sums["loss"]), -np.trace(reference.log_softmax(logits)))
    assert sums["accuracy"] == (logits.argmax(axis=1) == np.arange(len(chosen))).sum()


FAQ = [(f"{topic}{n}?", f"{topic}!") for topic in "abc" for n in range(3)]


def first_loss(plan, model):
    """The summed loss of a batch that holds each example once."""
    rows = np.arange(plan.spec.train_rows.count)[None]
    batch = shaped(plan.spec.train_rows.take(rows[0]), rows, rows >= 0)
    _, sums = jax.jit(functools.partial(gradients, plan.objective, step=0))(model.params, {}, batch)
    assert sums["count"] == len(FAQ)
    return float(sums["loss"])


@pytest.mark.parametrize("pairs", [FAQ, [pair[::-1] for pair in FAQ]], ids=["copies", "other partners"])
def test_a_texts_other_partners_are_no_negatives_and_the_models_prompts_are_used(pairs, tmp_path):
    prompts = {"embedding": {"prompts": {"query": "q: ", "document": "d: "}}}
    tokenizer = ByteTokenizer().with_files({"special_ids.json": json.dumps(prompts).encode()})
    model, params = fl.Model(random_params(BERT), BERT, tokenizer), jax.device_get(random_params(BERT))

    def embed(texts):
        vectors = np.array([reference.encode(params, BERT, [*text.encode(), 256]).mean(0) for text in texts])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    cosines = embed(f"q: {a}" for a, _ in pairs) @ embed(f"d: {b}" for _, b in pairs).T
    is_rival = np.array([[a[0] != b[0] for _, b in pairs] for a, _ in pairs])
    logits = np.where(is_rival | np.eye(len(pairs), dtype=bool), 20 * cosines, -1e9)
    data, settings = [dict(query=a, positive=b) for a, b in pairs], {"model.dropout": 0}
    request = make_request(
        settings, {"train.batch_size": 3, "data.overlap": True}, files=dict(data=data, valid_data=data[:2]),
        init=model, task="contrastive",
    )  # fmt: skip
    plan = plan_training(request, RunDirectory(tmp_path / "never-made"))
    assert_close(first_loss(plan, model), -np.trace(reference.log_softmax(logits)))
    assert fl.evaluate(model, data=data[:3], task="contrastive")["accuracy"] == 1
    assert_close(model.embed(["a"], prompt="document"), model.embed(["d: a"]))
    with pytest.raises(fl.UserError, match="It has query, document"):
        model.embed(["a"], prompt="passage")


def test_a_mask_past_the_context_is_refused():
    config, tokenizer = FAMILY_SHAPES["bert"], ByteTokenizer(["<mask>"])
    with pytest.raises(fl.UserError, match="has a <mask> past the model's 32 tokens"):
        fl.Model(random_params(config), config, tokenizer).unmask([f"<mask>{'a' * 40}<mask>"])


@pytest.mark.slow
def test_an_embedder_learns_to_find_partners(pairs, tmp_path):
    settings = ENCODER | {"train.steps": 120, "train.batch_size": 8, "train.checkpoint_every": 120}
    fl.train(settings, **pairs, task="contrastive", out=tmp_path, progress=False)
    assert metrics(tmp_path)[-1]["valid_accuracy"] > 0.5
    words = dict(un="one", deux="two", trois="three", quatre="four", cinq="five")
    found = fl.evaluate(tmp_path, data=[{"query": a, "positive": b} for a, b in words.items()])
    assert found == {"accuracy": 1, "mrr": 1, "examples": 5}


@pytest.mark.parametrize("task", ["spans", "contrastive"])
@pytest.mark.slow
def test_sources_of_unequal_rows_can_be_mixed(task, tmp_path):
    settings, options = {"data.weights": [1, 1], "train.batch_size": 2, "parallel.strategy": "single"}, {}
    data = [TEXT, [{"text": story(1)}]]
    if task == "contrastive":
        options["init"] = fl.Model(random_params(BERT), BERT, ByteTokenizer())
        data = [[{"anchor": "a" * n, "positive": "b" * n}] * 9 for n in (1, 30)]
    plan = planned(tmp_path, settings | ({} if options else NEW | BYTES), data, task=task, **options)
    step = jax.jit(functools.partial(gradients, plan.objective, step=0))
    gradient, _ = step(random_params(plan.objective.config), {}, plan.strategy.place(plan.batch(0, 0)))
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(gradient))


def test_columns_say_which_texts_are_partners(tmp_path):
    data = [{"anchor": "a", "positive": "b", "negative": "c", "gold_label": 1}] * 4
    with pytest.raises(fl.UserError, match="takes every pair as a match"):
        planned(tmp_path, BYTES, data, task="contrastive")
    settings = BYTES | {"data.columns": "anchor,positive", "preset": "original", "model.layers": 0}
    plan = planned(tmp_path, settings, data, task="contrastive")
    assert not plan.batch(0, 0)["_texts"][..., 2].any() and plan.spec.recipe.train.temperature == 0.05


def test_a_table_of_triples_is_read_by_its_header(tmp_path):
    (table := tmp_path / "a.csv").write_text("id,Anchor,Positive,Negative\n" + "1,a,b,c\n2,d,e,\n" * 9)
    found = fl.train(ENCODER | BYTES, data=table, task="contrastive", dry_run=True, progress=False)
    assert found["sources"][0]["training"]["unused_fields"] == ["id"]
    shown = {tuple(side["text"][0] for side in example.values()) for example in found["examples"]}
    assert shown <= {tuple("abc"), tuple("de")}


@pytest.mark.slow
def test_a_pairs_second_text_has_its_own_type_in_training_and_in_use(tmp_path):
    config = dataclasses.replace(BERT, labels=("score",), head="tanh", pooling="first")
    model, params = (
        fl.Model(random_params(config), config, ByteTokenizer()),
        jax.device_get(random_params(config)),
    )
    data = [{"sentence1": "a" * n, "sentence2": "bc" * (6 - n), "score": n} for n in range(1, 6)]

    def expected(first, second):
        tokens = [*first.encode(), 256, *second.encode(), 256]
        x, types = params["embedding"][tokens], params["encoder"]["token_types"]
        x[len(first) + 1 :] += types[1] - types[0]
        return reference.onto_labels(
            params, config, reference.stack(params["encoder"], config, x, None, False)
        )[0]

    pairs = [(each["sentence1"], each["sentence2"]) for each in data]
    scores = np.array([expected(*pair) for pair in pairs])
    assert_close(np.array([found["score"] for found in model.classify(pairs)]), scores)
    settings = {"train.steps": 1, "parallel.strategy": "single"}
    settings["data.overlap"] = True
    fl.train(settings, init=model, data=data, valid_data=data, out=tmp_path, progress=False)
    found, logged = fl.evaluate(model, data=data), metrics(tmp_path)[0]
    assert_close([found["loss"], logged["valid_loss"]], [np.square(scores - range(1, 6)).mean()] * 2)
    shifts = np.argsort(np.argsort(scores)) - range(5)
    assert_close([found["spearman"], logged["valid_spearman"]], [1 - (shifts**2).sum() / 20] * 2)


@pytest.mark.parametrize(
    ("field", "values", "settings", "labels"),
    [
        ("label", [0.5, 1, 4.25], {}, None),
        ("score", [1, 2, 3], {}, None),
        ("label", [1, 2, 3], {}, ["1", "2", "3"]),
        ("label", [1, 2, 3], {"model.labels": ["score"]}, None),
        ("label", [0.5, 1.5], {"model.labels": ["0.5", "1.5"]}, ["0.5", "1.5"]),
    ],
)
def test_scores_are_told_from_labels(field, values, settings, labels):
    data = [{"sentence1": f"a{n}", "sentence2": "b", field: value} for n, value in enumerate(values * 8)]
    found = fl.train(BYTES | settings, data=data, dry_run=True, progress=False)["sources"][0]["training"]
    assert list(found["labels"]) == labels if labels else found["scores"] == [min(values), max(values)]


def test_a_header_of_two_texts_and_a_score_is_known(tmp_path):
    (table := tmp_path / "a.csv").write_text(
        "sentence1,sentence2,score\n" + "A cat.,A dog.,0.5\nNo.,Yes.,2\n" * 9
    )
    found = fl.train(BYTES, data=table, dry_run=True, progress=False)
    assert found["task"] == "classification" and found["examples"][0]["score"] in ("⟦0.5⟧", "⟦2⟧")


def test_label_scores_and_ties_by_hand():
    scores = label_scores(confusion_of(zip("aaaabbc", "aaabbdb", strict=True)))
    assert scores["labels"]["b"] == dict(precision=1 / 3, recall=1 / 2, f1=2 / 5, examples=2)
    assert_close(
        [scores[name] for name in ("accuracy", "majority", "macro_f1")], [4 / 7, 4 / 7, (6 / 7 + 2 / 5) / 4]
    )
    assert_close(correlations(np.array([1, 1, 2, 9]), np.array([1, 2, 3, 4]))["spearman"], 0.9**0.5)


@pytest.mark.slow
def test_a_model_that_always_says_the_same_is_found_out(tmp_path, invoke, caplog):
    data = [{"text": "same", "label": "$rare$" if n % 10 == 0 else "usual"} for n in range(200)]
    settings = ENCODER | BYTES | {"train.steps": 30, "task": "classification", "data.overlap": True}
    fl.train(settings, data=data, out=tmp_path / "run", progress=False)
    assert "no better than always saying 'usual' (90.0%)" in caplog.text
    assert_close(metrics(tmp_path / "run")[-1]["valid_macro_f1"], 9 / 19)
    (file := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, data)))
    shown = invoke("evaluate", tmp_path / "run", "--data", file, "--confusion", tmp_path / "c.png")
    assert "majority       0.9" in shown and "0.9000  1.0000  0.9474       180  usual" in shown
    assert Image.open(tmp_path / "c.png").size == Image.open(tmp_path / "run/confusion.png").size
