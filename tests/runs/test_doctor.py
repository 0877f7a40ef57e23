"""Each of the doctor's checks passes on a sound machine, and fails on one that computes wrongly."""

import jax
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.decoding import beam
from flaxformer_lite.decoding.decoder import Decoder
from flaxformer_lite.runs import doctor, doctor_paths
from flaxformer_lite.runs.doctor_paths import FailedError
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from tests.helpers import random_params

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def on_one_device(monkeypatch):
    for settings in (doctor._RUN, doctor_paths._SHORT):
        monkeypatch.setitem(settings, "parallel.strategy", "single")


@pytest.fixture
def sabotage(monkeypatch):
    """Replaces a function, in programs that were traced already too."""

    def replace(*arguments):
        monkeypatch.setattr(*arguments)
        jax.clear_caches()

    yield replace
    jax.clear_caches()


@pytest.fixture
def verse(once, tmp_path):
    def train(folder):
        folder.mkdir()
        doctor._Trial(folder).train()

    (tmp_path / "run").symlink_to(once("verse", train) / "run")
    return RunDirectory(tmp_path / "run")


WRONG_KERNEL = "flaxformer_lite.layers.kernels.choice.blockwise_attention", lambda q, *_, **__: q


def test_the_doctor_passes_and_notices_a_wrong_kernel(monkeypatch):
    report = fl.doctor()
    assert report["ok"], report
    assert report["versions"]["jax"] == jax.__version__ and report["devices"]["count"] == 8
    assert [check["name"] for check in report["checks"]] == [
        "blockwise kernel",
        "train",
        "resume",
        "generate",
    ]
    assert np.all([check["tokens_per_second"] > 0 for check in report["checks"][1::2]])
    monkeypatch.setattr(*WRONG_KERNEL)
    with pytest.raises(FailedError, match="causal mask it is off by"):
        doctor.check_kernel("blockwise")


def test_a_precision_is_compared_with_the_plain_path(monkeypatch):
    assert 1e-5 < doctor_paths.check_gradient(dtype="float16")["difference"] < 0.01
    monkeypatch.setattr(*WRONG_KERNEL)
    with pytest.raises(FailedError, match="differs from the plain path"):
        doctor_paths.check_gradient()


@pytest.mark.parametrize("task", ["classification", "reward"])
def test_a_tasks_gradient_is_compared_with_the_plain_path(task, verse, monkeypatch):
    assert 1e-4 < doctor_paths.check_task(task, verse, dtype="bfloat16")["difference"] < 0.05
    monkeypatch.setattr(*WRONG_KERNEL)
    monkeypatch.setattr(doctor_paths, "run_training", lambda *_: None)
    with pytest.raises(FailedError, match="differs from the plain path"):
        doctor_paths.check_task(task, verse)


def test_a_beam_search_that_mixes_up_its_caches_is_noticed(tmp_path, sabotage):
    config = fl.ModelConfig(vocab_size=258, width=16, heads=2, layers=1, encoder_layers=1, context=32)
    params = random_params(config)
    params["output"] = params["output"].at[128:].set(0).at[:48].set(0)  # It writes letters.
    fl.Model(params, config, ByteTokenizer()).save(tmp_path)
    assert doctor_paths.check_beam(tmp_path)["difference"] < 1e-4
    sabotage(beam, "_inherited", lambda cache, *_, **__: cache)
    with pytest.raises(FailedError, match="differs from the plain path"):
        doctor_paths.check_beam(tmp_path)


def test_sampling_that_forgets_its_cache_is_noticed(verse, sabotage):
    assert doctor_paths.check_sampling(verse, "auto")["difference"] < 1e-4
    assert 1e-6 < doctor_paths.check_sampling(verse, "int8")["difference"] < 0.1
    advance = Decoder.advance
    sabotage(
        Decoder, "advance", lambda self, cache, *rest, **more: (advance(self, cache, *rest, **more)[0], cache)
    )
    with pytest.raises(FailedError, match="differs from the plain path"):
        doctor_paths.check_sampling(verse, "auto")
