"""Remedies for a small text that is read many times: python -m experiments.little_data TEXT OUT [REMEDY ...]

Each is one change to the default run, for three seeds. The last tenth of the text is held out.
"""

import dataclasses
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

import flaxformer_lite as fl

Stream = Float[Array, "batch time width"]
Values = Float[Array, "batch heads time head_dim"]


@dataclasses.dataclass
class NoisyInputs(fl.Task):
    """Some input tokens become random ones, so that no passage looks the same twice. Targets stay."""

    rate: float

    def batch(self, batch: dict[str, np.ndarray], step: Any) -> dict[str, np.ndarray]:
        if not step.is_training:
            return batch
        tokens = batch["tokens"].copy()
        for row, number in zip(tokens, batch["rows"], strict=True):
            random = np.random.default_rng([step.seed, step.number, number])
            chosen = random.random(len(row)) < self.rate
            row[chosen] = random.integers(row.min(), row.max() + 1, chosen.sum())
        return batch | {"tokens": tokens}


def add_embeddings(params: Any, x: Stream, update: Stream, *, earlier: dict[str, Stream]) -> Stream:
    return x + update + params["share"] * earlier["embeddings"]


def share_specs(config: fl.ModelConfig) -> dict[str, fl.layers.Param]:
    return {"share": fl.layers.Param((1,), ("width",))}


def add_table(params: Any, values: Values, *, tokens: Int[Array, "batch time"]) -> Values:
    return values + params["table"][tokens].reshape(*tokens.shape, values.shape[1], -1).swapaxes(1, 2)


def table_specs(config: fl.ModelConfig) -> dict[str, fl.layers.Param]:
    shape = (config.vocab_size, config.key_heads * config.head_size)
    return {"table": fl.layers.Param(shape, ("vocab", "heads"), std=0.1)}


REMEDIES: dict[str, dict[str, Any]] = {
    "default": {},
    "noise": dict(task=NoisyInputs(0.05), recipe={"model.dropout": 0.0}),
    "skips": dict(parts={"residual": fl.Part(add_embeddings, share_specs)}),
    "values": dict(parts={"values": [None, fl.Part(add_table, table_specs)]}),
    "decay": dict(recipe={"optimizer.weight_decay": 0.8, "model.dropout": 0.15}),
    "average": dict(
        recipe={"optimizer.final_fraction": 0.25, "train.checkpoint_every": 50, "train.keep_every": 50}
    ),
}
"""The arguments of `fl.train`."""


def averaged(run: Path) -> fl.Model:
    """The mean of the checkpoints of the run's last fifth."""
    steps = sorted(int(path.name) for path in (run / "checkpoints").iterdir() if path.name.isdigit())
    models = [fl.load(run, checkpoint=step) for step in steps if step >= 0.8 * steps[-1]]
    mean = jax.tree.map(lambda *arrays: sum(arrays) / len(arrays), *(model.params for model in models))
    return dataclasses.replace(models[0], params=mean)


def nats_per_byte(remedy: str, seed: int, out: Path) -> float:
    run, files = out / remedy / f"seed-{seed}", dict(data=out / "train.txt", valid_data=out / "valid.txt")
    overrides = {"train.seed": seed, "train.microbatches": 4}  # Smaller pieces stay in a CPU's cache.
    model = fl.train(**REMEDIES[remedy], **files, out=run, overrides=overrides, progress=False)
    model = averaged(run) if remedy == "average" else model
    return fl.evaluate(model, data=files["valid_data"])["bits_per_byte"] * math.log(2)


def main(file: str, folder: str, *remedies: str) -> None:
    fl.setup()
    text, out = Path(file).read_text(encoding="utf-8"), Path(folder)
    out.mkdir(parents=True, exist_ok=True)
    cut = len(text) * 9 // 10
    for name, part in (("train.txt", text[:cut]), ("valid.txt", text[cut:])):
        (out / name).write_text(part, encoding="utf-8")
    for remedy in remedies or REMEDIES:
        values = [nats_per_byte(remedy, seed, out) for seed in range(3)]
        print(f"{remedy}: {statistics.fmean(values):.3f} ± {statistics.stdev(values):.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
