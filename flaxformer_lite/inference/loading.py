"""Opening a model, wherever it is kept: a run directory, a Hugging Face folder, the hub, or memory."""

import dataclasses
import functools
import hashlib
import logging
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pydantic

from flaxformer_lite.data.settings import Data
from flaxformer_lite.errors import UserError, argument, check_whole, first_problem
from flaxformer_lite.hardware.layout import Layout
from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.inference.editing import edited
from flaxformer_lite.inference.lineage import run_lineage
from flaxformer_lite.inference.model import Model, provenance_of
from flaxformer_lite.inference.overflow import overflows
from flaxformer_lite.inference.stored import Checkpoint, Provenance, StoredModel
from flaxformer_lite.inference.weights import Weights
from flaxformer_lite.layers.parameters import Own, Params, Specs, flatten, unflatten
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import Parts, checked_parts
from flaxformer_lite.model.precision import compute_dtype, with_float16_if_faster
from flaxformer_lite.model.specs import check_shapes, model_specs
from flaxformer_lite.model.storing import (
    QUANTIZED,
    abstract_params,
    as_dicts,
    bytes_each,
    check_parts,
    from_dicts,
    held_as,
    is_quantizing,
    put,
)
from flaxformer_lite.pretrained.adapter_base import FrozenBase
from flaxformer_lite.pretrained.peft import Adapter, open_pretrained
from flaxformer_lite.pretrained.reading import Track
from flaxformer_lite.storage.checkpoints import read_checkpoint
from flaxformer_lite.storage.directory import RunConfig, RunDirectory
from flaxformer_lite.storage.functions import code_fingerprint, names_of
from flaxformer_lite.storage.scores import held_out_scores
from flaxformer_lite.storage.snapshot import (
    DamagedError,
    params_digest,
    read_arrays,
    read_each,
    stored_shapes,
    verify,
)
from flaxformer_lite.tokenizing.adding import added_tokens
from flaxformer_lite.training.costs import check_tensor, readable_bytes
from flaxformer_lite.training.lora import Lora
from flaxformer_lite.training.network import TASK
from flaxformer_lite.training.tuning import Tuning

logger = logging.getLogger(__name__)


IN_MEMORY = "<Model"
"""Begins the name that a recipe gives to a model that came from Python."""


class StoredRecipe(pydantic.BaseModel):
    """As much of a run's recipe as using its model takes."""

    model: ModelConfig
    init: str | None = None
    reward: str | None = None
    data: Data = Data()
    lora: Lora = Lora()
    parts: dict[str, str] = {}
    train: dict[str, Any] = {}

    @classmethod
    def of(cls, run: RunDirectory, stored: RunConfig) -> "StoredRecipe":
        try:
            return cls.model_validate(stored.recipe)
        except pydantic.ValidationError as error:
            raise UserError(f"config.json in {run.name} is damaged: {first_problem(error)}") from error


def open_model(
    name: str | os.PathLike | RunDirectory | Model,
    *,
    checkpoint: str | int = "best",
    parts: Parts | None = None,
    track: Track = iter,
) -> StoredModel:
    if isinstance(name, Model):
        return _in_memory(name)
    run = name if isinstance(name, RunDirectory) else RunDirectory(name)
    if not run.is_run:
        if checkpoint != "best":
            raise UserError(f"{run.name} is not a run directory, so it has no checkpoints to choose from.")
        source = open_pretrained(run.name)
        return StoredModel(
            source.config,
            source.read_tokenizer,
            lambda layout, dtype: Checkpoint(source.read_params(layout, dtype, track)),
            source.fingerprint,
            provenance=Provenance(lineage=source.lineage),
        )
    return _open_run(run, checkpoint, checked_parts(parts))


