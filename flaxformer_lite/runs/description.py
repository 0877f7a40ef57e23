"""Sizing up a model, preset or recipe before anything is allocated."""

import dataclasses
import os
from typing import Any

from flaxformer_lite.errors import UserError
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.model.presets import PRESETS
from flaxformer_lite.model.specs import count_parameters, model_specs
from flaxformer_lite.pretrained.writing import nearest_family
from flaxformer_lite.runs.costs import cache_bytes, flops_per_token, training_memory
from flaxformer_lite.runs.dataset import read_splits
from flaxformer_lite.runs.defaults import fine_tuning_defaults, fitted_defaults, is_translator
from flaxformer_lite.runs.directory import RunDirectory
from flaxformer_lite.runs.loading import open_model
from flaxformer_lite.runs.recipe import Data, Settings, make_recipe, model_settings, section
from flaxformer_lite.runs.request import Location, Overrides, make_request, override
from flaxformer_lite.text.downloads import is_address
from flaxformer_lite.text.tokenizers import ByteTokenizer


def describe(
    name: Location, *, devices: int = 1, overrides: Overrides | None = None, parts: Parts | None = None
) -> dict[str, Any]:
    """`parameters`, `flops_per_token`, bytes of `memory` on each device, and how the model can be exported.

    `name` is a model, a preset or a recipe. On several `devices` the state is taken to be sharded
    (fsdp), unless the recipe says pmap.
    """
    if devices < 1:
        raise UserError(f"The number of devices must be at least 1, not {devices}.")
    name = os.fspath(name)
    is_recipe = name.lower().endswith(".toml") or (name in PRESETS and not os.path.isdir(name))
    request = make_request(name if is_recipe else {"init": name}, overrides, parts)
    given = request.settings
    if not is_recipe and (run := RunDirectory(name)).is_run:
        defaults = run.read_config().recipe.settings()
        del given["init"]
    elif given.get("init"):
        config = open_model(given["init"], parts=request.parts).config
        defaults = model_settings(config) | fine_tuning_defaults(given, config.context)
    else:
        defaults = _from_scratch(given)
    recipe = make_recipe(override(defaults, given))

    config, train, specs = recipe.model, recipe.train, model_specs(recipe.model, request.parts)
    length = train.sequence_length or config.context
    batch_size = train.batch_size or max(1, round(train.batch_tokens / length))
    rows = -(-batch_size // (devices * (train.microbatches or 1)))
    shards = 1 if recipe.parallel.strategy in ("single", "pmap") else devices
    memory = training_memory(recipe, specs, rows=rows, length=length, shards=shards)
    family, changes = nearest_family(config)
    changes += [f"no parts.{part}" for part in recipe.parts]
    return {
        "parameters": count_parameters(specs),
        "flops_per_token": flops_per_token(config, specs, length),
        "devices": devices,
        "rows_per_device": rows,
        "sequence_length": length,
        "memory": dataclasses.asdict(memory) | {"training": memory.total, "cache": cache_bytes(config)},
        "export": {"family": family.name, "needs": changes},
        "config": dataclasses.asdict(config),
    }


def _from_scratch(given: Settings) -> Settings:
    """The defaults for the recipe's text if it is on this machine, and for a megabyte otherwise."""
    data = section(Data, given)
    files = [path for path in (*data.train, data.source, data.target) if path]
    size, translator = 1_000_000, bool(given.get("model.encoder_layers", data.source))
    if files and not any(map(is_address, files)) and all(map(os.path.exists, files)):
        text, _ = read_splits(data.model_copy(update=dict(valid=(), valid_source=None, valid_target=None)))
        size, translator = text.size, is_translator(given, text)
    defaults = fitted_defaults(given, size=size, translator=translator)
    if given.get("tokenizer.kind") == "bytes":
        defaults["model.vocab_size"] = ByteTokenizer.size
    elif given.get("tokenizer.vocab_size"):
        defaults["model.vocab_size"] = given["tokenizer.vocab_size"]
    return defaults
