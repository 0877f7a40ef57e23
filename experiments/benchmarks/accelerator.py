"""On whatever JAX finds: check each kernel against the plain one, then train GPT-2 124M beside PyTorch."""

import dataclasses
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import flaxformer_lite as fl
from experiments.benchmarks.contest import alone, contest, table
from experiments.benchmarks.inputs import Inputs
from experiments.benchmarks.training import our_stepper, torch_stepper
from flaxformer_lite.layers.kernels.choice import kernel_attention
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.runs.costs import flops_per_token, peak_flops

TOLERANCE = 0.03
"""Of the largest value. bfloat16 keeps 8 bits, so an honest kernel is off by about 0.01."""


def _kernel_errors() -> dict[tuple[str, str], float]:
    """Each kernel in bfloat16 against the plain one in float32: values and gradients, with grouped heads."""
    length, generator = 256, np.random.default_rng(0)
    arrays = [jnp.asarray(generator.normal(size=(2, n, length, 64)), jnp.bfloat16) for n in (4, 4, 2, 2)]
    places, causal = jnp.stack([jnp.arange(length)] * 2), fl.layers.causal_mask()
    masks = {
        "none": fl.layers.Mask(),
        "causal": causal,
        "window": fl.layers.causal_mask(window=50),
        "padding": fl.layers.padding_mask(places < jnp.array([[100], [0]])),
        "segments": causal & fl.layers.segment_mask(places // 70),
    }

    def outputs(kernel: str, mask: fl.layers.Mask, dtype: str, d_out: Array, *heads: Array) -> list[Array]:
        attend = functools.partial(kernel_attention, kernel=kernel, mask=mask)
        out, pull_back = jax.vjp(attend, *(x.astype(dtype) for x in heads))
        return [x.astype(jnp.float32) for x in (out, *pull_back(d_out.astype(dtype)))]

    errors = {}
    for name, mask in masks.items():
        with jax.default_matmul_precision("highest"):
            expected = jax.jit(functools.partial(outputs, "plain", mask, "float32"))(*arrays)
        for kernel in ("blockwise", "cudnn" if jax.default_backend() == "gpu" else "splash"):
            found = jax.jit(functools.partial(outputs, kernel, mask, "bfloat16"))(*arrays)
            pairs = zip(found, expected, strict=True)
            errors[kernel, name] = float(np.max([abs(a - b).max() / abs(b).max() for a, b in pairs]))
    return errors


def _device() -> tuple[str, str]:
    return jax.default_backend(), jax.devices()[0].device_kind


def check_and_time(inputs: Inputs) -> None:
    # One device, whose memory JAX must share with PyTorch.
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    (platform, kind), errors = alone(_device), alone(_kernel_errors)
    rows = [(*names, f"{error:.4f}") for names, error in errors.items()]
    table(f"Kernels on {kind}", ("kernel", "mask", "largest relative error"), rows)
    if not all(error < TOLERANCE for error in errors.values()):
        raise SystemExit(f"A kernel is off by more than {TOLERANCE}. Train with model.kernel=plain.")

    # Padded to a multiple of 128 on both sides, as nanoGPT does.
    config, dtype, count = fl.preset("gpt2", vocab_size=50_304), "bfloat16", 10
    devices = alone(jax.device_count) if platform == "tpu" else 1
    batch = (16 if platform == "gpu" else 8) * devices
    if platform == "cpu":
        print("\nThere is no accelerator here, so the batch is cut to one short row.")
        config, batch, dtype, count = dataclasses.replace(config, context=128), 1, "float32", 1
    contenders = {f"ours, {dtype}": functools.partial(our_stepper, config, batch, dtype)}
    if platform != "tpu":
        compiled = platform == "gpu"
        name = f"PyTorch {'compiled' if compiled else 'eager'}, {dtype}"
        contenders[name] = functools.partial(torch_stepper, config, batch, compiled, dtype)
    (results,) = contest(contenders, inputs.rounds, [count])
    flops, peak = flops_per_token(config, model_specs(config), config.context), peak_flops(kind)
    speeds = {name: count * batch * config.context / result.seconds for name, result in results.items()}
    rows = [
        (name, f"{speed:,.0f}", f"{speed * flops / peak / devices:.0%}" if peak else "unknown")
        for name, speed in speeds.items()
    ]
    table(f"GPT-2 124M on {kind}, batch {batch} × {config.context}", ("", "tokens/s", "utilization"), rows)
