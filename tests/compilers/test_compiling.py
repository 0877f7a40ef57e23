"""The vendors' own compilers, without the hardware. Each test runs where its compiler is installed."""

import dataclasses
import json
import logging
import os
import re
from importlib import metadata

import jax
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.decoding import beam, generate
from flaxformer_lite.decoding.decoder import Decoder, pad_rows
from flaxformer_lite.decoding.sampling import make_sampler
from flaxformer_lite.hardware.compilers import described_target, rates_of
from flaxformer_lite.hardware.layout import mesh_of
from flaxformer_lite.hardware.target import targeting
from flaxformer_lite.hardware.traffic import traffic_of
from flaxformer_lite.inference.loading import inference_layout
from flaxformer_lite.layers.kernels.products import times_table
from flaxformer_lite.model.specs import count_parameters, model_specs
from flaxformer_lite.model.storing import abstract_params
from flaxformer_lite.runs.description import compiled_bytes
from tests.helpers import ROOT, cli, plan_for
from tests.seeing import noise, seeing_model
from tests.tasks.test_pictures import talk, write_lines
from tests.tasks.test_transcription import plan

INSTALLED = {found.name.replace("_", "-"): found.version for found in metadata.distributions()}
OLD_LIBTPU = INSTALLED.get("libtpu") in ("0.0.17", "0.0.21.1")
tpu = pytest.mark.skipif("libtpu" not in INSTALLED or OLD_LIBTPU, reason="needs a present libtpu")
old_tpu = pytest.mark.skipif(not OLD_LIBTPU, reason="needs the libtpu of Kaggle, or of Colab in August 2026")
gpu = pytest.mark.skipif("jax-cuda13-pjrt" not in INSTALLED, reason="needs jax[cuda13]")

SMALL = dict(vocab_size=256, width=128, heads=2, layers=1, context=128, ff_width=128)


def settings(**changes):
    return {"model": SMALL, "optimizer.kind": "adamw", "train.batch_size": 8} | changes


def step_text(device, recipe):
    with targeting(described_target(device)):
        return plan_for(recipe).lower().compile().as_text()


def decoder_on(config, tensor=None, dtype="bfloat16"):
    specs, dtype = model_specs(config), jax.numpy.dtype(dtype)
    layout = inference_layout(config, dtype.itemsize * count_parameters(specs), tensor)
    params = abstract_params(layout, specs, dtype)
    mask = jax.ShapeDtypeStruct((config.vocab_size,), bool, sharding=layout.whole)
    return Decoder(params, mask, mask, config, (), mesh_of(jax.tree.leaves(params)[0]))


def lowered_sampling(decoder, prompt, size):
    """Reading a prompt, and the loop that writes."""
    one, source = np.ones(1, np.int32), pad_rows([[1]], 128) if decoder.config.encoder_layers else None
    rows = generate.Rows(
        one, one, np.zeros((1, decoder.config.vocab_size), bool), one, one, one.astype(np.uint32)
    )

    def run(decoder, ids):
        cache = generate.prefill.__wrapped__(decoder, ids, source, size)
        return generate._write.__wrapped__(
            decoder, cache, rows, make_sampler(0.8, 5, 0.9, 1.1), 4, 0, scored=True
        )

    return jax.jit(run).lower(decoder, pad_rows([[1]], prompt))


@tpu
@pytest.mark.parametrize("encoder_layers", [0, 1], ids=["language model", "translator"])
@pytest.mark.parametrize(("device", "strategy"), [("v5e-1", "single"), ("v5e-8", "pmap"), ("v6e-4", "fsdp")])
def test_train_steps_compile_with_splash(device, strategy, encoder_layers):
    program = step_text(
        device, settings(**{"model.encoder_layers": encoder_layers, "parallel.strategy": strategy})
    )
    assert "tpu_custom_call" in program and "bf16" in program
    assert bool(re.search("all-(reduce|gather)", program)) == (strategy != "single")


@tpu
def test_muon_experts_exact_float32_and_tensor_parallelism_compile():
    changes = {"optimizer.kind": "muon", "model.experts": 4, "model.dtype": "float32", "parallel.tensor": 2}
    assert "tpu_custom_call" in step_text("v5e-4", settings(**changes, **{"parallel.strategy": "fsdp"}))


