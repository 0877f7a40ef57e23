"""A run reads its data by the plan that it stored. One from an earlier release keeps what it held out."""

import json
import shutil

import pytest

import flaxformer_lite as fl
from flaxformer_lite.data.survey import planning
from tests.helpers import ROOT, TINY, metrics

ON = {"parallel.strategy": "single"}


def released(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree((ROOT / "tests/fixtures" / name).parent, tmp_path / "copy"))
    return tmp_path / "copy" / name.partition("/")[2]


def go_on(run):
    steps = metrics(run)[-1]["step"] + 2
    fl.train(out=run, overrides=ON | {"train.steps": steps}, progress=False)
    return json.loads((run / "config.json").read_text())


def test_the_plan_that_a_dry_run_shows_is_stored_and_read_back(pairs, translator_run, monkeypatch):
    stored = json.loads((translator_run / "data.json").read_text())
    assert fl.train(TINY, **pairs, dry_run=True, progress=False)["plan"] == stored
    monkeypatch.setattr(planning, "_selected", None)
    assert fl.train(out=translator_run, dry_run=True, progress=False)["plan"] == stored


def test_a_stored_plan_overrules_what_would_be_guessed_today(tmp_path, monkeypatch):
    run = released("format_4/classifier", tmp_path, monkeypatch)
    before = fl.train(out=run, dry_run=True, progress=False)
    monkeypatch.setattr("flaxformer_lite.data.survey.validation.MAX_EXAMPLES", 1)
    monkeypatch.setattr("flaxformer_lite.data.survey.labels._one_spelling", lambda *_: {})
    monkeypatch.setenv("FLAXFORMER_LITE_CACHE", str(tmp_path / "cache"))
    assert fl.train(out=run, dry_run=True, progress=False)["sources"] == before["sources"]
    with pytest.raises(fl.UserError, match="no header with"):
        fl.train({"data.columns": "a,b"}, out=run, dry_run=True, progress=False)


def test_a_damaged_plan_is_named_and_can_be_made_again(tmp_path, monkeypatch):
    run = released("format_4/classifier", tmp_path, monkeypatch)
    before = fl.train(out=run, dry_run=True, progress=False)
    (run / "data.json").write_text('{"sources": [{')
    with pytest.raises(fl.UserError, match=r"data.json in .* is damaged"):
        fl.train(out=run, dry_run=True, progress=False)
    (run / "data.json").unlink()
    assert fl.train(out=run, dry_run=True, progress=False)["sources"] == before["sources"]


def test_a_file_that_is_saved_in_another_way_gives_the_same_split(tmp_path, monkeypatch):
    run = released("format_4/classifier", tmp_path, monkeypatch)
    before, path = fl.train(out=run, dry_run=True, progress=False), run.parent / "animals.csv"
    path.write_text(path.read_text(encoding="cp1252"), encoding="utf-8-sig")
    after = fl.train(out=run, dry_run=True, progress=False)
    old, new = (found["plan"]["sources"][0]["files"][0] for found in (before, after))
    assert (new["encoding"], new["held_out"], after["examples"]) == (
        "utf-8",
        old["held_out"],
        before["examples"],
    )


@pytest.mark.parametrize("name", ["format_2/classifier", "format_4/classifier"])
def test_a_changed_file_is_refused(name, tmp_path, monkeypatch):
    run = released(name, tmp_path, monkeypatch)
    with next(run.parent.glob("*.csv")).open("r+", encoding="latin-1") as file:
        file.write(file.read().splitlines()[-1].replace("e", "a", 1) + "\n")
    with pytest.raises(fl.UserError, match="holds a different run"):
        fl.train(out=run, dry_run=True, progress=False)


@pytest.mark.slow
def test_an_earlier_run_whose_tokens_differ_says_so_and_chooses_its_best_afresh(
    tmp_path, monkeypatch, caplog
):
    run = released("format_2/chat_lora", tmp_path, monkeypatch)
    before, step = json.loads((run / "config.json").read_text()), metrics(run)[-1]["step"]
    # As if today's reply mask counted every token.
    counted = lambda ids, _: dict(tokens=ids[:-1], targets=ids[1:], weights=[1] * len(ids[1:]))  # noqa: E731
    monkeypatch.setattr("flaxformer_lite.tasks.chat.next_tokens", counted)
    monkeypatch.setenv("FLAXFORMER_LITE_CACHE", str(tmp_path / "cache"))
    after = go_on(run)
    assert caplog.text.count("gives other tokens") == 1 and after["rescaled_after"] == [step]
    assert after["text"] == before["text"] and (after["format"], after["began_in_format"]) == (4, 2)
    assert go_on(run)["rescaled_after"] == [step] and caplog.text.count("gives other tokens") == 1


def test_an_earlier_split_that_leaks_is_kept_and_named(tmp_path, monkeypatch, caplog):
    run = released("format_1/translator", tmp_path, monkeypatch)
    fl.train(out=run, dry_run=True, progress=False)
    assert "validation inputs are also trained on" in caplog.text
