"""The training step beside PyTorch's, and what the loop adds to it."""

import dataclasses
import functools
import itertools
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import flaxformer_lite as fl
from experiments.benchmarks.contest import Contender, Work, alone, contest, table, tuned_jax
from experiments.benchmarks.inputs import RECIPES, Inputs
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.runs.costs import flops_per_token
from flaxformer_lite.runs.placement import choose_strategy
from flaxformer_lite.runs.recipe import Recipe
from flaxformer_lite.runs.trainer import Trainer
from flaxformer_lite.training.optimizers import OptimizerConfig, make_optimizer
from flaxformer_lite.training.step import Objective, create_state, train_step

NANOGPT = fl.preset(
    "gpt2", vocab_size=258, layers=4, heads=4, width=128, context=64, activation="gelu", bias=False
)
LARGER = dataclasses.replace(NANOGPT, layers=6, heads=6, width=384, context=256)
DTYPES = ("float32", "bfloat16")


def our_stepper(config: fl.ModelConfig, batch: int, dtype: str) -> Work:
    """The step that `train` runs, on the devices it would choose, with nanoGPT's optimizer."""
    tuned_jax()
    config = dataclasses.replace(config, dtype=dtype)
    settings, specs = OptimizerConfig(kind="adamw", learning_rate=1e-3, weight_decay=0.1), model_specs(config)
    strategy = choose_strategy(Recipe(model=config, optimizer=settings), specs)
    state = strategy.spread(
        create_state(fl.init(jax.random.key(0), config), make_optimizer(settings, 10**6, specs))
    )
    step = strategy.compile(functools.partial(train_step, Objective(config, clip=1.0)), state=state)
    rows = strategy.local_rows(batch, 1)
    window = np.random.default_rng(0).integers(config.vocab_size, size=(*rows.shape, config.context + 1))
    arrays = dict(tokens=window[..., :-1], targets=window[..., 1:], weights=np.ones(window[..., 1:].shape))

    def run(steps: int) -> None:
        nonlocal state
        for _ in range(steps):
            state, _ = step(state, {}, strategy.place(arrays | {"rows": rows}))
        jax.block_until_ready(state)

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


def _peak_flops(dtype: str) -> float:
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
    peaks = {dtype: alone(_peak_flops, dtype) for dtype in DTYPES}
    print(
        "\nXLA's matrix-product peak:",
        *(f"{peak / 1e9:.0f} GFLOP/s in {name}." for name, peak in peaks.items()),
    )
    for config, batch, count in ((NANOGPT, 12, 30), (LARGER, 8, 6)):
        ours = {f"ours, {dtype}": functools.partial(our_stepper, config, batch, dtype) for dtype in DTYPES}
        (results,) = contest(ours | torch_modes(config, batch), inputs.rounds, [count], as_command=ours)
        flops = flops_per_token(config, model_specs(config), config.context) * batch * config.context * count
        rows = [
            (
                name,
                f"{result.seconds / count * 1e3:.1f}",
                f"{result.seconds / results['ours, float32'].seconds:.2f}×",
                f"{flops / result.seconds / peaks[name.split()[-1]]:.0%}",
                f"{max(result.first - result.seconds, 0):.1f}",
            )
            for name, result in results.items()
        ]
        title = (
            f"Training step: {config.layers} layers, width {config.width}, batch {batch} × {config.context}"
        )
        table(title, ("", "ms", "against ours, float32", "share of peak", "compiling, s"), rows)


def _loop_and_bare_step(inputs: Inputs) -> list[tuple[float, float, float]]:
    """For each stretch between two checkpoints: its seconds, those spent validating, and the bare steps'."""
    tuned_jax()
    every, stretches, marks = 250, [], dict[str, Any]()
    validate = Trainer.valid_loss

    def timed_validation(trainer: Trainer) -> float:
        start = time.perf_counter()
        loss = validate(trainer)
        validated = time.perf_counter()
        # The same compiled step, on one batch, with nothing around it. It trains a copy of the state.
        plan = trainer.plan
        state = plan.strategy.spread(jax.device_get(plan.strategy.gather(trainer.state)))
        batch = plan.strategy.place(plan.train_rows.training_batch(0, 0, trainer.batch_size, trainer.rows))
        bare = time.perf_counter()
        for _ in range(every):
            state, _ = trainer._train(state, {}, batch)
        jax.block_until_ready(state)
        if marks:
            stretches.append((validated - marks["resumed"], validated - start, time.perf_counter() - bare))
        marks["resumed"] = time.perf_counter()
        return loss

    Trainer.valid_loss = timed_validation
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
