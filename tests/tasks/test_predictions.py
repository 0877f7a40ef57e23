"""Written replies, files of predictions, and comparing two models."""

import dataclasses
import json

import numpy as np
import pytest
import sacrebleu
from rouge_score import rouge_scorer
from scipy import stats

import flaxformer_lite as fl
from flaxformer_lite.tasks.bootstrap import compare, compare_sums
from flaxformer_lite.tasks.label_scores import confusion_of, label_scores, macro_f1
from flaxformer_lite.tasks.text_scores import text_scores, words
from flaxformer_lite.views.scores import score_lines
from tests.helpers import assert_close, number_pairs, random_params, story, tiny_model
from tests.inference.test_talking import dictate, talker
from tests.tasks.test_rewards import PROMPTS, by_text, policy, worth

RECORDS = [{"prompt": a, "completion": f" {b}"} for a, b in number_pairs(count=12)]


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def another(model):
    return dataclasses.replace(model, params=random_params(model.config, seed=1))


def test_rouge_is_rouge_scores_own_on_ascii():
    texts = [
        "The cat's 2nd-best_toy, £20!",
        "name[The Mill], area[riverside]",
        "the mill is a toy",
        "A 3.5 b",
    ]
    theirs = rouge_scorer.RougeScorer(["rougeL"])
    for output in [*texts, ""]:
        for reference in texts:
            assert (
                text_scores(output, reference)["rouge_l"]
                == theirs.score(reference, output)["rougeL"].fmeasure
            )


def test_rouge_reads_every_script():
    assert text_scores("一只狗在跑。", "一只猫在跑。")["rouge_l"] == pytest.approx(4 / 5)
    assert text_scores("Кот спит", "кот не спит")["rouge_l"] == pytest.approx(4 / 5)
    assert text_scores("cafe\u0301", "café") == dict(exact_match=1, rouge_l=1)
    assert text_scores("👍", "👍")["rouge_l"] == 1 and text_scores("👎", "👍")["rouge_l"] == 0
    assert words("GPU是2个 กิน नमस्ते 한국어 말") == ["gpu", "是", "2", "个", "กิ", "น", "नमस्ते", "한국어", "말"]


@pytest.mark.parametrize(
    ("output", "is_valid", "is_same"),
    [
        (' {\n "b": [1.0, true], "a": "\\u00e9"}', 1, 1),
        ('{"a": "é", "b": [1, 1]}', 1, 0),
        ('{"a": "é", "b": [1.00000000000000000001, true]}', 1, 0),
        ('{"a": "é", "b": [NaN, true]}', 0, 0),
        ('{"a": "é", "b": [1, true]} Done.', 0, 0),
        ("[" * 5000, 0, 0),
        ("42", 0, 0),
        ("[1]", 0, 0),
        ('```json\n{"a":"é","b":[1,true]}\n```', 0, 0),
    ],
    ids=range(9),
)
def test_json_is_compared_by_value(output, is_valid, is_same):
    scores = text_scores(output, '{"a":"é","b":[1,true]}')
    assert (scores["valid_json"], scores["exact_match"]) == (is_valid, is_same)
    assert "valid_json" not in text_scores("42", "42")


@pytest.mark.parametrize("form", ["{}", "\ufeff{}", "```json\n{}\n```", "\ufeff```\r\n{}\r\n```\n"])
def test_json_scores_the_same_however_it_is_written(form):
    reference = form.format('{"name": "Zoë", "age": 3}')
    for output in (same := '{"age":3.0,"name":"Zo\\u00eb"}', form.format(same)):
        assert text_scores(output, reference) == dict(exact_match=1, rouge_l=1, valid_json=1)
    assert text_scores('{"age":4,"name":"Zo\\u00eb"}', reference)["rouge_l"] == 3 / 4


def test_a_score_of_a_few_examples_says_how_few():
    data = [x | {"completion": "[1]"} if n < 8 else x for n, x in enumerate(RECORDS)]
    scores = fl.evaluate(talker(), data=data, against=talker(), task="completion", max_tokens=6)
    compared = scores["against"]["valid_json"]
    assert (scores["valid_json_examples"], compared["examples"], compared["interval"]) == (8, 8, None)
    assert [x.split()[0] for x in score_lines(scores) if "needs 10" in x] == ["valid_json"]


