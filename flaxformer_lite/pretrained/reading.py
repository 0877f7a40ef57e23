"""Reading a Hugging Face model: its config, its tokenizer, and its weights one tensor at a time."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flaxformer_lite.errors import UserError, import_extra
from flaxformer_lite.hardware.layout import Layout
from flaxformer_lite.layers.parameters import Params, flatten, unflatten
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.pretrained.families.gpt2 import GPT2
from flaxformer_lite.pretrained.families.llama import LLAMA
from flaxformer_lite.pretrained.families.t5 import T5
from flaxformer_lite.pretrained.family import Family, Link, require
from flaxformer_lite.pretrained.hub import Repository
from flaxformer_lite.tokenizing.huggingface import HuggingFaceTokenizer

FAMILIES = (GPT2, LLAMA, T5)
HEAD = "lm_head.weight"

Track = Callable[[Sequence[Any]], Iterable[Any]]
"""Iterates over a sequence, and may show how far it is."""


def all_links(family: Family, config: ModelConfig) -> list[Link]:
    return family.links(config) + ([] if config.tie_output else [Link(HEAD, ("output",))])


class Pretrained:
    def __init__(self, name: str) -> None:
        self.name, self.repository = name, Repository(name)
        self.settings = self.repository.json("config.json")
        if not self.settings:
            raise UserError(f"{name} has no config.json, so it is neither a run nor a Hugging Face model.")
        kind = self.settings.get("model_type")
        families = [family for family in FAMILIES if kind in family.model_types]
        if not families:
            raise UserError(
                f"{name} is of type {kind!r}. The types implemented are gpt2, llama, mistral and t5."
            )
        self.family = families[0]
        if self.settings.get("quantization_config"):
            raise UserError(f"{name} is quantized (quantization_config), which is not implemented.")
        try:
            require(self.settings, is_causal=True)
            self.config = self.family.read_config(self.settings)
        except KeyError as error:
            raise UserError(f"config.json in {name} lacks {error}.") from error
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            raise UserError(f"Cannot load {name}: {error}") from error
        # Like transformers 5, believe a head that differs from the embeddings over a config that ties them.
        may_differ = self.repository.folder or self.settings.get("scale_decoder_outputs") is False
        if self.config.tie_output and may_differ and self._has_own_head():
            self.config = dataclasses.replace(self.config, tie_output=False)

    def read_tokenizer(self) -> HuggingFaceTokenizer:
        ids = self.settings | {
            name: value
            for name, value in self.repository.json("generation_config.json").items()
            if value is not None
        }
        special = {name: ids.get(f"{name}_token_id") for name in ("bos", "eos", "pad", "decoder_start")}
        files = {"special_ids.json": json.dumps(special | {"vocab_size": self.config.vocab_size}).encode()}
        if path := self.repository.file("tokenizer.json"):
            options = self.repository.json("tokenizer_config.json")
            if template := self.repository.file("chat_template.jinja"):
                options["chat_template"] = template.read_text(encoding="utf-8")
            files |= {
                "tokenizer.json": path.read_bytes(),
                "tokenizer_config.json": json.dumps(options).encode(),
            }
        return HuggingFaceTokenizer(files)

    def read_params(self, layout: Layout, dtype: Any, track: Track = iter) -> Params:
        specs, links = flatten(model_specs(self.config)), all_links(self.family, self.config)
        self._check_names(links)
        params = {}
        # Largest first, so that its temporary copy is gone before the rest fill the memory.
        for link in track(sorted(links, key=lambda link: -specs[link.ours[0]].size)):
            tensor = self._tensor(link.theirs)
            *leading, last = specs[link.ours[0]].shape
            expected = (*leading, last * len(link.ours))[:: -1 if link.transposed else 1]
            if tensor.shape != expected:
                raise UserError(
                    f"{link.theirs} in {self.name} has shape {tensor.shape}; config.json implies {expected}."
                )
            pieces = np.split(tensor.T if link.transposed else tensor, len(link.ours), axis=-1)
            for path, piece in zip(link.ours, pieces, strict=True):
                params[path] = layout.put(
                    np.asarray(piece, dtype, order="C"), specs[path]
                ).block_until_ready()
        return unflatten(params)

    def _has_own_head(self) -> bool:
        if self.repository.folder and not any(self.repository.folder.glob("*.safetensors")):
            return False
        embedding = self.family.links(self.config)[0].theirs
        if not {HEAD, embedding} <= self._tensors.keys():
            return False
        return not np.array_equal(self._tensor(HEAD), self._tensor(embedding))

    def _check_names(self, links: list[Link]) -> None:
        wanted = {link.theirs for link in links}
        if self.config.tie_output and self._has_own_head():
            raise UserError(f"{self.name} ties its output to its embeddings, but its {HEAD} is different.")
        missing = sorted(wanted - self._tensors.keys())
        extra = sorted(
            name
            for name in self._tensors.keys() - wanted - {HEAD}
            if not re.fullmatch(self.family.ignored, name)
        )
        if missing or extra:
            names, problem = (missing, "lacks") if missing else (extra, "has no place for")
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise UserError(
                f"The weights of {self.name} do not fit its config.json: it {problem} {names[0]}{more}."
            )

    @functools.cached_property
    def _tensors(self) -> dict[str, tuple[Path, str]]:
        """Each tensor's file and its name there, by its full name."""
        found: dict[str, tuple[Path, str]] = {}
        for path in self.repository.weight_files():
            with _opened(path) as file:
                found |= {name: (path, name) for name in file.keys()}  # noqa: SIM118
        prefix = self.family.optional_prefix
        if any(name.startswith(prefix) for name in found):
            return found
        return {name if name == HEAD else prefix + name: place for name, place in found.items()}

    def _tensor(self, name: str) -> np.ndarray:
        path, stored_name = self._tensors[name]
        with _opened(path) as file:  # Opened for each tensor, so that the file's pages do not pile up.
            if (kind := file.get_slice(stored_name).get_dtype()) not in ("F64", "F32", "F16", "BF16"):
                raise UserError(
                    f"{name} in {self.name} is stored as {kind}; quantized weights are not implemented."
                )
            return file.get_tensor(stored_name)


def _opened(path: Path) -> Any:
    safetensors = import_extra("safetensors", "pretrained")
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged or incomplete ({error}). Download it again.") from error


open_pretrained = Pretrained
