import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flaxformer_lite as fl
from flaxformer_lite.layers.parameters import flatten
from flaxformer_lite.recipes.defaults import fitted_length
from flaxformer_lite.recipes.request import make_request, parse_overrides
from flaxformer_lite.recipes.schema import Train, make_recipe
from flaxformer_lite.tasks import TASKS
from flaxformer_lite.training.optimizers import rate_factor
from tests.helpers import ROOT, plan_for


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("optimizer.learning_rate=3e-4", 3e-4),
        ("train.steps=1e4", 10_000),
        ("train.steps = 1_000", 1000),
        ("model.bias=True", True),
        ("model.positions=none", "none"),
        ("model.window=None", None),
        ("model.norm='layer'", "layer"),
        ("data.source=007", "007"),
        ("data.train=a,b=c.txt", ["a,b=c.txt"]),
        ("data.train=[1] notes.txt", ["[1] notes.txt"]),
        ('data.train=["a", "b"]', ["a", "b"]),
        ("model.rotary_scaling=[8, 1, 4, 8192]", [8, 1, 4, 8192]),
    ],
)
def test_values_as_people_type_them(text, value):
    assert list(parse_overrides([text]).values()) == [value]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps=5", "Did you mean train.steps"),
        ("train.steps=1.5", "integer"),
        ("train.steps=0", "greater"),
        ("train.steps", "KEY=VALUE"),
        ("optimizer.learning_rate=nan", "finite"),
        ("optimizer.kind=sgd", "'muon' or 'adamw'"),
        ("model.width=none", "integer"),
        ("train.epochs=1e308", "less than"),
        ("optimizer.warmup_steps=" + "9" * 20, "less than"),
    ],
)
def test_bad_values_are_named(text, message):
    with pytest.raises(fl.UserError, match=message):
        parse_overrides([text])


@given(
    st.fixed_dictionaries(
        {"model.vocab_size": st.integers(1, 10**6)},
        optional={
            "model.dropout": st.floats(0, 0.99),
            "model.window": st.none() | st.integers(1, 99),
            "model.gated": st.booleans(),
            "optimizer.learning_rate": st.floats(1e-9, 10),
            "data.train": st.lists(st.text(min_size=1), max_size=2),
        },
    )
)
def test_a_recipe_survives_being_stored(settings):
    recipe = make_recipe(parse_overrides(settings))
    assert make_recipe(flatten(json.loads(recipe.model_dump_json()))) == recipe
    assert settings.items() <= recipe.settings().items()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_saved_on_windows(tmp_path, encoding):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/é.txt").touch()
    (tmp_path / "a.TOML").write_bytes(
        "[data]\r\ntrain = 'sub\\é.txt'\r\n[train]\r\nsteps = 1e3".encode(encoding)
    )
    assert make_request(tmp_path / "a.TOML").settings == {
        "data.train": [str(tmp_path / "sub/é.txt")],
        "train.steps": 1000,
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a = "C:\\users"', "single quotes"),
        ("a = " + "[" * 9999, "nested|not a valid"),
        ("#" * 2_000_000, "too long"),
    ],
    ids=["path", "deep", "long"],
)
def test_a_bad_recipe_file_is_named(tmp_path, content, message):
    (tmp_path / "a.toml").write_text(content)
    with pytest.raises(fl.UserError, match=message):
        make_request(tmp_path / "a.toml")


@pytest.mark.parametrize("recipe", sorted((ROOT / "experiments").glob("*.toml")), ids=lambda path: path.stem)
def test_the_shipped_recipes_are_valid(recipe):
    facts = fl.describe(recipe)
    limits = {"shakespeare": 1_000_000, "multi30k": 2_600_000, "ptb": 4_800_000, "gpt2": 124_500_000}
    assert facts["parameters"] < limits[recipe.stem.partition("_")[0]]
    assert "llama" not in recipe.name or facts["export"] == {"family": "Llama", "needs": []}


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("gpt2", 124_439_808),
        ("gpt3-175b", 174_604_259_328),
        ("llama3-405b", 405_853_388_800),
        ("original", 63_082_496),
    ],
)
def test_presets_have_their_published_sizes(name, count):
    assert fl.describe(name)["parameters"] == count


@pytest.mark.parametrize(
    ("data", "batches_in_a_pass", "steps"),
    [
        ({}, 90, 360),
        ({"data.train": ("a",)}, 90, 720),
        ({"data.source": "a", "data.target": "b"}, 50, 800),
        ({"data.source": "a", "data.target": "b"}, 240, 1600),
        ({"data.source": "a", "data.target": "b"}, 1000, 6000),
    ],
)
def test_the_length_of_a_run_follows_the_documented_rules(data, batches_in_a_pass, steps):
    task = TASKS["translation" if "data.source" in data else "language modelling"]
    rows = SimpleNamespace(
        count=16 * batches_in_a_pass, length=128, tokens=2048 * batches_in_a_pass, is_finite=True
    )
    fitted = fitted_length(Train(batch_size=16), task, rows, rows.count, parameters=700_000, is_demo=not data)
    assert fitted.steps == steps


def test_the_original_preset_brings_its_schedule():
    optimizer = plan_for({"preset": "original"}).spec.recipe.optimizer
    steps = np.array([1, 2000, 4000, 50_000])
    np.testing.assert_allclose(
        optimizer.learning_rate * rate_factor(optimizer, 10**5, steps - 1),
        512**-0.5 * np.minimum(steps**-0.5, steps * 4000**-1.5),
        rtol=1e-5,
    )


def test_describe_shards_state_and_bounds_a_windowed_cache():
    one, eight = (
        fl.describe("gpt2", devices=n, overrides={"optimizer.kind": "adamw"})["memory"] for n in (1, 8)
    )
    assert one["optimizer"] == 2 * one["weights"] == 8 * 124_439_808 == 8 * eight["optimizer"]
    assert (
        one["cache"]
        == 12 * 2 * 1024 * 768 * 4
        == 8 * fl.describe("gpt2", overrides={"model.window": 128})["memory"]["cache"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"model.gated": True, "model.qk_norm": False, "train.batch_size": 2},
        {"model.remat": True, "model.scan": True},
    ],
    ids=["default", "gated", "remat"],
)
def test_the_memory_estimate_is_near_the_compilers(changes):
    settings = {
        "model.vocab_size": 512,
        "model.context": 128,
        "train.batch_size": 16,
        "optimizer.kind": "adamw",
    } | changes
    shape = {f"model.{k}": v for k, v in dataclasses.asdict(fl.ModelConfig(vocab_size=512)).items()}
    facts = fl.describe("gpt2", overrides=shape | settings)
    analysis = (
        plan_for(shape | settings | {"parallel.strategy": "single"}).lower().compile().memory_analysis()
    )
    assert facts["memory"]["training"] == pytest.approx(
        analysis.argument_size_in_bytes + analysis.temp_size_in_bytes, rel=0.35
    )
