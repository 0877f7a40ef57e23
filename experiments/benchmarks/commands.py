"""Whole commands, from the start of Python to its exit."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from experiments.benchmarks.contest import contest, table
from experiments.benchmarks.inputs import RECIPES, Inputs
from experiments.benchmarks.training import NANOGPT, torch_modes

TARGET_LOSS = 1.88


def _command(cache: Path, *arguments: object, **environment: str) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "flaxformer_lite", *map(str, arguments)],
        env=os.environ | environment | {"FLAXFORMER_LITE_CACHE": str(cache)},
        capture_output=True,
        text=True,
        check=True,
    )
    return time.perf_counter() - start, done.stdout + done.stderr


def _train_cold(inputs: Inputs, seed: int) -> tuple[float, float, Path]:
    """With an empty cache: nothing is compiled or tokenized beforehand."""
    folder = Path(tempfile.mkdtemp(dir=inputs.scratch))
    options = ("--data", inputs.text, "--out", folder / "run", "--set", f"train.seed={seed}")
    seconds, output = _command(folder / "cache", "train", RECIPES / "shakespeare_fast.toml", *options)
    return seconds, float(re.findall(r"Validation loss ([\d.]+)", output)[0]), folder / "run"


def race_to_loss(inputs: Inputs) -> None:
    """PyTorch is charged for its steps alone: not for starting, compiling, validating or saving."""
    runs = [_train_cold(inputs, seed) for seed in range(0, inputs.rounds, 2)]
    (theirs,) = contest(torch_modes(NANOGPT, 12), inputs.rounds, [50])
    runs += [_train_cold(inputs, seed) for seed in range(1, inputs.rounds, 2)]
    ours, worst = statistics.median(run[0] for run in runs), max(run[1] for run in runs)
    if worst > TARGET_LOSS:
        raise SystemExit(f"A run ended at {worst}, above {TARGET_LOSS}, so its time does not count.")
    rows = [(f"ours, float32, cold (worst loss of {len(runs)} seeds: {worst:.3f})", f"{ours:.1f}", "1.0×")]
    rows += [(name, f"{40 * r.seconds:.1f}", f"{40 * r.seconds / ours:.1f}×") for name, r in theirs.items()]
    table(f"To {TARGET_LOSS} nats per byte, against 2,000 PyTorch steps", ("", "s", "against ours"), rows)


def startup(inputs: Inputs) -> None:
    run, cache = _train_cold(inputs, 0)[2], inputs.scratch / "startup"
    helping = statistics.median(_command(cache, "--help")[0] for _ in range(inputs.rounds))
    rows = [("`--help`", f"{helping:.2f}", "")]
    for name in ("first", "second"):
        seconds, log = _command(cache, "generate", run, "--max-tokens", 50, JAX_LOG_COMPILES="1")
        compiling = sum(
            map(float, dict.fromkeys(re.findall(r"Finished XLA compilation of .* in ([\d.]+) sec", log)))
        )
        rows.append((f"{name} `generate`", f"{seconds:.2f}", f"{compiling:.2f}"))
    table("Starting up", ("", "s", "of which compiling"), rows)
