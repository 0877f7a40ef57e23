"""Settings that belong to the whole process. Only the command, or an explicit call, makes them."""

import contextlib
import ctypes
import logging
import os
import platform

import jax
import psutil

from flaxformer_lite.errors import UserError
from flaxformer_lite.runs.recipe import Parallel
from flaxformer_lite.text.storage import cache_folder

logger = logging.getLogger(__name__)

MAX_CPU_DEVICES = 8


def setup(*, cpu_devices: int | None = None) -> None:
    """Tune this process as the command does. Call it before any other JAX work.

    It splits the CPU into `cpu_devices` devices (by default one for each core, up to 8), keeps compiled
    programs on disk, and tells glibc to keep freed memory. JAX settings made already are left alone.
    """
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in os.environ.get(
        "XLA_FLAGS", ""
    )
    if cpu_devices or not chosen:
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else MAX_CPU_DEVICES
        split_cpu(cpu_devices or min(psutil.cpu_count(logical=False) or 1, usable, MAX_CPU_DEVICES))
    if not jax.config.values["jax_compilation_cache_dir"]:
        with contextlib.suppress(OSError):  # Without a writable cache, compiling is merely slower.
            cache_folder("compiled").mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each step's scratch memory goes back to the system, and is faulted in again page by page.
        # Blocks over 32 MB do go back: glibc reuses aligned ones so badly that it would hoard a dozen.
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        for option, value in ((trim_threshold, -1), (mmap_threshold, 2**25), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def split_cpu(devices: int) -> None:
    try:
        jax.config.update("jax_num_cpu_devices", devices)
    except RuntimeError:
        if (present := jax.local_device_count("cpu")) != devices:
            logger.warning(
                f"JAX has already started with {present} CPU device(s), so it cannot have {devices}."
            )


def join_hosts(parallel: Parallel) -> None:
    """Start `jax.distributed` if the recipe asks for it."""
    if not (parallel.distributed or parallel.coordinator) or jax.distributed.is_initialized():
        return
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


def wait_for_all(reason: str) -> None:
    if jax.process_count() > 1:
        from jax.experimental import multihost_utils

        multihost_utils.sync_global_devices(reason)
