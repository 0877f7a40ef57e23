"""What a model costs in arithmetic and memory, worked out from its config without allocating anything."""

import dataclasses
import math

import jax
import numpy as np

from flaxformer_lite.layers.kernels.choice import LONG
from flaxformer_lite.layers.parameters import Specs, flatten
from flaxformer_lite.model.block import compute_dtype
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.runs.recipe import Recipe
from flaxformer_lite.training.devices import split_spec
from flaxformer_lite.training.lora import adapter_specs
from flaxformer_lite.training.loss import default_chunk
from flaxformer_lite.training.optimizers import is_linear_map

# Dense bfloat16 TFLOP/s of one JAX device, from the makers' data sheets. The first match counts.
_PEAKS = {
    "TPU v2": 22.5, "TPU v3": 61.5, "TPU v4": 275, "TPU v5 lite": 197, "TPU v5e": 197, "TPU v5": 459,
    "TPU v6": 918, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989,
    "A100": 312, "L40S": 362, "L40": 181, "L4": 121,
}  # fmt: skip


def peak_flops(device_kind: str) -> float | None:
    return next((peak * 1e12 for name, peak in _PEAKS.items() if name in device_kind), None)


def _spans(config: ModelConfig, length: int) -> list[int]:
    """How many keys a query faces in each attention of the model."""
    own = [
        min(length, config.window_of(i) or length)
        for n in (config.layers, config.encoder_layers)
        for i in range(n)
    ]
    return own + [length] * (config.layers if config.encoder_layers else 0)


def flops_per_token(config: ModelConfig, specs: Specs, length: int) -> int:
    """Forward and backward, counted as the PaLM paper does: 6 for each weight, and 12 for each key faced
    and attention channel. A translator is charged one source token for each target token."""
    weights = sum(spec.size for spec in flatten(specs).values() if is_linear_map(spec))
    attention = config.heads * config.head_size * sum(_spans(config, length))
    return 6 * (weights + config.vocab_size * config.width) + 12 * attention


def cache_bytes(config: ModelConfig) -> int:
    """The keys and values of one sequence that fills the context."""
    spans = _spans(config, config.context)
    slots = sum(spans[: config.layers]) + sum(spans[config.layers + config.encoder_layers :])
    return 2 * slots * config.key_heads * config.head_size * np.dtype(compute_dtype(config)).itemsize


@dataclasses.dataclass(frozen=True)
class TrainingMemory:
    """Bytes on each device."""

    weights: int
    gradients: int
    optimizer: int
    activations: int

    @property
    def total(self) -> int:
        return sum(dataclasses.astuple(self))


def training_memory(recipe: Recipe, specs: Specs, *, rows: int, length: int, shards: int) -> TrainingMemory:
    """For `rows` in one microbatch on one device, with the state split into `shards`."""

    def held(shape: tuple[int, ...]) -> int:
        return 4 * math.prod(shape) // (shards if split_spec(shape, shards) else 1)

    model = sum(held(spec.shape) for spec in flatten(specs).values())
    trained = flatten(adapter_specs(specs, recipe.lora.rank) if recipe.lora.rank else specs).values()
    muon = recipe.optimizer.kind == "muon"
    moments = sum(held(spec.shape) * (1 if muon and is_linear_map(spec) else 2) for spec in trained)
    activations = _activation_bytes(recipe.model, rows, length, recipe.train.loss_chunk)
    return TrainingMemory(model * (2 if recipe.lora.rank else 1), model, moments, activations)


def _activation_bytes(config: ModelConfig, rows: int, length: int, chunk: int | None) -> int:
    """What the backward pass keeps from the forward pass, and the scratch space of one layer."""
    size, width = np.dtype(compute_dtype(config)).itemsize, config.width
    native = jax.default_backend() != "cpu" and length % 128 == 0 and size == 2
    fused = (length > LONG or native) if config.kernel == "auto" else config.kernel != "plain"
    plain = not fused or config.attention_dropout or config.positions == "relative"
    channels = (config.heads + config.key_heads) * config.head_size
    attention = (4 + 2 * size) * width + (3 if config.qk_norm else 2) * size * channels
    attention += 4 * config.heads * length if plain else 0
    network = (4 + 2 * size) * width + (3 if config.gated else 2) * size * config.hidden_width
    layers, attentions = config.layers + config.encoder_layers, len(_spans(config, length))
    kept = (
        4 * width * layers + attention + network
        if config.remat
        else attentions * attention + layers * network
    )
    logits = 8 * config.vocab_size * min(length, chunk or default_chunk(config, rows))
    return rows * (length * (kept + attention + network) + logits)


def readable_bytes(count: float) -> str:
    unit = min(int(math.log10(max(count, 1))) // 3, 5)
    return f"{count / 1000**unit:,.{1 if unit else 0}f} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[unit]}"
