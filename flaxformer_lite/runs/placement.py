"""Choosing how a model is laid over the devices, and refusing one that cannot fit."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil

from flaxformer_lite.errors import UserError, is_out_of_memory
from flaxformer_lite.layers.parameters import Specs
from flaxformer_lite.model.specs import count_parameters
from flaxformer_lite.runs.costs import readable_bytes, training_memory
from flaxformer_lite.runs.recipe import Recipe
from flaxformer_lite.training.devices import STRATEGIES, Fsdp, Single

MEMORY_ADVICE = (
    "Raise train.microbatches, set model.remat=true, lower train.batch_size, train.loss_chunk or "
    "model.context, set parallel.strategy=fsdp on more devices, or choose a smaller model."
)
CPU_PMAP_PARAMETERS = 30_000_000
"""Above this, updating a copy of the weights on each core costs more than splitting the rows saves."""


def device_memory(sharing: int = 1) -> int:
    """The bytes that one device has. CPU devices have the machine's, among the `sharing` in use."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total // min(sharing, jax.local_device_count())


def choose_strategy(recipe: Recipe, specs: Specs) -> Single:
    """Refuses, before anything is allocated, a model whose weights and optimizer cannot fit."""
    name, devices = recipe.parallel.strategy, jax.devices()
    if name == "single" and jax.process_count() > 1:
        raise UserError("parallel.strategy=single cannot span several processes. Use auto, pmap or fsdp.")
    if name == "auto":
        too_big_to_split = devices[0].platform == "cpu" and count_parameters(specs) > CPU_PMAP_PARAMETERS
        if len(devices) == 1 or (too_big_to_split and jax.process_count() == 1):
            name = "single"
        else:
            state = training_memory(recipe, specs, rows=1, length=1, shards=1).total
            name = "pmap" if state < device_memory(len(devices)) / 2 else "fsdp"
    strategy = STRATEGIES[name](devices[:1] if name == "single" else devices)
    _check_fits(recipe, specs, strategy, rows=1, length=1)
    return strategy


def choose_microbatches(recipe: Recipe, specs: Specs, strategy: Single, length: int) -> int:
    """As asked, or else the fewest that are expected to fit."""
    rows = -(-(recipe.train.batch_size or 1) // len(strategy.devices))
    microbatches = min(recipe.train.microbatches or 1, rows)
    if recipe.train.microbatches is None:
        limit = device_memory(len(strategy.devices)) * 0.8
        while (
            microbatches < rows and _needed(recipe, specs, strategy, -(-rows // microbatches), length) > limit
        ):
            microbatches = min(2 * microbatches, rows)
    _check_fits(recipe, specs, strategy, rows=-(-rows // microbatches), length=length)
    return microbatches


def _needed(recipe: Recipe, specs: Specs, strategy: Single, rows: int, length: int) -> int:
    shards = len(strategy.devices) if strategy.name == "fsdp" else 1
    return training_memory(recipe, specs, rows=rows, length=length, shards=shards).total


def _check_fits(recipe: Recipe, specs: Specs, strategy: Single, *, rows: int, length: int) -> None:
    needed, limit = _needed(recipe, specs, strategy, rows, length), device_memory(len(strategy.devices))
    if needed > 1.2 * limit:  # The estimate may be that much too high.
        raise UserError(
            f"Training {count_parameters(specs):,} parameters needs about {readable_bytes(needed)} of memory "
            f"on each device, and each has {readable_bytes(limit)}. {MEMORY_ADVICE}"
        )


def inference_layout(weight_bytes: int) -> Single:
    """One device if the weights fit on it, and otherwise all of them."""
    if weight_bytes < 0.9 * device_memory():
        return Single(jax.local_devices()[:1])
    if weight_bytes < 0.9 * device_memory(jax.device_count()) * jax.device_count():
        return Fsdp(jax.devices())
    raise UserError(
        f"This model's weights take {readable_bytes(weight_bytes)}, more memory than the devices here have. "
        "Loading with --dtype bfloat16 takes half of what float32 does."
    )


@contextlib.contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
        if is_out_of_memory(error):
            raise UserError(f"The device ran out of memory. {MEMORY_ADVICE}") from error
        raise
