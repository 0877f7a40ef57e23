"""On whatever JAX finds: check each kernel against the plain one, then train GPT-2 124M beside PyTorch."""

import dataclasses
import functools
import os

import flaxformer_lite as fl
from experiments.benchmarks.contest import alone, contest, table
from experiments.benchmarks.inputs import Inputs
from experiments.benchmarks.training import our_stepper, torch_stepper
from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.runs.doctor import check_kernel
from flaxformer_lite.training.costs import flops_per_token


def _device() -> tuple[str, str, str, int, float | None]:
    target = current_target()
    return target.platform, target.kind, target.dtype.name, len(target.devices), target.peak_flops


def _kernel_checks() -> dict[str, dict]:
    return {kernel: check_kernel(kernel) for kernel in ("blockwise", current_target().fused_kernel) if kernel}


def check_and_time(inputs: Inputs) -> None:
    # One device, whose memory JAX must share with PyTorch.
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    platform, kind, dtype, devices, peak = alone(_device)
    rows = [(name, *result.values()) for name, result in alone(_kernel_checks).items()]
    table(f"Kernels on {kind}", ("kernel", "largest relative error"), rows)

    # Padded to a multiple of 128 on both sides, as nanoGPT does.
    config, count = fl.preset("gpt2", vocab_size=50_304), 10
    devices = devices if platform == "tpu" else 1
    batch = {"gpu": 16 if dtype == "bfloat16" else 2, "tpu": 8}.get(platform, 1) * devices
    if platform == "cpu":
        print("\nThere is no accelerator here, so the batch is cut to one short row.")
        config, count = dataclasses.replace(config, context=128), 1
    contenders = {f"ours, {dtype}": functools.partial(our_stepper, config, batch, dtype)}
    if platform != "tpu":
        compiled = platform == "gpu"
        name = f"PyTorch {'compiled' if compiled else 'eager'}, {dtype}"
        contenders[name] = functools.partial(torch_stepper, config, batch, compiled, dtype)
    (results,) = contest(contenders, inputs.rounds, [count])
    flops = flops_per_token(config, model_specs(config), config.context)
    speeds = {name: count * batch * config.context / result.seconds for name, result in results.items()}
    rows = [
        (name, f"{speed:,.0f}", f"{speed * flops / peak / devices:.0%}" if peak else "unknown")
        for name, speed in speeds.items()
    ]
    table(f"GPT-2 124M on {kind}, batch {batch} × {config.context}", ("", "tokens/s", "utilization"), rows)