def _open_run(run: RunDirectory, checkpoint: str | int, parts: Parts) -> StoredModel:
    stored = run.read_config()
    recipe = StoredRecipe.of(run, stored)
    _compare_parts(run.name, recipe.parts, stored.code, parts)
    parts = {name: parts[name] for name in recipe.parts}
    specs = stored.as_begun(model_specs(recipe.model, parts))
    tokenizer = functools.cache(lambda: run.read_tokenizer(stored))

    own = {
        f"{TASK}.{path}": Own(tuple(shape), ("",) * len(shape)) for path, shape in stored.task_shapes.items()
    }

    def read_trained(specs: Specs, layout: Layout, dtype: Any) -> Checkpoint:
        declared = specs | unflatten(own)
        params, step = read_checkpoint(
            run, checkpoint, lambda folder: (_read_params(folder, declared, layout, dtype), int(folder.name))
        )
        task_params = params.pop(TASK, {})
        return Checkpoint(params, task_params, scores=held_out_scores(run, step))

    def read(layout: Layout, dtype: Any) -> Checkpoint:
        tuning = Tuning(
            **dict(recipe.lora), only=recipe.train.get("only", ()), new=tuple(stored.start.new),
            added_tokens=added_tokens(tokenizer()),
        )  # fmt: skip
        if not tuning.freezes_base:
            return read_trained(specs, layout, dtype)
        trained, held = read_trained(tuning.trained(specs), layout, jnp.float32), tuning.base_dtype
        base = functools.partial(read_base, run.store.fetched(run.path / "base"), specs, layout)
        if dtype == held or not is_quantizing(held):
            params = tuning.merged(trained.params, base(dtype, held))
        else:
            params = _placed(tuning.merged(trained.params, base(held)), specs, layout, dtype)
        edits = (*stored.start.edits, *(["train.only trains whole arrays"] if tuning.only else []))
        frozen = FrozenBase(functools.partial(base, held), layout, held)
        adapter = Adapter(flatten(trained.params), tuning.alpha, recipe.init or "", edits, frozen)
        return dataclasses.replace(trained, params=params, adapter=adapter if tuning.rank else None)

    def fingerprint() -> str:
        base = [run.path / "base"] if (run.path / "base").exists() else []
        return read_checkpoint(run, checkpoint, lambda folder: params_digest(folder, *base))

    def step() -> int | None:
        return read_checkpoint(run, checkpoint, lambda folder: int(folder.name)) if stored.text else None

    provenance = Provenance(
        task=stored.task, reward=recipe.reward, train=recipe.train, task_defaults=stored.task_defaults,
        columns=tuple(map(str, stored.columns or recipe.data.columns or ())),
        label_names=recipe.data.label_names,
        lineage=functools.partial(run_lineage, stored, run.read_data_plan()),
    )  # fmt: skip
    config = dataclasses.replace(recipe.model, visibility="custom") if stored.has_own_masks else recipe.model
    return StoredModel(config, tokenizer, read, fingerprint, parts, recipe.lora.base_dtype, provenance, step)


def _compare_parts(run: str, recorded: dict[str, str], code: dict[str, str], parts: Parts) -> None:
    for part, name in recorded.items():
        if part not in parts:
            raise UserError(
                f"{run} was trained with its own {part} ({name}), and loading never imports code. "
                f"Pass it as parts={{{part!r}: {_in_python(name)}}}, or --part {part}={name}."
            )
    for part, function in parts.items():
        if part not in recorded:
            logger.warning(f"{run} was trained with the built-in {part}, and is loaded with another.")
        elif code.get(f"parts.{part}") == code_fingerprint(function) and isinstance(function, tuple):
            continue  # A list may go by one name, or by those of its items.
        elif _in_python(recorded[part]) not in map(_in_python, names_of(function)):
            logger.warning(
                f"{run} was trained with {recorded[part]} as its {part}, not {names_of(function)[0]}."
            )
        elif code.get(f"parts.{part}", fingerprint := code_fingerprint(function)) != fingerprint:
            logger.warning(f"The code of {run}'s {part}, {recorded[part]}, is not what it was trained with.")


def _in_python(names: str) -> str:
    """Write parts' names without their modules, which differ between a notebook and a file."""
    each = [name.partition(":")[2].strip() or "None" for name in names.split(",")]
    return each[0] if len(each) == 1 else f"[{', '.join(each)}]"


def _in_memory(model: Model) -> StoredModel:
    specs = model_specs(model.config, model.parts)
    check_shapes(model.params, specs, "this model")

    held, made = held_as(model.params), provenance_of(model)

    def read(layout: Layout, dtype: Any) -> Checkpoint:
        return Checkpoint(_placed(model.params, specs, layout, dtype), model.task_params)

    return StoredModel(
        model.config, lambda: model.tokenizer, read, lambda: name_in_memory(model), model.parts,
        held if is_quantizing(held) else np.float32, Provenance(new=made.new, lineage=made.lineage),
    )  # fmt: skip


def _placed(params: Params, specs: Specs, layout: Layout, dtype: Any) -> Params:
    arrays = flatten(params)  # They are copied, because training overwrites its own.
    return unflatten(
        {
            path: put(layout, spec, jax.tree.map(np.array, arrays[path]), dtype)
            for path, spec in flatten(specs).items()
        }
    )


def name_in_memory(model: Model) -> str:
    """Return what a recipe calls a model that has no folder."""
    digest = hashlib.sha256()
    for array in jax.tree.leaves(model.params):
        digest.update(np.asarray(array).tobytes())
    return f"{IN_MEMORY} {digest.hexdigest()[:12]}>"


def load_model(
    name: str | os.PathLike | RunDirectory,
    *,
    checkpoint: str | int = "best",
    dtype: Any = None,
    parts: Parts | None = None,
    tensor: int | None = None,
    track: Track = iter,
    edit: Callable[[ModelConfig], tuple[ModelConfig, Sequence[str]]] = lambda config: (config, ()),
) -> Model:
    """`edit` gives the config that is wanted in place of the stored one, and the tokens to add."""
    _dtype_name(dtype)  # A wrong one is refused before any download.
    stored = open_model(name, checkpoint=checkpoint, parts=parts, track=track)
    name = name.name if isinstance(name, RunDirectory) else name
    config, tokens = edit(stored.config)
    stored = edited(stored, config, checked_parts(parts), tokens)
    for change in stored.provenance.edits:
        logger.warning(f"In {name}, {change}.")
    return loaded(stored, name, dtype, tensor)


