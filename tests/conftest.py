"""Every test, and every command that a test starts, runs on eight simulated CPU devices and offline."""

import contextlib
import gc
import os
import socket
from importlib import metadata
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
# The models are tiny, so the time goes into compiling them.
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=8 --xla_backend_optimization_level=0"
    " --xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1"
    f" {os.environ.get('TEST_XLA_FLAGS', '')}"
)
if metadata.version("jaxlib").startswith("0.10."):  # Its older code generator takes half the time.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
# Otherwise the path of the compilation cache is part of every key in it.
os.environ["JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES"] = "none"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
gc.set_threshold(100_000)  # Tracing makes a great many objects, and few are garbage.
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
# Before any client of a bucket is imported, so that none asks a cloud's metadata server.
os.environ |= dict(
    AWS_EC2_METADATA_DISABLED="true", AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test",
    NO_GCE_CHECK="true", AWS_DEFAULT_REGION="us-east-1", FSSPEC_GS_TOKEN="anon", FSSPEC_GCS_TOKEN="anon",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
)  # fmt: skip

import jaxtyping

import tests.shapes  # noqa: F401

jaxtyping.install_import_hook(["flaxformer_lite.layers", "flaxformer_lite.model"], "tests.shapes.checked")

import filelock
import hypothesis
import jax
import platformdirs
import pytest
from typer.testing import CliRunner

import flaxformer_lite as fl
from flaxformer_lite.cli.main import app
from tests.helpers import TINY, TINY_TRANSLATOR, number_pairs, story

hypothesis.settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A folder that all the workers see."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def once(shared):
    """`once(name, make)` is the path that `make(path)` wrote, in whichever worker came first."""

    def made(name, make):
        with filelock.FileLock(shared / f"{name}.lock"):
            if not (shared / name).exists():
                make(shared / name)
        return shared / name

    return made


@pytest.fixture(scope="session", autouse=True)
def cache(shared):
    """Tokens and downloads are made afresh for each session. Compiled programs last, as they do for users."""
    folder, compiled = (
        shared / "cache",
        Path(platformdirs.user_cache_dir("flaxformer_lite"), "compiled-tests"),
    )
    for each in (folder, compiled):
        each.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / "compiled").symlink_to(compiled)
    os.environ["FLAXFORMER_LITE_CACHE"] = str(folder)
    jax.config.update("jax_compilation_cache_dir", str(compiled))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    return folder


@pytest.fixture(autouse=True)
def offline(request, monkeypatch):
    """Outside tests/verify, naming any host but this one fails the test.

    Commands are told to stay offline.
    """
    if "verify" in request.path.parts:
        return
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        if host not in (None, "127.0.0.1", "localhost"):
            pytest.fail(f"A test asked for the host {host}.")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)


@pytest.fixture(scope="session")
def text(once):
    return once("story.txt", lambda path: path.write_text(story(), encoding="utf-8"))


@pytest.fixture(scope="session")
def pairs(once):
    source, target = ("\n".join(lines) + "\n" for lines in zip(*number_pairs(), strict=True))
    return {
        "source": once("numbers.fr", lambda path: path.write_text(source)),
        "target": once("numbers.en", lambda path: path.write_text(target)),
    }


@pytest.fixture(scope="session")
def run(once, text):
    """A finished run of a language model. Copy it before changing it."""
    return once("story-run", lambda out: fl.train(data=text, out=out, overrides=TINY, progress=False))


@pytest.fixture(scope="session")
def translator_run(once, pairs):
    return once(
        "numbers-run", lambda out: fl.train(**pairs, out=out, overrides=TINY_TRANSLATOR, progress=False)
    )


@pytest.fixture(scope="session")
def model(run):
    return fl.load(run)


@pytest.fixture(scope="session")
def translator(translator_run):
    return fl.load(translator_run)


@pytest.fixture
def invoke(monkeypatch):
    """Runs a command in this process, which is quicker, and returns its standard output."""
    monkeypatch.setattr("flaxformer_lite.api.setup", lambda: None)

    def run(*arguments, **options):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run
