"""The docs' examples run, their links lead somewhere, and the reference is complete."""

import doctest
import importlib
import re
import shlex
import tomllib

import jax
import pytest

from experiments.ideas import patch_encoder
from flaxformer_lite.recipes.request import make_request, parse_overrides
from flaxformer_lite.recipes.schema import KEY_TYPES
from tests import interface
from tests.helpers import ROOT, examples

PAGES = {path: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


@pytest.mark.slow
@pytest.mark.parametrize("page", ["formulas.md", "extending.md"])
def test_the_examples_run(page, tmp_path, monkeypatch, invoke):
    """They make their own assertions. Those that download GPT-2 are run by tests/verify."""
    monkeypatch.chdir(tmp_path)
    offline = [code for code in examples(f"docs/{page}") if "gpt2" not in code]
    assert sum("assert" in code for code in offline) >= 4
    with jax.numpy_rank_promotion("allow"):
        exec("\n".join(offline), {"__name__": "example"})
    for line in re.findall(r"^flaxformer-lite (.*)", PAGES[ROOT / "docs" / page], re.MULTILINE):
        assert "joy" in invoke(*shlex.split(line))


@pytest.mark.slow
def test_an_encoder_learns_from_vectors():
    assert patch_encoder.accuracy() > 0.9


@pytest.mark.parametrize("module", ["model.transformer", "model.presets"])
def test_the_docstrings_examples_run(module):
    result = doctest.testmod(importlib.import_module(f"flaxformer_lite.{module}"))
    assert result.attempted and not result.failed


def test_links_lead_to_files_and_headings():
    for path, text in PAGES.items():
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
            target = (path.parent / name).resolve() if name else path
            assert target.exists(), f"{path.name}: {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", PAGES[target].lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], path.name


def test_commands_use_real_flags_keys_and_recipes():
    in_table = re.findall(r"(?:\| |<br>)`(\w+ [^`]*)`", PAGES[ROOT / "README.md"])
    text = "\n".join(PAGES.values()).replace("\\\n", "")
    for line in in_table + re.findall(r"flaxformer-lite (\w+ [^`\n#]*)", text):
        command, *words = shlex.split(line.rstrip('"') if line.count('"') % 2 else line)
        assert {word for word in words if word.startswith("--")} <= interface.flags()[command].keys(), line
        assert all((ROOT / word).exists() for word in words if word.startswith("experiments/")), line
        parse_overrides([words[index + 1] for index, word in enumerate(words) if word == "--set"])


def test_the_reference_is_complete():
    reference, recipes = PAGES[ROOT / "docs/reference.md"], PAGES[ROOT / "docs/recipes.md"]
    for name, function in interface.callables().items():
        entry = re.search(
            rf"`{name.rpartition('.')[2]}(?:\((.*?)\))?`", reference[reference.index("## Runs") :]
        )
        assert entry, name
        if listed := re.search(rf"^\|[^|]*`{name.rpartition('.')[2]}\((.*?)\)`", reference, re.MULTILINE):
            assert re.findall(r"\w+", listed[1]) == [p.name for p in interface.parameters(function)], name
    for command, options in interface.flags().items():
        shared = reference[reference.index("Commands that load") :].partition("\n\n")[0]
        row = re.search(rf"^\| `{command}[ `].*", reference, re.MULTILINE)[0] + shared
        assert [option for option in options if option.startswith("--") and f"`{option}" not in row] == []
    assert [key for key in KEY_TYPES if f"`{key}`" not in recipes] == []
    assert make_request(tomllib.loads(re.search(r"```toml\n(.*?)```", recipes, re.DOTALL)[1])).settings


def test_every_benchmark_is_described():
    from experiments.benchmarks.__main__ import BENCHMARKS

    assert [name for name in BENCHMARKS if f"`{name}`" not in PAGES[ROOT / "docs/results.md"]] == []
