"""With no settings, a run learns from all of its data, and `evaluate` scores what was held out."""

import dataclasses
import json
import math
import shutil

import pytest

import flaxformer_lite as fl
from flaxformer_lite.inference.stored import Provenance
from flaxformer_lite.recipes.completing import complete
from flaxformer_lite.recipes.request import make_request, parse_overrides
from flaxformer_lite.recipes.resolving import resolve
from flaxformer_lite.runs import loop
from flaxformer_lite.tasks.completion import Completion
from flaxformer_lite.tasks.facts import RowShape
from flaxformer_lite.tokenizing.chat import with_template
from tests.data.inputs import assistant, save, user, whole
from tests.helpers import TINY, tiny_model


def plan_of(settings=None, **options):
    return fl.train(settings, **options, dry_run=True, progress=False)


def sizes(found):
    sides = [found["sources"][0][side] for side in ("training", "validation")]
    return sum(side["examples"] for side in sides), sum(side["left_out"] for side in sides)


def test_rows_grow_to_hold_the_examples_up_to_the_context():
    records = [dict(prompt=f"{n:03} " + "a" * 290, completion="so be it") for n in range(40)]
    for options in (dict(init=tiny_model(context=512)), dict(settings={"tokenizer.kind": "bytes"})):
        found = plan_of(data=records, **options)
        assert sizes(found) == (40, 0) and 300 < found["sequence_length"] <= 512
    with pytest.raises(fl.UserError, match=r"Every pair .* longer than 256"):
        plan_of(data=records, init=tiny_model(context=256))
    with pytest.raises(fl.UserError, match="40 of 41 examples do not fit"):
        fl.evaluate(tiny_model(context=256), data=[*records, dict(prompt="a", completion="b")])


def test_long_sources_are_cut_aloud_after_their_prefix(caplog):
    records = [dict(text=f"Article {n}. " + "And so on. " * 30, summary="Little.") for n in range(36)]
    found = plan_of(
        {"data.prefix": "summarize: "}, data=records, init=tiny_model(encoder_layers=1, context=64)
    )
    assert sizes(found) == (36, 0) and "are cut to fit" in caplog.text
    source = found["examples"][0]["source"]
    assert source["text"].startswith("summarize: Article") and len(source["ids"]) == 64


@pytest.mark.slow
def test_a_run_keeps_its_prefix(tmp_path):
    records = [dict(source=f"Article {n}.", target="Little.") for n in range(20)]
    settings = {"data.prefix": "sum: ", "train.steps": 1, "parallel.strategy": "single"}
    fl.train(settings, data=records, init=tiny_model(encoder_layers=1), out=tmp_path, progress=False)
    tuned = fl.load(tmp_path)
    best = [
        tuned.translate_n_best(["A."], n=1, beam=1, **x) for x in ({}, {"prefix": "sum: "}, {"prefix": "a "})
    ]
    assert best[0] == best[1] != best[2]


def test_tuning_makes_a_whole_pass():
    records = [{"messages": [user(f"Say {n}."), assistant("So. " * 55)]} for n in range(1000)]
    spec = complete(resolve(make_request(files={"data": records}, init=tiny_model())))
    train = spec.recipe.train
    assert train.steps == math.ceil(spec.train_rows.count / train.batch_size) > 200


def test_a_budget_picks_a_width_that_the_heads_divide():
    request = make_request({"train.flops": 1e12, "model.heads": 5})
    assert resolve(request, read_data=False).recipe.model.width % 5 == 0


@pytest.mark.parametrize("names", [["test", "validation", "train"], ["validation", "train"]])
def test_evaluate_scores_the_test_split_or_else_validation_and_says_which(names, model, tmp_path, caplog):
    for number, name in enumerate(names, 1):
        save(tmp_path / f"{name}.jsonl", [{"text": "The cat sees the moon. " * 5 * number}])
    assert fl.evaluate(model, data=tmp_path) == fl.evaluate(model, data=tmp_path / f"{names[0]}.jsonl")
    assert f"Only the {names[0]} split is read" in caplog.text


@pytest.mark.parametrize("labels", [[1, 2, 3, 4], [0, 1]])
def test_numbers_that_do_not_span_a_models_named_labels_are_refused_until_they_are_explained(labels):
    names = tuple(f"{n} stars" for n in range(1, 6))
    model = tiny_model(layers=0, encoder_layers=1, labels=names)
    records = [dict(text=f"Film {n}", label=n) for n in labels]
    with pytest.raises(fl.UserError, match="Say which each of the data's stands for"):
        fl.evaluate(model, data=records)
    meant = dict(zip(labels, names[::-1], strict=False))
    scores = fl.evaluate(
        model, data=records, overrides={"data.labels": [f"{a}={b}" for a, b in meant.items()]}
    )
    assert scores == fl.evaluate(model, data=[x | {"label": meant[x["label"]]} for x in records])


