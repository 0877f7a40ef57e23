"""Proof without the hardware: the steps lower for TPUs and GPUs, and the largest preset traces."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.decoding.beam import _advance, _begin
from flaxformer_lite.decoding.decoder import Decoder, pad_rows
from flaxformer_lite.decoding.generate import _Rows, _write
from flaxformer_lite.decoding.sampling import make_sampler
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.runs.loading import abstract_params
from flaxformer_lite.training.devices import Fsdp, Pmap, Single
from flaxformer_lite.training.optimizers import OptimizerConfig, make_optimizer
from flaxformer_lite.training.step import Objective, create_state, gradients, train_step
from tests.helpers import assert_close, ids, random_params

CONFIG = fl.ModelConfig(
    vocab_size=256,
    width=128,
    heads=2,
    kv_heads=1,
    layers=2,
    context=256,
    window=128,
    full_every=2,
    dtype="bfloat16",
)


@pytest.fixture(autouse=True)
def as_jaxs_own_kernels_need():
    with jax.numpy_rank_promotion("allow"):
        yield


def batch_for(strategy, length):
    rows = strategy.local_rows(8, 1)
    tokens = ids(*rows.shape, length)
    arrays = dict(
        tokens=tokens, targets=tokens, segments=np.sort(tokens % 2), weights=np.ones(tokens.shape, np.float32)
    )
    return strategy.place(arrays | {"rows": rows})


def traced_step(config, strategy, optimizer="muon"):
    specs = model_specs(config)
    optimizer = make_optimizer(
        OptimizerConfig(kind=optimizer), 10, specs, dtype=jnp.bfloat16, axis_name=strategy.axis_name
    )
    state = jax.eval_shape(
        functools.partial(create_state, optimizer=optimizer), abstract_params(specs, strategy)
    )
    if isinstance(strategy, Pmap):
        state = jax.tree.map(lambda x: jax.ShapeDtypeStruct((8, *x.shape), x.dtype), state)
    else:
        state = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=strategy.sharding(x)), state
        )
    step = strategy.compile(functools.partial(train_step, Objective(config, clip=1.0)), state=state)
    return step, (state, {}, batch_for(strategy, config.context))


@pytest.mark.filterwarnings("ignore:The jitted function")
@pytest.mark.parametrize("kind", [Pmap, Fsdp])
@pytest.mark.parametrize(("platform", "kernel"), [("tpu", "splash"), ("cuda", "blockwise")])
def test_the_train_step_lowers(platform, kernel, kind):
    step, arguments = traced_step(dataclasses.replace(CONFIG, kernel=kernel), kind(jax.devices()))
    program = jax.jit(step).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
    assert ("tpu_custom_call" in program) == (kernel == "splash")
    assert "bf16" in program


def test_float32_is_not_rounded_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    config = dataclasses.replace(CONFIG, dtype="float32", encoder_layers=1)
    gradient = jax.jit(jax.grad(lambda params: fl.forward(params, config, ids(1, 8), source=ids(1, 8)).sum()))
    products = [
        line for line in gradient.lower(random_params(config)).as_text().splitlines() if "dot_general" in line
    ]
    assert products and all("HIGHEST" in line for line in products)


def test_splash_on_a_mesh_gives_the_plain_gradients():
    config = dataclasses.replace(CONFIG, layers=1, width=16, context=128, window=40, dtype="float32")

    def run(kernel, strategy):
        objective = Objective(dataclasses.replace(config, kernel=kernel))
        compiled = strategy.compile(
            lambda params, base, batch: gradients(objective, params, base, batch, 0)[0]
        )
        return compiled(strategy.spread(random_params(config)), {}, batch_for(strategy, 128))

    assert_close(run("splash", Fsdp(jax.devices())), run("plain", Single(jax.devices()[:1])))


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_sampling_and_beam_search_lower(platform):
    config = dataclasses.replace(CONFIG, encoder_layers=1)
    decoder = Decoder(random_params(config), np.ones(256, bool), np.zeros(256, bool), config)
    source, two = pad_rows([[1], [2, 3]], 8), np.ones(2, np.int32)
    cache = jax.eval_shape(lambda: decoder.start(2, 64, source))
    rows = _Rows(two, two, np.zeros((2, 256), bool), two, two)
    for traced in (
        _write.trace(decoder, cache, rows, make_sampler(0.8, 5, 0.9, 1.1), np.uint32(0), 4),
        _advance.trace(decoder, _begin.eval_shape(decoder, source, 0, two, 8, 2, 1), 1.0, 0),
    ):
        assert "stablehlo.while" in traced.lower(lowering_platforms=(platform,)).as_text()


def test_the_sharded_405b_step_traces_without_allocating():
    config = fl.preset("llama3-405b", dtype="bfloat16", kernel="splash", remat=True, scan=True)
    step, arguments = traced_step(config, Fsdp(jax.devices()), "adamw")
    params = jax.tree.leaves(step.trace(*arguments).out_info[0].params)
    assert sum(x.size for x in params) == 405_853_388_800
    assert (
        sum(np.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(arguments[0].params))
        == 405_853_388_800 // 8
    )
