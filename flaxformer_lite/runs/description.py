"""Sizing up a model, preset or recipe before anything is allocated, or rented."""

import dataclasses
import logging
import os
import re
from typing import Any

import jax

from flaxformer_lite.data.settings import Data
from flaxformer_lite.errors import UserError, argument, check_whole, is_out_of_memory
from flaxformer_lite.hardware.compilers import described_target, rates_of
from flaxformer_lite.hardware.layout import Layout
from flaxformer_lite.hardware.process import Parallel
from flaxformer_lite.hardware.target import current_target, targeting
from flaxformer_lite.hardware.traffic import traffic_of
from flaxformer_lite.layers.parameters import flatten
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.model.precision import compute_dtype
from flaxformer_lite.model.presets import PRESETS
from flaxformer_lite.model.specs import active_size, count_parameters, model_specs
from flaxformer_lite.pretrained.writing import nearest_family
from flaxformer_lite.recipes.completing import complete
from flaxformer_lite.recipes.request import Location, Overrides, Request, make_request, override
from flaxformer_lite.recipes.resolving import resolve
from flaxformer_lite.recipes.schema import FUNCTION_KEYS, make_recipe, section
from flaxformer_lite.recipes.spec import RunSpec
from flaxformer_lite.runs.plan import Plan, plan_draft
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.tasks import TASKS
from flaxformer_lite.training.costs import Workload, cache_bytes, check_tensor, training_kernel

logger = logging.getLogger(__name__)


