"""From a draft to the whole run: the tokenizer, the rows, the batch size and the length."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from flaxformer_lite.data.batches import Rows, Windows
from flaxformer_lite.data.mixture import Mixture
from flaxformer_lite.data.packing import NothingFitsError
from flaxformer_lite.data.tokens import check_keeps_text
from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.parameters import flatten
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.specs import count_parameters
from flaxformer_lite.recipes import teachers
from flaxformer_lite.recipes.defaults import fitted_batch, fitted_length, fitted_optimizer
from flaxformer_lite.recipes.idle_keys import check_keys_take_effect
from flaxformer_lite.recipes.resolving import workload_of
from flaxformer_lite.recipes.spec import Draft, RunSpec
from flaxformer_lite.recipes.tokenizers import run_tokenizer
from flaxformer_lite.tasks.distillation import TEACHER
from flaxformer_lite.tasks.facts import RowShape
from flaxformer_lite.tasks.pictures import FrozenTower
from flaxformer_lite.tasks.scoring import check_left_out
from flaxformer_lite.tasks.task import Task
from flaxformer_lite.tokenizing.adding import added_tokens
from flaxformer_lite.tokenizing.plain import ByteTokenizer, IdTokenizer
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

LONGEST_NEW_CONTEXT = 8192
ROOM_FOR_ALL, ROOM_FOR_UNCUT = 2048, 1024
"""Default rows grow up to the first of these lengths for any example, and to the second to cut few texts."""


def complete(draft: Draft, row_shards: int = 1, *, tokenize: bool = True) -> RunSpec:
    """Tokenize the data, and fit what is left to it. `row_shards` devices will share each batch."""
    recipe, tuning, train = draft.recipe, draft.tuning, draft.recipe.train
    tokenizer = run_tokenizer(draft) if draft.data.splits and tokenize else None
    config = _with_vocabulary(draft, tokenizer)
    setting = "train.sequence_length" if train.sequence_length else "model.context"
    shape = RowShape(
        tokenizer or IdTokenizer(config.vocab_size), config, train.sequence_length or config.context, setting,
        recipe.data, _frozen_tower(draft, config),
    )  # fmt: skip
    if tokenizer is None:
        task = draft.task.prepared([], shape)
        rows, validation = task.blank_rows(shape), []
    else:
        tuning = tuning.model_copy(update={"added_tokens": added_tokens(tokenizer)})
        task, shape, train_rows, valid_rows = _fitting_rows(draft, shape)
        rows = Mixture(train_rows, recipe.data.weights) if len(train_rows) > 1 else train_rows[0]
        validation = [
            (valid, x.for_validation()) for (_, valid), x in zip(draft.data.splits, valid_rows, strict=True)
        ]
        train = train.model_copy(update={"sequence_length": train.sequence_length and shape.length})
    if recipe.teacher and (teacher := draft.frozen[TEACHER]):
        teachers.check_shapes(
            config, teacher.config, max(x.length for x in (rows, *(x for _, x in validation)))
        )

    recipe = recipe.model_copy(update={"model": shape.config})
    workload = workload_of(recipe, draft.request.parts, task, draft.frozen, tuning, draft.stored)
    is_default = not (draft.stored or draft.given & {"train.batch_size", "train.batch_tokens"})
    train = fitted_length(
        fitted_batch(train, rows, row_shards=row_shards, is_default=is_default),
        task,
        rows,
        sum(valid.count for _, valid in validation),
        parameters=count_parameters(workload.specs),
        flops_per_row=workload.flops_per_token(rows.length) * rows.length,
        is_tuning=bool(recipe.init),
        is_demo=not (recipe.data.paths or recipe.data.function),
    )
    recipe = recipe.model_copy(update={"train": train, "optimizer": fitted_optimizer(recipe, train)})
    fitted: dict[str, Any] = dict(recipe=recipe, task=task, tuning=tuning, workload=workload)
    spec = RunSpec(
        **vars(draft) | fitted, tokenizer=tokenizer, train_rows=rows, validation=validation, tower=shape.tower
    )
    if draft.run:
        check_keys_take_effect(spec)
        idle = [path for path in draft.start.new if path not in flatten(workload.trained)]
        if idle and not draft.stored:
            raise UserError(
                f"{len(idle):,} new array(s), such as {idle[0]}, are not in train.only, so they would stay "
                "untrained. Add them to it. To freeze them, save the edited model and start from that."
            )
    return spec


def _frozen_tower(draft: Draft, config: ModelConfig) -> FrozenTower | None:
    """Run the tower within the step if it trains, or if other models or hosts must keep pace with it."""
    is_alone = jax.process_count() == 1 and not any(draft.frozen.values())
    is_frozen = config.vision_layers and not draft.workload.trains_tower
    return FrozenTower(config) if is_frozen and is_alone else None


def _with_vocabulary(draft: Draft, tokenizer: Tokenizer | None) -> ModelConfig:
    config, settings, teacher = draft.recipe.model, draft.recipe.tokenizer, draft.frozen.get(TEACHER)
    if not (draft.stored or draft.start_from or draft.request.settings.get("model.vocab_size")):
        # Before there is a tokenizer, this is the most that it could have.
        known = tokenizer or (ByteTokenizer() if settings.kind == "bytes" else None)
        size = settings.vocab_size if "tokenizer.vocab_size" in draft.given else None
        size = teacher.config.vocab_size if draft.recipe.teacher and teacher else size
        config = dataclasses.replace(config, vocab_size=known.size if known else size or config.vocab_size)
    if tokenizer and tokenizer.size > config.vocab_size:
        raise UserError(
            f"model.vocab_size is {config.vocab_size}, but the tokenizer has {tokenizer.size} tokens."
        )
    return config


def _fitting_rows(draft: Draft, shape: RowShape) -> tuple[Task, RowShape, list[Rows], list[Rows]]:
    """Lay out the training and validation rows, and lengthen default rows until the examples fit."""
    datasets = [dataset for split in draft.data.splits for dataset in split]
    longest = _longest_row(draft, shape)
    for dataset in datasets:
        check_keeps_text(dataset, shape.tokenizer, 1 if draft.stored else shape.data.max_left_out)
    while True:
        try:
            task = draft.task.prepared(datasets, shape)
            each = [task.rows(dataset, shape) for dataset in datasets]
            if shape.length >= longest or not _need_more_room(each, shape):
                break
        except NothingFitsError:
            if shape.length >= longest:
                raise
        length = min(2 * shape.length, longest)
        config = dataclasses.replace(shape.config, context=max(shape.config.context, length))
        shape = dataclasses.replace(shape, config=config, length=length)
    # A run that resumes has left out as many from its start, unless its rows have become shorter.
    is_settled = draft.stored and "train.sequence_length" not in draft.changes
    check_left_out(each, 1 if is_settled else shape.data.max_left_out, shape.setting)
    train_rows, valid_rows = each[::2], each[1::2]
    for dataset, rows, valid in zip(draft.data.training, train_rows, valid_rows, strict=True):
        if isinstance(rows, Windows) and (rows.tokens <= shape.length or not valid.tokens):
            raise UserError(
                f"{dataset.name} is too short: it gives {rows.tokens} tokens to train on, and one row takes "
                f"{shape.length + 1}. Use more text, or lower {shape.setting}."
            )
    return task, shape, train_rows, valid_rows


def _longest_row(draft: Draft, shape: RowShape) -> int:
    if draft.stored or "train.sequence_length" in draft.given:
        return shape.length
    is_fixed = draft.recipe.init or draft.recipe.preset or "model.context" in draft.given
    others = [model.config.context for model in draft.frozen.values() if model]
    return min([shape.config.context if is_fixed else LONGEST_NEW_CONTEXT, *others])


def _need_more_room(each: Sequence[Rows], shape: RowShape) -> bool:
    left_out, cut = sum(rows.left_out for rows in each), sum(rows.cut for rows in each)
    few = shape.data.max_left_out * sum(rows.examples for rows in each)
    return left_out > (0 if shape.length < ROOM_FOR_ALL else few) or (
        cut > few and shape.length < ROOM_FOR_UNCUT
    )
