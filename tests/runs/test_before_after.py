"""A tuning run ends with its held-out scores, before and after."""

import json
import shutil

import pytest

import flaxformer_lite as fl
from flaxformer_lite.inference.model import provenance_of
from flaxformer_lite.runs import before_after
from tests.helpers import assert_close, sets, tiny_model

pytestmark = pytest.mark.slow

SHORT = {"train.steps": 30, "train.batch_size": 4, "train.checkpoint_every": 10, "train.sequence_length": 32}
SHORT |= {"optimizer.learning_rate": 0.03, "parallel.strategy": "single"}
RECORDS = [{"prompt": f"{n}:", "completion": "[1]"} for n in range(100)]
DATA = dict(data=RECORDS[:50], valid_data=RECORDS[50:62])


@pytest.fixture
def start(tmp_path):
    tiny_model(context=32).save(tmp_path / "start")
    return tmp_path / "start"


def interrupt(event):
    if event.step == 15:
        raise KeyboardInterrupt


@pytest.mark.parametrize("lora", [{}, {"lora.rank": 8}], ids=["whole", "lora"])
def test_a_resumed_run_compares_its_best_checkpoint_with_its_start(lora, start, tmp_path, capsys):
    out, original = tmp_path / "run", fl.load(start)
    with pytest.raises(KeyboardInterrupt):
        fl.train(SHORT | lora, **DATA, init=start, out=out, callbacks=[interrupt], progress=False)
    if lora:  # The run holds its base.
        shutil.rmtree(start)
    model = fl.train(**DATA, out=out)
    scores, shown = provenance_of(model).scores, capsys.readouterr().out
    expected = fl.evaluate(model, data=DATA["valid_data"], against=original)["against"]
    assert next(iter(scores)) == "exact_match" and scores["exact_match"].examples == 12
    for name, score in scores.items():
        assert_close([score.after, score.before], [expected[name]["score"], expected[name]["other"]])
    assert scores["loss"].after < scores["loss"].before and (lora or scores["valid_json"][:2] == (1, 0))
    assert all(word in shown for word in ("exact_match", "95% interval", "reference  [1]", "before", "after"))
    assert "[1]" not in (out / "scores.json").read_text()
    other = next(
        x.name
        for x in (out / "checkpoints").iterdir()
        if int(x.name) != json.loads((out / "scores.json").read_text())["step"]
    )
    assert list(provenance_of(fl.load(out, checkpoint=other)).scores) == ["loss"]


def test_a_start_that_has_changed_is_not_passed_off_as_the_start(start, tmp_path, caplog):
    with pytest.raises(KeyboardInterrupt):
        fl.train(SHORT, **DATA, init=start, out=tmp_path / "run", callbacks=[interrupt], progress=False)
    shutil.rmtree(start)
    tiny_model(context=32, output_bias=True).save(start)
    scores = provenance_of(fl.train(**DATA, out=tmp_path / "run", progress=False)).scores
    assert (
        scores["exact_match"][:2] == (1, None)
        and scores["loss"].before
        and "gone or has changed" in caplog.text
    )


def test_scoring_stops_when_its_share_of_the_time_is_spent(start, tmp_path, monkeypatch):
    def examples(share, out):
        monkeypatch.setattr(before_after, "SHARE", share)
        model = fl.train(
            SHORT, data=RECORDS[:50], valid_data=RECORDS[50:98], init=start, out=out, progress=False
        )
        return provenance_of(model).scores["exact_match"].examples

    assert [examples(0, tmp_path / "a"), examples(1e6, tmp_path / "b")] == [16, 48]


def test_a_sweep_tabulates_each_source_on_the_same_examples(start, tmp_path, monkeypatch, invoke):
    for name in "ab":
        records = ({"prompt": f"{name}{n}:", "completion": "[1]"} for n in range(300))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    base = 'init = "start"\ndata.train = ["a.jsonl", "b.jsonl"]\ndata.weights = [1, 1]'
    (tmp_path / "sweep.toml").write_text(f"seeds = [0, 1]\n[base]\n{base}\n[variants.only]\n")
    shares, score = iter([0, 1e6]), before_after.score_before_and_after

    def with_more_time_each(*arguments):
        monkeypatch.setattr(before_after, "SHARE", next(shares))
        return score(*arguments)

    monkeypatch.setattr("flaxformer_lite.runs.loop.score_before_and_after", with_more_time_each)
    table = invoke("sweep", tmp_path / "sweep.toml", "--out", tmp_path / "out", *sets(SHORT))
    row = dict(zip(*(table.splitlines()[n].split(" | ") for n in (0, 2)), strict=True))
    assert (row["exact_match.a"], row["exact_match.b_before"], row["scored_examples"]) == (
        "1 ± 0",
        "0 ± 0",
        "16",
    )
