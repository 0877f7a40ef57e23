"""Reading a Hugging Face model: its config, and its weights one tensor at a time."""

import dataclasses
import functools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from flaxformer_lite.errors import UserError, import_extra
from flaxformer_lite.hardware.layout import Layout
from flaxformer_lite.layers.parameters import Param, Params, flatten, unflatten
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.model.storing import put
from flaxformer_lite.pretrained.cards import lineage_of
from flaxformer_lite.pretrained.families import FAMILIES
from flaxformer_lite.pretrained.family import Link, require
from flaxformer_lite.pretrained.hub import INDEX, Repository
from flaxformer_lite.pretrained.pooling import read_pooling
from flaxformer_lite.pretrained.tokenizer_import import read_tokenizer
from flaxformer_lite.pretrained.wrapping import is_in_tower, text_settings, unwrapped, warn_of_towers
from flaxformer_lite.storage.lineage import Lineage
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Track = Callable[[Sequence[Any]], Iterable[Any]]
"""Iterates over a sequence, and may show how far it is."""


class Pretrained:
    def __init__(self, repository: Repository, *, with_tower: bool = True) -> None:
        """Without `with_tower`, only the text model is read, of a family that can do without its tower."""
        self.name, self.repository = (name := repository.name), repository
        self.settings = self.repository.json("config.json")
        if not self.settings:
            raise UserError(f"{name} has no config.json, so it is neither a run nor a Hugging Face model.")
        kind = self.settings.get("model_type")
        families = [family for family in FAMILIES if {str(kind), f"{kind}_text"} & set(family.model_types)]
        if not families:
            known = ", ".join(known for family in FAMILIES for known in family.model_types)
            raise UserError(f"{name} is of type {kind!r}. The types implemented are {known}.")
        with_tower = with_tower and self.settings.get("vision_config") is not None
        with_tower = with_tower and len(families) > 1 and not self._lacks_tower()
        self.family = next((family for family in families if bool(family.vision) == with_tower), families[0])
        self.is_wrapped = kind not in self.family.model_types
        try:
            if self.is_wrapped:
                warn_of_towers(self.settings, name)
                self.settings = text_settings(self.settings)
            elif self.family.vision:
                given = {key: value for key, value in self.settings.items() if value is not None}
                self.settings = self.settings["text_config"] | given
            if self.settings.get("quantization_config"):
                raise ValueError("it is quantized (quantization_config), which is not implemented.")
            self.config = config = self.family.read_config(self.settings)
            require(self.settings, is_causal=config.layers > 0)
            if not (config.layers or config.labels or config.patch_size):
                self.config = dataclasses.replace(config, **read_pooling(repository))
        except KeyError as error:
            raise UserError(f"config.json in {name} lacks {error}.") from error
        except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
            raise UserError(f"Cannot load {name}: {error}") from error
        if self.config.masked_head:
            self._drop_absent_head()
        # Like transformers 5, believe a head that differs from the embeddings over a config that ties them.
        may_differ = self.repository.folder or self.settings.get("scale_decoder_outputs") is False
        if self.config.tie_output and may_differ and self._has_own_head():
            self.config = dataclasses.replace(self.config, tie_output=False)

    def read_tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.repository, self.family, self.settings, self.config)

    def fingerprint(self) -> str:
        return self.repository.digest()

    def lineage(self) -> Lineage:
        return lineage_of(self.repository)

    def read_params(self, layout: Layout, dtype: Any, track: Track = iter) -> Params:
        specs = flatten(model_specs(self.config))
        return unflatten(
            {
                path: jax.block_until_ready(put(layout, specs[path], x, dtype))
                for path, x in self.arrays(track)
            }
        )

    def arrays(self, track: Track = iter) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each parameter with its path, reading one tensor at a time."""
        specs, links = flatten(model_specs(self.config)), self.family.all_links(self.config)
        self._check_names(links)
        # Largest first, so that its temporary copy is gone before the rest fill the memory.
        for link in track(sorted(links, key=lambda link: -specs[link.ours[0]].size * len(link.ours))):
            columns = sum(specs[path].shape[-1] for path in link.ours)
            yield from link.split(self._linked(link, specs[link.ours[0]], columns), specs).items()

    def _linked(self, link: Link, spec: Param, columns: int) -> np.ndarray:
        """Join a link's parameters side by side."""
        each_expert, names = "{}" in str(link.theirs), link.names(self.config)
        zeros = np.broadcast_to(np.float32(0), (*spec.shape[each_expert:-1], columns))
        if not names or self._place(names[0]) is None:
            return zeros
        expected, parts = link.to_theirs(zeros).shape, []
        for name in names:
            if (tensor := self.tensor(name)).shape != expected:
                raise UserError(
                    f"{name} in {self.name} has shape {tensor.shape}; config.json implies {expected}."
                )
            parts.append(link.to_ours(tensor))
        return np.stack(parts) if each_expert else parts[0]

    def tensor(self, name: str) -> np.ndarray:
        return read_tensor(*self._tensors[self._place(name) or name])

    def _lacks_tower(self) -> bool:
        """Some copies keep only the text model's weights, under the config of the whole."""
        folder = self.repository.folder
        names = self.repository.json(INDEX).get("weight_map") or [
            name for path in (folder.glob("*.safetensors") if folder else ()) for name in tensor_names(path)
        ]
        return bool(names) and not any(map(is_in_tower, names))

    def _drop_absent_head(self) -> None:
        """sentence-transformers saves the encoder alone, under a config that may still name its head."""
        folder = self.repository.folder
        if not (any(folder.glob("*.safetensors")) if folder else self.repository.file("modules.json")):
            return
        bare = dataclasses.replace(self.config, masked_head=False, output_bias=False)
        whole, body = ({str(link.theirs) for link in self.family.links(c)} for c in (self.config, bare))
        if not any(map(self._place, whole - body)):
            logger.info(
                f"{self.name} names a head for masked tokens but has none, so it is an encoder alone."
            )
            self.config = bare

    def _has_own_head(self) -> bool:
        if self.repository.folder and not any(self.repository.folder.glob("*.safetensors")):
            return False
        names = self.family.head, str(self.family.links(self.config)[0].theirs)
        return all(map(self._place, names)) and not np.array_equal(
            self.tensor(names[0]), self.tensor(names[1])
        )

    def _check_names(self, links: list[Link]) -> None:
        wanted = {name: self._place(name) for link in links for name in link.names(self.config)}
        if self.config.tie_output and self._has_own_head():
            raise UserError(
                f"{self.name} ties its output to its embeddings, but its {self.family.head} is different."
            )
        # BART's bias is a buffer of zeros, which checkpoints often leave out.
        missing = sorted(name for name, place in wanted.items() if not place and name != "final_logits_bias")
        unused = self._tensors.keys() - {*wanted.values(), self.family.head}
        extra = sorted(name for name in unused if not re.fullmatch(self.family.ignored, name))
        if missing or extra:
            names, problem = (missing, "lacks") if missing else (extra, "has no place for")
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise UserError(
                f"The weights of {self.name} do not fit its config.json: it {problem} {names[0]}{more}."
            )

    def _place(self, name: str) -> str | None:
        """Return what this checkpoint calls a tensor. Of several tied tables, it may have kept any."""
        names = [
            name,
            name.replace("model.shared", "model.decoder.embed_tokens"),
            name.replace("model.shared", "model.encoder.embed_tokens"),
        ]
        names += [each.removeprefix(self.family.optional_prefix) for each in names]
        return next((each for each in names if each in self._tensors), None)

    @functools.cached_property
    def _tensors(self) -> dict[str, tuple[Path, str]]:
        """Return each tensor's file and its name there.

        The first BERT checkpoints have older names for a norm's.
        """
        return {
            unwrapped(name).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): (
                path,
                name,
            )
            for path in self.repository.weight_files(self._is_left_out)
            for name in tensor_names(path)
            if not self._is_left_out(name)
        }

    def _is_left_out(self, tensor: str) -> bool:
        return self.is_wrapped and is_in_tower(tensor)


def tensor_names(path: Path) -> list[str]:
    with _opened(path) as file:
        return list(file.keys())


def tensor_metadata(path: Path) -> dict[str, str]:
    with _opened(path) as file:
        return file.metadata() or {}


def read_tensor(path: Path, name: str) -> np.ndarray:
    with _opened(path) as file:  # Opened for each tensor, so that the file's pages do not pile up.
        if name not in file.keys():  # noqa: SIM118
            raise UserError(f"{path} lacks {name}.")
        if (kind := file.get_slice(name).get_dtype()) not in ("F64", "F32", "F16", "BF16"):
            raise UserError(f"{name} in {path} is stored as {kind}; quantized weights are not implemented.")
        return file.get_tensor(name)


def _opened(path: Path) -> Any:
    safetensors = import_extra("safetensors", "pretrained")
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged or incomplete ({error}). Download it again.") from error
