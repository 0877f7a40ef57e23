"""Everything that defines a model. GPT-2, Llama, T5, BERT and Whisper differ only in these values."""

import dataclasses
import functools
import math
import re
import typing
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from flaxformer_lite.errors import UserError, suggestion

MIXERS = ("attention", "delta", "convolution")


def _known_mixer(name: str) -> str:
    if name not in MIXERS:
        raise ValueError(f"there is no mixer {name!r}. {suggestion(name, MIXERS)}")
    return name


def _ordered(scaling: tuple[float, float, float, int]) -> tuple[float, float, float, int]:
    if not scaling[1] < scaling[2]:
        raise ValueError("it is [factor, low, high, original context], and low must be below high")
    return scaling


Layers = Annotated[int, Field(ge=0, le=2048)]
Period = Annotated[int, Field(ge=2, le=2048)]
Heads = Annotated[int, Field(ge=1, le=2**14)]
HeadDim = Annotated[int, Field(ge=1, le=2**16)]
Hidden = Annotated[int, Field(ge=1, le=2**22)]
Length = Annotated[int, Field(ge=1, le=2**26)]
Count = Annotated[int, Field(ge=0, le=2**16)]
Side = Annotated[int, Field(ge=1, le=1024)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(gt=0, le=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Mixers = tuple[Annotated[str, pydantic.AfterValidator(_known_mixer)], ...]
Scaling = Annotated[
    tuple[Positive, Positive, Positive, pydantic.PositiveInt], pydantic.AfterValidator(_ordered)
]

SCORE = ("score",)
"""The labels of a model with one output, which is a number and not a probability."""

EXECUTION_FIELDS = ("dtype", "kernel", "remat", "scan")
"""These say how a model is computed, not what it computes."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A transformer's shape. Frozen and hashable, so it can be a static argument of `jax.jit`.

    The defaults are a modern decoder: pre-norm RMSNorm, rotary positions, QK-norm and squared ReLU.
    """

    vocab_size: Annotated[int, Field(ge=0, le=2**24)]  # Rows in the table of embeddings.
    width: Annotated[int, Field(ge=1, le=2**20)] = 128  # The size of each token's vector.
    heads: Heads = 4  # Attention heads in each layer.
    layers: Layers = 4  # The decoder's blocks.
    context: Length = 256  # The most tokens seen at once.
    encoder_layers: Layers = 0  # The encoder's blocks; with `layers=0` it stands alone.

    # What a decoder's token sees: earlier ones, also the whole prompt, all, or what a task's masks say.
    visibility: Literal["causal", "prefix", "bidirectional", "custom"] = "causal"
    mixers: Mixers = ()  # How each decoder layer mixes tokens, repeated; by default by attention.
    # The tokens that a short convolution sees, in "convolution" and "delta".
    convolution_size: Annotated[int, Field(ge=2, le=256)] = 4
    # The delta rule's heads, each with a matrix as state; by default `heads`.
    delta_heads: Heads | None = None
    delta_key_heads: Heads | None = None  # Fewer share their queries and keys; by default `delta_heads`.
    delta_key_dim: HeadDim | None = None  # The rows of that matrix; by default the size of an attention head.
    delta_value_dim: HeadDim | None = None  # Its columns; by default as many.

    kv_heads: Heads | None = None  # Heads of keys and values. Fewer than `heads` is grouped-query attention.
    head_dim: HeadDim | None = None  # The size of a head; by default width / heads.
    qk_norm: bool = True  # RMSNorm on each head's queries and keys.
    qk_norm_epsilon: Positive = 1e-5  # The ε of that norm.
    value_norm: bool = False  # The same norm, without weights, on each head's values in self-attention.
    qkv_bias: bool = False  # Biases on queries, keys and values, even without `bias`.
    attention_scale: Positive | None = None  # Multiplies Q Kᵀ; by default 1/√head_dim.
    attention_gate: bool = False  # The sigmoid of one more projection multiplies the heads' output.
    window: Length | None = None  # Each token sees only this many, itself included.
    full_every: Period | None = None  # With a window, every nth layer still sees everything.
    full_first: bool = False  # That layer is the first of each n, not the last.
    full_head_dim: HeadDim | None = None  # The size of a head in that layer; by default `head_dim`.
    # So many last layers use the keys and values of the latest earlier layer with the same window.
    shared_kv_layers: Layers = 0

    ff_width: Hidden | None = None  # The feed-forward network's hidden units; by default 4 × width.
    shared_ff_width: Hidden | None = None  # Another number of them for the `shared_kv_layers`.
    # Their nonlinearity.
    activation: Literal["relu", "squared_relu", "gelu", "gelu_tanh", "silu"] = "squared_relu"
    gated: bool = False  # Multiply them by a second projection, as SwiGLU does.
    # Feed-forward networks in a mixture of experts; 0 is one plain network.
    experts: Annotated[int, Field(ge=0, le=4096)] = 0
    experts_per_token: Annotated[int, Field(ge=1, le=4096)] = 2  # How many of them each token passes through.
    balance_weight: pydantic.NonNegativeFloat = 0.01  # Of the loss that spreads tokens over the experts.

    norm: Literal["rms", "layer"] = "rms"  # LayerNorm also subtracts the mean.
    norm_position: Literal["pre", "post", "both"] = "pre"  # Before f, after x + f(x), or on both sides of f.
    norm_epsilon: Positive = 1e-5  # Added under the norm's square root.
    embedding_norm: bool = False  # A norm before the first block.
    first_norm: bool = True  # If false, that norm also serves the first block's attention, which has none.
    parallel_residual: bool = False  # Attention and the feed-forward network both read the block's input.

    # How the model learns the order of tokens.
    positions: Literal["rotary", "learned", "sinusoidal", "sinusoidal_halves", "relative", "none"] = "rotary"
    rotary_base: Positive = 10_000.0  # RoPE's θ: the longest period is about 2π times this.
    rotary_scaling: Scaling | None = None  # Factor, low, high, original context.
    rotary_scaling_kind: Literal["llama3", "linear", "yarn"] = "llama3"  # The RoPE scaling method.
    rotary_fraction: Fraction = 1.0  # The share of each head that is rotated.
    rotary_sections: tuple[Count, Count, Count] | None = None  # Multimodal RoPE's pairs: time, height, width.
    rotary_proportion: Fraction = 1.0  # The share of RoPE's frequencies that is kept; the lowest become 0.
    window_rotary_base: Positive | None = None  # RoPE's θ in windowed layers, which are not scaled.
    unrotated_every: Period | None = None  # Every nth layer has no rotary positions.
    position_offset: Count = 0  # Unused rows at the start of the learned positions.
    token_types: Count = 0  # Embeddings that tell the sentences of a pair apart.
    # The distances that T5's positions tell apart.
    relative_buckets: Annotated[int, Field(ge=4, le=2**16)] = 32
    # From here on, all distances share a bucket.
    relative_max_distance: Annotated[int, Field(ge=4, le=2**20)] = 128

    bias: bool = False  # In the blocks' linear layers and LayerNorms.
    tie_output: bool = False  # The embeddings also make the logits.
    share_embeddings: bool = True  # Source and target use one table.
    scale_embeddings: bool = False  # Multiply embeddings by √width.
    scale_output: bool = False  # Divide by √width before the logits.
    logit_cap: Positive | None = None  # Logits z become cap · tanh(z / cap).
    layer_embedding_width: Count = 0  # Each layer also looks up a vector of this size for each token.
    init: Literal["fan_in", "zero_output", "gpt2"] = "fan_in"  # How large the first weights are.
    dropout: Rate = 0.0  # On the embeddings and on each sublayer's output.
    attention_dropout: Rate = 0.0  # On the attention weights.

    # The encoder reads pictures, in squares of this side.
    patch_size: Side | None = None
    # The encoder reads sound, in frames of this many bands.
    mel_bins: Annotated[int, Field(ge=1, le=1024)] | None = None
    source_context: Length | None = None  # The encoder's positions; by default `context`.
    output_bias: bool = False  # A bias on the logits.
    masked_head: bool = False  # An encoder predicts masked tokens.
    labels: tuple[str, ...] = ()  # An encoder chooses among these, or gives one score.
    # All but the first put a hidden layer before the labels. "normed" is `activation` and LayerNorm, as
    # before masked tokens, and in either place it has biases only with `bias`.
    head: Literal["linear", "tanh", "relu", "normed"] = "linear"
    # How an encoder's vectors become one. With "none", each token gets a label, and an embedding is the mean.
    pooling: Literal["mean", "first", "max", "none"] = "mean"
    unit_embeddings: bool = False  # That vector is scaled to length 1.

    vision_layers: Layers = 0  # The blocks of a vision tower, which puts pictures among the decoder's tokens.
    # It reads square tiles, or a whole picture at its native size, with RoPE and a connector of two layers.
    vision_kind: Literal["tiles", "native"] = "tiles"
    vision_width: Annotated[int, Field(ge=1, le=2**20)] = 768  # The size of each patch's vector.
    vision_heads: Heads = 12  # Attention heads in each of its layers.
    vision_ff_width: Hidden = 3072  # Its feed-forward networks' hidden units.
    vision_patch: Side = 16  # A patch's side, in pixels.
    vision_grid: Side = 32  # The side of the square of learned positions, and so of a tile, in patches.
    vision_merge: Side = 4  # A square of so many patches to a side becomes one token.
    vision_frames: Side = 1  # The frames of video in a patch.
    # Limits pictures: their longer side for "tiles", and otherwise the root of their area.
    picture_side: Annotated[int, Field(ge=1, le=2**14)] | None = None

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # Of the matrix products.
    kernel: Literal["auto", "plain", "blockwise", "splash", "cudnn"] = "auto"  # What computes attention.
    remat: bool = False  # Compute each block again in the backward pass, to save memory.
    scan: bool = False  # Compile one block, and loop over the layers.

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is not field.default:
                object.__setattr__(self, field.name, _validated(field, value))
        if self.head_dim is None and self.width % self.heads:
            raise UserError(
                f"model.heads ({self.heads}) does not divide model.width ({self.width}). "
                "Change one of them, or set model.head_dim."
            )
        if self.heads % self.key_heads:
            raise UserError(f"model.kv_heads ({self.kv_heads}) does not divide model.heads ({self.heads}).")
        if self.positions == "rotary" and (self.rotary_size % 2 or not self.rotary_size):
            raise UserError(
                f"Rotary positions need an even head size, and this model's is {self.rotary_size}. "
                "Change model.width or model.heads."
            )
        if not self.layers and not self.encoder_layers:
            raise UserError("model.layers must be at least 1, unless the model is an encoder alone.")
        if self.layers and not self.vocab_size:
            raise UserError("model.vocab_size must be at least 1, unless the model is an encoder alone.")
        if self.experts and self.experts_per_token > self.experts:
            raise UserError(
                f"model.experts_per_token ({self.experts_per_token}) is more than model.experts "
                f"({self.experts})."
            )
        if (self.labels or self.masked_head) and (self.layers or (self.labels and self.masked_head)):
            raise UserError(
                "An encoder alone (model.layers = 0) may have model.labels or model.masked_head; "
                "nothing else may."
            )
        if self.patch_size and math.isqrt(self.context - 1) ** 2 != self.context - 1:
            raise UserError(
                "With model.patch_size, model.context is a square of patches and one token more, as 65 is."
            )
        if self.parallel_residual and self.norm_position == "post":
            raise UserError(
                "model.parallel_residual needs a norm before each sublayer, not model.norm_position=post."
            )
        if len(self.mixers) > self.layers:
            raise UserError(
                f"model.mixers lists {len(self.mixers)} layers, and model.layers is {self.layers}."
            )
        if self.visibility != "causal" and (not self.layers or set(self.mixers) - {"attention"}):
            raise UserError(f"model.visibility={self.visibility} needs a decoder whose every layer attends.")
        if self.visibility == "prefix" and self.encoder_layers:
            raise UserError(
                "model.visibility=prefix is for a decoder alone. An encoder sees both ways anyway."
            )
        if (self.delta_heads or self.heads) % (self.delta_key_heads or 1):
            raise UserError(
                f"model.delta_key_heads ({self.delta_key_heads}) does not divide model.delta_heads "
                f"({self.delta_heads or self.heads})."
            )
        if self.full_every and not self.window:
            raise UserError("model.full_every alternates with windowed layers, so it needs model.window.")
        if self.full_first and not self.full_every:
            raise UserError("model.full_first places the layers of model.full_every, so it needs that.")
        if self.full_head_dim and not self.full_every:
            raise UserError("model.full_head_dim is for the layers of model.full_every, so it needs that.")
        if self.full_head_dim and self.positions == "rotary":
            dataclasses.replace(self, head_dim=self.full_head_dim, full_head_dim=None)  # It must rotate too.
        if self.logit_cap and not (self.layers or self.masked_head):
            raise UserError("model.logit_cap is for the logits of tokens, and this model has none.")
        self._check_sharing()
        self._check_vision()
        if not self.first_norm and (self.norm_position == "post" or not self.embedding_norm):
            raise UserError(
                "model.first_norm=false lets the embeddings' norm stand in for the first block's, so it "
                "needs model.embedding_norm, and not model.norm_position=post."
            )
        if self.unrotated_every and self.positions != "rotary":
            raise UserError(
                "model.unrotated_every leaves out rotary positions, so it needs model.positions=rotary."
            )
        if self.relative_max_distance <= self.relative_buckets // 2:
            raise UserError("model.relative_max_distance must be more than half of model.relative_buckets.")

    def _check_vision(self) -> None:
        if not self.vision_layers:
            return
        if self.encoder_layers:
            raise UserError("model.vision_layers is for a decoder alone, and this model has an encoder.")
        if self.vision_width % (self.vision_heads * (4 if self.vision_kind == "native" else 1)):
            raise UserError(
                f"model.vision_heads ({self.vision_heads}) does not divide model.vision_width "
                f"({self.vision_width}) into heads of a size that suits it."
            )
        if self.vision_kind == "tiles" and self.vision_grid % self.vision_merge:
            raise UserError("model.vision_merge does not divide model.vision_grid.")

    def _check_sharing(self) -> None:
        for name in ("shared_kv_layers", "layer_embedding_width"):
            if getattr(self, name) and self.encoder_layers:
                raise UserError(f"model.{name} is for a decoder alone, and this model has an encoder.")
        if self.shared_ff_width and not self.shared_kv_layers:
            raise UserError(
                "model.shared_ff_width is for the layers of model.shared_kv_layers, so it needs that."
            )
        for layer in range(max(0, self.layers - self.shared_kv_layers), self.layers):
            if self.mixer_of(layer) == "attention" and self.lender_of(layer) is None:
                raise UserError(
                    f"model.shared_kv_layers is {self.shared_kv_layers}, which leaves no earlier layer that "
                    f"attends as layer {layer} does, to lend it keys and values."
                )

    @property
    def predicts_next_token(self) -> bool:
        return self.layers > 0 and self.visibility in ("causal", "prefix")

    @property
    def head_size(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def tags_tokens(self) -> bool:
        return bool(self.labels) and self.pooling == "none"

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def hidden_width(self) -> int:
        return self.ff_width or 4 * self.width

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rotary_fraction)

    @property
    def encoder_context(self) -> int:
        return self.source_context or self.context

    @property
    def picture_size(self) -> int:
        """Return the side of a picture, in pixels."""
        return math.isqrt(self.context - 1) * (self.patch_size or 0)

    @property
    def tower(self) -> "ModelConfig":
        """Return the config of the vision tower's blocks."""
        return ModelConfig(
            vocab_size=0, layers=0, encoder_layers=self.vision_layers, width=self.vision_width,
            heads=self.vision_heads, ff_width=self.vision_ff_width, activation="gelu_tanh", norm="layer",
            norm_epsilon=1e-6, bias=True, qk_norm=False, dtype=self.dtype, remat=self.remat, scan=self.scan,
            positions="rotary" if self.vision_kind == "native" else "none",
        )  # fmt: skip

    @property
    def tile_tokens(self) -> int:
        """Return the number of tokens of which every picture has a multiple."""
        return (self.vision_grid // self.vision_merge) ** 2 if self.vision_kind == "tiles" else 1

    def resolved(self) -> "ModelConfig":
        """Return this config with every default size written out."""
        sizes = dict(kv_heads=self.key_heads, head_dim=self.head_size, ff_width=self.hidden_width)
        return dataclasses.replace(self, **sizes)  # type: ignore[arg-type]

    def mixer_of(self, layer: int) -> str:
        return self.mixers[layer % len(self.mixers)] if self.mixers else "attention"

    def window_of(self, layer: int) -> int | None:
        """Return the window of one layer, or None where it sees everything."""
        number = layer if self.full_first else layer + 1
        return None if self.full_every and number % self.full_every == 0 else self.window

    def has_norm(self, layer: int, name: str) -> bool:
        return self.first_norm or (layer, name) != (0, "attention_norm")

    def attention_of(self, layer: int) -> "ModelConfig":
        """Return the config as the attention of one layer sees it."""
        changes: dict[str, Any] = {}
        if self.full_head_dim and not self.window_of(layer):
            changes |= dict(head_dim=self.full_head_dim, full_head_dim=None)
        if not self._rotates(layer):
            changes |= dict(positions="none", unrotated_every=None)
            if self.rotary_scaling and self.rotary_scaling_kind == "yarn":  # YaRN scales only rotated layers.
                changes["attention_scale"] = None
        return dataclasses.replace(self, **changes) if changes else self

    def hidden_width_of(self, layer: int) -> int:
        is_shared = layer >= self.layers - self.shared_kv_layers
        return self.shared_ff_width if self.shared_ff_width and is_shared else self.hidden_width

    def lender_of(self, layer: int) -> int | None:
        """Return the layer whose keys and values this one uses, if it has none of its own."""

        def kind(layer: int) -> tuple[str, int | None, bool]:
            return self.mixer_of(layer), self.window_of(layer), self._rotates(layer)

        first = self.layers - self.shared_kv_layers
        if not first <= layer < self.layers or self.mixer_of(layer) != "attention":
            return None
        return next((earlier for earlier in reversed(range(first)) if kind(earlier) == kind(layer)), None)

    def lends(self, layer: int) -> bool:
        return layer in map(self.lender_of, range(self.layers - self.shared_kv_layers, self.layers))

    def _rotates(self, layer: int) -> bool:
        return not self.unrotated_every or (layer + 1) % self.unrotated_every > 0


def _validated(field: dataclasses.Field, value: Any) -> Any:
    try:
        return _adapter(field).validate_python(value, strict=isinstance(value, str))
    except pydantic.ValidationError as error:
        problem = re.sub("^Input should", "it should", error.errors()[0]["msg"].removeprefix("Value error, "))
        if typing.get_origin(field.type) is Literal:
            problem = f"there is no such choice. {suggestion(str(value), typing.get_args(field.type))}"
        raise UserError(f"model.{field.name} cannot be {value!r}: {problem}") from None


@functools.cache
def _adapter(field: dataclasses.Field) -> pydantic.TypeAdapter:
    kind: Any = field.type
    return pydantic.TypeAdapter(kind, config=pydantic.ConfigDict(allow_inf_nan=False))
