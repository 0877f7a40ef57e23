"""Writing a model as a folder that transformers loads."""

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flaxformer_lite.errors import UserError, import_extra
from flaxformer_lite.layers.parameters import Params, flatten
from flaxformer_lite.model.config import EXECUTION_FIELDS, ModelConfig
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.pretrained.families import FAMILIES, LLAMA, QWEN2
from flaxformer_lite.pretrained.families.hybrids.layer_types import with_mixers_resolved
from flaxformer_lite.pretrained.family import Family, Link
from flaxformer_lite.pretrained.hub import Repository
from flaxformer_lite.pretrained.pooling import pooling_files
from flaxformer_lite.pretrained.processor import processor_files
from flaxformer_lite.pretrained.reading import Pretrained
from flaxformer_lite.pretrained.tokenizer_export import has_qwens_rules, tokenizer_files, without_paths
from flaxformer_lite.pretrained.wrapping import wrapped
from flaxformer_lite.tokenizing.tokenizer import PREPROCESSING_FILE, Tokenizer


class Reopened(NamedTuple):
    """An export as its files give it. Its arrays are read one at a time."""

    config: ModelConfig
    tokenizer: Tokenizer
    arrays: Iterator[tuple[str, np.ndarray]]

    @classmethod
    def of(cls, source: Pretrained) -> "Reopened":
        return cls(source.config, source.read_tokenizer(), source.arrays())


def failed_check(
    problem: str, mend: str = "Try again, and if it recurs, keep it with model.save."
) -> UserError:
    return UserError(f"The export was not kept, because when it was opened again, {problem}. {mend}")


@contextlib.contextmanager
def reopening() -> Iterator[None]:
    """Word the errors of reading a damaged export as a failed check."""
    try:
        yield
    except (ValueError, LookupError) as error:
        raise failed_check(f"it could not be read ({str(error).rstrip('.')})") from error


def nearest_family(config: ModelConfig) -> tuple[Family, list[str]]:
    """Return the family that needs the fewest changes to express this model, and those changes."""
    family, _, changes = _nearest(config)
    return family, changes


def _nearest(config: ModelConfig) -> tuple[Family, ModelConfig, list[str]]:
    """Find the family that is nearest to a config.

    A model fits a family if its config survives being written in that family's terms and read back.
    """

    def changes(family: Family, config: ModelConfig) -> list[str]:
        try:
            theirs = meaning_of(family.read_config(family.write_config(config)))
        except ValueError as error:
            return [str(error)] * 99
        ours = meaning_of(config)
        ours |= {
            name: ours[name] or theirs[name] for name in ("bias", "output_bias")
        }  # They are written as zeros.
        return [
            f"model.{name}={json.dumps(theirs[name])} (it is {json.dumps(value)})".replace('"', "")
            for name, value in ours.items()
            if theirs.get(name, value) != value
        ]

    forms = [config]
    if (
        config.activation == "squared_relu" and not config.gated
    ):  # relu(xW)² = relu(xW) ⊙ xW: a gate that is W again.
        forms.append(dataclasses.replace(config, activation="relu", gated=True))
    return min(
        ((family, form, changes(family, form)) for form in forms for family in FAMILIES),
        key=lambda found: len(found[2]),
    )


def meaning_of(config: ModelConfig) -> dict[str, Any]:
    """Return the fields that decide what a model computes, with their defaults worked out."""
    fields = with_mixers_resolved(dataclasses.asdict(config.resolved()), config)
    scale = float(f"{config.attention_scale or config.head_size**-0.5:.12g}")
    fields["attention_scale"] = None if scale == float(f"{config.head_size**-0.5:.12g}") else scale
    fields["qkv_bias"] = config.qkv_bias and not config.bias
    fields["window_rotary_base"] = config.window and (
        config.window_rotary_base
        or (None if config.rotary_scaling or config.rotary_proportion < 1 else config.rotary_base)
    )
    if not config.labels and config.head != "normed":  # Before masked tokens, the others are alike.
        fields["head"] = "linear"
    for name, usual in (("full_head_dim", config.head_size), ("shared_ff_width", config.hidden_width)):
        fields[name] = None if fields[name] == usual else fields[name]
    if (config.unrotated_every or 0) > config.layers:
        fields["unrotated_every"] = None
    if config.rotary_scaling and config.rotary_scaling_kind == "linear":
        fields["rotary_scaling"] = config.rotary_scaling[:1]
    matters = {
        "share_embeddings": config.encoder_layers and config.layers,
        "tie_output": config.layers or config.masked_head,
        "qk_norm_epsilon": config.qk_norm or config.value_norm,
        "experts_per_token": config.experts,
        "rotary_scaling_kind": config.rotary_scaling,
        "pooling": config.labels or config.patch_size,
        "head": config.labels or config.masked_head,
        "unit_embeddings": config.labels,
        **{name: config.vision_layers for name in fields if name.startswith(("vision_", "rotary_sections"))},
        "vision_layers": True,
        "picture_side": False,  # The processor's files hold it.
        "window_rotary_base": config.window and config.positions == "rotary",
        **{
            name: False
            for name in fields
            if name.startswith(("rotary_", "relative_")) and not name.startswith(config.positions)
        },
        **dict.fromkeys((*EXECUTION_FIELDS, "init", "dropout", "attention_dropout", "balance_weight"), False),
    }
    return {name: value for name, value in fields.items() if matters.get(name, True)}


