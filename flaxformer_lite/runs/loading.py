"""Opening a model, wherever it is kept: a run directory, a Hugging Face folder, or the hub."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.parameters import Params, Specs
from flaxformer_lite.model.block import compute_dtype
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import Parts, checked_parts
from flaxformer_lite.model.specs import count_parameters, model_specs
from flaxformer_lite.pretrained.reading import Pretrained, Track
from flaxformer_lite.runs.checkpoints import read_checkpoint
from flaxformer_lite.runs.directory import RunDirectory
from flaxformer_lite.runs.model import Model
from flaxformer_lite.runs.placement import inference_layout
from flaxformer_lite.runs.snapshot import DamagedError, read_arrays, verify
from flaxformer_lite.text.tokenizers import Tokenizer
from flaxformer_lite.training.devices import Single
from flaxformer_lite.training.lora import adapter_specs, merge_adapters


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A model whose config is known, and whose tokenizer and weights are read on request."""

    config: ModelConfig
    read_tokenizer: Callable[[], Tokenizer]
    read_params: Callable[[Single, Any], Params]
    """Takes the layout and the dtype."""


def open_model(
    name: str | os.PathLike,
    *,
    checkpoint: str | int = "best",
    parts: Parts | None = None,
    track: Track = iter,
) -> StoredModel:
    run, parts = RunDirectory(name), checked_parts(parts)
    if not run.is_run:
        if checkpoint != "best":
            raise UserError(f"{name} is not a run directory, so it has no checkpoints to choose from.")
        source = Pretrained(os.fspath(name))
        return StoredModel(
            source.config,
            source.read_tokenizer,
            lambda layout, dtype: source.read_params(layout.put, dtype, track),
        )

    stored = run.read_config()
    recipe = stored.recipe
    if missing := [part for part in recipe.parts if part not in parts]:
        raise UserError(
            f"{name} was trained with its own {missing[0]} ({recipe.parts[missing[0]]}), and loading never "
            f"imports code. Pass it as parts={{{missing[0]!r}: function}}, "
            f"or --part {missing[0]}=MODULE:FUNCTION."
        )
    specs = model_specs(recipe.model, parts)

    def read_params(layout: Single, dtype: Any) -> Params:
        trained = adapter_specs(specs, recipe.lora.rank) if recipe.lora.rank else specs
        params = read_checkpoint(run, checkpoint, lambda folder: _read_params(folder, trained, layout, dtype))
        if not recipe.lora.rank:
            return params
        return merge_adapters(read_base(run.path / "base", specs, layout, dtype), params, recipe.lora.alpha)

    return StoredModel(recipe.model, lambda: run.read_tokenizer(stored), read_params)


def load_model(
    name: str | os.PathLike,
    *,
    checkpoint: str | int = "best",
    dtype: Any = None,
    parts: Parts | None = None,
    track: Track = iter,
) -> Model:
    stored = open_model(name, checkpoint=checkpoint, parts=parts, track=track)
    wanted: Any = "auto" if dtype is None else getattr(dtype, "__name__", str(dtype))
    # The kernel and precision that a run trained with belong to the machine it trained on.
    config = dataclasses.replace(stored.config, dtype=wanted, kernel="auto")
    storage = jnp.dtype(jnp.float32 if dtype is None else compute_dtype(config))
    layout = inference_layout(count_parameters(model_specs(config, parts)) * storage.itemsize)
    tokenizer = stored.read_tokenizer()
    return Model(stored.read_params(layout, storage), config, tokenizer, checked_parts(parts))


def abstract_params(specs: Specs, layout: Single, dtype: Any = jnp.float32) -> Params:
    return jax.tree.map(
        lambda spec: jax.ShapeDtypeStruct(spec.shape, dtype, sharding=layout.sharding(spec)), specs
    )


def read_base(folder: Path, specs: Specs, layout: Single, dtype: Any = jnp.float32) -> Params:
    """The frozen weights of a LoRA run, which are stored once."""
    try:
        verify(folder)
    except DamagedError as error:
        raise UserError(
            f"The base weights in {folder} are damaged ({error}). Restore them from a copy."
        ) from error
    return _read_params(folder, specs, layout, dtype)


def _read_params(folder: Path, specs: Specs, layout: Single, dtype: Any) -> Params:
    return read_arrays(folder, {"params": abstract_params(specs, layout, dtype)})["params"]