def test_validation_data_may_lack_some_numbered_labels():
    model = tiny_model(layers=0, encoder_layers=1, labels=("bad", "fair", "good"))
    records = [dict(text=f"Film {n}", label=n % 3) for n in range(12)]
    assert sizes(plan_of(data=records, valid_data=[dict(text="Another", label=1)], init=model)) == (13, 0)


def test_new_arrays_that_would_stay_random_are_refused():
    records = [dict(text=f"Film {n}", label=n % 2) for n in range(12)]
    with pytest.raises(fl.UserError, match=r"not in train\.only"):
        plan_of({"train.only": "encoder.blocks"}, data=records, init=tiny_model(layers=0, encoder_layers=1))


def test_a_finished_run_refuses_a_change_that_would_do_nothing(run, text, tmp_path):
    out = shutil.copytree(run, tmp_path / "run")
    with pytest.raises(fl.UserError, match=r"optimizer.learning_rate would do nothing.*raise train.steps"):
        fl.train(TINY | {"optimizer.learning_rate": 0.5}, data=text, out=out, progress=False)
    assert json.loads((out / "config.json").read_text()) == json.loads((run / "config.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("is_default", [True, False])
def test_a_long_default_run_says_how_long_it_takes(is_default, text, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(loop.Speedometer, "seconds_for", lambda self, steps: 3 * 3600)
    settings = {key: x for key, x in TINY.items() if key != "train.steps" or not is_default}
    stop = [lambda event: event.step < 3 or event.stop()]
    fl.train(settings, data=text, out=tmp_path, callbacks=stop, progress=False)
    assert caplog.text.count("will take about 3.0 hours. For a shorter run") == is_default


def test_a_runs_length_is_estimated_from_its_steps_alone(monkeypatch):
    times = iter([100.0, 102, 104, 500, 502, 504])
    monkeypatch.setattr("time.perf_counter", lambda: next(times))
    speed = loop.Speedometer(None)
    for step in range(6):
        assert speed.seconds_for(50) is None
        if step == 3:
            speed.pause()
        speed.after(10)
    monkeypatch.undo()
    assert speed.seconds_for(50) == pytest.approx(100)


def test_evaluate_scores_a_run_by_the_task_that_trained_it(monkeypatch):
    model, records = tiny_model(), [dict(prompt=f"{n} + 1", completion="b") for n in range(4)]
    by_name = {name: fl.evaluate(model, data=records, task=name) for name in ("chat", "completion")}
    monkeypatch.setattr("flaxformer_lite.tasks.choosing.provenance_of", lambda _: Provenance(task="chat"))
    assert fl.evaluate(model, data=records) == by_name["chat"] != by_name["completion"]


def test_a_built_in_tasks_tokens_are_cached_by_its_settings():
    @dataclasses.dataclass(frozen=True)
    class Joined(Completion):
        __module__ = Completion.__module__
        separator: str = ":"

        def example(self, record, tokenizer):
            return {"tokens": tokenizer.encode(self.separator.join(record))}

    dataset, model = whole([dict(prompt="a", completion="b")]), tiny_model()
    for separator in ":=":
        rows = Joined(separator).rows(dataset, RowShape(model.tokenizer, model.config, 8))
        assert rows.store.read(0)["tokens"].tolist() == list(f"a{separator}b".encode())


@pytest.mark.slow
def test_evaluate_reads_columns_and_labels_as_the_run_did(tmp_path):
    rows = [dict(said=f"Film {n}.", other="No matter.", mark=(-1, 0, 0, 1)[n % 4]) for n in range(24)]
    reading = {"data.columns": "said,mark", "data.labels": ["0=terrible", "1=great", "-1=-1"]}
    data, settings = save(tmp_path / "a.csv", rows), {"train.steps": 1, "parallel.strategy": "single"}
    fl.train(settings | reading, data=data, init=tiny_model(layers=0, encoder_layers=1), out=tmp_path / "run")
    assert fl.evaluate(tmp_path / "run", data=data) == fl.evaluate(
        tmp_path / "run", data=data, overrides=reading
    )


def test_a_chat_model_learns_questions_and_answers_through_its_template():
    records, model = [dict(question=f"Why {n}?", answer="So.") for n in range(9)], tiny_model()
    talker = dataclasses.replace(model, tokenizer=with_template(model.tokenizer))
    assert [plan_of(data=records, init=x)["task"] for x in (model, talker)] == ["completion", "chat"]


def test_codes_with_a_point_are_categories():
    records = [dict(text=f"Film {n}.", category=("1.1", "1.10")[n % 2]) for n in range(9)]
    assert plan_of(data=records)["sources"][0]["training"]["labels"].keys() == {"1.1", "1.10"}


def test_a_settings_text_keeps_its_spaces():
    given = parse_overrides(["data.prefix=sum: ", "model.norm = layer"])
    assert given == {"data.prefix": "sum: ", "model.norm": "layer"}
