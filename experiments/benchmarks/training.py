"""The training step beside PyTorch's, and what the loop adds to it."""

import dataclasses
import functools
import itertools
import statistics
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import flaxformer_lite as fl
from experiments.benchmarks.contest import AS_INSTALLED, Contender, Work, alone, contest, table, tuned_jax
from experiments.benchmarks.inputs import RECIPES, Inputs
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.recipes.resolving import resolve
from flaxformer_lite.runs.plan import plan_draft
from flaxformer_lite.runs.trainer import Trainer
from flaxformer_lite.training.costs import flops_per_token

NANOGPT = fl.preset(
    "gpt2", vocab_size=258, layers=4, heads=4, width=128, context=64, activation="gelu", bias=False
)
LARGER = dataclasses.replace(NANOGPT, layers=6, heads=6, width=384, context=256)
DTYPES = ("float32", "bfloat16")


def our_stepper(config: fl.ModelConfig, batch: int, dtype: str) -> Work:
    """The step that `train` runs, on the devices it would choose, with nanoGPT's optimizer."""
    tuned_jax()
    optimizer = {"kind": "adamw", "learning_rate": 1e-3, "weight_decay": 0.1, "warmup_steps": 0}
    shape = dataclasses.asdict(dataclasses.replace(config, dtype=dtype))
    return stepper({"model": shape, "optimizer": optimizer, "train": {"batch_size": batch, "steps": 10**6}})


def stepper(settings: dict[str, Any], init: str | None = None) -> Work:
    """Return a function that takes so many steps on one batch of random tokens."""
    plan = plan_draft(resolve(make_request(settings, init=init), read_data=False))
    trainer, batch = Trainer(plan, None, Path()), plan.batch(0, 0)
    for name in ("tokens", "targets"):
        batch[name] = np.random.default_rng(len(name)).integers(
            plan.objective.config.vocab_size, size=batch[name].shape
        )

    def run(steps: int) -> None:
        for _ in range(steps):
            trainer.state, _ = plan.train_step(trainer.state, trainer.base, plan.strategy.place(batch))
        jax.block_until_ready(trainer.state)

    return run


def torch_stepper(config: fl.ModelConfig, batch: int, compiled: bool, dtype: str) -> Work:
    from experiments.benchmarks.torch_gpt import stepper

    return stepper(config, batch, compiled=compiled, dtype=dtype)


def torch_modes(config: fl.ModelConfig, batch: int) -> dict[str, Contender]:
    return {
        f"PyTorch {'compiled' if compiled else 'eager'}, {dtype}": functools.partial(
            torch_stepper, config, batch, compiled, dtype
        )
        for dtype, compiled in itertools.product(DTYPES, (False, True))
    }


def peak_flops(dtype: str) -> float:
    """The best of some large matrix products."""
    tuned_jax()
    matrix = jnp.ones((2048, 2048), dtype)
    product = jax.jit(functools.partial(jnp.matmul, preferred_element_type=jnp.float32))
    seconds = []
    for _ in range(30):
        start = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(seconds)


def steps(inputs: Inputs) -> None:
    peaks = {dtype: alone(peak_flops, dtype) for dtype in DTYPES}
    print(
        "\nXLA's matrix-product peak:",
        *(f"{peak / 1e9:.0f} GFLOP/s in {name}." for name, peak in peaks.items()),
    )
    for config, batch, count in ((NANOGPT, 12, 30), (LARGER, 8, 6)):
        ours = {f"ours, {dtype}": functools.partial(our_stepper, config, batch, dtype) for dtype in DTYPES}
        peers = torch_modes(config, batch)
        peers["PyTorch eager, float32" + AS_INSTALLED] = peers["PyTorch eager, float32"]
        (results,) = contest(ours | peers, inputs.rounds, [count])
        flops = flops_per_token(config, model_specs(config), config.context) * batch * config.context * count
        rows = [
            (
                name,
                f"{result.seconds / count * 1e3:.1f}",
                f"{result.seconds / results['ours, float32'].seconds:.2f}×",
                f"{flops / result.seconds / peaks[name.split(', ')[1]]:.0%}",
                f"{max(result.first - result.seconds, 0):.1f}",
            )
            for name, result in results.items()
        ]
        title = (
            f"Training step: {config.layers} layers, width {config.width}, batch {batch} × {config.context}"
        )
        table(title, ("", "ms", "against ours, float32", "share of peak", "compiling, s"), rows)


def _loop_and_bare_step(inputs: Inputs) -> list[tuple[float, float, float]]:
    """For each stretch between two checkpoints: its seconds, those spent validating, and the bare steps'.

    The loop and the bare step take short turns, because a machine's speed drifts.
    """
    tuned_jax()
    every, turn, stretches, marks = 250, 25, [], dict[str, Any](bare=0.0)
    step, validate = Trainer.step, Trainer.validate

    def step_or_turn(trainer: Trainer, number: int, rows_seen: int) -> Any:
        """The same compiled step, on one batch, with nothing around it. It trains a copy of the state."""
        plan, strategy = trainer.plan, trainer.strategy
        if number == 0:
            marks["state"] = strategy.spread(jax.device_get(strategy.gather(trainer.state)))
            marks["batch"] = strategy.place(plan.batch(0, 0))
        if number % turn == turn - 1:
            jax.block_until_ready(trainer.state)
            start = time.perf_counter()
            for _ in range(turn):
                marks["state"], _ = plan.train_step(marks["state"], {}, marks["batch"])
            jax.block_until_ready(marks["state"])
            marks["bare"] += time.perf_counter() - start
        return step(trainer, number, rows_seen)

    def timed_validation(trainer: Trainer, rows: Any) -> dict[str, float]:
        start, loss = time.perf_counter(), validate(trainer, rows)
        now, bare = time.perf_counter(), marks["bare"]
        if "began" in marks:
            stretches.append((now - marks["began"] - bare, now - start, bare))
        marks.update(began=now, bare=0.0)
        return loss

    Trainer.step, Trainer.validate = step_or_turn, timed_validation
    settings = {"train.steps": every * (inputs.rounds + 1), "train.checkpoint_every": every}
    fl.train(
        RECIPES / "shakespeare_nanogpt.toml",
        data=inputs.text,
        out=inputs.scratch / "loop",
        overrides=settings,
    )
    return stretches


def loop_overhead(inputs: Inputs) -> None:
    stretches = alone(_loop_and_bare_step, inputs)
    around = statistics.median((whole - valid - bare) / whole for whole, valid, bare in stretches)
    validating = statistics.median(valid / whole for whole, valid, _ in stretches)
    rows = [("data, logging, progress and checkpoints", f"{around:.1%}"), ("validation", f"{validating:.1%}")]
    table("The loop around the step, with a checkpoint every 250 steps", ("", "share of the time"), rows)
