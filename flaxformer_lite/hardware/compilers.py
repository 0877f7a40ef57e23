"""Devices that are not here, described to their vendor's compiler so that it can compile for them."""

import dataclasses
import functools
import importlib
import os
import re
from importlib import metadata
from typing import Any

import jax

from flaxformer_lite.errors import UserError, missing_extra
from flaxformer_lite.hardware.target import Target, current_target
from flaxformer_lite.hardware.traffic import Rates

_SLICES = {1: (1, 1), 4: (2, 2), 8: (2, 4), 16: (4, 4), 32: (4, 8), 64: (8, 8), 128: (8, 16), 256: (16, 16)}
_TPU_MEMORY = {"v5e": 16_909_000_000, "v6e": 33_545_000_000}
"""What the compiler may use of each chip's memory."""
GPU_MEMORY_SHARE = 0.75
"""JAX takes this much of a card, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise."""


@dataclasses.dataclass(frozen=True)
class _Card:
    """These figures are from NVIDIA's data sheets and the CUDA programming guide."""

    name: str
    major: int
    minor: int
    gibibytes: float
    cores: int
    lanes: int
    gigahertz: float
    gigabytes_per_second: int
    teraflops: tuple[float, float]
    """In half precision, and in float32 or TF32."""
    l2_mebibytes: int
    shared_kibibytes: int
    threads_per_core: int = 2048


_CARDS = {
    "h100": _Card("NVIDIA H100 80GB HBM3", 9, 0, 79.1, 132, 128, 1.98, 3352, (989, 495), 50, 228),
    "a100": _Card("NVIDIA A100-SXM4-40GB", 8, 0, 39.4, 108, 64, 1.41, 1555, (312, 156), 40, 164),
    "a100-80gb": _Card("NVIDIA A100-SXM4-80GB", 8, 0, 79.1, 108, 64, 1.41, 2039, (312, 156), 40, 164),
    "t4": _Card("Tesla T4", 7, 5, 14.7, 40, 64, 1.59, 320, (65, 8.1), 4, 64, 1024),
}
KNOWN_DEVICES = (*(f"{chip}-{count}" for chip in _TPU_MEMORY for count in _SLICES), *_CARDS)


def described_target(name: str) -> Target:
    """Describe a TPU slice such as `v5e-8`, or a card such as `h100`. `h100x8` is one host with eight."""
    card, count = re.fullmatch(r"(.*?)(?:x([248]))?", name.strip().lower(), re.DOTALL).groups()  # type: ignore[union-attr]
    if card not in (_CARDS if count else KNOWN_DEVICES):
        raise UserError(
            f"There is no device {name!r}. Choose from {', '.join(KNOWN_DEVICES)}; "
            "add x2, x4 or x8 to a GPU for several."
        )
    if card in _CARDS:
        return _gpus(_CARDS[card], int(count or 1))
    chip, _, chips = card.partition("-")
    return _tpus(chip, int(chips))


def rates_of(target: Target) -> Rates | None:
    """Return the data sheet's rates of a described GPU."""
    if (card := next((card for card in _CARDS.values() if card.name == target.kind), None)) is None:
        return None
    return Rates(card.gigabytes_per_second * 1e9, *(rate * 1e12 for rate in card.teraflops))


def _require(pattern: str, what: str, extra: str) -> None:
    if not any(re.fullmatch(pattern, found.name or "") for found in metadata.distributions()):
        raise missing_extra(what, extra)


def _topology(name: str, platform: str, **options: Any) -> tuple[Any, ...]:
    from jax.experimental import topologies

    try:
        return tuple(topologies.get_topology_desc(name, platform, **options).devices)
    except (RuntimeError, ValueError, NotImplementedError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The {platform} compiler did not start ({cause}). Set JAX_PLATFORMS=cpu before JAX starts, "
            "or upgrade JAX and its plugin together."
        ) from error


