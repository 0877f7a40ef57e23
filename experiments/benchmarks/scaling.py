"""Costs that must grow no faster than their input."""

import functools
import os
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import flaxformer_lite as fl
from experiments.benchmarks.contest import Work, alone, contest, resident_bytes, table, tuned_jax
from experiments.benchmarks.inputs import Inputs
from flaxformer_lite.data.survey.context import Wanted
from flaxformer_lite.data.tokens import text_store
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.recipes.run_data import read_dataset
from flaxformer_lite.tokenizing.sentencepiece import train_sentencepiece


def _both_passes(length: int, shape: dict[str, Any]) -> Work:
    tuned_jax()
    config = fl.ModelConfig(vocab_size=258, context=length, **shape)
    params, tokens = fl.init(jax.random.key(0), config), np.zeros((1, length), np.int32)
    gradient = jax.jit(jax.grad(lambda params, tokens: fl.forward(params, config, tokens).mean()))
    compiled = gradient.lower(params, tokens).compile()

    def run(_: None) -> int:
        jax.block_until_ready(compiled(params, tokens))
        return compiled.memory_analysis().temp_size_in_bytes

    return run


def by_length(inputs: Inputs, title: str, **shape: Any) -> None:
    contenders = {f"{n:,}": functools.partial(_both_passes, n, shape) for n in (4096, 16_384)}
    (results,) = contest(contenders, inputs.rounds, [None])
    short, long = results.values()
    rows = [(name, f"{r.seconds * 1e3:.0f}", f"{r.output / 1e6:.0f}") for name, r in results.items()]
    rows.append(("ratio", f"{long.seconds / short.seconds:.2f}×", f"{long.output / short.output:.2f}×"))
    table(f"{title}, forward and backward", ("tokens", "ms", "scratch memory, MB"), rows)


def window(inputs: Inputs) -> None:
    by_length(inputs, "A window of 256", layers=2, window=256)


def _experts(count: int) -> Work:
    tuned_jax()
    config = fl.ModelConfig(
        vocab_size=258, width=256, layers=2, ff_width=512, experts=count, experts_per_token=2
    )
    params, tokens = (
        fl.init(jax.random.key(0), config),
        np.random.default_rng(0).integers(258, size=(16, 256)),
    )
    gradient = jax.jit(jax.grad(lambda params: fl.forward(params, config, tokens).std()))
    return lambda _: jax.block_until_ready(gradient(params)) and None


def experts(inputs: Inputs) -> None:
    contenders = {str(count): functools.partial(_experts, count) for count in (4, 32)}
    (results,) = contest(contenders, inputs.rounds, [None])
    rows = [
        (name, f"{r.seconds * 1e3:.0f}", f"{r.seconds / results['4'].seconds:.2f}×")
        for name, r in results.items()
    ]
    table("Two experts for each of 4,096 tokens, forward and backward", ("experts", "ms", "against 4"), rows)


def _compile(settings: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    jax.config.update("jax_enable_compilation_cache", False)
    start = time.process_time()
    found = fl.describe("gpt2", on="h100", overrides={"train.batch_size": 8} | settings)
    return time.process_time() - start, found


def depth(inputs: Inputs) -> None:
    """Needs the extra cuda13, and no card."""
    cases = [{"model.layers": 4}, *({"model.layers": 48, "model.scan": scan} for scan in (True, False))]
    results = [alone(_compile, settings) for settings in cases]
    rows = [
        (
            found["config"]["layers"],
            found["config"]["scan"],
            f"{seconds:.0f}",
            f"{seconds / results[0][0]:.1f}×",
            f"{found['compiled']['bytes_per_device'] / 1e9:.1f}",
        )
        for seconds, found in results
    ]
    header = ("layers", "scanned", "s of processor time", "against 4 layers", "GB")
    table("Compiling a step of GPT-2's width for the H100", header, rows)


def _tokenize(inputs: Inputs, copies: int) -> tuple[float, float, float]:
    text, path = Path(inputs.text).read_text(), inputs.scratch / f"{copies}.txt"
    os.environ["FLAXFORMER_LITE_CACHE"] = str(inputs.scratch / "tokenizing")
    with path.open("w") as file:
        file.writelines([text] * copies)
    tokenizer = train_sentencepiece([text], len(text), 1024)
    start = time.perf_counter()
    text_store(read_dataset(make_request(files={"data": path}), Wanted()), tokenizer)
    return path.stat().st_size / 1e6, time.perf_counter() - start, resident_bytes(peak=True) / 1e6


def tokenizing(inputs: Inputs) -> None:
    small, large = (np.array(alone(_tokenize, inputs, copies)) for copies in (4, 40))
    rows = [[f"{x:.1f}" for x in small], [f"{x:.1f}" for x in large], [f"{x:.2f}×" for x in large / small]]
    table("Tokenizing into a store, with 1,024 pieces", ("text, MB", "s", "peak memory, MB"), rows)
