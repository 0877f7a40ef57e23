"""Programs and runs made with a released version keep working. Never edit or remake what is in fixtures/."""

import json
import shutil

import pytest

import flaxformer_lite as fl
from tests import interface
from tests.helpers import ROOT, assert_close, metrics

FIXTURES = ROOT / "tests/fixtures"
EXPECTED = json.loads((FIXTURES / "format_1/expected.json").read_text(encoding="utf-8"))


def test_the_interface_is_the_pinned_one():
    pinned, present = set((FIXTURES / "interface.txt").read_text().splitlines()), set(interface.lines())
    assert not pinned - present, "This was promised to users."
    assert not present - pinned, "Add these lines to interface.txt, if they are to be kept for good."


@pytest.mark.parametrize("name", EXPECTED)
def test_a_run_of_format_1_loads_writes_the_same_and_resumes(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format_1", tmp_path / "copy"))
    expected, run = EXPECTED[name], tmp_path / "copy" / name
    assert fl.load(run).generate([expected["prompt"]], max_tokens=12, temperature=0) == [expected["text"]]

    before = metrics(run)
    steps = expected["resumed"][-1]["step"]
    fl.train(out=run, overrides={"train.steps": steps, "parallel.strategy": "single"}, progress=False)
    assert_close(metrics(run), before + expected["resumed"], 2e-3)
