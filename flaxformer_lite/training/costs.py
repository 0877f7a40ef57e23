"""What a model costs in arithmetic and memory, worked out from its config without allocating anything."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.layout import Layout
from flaxformer_lite.layers.cache import LayerCache
from flaxformer_lite.layers.kernels.choice import choose_kernel
from flaxformer_lite.layers.kernels.half import is_half
from flaxformer_lite.layers.masks import Mask
from flaxformer_lite.layers.parameters import Params, Specs, flatten, role_of
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.mixers import decoder_mixers, mixer_at
from flaxformer_lite.model.mixers.mixer import TokenMixer
from flaxformer_lite.model.mixers.recurrent import Recurrent
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.model.precision import compute_dtype, matmul_precision, with_float16_if_faster
from flaxformer_lite.model.schedule import Schedule, schedule_of
from flaxformer_lite.model.specs import active_size, model_specs
from flaxformer_lite.model.storing import abstract_params, bytes_each
from flaxformer_lite.training.lora import TOWER
from flaxformer_lite.training.loss import default_chunk
from flaxformer_lite.training.network import TASK
from flaxformer_lite.training.objective import FROZEN


def _schedules(config: ModelConfig, parts: Parts) -> dict[str, Schedule]:
    return {name: schedule_of(config, parts, is_decoder=name == "decoder") for name in ("decoder", "encoder")}


def _mixers(config: ModelConfig, parts: Parts) -> list[tuple[int, TokenMixer]]:
    """List each call of a mixer, the decoder's and then the encoder's, with its layer's number."""
    return [
        (layer, mixer_at(config, parts, layer, is_decoder=name == "decoder"))
        for name, schedule in _schedules(config, parts).items()
        for layer in schedule.layers("mix")
    ]


def _cross_attentions(config: ModelConfig, parts: Parts) -> int:
    return len(schedule_of(config, parts).layers("mix")) if config.encoder_layers else 0


def flops_per_token(config: ModelConfig, specs: Specs, length: int, parts: Parts | None = None) -> int:
    """Count the FLOPs of both passes as the PaLM paper does.

    That is 6 for each use of a weight, and 12 for each key faced and attention channel. A translator is
    charged one source token for each target token, and a row of speech for its whole window of sound.
    """
    schedules = _schedules(config, parts := parts or {})

    source = config.encoder_context if config.mel_bins else length

    def uses(path: str) -> float:
        reads_source = re.match(r"encoder\.|front_end\.|.*cross_attention\.(key|value)", path)
        return calls(path) * (source / length if reads_source else 1)

    def calls(path: str) -> int:
        match path.split("."):
            case [name, "stack", *_] if name in schedules:
                return 0  # Its products are counted as they are made.
            case ["vision", *_]:
                return 0  # The tower runs for each picture, and not for each token.
            case [_, "blocks", _, "cross_attention", "key" | "value", *_]:
                return 1
            case [name, "blocks", layer, sublayer, *_] if name in schedules:
                return (
                    schedules[name]
                    .layers("mix" if "attention" in sublayer else "feed_forward")
                    .count(int(layer))
                )
        return 1

    matrices = {path: spec for path, spec in flatten(specs).items() if role_of(spec) == "matrix"}
    weights = sum(uses(path) * active_size(config, spec) for path, spec in matrices.items())
    weights += sum(schedule.multiply_adds for schedule in schedules.values())
    mixers, own = _mixers(config, parts), len(schedules["decoder"].layers("mix"))
    mixing = sum(mixer.flops_per_token(config, layer, length) for layer, mixer in mixers[:own])
    mixing += sum(x.flops_per_token(config, layer, source) for layer, x in mixers[own:]) * source // length
    mixing += 12 * config.heads * config.head_size * source * _cross_attentions(config, parts)
    return round(6 * (weights + config.vocab_size * config.width * (config.layers > 0))) + mixing


