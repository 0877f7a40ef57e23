"""An accelerator's branches, traced and run on the simulated devices, with no vendor's compiler."""

import dataclasses
import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.hardware.strategies import Sharded, Single
from flaxformer_lite.hardware.target import Target, targeting
from flaxformer_lite.inference.model import decoder_of
from flaxformer_lite.layers.kernels.products import times_table
from flaxformer_lite.model.precision import compute_dtype
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from flaxformer_lite.training.objective import Objective
from flaxformer_lite.training.step import gradients
from tests.helpers import assert_close, ids, normal, plan_for, pretending, random_params, spread

CONFIG = fl.ModelConfig(
    vocab_size=264, width=32, heads=4, kv_heads=2, layers=2, context=128, window=40, full_every=2
)


def shape(config):
    return {"model": dataclasses.asdict(config)}


def products(program):
    return [line for line in program.splitlines() if "dot_general" in line]


@pytest.mark.parametrize("kernel", ["plain", "blockwise", "splash"])
def test_float32_is_not_rounded_in_either_pass_or_in_the_optimizer(kernel):
    config = dataclasses.replace(
        CONFIG, dtype="float32", kernel=kernel, layers=1, experts=2 * (kernel == "blockwise")
    )
    with pretending("tpu" if kernel == "splash" else "gpu", 9.0):
        step = plan_for(shape(config) | {"parallel.strategy": "single"}).lower().as_text()
        own = (
            jax.jit(jax.grad(lambda p: fl.forward(p, config, ids(1, 128)).sum()))
            .lower(random_params(config))
            .as_text()
        )
    for program in (step, own):
        assert len(products(program)) > 20 and all("HIGHEST" in line for line in products(program))


@pytest.mark.parametrize(
    ("platform", "capability", "dtype"),
    [("tpu", 0, "bfloat16"), ("gpu", 8.0, "bfloat16"), ("gpu", 7.5, "float32")],
)
def test_the_precision_suits_the_device_and_no_cpu_trick_is_traced(platform, capability, dtype):
    config = dataclasses.replace(CONFIG, kernel="plain")
    with pretending(platform, capability):
        program = plan_for(shape(config) | {"parallel.strategy": "single"}).lower().as_text()
        assert compute_dtype(config) == dtype
    assert ("bf16" in program) == (dtype == "bfloat16")
    assert not re.search(r"optimization_barrier %\w+ :", program)  # The CPU's hold one array each.


def test_the_memory_estimate_is_for_the_kernel_that_runs():
    def activations(capability, **changes):
        with pretending("gpu", capability):
            return fl.describe("gpt2", overrides={"model.dtype": "bfloat16"} | changes)["memory"][
                "activations"
            ]

    assert activations(7.5) == activations(9.0, **{"model.kernel": "plain"}) > 1.5 * activations(9.0)


class Broken(Target):
    """A TPU whose compiler refuses every kernel."""

    def compile_failure(self, key, function, *shapes):
        def refuse(*arrays):
            raise RuntimeError("Unsupported version\nand much more")

        return super().compile_failure(key, refuse, *shapes)