def test_replies_are_the_greedy_ones_and_each_is_written_down(tmp_path):
    model, file = talker(), tmp_path / "new/replies.jsonl"
    written = model.generate([x["prompt"] for x in RECORDS], max_tokens=6, temperature=0)
    data = [x | {"completion": written[n]} if n in (1, 4) else x for n, x in enumerate(RECORDS)]
    options = dict(task="completion", max_tokens=6)
    scores = fl.evaluate(model, data=data, limit=10, predictions=file, **options)
    rows = lines(file)
    assert [(x["input"], x["reference"], x["output"]) for x in rows] == [
        (x["prompt"], x["completion"], text) for x, text in zip(data[:10], written, strict=False)
    ]
    assert (scores["exact_match"], scores["cut_off"], scores["examples"]) == (0.2, 1, 10)
    assert scores["rouge_l"] == pytest.approx(np.mean([x["rouge_l"] for x in rows]))
    assert all(x in rows and not x["exact_match"] for x in scores.pop("worst"))
    assert scores == fl.evaluate(model, data=data[:10], **options)


def test_a_conversation_is_scored_by_its_last_reply_without_its_reasoning(monkeypatch, tmp_path):
    model = talker()
    prompts = dictate(monkeypatch, [*b'<think>no</think>{"a": 1}', 256])
    turns = zip(["user", "assistant"] * 3, ["Q", "A", "R", '{"a":1}', "S", "B"], strict=True)
    talk = [dict(role=role, content=text, weight=int(text != "B")) for role, text in turns]
    scores = fl.evaluate(model, data=[{"messages": talk}], predictions=tmp_path / "a.jsonl")
    assert (scores["exact_match"], scores["valid_json"], scores["cut_off"]) == (1, 1, 0)
    assert [x["content"] for x in lines(tmp_path / "a.jsonl")[0]["input"]] == ["Q", "A", "R"]
    model.generate([talk[:3]], max_tokens=1)
    assert prompts[0] == prompts[1]


def test_the_interval_is_scipys_paired_bootstrap():
    random = np.random.default_rng(0)
    first = random.normal(size=200)
    second = first + random.normal(0.1, 0.3, size=200)

    def side(values):
        return lambda columns: {"x": columns["x"].mean()}, {"x": values}

    theirs = stats.bootstrap(
        (second, first), lambda a, b: a.mean() - b.mean(), paired=True, method="percentile", rng=0
    )
    assert_close(compare(side(second), side(first))["x"].interval, tuple(theirs.confidence_interval), 0.006)
    assert compare(side(second[:5]), side(first[:5]))["x"].interval is None


def test_sums_are_compared_only_where_both_models_scored_the_same():
    ours, theirs = np.array([[2.0, 1], [9, 3], [50, 5]]), np.array([[1.0, 1], [3, 3], [0, 0]])
    assert compare_sums({"loss": ours}, {"loss": theirs}) == {"loss": (11 / 4, 1, None, 2)}
    assert compare_sums({"loss": ours}, {"loss": 2 * theirs}) == {}


@pytest.mark.parametrize("data", [RECORDS, [{"text": story(lines=120)}]], ids=["completions", "text"])
def test_against_gives_what_each_model_scores_alone(data):
    model, options = talker(), dict(task="completion", max_tokens=6) if data is RECORDS else {}
    ours, theirs = (fl.evaluate(each, data=data, **options) for each in (model, another(model)))
    scores = fl.evaluate(model, data=data, against=another(model), **options)
    compared = scores.pop("against")
    assert scores == ours and {"loss", "bits_per_byte"} <= compared.keys()
    for name, found in compared.items():
        assert_close([found["score"], found["other"]], [ours[name], theirs[name]])
        assert found["interval"][0] <= found["difference"] <= found["interval"][1]
    assert fl.evaluate(model, data=data, against=model, **options)["against"]["loss"]["interval"] == [0, 0]