def describe(
    name: Location,
    *,
    devices: int = 1,
    overrides: Overrides | None = None,
    parts: Parts | None = None,
    on: str | None = None,
) -> dict[str, Any]:
    """`parameters`, `flops_per_token`, bytes of `memory` on each device, and how the model can be exported.

    `name` is a model, a preset or a recipe. On several `devices` the state is taken to be sharded (fsdp),
    unless the recipe says pmap. With `on`, such as "v5e-8" or "h100", the training step is compiled for that
    hardware, which need not be here, and `compiled` holds what the compiler made of it.
    """
    check_whole("devices", devices, 1)
    request = _request(os.fspath(name), overrides, parts)
    parallel, data = section(Parallel, request.settings), section(Data, request.settings)
    is_here = bool(
        data.function or (data.paths and all(os.path.exists(os.path.expanduser(p)) for p in data.paths))
    )
    if on is None:
        spec = complete(
            resolve(request, read_data=is_here), max(1, devices // parallel.tensor), tokenize=False
        )
        check_tensor(parallel.tensor, spec.recipe.model, devices, "parallel.tensor")
        if devices == len(current_target().devices) == 1 and not current_target().is_cpu:
            plan = Plan(spec)  # An accelerator with room holds all the logits, and one without recomputes.
            return _counts(spec, plan.workload, plan.strategy.layout, 1, plan.microbatches)
        layout = Layout.over(
            devices, tensor=parallel.tensor, fsdp=parallel.strategy not in ("single", "pmap")
        )
        return _counts(
            spec, spec.workload, layout, devices, layout.row_shards * (spec.recipe.train.microbatches or 1)
        )

    with targeting(target := described_target(on)):
        if devices not in (1, len(target.devices)):
            raise UserError(f"{on} has {len(target.devices)} device(s), so leave out {argument('devices')}.")
        if data.paths and not is_here:
            logger.warning("The recipe's data is not on this machine, so the step is compiled for full rows.")
        plan = plan_draft(resolve(request, read_data=is_here))
        strategy = plan.strategy
        counts = _counts(
            plan.spec,
            plan.workload,
            strategy.layout,
            len(strategy.devices),
            strategy.row_shards * plan.microbatches,
        )
        return counts | {"compiled": _compiled(plan, on)}


def _request(name: str, overrides: Overrides | None, parts: Parts | None) -> Request:
    if name.lower().endswith(".toml") or (name in PRESETS and not os.path.isdir(name)):
        return make_request(name, overrides, parts)
    if not (run := RunDirectory(name)).is_run:
        return make_request({"init": name}, overrides, parts)
    # A run is described by its own settings. Its data and the model it started from may be long gone.
    request, stored = make_request(None, overrides, parts), make_recipe(run.read_config().settings).settings()
    missing = [
        key
        for key, name in stored.items()
        if key.startswith("parts.") and name and key not in request.functions
    ]
    if missing:
        known, plain = run.read_config().parameters, model_specs(make_recipe(stored).model, request.parts)
        if "parts.stack" in missing or known not in (None, count_parameters(plain)):
            given = " ".join(f"--part {key.removeprefix('parts.')}={stored[key]}" for key in missing)
            raise UserError(
                f"The sizes of {run.name} depend on parts of its own. Pass them as parts=, or {given}."
            )
    dropped = (
        "data.",
        "init",
        "preset",
        "tokenizer.path",
        "train.flops",
        *(key for key in FUNCTION_KEYS if not key.startswith("parts.")),
    )
    own = {key: value for key, value in stored.items() if not key.startswith(dropped)}
    own["task"] = name if (name := run.read_config().task or "") in TASKS else None
    if stored["reward"]:  # Any reward costs the devices the same.
        own |= {"reward": "answer", "train.reward_weights": []}
    if stored["teacher"] and not os.path.isdir(stored["teacher"]):
        logger.warning(f"The teacher, {stored['teacher']}, is not a folder here, so it is not counted.")
        own |= {
            "teacher": None,
            "task": None if name in TASKS and "teacher" in TASKS[name].needs else own["task"],
        }
    return dataclasses.replace(request, settings=override(own, request.settings))


def _counts(spec: RunSpec, workload: Workload, layout: Layout, devices: int, pieces: int) -> dict[str, Any]:
    recipe, length = spec.recipe, spec.train_rows.length
    config, rows = recipe.model, -(-(recipe.train.batch_size or 1) // pieces)
    memory = workload.memory(layout, rows=rows, length=length, packed=spec.train_rows.packed)
    family, changes = nearest_family(config)
    return {
        "parameters": count_parameters(workload.specs),
        "active_parameters": sum(active_size(config, param) for param in flatten(workload.specs).values()),
        "flops_per_token": workload.flops_per_token(length),
        "devices": devices,
        "rows_per_device": rows,
        "sequence_length": length,
        "memory": dataclasses.asdict(memory)
        | {"training": memory.total, "cache": cache_bytes(config, workload.parts)},
        "export": {"family": family.name, "needs": changes + [f"no parts.{part}" for part in recipe.parts]},
        "config": dataclasses.asdict(config),
    }


def _compiled(plan: Plan, on: str) -> dict[str, Any]:
    target, config, rows = current_target(), plan.objective.config, plan.spec.train_rows
    logger.info(
        f"Compiling the training step for {len(plan.strategy.devices)} × {target.kind}. "
        "This can take minutes."
    )
    needed, fits = compiled_bytes(lowered := plan.lower())
    speed = {}
    if rates := rates_of(target):
        moved, seconds = traffic_of(lowered.compile().as_text(), rates)
        speed = dict(bytes_moved=moved, most_tokens_per_second=round(plan.batch_size * rows.length / seconds))
    return {
        "device": on,
        "kernel": "own"
        if plan.spec.workload.own_attention
        else training_kernel(config, rows.length, packed=rows.packed),
        "dtype": compute_dtype(config).name,
        "strategy": plan.strategy.name,
        "microbatches": plan.microbatches,
        "remat": config.remat,
        "bytes_per_device": needed,
        "bytes_available": target.memory,
        "fits": fits,
    } | speed


def compiled_bytes(lowered: Any) -> tuple[int, bool]:
    """Compile, and return the bytes needed on each device, and whether the target has them."""
    try:
        memory = lowered.compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        # The TPU's compiler refuses a program that is too large, and gives its size only in the message.
        sizes = re.findall(r"([\d.]+)([MGT])", str(error)[:400])
        if not (is_out_of_memory(error) and sizes and "hbm" in str(error)[:400].lower()):
            raise UserError(
                f"The step does not compile for this device: {str(error).splitlines()[0][:300]}"
            ) from error
        return max(round(float(size) * 1024 ** (2 + "MGT".index(unit))) for size, unit in sizes), False
    needed = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    needed += memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
    # A TPU's scratch memory may overlap the outputs, and its compiler has just found room for all of it.
    return needed, current_target().platform == "tpu" or needed <= current_target().memory
