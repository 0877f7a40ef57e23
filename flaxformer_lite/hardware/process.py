"""Settings that belong to the whole process. Only the command, or an explicit call, makes them."""

import ctypes
import json
import logging
import os
import platform
from typing import Annotated, Any, Literal

import jax
import numpy as np
import psutil
import pydantic
from pydantic import Field

from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.target import current_target

logger = logging.getLogger(__name__)

MAX_CPU_DEVICES = 8


class Parallel(pydantic.BaseModel, frozen=True, extra="forbid"):
    """The `parallel` section of a recipe."""

    strategy: Literal["auto", "single", "pmap", "fsdp"] = "auto"
    tensor: Annotated[int, Field(ge=1, le=2**14)] = 1
    cpu_devices: Annotated[int, Field(ge=1, le=1024)] | None = None
    distributed: bool = False
    coordinator: str | None = None
    processes: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    process_id: Annotated[int, Field(ge=0, lt=2**31)] | None = None


def use_every_core(devices: int | None) -> None:
    """Split the CPU into so many devices or, unless JAX has been told a number, into one for each core."""
    flags = os.environ.get("XLA_FLAGS", "")
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in flags
    if devices or not chosen:
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else MAX_CPU_DEVICES
        _split_cpu(devices or min(psutil.cpu_count(logical=False) or 1, usable, MAX_CPU_DEVICES))


def keep_freed_memory() -> None:
    """Otherwise each step's scratch memory goes back to the system, and is faulted in again page by page."""
    if platform.libc_ver()[0] == "glibc":
        # Blocks over 32 MB do go back: glibc reuses aligned ones so badly that it would hoard a dozen.
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        for option, value in ((trim_threshold, -1), (mmap_threshold, 2**25), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def _split_cpu(devices: int) -> None:
    try:
        jax.config.update("jax_num_cpu_devices", devices)
    except RuntimeError:
        if (present := jax.local_device_count("cpu")) != devices:
            logger.warning(
                f"JAX has already started with {present} CPU device(s), so it cannot have {devices}."
            )


def start_devices(parallel: Parallel) -> None:
    """Split the CPU and join the other hosts, as the recipe asks."""
    if parallel.cpu_devices:
        _split_cpu(parallel.cpu_devices)
    if (parallel.distributed or parallel.coordinator) and not jax.distributed.is_initialized():
        _join_hosts(parallel)
    # On a pod libtpu joins the hosts by itself. Training would start, and Orbax would fail at the first save.
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError(
            f"This is one of {jax.process_count()} hosts, and they must save checkpoints together. "
            "Start the command on all of them with --set parallel.distributed=true."
        )
    _warn_of_idle_gpus()


def _join_hosts(parallel: Parallel) -> None:
    if parallel.coordinator is None:
        jax.distributed.initialize()
        return
    if parallel.processes is None or parallel.process_id is None or parallel.process_id >= parallel.processes:
        raise UserError("parallel.coordinator needs parallel.processes, and a parallel.process_id below it.")
    # Without the last two, JAX listens on every interface and asks a cloud's metadata server where it is.
    jax.distributed.initialize(
        parallel.coordinator,
        parallel.processes,
        parallel.process_id,
        coordinator_bind_address=parallel.coordinator,
        cluster_detection_method="deactivate",
    )


def _warn_of_idle_gpus() -> None:
    """Under Slurm JAX gives each task one GPU, however many the job has."""
    on_node, nodes = (os.environ.get(f"SLURM_{name}", "") for name in ("GPUS_ON_NODE", "JOB_NUM_NODES"))
    if not (on_node.isdigit() and nodes.isdigit()) or jax.process_index():
        return
    target = current_target()
    if (used := 0 if target.is_cpu else len(target.devices)) < (given := int(on_node) * int(nodes)):
        logger.warning(
            f"Slurm gave this job {given} GPUs, and this run uses {used}. Install the extra cuda13 or cuda, "
            f"start a task for each GPU (--ntasks-per-node {on_node}), and set parallel.distributed=true."
        )


def wait_for_all(reason: str) -> None:
    if jax.process_count() > 1:
        from jax.experimental import multihost_utils

        multihost_utils.sync_global_devices(reason)


def from_every_host(value: Any) -> list[Any]:
    """Gather a JSON value from every host."""
    if jax.process_count() == 1:
        return [value]
    from jax.experimental.multihost_utils import process_allgather

    text = json.dumps(value).encode()
    longest = int(process_allgather(np.int32(len(text))).max())
    return [
        json.loads(row.tobytes()) for row in process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    ]


def whole_on_host(array: Any) -> np.ndarray:
    """Copy an array to this host, with the shards of other hosts too. Every host must call this."""
    from jax.experimental.multihost_utils import process_allgather

    is_here = not isinstance(array, jax.Array) or array.is_fully_addressable
    return np.array(array if is_here else process_allgather(array, tiled=True))