@pytest.mark.parametrize("device", [pytest.param("v5e-1", marks=tpu), pytest.param("h100", marks=gpu)])
def test_the_decoding_loops_compile_without_a_second_copy_of_the_weights(device):
    config = fl.ModelConfig(**SMALL | dict(encoder_layers=1, ff_width=8192))
    with targeting(described_target(device)):
        decoder = decoder_on(config)
        memory = lowered_sampling(decoder, 128, 128).compile().memory_analysis()

        def search(decoder):
            start = beam._begin.__wrapped__(
                decoder, pad_rows([[1], [2]], 32), 0, np.ones(2, np.int32), 16, 16, 2, 1
            )
            return beam._advance.__wrapped__(decoder, beam.Rules(), start, 1.0, 0).finished

        assert "while" in jax.jit(search).lower(decoder).compile().as_text()
    assert (
        memory.temp_size_in_bytes
        < 0.8 * memory.argument_size_in_bytes
        < 2 * count_parameters(model_specs(config))
    )


@tpu
def test_describe_reports_the_compilers_count_and_what_does_not_fit(text, tmp_path):
    (recipe := tmp_path / "a.toml").write_text(
        f"data.train = '{text}'\noptimizer.kind = 'adamw'\nmodel.layers = 1"
    )
    facts = fl.describe(recipe, on="v5e-8")
    expected = dict(kernel="splash", dtype="bfloat16", strategy="pmap", microbatches=1, fits=True)
    assert expected.items() <= facts["compiled"].items() and facts["devices"] == 8
    assert 12 * facts["parameters"] < facts["compiled"]["bytes_per_device"] < 10**8
    huge = fl.describe(recipe, on="v5e-1", overrides={"model.vocab_size": 2**23, "train.batch_size": 1})
    assert not huge["compiled"]["fits"] and huge["compiled"]["bytes_per_device"] > 12 * huge["parameters"]


