"""Choosing how a run is laid over the devices, and refusing one that cannot fit."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from flaxformer_lite.data.batches import Rows
from flaxformer_lite.errors import UserError, is_out_of_memory
from flaxformer_lite.hardware.layout import Layout
from flaxformer_lite.hardware.process import Parallel
from flaxformer_lite.hardware.strategies import Pmap, Sharded, Single, Strategy
from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.model.precision import held_dtype
from flaxformer_lite.model.specs import count_parameters
from flaxformer_lite.training.costs import Workload, check_tensor, readable_bytes

MEMORY_ADVICE = (
    "Lower train.sequence_length or model.context, leave train.microbatches and model.remat unset, set "
    "parallel.strategy=fsdp on more devices, or choose a smaller model."
)
STATE_ADVICE = "Tune with lora.rank, set parallel.strategy=fsdp on more devices, or choose a smaller model."
CPU_PMAP_PARAMETERS = 30_000_000
"""Above this, updating a copy of the weights on each core costs more than splitting the rows saves."""
CPU_SCRATCH = 2**28
"""A CPU's scratch memory is mapped afresh in every step. Above this many bytes, that is slow."""


def choose_strategy(workload: Workload, parallel: Parallel) -> Strategy:
    """`auto` copies the state to every device if it takes under half of one, and otherwise shards it."""
    target, name, tensor = current_target(), parallel.strategy, parallel.tensor
    devices = target.devices
    if name == "single" and jax.process_count() > 1:
        raise UserError("parallel.strategy=single cannot span several processes. Use auto, pmap or fsdp.")
    if tensor > 1 and name in ("single", "pmap"):
        raise UserError(
            f"parallel.tensor splits each layer, which {name} cannot. Set parallel.strategy to auto or fsdp."
        )
    check_tensor(tensor, workload.config, len(devices), "parallel.tensor")
    copies_fit = (
        workload.state_bytes(Layout.over(len(devices), tensor=tensor)) < target.memory_each(len(devices)) / 2
    )
    if name == "fsdp" or tensor > 1:
        return Sharded(devices, tensor=tensor, fsdp=name == "fsdp" or not copies_fit)
    if name != "auto":
        return Single(devices) if name == "single" else Pmap(devices)
    too_big_to_copy = target.is_cpu and count_parameters(workload.specs) > CPU_PMAP_PARAMETERS
    if len(devices) == 1 or (too_big_to_copy and jax.process_count() == 1):
        return Single(devices)
    return Pmap(devices) if copies_fit else Sharded(devices)


def estimated_bytes(
    workload: Workload, strategy: Strategy, rows: Rows, batch_size: int, microbatches: int
) -> int:
    each = -(-batch_size // (strategy.row_shards * microbatches))
    return workload.memory(strategy.layout, rows=each, length=rows.length, packed=rows.packed).total


def choose_microbatches(
    workload: Workload, strategy: Strategy, rows: Rows, batch_size: int, asked: int | None
) -> int:
    """Use the microbatches that were asked for, or else the fewest that fit, or more where that is faster."""
    most = -(-batch_size // strategy.row_shards)

    def is_too_few(count: int) -> bool:
        each = -(-most // count)
        memory = workload.memory(strategy.layout, rows=each, length=rows.length, packed=rows.packed)
        # Halving must leave the products large, and save more than adding up the gradients costs.
        length = workload.config.encoder_context if workload.config.mel_bins else rows.length
        wasteful = each * length >= 512 and memory.activations > max(CPU_SCRATCH, 4 * memory.gradients)
        return memory.total > _budget(strategy) or (wasteful and current_target().is_cpu)

    count = min(asked or 1, most)
    while not asked and count < most and is_too_few(count):
        count = min(2 * count, most)
    if asked or count == 1:
        return count
    # Padding costs as much as real rows do: 5 rows in 4 microbatches would be 8.
    largest = -(-most // count)
    return -(-most // min(range(largest, (largest - 1) // 2, -1), key=lambda each: -most % each))


def needs_remat(
    workload: Workload, strategy: Strategy, rows: Rows, batch_size: int, microbatches: int | None
) -> bool:
    """Say whether the activations are too large even in the smallest microbatches, which cost less time."""
    return estimated_bytes(workload, strategy, rows, batch_size, microbatches or batch_size) > _budget(
        strategy
    )


def choose_loss_chunk(
    workload: Workload, strategy: Strategy, rows: Rows, batch_size: int, microbatches: int
) -> Workload:
    """Chunks cost a second product with the output table, so an accelerator with room does without them."""
    if workload.loss_chunk or current_target().is_cpu:
        return workload
    whole = dataclasses.replace(workload, loss_chunk=rows.length)
    fits = estimated_bytes(whole, strategy, rows, batch_size, microbatches) <= _budget(strategy) / 1.5
    return whole if fits else workload


def _budget(strategy: Strategy) -> float:
    return 0.8 * current_target().memory_each(len(strategy.devices))


def check_fits(workload: Workload, strategy: Strategy, length: int, estimate: int = 0) -> None:
    """Refuse a run whose state exceeds a device, or whose `estimate`, which may be a fifth too high, does."""
    limit, state = current_target().memory_each(len(strategy.devices)), workload.state_bytes(strategy.layout)
    if state <= limit and estimate <= 1.2 * limit:
        return
    advice = MEMORY_ADVICE if state <= limit else STATE_ADVICE
    for dtype in ("int4", "int8", held_dtype(workload.config)) if workload.has_adapters else ():
        smaller = dataclasses.replace(workload, base_dtype=jnp.dtype(dtype)).recomputing()
        is_smaller = smaller.state_bytes(strategy.layout) < state
        if is_smaller and smaller.memory(strategy.layout, rows=1, length=length).total <= _budget(strategy):
            advice = f"It would fit with lora.dtype={dtype}."
    raise UserError(
        f"Training {count_parameters(workload.specs):,} parameters needs about "
        f"{readable_bytes(max(state, estimate))} of memory on each device, and each has "
        f"{readable_bytes(limit)}. {advice}"
    )


@contextlib.contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
        if is_out_of_memory(error):
            raise UserError(f"The device ran out of memory. {MEMORY_ADVICE}") from error
        raise
