"""Weights in four bits, and a LoRA base in any precision."""

import jax
import numpy as np
import pytest
from scipy import stats

import flaxformer_lite as fl
from flaxformer_lite.layers.kernels.four_bits import LEVELS, FourBits
from flaxformer_lite.layers.kernels.quantized import quantized_product
from flaxformer_lite.layers.parameters import flatten, unflatten
from tests import reference
from tests.helpers import (
    assert_close,
    assert_identical,
    assert_matches_reference,
    ids,
    metrics,
    normal,
    pretending,
    tiny_model,
)

LLAMA = dict(width=64, ff_width=128, activation="silu", gated=True, qk_norm=False)


def unpacked(matrix):
    """One weight at a time, as the layout is documented."""
    codes, scales = np.asarray(matrix.codes), np.asarray(matrix.scales)
    rows = [
        LEVELS[codes[i // 64 * 32 + i % 32] // (16 if i % 64 >= 32 else 1) % 16] * scales[i // 64]
        for i in range(matrix.shape[0])
    ]
    return np.array(rows)


def test_the_levels_are_nf4s_and_each_weight_gets_the_nearest():
    assert_close(LEVELS[[0, 1, 7, 8, 14, 15]], np.array([-1, -0.696193, 0, 0.079580, 0.722957, 1]), 1e-5)
    matrix = np.array(stats.t(5).rvs((192, 7), random_state=0), np.float32)
    matrix[:64, 0] = 0
    found, blocks = FourBits.of(matrix), matrix.reshape(3, 64, 7)
    largest = np.abs(blocks).max(axis=1, keepdims=True)
    nearest = LEVELS[np.abs(blocks[..., None] - LEVELS * largest[..., None]).argmin(axis=-1)] * largest
    assert_close(np.asarray(found), unpacked(found), 1e-6)
    assert np.square(unpacked(found) - matrix).sum() < np.square(nearest - blocks).sum()
    assert found.codes.nbytes + found.scales.nbytes == matrix.size * 4.5 / 8


def test_a_merged_adapter_is_not_rounded_away():
    widened = np.asarray(FourBits.of(np.asarray(normal(128, 64))))
    assert_close(np.asarray(FourBits.of(widened)), widened, 1e-5)
    with pytest.raises(fl.UserError, match="would undo the tuning"):
        FourBits.of(widened + 0.02 * np.asarray(normal(128, 64, seed=1)))


@pytest.mark.parametrize("transposed", [False, True])
def test_products_and_their_gradients_are_those_of_the_widened_matrix(transposed):
    kernel = jax.device_put(FourBits.of(np.asarray(normal(128, 128)) / 8))
    wide = unpacked(kernel).T if transposed else unpacked(kernel)
    assert_matches_reference(
        lambda x: quantized_product(x, kernel, transposed=transposed), lambda x: x @ wide, normal(3, 128)
    )


def test_a_model_in_four_bits_computes_what_its_widened_weights_do(tmp_path):
    tiny_model(**LLAMA).save(tmp_path)
    model, tokens = fl.load(tmp_path, dtype="int4"), ids(1, 9)
    assert sum(isinstance(x, FourBits) for x in flatten(model.params).values()) == 7
    wide = unflatten({path: np.asarray(x) for path, x in flatten(model.params).items()})
    expected = reference.stack(wide["decoder"], model.config, wide["embedding"][tokens[0]], None, True)
    assert_close(fl.forward(model.params, model.config, tokens)[0], expected @ wide["output"].T, 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "held"), [("int4", "int4"), ("auto", "bfloat16")])
def test_lora_on_a_small_base_resumes_loads_and_exports(dtype, held, text, tmp_path, caplog):
    fl.export(tiny_model(**LLAMA), out=tmp_path / "base")
    settings = {"lora.rank": 2, "lora.dtype": dtype, "train.steps": 4, "train.batch_size": 2}
    settings |= {"parallel.strategy": "single", "model.kernel": "plain"}
    settings |= {"train.only": "decoder.norm"} if dtype == "auto" else {}
    options = dict(init=tmp_path / "base", data=text, progress=False)
    with pretending("gpu" if dtype == "auto" else "cpu", 8.0):
        fl.train(settings, **options, out=tmp_path / "whole")
        fl.train(settings, **options, out=tmp_path / "cut", callbacks=[lambda e: e.step == 1 and e.stop()])
        fl.train(settings, **options, out=tmp_path / "cut")
    assert fl.train(settings, **options, out=tmp_path / "cut", dry_run=True)["base_dtype"] == held
    whole, cut = (fl.load(tmp_path / name, checkpoint="latest") for name in ("whole", "cut"))
    assert_identical(cut.params, whole.params)
    losses = [row["valid_loss"] for row in metrics(tmp_path / "whole") if "valid_loss" in row]
    assert losses[-1] < losses[0]
    fl.export(tmp_path / "whole", out=tmp_path / "merged")
    assert_close(fl.load(tmp_path / "merged").score(["The cat"]), whole.score(["The cat"]))
    if held == "int4":
        with pytest.raises(fl.UserError, match="PEFT would use another"):
            fl.export(tmp_path / "whole", out=tmp_path / "adapter", format="peft")