def cache_bytes(config: ModelConfig, parts: Parts) -> int:
    """Return the keys and values, or the recurrent states, of one sequence that fills the context."""
    mixers, calls = decoder_mixers(config, parts), schedule_of(config, parts).layers("mix")
    states = jax.eval_shape(lambda: [mixers[n].start(config, n, 1, config.context) for n in calls])
    held = [state.entries if isinstance(state, LayerCache) else state for state in states]
    sources = config.layers if config.encoder_layers else 0
    source = 2 * sources * config.context * config.key_heads * config.head_size
    return _bytes(held) + source * np.dtype(compute_dtype(config)).itemsize


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def training_kernel(config: ModelConfig, length: int, *, packed: bool) -> str:
    """Return the kernel that the decoder's self-attention gets on the current target."""
    queries, keys = (
        jax.ShapeDtypeStruct((1, heads, length, config.head_size), compute_dtype(config))
        for heads in (config.heads, config.key_heads)
    )
    segments: Any = np.ones((1, length), np.int32) if packed else None
    mask = Mask(
        causal=config.layers > 0 and config.visibility != "bidirectional", window=config.window_of(0),
        query_segments=segments, key_segments=segments,
    )  # fmt: skip
    mask = mask | mask if config.visibility in ("prefix", "custom") else mask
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
class Frozen:
    """This describes a frozen model that a task runs, such as a teacher."""

    config: ModelConfig
    parts: Parts
    dtype: Any

    @property
    def specs(self) -> Specs:
        return model_specs(self.config, self.parts)