@old_tpu
def test_with_an_old_libtpu_training_and_decoding_fall_back_with_one_warning(caplog):
    assert "tpu_custom_call" not in step_text("v5e-1", settings())
    with targeting(described_target("v5e-1")):
        assert (
            "tpu_custom_call"
            not in lowered_sampling(decoder_on(fl.ModelConfig(**SMALL)), 128, 128).compile().as_text()
        )
    (warning,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert re.search(r"replaces splash.*(Unsupported version|libtpu).*pip install -U 'jax\[tpu\]'", warning)
    assert "all-reduce" in step_text("v5e-8", settings())


@gpu
@pytest.mark.parametrize(
    ("device", "changes", "fused"),
    [
        ("h100", {"model.encoder_layers": 1}, True),
        ("a100", {"model.experts": 4, "optimizer.kind": "muon"}, True),
        ("h100x4", {"parallel.tensor": 2, "parallel.strategy": "fsdp"}, True),
        ("h100x2", {"model.scan": True, "model.layers": 2, "parallel.strategy": "fsdp"}, True),
        ("h100x2", {"model.head_dim": 256}, True),
        ("t4", {}, False),
    ],
)
def test_train_steps_compile_for_gpus(device, changes, fused):
    program = step_text(device, settings(**changes))
    assert ("__cudnn$fmha" in program) == ("bf16" in program) == fused
    assert fused or " f16[" in program


@gpu
def test_long_packed_rows_reach_cudnn_without_a_dense_mask(tmp_path):
    chat = [{"role": "user", "content": "a " * 700}, {"role": "assistant", "content": "b"}]
    (data := tmp_path / "chats.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * 40)
    changes = {
        "data.train": str(data),
        "tokenizer.kind": "bytes",
        "model.vocab_size": 512,
        "model.context": 2048,
    }
    program = step_text("h100", settings(**changes))
    assert "__cudnn$fmha" in program and "s32[8,2048]" in program and "2048,2048]" not in program


@gpu
def test_tuning_on_pictures_compiles_for_a_gpu(tmp_path):
    noise(30, 20).save(tmp_path / "a.png")
    data = write_lines(tmp_path / "talks.jsonl", [talk("a.png", n) for n in range(2)])
    (start := tmp_path / "start").mkdir()
    model, tuning = (
        seeing_model("smolvlm", start),
        {"train.only": "*", "data.valid": [str(data)], "data.overlap": True},
    )
    with targeting(described_target("h100")):
        assert "__cudnn$fmha" in plan(data, tuning, model).lower().compile().as_text()


@tpu
@pytest.mark.large
def test_an_8b_llama_generates_and_tunes_with_lora_on_a_v5e_8():
    tuning = {
        "lora.rank": 16,
        "optimizer.kind": "adamw",
        "parallel.tensor": 8,
        "model.remat": True,
        "model.scan": True,
    }
    tuning |= {"train.sequence_length": 1024, "train.batch_size": 4}
    compiled = fl.describe("llama3-8b", on="v5e-8", overrides=tuning)["compiled"]
    with targeting(described_target("v5e-8")):
        config = dataclasses.replace(fl.preset("llama3-8b"), dtype="bfloat16")
        needed, fits = compiled_bytes(lowered_sampling(decoder_on(config, 8), 1024, 8192))
    print(f"LoRA: {compiled}; generating: {needed:,} bytes on each chip")
    assert compiled["fits"] and compiled["kernel"] == "splash" and fits and needed < 4e9


@tpu
@pytest.mark.large
def test_in_int8_an_8b_llama_generates_on_one_v5e():
    with targeting(described_target("v5e-1")):
        decoder = decoder_on(fl.preset("llama3-8b"), dtype="int8")
        needed, fits = compiled_bytes(lowered_sampling(decoder, 1024, 8192))
    print(f"Generating in int8: {needed:,} bytes")
    assert fits and needed < 12e9


@gpu
@pytest.mark.large
def test_gpt2_on_fineweb_compiles_for_an_h100():
    found = fl.describe(ROOT / "experiments/gpt2_fineweb.toml", on="h100")
    assert dict(kernel="cudnn", dtype="bfloat16", fits=True).items() <= found["compiled"].items()
    assert found["parameters"] == 124_439_808 + 47 * 768


@gpu
def test_the_command_compiles_for_a_card_on_a_machine_without_one():
    shape = [word for name, value in SMALL.items() for word in ("--set", f"model.{name}={value}")]
    usual = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    done = cli("describe", "gpt2", "--on", "h100", *shape, env=usual)
    assert "for h100: it fits" in done.stdout and "Traceback" not in done.stderr, done.stderr


@gpu
@pytest.mark.parametrize(("card", "megabytes", "milliseconds"), [("h100", 1200, 0.36), ("t4", 1460, 4.7)])
def test_a_small_models_traffic_does_not_grow_and_its_memory_is_foreseen(card, megabytes, milliseconds):
    shape = dict(layers=1, width=256, heads=4, vocab_size=8192, context=512)
    found = fl.describe("gpt2", on=card, overrides={"model": shape, "train.batch_size": 8})
    compiled = found["compiled"]
    assert 0.8 * megabytes < compiled["bytes_moved"] / 1e6 < megabytes
    assert 8 * 512e3 / compiled["most_tokens_per_second"] < milliseconds
    assert 0.65 < found["memory"]["training"] / compiled["bytes_per_device"] < 1.5


@gpu
@pytest.mark.parametrize(("card", "dtype"), [("h100", "bfloat16"), ("t4", "float16")])
def test_a_step_of_decoding_moves_little_more_than_the_weights_and_the_cache(card, dtype):
    config = fl.preset("llama3-8b", layers=1, vocab_size=8192, dtype=dtype)
    with targeting(target := described_target(card)):
        decoder, one = decoder_on(config, dtype=dtype), np.ones(8, np.int32)
        cache = jax.eval_shape(lambda decoder: decoder.start(8, 256, None), decoder)
        rows = generate.Rows(one, one, np.zeros((8, 0), bool), one, one, one.astype(np.uint32))
        step = generate._write.lower(decoder, cache, rows, make_sampler(0.8, None, 0.9, 1.0), 1, 0, True)
        moved = traffic_of(step.compile().as_text(), rates_of(target)).bytes
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((decoder.params, cache)))
    assert 0.8 * held < moved < 1.15 * held


@gpu
def test_one_row_is_decoded_by_matrix_products_and_an_odd_vocabulary_is_aligned():
    config, one = fl.preset("gpt2", layers=1, width=256, heads=4, vocab_size=1001), np.ones(1, np.int32)
    with targeting(described_target("h100")):
        decoder = decoder_on(config)
        cache = jax.eval_shape(lambda decoder: decoder.start(1, 64, None), decoder)
        rows = generate.Rows(one, one, None, one, one, one.astype(np.uint32))
        program = generate._write.lower(decoder, cache, rows, make_sampler(0, None, 1, 1), 1, 0, False)
        logits = jax.jit(times_table).lower(*(np.ones((n, 256), "bfloat16") for n in (512, 1001)))
    text = program.compile().as_text()
    assert len(re.findall(r' dot\(|target="__cublas', text)) >= 7  # Four in attention, two more, the logits.
    assert not any(" reduce(" in fusion and " scatter(" in fusion for fusion in text.split("\n}\n"))
    assert "512x1024xf32" in logits.as_text()


@gpu
@pytest.mark.large
@pytest.mark.parametrize(
    "changes",
    [
        {"lora.dtype": "int4", "train.sequence_length": 512},
        {"model": dict(width=3072, layers=28, heads=24, ff_width=8192, tie_output=True, context=2048)},
    ],
    ids=["8B", "3B"],
)
def test_lora_on_a_llama_fits_a_t4(changes):
    tuning = {"lora.rank": 16, "optimizer.kind": "adamw", "train.batch_size": 1}
    compiled = fl.describe("llama3-8b", on="t4", overrides=tuning | changes)["compiled"]
    print(compiled)
    assert compiled["fits"]
