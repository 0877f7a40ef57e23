"""From a request to the full recipe: first the data, then the task, the model and the schedule."""

import dataclasses
import logging
import os
from collections.abc import Callable, Sequence

from flaxformer_lite.data.batches import Rows, Windows
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.mixture import Mixture
from flaxformer_lite.data.prompts import PromptReader
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.streams.texts import STREAMED
from flaxformer_lite.data.text import Text
from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.process import Parallel
from flaxformer_lite.inference.editing import edited
from flaxformer_lite.inference.loading import open_model
from flaxformer_lite.inference.stored import StoredModel
from flaxformer_lite.layers.parameters import as_own, flatten
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.presets import preset
from flaxformer_lite.model.specs import count_parameters, model_specs
from flaxformer_lite.model.storing import check_parts
from flaxformer_lite.recipes import checks, teachers
from flaxformer_lite.recipes.defaults import (
    execution_defaults,
    fitted_batch,
    fitted_defaults,
    fitted_length,
    fitted_optimizer,
    tuning_defaults,
)
from flaxformer_lite.recipes.idle_keys import check_keys_take_effect
from flaxformer_lite.recipes.request import Request, override, parse_overrides
from flaxformer_lite.recipes.resuming import another_run, resumed_settings
from flaxformer_lite.recipes.schema import Recipe, TokenizerSettings, Train, model_settings, section
from flaxformer_lite.recipes.stages import DataStage, ModelStage, Origin, Resolved, Schedule, TaskStage
from flaxformer_lite.recipes.tokenizers import check_ids_have_a_tokenizer, named_tokenizer, new_tokenizer
from flaxformer_lite.storage.directory import FORMAT, RunDirectory, Start
from flaxformer_lite.storage.migrations import specs_as_begun
from flaxformer_lite.tasks import task_for, task_named
from flaxformer_lite.tasks.data_task import BuiltIn, DataTask, RowShape
from flaxformer_lite.tasks.distillation import TEACHER, Distillation, Taught
from flaxformer_lite.tasks.own_batches import Batches
from flaxformer_lite.tasks.own_records import OwnRecords
from flaxformer_lite.tasks.policy_gradient import PolicyGradient
from flaxformer_lite.tasks.task import START
from flaxformer_lite.tokenizing.adding import added_tokens, with_tokens
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from flaxformer_lite.tokenizing.tokenizer import Tokenizer
from flaxformer_lite.training.costs import Frozen, Workload
from flaxformer_lite.training.lora import Lora
from flaxformer_lite.training.network import TASK
from flaxformer_lite.training.optimizers import OptimizerConfig
from flaxformer_lite.training.tuning import Tuning

logger = logging.getLogger(__name__)

ASSUMED_BYTES = 1_000_000


def resolve(
    request: Request,
    row_shards: Callable[[Workload], int],
    *,
    run: RunDirectory | None = None,
    read_data: bool = True,
    tokenize: bool = True,
) -> Resolved:
    """Reads, checks and tokenizes, cheapest first, and writes nothing into `run`.

    `row_shards` says how many devices will share a batch, and may refuse a model that is too large.
    Without a `run`, the recipe is only being sized up, and need not be one that could train.
    """
    origin = _origin(request, run)
    data = _data(origin) if read_data else DataStage(section(Data, origin.asked), [])
    task = _task(origin, data)
    model = _model(origin, data, task, row_shards, tokenize=tokenize)
    schedule = _schedule(origin, data, task, model)
    recipe = Recipe(
        preset=origin.asked.get("preset"),
        init=_lasting_name(origin.asked.get("init")),
        task=task.name,
        reward=origin.asked.get("reward"),
        teacher=_lasting_name(origin.asked.get("teacher")),
        data=data.settings,
        tokenizer=model.tokenizer_settings,
        model=model.config,
        parts={key.removeprefix("parts."): x for key, x in origin.asked.items() if key.startswith("parts.")},
        train=schedule.train,
        optimizer=schedule.optimizer,
        lora=section(Lora, task.settings),
        parallel=section(Parallel, origin.asked),
    )
    resolved = Resolved(
        recipe, request, task.task, task.readers[0], task.frozen, model.workload, model.tokenizer, data,
        schedule.rows, schedule.validation, model.tuning, model.start_from, model.start, origin.stored,
        origin.began_in_format,
    )  # fmt: skip
    if run:
        check_keys_take_effect(resolved, origin)
    return resolved


