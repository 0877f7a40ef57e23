"""What a model costs in arithmetic and memory, worked out from its config without allocating anything."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.layout import Layout
from flaxformer_lite.layers.kernels.choice import choose_kernel
from flaxformer_lite.layers.masks import Mask
from flaxformer_lite.layers.parameters import Specs, flatten, role_of
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.scope import compute_dtype, matmul_precision
from flaxformer_lite.model.specs import active_size
from flaxformer_lite.model.storing import is_quantized
from flaxformer_lite.training.loss import default_chunk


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
    weights = sum(active_size(config, spec) for spec in flatten(specs).values() if role_of(spec) == "matrix")
    attention = config.heads * config.head_size * sum(_spans(config, length))
    return 6 * (weights + config.vocab_size * config.width * (config.layers > 0)) + 12 * attention


def cache_bytes(config: ModelConfig) -> int:
    """The keys and values of one sequence that fills the context."""
    spans = _spans(config, config.context)
    slots = sum(spans[: config.layers]) + sum(spans[config.layers + config.encoder_layers :])
    return 2 * slots * config.key_heads * config.head_size * np.dtype(compute_dtype(config)).itemsize


def training_kernel(config: ModelConfig, length: int, *, packed: bool) -> str:
    """The kernel that the decoder's self-attention gets on the current target."""
    queries, keys = (
        jax.ShapeDtypeStruct((1, heads, length, config.head_size), compute_dtype(config))
        for heads in (config.heads, config.key_heads)
    )
    segments: Any = np.ones((1, length), np.int32) if packed else None
    mask = Mask(
        causal=config.layers > 0, window=config.window_of(0), query_segments=segments, key_segments=segments
    )
    need = "relative positions" if config.positions == "relative" else None
    with matmul_precision(config):
        return choose_kernel(
            config.kernel, queries, keys, mask, "attention dropout" if config.attention_dropout else need
        )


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


@dataclasses.dataclass(frozen=True)
class Workload:
    """As much of a run as its memory depends on."""

    config: ModelConfig
    specs: Specs
    trained: Specs
    """The parameters that the optimizer updates: `specs` itself, or adapters."""
    keeps_base: bool = False
    base_dtype: Any = np.float32
    muon: bool = True
    own_attention: bool = False
    loss_chunk: int | None = None
    passes: int = 1
    """How often a step runs the model on each row."""

    def flops_per_token(self, length: int) -> int:
        return self.passes * flops_per_token(self.config, self.specs, length)

    def state_bytes(self, layout: Layout) -> int:
        return self.memory(layout, rows=0, length=0).total

    def memory(self, layout: Layout, *, rows: int, length: int, packed: bool = False) -> TrainingMemory:
        """For `rows` in one microbatch on one device."""
        model = sum(
            (1 if is_quantized(path, spec, self.base_dtype) else 4) * layout.values_each(spec)
            for path, spec in flatten(self.specs).items()
        )
        each = [(4 * layout.values_each(spec), role_of(spec)) for spec in flatten(self.trained).values()]
        trained = sum(size for size, _ in each)
        moments = sum(size * (1 if self.muon and role == "matrix" else 2) for size, role in each)
        activations = rows and self._activation_bytes(rows * self.passes, length, packed, layout.tensor)
        return TrainingMemory(trained + model * self.keeps_base, trained, moments, activations)

    def _activation_bytes(self, rows: int, length: int, packed: bool, tensor: int) -> int:
        """What the backward pass keeps from the forward pass, and the scratch space of one layer."""
        config = self.config
        size, width = np.dtype(compute_dtype(config)).itemsize, config.width
        kernel = "plain" if self.own_attention else training_kernel(config, length, packed=packed)
        channels = (config.heads + config.key_heads) * config.head_size
        heads = (3 if config.qk_norm else 2) * size * channels
        heads += 4 * config.heads * length if kernel == "plain" else 0
        hidden = (3 if config.gated else 2) * size * config.hidden_width // tensor
        if config.experts:
            hidden = config.experts_per_token * (hidden * tensor + 2 * size * width)
        attention, network = (4 + 2 * size) * width + heads // tensor, (4 + 2 * size) * width + hidden
        layers, attentions = config.layers + config.encoder_layers, len(_spans(config, length))
        kept = (
            4 * width * layers + attention + network
            if config.remat
            else attentions * attention + layers * network
        )
        logits = 8 * config.vocab_size * min(length, self.loss_chunk or default_chunk(config, rows)) // tensor
        return rows * (length * (kept + attention + network) + logits * (config.layers > 0))


def readable_bytes(count: float) -> str:
    unit = min(int(math.log10(max(count, 1))) // 3, 5)
    return f"{count / 1000**unit:,.{1 if unit else 0}f} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[unit]}"


def check_tensor(tensor: int, config: ModelConfig, devices: int, setting: str) -> None:
    """Each of the devices that share a layer takes whole heads."""
    if devices % tensor:
        raise UserError(f"{setting} is {tensor}, which does not divide the {devices} device(s).")
    if config.heads % tensor:
        raise UserError(f"{setting} is {tensor}, which does not divide model.heads ({config.heads}).")
