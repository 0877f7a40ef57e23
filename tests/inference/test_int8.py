import shutil

import jax
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.inference.model import decoder_of
from flaxformer_lite.layers.kernels.quantized import Transposed, quantize, quantized_product
from flaxformer_lite.layers.parameters import flatten, unflatten
from tests import reference
from tests.helpers import (
    assert_close,
    assert_identical,
    assert_matches_reference,
    ids,
    metrics,
    normal,
    random_params,
)


def widened(params):
    """In NumPy, from the parts of each quantized matrix."""

    def wide(x):
        if not hasattr(x, "columns"):
            return np.asarray(x)
        a, b = map(np.asarray, x.adapter or (np.zeros((1, 1)),) * 2)
        return np.asarray(x.values) * np.asarray(x.rows) * np.asarray(x.columns) + np.asarray(x.means) + a @ b

    return unflatten({path: wide(x) for path, x in flatten(params).items()})


def test_a_large_row_or_column_or_offset_costs_the_others_no_precision():
    matrix, sizes = np.array(normal(300, 40)), np.ones((300, 40), np.float32)
    sizes[7] *= 30
    sizes[:, 3] *= 30
    offsets = 100 * (np.arange(40) == 5)
    error = np.abs((np.asarray(quantize(matrix * sizes + offsets)) - offsets) / sizes - matrix)
    assert error.mean(axis=0).max() < 0.02 and not np.asarray(quantize(0 * matrix)).any()


def test_a_columns_rounding_errors_cancel():
    matrices = np.asarray(normal(2, 600, 40))
    error = np.asarray(quantize(matrices)) - matrices
    assert np.abs(error).max() > 1e-3 and np.abs(error.sum(axis=1)).max() < 1e-3


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("tokens", "for_decoding"), [(1, False), (1, True), (9, True), (70, False), (70, True)]
)
def test_products_and_their_gradients_are_those_of_the_widened_matrix(tokens, for_decoding, transposed):
    kernel = jax.device_put(quantize(np.asarray(normal(12, 12)) / 4))
    wide = widened({"w": kernel})["w"]
    kernel = kernel.replace(values=Transposed(kernel.values.T)) if for_decoding else kernel
    assert_close(np.asarray(kernel), wide)
    assert_matches_reference(
        lambda x: quantized_product(x, kernel, transposed=transposed),
        lambda x: x @ (wide.T if transposed else wide),
        normal(tokens, 12, seed=1),
    )


def test_a_rows_product_survives_outliers_and_ignores_the_other_rows():
    kernel, x = jax.device_put(quantize(np.asarray(normal(256, 64)))), np.array(normal(12, 256, seed=1))
    x[0, 3], x[1, 9], x[2], x[3] = 100, -100, 0, 1e6 * x[3]
    expected, kernel = x[:2] @ widened({"w": kernel})["w"], kernel.replace(values=Transposed(kernel.values.T))
    together = jax.jit(quantized_product)(x, kernel)
    assert np.abs(together[:2] - expected).max() < 0.1 and not together[2].any()  # One byte is 10 off.
    assert np.abs(together[:2] - jax.jit(quantized_product)(x[:2], kernel)).max() < 0.01


def test_decoding_transposes_the_bytes_and_gives_them_back_as_declared(model, tmp_path):
    config = fl.ModelConfig(vocab_size=300, width=16, heads=2, layers=1, ff_width=4096)
    fl.Model(random_params(config), config, model.tokenizer).save(tmp_path / "saved")
    used, fresh = (fl.load(tmp_path / "saved", dtype="int8") for _ in range(2))
    params, tokens = decoder_of(used).params, ids(1, 9)
    assert isinstance(params["decoder"]["blocks"]["0"]["feed_forward"]["up"]["kernel"].values, Transposed)
    expected = reference.logits(widened(fresh.params), config, tokens[0])
    assert_close(jax.jit(fl.forward, static_argnums=1)(params, config, tokens)[0], expected, 2e-3)
    assert_identical(used.params, fresh.params)


@pytest.mark.slow
def test_a_run_loads_in_a_quarter_of_the_bytes_and_can_be_saved_and_exported(run, model, text, tmp_path):
    small, tokens = fl.load(run, dtype="int8", tensor=2), ids(1, 9, below=300)
    sizes = [sum(x.nbytes for x in jax.tree.leaves(each.params)) for each in (small, model)]
    assert sizes[0] / sizes[1] < 0.45  # At a width of 32, the scales still count.
    wide = widened(small.params)
    expected = reference.logits(wide, model.config, tokens[0])
    assert_close(fl.forward(small.params, small.config, tokens)[0], expected, 2e-3)
    assert_close(*(fl.evaluate(each, data=text)["perplexity"] for each in (small, model)), 0.005)
    assert len({each.generate(["A dog"], max_tokens=6, temperature=0)[0] for each in (small, model)}) == 1

    small.save(tmp_path / "saved")
    assert_close(fl.load(tmp_path / "saved").params, wide, 1e-6)
    fl.export(small, out=tmp_path / "exported")
    again = fl.load(tmp_path / "exported", dtype="int8")
    assert_close(fl.forward(again.params, again.config, tokens)[0], expected, 0.1)


def test_experts(model, tmp_path):
    config = fl.ModelConfig(vocab_size=300, width=16, heads=2, layers=1, experts=3, tie_output=True)
    fl.Model(random_params(config), config, model.tokenizer).save(tmp_path / "saved")
    small, tokens = fl.load(tmp_path / "saved", dtype="int8"), ids(1, 9)
    expected = reference.logits(widened(small.params), config, tokens[0])
    assert_close(fl.forward(small.params, config, tokens)[0], expected, 2e-3)


@pytest.mark.slow
def test_lora_trains_on_an_int8_base_and_resumes_without_its_model(run, tmp_path):
    (data := tmp_path / "new.txt").write_text("the moon sees The cat.\n" * 200)
    (held := tmp_path / "held.txt").write_bytes(data.read_bytes()[-460:])
    base, out = shutil.copytree(run, tmp_path / "base"), tmp_path / "lora"
    settings = {"lora.rank": 2, "lora.dtype": "int8", "train.steps": 20, "parallel.strategy": "single"}
    fl.train(settings | {"train.batch_size": 4}, init=base, data=data, out=out, progress=False)
    shutil.rmtree(base)
    tuned = fl.train({"train.steps": 21, "parallel.strategy": "fsdp"}, out=out, progress=False)
    losses = [row["valid_loss"] for row in metrics(out) if "valid_loss" in row]
    assert losses[-1] < losses[0] - 0.1 and tuned.params["embedding"].values.dtype == np.int8
    assert_close(fl.load(out).params, widened(tuned.params), 1e-5)
    assert_close(fl.evaluate(tuned, data=held)["loss"], min(losses), 1e-3)
    with pytest.raises(fl.UserError, match=r"needs lora\.rank"):
        fl.train({"lora.dtype": "int8"}, init=run, data=data, out=tmp_path / "other")