def _lasting_name(init: str | None) -> str | None:
    """A folder by its whole path, so that an export finds it from anywhere."""
    return os.path.abspath(path) if init and os.path.isdir(path := os.path.expanduser(init)) else init


def _origin(request: Request, run: RunDirectory | None) -> Origin:
    asked, stored, start_from = request.settings, run.read_config() if run and run.has_trained else None, None
    if run and stored:
        asked = resumed_settings(request, stored, run)
    elif asked.get("init"):
        start_from = open_model(request.model or asked["init"], parts=request.parts)
    config = start_from.config if start_from else asked.get("preset") and preset(asked["preset"])
    own_defaults = parse_overrides(request.task.defaults) if request.task else {}
    shape = (model_settings(config) if config else {}) | own_defaults | asked
    checks.check_guidance(asked, request.task)
    reader: DataTask | None = None
    if asked.get("reward"):
        reader = PolicyGradient(request.rewards(asked["reward"]))
    elif request.task and request.task.fields:
        reader = OwnRecords(request.task)
    elif name := stored.task if stored else not request.task and asked.get("task"):
        reader = task_named(name)
    began, teacher = stored.began_in_format if stored else FORMAT, teachers.open_teacher(request, asked)
    if teacher:  # Whether pairs train a translator follows from it, unless the student says otherwise.
        shape = {"model.encoder_layers": teacher.config.encoder_layers} | shape
    return Origin(request, run, stored, start_from, began, asked, shape, reader, teacher)


def _data(origin: Origin) -> DataStage:
    request, settings = origin.request, section(Data, origin.shape)
    if settings.function or settings.valid_function:
        data = DataStage(settings, [_batch_functions(request, settings)])
    else:
        labels = origin.shape.get("model.layers") == 0
        if origin.reader and origin.began_in_format > 2:
            labels = origin.reader.reads_labels
        fields = tuple(request.task.fields if request.task else ())
        guessing = PromptReader(is_optional=True) if origin.teacher else None
        reader = origin.reader.data_reader if origin.reader else guessing
        streamed = origin.stored and [
            each.startswith(STREAMED) for each in origin.stored.text["training"].split()
        ]
        dataset = Dataset(
            settings, request.records, labels, fields, origin.began_in_format, reader, streamed or None,
            is_counted=bool(origin.shape.get("train.epochs")),
        )  # fmt: skip
        data = DataStage(settings, dataset.splits())
    for side, (name, fingerprint) in enumerate(data.fingerprints.items()):
        if origin.run and origin.stored and fingerprint != origin.stored.text.get(name):
            raise another_run(origin.run, f"its {name} text is not the text in {data.splits[0][side].name}")
    return data


def _batch_functions(request: Request, data: Data) -> tuple[Text, Text]:
    if data.paths or not data.function:
        raise UserError(
            "Batches from a function cannot be combined with files. "
            "Use functions for training and validation."
        )

    def batches(key: str) -> Batches:
        name, function = getattr(data, key), request.functions[f"data.{key}"]
        return Batches(name, (), "", function, has_own_fields=request.task is not None)

    train, valid = batches("function").split()
    return train, batches("valid_function") if data.valid_function else valid


def _task(origin: Origin, data: DataStage) -> TaskStage:
    request, named, given = origin.request, origin.reader, origin.asked
    if named and data.texts:
        named.check_reads(data.texts[0])
    readers = [
        named
        if named
        and isinstance(text, named.reads)
        and (i == 0 or not (origin.stored and named.predicts_tokens))
        else task_for(text, origin.shape)
        for i, text in enumerate(data.texts)
    ] or [named or task_for(None, origin.shape)]

    if origin.run and data.texts and not (named or origin.stored):
        checks.check_labels_are_meant(readers[0], data.texts[0], origin.shape)

    settings = given
    if not origin.stored:
        reader, start = readers[0], origin.start_from.config if origin.start_from else None
        given = override(parse_overrides(request.task.defaults) if request.task else {}, given)
        size = sum(text.size for text in data.texts) or ASSUMED_BYTES
        defaults = (
            tuning_defaults(given, reader, start)
            if start
            else fitted_defaults(given, reader, size, request.defaults_of_format)
        )
        if origin.teacher:
            defaults = teachers.within_context(defaults, given, origin.teacher.config, is_new=not start)
        defaults |= execution_defaults(defaults | given, request.parts)
        settings = override(defaults | reader.settings_from_data(data.texts, start, given), given)
    task = request.task or _built_in(readers[0], origin.teacher).configured(section(Train, settings))
    if isinstance(task, DataTask):  # Its settings may shape its rows, and it may keep what it reads.
        readers = [task if type(reader) is type(task) else reader for reader in readers]
    frozen = {name: None if model == START else open_model(model) for name, model in task.frozen().items()}
    frozen |= {TEACHER: origin.teacher} if origin.teacher else {}
    return TaskStage(given["task"] if request.task else readers[0].name, task, readers, frozen, settings)


