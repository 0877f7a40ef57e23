"""Every test, and every command that a test starts, runs on eight simulated CPU devices and offline."""

import os

os.environ["JAX_PLATFORMS"] = "cpu"
# The models are tiny, so the time goes into compiling them.
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=8 --xla_backend_optimization_level=0"
    " --xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1"
    f" {os.environ.get('TEST_XLA_FLAGS', '')}"
)
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"

import jaxtyping

import tests.shapes  # noqa: F401

jaxtyping.install_import_hook(["flaxformer_lite.layers", "flaxformer_lite.model"], "tests.shapes.checked")

import hypothesis
import jax
import pytest

import flaxformer_lite as fl
from tests.helpers import TINY, TINY_TRANSLATOR, number_pairs, story

hypothesis.settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    os.environ["FLAXFORMER_LITE_CACHE"] = str(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    return folder


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "story.txt"
    path.write_text(story(), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    files = {"source": folder / "numbers.fr", "target": folder / "numbers.en"}
    for path, lines in zip(files.values(), zip(*number_pairs(), strict=True), strict=True):
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return files


@pytest.fixture(scope="session")
def run(tmp_path_factory, text):
    """A finished run of a language model. Copy it before changing it."""
    out = tmp_path_factory.mktemp("runs") / "story"
    fl.train(data=text, out=out, overrides=TINY, progress=False)
    return out


@pytest.fixture(scope="session")
def translator_run(tmp_path_factory, pairs):
    out = tmp_path_factory.mktemp("runs") / "numbers"
    fl.train(**pairs, out=out, overrides=TINY_TRANSLATOR, progress=False)
    return out


@pytest.fixture(scope="session")
def model(run):
    return fl.load(run)


@pytest.fixture(scope="session")
def translator(translator_run):
    return fl.load(translator_run)
