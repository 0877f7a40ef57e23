"""From a request to a draft of the run: the data, the task, and a recipe that is validated once."""

import dataclasses
import functools
import os
from collections.abc import Mapping

from flaxformer_lite.data import kinds
from flaxformer_lite.data.settings import Data
from flaxformer_lite.inference.editing import edited
from flaxformer_lite.inference.loading import loaded, open_model
from flaxformer_lite.inference.stored import StoredModel
from flaxformer_lite.layers.parameters import as_own
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.model.precision import held_dtype
from flaxformer_lite.model.presets import preset
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.model.storing import check_parts
from flaxformer_lite.recipes import checks, teachers
from flaxformer_lite.recipes.defaults import default_settings
from flaxformer_lite.recipes.request import Request, override
from flaxformer_lite.recipes.resuming import resumed_settings
from flaxformer_lite.recipes.run_data import RunData, new_data, resumed_data
from flaxformer_lite.recipes.schema import Recipe, make_recipe, model_settings, section
from flaxformer_lite.recipes.spec import Draft
from flaxformer_lite.storage.directory import RunConfig, RunDirectory, Start
from flaxformer_lite.tasks.choosing import Choice
from flaxformer_lite.tasks.combined import configured
from flaxformer_lite.tasks.distillation import TEACHER
from flaxformer_lite.tasks.facts import Architecture, Settings
from flaxformer_lite.tasks.task import START, Task, overrides
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from flaxformer_lite.training.costs import Frozen, Workload
from flaxformer_lite.training.lora import TOWER
from flaxformer_lite.training.network import TASK
from flaxformer_lite.training.tuning import Tuning


def resolve(request: Request, run: RunDirectory | None = None, *, read_data: bool = True) -> Draft:
    """Read and check a request, the cheapest things first. Nothing is tokenized, or written into `run`."""
    stored, changes = run.read_config() if run and run.has_trained else None, dict[str, str]()
    if run and stored:
        given, changes = resumed_settings(request, stored, run)
    else:
        given = override(override(request.kept_defaults, request.task_defaults), request.settings)
    choice = Choice(
        name=None if request.task or stored else given.get("task"),
        own=request.task,
        rewards=request.rewards(given.get("reward")),
        has_teacher=bool(given.get("teacher")),
        began_with=stored.source_tasks if stored else (),
    )
    has_start = given.get("init") and not stored
    start_from = open_model(request.model or given["init"], parts=request.parts) if has_start else None
    teacher = teachers.open_teacher(request, given)

    tokenizer = start_from.read_tokenizer if start_from else None
    load = functools.partial(loaded, start_from, given["init"], "auto") if start_from else None
    choice = dataclasses.replace(
        choice, model=_architecture(given, start_from, teacher), read_tokenizer=tokenizer, load_model=load
    )
    data, files = RunData(), section(Data, given)
    labels = given["model.labels"] if stored else ()
    wanted = dataclasses.replace(choice.wanted(), whole_passes=bool(given.get("train.epochs")), labels=labels)
    if read_data:
        data = (
            resumed_data(request, files, wanted, run, stored)
            if run and stored
            else new_data(request, files, wanted)
        )
    task = choice.task_for(data.training, kinds.PAIRS if files.source else None)

    if run and start_from:
        checks.check_changes(request.settings, start_from.config)
    defaults = {} if stored else default_settings(request, given, task, data.training, start_from, teacher)
    names = {key: _lasting_name(given.get(key)) for key in ("init", "teacher")}
    recipe = make_recipe(
        override(defaults, given) | names | {"task": given["task"] if request.task else task.name}
    )
    if recipe.lora.dtype == "auto":
        held = held_dtype(recipe.model) if recipe.lora.rank else "float32"
        recipe = recipe.model_copy(update={"lora": recipe.lora.model_copy(update={"dtype": held})})
    if start_from and recipe.model.vision_layers and not (recipe.lora.rank or recipe.train.only):
        only = tuple(name for name in model_specs(recipe.model, request.parts) if f"{name}." != TOWER)
        recipe = recipe.model_copy(update={"train": recipe.train.model_copy(update={"only": only})})
    task = configured(task, recipe.train.task_settings)
    if run:
        checks.check_training(recipe, task, data.training)

    frozen = {name: None if model == START else open_model(model) for name, model in task.frozen().items()}
    frozen |= {TEACHER: teacher} if teacher else {}
    start = stored.start if stored else Start()
    if start_from:
        start_from, start = _edited(start_from, recipe, task, request.parts, is_real=run is not None)
        recipe = recipe.model_copy(update={"model": start_from.config})
    if run and teacher:
        start = start.model_copy(update={"teacher_step": teacher.step()})
    tuning = Tuning(**dict(recipe.lora), only=recipe.train.only, new=start.new)
    workload = workload_of(recipe, request.parts, task, frozen, tuning, stored)
    return Draft(
        request, run, stored, changes, recipe, frozenset(given), data, task, frozen, start_from, start,
        tuning, workload,
    )  # fmt: skip


def workload_of(
    recipe: Recipe, parts: Parts, task: Task, frozen: Mapping[str, StoredModel | None], tuning: Tuning,
    stored: RunConfig | None,
) -> Workload:  # fmt: skip
    check_parts(tuning.base_dtype, parts)
    specs = model_specs(config := recipe.model, parts)
    specs, own = stored.as_begun(specs) if stored else specs, as_own(task.specs(config.resolved()))
    return Workload(
        config,
        specs,
        tuning.trained(specs) | ({TASK: own} if own else {}),
        parts=parts,
        keeps_base=tuning.freezes_base or None in frozen.values(),
        base_dtype=tuning.base_dtype,
        frozen={name: Frozen(x.config, x.parts, x.dtype) if x else None for name, x in frozen.items()},
        muon=recipe.optimizer.kind == "muon" and not recipe.optimizer.function,
        loss_chunk=recipe.train.loss_chunk,
        passes=task.passes * (2 if recipe.train.consistency else 1),
        has_adapters=bool(tuning.rank),
        has_usual_loss=not (overrides(task, "loss") or recipe.train.loss or config.logit_cap),
    )


def _architecture(given: Settings, start: StoredModel | None, teacher: StoredModel | None) -> Architecture:
    config = start.config if start else given.get("preset") and preset(given["preset"])
    # Whether pairs train a translator follows from the teacher, unless the student says otherwise.
    known: Settings = {"model.encoder_layers": teacher.config.encoder_layers} if teacher else {}
    known |= (model_settings(config) if config else {}) | given
    return Architecture(*(known.get(f"model.{field}") for field in Architecture._fields))


def _edited(
    start: StoredModel, recipe: Recipe, task: Task, parts: Parts, *, is_real: bool
) -> tuple[StoredModel, Start]:
    """Give the starting model the recipe's changes, and any tokens that the task needs."""
    added = recipe.tokenizer.add
    # The tokenizer is read only for a task that has special tokens.
    lacking = task.special_tokens(ByteTokenizer()) and task.special_tokens(start.read_tokenizer())
    tokens = (*added, *(token for token in lacking if token not in added))
    start = edited(start, recipe.model, parts, tokens, recipe.train.seed)
    step, made = start.step() if is_real else None, start.provenance
    lineage = made.lineage() if is_real else None
    return start, Start(step=step, edits=made.edits, new=made.new, tokens=tokens, lineage=lineage)


def _lasting_name(init: str | None) -> str | None:
    """Name a folder by its whole path, so that an export finds it from anywhere."""
    return os.path.abspath(path) if init and os.path.isdir(path := os.path.expanduser(init)) else init
