"""Train in each accelerator's precision on this CPU: python -m experiments.precisions TEXT OUT.

The steps are traced as for that card, so they round what it would. Only cuDNN's attention is left out.
"""

import dataclasses
import statistics
import sys
from pathlib import Path

import flaxformer_lite as fl
from flaxformer_lite.hardware.target import current_target, targeting
from flaxformer_lite.storage.directory import RunDirectory

RECIPE = {
    "model": dict(width=64, layers=4, context=64, kernel="plain"),
    "train": dict(steps=500, batch_size=16, checkpoint_every=500),
    "parallel.strategy": "single",
}
CARDS = {
    "float32": ("cpu", 0.0),
    "bfloat16, as on an H100": ("gpu", 9.0),
    "float16, as on a T4": ("gpu", 7.5),
}


def main(text: str, out: str) -> None:
    print("| Precision | Validation loss of three seeds | Mean |\n|---|---|---|")
    for name, (platform, capability) in CARDS.items():
        losses = []
        for seed in range(3):
            run = Path(out, name.partition(",")[0], str(seed))
            with targeting(dataclasses.replace(current_target(), platform=platform, capability=capability)):
                fl.train(RECIPE, data=text, out=run, overrides={"train.seed": seed}, progress=False)
            losses.append(RunDirectory(run).read_metrics()[-1]["valid_loss"])
        print(
            f"| {name} | {', '.join(f'{x:.4f}' for x in losses)} | {statistics.fmean(losses):.4f} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