def test_each_examples_loss_is_its_own_however_they_are_packed():
    model, other = talker(), another(talker())

    def nats(model, prompt, completion):
        return -model.score([[*(prompt + completion).encode(), 256]])[0][len(prompt) :].sum()

    sides = [[nats(each, **record) for record in RECORDS] for each in (model, other)]
    tokens = [len(x["completion"]) + 1 for x in RECORDS]
    expected = compare_sums(*({"loss": np.stack([each, tokens], axis=1)} for each in sides))["loss"].interval
    found = fl.evaluate(model, data=RECORDS, against=other, task="completion", max_tokens=6)["against"]
    assert_close(found["loss"]["interval"], list(expected))


def test_bleu_is_resampled_as_a_corpus(monkeypatch):
    data = [{"source": f"{line} {n}", "target": line} for n, line in enumerate(story(lines=12).splitlines())]
    references, sides = [x["target"] for x in data], [[x["source"][cut:] for x in data] for cut in (0, 7)]
    waiting = [[[(text, 0.0)] for text in side] for side in sides]
    monkeypatch.setattr(
        "flaxformer_lite.inference.translation.Translator.__call__", lambda *_: waiting.pop(0)
    )
    monkeypatch.setattr("flaxformer_lite.tasks.bootstrap.RESAMPLES", 40)
    found = fl.evaluate(model := tiny_model(encoder_layers=1), data=data, against=model)["against"]["bleu"]

    def gap(rows):
        first, second = (
            sacrebleu.corpus_bleu([side[n] for n in rows], [[references[n] for n in rows]]).score
            for side in sides
        )
        return first - second

    random = np.random.RandomState(0)
    assert_close(found["difference"], gap(range(12)))
    assert_close(
        found["interval"],
        np.percentile([gap(random.randint(12, size=12)) for _ in range(40)], [2.5, 97.5]).tolist(),
    )


def test_a_classifiers_predictions_and_macro_f1(tmp_path):
    true, given = np.array([0, 0, 1, 3, 3.0]), np.array([0, 1, 1, 4, 3.0])
    assert macro_f1(true, given) == pytest.approx((2 / 3 + 2 / 3 + 2 / 3 + 0) / 4)
    model = tiny_model(layers=0, encoder_layers=1, labels=("a", "b", "c"))
    data = [{"text": x["prompt"], "label": "abc"[n % 3]} for n, x in enumerate(RECORDS)]
    scores = fl.evaluate(model, data=data, against=another(model), predictions=tmp_path / "a.jsonl")
    rows = lines(tmp_path / "a.jsonl")
    assert [x["output"] for x in rows] == [next(iter(x)) for x in model.classify([x["text"] for x in data])]
    theirs = label_scores(confusion_of((x["reference"], x["against"]["output"]) for x in rows))
    assert scores["against"]["macro_f1"]["other"] == pytest.approx(theirs["macro_f1"])
    assert scores["worst"][0]["loss"] == max(x["loss"] for x in rows)
    with pytest.raises(fl.UserError, match="no head for labels"):
        fl.evaluate(model, data=data, against=tiny_model(layers=0, encoder_layers=1))


def test_labels_are_renamed_in_each_model_that_has_the_old_names():
    def model(*labels):
        return tiny_model(layers=0, encoder_layers=1, labels=labels)

    data = [{"text": x["prompt"], "label": "122"[n % 3]} for n, x in enumerate(RECORDS)]
    alone = fl.evaluate(model("1", "2"), data=data)["loss"]
    for names in ("ab", "01", "10"):
        renaming = {"data.labels": f"1={names[0]},2={names[1]}"}
        found = fl.evaluate(model(*names), data=data, against=model("1", "2"), overrides=renaming)["against"]
        assert found["loss"]["score"] == found["loss"]["other"] == alone
    with pytest.raises(fl.UserError, match=r"In scoring a model from Python: .* The model's are x, y"):
        fl.evaluate(model("1", "2"), data=data, against=model("x", "y"))


def test_a_reward_at_temperature_0_scores_the_greedy_reply(tmp_path):
    settings = {"train.temperature": 0, "train.max_tokens": 2}
    scores = fl.evaluate(
        policy(), data=PROMPTS, reward=by_text, overrides=settings, predictions=tmp_path / "a"
    )
    written = policy().generate([x["prompt"] for x in PROMPTS], max_tokens=2, temperature=0)
    assert [x["output"] for x in lines(tmp_path / "a")] == written and "pass@2" not in scores
    assert scores["reward"] == pytest.approx(np.mean(list(map(worth, written))))
    with pytest.raises(fl.UserError, match=r"at least 0\.001 in training"):
        fl.train(settings, init=policy(), data=PROMPTS, reward=by_text, out=tmp_path / "run", progress=False)