def in_family_terms(
    config: ModelConfig, arrays: dict[str, Any]
) -> tuple[Family, ModelConfig, dict[str, Any]]:
    """Return the family that expresses this model, and its config and flat arrays as that family has them."""
    family, form, changes = _nearest(config)
    if changes:
        raise UserError(
            "This model fits no family in transformers. "
            f"The nearest, {family.name}, needs {', '.join(changes)}."
        )
    if form.gated != config.gated:
        arrays = arrays | {
            path.replace(".up.", ".gate."): array for path, array in arrays.items() if ".up." in path
        }
    return (
        family,
        dataclasses.replace(
            form,
            **{
                name: getattr(family.read_config(family.write_config(form)), name)
                for name in ("bias", "output_bias")
            },
        ),
        arrays,
    )


def joined(link: Link, arrays: dict[str, Any], config: ModelConfig) -> np.ndarray:
    """Join a link's parameters side by side. A bias that the model lacks is zero."""
    if link.ours[0] not in arrays:
        specs = flatten(model_specs(config))
        return np.zeros(
            sum(specs[path].size for path in link.ours),
            getattr(next(iter(arrays.values())), "dtype", np.float32),
        )
    pieces = [np.asarray(arrays[path]) for path in link.ours]
    return np.concatenate(pieces, axis=-1) if len(pieces) > 1 else pieces[0]


def write_pretrained(params: Params, config: ModelConfig, tokenizer: Tokenizer, out: Path) -> Reopened:
    """Write the model's files into an empty folder, and open it again."""
    family, config, arrays = in_family_terms(config, flatten(params))
    files = tokenizer_files(
        tokenizer, for_encoder=config.encoder_layers > 0, token_types=config.token_types > 1
    )
    if family is QWEN2 and "tokenizer.json" in files and not has_qwens_rules(files):
        family, config, files = LLAMA, _as_llama(config), _as_generic(files)
    has_head = config.layers or config.labels or config.masked_head
    tensors = {}
    for link in family.all_links(config):
        names, whole = link.names(config), joined(link, arrays, config)
        for name, part in zip(names, whole if "{}" in str(link.theirs) else [whole], strict=False):
            name = wrapped(name, family.vision.text_model) if family.vision else name
            tensors[name if has_head else name.removeprefix(family.optional_prefix)] = link.to_theirs(part)

    ends, settings = list(tokenizer.end_ids), family.write_config(config)
    special: dict[str, Any] = {
        "decoder_start_token_id" if config.encoder_layers else "bos_token_id": tokenizer.start_id,
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        "pad_token_id": tokenizer.unused_ids[-1] if tokenizer.unused_ids else None,
    }
    if family.steers_search:  # Their embeddings need a row for padding.
        special = {"bos_token_id": tokenizer.origin.get("bos")} | special
        special["pad_token_id"] = next(
            (i for i in (tokenizer.origin.get("pad"), special["pad_token_id"]) if i is not None), 0
        )
    if config.layers:
        files["generation_config.json"] = json.dumps(dict(tokenizer.generation) | special, indent=2).encode()
    elif not (config.labels or config.patch_size) and (not has_head or "embedding" in tokenizer.origin):
        files |= pooling_files(config, tokenizer)
    if family.vision:
        files |= processor_files(tokenizer, config)
        settings |= tokenizer.origin.get("vision", {}).get("ids", {})
        settings["text_config"] |= special
    settings |= tokenizer.generation if config.tags_tokens else {}
    if config.patch_size or config.mel_bins:
        files[PREPROCESSING_FILE] = json.dumps(
            _preprocessing(config) | without_paths(tokenizer.preprocessing), indent=2
        ).encode()
    if tokenizer.origin.get("model_type") == "xlm-roberta" and family.name == "RoBERTa":
        settings |= dict(model_type="xlm-roberta", architectures=[f"XLM{settings['architectures'][0]}"])
    if not config.layers:  # An encoder's config names these only where its family leaves them open.
        known = {f"{name}_token_id": tokenizer.origin.get(name) for name in ("bos", "eos", "pad")}
        special = {key: token for key, token in known.items() if settings.get(key, 0) is None}
    settings |= special | {"dtype": str(next(iter(tensors.values())).dtype)}
    write_folder(
        out, "model.safetensors", tensors, files | {"config.json": json.dumps(settings, indent=2).encode()}
    )
    with reopening():
        return Reopened.of(Pretrained(Repository(str(out))))


def _as_llama(config: ModelConfig) -> ModelConfig:
    """AutoTokenizer puts Qwen's rules in place of any Qwen 2's own. A Llama with biases computes the same."""
    if config.window:
        raise UserError(
            "With model.window and model.qkv_bias, this model fits only Qwen 2, and for that AutoTokenizer "
            "would split text by Qwen's rules and give other ids. Train it without one of the two, or with "
            "Qwen's tokenizer (tokenizer.path)."
        )
    return dataclasses.replace(config, bias=True, qkv_bias=False)


def _as_generic(files: dict[str, bytes]) -> dict[str, bytes]:
    """Name the class that follows tokenizer.json as it stands."""
    options = json.loads(files["tokenizer_config.json"]) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    return files | {"tokenizer_config.json": json.dumps(options, indent=2).encode()}


def _preprocessing(config: ModelConfig) -> dict[str, Any]:
    if config.mel_bins:
        return dict(feature_extractor_type="WhisperFeatureExtractor", feature_size=config.mel_bins)
    return dict(image_processor_type="ViTImageProcessor", size=config.picture_size)


def write_folder(
    out: Path, weights: str, tensors: dict[str, np.ndarray], files: dict[str, bytes], **metadata: str
) -> None:
    safetensors = import_extra("safetensors.numpy", "pretrained")
    for name, content in files.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(content)
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    try:
        safetensors.save_file(contiguous, out / weights, metadata={"format": "pt"} | metadata)
    except import_extra("safetensors", "pretrained").SafetensorError as error:
        raise OSError(str(error)) from error
    shutil.copymode(out / next(iter(files)), out / weights)  # The library makes its file private.