@dataclasses.dataclass(frozen=True)
class Workload:
    """As much of a run as its memory depends on."""

    config: ModelConfig
    specs: Specs
    trained: Specs
    """The parameters that the optimizer updates: `specs` itself, or adapters; and the task's own."""
    parts: Parts = dataclasses.field(default_factory=dict)
    frozen: Mapping[str, Frozen | None] = dataclasses.field(default_factory=dict)
    """None is the model that the run started from."""
    keeps_base: bool = False
    base_dtype: Any = np.float32
    muon: bool = True
    loss_chunk: int | None = None
    passes: int = 1
    """How often a step runs the model on each row."""
    has_adapters: bool = False
    has_usual_loss: bool = False
    """Whether its loss is the cross-entropy, which may store its largest arrays in half precision."""

    def recomputing(self) -> "Workload":
        return dataclasses.replace(self, config=dataclasses.replace(self.config, remat=True))

    def flops_per_token(self, length: int) -> int:
        """Count the FLOPs for each position of a row.

        A frozen model has no backward pass, two thirds of them.
        """
        trained = flops_per_token(
            self.config, self.specs | {TASK: self.trained.get(TASK, {})}, length, self.parts
        )
        frozen = [model or self for model in self.frozen.values()]
        return self.passes * (
            trained + sum(flops_per_token(m.config, m.specs, length, m.parts) for m in frozen) // 3
        )

    @property
    def trains_tower(self) -> bool:
        return any(path.startswith(TOWER) for path in flatten(self.trained))

    @property
    def own_attention(self) -> bool:
        return "attention" in self.parts

    @functools.cached_property
    def _frozen_specs(self) -> list[tuple[Specs, Any]]:
        others = [(model.specs, model.dtype) for model in self.frozen.values() if model]
        return [(self.specs, self.base_dtype)] * self.keeps_base + others

    def abstract_frozen(self, layout: Layout) -> Params:
        """Return the arrays that the step takes and does not train."""
        base = abstract_params(layout, self.specs if self.keeps_base else {}, self.base_dtype)
        others = {name: abstract_params(layout, m.specs, m.dtype) for name, m in self.frozen.items() if m}
        return base | ({FROZEN: others} if others else {})

    def state_bytes(self, layout: Layout) -> int:
        return self.memory(layout, rows=0, length=0).total

    def memory(self, layout: Layout, *, rows: int, length: int, packed: bool = False) -> TrainingMemory:
        """Estimate one device's memory for `rows` in one microbatch."""
        frozen = sum(
            round(bytes_each(spec, dtype) * layout.values_each(spec))
            for specs, dtype in self._frozen_specs
            for spec in flatten(specs).values()
        )
        each = [(4 * layout.values_each(spec), role_of(spec)) for spec in flatten(self.trained).values()]
        trained = sum(size for size, _ in each)
        moments = sum(size * (1 if self.muon and role == "matrix" else 2) for size, role in each)
        activations = rows and self._activation_bytes(rows * self.passes, length, packed, layout.tensor)
        if rows and self.trains_tower:  # At worst, every token is a picture's.
            config = self.config
            piece = config.tile_tokens if config.vision_kind == "tiles" else length
            tower, patches = dataclasses.replace(self, config=config.tower, parts={}), config.vision_merge**2
            activations += tower._activation_bytes(
                rows * (length // piece), piece * patches, False, layout.tensor
            )
        # The backward pass keeps half-precision copies of float32 weights.
        wide = trained + (frozen if self.keeps_base and self.base_dtype == np.float32 else 0)
        copies = wide // 2 if rows and is_half(self._dtype) and not self.config.remat else 0
        return TrainingMemory(trained + frozen, trained, moments, activations + copies)

    @property
    def _dtype(self) -> np.dtype:
        return np.dtype(compute_dtype(with_float16_if_faster(self.config)))

    @functools.cached_property
    def _kept_bytes(self) -> Callable[[Recurrent, int], int]:
        return functools.cache(lambda mixer, length: mixer.kept_bytes(self.config, length))

    def _activation_bytes(self, rows: int, length: int, packed: bool, tensor: int) -> int:
        """Return what the backward pass keeps from the forward pass, and the scratch space of one layer."""
        config = self.config
        size, width = self._dtype.itemsize, config.width
        if config.mel_bins and config.layers and config.encoder_layers:  # The two have other lengths.
            encoder = dataclasses.replace(self, config=dataclasses.replace(config, layers=0))
            decoder = dataclasses.replace(self, config=dataclasses.replace(config, encoder_layers=0))
            frames, channels = config.encoder_context, config.key_heads * config.head_size
            crossing = 2 * size * channels * frames + 4 * length * (3 * width + config.heads * frames)
            own = encoder._activation_bytes(rows, frames, False, tensor) + rows * config.layers * crossing
            return own + decoder._activation_bytes(rows, length, packed, tensor)
        kernel = "plain" if self.own_attention else training_kernel(config, length, packed=packed)
        channels = (config.heads + config.key_heads) * config.head_size
        heads = (3 if config.qk_norm else 2) * size * channels
        heads += (2 if is_half(self._dtype) else 4) * config.heads * length if kernel == "plain" else 0
        hidden = (3 if config.gated else 2) * size * config.hidden_width // tensor
        if config.experts:
            hidden = config.experts_per_token * (hidden * tensor + 2 * size * width)
        is_rounded = self.has_usual_loss and is_half(self._dtype)
        stream = (2 if is_rounded and self._dtype == jnp.bfloat16 else 4) * width
        attention, network = (stream + 2 * size * width + more for more in (heads // tensor, hidden))
        mixers = [
            self._kept_bytes(mixer, length) // length if isinstance(mixer, Recurrent) else attention
            for _, mixer in _mixers(config, self.parts)
        ]
        layers = sum(len(each.layers("feed_forward")) for each in _schedules(config, self.parts).values())
        largest = max(mixers, default=0)
        kept = sum(mixers) + _cross_attentions(config, self.parts) * attention + layers * network
        kept = stream * layers + largest + network if config.remat else kept
        each = 3 if is_rounded and rows * length >= width else 8
        logits = (
            each * config.vocab_size * min(length, self.loss_chunk or default_chunk(config, rows)) // tensor
        )
        return rows * (length * (kept + largest + network) + logits * (config.layers > 0))


def readable_bytes(count: float) -> str:
    unit = min(int(math.log10(max(count, 1))) // 3, 5)
    return f"{count / 1000**unit:,.{1 if unit else 0}f} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[unit]}"


def check_tensor(tensor: int, config: ModelConfig, devices: int, setting: str) -> None:
    """Refuse a degree of tensor parallelism that the model does not allow.

    Each of the devices that share a layer takes whole heads.
    """
    if devices % tensor:
        raise UserError(f"{setting} is {tensor}, which does not divide the {devices} device(s).")
    if config.heads % tensor:
        raise UserError(f"{setting} is {tensor}, which does not divide model.heads ({config.heads}).")
