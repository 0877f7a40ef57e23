"""BERT, RoBERTa, XLM-R and DistilBERT: the 2017 encoder, with learned positions and normed embeddings."""

import dataclasses
import functools
from typing import Any

from flaxformer_lite.errors import UserError
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.family import (
    Family,
    Json,
    Link,
    biased_block,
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
    vocab_size="vocab_size", context="max_position_embeddings", width="hidden_size",
    heads="num_attention_heads",
    encoder_layers="num_hidden_layers", ff_width="intermediate_size", norm_epsilon="layer_norm_eps",
    token_types="type_vocab_size",
)  # fmt: skip
_BLOCK = {
    **{f"attention.{name}": f"attention.self.{name}" for name in ("query", "key", "value")},
    "attention.output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "feed_forward.up": "intermediate.dense",
    "feed_forward.down": "output.dense",
    "feed_forward_norm": "output.LayerNorm",
}


@dataclasses.dataclass(frozen=True)
class _Variant:
    """The three differ mostly in their names."""

    name: str
    model_types: tuple[str, ...]
    classifier: tuple[str, str]
    """These name the classifier's hidden layer and its output layer."""
    masked: tuple[str, str, str, str]
    """The hidden layer, norm, bias and table of the head that predicts masked tokens."""
    sizes: dict[str, str] = dataclasses.field(default_factory=_SIZES.copy)
    block: dict[str, str] = dataclasses.field(default_factory=_BLOCK.copy)
    stack: str = "encoder"
    activation: str = "hidden_act"
    head: Any = "tanh"


_BERT = _Variant(
    "Bert", ("bert",), ("bert.pooler.dense", "classifier"),
    ("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm", "cls.predictions.bias",
     "cls.predictions.decoder.weight"),
)  # fmt: skip
_ROBERTA = _Variant(
    "Roberta", ("roberta", "xlm-roberta"), ("classifier.dense", "classifier.out_proj"),
    ("lm_head.dense", "lm_head.layer_norm", "lm_head.bias", "lm_head.decoder.weight"),
)  # fmt: skip
_DISTILBERT = _Variant(
    "DistilBert", ("distilbert",), ("pre_classifier", "classifier"),
    ("vocab_transform", "vocab_layer_norm", "vocab_projector.bias", "vocab_projector.weight"),
    dict(vocab_size="vocab_size", context="max_position_embeddings", width="dim", heads="n_heads",
         encoder_layers="n_layers", ff_width="hidden_dim"),
    dict(zip(_BLOCK, (*(f"attention.{name}_lin" for name in ("q", "k", "v", "out")), "sa_layer_norm",
                      "ffn.lin1", "ffn.lin2", "output_layer_norm"), strict=True)),
    stack="transformer", activation="activation", head="relu",
)  # fmt: skip


def read_purpose(theirs: Json) -> str | None:
    """Return the head that an encoder has: for "labels", for "tags", for "masked" tokens, or none."""
    name = str((theirs.get("architectures") or ["Model"])[0])
    if name.endswith("SequenceClassification"):
        return "labels"
    if name.endswith("TokenClassification"):
        return "tags"
    if name.endswith(("MaskedLM", "PreTraining")):
        return "masked"
    if not name.endswith("Model"):
        raise UserError(f"the head of {name} is not implemented.")
    return None


def write_purpose(config: ModelConfig) -> str:
    if config.tags_tokens:
        return "ForTokenClassification"
    return "ForSequenceClassification" if config.labels else "ForMaskedLM" if config.masked_head else "Model"


def _read_config(variant: _Variant, theirs: Json) -> ModelConfig:
    require(theirs, position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    fields: Json = {"norm_epsilon": 1e-12} | read_sizes(
        dict(layer_norm_eps=1e-12, type_vocab_size=2) | theirs, variant.sizes
    )
    if variant is _ROBERTA:  # It counts positions from just after its padding token's id.
        fields["position_offset"] = theirs.get("pad_token_id", 1) + 1
        fields["context"] -= fields["position_offset"]
    if (purpose := read_purpose(theirs)) == "labels":
        fields |= dict(labels=read_labels(theirs), head=variant.head, pooling="first")
    elif purpose == "tags":
        fields |= dict(labels=read_labels(theirs), pooling="none")
    elif purpose == "masked":
        fields |= dict(masked_head=True, output_bias=True)
    return ModelConfig(
        **fields, layers=0, activation=our_activation(theirs.get(variant.activation, "gelu")), norm="layer",
        norm_position="post", embedding_norm=True, positions="learned", bias=True, qk_norm=False,
        tie_output=theirs.get("tie_word_embeddings", True),
    )  # fmt: skip


def _write_config(variant: _Variant, config: ModelConfig) -> Json:
    theirs = (
        write_sizes(config, variant.sizes)
        | write_labels(config)
        | {variant.activation: their_activation(config)}
    )
    if variant is _ROBERTA:
        offset = config.position_offset or 2
        theirs |= dict(pad_token_id=offset - 1, max_position_embeddings=config.context + offset)
    if "type_vocab_size" in theirs:
        theirs["type_vocab_size"] = config.token_types or 1
    kind = dict(model_type=variant.model_types[0], architectures=[variant.name + write_purpose(config)])
    return theirs | kind | dict(tie_word_embeddings=config.tie_output)


def _links(variant: _Variant, config: ModelConfig) -> list[Link]:
    body = variant.name.lower()
    tables = {"word": "embedding", "position": "encoder.positions"}
    tables |= {"token_type": "encoder.token_types"} if config.token_types else {}
    links = [Link(f"{body}.embeddings.{name}_embeddings.weight", (ours,)) for name, ours in tables.items()]
    links += norm(f"{body}.embeddings.LayerNorm", "encoder.embedding_norm", bias=True)
    for layer in range(config.encoder_layers):
        links += biased_block(
            f"{body}.{variant.stack}.layer.{layer}", f"encoder.blocks.{layer}", variant.block
        )
    if config.tags_tokens:
        links += linear("classifier", "head.labels", bias=True)
    elif config.labels:
        links += linear(variant.classifier[0], "head.hidden", bias=True)
        links += linear(variant.classifier[1], "head.labels", bias=True)
    if config.masked_head:
        hidden, normed, bias, _ = variant.masked
        links += [
            *linear(hidden, "head.hidden", bias=True),
            *norm(normed, "head.norm", bias=True),
            Link(bias, ("output_bias",)),
        ]
    return links


def _family(name: str, variant: _Variant) -> Family:
    functions: Any = (
        functools.partial(function, variant) for function in (_read_config, _write_config, _links)
    )  # type: ignore[arg-type]
    unused = r".*(position_ids|token_type_ids|pooler\.dense\.\w+|seq_relationship\.\w+|decoder\.bias)"
    return Family(
        name, variant.model_types, *functions, f"{variant.name.lower()}.", unused, variant.masked[3]
    )  # type: ignore[call-arg,arg-type]


BERT, ROBERTA, DISTILBERT = (
    _family("BERT", _BERT),
    _family("RoBERTa", _ROBERTA),
    _family("DistilBERT", _DISTILBERT),
)