def _built_in(reader: DataTask, teacher: StoredModel | None) -> BuiltIn:
    if teacher is None or isinstance(reader, Taught):
        return reader
    if not reader.predicts_tokens:
        raise UserError(f"A teacher helps to predict tokens, and this data is for the task {reader.name}.")
    return Distillation()


def _model(
    origin: Origin, data: DataStage, task: TaskStage, row_shards: Callable[[Workload], int], *, tokenize: bool
) -> ModelStage:
    given, settings = origin.request.settings, task.settings
    if origin.run and origin.start_from:
        checks.check_changes(given, origin.start_from.config)
    config, lora, tokenizing = (
        section(ModelConfig, settings),
        section(Lora, settings),
        section(TokenizerSettings, settings),
    )
    if origin.run:
        checks.check_data(config, task.readers, data.texts)
        checks.check_training(
            task.name, task.task, config, section(Train, settings), lora, has_init=bool(settings.get("init"))
        )
    start_from, start = origin.start_from, origin.stored.start if origin.stored else Start()
    train = section(Train, settings)
    if start_from:
        tokens = (*tokenizing.add, *_lacking(task, start_from, tokenizing.add))
        start_from = edited(start_from, config, origin.request.parts, tokens, train.seed)
        step = start_from.step() if origin.run else None
        config, start = (
            start_from.config,
            Start(step=step, edits=start_from.provenance.edits, new=start_from.provenance.new, tokens=tokens),
        )
    if origin.run and origin.teacher:
        start = start.model_copy(update={"teacher_step": origin.teacher.step()})
    tuning = Tuning(**dict(lora), only=train.only, new=start.new)
    shards = row_shards(_workload(origin, task, config, tuning))

    tokenizer = None
    if data.splits and tokenize:
        tokenizer = _tokenizer(origin, start_from, data, task, tokenizing, config.vocab_size)
        tuning = tuning.model_copy(update={"added_tokens": added_tokens(tokenizer)})
    if not (origin.stored or origin.start_from or given.get("model.vocab_size")):
        # Before there is a tokenizer, the most that it could have.
        known = tokenizer or (ByteTokenizer() if tokenizing.kind == "bytes" else None)
        size = known.size if known else given.get("tokenizer.vocab_size") or config.vocab_size
        size = origin.teacher.config.vocab_size if origin.teacher and not known else size
        config = dataclasses.replace(config, vocab_size=size)
    if tokenizer and tokenizer.size > config.vocab_size:
        raise UserError(
            f"model.vocab_size is {config.vocab_size}, but the tokenizer has {tokenizer.size} tokens."
        )
    workload = _workload(origin, task, config, tuning)
    if origin.run and (idle := [path for path in start.new if path not in flatten(workload.trained)]):
        logger.warning(
            f"{len(idle):,} new array(s), such as {idle[0]}, are not in train.only, and stay untrained."
        )
    return ModelStage(config, tokenizing, tokenizer, tuning, workload, shards, start_from, start)


def _lacking(task: TaskStage, start: StoredModel, added: Sequence[str]) -> list[str]:
    """The tokenizer is read only for a task that has special tokens."""
    reader = task.readers[0]
    wanted = reader.special_tokens(ByteTokenizer()) and reader.special_tokens(start.read_tokenizer())
    return [token for token in wanted if token not in added]


