"""LoRA on SmolLM2 through `fl.train`: on text beside PEFT, and on conversations beside TRL's trainer."""

import contextlib
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from experiments.benchmarks.contest import AS_INSTALLED, alone, resident_bytes, table, tuned_jax
from experiments.benchmarks.inputs import Inputs
from experiments.benchmarks.training import peak_flops

SMOL, RANK, ROWS, LENGTH, STEPS = "HuggingFaceTB/SmolLM2-135M", 8, 4, 256, 8
CHATS, CHATS_IN_A_STEP, LONGEST = 32, 4, 512
PRECISIONS = ("float32", "bfloat16")

Figures = tuple[float, int]
"""Seconds for a step, and the process's peak memory."""


def _figures(times: list[float]) -> Figures:
    """The first step compiles. Our loop hears of the last one early, as none follows it."""
    return float(np.diff(times[1:-1]).mean()), resident_bytes(peak=True)


def _our_times(init: str, settings: dict[str, Any], data: list[dict], valid: list[dict]) -> list[float]:
    import flaxformer_lite as fl

    class FinishedError(Exception):
        """The steps are timed, so the closing scores are not needed."""

    def watch(event: Any) -> None:
        if event.kind == "step":
            times.append(time.perf_counter())
            if event.step == event.steps:
                raise FinishedError

    tuned_jax()
    times: list[float] = []
    settings = settings | {"lora.rank": RANK, "train.checkpoint_every": 1000}
    with tempfile.TemporaryDirectory() as out, contextlib.suppress(FinishedError):
        fl.train(settings, init=init, out=out, data=data, valid_data=valid, progress=False, callbacks=[watch])
    return times


def _ours(text: str, dtype: str) -> Figures:
    settings = {"train": dict(steps=STEPS, batch_size=ROWS, sequence_length=LENGTH), "model.dtype": dtype}
    return _figures(_our_times(SMOL, settings, [{"text": text[1000:]}], [{"text": text[:1000]}]))


def _peft(text: str, dtype: str) -> Figures:
    """A bare loop, which neither validates nor saves."""
    import peft
    import torch
    import transformers as hf

    base = hf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=getattr(torch, dtype))
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, target_modules="all-linear"))
    trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
    optimizer, times = torch.optim.AdamW(trained, fused=True), []
    ids = hf.AutoTokenizer.from_pretrained(SMOL).encode(text)[: STEPS * ROWS * LENGTH]
    for tokens in torch.tensor(ids).reshape(STEPS, ROWS, LENGTH):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
    return _figures(times)


def _report(title: str, results: Mapping[str, Figures], more: Mapping[str, list[str]]) -> None:
    ours = results["ours, float32"][0]
    rows = [
        (name, f"{seconds:.2f}", f"{seconds / ours:.2f}×", f"{peak / 1e9:.1f}", *others)
        for (name, (seconds, peak)), *others in zip(results.items(), *more.values(), strict=True)
    ]
    table(title, ("", "s for a step", "against ours, float32", "peak memory, GB", *more), rows)


def _step_flops() -> float:
    """Count the products of a step: the frozen matrices' twice over, and attention's three times."""
    import flaxformer_lite as fl

    model = fl.load(SMOL)
    config, weights = model.config, sum(x.size for x in jax.tree.leaves(model.params))
    return ROWS * LENGTH * (4 * weights + 12 * config.layers * config.width * LENGTH)


def lora(inputs: Inputs) -> None:
    text, results = Path(inputs.text).read_text()[:100_000], {}
    for dtype in PRECISIONS:
        results[f"ours, {dtype}"] = alone(_ours, text, dtype)
        results[f"PEFT, {dtype}"] = alone(_peft, text, dtype)
    results[name] = alone(_peft, text, "float32", name=(name := "PEFT, float32" + AS_INSTALLED))
    flops, peaks = alone(_step_flops), {dtype: alone(peak_flops, dtype) for dtype in PRECISIONS}
    shares = [f"{flops / s / peaks[name.split(', ')[1]]:.0%}" for name, (s, _) in results.items()]
    _report(f"LoRA on SmolLM2-135M, {ROWS} × {LENGTH} tokens", results, {"share of peak": shares})


def _conversations(text: str) -> list[dict]:
    """Cut passages of 40 to 220 words. The reply is the end of each, and holds a quarter of its tokens."""
    words, lengths = text.split(" "), np.geomspace(40, 220, CHATS + 1).astype(int)
    chats = []
    for number, length in enumerate(np.random.RandomState(0).permutation(lengths)):
        passage, cut = words[300 * number :][:length], round(0.71 * length)
        prompt, reply = " ".join(passage[:cut]), " ".join(passage[cut:])
        chats.append(
            {
                "prompt": [dict(role="user", content=prompt)],
                "completion": [dict(role="assistant", content=reply)],
            }
        )
    return chats


def _our_pass(chats: list[dict], dtype: str) -> Figures:
    """Time a pass over all but one of the conversations, and divide it by the peer's number of steps."""
    settings = {"train.epochs": 1, "model.dtype": dtype}
    times = _our_times(f"{SMOL}-Instruct", settings, chats[1:], chats[:1])
    seconds, peak = _figures(times)
    return seconds * len(times) / (CHATS / CHATS_IN_A_STEP), peak


def _trl_pass(chats: list[dict], dtype: str, options: dict[str, Any]) -> Figures:
    import datasets
    import peft
    import transformers as hf
    import trl

    times: list[float] = []

    class Watch(hf.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_step_end = on_train_begin

    with tempfile.TemporaryDirectory() as out:
        settings = trl.SFTConfig(
            out, num_train_epochs=1, max_length=LONGEST, use_cpu=True, bf16=dtype == "bfloat16",
            model_init_kwargs={"dtype": dtype}, report_to="none", save_strategy="no", logging_strategy="no",
            disable_tqdm=True, **{"per_device_train_batch_size": CHATS_IN_A_STEP} | options,
        )  # fmt: skip
        adapters = peft.LoraConfig(r=RANK, target_modules="all-linear")
        data = datasets.Dataset.from_list(chats[1:])
        trl.SFTTrainer(
            f"{SMOL}-Instruct", settings, train_dataset=data, peft_config=adapters, callbacks=[Watch()]
        ).train()
    return (times[-1] - times[0]) / (CHATS / CHATS_IN_A_STEP), resident_bytes(peak=True)


def conversations(inputs: Inputs) -> None:
    chats = _conversations(Path(inputs.text).read_text())
    grouped = dict(gradient_checkpointing=False, train_sampling_strategy="group_by_length")
    unpadded = dict(
        gradient_checkpointing=False,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=CHATS_IN_A_STEP,
    )
    peers = {
        "TRL, float32, grouped by length": ("float32", grouped),
        "TRL, float32, one at a time": ("float32", unpadded),
        "TRL, bfloat16, grouped by length": ("bfloat16", grouped),
        "TRL, float32" + AS_INSTALLED: ("float32", {}),
    }
    results = {f"ours, {dtype}": alone(_our_pass, chats, dtype) for dtype in PRECISIONS}
    results |= {name: alone(_trl_pass, chats, *how, name=name) for name, how in peers.items()}
    _report(f"LoRA on SmolLM2-135M-Instruct, {CHATS_IN_A_STEP} conversations", results, {})
