"""The base model of an exported adapter: checking that it is the run's, naming it, and finding it again."""

import contextlib
import dataclasses
import hashlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from flaxformer_lite.addresses import is_remote
from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.layout import Layout
from flaxformer_lite.layers.parameters import Params, flatten
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.hub import HUB_NAME, Repository
from flaxformer_lite.pretrained.reading import Pretrained
from flaxformer_lite.pretrained.writing import meaning_of
from flaxformer_lite.storage.cache import cache_folder
from flaxformer_lite.storage.files import write_atomically
from flaxformer_lite.tokenizing import marian
from flaxformer_lite.tokenizing.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class FrozenBase:
    """The copy of its base that a LoRA run keeps."""

    read: Callable[[], Params]
    layout: Layout
    dtype: Any


def difference(base: Pretrained, frozen: FrozenBase, config: ModelConfig, tokenizer: Tokenizer) -> str | None:
    """Name a setting, a file or a parameter in which `base` differs from what the run trained on."""
    has_own_head = config.tags_tokens and config.labels != base.config.labels
    if has_own_head:
        fields = ("labels", "head", "pooling", "masked_head", "output_bias", "unit_embeddings")
        config = dataclasses.replace(config, **{name: getattr(base.config, name) for name in fields})
    ours, theirs = meaning_of(config), meaning_of(base.config)
    if name := next((n for n in ours if n != "context" and ours[n] != theirs.get(n)), None):
        return f"model.{name}"
    files = base.read_tokenizer().files
    if any(files.get(name) != tokenizer.files.get(name) for name in ("tokenizer.json", *marian.FILES)):
        return "tokenizer"
    then, now = _sketches(frozen.read()), _sketches(base.read_params(frozen.layout, frozen.dtype))
    for path, sketch in then.items():
        if has_own_head and path.startswith("head."):
            continue
        # A run with a shorter context keeps the first rows of a table of positions.
        if np.linalg.norm(sketch - now[path][: len(sketch)]) > 2e-5 * np.linalg.norm(sketch):
            return path
    return None


def _sketches(params: Params) -> dict[str, Float[np.ndarray, "rows"]]:
    """Project each array on a random vector, so that two models are compared with only one in memory.

    A hash would not do: an earlier adapter is merged with other rounding on another machine.
    """
    return {
        path: np.asarray(x) @ np.random.default_rng(0).standard_normal(x.shape[-1], np.float32)
        if len(x.shape) > 1
        else np.asarray(x)
        for path, x in flatten(params).items()
    }


def naming(base: Repository) -> tuple[dict[str, str], dict[str, str]]:
    """Return how an adapter names its base: the keys of its config, and the metadata of its weights.

    A folder goes by its last name and a hash of its files, because an export holds no local path.
    """
    if is_remote(base.name):
        return {"base_model_name_or_path": base.name}, {}
    if base.folder is None:
        on_hub = re.fullmatch(HUB_NAME, base.name, re.ASCII)
        assert on_hub
        revision = {"revision": on_hub["revision"]} if on_hub["revision"] else {}
        return {"base_model_name_or_path": on_hub["name"]} | revision, {}
    # Without the ./, other libraries would take it for a model on the hub.
    name, digest = f"./{base.folder.resolve().name}", base.digest()
    with contextlib.suppress(OSError):
        place = bytes(base.folder.resolve())
        write_atomically(cache_folder("bases") / digest / hashlib.sha256(place).hexdigest(), place)
    return {"base_model_name_or_path": name}, {"base_name": name, "base_digest": digest}


def find_base(name: str, adapter: Repository, metadata: Mapping[str, str]) -> Repository:
    """Open an adapter's base. One that `naming` hashed is looked for by its content."""
    if metadata.get("base_name") != name:
        return Repository(name)
    digest, places = metadata.get("base_digest", ""), [Path(name)]
    places += [adapter.folder.resolve().parent / name] if adapter.folder else []
    notes = (cache_folder("bases") / digest).glob("[!.]*") if digest.isalnum() else ()
    places += [Path(os.fsdecode(note.read_bytes())) for note in notes]
    found = [Repository(str(place)) for place in places if any(place.glob("*.safetensors"))]
    if base := next((each for each in found if each.digest() == digest), None):
        return base
    problem = (
        f"{found[0].name} has changed since the adapter was made" if found else "That folder is not here"
    )
    raise UserError(
        f"{problem}. Put the model beside the adapter's folder, or give its path as base_model_name_or_path."
    )
