"""Programs and runs made with a released version keep working. Never edit or remake a stored run."""

import json
import shutil

import pytest

import flaxformer_lite as fl
from tests import interface
from tests.helpers import ROOT, assert_close, metrics

FIXTURES = ROOT / "tests/fixtures"
EXPECTED = {
    f"{path.parent.name}/{name}": expected
    for path in sorted(FIXTURES.glob("format_*/expected.json"))
    for name, expected in json.loads(path.read_text(encoding="utf-8")).items()
}


def test_the_interface_file_shows_the_present_interface():
    advice = "Run python -m tests.interface. If that removes or changes a line, say so in CHANGELOG.md."
    assert interface.FILE.read_text().splitlines() == interface.text().splitlines(), advice


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_run_loads_answers_the_same_and_resumes(name, tmp_path, monkeypatch, caplog):
    expected, run = EXPECTED[name], tmp_path / name
    monkeypatch.chdir(shutil.copytree((FIXTURES / name).parent, run.parent))
    if "vector" in expected:
        assert_close(fl.load(run).embed([expected["prompt"]])[0].tolist(), expected["vector"])
    elif "labels" in expected:
        assert_close(fl.load(run).classify([expected["prompt"]]), [expected["labels"]])
    else:
        assert fl.load(run).generate([expected["prompt"]], max_tokens=12, temperature=0) == [expected["text"]]
    if "resumed" not in expected:  # A saved model.
        return

    before = metrics(run)
    steps = expected["resumed"][-1]["step"]
    fl.train(out=run, overrides={"train.steps": steps, "parallel.strategy": "single"}, progress=False)
    rows = metrics(run)
    for row in rows[len(before) :]:
        row.pop("learning_rate", None)  # The fixtures were made without these.
        row.pop("data_wait", None)
        if name.startswith("format_2"):
            row.pop("valid_macro_f1", None)
    assert_close(rows, before + expected["resumed"], 2e-3)
    assert "other tokens" not in caplog.text and (run / "data.json").exists()