@pytest.mark.slow
def test_a_kernel_that_does_not_compile_is_replaced_with_one_warning(caplog):
    config = dataclasses.replace(CONFIG, dtype="float32", norm_epsilon=2e-5)
    model, text = fl.Model(random_params(config), config, ByteTokenizer()), "a long text " * 10
    with targeting(Broken("tpu", "TPU v5 lite", tuple(jax.devices()), 2**34)):
        scores, written = model.score([text]), model.generate([text], max_tokens=3, temperature=0)
        assert plan_for(shape(config)).lower()
        with pytest.raises(fl.UserError, match=r"Unsupported version.*pip install"):
            fl.forward(model.params, dataclasses.replace(config, kernel="splash"), ids(1, 128))
    (warning,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert (
        "splash" in warning and "(Unsupported version)" in warning and "pip install -U 'jax[tpu]'" in warning
    )
    plain = dataclasses.replace(model, config=dataclasses.replace(config, kernel="plain"))
    assert_close(scores, plain.score([text]))
    assert written == plain.generate([text], max_tokens=3, temperature=0)


def test_decoding_holds_the_matrices_in_its_own_precision(run):
    with pretending("tpu"):
        model = fl.load(run, dtype="auto")
        weights = jax.tree.leaves(decoder_of(model).params)
        assert all(x.dtype == jnp.bfloat16 for x in weights)
        pointers = [
            [x.unsafe_buffer_pointer() for x in arrays] for arrays in (weights, jax.tree.leaves(model.params))
        ]
        assert pointers[0] == pointers[1]
        wide = fl.load(run)
        assert wide.params["embedding"].dtype == jnp.float32
        assert all(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(decoder_of(wide).params) if x.ndim == 2)


@pytest.mark.parametrize("tensor", [1, 2])
def test_splash_on_a_mesh_gives_the_plain_gradients(tensor):
    config = dataclasses.replace(CONFIG, layers=1, width=16, dtype="float32")

    def run(kernel, strategy):
        objective, rows = Objective(dataclasses.replace(config, kernel=kernel)), strategy.local_rows(8, 1)
        tokens = ids(8, 128)[rows]
        batch = dict(
            tokens=tokens,
            targets=tokens,
            segments=np.sort(tokens % 2),
            weights=np.ones(tokens.shape),
            rows=rows,
        )
        compiled = strategy.compile(
            lambda params, base, batch: gradients(objective, params, base, batch, 0)[0]
        )
        return compiled(spread(strategy, random_params(config), config), {}, strategy.place(batch))

    assert_close(run("splash", Sharded(jax.devices(), tensor=tensor)), run("plain", Single(jax.devices())))


@pytest.mark.slow
def test_the_sharded_405b_step_traces_without_allocating():
    settings = {"preset": "llama3-405b", "model.remat": True, "model.scan": True, "optimizer.kind": "adamw"}
    with pretending("tpu"):
        plan = plan_for(settings | {"parallel.strategy": "fsdp"})
        traced = plan.train_step.trace(
            plan.abstract_state, {}, plan.strategy.abstract_batch(plan.batch(0, 0))
        )
    assert sum(x.size for x in jax.tree.leaves(traced.out_info[0].params)) == 405_853_388_800
    held = sum(np.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(plan.abstract_state.params))
    assert held == 405_853_388_800 // 8


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_the_logits_are_float32_and_their_backward_products_are_not(platform):
    x, table, d_out = normal(80, 16).astype("bfloat16"), normal(24, 16, seed=1), normal(80, 24, seed=2)

    def both_passes(x, table):
        logits, pull_back = jax.vjp(times_table, x, table)
        return logits, *pull_back(d_out)

    with pretending(platform, 9.0 * (platform == "gpu")):
        lowered = jax.jit(both_passes).lower(x, table)
    operands = re.findall(r"dot_general.*: \((.*)\) ->", lowered.as_text())
    assert len(operands) == 3 and "f32" not in "".join(operands)
    found, x = lowered.compile()(x, table), np.asarray(x, np.float64)
    assert found[0].dtype == np.float32
    for ours, right in zip(found, (x @ table.T, d_out @ table, d_out.T @ x), strict=True):
        assert np.abs(np.asarray(ours, np.float64) - right).max() < 0.02 * np.abs(right).max()


def test_a_tpu_scans_a_deep_model_unless_it_cannot_or_is_told_not_to():
    def scans(layers, settings=None, **options):
        return plan_for({"model.layers": layers} | (settings or {}), **options).objective.config.scan

    assert not scans(24)
    with pretending("gpu", 9.0):
        assert not scans(24)
    with pretending("tpu"):
        assert scans(24) and not scans(12) and not scans(24, {"model.scan": False})
        assert not scans(24, parts={"feed_forward": lambda params, x, *, layer: x * layer})
        assert not scans(24, {"model.width": 2048})  # A stacked copy of its weights would not fit.


@pytest.mark.parametrize("kernel", ["plain", "splash"])
def test_a_scan_keeps_little_for_the_backward_pass_and_repeats_no_product(kernel):
    config = dataclasses.replace(CONFIG, kernel=kernel, window=None, full_every=None, dtype="float32")

    def traced(**changes):
        changed = dataclasses.replace(config, **changes)
        params = jax.eval_shape(lambda: fl.init(jax.random.key(0), changed))

        def total(params):
            return fl.forward(params, changed, ids(1, 128)).sum()

        with pretending("tpu"):
            kept = jax.eval_shape(lambda params: jax.vjp(total, params)[1], params)
            lowered = jax.jit(jax.grad(total)).trace(params).lower(lowering_platforms=("tpu",))
            return lowered.as_text(), sum(x.size for x in jax.tree.leaves(kept))

    (one, _), (_, unrolled), (scanned, kept) = traced(layers=1), traced(layers=3), traced(layers=3, scan=True)
    assert kept < 0.8 * unrolled and ("tpu_custom_call" in one) == (kernel == "splash")
    for work in ("dot_general", "tpu_custom_call"):
        assert scanned.count(work) == one.count(work)
