"""Exporting a model: it is written out of sight, opened again, checked, and only then put in place."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from flaxformer_lite.addresses import is_remote
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.inference.export_check import TOLERANCES, check_export
from flaxformer_lite.inference.model import Model, provenance_of
from flaxformer_lite.layers.parameters import flatten
from flaxformer_lite.model.storing import held_as
from flaxformer_lite.pretrained.cards import README, Card, is_unedited_card, last_name
from flaxformer_lite.pretrained.gguf import write_gguf
from flaxformer_lite.pretrained.peft import CONFIG, Adapter, write_adapter
from flaxformer_lite.pretrained.writing import write_pretrained
from flaxformer_lite.storage.buckets import destination
from flaxformer_lite.storage.files import atomic_path
from flaxformer_lite.storage.folders import new_folder
from flaxformer_lite.storage.lineage import Lineage
from flaxformer_lite.storage.remote import file_system, retried

logger = logging.getLogger(__name__)

_AS_PRECISE_AS = {16: "float16", 8: "int8", 4: "int4"}


def check_format(format: str, bits: int) -> None:
    if format not in ("transformers", "peft", "gguf"):
        raise UserError(f"{argument('format')} must be transformers, peft or gguf, not {format!r}.")
    if bits not in (_AS_PRECISE_AS if format == "gguf" else (16,)):
        raise UserError(f"{argument('bits')} is for the format gguf, and must be 16, 8 or 4.")


def export_model(model: Model, out: str, format: str, bits: int) -> None:
    if model.parts:
        raise UserError(
            f"This model has its own {', '.join(model.parts)}, which other libraries do not have."
        )
    if model.task_params:
        raise UserError(
            f"This model's task has parameters of its own ({', '.join(flatten(model.task_params))}), which "
            "other libraries have no place for. model.save keeps them. To leave them out, export "
            "dataclasses.replace(model, task_params={}), whole: it has no adapter."
        )
    made, held = provenance_of(model), held_as(model.params).name
    if format == "gguf" and model.config.vision_layers:
        model = _text_model(model, made.lineage())
    name = last_name(out if is_remote(out) else os.path.abspath(os.path.expanduser(out)))
    rounded = f"{bits} bits" if bits < 16 else held if "int" in held and format != "peft" else None
    card = Card(name, format, model.config, model.tokenizer, made.lineage(), made.scores, rounded)
    with _without_new_folders_on_failure(out):
        found = _export_file(model, out, card, bits) if format == "gguf" else _export_folder(model, out, card)
    logger.info(f"The export was opened again: {found}.")


def _text_model(model: Model, lineage: Lineage) -> Model:
    """Leave out the vision tower, which has no place in a GGUF file, unless the tuning would be lost."""
    if any(data.has_media for stage in lineage.stages for data in stage.data):
        raise UserError(
            "This model was tuned on pictures, and a GGUF file has no place for its vision tower. Export it "
            "for transformers, or leave the tower out with --set model.vision_layers=0 (in Python, among "
            "load's overrides)."
        )
    logger.warning("A GGUF file holds the text model alone, so it will take no pictures.")
    params = {name: branch for name, branch in model.params.items() if name != "vision"}
    return dataclasses.replace(
        model, params=params, config=dataclasses.replace(model.config, vision_layers=0)
    )


def _export_folder(model: Model, out: str, card: Card) -> str:
    last, held = CONFIG if card.format == "peft" else "config.json", [held_as(model.params).name]
    with destination(out, last=last) as path, new_folder(path, last=last) as stage:
        try:
            if card.format == "peft":
                copy = write_adapter(adapter := _adapter_of(model), model.config, model.tokenizer, stage)
                held += [np.dtype(adapter.frozen.dtype).name] if adapter.frozen else []
            else:
                copy = write_pretrained(model.params, model.config, model.tokenizer, stage)
            card = dataclasses.replace(card, has_tokenizer=any(stage.glob("tokenizer*")))
            (stage / README).write_bytes(card.text().encode())
        except OSError as error:
            raise UserError(f"Cannot write the model in {out}: {error}") from error
        return check_export(model, copy, card.format, _coarsest(*held))


def _export_file(model: Model, out: str, card: Card, bits: int) -> str:
    """Write a GGUF file, and beside it its card, under a name that a folder's own README never has."""
    beside = f"{out.rstrip('/').removesuffix('.gguf')}.{README}"
    with destination(beside) as card_path, destination(out) as path:
        if _exists(out):
            raise UserError(f"{out} exists. Choose a new file with {argument('out')}.")
        if _exists(beside) and not is_unedited_card(_read(beside)):
            raise UserError(
                f"The model card would replace {beside}, which is not one that an export left unchanged. "
                f"Move that, or choose another file with {argument('out')}."
            )
        with atomic_path(card_path) as partial_card, atomic_path(path) as partial:
            copy = write_gguf(
                model.params, model.config, model.tokenizer, partial, bits, card.gguf_metadata()
            )
            partial_card.write_bytes(card.text().encode())
            rounding = _coarsest(_AS_PRECISE_AS[bits], held_as(model.params).name)
            return check_export(model, copy, "gguf", rounding)


def _coarsest(*precisions: str) -> str:
    return max(precisions, key=TOLERANCES.__getitem__)


def _adapter_of(model: Model) -> Adapter:
    if (adapter := provenance_of(model).adapter) is None:
        raise UserError(
            "This model has no adapter to write. Only a run that was trained with lora.rank has one."
        )
    return dataclasses.replace(adapter, edits=(*adapter.edits, *provenance_of(model).edits))


def _exists(place: str) -> bool:
    if is_remote(place):
        return retried(place, lambda: file_system(place).exists(place))
    return os.path.lexists(os.path.expanduser(place))


def _read(place: str) -> bytes:
    if is_remote(place):
        return retried(place, lambda: file_system(place).cat_file(place))
    return path.read_bytes() if (path := Path(place).expanduser()).is_file() else b""


@contextlib.contextmanager
def _without_new_folders_on_failure(out: str) -> Iterator[None]:
    new = [] if is_remote(out) else [each for each in Path(out).expanduser().parents if not each.exists()]
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            for folder in new:
                folder.rmdir()
        raise
