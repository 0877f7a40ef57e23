"""The delta rule: how its costs grow, and a small Qwen3.5 beside transformers'."""

import functools

import jax
import numpy as np

import flaxformer_lite as fl
from experiments.benchmarks.contest import Work, contest, resident_bytes, table, tuned_jax
from experiments.benchmarks.inputs import Inputs
from experiments.benchmarks.scaling import by_length
from experiments.benchmarks.training import stepper
from flaxformer_lite.tokenizing.plain import IdTokenizer

ROWS, LENGTH, WRITTEN = 4, 512, 256
QWEN = fl.ModelConfig(
    vocab_size=4096, width=256, heads=4, kv_heads=2, layers=4, context=LENGTH, ff_width=768,
    activation="silu", gated=True, attention_gate=True, rotary_fraction=0.25,
    mixers=("delta", "delta", "delta", "attention"),
)  # fmt: skip


def _ours(folder: str) -> Work:
    tuned_jax()
    run = stepper({"init": folder, "train.batch_size": ROWS, "train.sequence_length": LENGTH})
    return lambda steps: run(steps) or resident_bytes(peak=True)


def _transformers(folder: str) -> Work:
    import torch
    import transformers as hf

    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(QWEN.vocab_size, (ROWS, LENGTH))

    def run(steps: int) -> int:
        for _ in range(steps):
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return resident_bytes(peak=True)

    return run


def _training(inputs: Inputs) -> None:
    folder = str(inputs.scratch / "qwen")
    fl.export(fl.Model(fl.init(jax.random.key(0), QWEN), QWEN, IdTokenizer(QWEN.vocab_size)), out=folder)
    contenders = dict(
        ours=functools.partial(_ours, folder), transformers=functools.partial(_transformers, folder)
    )
    (results,) = contest(contenders, inputs.rounds, [2])
    rows = [
        (
            name,
            f"{r.seconds * 500:.0f}",
            f"{r.seconds / results['ours'].seconds:.2f}×",
            f"{r.output / 1e9:.1f}",
        )
        for name, r in results.items()
    ]
    header = ("", "ms", "time against ours", "peak memory, GB")
    table(f"A training step of a small Qwen3.5, {ROWS} × {LENGTH} tokens", header, rows)


def _writer(mixer: str, held: int) -> Work:
    """Decodes token by token, after `held` tokens."""
    tuned_jax()
    config = fl.ModelConfig(vocab_size=258, width=256, context=held + WRITTEN, mixers=(mixer,))
    params, token = fl.init(jax.random.key(0), config), np.ones((1, 1), np.int32)
    decode = jax.jit(lambda params, tokens, cache: fl.decode(params, config, tokens, cache)[1])
    cache = fl.init_cache(params, config, batch=1)
    for _ in range(held // 256):
        cache = decode(params, np.ones((1, 256), np.int32), cache)
    write = jax.jit(
        lambda params, cache: jax.lax.fori_loop(0, WRITTEN, lambda _, c: decode(params, token, c), cache)
    )
    return lambda _: sum(
        array.nbytes for array in jax.tree.leaves(jax.block_until_ready(write(params, cache)))
    )


def _decoding(inputs: Inputs) -> None:
    cases = [(mixer, held) for mixer in ("delta", "attention") for held in (256, 8192)]
    contenders = {
        f"{mixer}, after {held:,}": functools.partial(_writer, mixer, held) for mixer, held in cases
    }
    (results,) = contest(contenders, inputs.rounds, [None])
    rows = [
        (name, f"{r.seconds / WRITTEN * 1e3:.2f}", f"{r.output / 1e6:.2f}") for name, r in results.items()
    ]
    table("Decoding, with four layers of width 256", ("tokens", "ms for each token", "cache, MB"), rows)


def delta(inputs: Inputs) -> None:
    by_length(inputs, "One delta layer", layers=1, mixers=("delta",))
    _training(inputs)
    _decoding(inputs)
