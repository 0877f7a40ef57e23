"""Budgets of FLOPs, branches, and the plot of a scaling study."""

import csv
import json
import shutil

import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.views.scaling import Point, budgets_of, power_law
from tests.helpers import TINY, assert_identical, contents, metrics

FLAT = TINY | {"optimizer.decay_fraction": 0.0, "train.keep_every": 15}
COOLED = {"train.steps": 40, "optimizer.decay_fraction": 0.25}


@pytest.fixture(scope="module")
def long(once, text):
    return once("long-run", lambda out: fl.train(FLAT, data=text, out=out, progress=False))


@pytest.mark.slow
def test_kept_checkpoints_are_never_pruned(long):
    assert {path.name for path in (long / "checkpoints").iterdir()} == {"15", "30", "45", "60"}


@pytest.mark.slow
def test_a_branch_equals_the_run_that_had_its_schedule_from_the_start(long, text, tmp_path, invoke, caplog):
    before, whole, branch = contents(long), tmp_path / "whole", tmp_path / "branch"
    fl.train(FLAT | COOLED, data=text, out=whole, progress=False)
    arguments = ["train", "--branch", f"{long}@30", "--out", branch, "--set", "parallel.strategy=single"]
    invoke(*arguments, "--set", "train.steps=40", "--set", "optimizer.decay_fraction=0.25")
    assert_identical(fl.load(branch, checkpoint=40).params, fl.load(whole, checkpoint=40).params)
    assert metrics(branch) == metrics(whole) and contents(long) == before
    rates = {row["step"]: row["learning_rate"] for row in metrics(branch) if "learning_rate" in row}
    assert [rates[30], rates[35], rates[40]] == pytest.approx([0.025, 0.015, 0.0025])
    fl.train(branch=f"{long}@30", out=branch, progress=False)
    assert "has already trained for 40 steps" in caplog.text
    with pytest.raises(fl.UserError, match="it is a branch of long-run@30"):
        fl.train(branch=f"{long}@15", out=branch)


@pytest.mark.slow
def test_a_branch_that_cannot_be_is_refused_and_leaves_nothing(long, tmp_path, caplog):
    out = tmp_path / "branch"
    for step, settings, message in [
        (20, {}, r"it has 60, 45, 30, 15\. .*train\.keep_every"),
        (30, {"train.steps": 30}, "needs a train.steps beyond"),
        (30, {"model.width": 64}, "model.width is 32 there"),
        ("best", {}, "takes a run and a step"),
    ]:
        with pytest.raises(fl.UserError, match=message):
            fl.train(settings, branch=f"{long}@{step}", out=out)
        assert not out.exists()
    fl.train(COOLED | {"optimizer.decay_fraction": 0.5}, branch=f"{long}@30", out=out, progress=False)
    assert "From step 22" in caplog.text and "will not equal" in caplog.text


@pytest.mark.slow
def test_a_branch_of_a_lengthened_run_says_that_no_unbroken_run_equals_it(run, tmp_path, caplog):
    def says_so(step, settings):
        caplog.clear()
        fl.train(settings, branch=f"{parent}@{step}", out=tmp_path / "branch", dry_run=True, progress=False)
        return "no unbroken run" in caplog.text

    parent = shutil.copytree(run, tmp_path / "parent")  # It has cooled down, by step 60.
    fl.train({"train.steps": 62, "optimizer.decay_fraction": 0.0}, out=parent, progress=False)
    assert says_so(62, {"train.steps": 200}) and says_so(60, {"train.steps": 200})
    fl.train({"train.steps": 63, "optimizer.clip": 0.5}, out=parent, progress=False)
    assert says_so(63, {"train.steps": 200}) and "optimizer.clip was changed" in caplog.text
    parent = run
    assert not says_so(40, {}) and "will not equal" not in caplog.text


@pytest.mark.parametrize(
    ("flops", "least", "most"), [(1e14, 0.7e6, 1.5e6), (2e18, 1e8, 2e8), (1.3e20, 0.9e9, 1.2e9)]
)
def test_a_budget_buys_about_twenty_tokens_for_each_parameter(tmp_path, flops, least, most):
    vocabulary = 1024 if flops < 1e15 else 32768
    (recipe := tmp_path / "a.toml").write_text(f"train.flops = {flops}\nmodel.vocab_size = {vocabulary}")
    facts = fl.describe(recipe)
    assert (
        least < facts["parameters"] < most
        and 12 < flops / facts["flops_per_token"] / facts["parameters"] < 32
    )


@pytest.mark.slow
def test_a_study_spends_its_budgets_tabulates_them_and_plots(text, tmp_path, caplog):
    grid = "[grid]\ntrain.flops = [1e9, 3e9]\nmodel.width = [16]"
    (file := tmp_path / "a.toml").write_text(
        f"[base]\ntokenizer.kind = 'bytes'\nparallel.strategy = 'single'\n{grid}"
    )
    fl.sweep(file, out=tmp_path / "study", data=text, progress=False)
    rows = list(csv.DictReader((tmp_path / "study/results.csv").read_text().splitlines()))
    assert [float(row["flops"]) for row in rows] == pytest.approx(
        [float(row["train.flops"]) for row in rows], rel=0.03
    )
    assert [row["model.width"] for row in rows] == ["16", "16"] and int(rows[1]["tokens"]) > int(
        rows[0]["tokens"]
    )
    for x in ("compute", "size"):
        axes = fl.plot(tmp_path / "study", x=x, out=tmp_path / "a.pdf").axes[0]
        assert axes.get_xscale() == axes.get_yscale() == "log" and axes.lines[-1].get_label().startswith(
            "L = "
        )


def test_runs_that_cannot_be_compared_are_not_plotted_together(long, run, translator_run, tmp_path, caplog):
    with pytest.raises(fl.UserError, match="cannot be compared"):
        fl.plot([run, translator_run], x="compute")
    cut = shutil.copytree(run, tmp_path / "cut")
    (cut / "metrics.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in metrics(run) if row["step"] < 50)
    )
    assert (
        len(fl.plot([long, cut], x="size").axes[0].lines[0].get_xdata()) == 1 and "unfinished" in caplog.text
    )


def test_the_fit_finds_a_known_law():
    """With L = A / N^a + B / D^b and C = 6ND, the best N goes as C^(b/(a+b)) and L as C^(-ab/(a+b))."""
    a, b, points = 0.3, 0.2, []
    for flops in (1e15, 1e16, 1e17):
        best = (a * 400 / (b * 100)) ** (1 / (a + b)) * (flops / 6) ** (b / (a + b))
        points += [
            Point(flops, n, 400 / n**a + 100 / (flops / 6 / n) ** b)
            for n in best * np.array([0.4, 0.8, 1.5, 3])
        ]
    flops, sizes, losses = zip(*(budget.best for budget in budgets_of(points)), strict=True)
    assert sizes[-1] == pytest.approx(best, rel=0.02)
    assert power_law(flops, sizes)[1] == pytest.approx(0.4) and power_law(flops, losses)[1] == pytest.approx(
        -0.12
    )
