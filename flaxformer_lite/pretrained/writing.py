"""Writing a model as a folder that transformers loads."""

import dataclasses
import json
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from flaxformer_lite.errors import UserError, import_extra
from flaxformer_lite.layers.parameters import Params, flatten
from flaxformer_lite.model.config import EXECUTION_FIELDS, ModelConfig
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.pretrained.family import Family
from flaxformer_lite.pretrained.reading import FAMILIES, all_links
from flaxformer_lite.pretrained.tokenizer_export import tokenizer_files
from flaxformer_lite.storage.files import require_empty
from flaxformer_lite.tokenizing.tokenizer import Tokenizer


def nearest_family(config: ModelConfig) -> tuple[Family, list[str]]:
    """The family that needs the fewest changes to express this model, and those changes.

    A model fits a family if its config survives being written in that family's terms and read back.
    """

    def changes(family: Family) -> list[str]:
        try:
            theirs = _meaning(family.read_config(family.write_config(config)))
        except UserError as error:
            return [str(error)] * 99
        ours = _meaning(config)
        ours["bias"] |= theirs["bias"]  # Absent biases are written as zeros.
        return [
            f"model.{name}={json.dumps(theirs[name])} (it is {json.dumps(value)})".replace('"', "")
            for name, value in ours.items()
            if theirs.get(name, value) != value
        ]

    return min(((family, changes(family)) for family in FAMILIES), key=lambda found: len(found[1]))


def _meaning(config: ModelConfig) -> dict[str, Any]:
    """The fields that decide what a model computes, with their defaults worked out."""
    fields = dataclasses.asdict(config) | dict(
        kv_heads=config.key_heads, head_dim=config.head_size, ff_width=config.hidden_width
    )
    fields["attention_scale"] = (
        None if config.attention_scale == config.head_size**-0.5 else config.attention_scale
    )
    idle = [*EXECUTION_FIELDS, "init", "dropout", "attention_dropout"] + (
        [] if config.encoder_layers else ["share_embeddings"]
    )
    idle += [
        name
        for name in fields
        if name.startswith(("rotary_", "relative_")) and not name.startswith(config.positions)
    ]
    return {name: value for name, value in fields.items() if name not in idle}


def write_pretrained(params: Params, config: ModelConfig, tokenizer: Tokenizer, out: Path) -> None:
    family, changes = nearest_family(config)
    if changes:
        raise UserError(
            f"This model is not a GPT-2, Llama or T5. The nearest, {family.name}, needs {', '.join(changes)}."
        )
    require_empty(out)
    safetensors = import_extra("safetensors.numpy", "pretrained")

    settings = family.write_config(config)
    arrays, specs = flatten(params), flatten(model_specs(family.read_config(settings)))
    dtype = arrays["embedding"].dtype
    tensors = {}
    for link in all_links(family, config):
        pieces = [
            np.asarray(arrays[p]) if p in arrays else np.zeros(specs[p].shape, dtype) for p in link.ours
        ]
        joined = np.concatenate(pieces, axis=-1) if len(pieces) > 1 else pieces[0]
        tensors[link.theirs] = np.ascontiguousarray(joined.T if link.transposed else joined)

    ends = list(tokenizer.end_ids)
    special = {
        "decoder_start_token_id" if config.encoder_layers else "bos_token_id": tokenizer.start_id,
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        "pad_token_id": tokenizer.unused_ids[-1] if tokenizer.unused_ids else None,
    }
    files = tokenizer_files(tokenizer, for_encoder=config.encoder_layers > 0)
    files["config.json"] = json.dumps(settings | special | {"dtype": str(dtype)}, indent=2).encode()
    files["generation_config.json"] = json.dumps(special, indent=2).encode()

    partial = out.absolute().with_name(f".partial-{os.getpid()}-{out.absolute().name}")
    partial.mkdir(parents=True)
    try:
        safetensors.save_file(tensors, partial / "model.safetensors", metadata={"format": "pt"})
        for name, content in files.items():
            (partial / name).write_bytes(content)
        shutil.copymode(partial / "config.json", partial / "model.safetensors")  # It is made private.
        out.mkdir(exist_ok=True)
        # config.json goes last, because it marks the folder as a model.
        for name in ("model.safetensors", *sorted(files, reverse=True)):
            shutil.move(partial / name, out / name)
    except import_extra("safetensors", "pretrained").SafetensorError as error:
        raise UserError(f"Cannot write the weights in {out}: {error}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
