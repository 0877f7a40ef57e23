"""Learning from a reward on SmolLM2 with LoRA, beside TRL's GRPO."""

import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

from experiments.benchmarks.contest import AS_INSTALLED, alone, resident_bytes, table, tuned_jax
from experiments.benchmarks.inputs import Inputs

SMOL, RANK, GROUP, ROWS, TOKENS, STEPS, RATE = "HuggingFaceTB/SmolLM2-135M", 8, 8, 16, 24, 12, 1e-3
PROMPTS = [
    {"prompt": f"{who} went to the {where}, and"}
    for who in ("She", "He", "We", "They", "The king", "My sister")
    for where in ("market", "river", "station", "forest", "library", "harbour", "school", "beach")
]


class Watched:
    """The reward is the share of a reply's words that have at most three letters. It notes each call."""

    __name__ = "short_words"

    def __init__(self) -> None:
        self.times: list[float] = []
        self.means: list[float] = []

    def __call__(self, prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        words = [text.split() for text in completions]
        rewards = [sum(len(word) <= 3 for word in each) / max(len(each), 1) for each in words]
        if prompts[0] != "Once":
            self.times.append(time.perf_counter())
            self.means.append(statistics.fmean(rewards))
        return rewards

    def figures(self) -> tuple[float, list[float], int]:
        return float(np.median(np.diff(self.times[2:]))), self.means, resident_bytes(peak=True)


def _ours(out: Path) -> tuple[float, list[float], int]:
    import flaxformer_lite as fl

    tuned_jax()
    settings = {
        "lora.rank": RANK,
        "train": dict(
            steps=STEPS, checkpoint_every=STEPS, batch_size=ROWS, group_size=GROUP, max_tokens=TOKENS
        ),
        "optimizer": dict(learning_rate=RATE, warmup_steps=0, decay_fraction=1, weight_decay=0, beta2=0.999),
    }
    data = dict(data=PROMPTS, valid_data=[{"prompt": "Once"}])
    fl.train(settings, init=SMOL, **data, reward=(reward := Watched()), out=out, progress=False)
    return reward.figures()


def _trl(out: Path) -> tuple[float, list[float], int]:
    """As it comes, but in float32 and without recomputing activations, which is faster here."""
    import datasets
    import peft
    import trl

    settings = trl.GRPOConfig(
        str(out), max_steps=STEPS, per_device_train_batch_size=ROWS, num_generations=GROUP,
        learning_rate=RATE, max_completion_length=TOKENS, use_cpu=True, bf16=False,
        gradient_checkpointing=False, model_init_kwargs={"dtype": "float32"}, report_to="none",
        save_strategy="no", logging_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    adapters = peft.LoraConfig(r=RANK, lora_alpha=16, target_modules="all-linear")
    prompts, reward = datasets.Dataset.from_list(PROMPTS), Watched()
    trl.GRPOTrainer(SMOL, reward, settings, prompts, peft_config=adapters).train()
    return reward.figures()


def reward(inputs: Inputs) -> None:
    results = {"ours": alone(_ours, inputs.scratch / "rewarded")}
    for name in ("TRL", "TRL" + AS_INSTALLED):
        results[name] = alone(_trl, inputs.scratch / "trl", name=name)
    rows = [
        [name, f"{seconds:.2f}", f"{seconds / results['ours'][0]:.2f}×", f"{peak / 1e9:.1f}"]
        + [f"{mean:.2f}" for mean in np.reshape(means, (4, -1)).mean(axis=1)]
        for name, (seconds, means, peak) in results.items()
    ]
    header = (
        "",
        "s for a step",
        "against ours",
        "peak memory, GB",
        *(f"reward, quarter {n}" for n in "1234"),
    )
    table(f"GRPO on SmolLM2-135M: {STEPS} steps of {ROWS} replies of {TOKENS} tokens", header, rows)
