"""What the devices can do. Nothing else asks JAX where it runs, so a CPU can plan and compile for a TPU."""

import concurrent.futures
import contextlib
import contextvars
import dataclasses
import functools
import logging
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from flaxformer_lite.hardware.layout import Layout

logger = logging.getLogger(__name__)

# Dense bfloat16 TFLOP/s of one JAX device, from the makers' data sheets. The first match counts.
_PEAKS = {
    "TPU v2": 22.5, "TPU v3": 61.5, "TPU v4": 275, "TPU v5 lite": 197, "TPU v5e": 197, "TPU v5": 459,
    "TPU v6": 918, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989,
    "A100": 312, "L40S": 362, "L40": 181, "L4": 121,
}  # fmt: skip
_MENDS = {
    "splash": "Install the libtpu that this JAX was made for (pip install -U 'jax[tpu]') and restart",
    "cudnn": "Install the cuDNN that this JAX was made for (pip install -U 'jax[cuda13]', or cuda12)",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """Devices of one kind, which may be here or only described to a compiler."""

    platform: str
    """cpu, gpu or tpu."""
    kind: str
    devices: tuple[Any, ...]
    memory: int
    """The bytes that JAX may use on one device. CPU devices share this much."""
    capability: float = 0.0
    """An NVIDIA card's compute capability."""
    _failures: dict[Hashable, str | None] = dataclasses.field(default_factory=dict, repr=False)
    _warned: set[str] = dataclasses.field(default_factory=set, repr=False)

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def dtype(self) -> Any:
        """Return the precision that suits it. Before Ampere, NVIDIA's cards only emulate bfloat16."""
        return jnp.dtype(jnp.float32 if self.is_cpu or 0 < self.capability < 8 else jnp.bfloat16)

    @property
    def fused_kernel(self) -> str | None:
        """Return the vendor's attention kernel, if there is one for this device."""
        return "splash" if self.platform == "tpu" else "cudnn" if self.capability >= 8 else None

    @property
    def peak_flops(self) -> float | None:
        return next((peak * 1e12 for name, peak in _PEAKS.items() if name in self.kind), None)

    def memory_each(self, devices: int) -> int:
        """Return the bytes for each device, when so many are in use."""
        return self.memory // min(devices, jax.local_device_count()) if self.is_cpu else self.memory

    def compile_failure(self, key: Hashable, function: Callable[..., Any], *shapes: Any) -> str | None:
        """Why `function` does not compile for this device, or None if it does. Each `key` is tried once."""

        def attempt() -> str | None:
            sharding = Layout.single(self.devices).whole
            placed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)
            try:
                with targeting(self):
                    jax.jit(function).lower(*placed).compile()
            except Exception as error:  # Tracing, lowering and compiling each fail in their own way.
                return (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".")
            return None

        if key not in self._failures:
            # The caller is in the middle of a trace, perhaps on a mesh. A new thread knows of neither.
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                self._failures[key] = thread.submit(attempt).result()
        return self._failures[key]

    def explain(self, kernel: str, failure: str) -> str:
        return f"it does not compile on this {self.kind} ({failure}). {_MENDS[kernel]}"

    def warn_once(self, kernel: str, failure: str) -> None:
        if kernel not in self._warned:
            self._warned.add(kernel)
            logger.warning(f"A slower kernel replaces {kernel}, because {self.explain(kernel, failure)}.")


_planned: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)


def current_target() -> Target:
    return _planned.get() or _present(tuple(jax.devices()))


@contextlib.contextmanager
def targeting(target: Target) -> Iterator[None]:
    """Plan and trace for `target`. Trace new functions only: `jit` remembers what it has traced before."""
    token = _planned.set(target)
    try:
        yield
    finally:
        _planned.reset(token)


@functools.cache
def _present(devices: tuple[Any, ...]) -> Target:
    device = jax.local_devices()[0]
    memory = (device.memory_stats() or {}).get("bytes_limit") or _host_memory()
    capability = str(getattr(device, "compute_capability", ""))  # AMD's is a name, such as gfx942.
    number = float(capability) if capability[:1].isdigit() else 0.0
    return Target(device.platform, device.device_kind, devices, memory, number)


def _host_memory() -> int:
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