def loaded(stored: StoredModel, name: str | os.PathLike, dtype: Any, tensor: int | None = None) -> Model:
    """Read a stored model onto the devices."""
    wanted, parts = _dtype_name(dtype), stored.parts
    if wanted == "auto" and is_quantizing(stored.dtype) and not current_target().is_cpu:
        wanted = dtype = jnp.dtype(stored.dtype).name  # Widened, such a base may not fit.
    # The kernel and precision that a run trained with belong to the machine it trained on.
    config = dataclasses.replace(
        stored.config, dtype="auto" if wanted in QUANTIZED else wanted, kernel="auto"
    )

    def read(config: ModelConfig) -> Checkpoint:
        storage = jnp.dtype(
            "float32" if dtype is None else wanted if wanted in QUANTIZED else compute_dtype(config)
        )
        check_parts(storage, checked_parts(parts))
        size = sum(
            spec.size * bytes_each(spec, storage) for spec in flatten(model_specs(config, parts)).values()
        )
        return stored.read(inference_layout(config, round(size), tensor), storage)

    tokenizer = stored.read_tokenizer()
    arrays = read(config := with_float16_if_faster(config))
    if config.dtype == "float16" and overflows(arrays.params, config, stored.parts):
        logger.warning(f"The activations of {name} overflow float16, so it computes in float32.")
        del arrays
        arrays = read(config := dataclasses.replace(config, dtype="float32"))
    folder = Path(name).expanduser()
    shown = folder.resolve().name if folder.is_dir() else os.fspath(name)  # Pages get shared.
    scores = {} if stored.provenance.edits else arrays.scores
    provenance = dataclasses.replace(stored.provenance, name=shown, adapter=arrays.adapter, scores=scores)
    weights = Weights(arrays.params, is_shared=False, provenance=provenance)
    return Model(weights, config, tokenizer, stored.parts, task_params=arrays.task_params)


def _dtype_name(dtype: Any) -> Any:
    wanted = "auto" if dtype is None else getattr(dtype, "__name__", str(dtype))
    if wanted not in ("auto", "float32", "bfloat16", "float16", *QUANTIZED):
        raise UserError(
            f"{argument('dtype')} must be auto, float32, bfloat16, float16, int8 or int4, not {wanted!r}."
        )
    return wanted


def inference_layout(config: ModelConfig, weight_bytes: int, tensor: int | None = None) -> Layout:
    """Choose one device if the weights fit on it, and otherwise the widest tensor parallelism."""
    target = current_target()
    devices = target.devices
    if tensor is not None:
        check_tensor(check_whole("tensor", tensor, 1), config, len(devices), argument("tensor"))
    if (tensor or 1) == 1 and weight_bytes < 0.9 * target.memory:
        return Layout.single(devices)
    if tensor and weight_bytes < 0.9 * tensor * target.memory_each(tensor) and jax.process_count() == 1:
        return Layout.over(devices[:tensor], tensor=tensor)
    if weight_bytes < 0.9 * len(devices) * target.memory_each(len(devices)):
        return Layout.over(devices, tensor=tensor or math.gcd(len(devices), config.key_heads), fsdp=True)
    raise UserError(
        f"This model's weights take {readable_bytes(weight_bytes)}, more memory than the devices here have. "
        f"With {argument('dtype')} int8 they take a quarter of what float32 does."
    )


def read_base(
    folder: Path, specs: Specs, layout: Layout, dtype: Any = jnp.float32, held: Any = None
) -> Params:
    """Return a run's frozen weights, which are stored once.

    `held` is their dtype on disk, if it is another.
    """
    try:
        verify(folder)
    except DamagedError as error:
        raise UserError(
            f"The base weights in {folder} are damaged ({error}). Restore them from a copy."
        ) from error
    if not is_quantizing(dtype if held is None else held):
        return _read_params(folder, specs, layout, dtype)
    shapes, half = stored_shapes(folder), ".adapter.0"  # What an earlier LoRA run learnt.
    ranks = {path.removesuffix(half): shape[-1] for path, shape in shapes.items() if path.endswith(half)}
    wanted = abstract_params(layout, specs, dtype, ranks)
    return from_dicts(read_arrays(folder, {"params": as_dicts(wanted)})["params"], wanted)


def _read_params(folder: Path, specs: Specs, layout: Layout, dtype: Any) -> Params:
    if not is_quantizing(dtype):
        return read_arrays(folder, {"params": layout.abstract(specs, dtype)})["params"]
    declared, arrays = flatten(specs), read_each(folder, layout.abstract(specs))
    return unflatten({path: put(layout, declared[path], array, dtype) for path, array in arrays})