class Lengths(fl.Task):
    lower_is_better = ("errors",)

    def predict(self, model, examples):
        for prompt, completion in examples:
            errors = abs(len(prompt) - len(completion)) * model.config.layers
            yield fl.Prediction(
                prompt, completion, "\x1b[2J\u2028", {"errors": errors, "_size": len(completion)}
            )

    def aggregate(self, scores):
        return {"rate": scores["errors"].sum() / scores["_size"].sum()}


def test_a_task_of_ones_own_predicts_and_its_text_stays_text(tmp_path):
    file, gaps = tmp_path / "a.jsonl", [abs(len(x["prompt"]) - len(x["completion"])) for x in RECORDS]
    scores = fl.evaluate(talker(), data=RECORDS, task=Lengths, predictions=file, against=talker(layers=2))
    assert scores["rate"] == sum(gaps) / sum(len(x["completion"]) for x in RECORDS)
    assert (
        scores["against"]["rate"]["difference"] == -scores["rate"]
        and scores["against"]["rate"]["interval"][1] < 0
    )
    assert scores["worst"][0]["errors"] == max(gaps) and len(lines(file)) == 12
    assert "\x1b" not in "".join(score_lines(scores))


def test_what_cannot_be_done_is_refused_and_no_file_is_lost(tmp_path):
    class Silent(fl.Task):
        def predict(self, model, examples):
            return []

    (data := tmp_path / "data.jsonl").write_text(before := "".join(json.dumps(x) + "\n" for x in RECORDS))
    for options, message in (
        (dict(data=data, predictions=data), "is the data that is scored"),
        (dict(data=RECORDS, predictions=data), "is not a file of predictions"),
        (dict(data=data, predictions=tmp_path), "is not a file of predictions"),
        (dict(data=data, predictions=tmp_path / "a.csv"), "writes JSON Lines"),
        (dict(data=data, predictions=tmp_path / "a.jsonl", task=Silent), "for each of the 12 examples"),
        (dict(data=data, limit=0), "limit= must be"),
        (dict(data=data, fewshot=2), "is for the harness"),
        (dict(data=[{"text": "a"}], limit=1), "is running text"),
        (dict(data=[{"text": "a"}], predictions=tmp_path / "a.jsonl"), "no predictions"),
    ):
        with pytest.raises(fl.UserError, match=message):
            fl.evaluate(talker(), **options)
    assert data.read_text() == before and list(tmp_path.iterdir()) == [data]


def test_predictions_replace_neither_their_own_data_nor_added_fields(tmp_path):
    options = dict(task=Lengths, predictions=(file := tmp_path / "a.jsonl"))
    for _ in range(2):
        fl.evaluate(talker(), data=RECORDS, **options)
    with pytest.raises(fl.UserError, match="is the data that is scored"):
        fl.evaluate(talker(), data=tmp_path, columns="input,reference", limit=3, **options)
    *first, last = lines(file)
    for note in ("odd", 4.5):
        file.write_text(noted := "".join(json.dumps(x) + "\n" for x in (*first, last | {"note": note})))
        with pytest.raises(fl.UserError, match="as they were written"):
            fl.evaluate(talker(), data=RECORDS, **options)
        assert file.read_text() == noted and len(first) == 11


@pytest.mark.parametrize(("limit", "numbers", "left_out"), [(None, [2, 3, 5], 3), (2, [2, 3], 1)])
def test_examples_keep_their_numbers_when_empty_ones_are_left_out(limit, numbers, left_out, tmp_path):
    data = [x | {"completion": ""} if n in (0, 3, 5) else x for n, x in enumerate(RECORDS[:6])]
    scores = fl.evaluate(talker(), data=data, task=Lengths, limit=limit, predictions=tmp_path / "a")
    found = [(x["example"], x["input"]) for x in lines(tmp_path / "a")]
    assert found == [(n, data[n - 1]["prompt"]) for n in numbers] and scores["left_out"] == left_out
