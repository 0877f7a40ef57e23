import csv
import functools
import json
import shutil
import statistics

import pytest

import flaxformer_lite as fl
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.recipes.resolving import resolve
from flaxformer_lite.runs.sweeps import Sweep
from tests.helpers import ROOT, TINY, contents, metrics

BASE = "[base]\n" + "".join(
    f"{key} = {json.dumps(value)}\n"
    for key, value in (TINY | {"model.dropout": 0.0, "train.steps": 20}).items()
)


@pytest.mark.slow
def test_a_sweep_tabulates_goes_past_divergence_and_resumes(text, tmp_path):
    (tmp_path / "extra.py").write_text("def width(model):\n    return {'width': model.config.width}\n")
    file, out = tmp_path / "sweep.toml", tmp_path / "out"
    file.write_text(
        f'seeds = [0, 1]\nmeasure = "extra:width"\n{BASE}'
        '[variants."=wild|<b>$x$"]\noptimizer = {learning_rate = 1e30, adam_learning_rate = 1e30}\n'
        "[variants.calm]\n"
    )
    wild, calm = fl.sweep(file, out=out, data=text, progress=False)
    losses = [metrics(out / f"calm/seed-{seed}")[-1]["valid_loss"] for seed in (0, 1)]
    assert (calm["valid_loss"], calm["valid_loss_std"], calm["width"]) == pytest.approx(
        (statistics.mean(losses), statistics.stdev(losses), 32)
    )
    assert (wild["diverged"], calm["diverged"]) == (2, 0) and losses[0] != losses[1]
    assert r"| =wild\|\<b\>\$x\$ | 2 | 2 |" in (out / "results.md").read_text()
    with (out / "results.csv").open() as table:
        assert [row["variant"] for row in csv.DictReader(table)] == ["'=wild|<b>$x$", "calm"]

    before = contents(out / "calm")
    (out / "calm/seed-1.json").unlink()
    assert fl.sweep(file, out=out, data=text, progress=False) == [wild, calm]
    with pytest.raises(fl.UserError, match=r"optimizer\.clip = None, and now it is 2"):
        fl.sweep(file, out=out, data=text, overrides={"optimizer.clip": 2}, progress=False)
    assert contents(out / "calm") == before and (out / "loss.png").exists()


CODE = """
import flaxformer_lite as fl

def damped(x, update):
    return x + 0.5 * update

def measure(model):
    return {"=1+1": 2}

def watch(event):
    event.log(mine=7)
"""


@pytest.mark.slow
def test_no_figure_outlives_its_data_its_part_or_its_measure(text, tmp_path):
    code, data, out = tmp_path / "stale_code.py", tmp_path / "a.txt", tmp_path / "out"
    code.write_text(CODE)
    data.write_bytes(text.read_bytes())
    (file := tmp_path / "sweep.toml").write_text(
        f'measure = "stale_code:measure"\n{BASE}parts.residual = "stale_code:damped"\n'
        'train.callback = "stale_code:watch"\n[variants." =2+2 ~~s~~"]\n'
    )
    sweep = functools.partial(fl.sweep, file, out=out, data=data, progress=False)
    (row,) = sweep()
    assert (row["=1+1"], row["mine"], row["parameters"]) == (2, 7, 2 * 300 * 32 + 12 * 32**2 + 3 * 32 + 32)
    header, cells = csv.reader((out / "results.csv").read_text().splitlines())
    assert "'=1+1" in header and cells[0] == "' =2+2 ~~s~~"
    assert r"| =2+2 \~\~s\~\~ |" in (out / "results.md").read_text()

    code.write_text(CODE.replace(": 2}", ": 3}"))
    assert sweep() == [row | {"=1+1": 3}]
    data.write_bytes(text.read_bytes() + b"More.\n")
    with pytest.raises(fl.UserError, match="its training text is not the text"):
        sweep()
    data.write_bytes(text.read_bytes())
    (record,) = out.glob("*/seed-0.json")
    kept = record.read_text()
    record.write_text(json.dumps(json.loads(kept) | {"result": {"valid_loss": "low"}}))
    with pytest.raises(fl.UserError, match=r"seed-0\.json is damaged \(result\.valid_loss"):
        sweep()
    record.write_text(kept)
    code.write_text(CODE.replace("0.5", "0.25"))
    with pytest.raises(fl.UserError, match=r"code of parts\.residual .* has changed"):
        sweep()


def test_a_grid_is_every_combination(tmp_path):
    (tmp_path / "a.toml").write_text("[grid]\nmodel.heads = [1, 2]\nmodel.norm = ['rms', 'layer']\n")
    trials = Sweep(tmp_path / "a.toml", tmp_path / "out", {}).trials
    assert [trial.variant for trial in trials] == [
        f"heads={h}, norm={n}" for h in (1, 2) for n in ("rms", "layer")
    ]
    assert trials[-1].request.settings == {"model.heads": 2, "model.norm": "layer", "train.seed": 0}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sedes = [1]", "Did you mean seeds"),
        ("[variants.a]\n[variants.b]\nmodel.haeds = 1", "model.heads"),
        ("[grid]\nmodel.heads = 1", "list"),
        ("[variants.a]", "other files"),
    ],
)
def test_a_bad_sweep_stops_before_training(tmp_path, content, message):
    (tmp_path / "a.toml").write_text(content)
    with pytest.raises(fl.UserError, match=message):
        fl.sweep(tmp_path / "a.toml", out=tmp_path)


@pytest.mark.parametrize(
    "file", sorted((ROOT / "experiments/ablations").glob("[0-9]*.toml")), ids=lambda path: path.stem
)
def test_the_shipped_ablations_are_valid(file, tmp_path):
    trials = Sweep(file, tmp_path, {}).trials
    assert (
        len(trials)
        == 3 * len({json.dumps(trial.request.settings | {"train.seed": 0}) for trial in trials})
        >= 6
    )


@pytest.mark.parametrize(
    ("later", "rate"),
    [("", 0.01), ("optimizer.learning_rate = 0.02", 0.02), ("optimizer.kind = 'adamw'", 0.4 / 8)],
)
def test_a_sweeps_later_trials_keep_the_defaults_it_began_with(later, rate, text, tmp_path):
    (file := tmp_path / "sweep.toml").write_text(f"[variants.later]\n{later}\n[variants.earlier]")
    shutil.copytree(ROOT / "tests/fixtures/format_1/language_model", tmp_path / "out/earlier/seed-0")
    copy = tmp_path / "out/earlier/seed-0/config.json"  # As if it had been given no rate.
    copy.write_text(copy.read_text().replace('"learning_rate": 0.03', '"learning_rate": 0.01'))
    (tmp_path / "out/.sweep").touch()
    assert resolve(make_request(files={"data": text})).recipe.optimizer.learning_rate == 0.025

    def train(request, *_):
        raise LookupError(resolve(request).recipe.optimizer)

    with pytest.raises(LookupError) as caught:
        Sweep(file, tmp_path / "out", {"data.train": [str(text)]}).run(train)
    (found,) = caught.value.args
    assert (found.learning_rate, found.adam_learning_rate) == (rate, None)
    assert (found.weight_decay, found.momentum, found.decay_fraction) == (0.1, 0.9, 0.7)
