"""ModernBERT: an encoder built like today's decoders, in which most layers see only a window on each side."""

from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.families import llama
from flaxformer_lite.pretrained.families.bert import read_purpose, write_purpose
from flaxformer_lite.pretrained.family import (
    Family,
    Json,
    Link,
    linear,
    norm,
    our_activation,
    read_labels,
    read_sizes,
    require,
    their_activation,
    write_labels,
    write_sizes,
)

_SIZES = dict(
    vocab_size="vocab_size", width="hidden_size", heads="num_attention_heads", ff_width="intermediate_size",
    encoder_layers="num_hidden_layers", context="max_position_embeddings", norm_epsilon="norm_eps",
    tie_output="tie_word_embeddings", bias="attention_bias",
)  # fmt: skip
_DEFAULTS: Json = dict(
    max_position_embeddings=8192, norm_eps=1e-5, tie_word_embeddings=True, hidden_activation="gelu",
    attention_bias=False, mlp_bias=False, norm_bias=False, classifier_bias=False, decoder_bias=True,
    classifier_activation="gelu", classifier_pooling="cls", global_attn_every_n_layers=3, local_attention=128,
    global_rope_theta=160_000.0, local_rope_theta=10_000.0,
)  # fmt: skip


def _read_config(theirs: Json) -> ModelConfig:
    theirs = _DEFAULTS | theirs
    fields = read_sizes(theirs, _SIZES) | _read_attention(theirs)
    activation = our_activation(theirs["hidden_activation"])
    require(theirs, mlp_bias=fields["bias"], norm_bias=fields["bias"])
    if purpose := read_purpose(theirs):
        require(theirs, classifier_bias=fields["bias"])
        if our_activation(theirs["classifier_activation"]) != activation:
            require(theirs, classifier_activation=theirs["hidden_activation"])
    if purpose == "labels":
        if theirs["classifier_pooling"] != "cls":
            require(theirs, classifier_pooling="mean")
        pooling = "first" if theirs["classifier_pooling"] == "cls" else "mean"
        fields |= dict(labels=read_labels(theirs), pooling=pooling)
    elif purpose == "tags":
        fields |= dict(labels=read_labels(theirs), pooling="none")
    elif purpose == "masked":
        fields |= dict(masked_head=True, output_bias=theirs["decoder_bias"])
    return ModelConfig(
        **fields, layers=0, activation=activation, gated=True, norm="layer", embedding_norm=True,
        first_norm=False, qk_norm=False, head="normed",
    )  # fmt: skip


def _read_attention(theirs: Json) -> Json:
    """Read the attention's windows and RoPE bases.

    Each group of layers begins with one that sees everything. The others have their own rotary base.
    """
    require(theirs, rope_scaling=None)
    bases: dict[str, float] = {}
    for kind, older in (("full_attention", "global"), ("sliding_attention", "local")):
        require(rope := (theirs.get("rope_parameters") or {}).get(kind) or {}, rope_type="default")
        bases[older] = float(rope.get("rope_theta") or theirs[f"{older}_rope_theta"] or bases["global"])
    layers, every = theirs["num_hidden_layers"], theirs["global_attn_every_n_layers"]
    kinds = theirs.get("layer_types") or _kinds(layers, every)
    if kinds != _kinds(layers, every):
        every = [*kinds, "full_attention"].index("full_attention", 1)
    require({"layer_types": kinds}, layer_types=_kinds(layers, every))
    if "sliding_attention" not in kinds:
        return dict(rotary_base=bases["global"])
    return dict(
        rotary_base=bases["global"], window_rotary_base=bases["local"], full_every=every, full_first=True,
        window=theirs["local_attention"] // 2 + 1,  # Theirs counts both sides, and ours the token itself.
    )  # fmt: skip


def _kinds(layers: int, every: int) -> list[str]:
    return ["sliding_attention" if layer % every else "full_attention" for layer in range(layers)]


def _write_config(config: ModelConfig) -> Json:
    """Write the config with the older keys, which transformers 4 and 5 both read."""
    return (
        write_sizes(config, _SIZES)
        | write_labels(config)
        | dict.fromkeys(("mlp_bias", "norm_bias", "classifier_bias"), config.bias)
        | dict.fromkeys(("hidden_activation", "classifier_activation"), their_activation(config))
        # Its defaults for these lie outside a smaller vocabulary.
        | {f"{name}_token_id": None for name in ("pad", "bos", "eos", "cls", "sep")}
        | dict(
            model_type="modernbert",
            architectures=[f"ModernBert{write_purpose(config)}"],
            decoder_bias=config.output_bias or not config.masked_head,
            classifier_pooling="cls" if config.pooling == "first" else "mean",
            global_attn_every_n_layers=config.full_every or (3 if config.window else 1),
            local_attention=2 * (config.window - 1) if config.window else 128,
            global_rope_theta=config.rotary_base,
            local_rope_theta=config.window_rotary_base or config.rotary_base,
        )
    )


def _links(config: ModelConfig) -> list[Link]:
    bias = config.bias
    links = [Link("model.embeddings.tok_embeddings.weight", ("embedding",))]
    links += norm("model.embeddings.norm", "encoder.embedding_norm", bias=bias)
    links += norm("model.final_norm", "encoder.norm", bias=bias)
    for layer in range(config.encoder_layers):
        theirs, ours = f"model.layers.{layer}", f"encoder.blocks.{layer}"
        links += norm(f"{theirs}.attn_norm", f"{ours}.attention_norm", bias=bias) if layer else []
        links += norm(f"{theirs}.mlp_norm", f"{ours}.feed_forward_norm", bias=bias)
        links += linear(
            f"{theirs}.attn.Wqkv", *(f"{ours}.attention.{n}" for n in ("query", "key", "value")), bias=bias
        )
        links += linear(f"{theirs}.attn.Wo", f"{ours}.attention.output", bias=bias)
        links += linear(f"{theirs}.mlp.Wi", f"{ours}.feed_forward.gate", f"{ours}.feed_forward.up", bias=bias)
        links += linear(f"{theirs}.mlp.Wo", f"{ours}.feed_forward.down", bias=bias)
    if config.labels or config.masked_head:
        links += linear("head.dense", "head.hidden", bias=bias) + norm("head.norm", "head.norm", bias=bias)
    if config.labels:
        links += linear("classifier", "head.labels", bias=True)
    return links + ([Link("decoder.bias", ("output_bias",))] if config.output_bias else [])


MODERNBERT = Family(
    "ModernBERT",
    ("modernbert",),
    _read_config,
    _write_config,
    _links,
    "model.",
    llama.BUFFERS,
    "decoder.weight",
)