@functools.cache
def _tpus(chip: str, count: int) -> Target:
    _require("libtpu.*", "the TPU's compiler, libtpu", "tpu")
    if not _has_tpu_chips():
        # Unless it is told these, libtpu asks a cloud's metadata server as it loads.
        offline = dict(SKIP_MDS_QUERY="1", ACCELERATOR_TYPE="v5litepod-8", WORKER_HOSTNAMES="localhost")
        for name, value in (offline | {"LOG_DIR": "disabled"}).items():
            os.environ.setdefault(f"TPU_{name}", value)
        os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # Its lock guards chips, and there are none.
    rows, columns = _SLICES[count]
    # Described as one host, whatever its size: every host of a slice runs the same program.
    devices = _topology(f"{chip}:{rows}x{columns}", "tpu", chips_per_host_bounds=(rows, columns, 1))
    if jax.__version_info__ < (0, 8):
        _skip_layout_query(devices)
    return Target("tpu", devices[0].device_kind, devices, _TPU_MEMORY[chip])


def _skip_layout_query(devices: tuple[Any, ...]) -> None:
    """After compiling, JAX asks for each argument's default layout, and libtpu 0.0.21 crashes if the chip is
    only described. The answer matters only for running the program."""
    pxla: Any = importlib.import_module("jax._src.interpreters.pxla")
    ask = pxla.is_default_layout

    def is_default_layout(layout: Any, sharding: Any, aval: Any) -> bool:
        return any(device in devices for device in getattr(sharding, "device_set", ())) or ask(
            layout, sharding, aval
        )

    pxla.is_default_layout = is_default_layout


def _has_tpu_chips() -> bool:
    from jax._src import hardware_utils

    return hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0


def _has_gpu() -> bool:
    from jax._src import hardware_utils

    return hardware_utils.has_visible_nvidia_gpu()


@functools.cache
def _gpus(card: _Card, count: int) -> Target:
    _require("jax.cuda1[0-9].pjrt", "NVIDIA's compiler", "cuda13")
    if not (_has_gpu() or _has_tpu_chips()):
        jax.config.update("jax_platforms", "cpu")  # Otherwise the plugin looks for a card, and gives up.
    jax.devices()  # JAX finds its plugins as it starts.
    # JAX asks the card that is present which heads cuDNN takes. It must ask the one that is described.
    cudnn: Any = importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")
    cudnn.check_compute_capability = lambda least: current_target().capability >= float(least)
    memory, shared = int(card.gibibytes * 2**30), card.shared_kibibytes * 1024
    limits = dict(
        threads_per_warp=32, threads_per_block_limit=1024, threads_per_core_limit=card.threads_per_core,
        block_dim_limit_x=2**31 - 1, block_dim_limit_y=65_535, block_dim_limit_z=65_535,
        registers_per_core_limit=65_536, registers_per_block_limit=65_536,
        shared_memory_per_block=48 * 1024, shared_memory_per_core=shared,
        shared_memory_per_block_optin=shared - (1024 if card.major >= 8 else 0),
        core_count=card.cores, fpus_per_core=card.lanes, clock_rate_ghz=card.gigahertz,
        device_memory_size=memory, memory_bandwidth=card.gigabytes_per_second * 10**9,
        l2_cache_size=card.l2_mebibytes * 2**20,
    )  # fmt: skip
    config = (
        f"gpu_device_info {{ {' '.join(f'{name}: {value}' for name, value in limits.items())} "
        f"cuda_compute_capability {{ major: {card.major} minor: {card.minor} }} }} "
        f'platform_name: "CUDA" device_description_str: "{card.name}" '
        "dnn_version_info { major: 9 minor: 10 }"
    )
    devices = _topology(card.name, "cuda", target_config=config, topology=f"1x1x{count}")
    return Target("gpu", card.name, devices, int(memory * GPU_MEMORY_SHARE), card.major + card.minor / 10)
