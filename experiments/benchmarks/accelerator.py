"""On whatever JAX finds: check each kernel, then time pretraining, LoRA and decoding beside PyTorch."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import flaxformer_lite as fl
from experiments.benchmarks.contest import Contender, Work, alone, contest, table, tuned_jax
from experiments.benchmarks.decoding import PROMPTS
from experiments.benchmarks.inputs import Inputs
from experiments.benchmarks.training import stepper, torch_stepper
from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.runs.doctor import check_kernel
from flaxformer_lite.training.costs import flops_per_token

STEPS, RANK, LORA_BATCH, TOKENS = 10, 16, (4, 1024), 128


@dataclasses.dataclass(frozen=True)
class Device:
    platform: str
    kind: str
    dtype: str
    count: int
    peak_flops: float | None


def _device() -> Device:
    target = current_target()
    return Device(target.platform, target.kind, target.dtype.name, len(target.devices), target.peak_flops)


def _kernel_checks() -> dict[str, dict]:
    return {kernel: check_kernel(kernel) for kernel in ("blockwise", current_target().fused_kernel) if kernel}


def _shared_device() -> Device:
    """Keep to one GPU, whose memory JAX must share with PyTorch."""
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return alone(_device)


def _large_gpu() -> Device:
    device = _shared_device()
    if (device.platform, device.dtype) != ("gpu", "bfloat16"):
        raise SystemExit(f"This benchmark needs a GPU with bfloat16, and JAX finds only {device.kind}.")
    return device


def check_and_time(inputs: Inputs) -> None:
    device = _shared_device()
    rows = [(name, *result.values()) for name, result in alone(_kernel_checks).items()]
    table(f"Kernels on {device.kind}", ("kernel", "largest relative error"), rows)
    pretraining(inputs, device)


def _our_steps(settings: dict[str, Any], init: str | None = None) -> Work:
    tuned_jax()
    return stepper(settings | {"train.steps": 10**6}, init)


def pretraining(inputs: Inputs, device: Device) -> None:
    config, steps = fl.preset("gpt2", dtype=device.dtype), STEPS
    batch = {"gpu": 16 if device.dtype == "bfloat16" else 2, "tpu": 8 * device.count}.get(device.platform, 1)
    if device.platform == "cpu":
        print("\nThere is no accelerator here, so the batch is cut to one short row.")
        config, steps = dataclasses.replace(config, context=128), 1
    settings = {"model": dataclasses.asdict(config), "train.batch_size": batch}
    contenders: dict[str, Contender] = {
        f"ours, {name}": functools.partial(_our_steps, settings | {"optimizer.kind": name.lower()})
        for name in ("AdamW", "Muon")
    }
    if device.platform == "gpu":
        contenders["ours, AdamW, scanned"] = functools.partial(
            _our_steps, settings | {"optimizer.kind": "adamw", "model": settings["model"] | {"scan": True}}
        )
    if device.platform != "tpu":
        padded, compiled = dataclasses.replace(config, vocab_size=50_304), device.platform == "gpu"
        name = f"PyTorch {'compiled' if compiled else 'eager'}, AdamW"
        contenders[name] = functools.partial(torch_stepper, padded, batch, compiled, device.dtype)
    (results,) = contest(contenders, inputs.rounds, [steps], compile_together=True)
    flops = flops_per_token(config, model_specs(config), config.context)
    tokens, peak = batch * config.context, device.peak_flops and device.peak_flops * device.count
    speeds = {name: steps * tokens / result.seconds for name, result in results.items()}
    rows = [
        (name, f"{tokens / x * 1e3:.1f}", f"{x:,.0f}", f"{x * flops / peak:.0%}" if peak else "unknown")
        for name, x in speeds.items()
    ]
    title = f"GPT-2 124M on {device.kind} in {device.dtype}, batch {batch} × {config.context}"
    table(title, ("", "ms for a step", "tokens/s", "utilization"), rows)


def _torch_model(name: str) -> Any:
    import torch
    import transformers as hf

    device = "cuda" if torch.cuda.is_available() else "cpu"
    return hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)


def _peft_steps(name: str, compiled: bool) -> Work:
    import peft
    import torch

    model = peft.get_peft_model(_torch_model(name), peft.LoraConfig(r=RANK, target_modules="all-linear"))
    trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
    optimizer, forward = torch.optim.AdamW(trained, fused=True), torch.compile(model, disable=not compiled)
    tokens = torch.randint(model.config.vocab_size, LORA_BATCH, device=model.device)

    def run(steps: int) -> float:
        for _ in range(steps):
            with torch.autocast(model.device.type, torch.bfloat16):
                loss = forward(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.empty_cache()
        return loss.item()

    return run


def lora(inputs: Inputs) -> None:
    device, (rows, length) = _large_gpu(), LORA_BATCH
    settings = {"lora.rank": RANK, "train.batch_size": rows, "train.sequence_length": length}
    contenders: dict[str, Contender] = {
        "ours": functools.partial(_our_steps, settings, inputs.model),
        "ours, int4": functools.partial(_our_steps, settings | {"lora.dtype": "int4"}, inputs.model),
        "PEFT": functools.partial(_peft_steps, inputs.model, False),
        "PEFT, compiled": functools.partial(_peft_steps, inputs.model, True),
    }
    (results,) = contest(contenders, inputs.rounds, [STEPS], compile_together=True)
    times = [(name, f"{result.seconds / STEPS * 1e3:.1f}") for name, result in results.items()]
    title = f"LoRA of rank {RANK} on {inputs.model}, on {device.kind}, batch {rows} × {length}"
    table(title, ("", "ms for a step"), times)


def _our_writer(name: str, dtype: str) -> Callable[[list[str]], Any]:
    tuned_jax()
    return functools.partial(fl.load(name, dtype=dtype).generate, max_tokens=TOKENS, temperature=0)


def _their_writer(name: str) -> Callable[[list[str]], Any]:
    """With a static cache, transformers compiles its step and replays it as a CUDA graph."""
    import transformers as hf

    model, tokenizer = _torch_model(name), hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = dict(max_new_tokens=TOKENS, do_sample=False, cache_implementation="static")

    def write(prompts: list[str]) -> list[str]:
        batch = tokenizer(prompts, return_tensors="pt", padding=True).to(model.device)
        return tokenizer.batch_decode(model.generate(**batch, **options))

    return write


def decoding(inputs: Inputs) -> None:
    device = _large_gpu()
    contenders: dict[str, Contender] = {
        f"ours, {dtype}": functools.partial(_our_writer, inputs.model, dtype)
        for dtype in ("bfloat16", "int8", "int4")
    }
    contenders["transformers, compiled"] = functools.partial(_their_writer, inputs.model)
    cases = [PROMPTS[:1], PROMPTS]
    results = contest(contenders, inputs.rounds, cases, compile_together=True)
    rows = [(name, *(f"{each[name].seconds / TOKENS * 1e3:.2f}" for each in results)) for name in contenders]
    header = ("", *(f"ms for each step, batch {len(case)}" for case in cases))
    table(f"{inputs.model} on {device.kind}, greedy, {TOKENS} tokens", header, rows)