def _tokenizer(
    origin: Origin,
    start_from: StoredModel | None,
    data: DataStage,
    task: TaskStage,
    settings: TokenizerSettings,
    size: int,
) -> Tokenizer:
    if origin.run and origin.stored:
        tokenizer, path = (
            origin.run.read_tokenizer(origin.stored),
            origin.request.settings.get("tokenizer.path"),
        )
        if path == origin.stored.settings.get("tokenizer.path") and tokenizer.kind == "huggingface":
            path = None  # The run has its own copy, so the hub is not asked again.
        given = path and with_tokens(named_tokenizer(path), settings.add)
        given = given and with_tokens(given, task.readers[0].special_tokens(given))
        if given and any(
            given.files.get(n) != tokenizer.files.get(n) for n in ("tokenizer.model", "tokenizer.json")
        ):
            raise another_run(origin.run, f"its tokenizer is not {path}")
    elif start_from:
        tokenizer = start_from.read_tokenizer()
    elif origin.teacher and settings.kind == "sentencepiece" and not settings.path:
        tokenizer = with_tokens(origin.teacher.read_tokenizer(), settings.add)
    else:
        check_ids_have_a_tokenizer(origin.asked, data.texts)
        tokenizer = with_tokens(new_tokenizer(settings, size, data.texts), settings.add)
        tokenizer = with_tokens(tokenizer, task.readers[0].special_tokens(tokenizer))
    if origin.teacher and isinstance(task.task, Taught):
        teachers.check_vocabularies(tokenizer, origin.teacher.read_tokenizer())
        task.task.tokens = tokenizer.size
    for reader in task.readers:
        tokenizer = reader.prepare_tokenizer(tokenizer)
    return tokenizer


def _workload(origin: Origin, task: TaskStage, config: ModelConfig, tuning: Tuning) -> Workload:
    parts, train = origin.request.parts, section(Train, task.settings)
    optimizer = section(OptimizerConfig, task.settings)
    check_parts(tuning.base_dtype, parts)
    specs = specs_as_begun(model_specs(config, parts), origin.began_in_format)
    own = as_own(task.task.specs(config.resolved()))
    return Workload(
        config,
        specs,
        tuning.trained(specs) | ({TASK: own} if own else {}),
        parts=parts,
        keeps_base=tuning.freezes_base or None in task.frozen.values(),
        base_dtype=tuning.base_dtype,
        frozen={
            name: Frozen(model.config, model.parts, model.dtype) if model else None
            for name, model in task.frozen.items()
        },
        muon=optimizer.kind == "muon" and not optimizer.function,
        loss_chunk=train.loss_chunk,
        passes=task.task.passes * (2 if train.consistency else 1),
    )


def _schedule(origin: Origin, data: DataStage, task: TaskStage, model: ModelStage) -> Schedule:
    train, files = section(Train, task.settings), data.settings
    rows, validation = _rows(origin, data, task, model, train.sequence_length)
    if origin.teacher:
        lengths = [rows.length, *(valid.length for _, valid in validation)]
        teachers.check_shapes(model.config, origin.teacher.config, max(lengths))
    is_default = not (origin.stored or origin.asked.keys() & {"train.batch_size", "train.batch_tokens"})
    train = fitted_length(
        fitted_batch(train, rows, row_shards=model.row_shards, is_default=is_default),
        task.readers[0],
        rows,
        sum(valid.count for _, valid in validation),
        parameters=count_parameters(model.workload.specs),
        flops_per_row=model.workload.flops_per_token(rows.length) * rows.length,
        is_tuning=bool(origin.asked.get("init")),
        is_demo=not (files.train or files.source or files.function),
    )
    return Schedule(rows, validation, train, fitted_optimizer(task.settings, model.config, train))


def _rows(
    origin: Origin, data: DataStage, task: TaskStage, model: ModelStage, length: int | None
) -> tuple[Rows, list[tuple[Text, Rows]]]:
    config = model.config
    if model.tokenizer is None:
        return task.readers[0].blank_rows(config, length or config.context), []
    setting = "train.sequence_length" if length else "model.context"
    shape = RowShape(model.tokenizer, config, length or config.context, setting, origin.began_in_format)
    sources, validation = [], []
    for reader, (train, valid) in zip(task.readers, data.splits, strict=True):
        rows, valid_rows = reader.rows(train, shape), reader.rows(valid, shape).for_validation()
        if isinstance(rows, Windows) and (rows.tokens <= shape.length or not valid_rows.tokens):
            raise UserError(
                f"{train.name} is too short: it gives {rows.tokens} tokens to train on, and one row takes "
                f"{shape.length + 1}. Use more text, or lower {shape.setting}."
            )
        sources.append(rows)
        validation.append((valid, valid_rows))
    return Mixture(sources, data.settings.weights) if len(sources) > 1 else sources[0], validation
