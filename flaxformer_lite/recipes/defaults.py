"""Settings fitted to the data, for whatever the user left unsaid. docs/recipes.md lists the rules."""

import dataclasses
import logging
import math
from collections.abc import Sequence

from flaxformer_lite.data.batches import Rows
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.inference.stored import StoredModel
from flaxformer_lite.model.parts import Parts, any_asks
from flaxformer_lite.model.presets import preset
from flaxformer_lite.recipes import teachers
from flaxformer_lite.recipes.budgets import sized_for
from flaxformer_lite.recipes.request import Request
from flaxformer_lite.recipes.schema import Recipe, Train, model_settings
from flaxformer_lite.recipes.tokenizers import named_tokenizer
from flaxformer_lite.tasks.facts import Epoch, Facts, Settings, of_model
from flaxformer_lite.tasks.task import Task
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from flaxformer_lite.training.optimizers import OptimizerConfig

logger = logging.getLogger(__name__)

# Up to so many bytes of training text: width, heads, layers, context, target tokens in a batch.
_SIZES = (
    (2e5, 128, 4, 3, 128, 1024),
    (5e5, 128, 4, 3, 128, 2048),
    (5e6, 128, 4, 4, 128, 2048),
    (1e8, 256, 4, 6, 256, 8192),
    (math.inf, 512, 8, 8, 512, 32768),
)

UNROLLED = 12
ASSUMED_BYTES = 1_000_000
"""The size of data that has not been read."""

_ORIGINAL_SCHEDULE = {
    "optimizer.kind": "adamw",
    "optimizer.schedule": "inverse_sqrt",
    "optimizer.warmup_steps": 4000,
    "optimizer.learning_rate": (512 * 4000) ** -0.5,
    "optimizer.beta2": 0.98,
    "optimizer.epsilon": 1e-9,
    "optimizer.clip": 0.0,
    "optimizer.weight_decay": 0.0,
    "train.label_smoothing": 0.1,
    "train.batch_tokens": 25_000,
    "train.steps": 100_000,
}


def default_settings(
    request: Request, given: Settings, task: Task, data: Sequence[Dataset], start: StoredModel | None,
    teacher: StoredModel | None,
) -> Settings:  # fmt: skip
    """Merge the general defaults with the task's suggestions.

    What is `given` is left for the caller to add.
    """
    size = sum(dataset.size for dataset in data) or ASSUMED_BYTES
    settings = _for_tuning(given, start) if start else _for_a_new_model(given, task, size)
    sizes = (settings[f"model.{name}"] for name in ("width", "layers", "context"))
    facts = Facts(data, size, given, start.config if start else None, *sizes)
    if known := start or teacher:
        facts = dataclasses.replace(facts, read_tokenizer=known.read_tokenizer)
    settings |= task.suggest(facts)
    is_muon = given.get("optimizer.kind") != "adamw" and not given.get("optimizer.function")
    if not (start or is_muon or given.get("preset") == "original"):
        settings["optimizer.learning_rate"] = 0.4 / (settings | given)["model.width"]
    if teacher:
        settings = teachers.within_context(settings, given, teacher.config, is_new=not start)
    return settings | _for_execution(settings | given, request.parts)


def _for_a_new_model(given: Settings, task: Task, size: int) -> Settings:
    _, width, heads, layers, context, batch_tokens = next(row for row in _SIZES if size <= row[0])
    # About a piece for every 800 bytes: a piece that is rarely seen is never learnt.
    vocab_size = min(max(2 ** round(math.log2(max(size, 1) / 800)), 512), 64 * width)
    added = len(given.get("tokenizer.add", ())) + len(task.special_tokens(ByteTokenizer()))
    settings: Settings = {
        "tokenizer.vocab_size": max(
            260, given["model.vocab_size"] - added if "model.vocab_size" in given else vocab_size
        ),
        "model.vocab_size": vocab_size,
        "train.batch_tokens": batch_tokens,
        "optimizer.weight_decay": 0.1 if size <= 5e6 else 0.01,
    }
    if name := given.get("preset"):
        return settings | model_settings(preset(name)) | (_ORIGINAL_SCHEDULE if name == "original" else {})
    settings |= of_model(width=width, heads=heads, layers=layers, context=context, init="zero_output")
    settings |= of_model(dropout=0.1 if size <= 1e8 else 0.0)
    return settings | (
        sized_for(given, _vocabulary(settings | given), size) if given.get("train.flops") else {}
    )


def _vocabulary(settings: Settings) -> int:
    if settings.get("tokenizer.path"):
        return named_tokenizer(settings["tokenizer.path"]).size
    kinds = {"bytes": ByteTokenizer().size, "ids": settings["model.vocab_size"]}
    return kinds.get(settings.get("tokenizer.kind", "")) or settings["tokenizer.vocab_size"]


def _for_tuning(given: Settings, start: StoredModel) -> Settings:
    """Take small steps, so that what the model knows is not trained away.

    Adapters start at zero and can run.
    """
    rate = 2e-3 if given.get("lora.rank") else 1e-4
    usual = {"optimizer.kind": "adamw", "optimizer.learning_rate": rate, "train.batch_tokens": 1024}
    return model_settings(start.config) | usual


def _for_execution(settings: Settings, parts: Parts) -> Settings:
    """Scan a deep model's layers on a TPU, whose compiler otherwise takes seconds for each.

    On a GPU, scanning slows every step by more than it saves in compiling.
    A scan stacks a copy of the blocks' weights and gradients, which must fit in what a plan leaves spare.
    """
    names, target = ("width", "ff_width", "experts", "layers", "encoder_layers"), current_target()
    width, ff_width, experts, *depths = (settings.get(f"model.{name}") or 0 for name in names)
    hidden = (ff_width or 4 * width) * (experts or 1)
    has_room = 8 * sum(depths) * width * (4 * width + 3 * hidden) <= target.memory / 8
    suits = (
        max(depths) > UNROLLED and has_room and not ("stack" in parts or any_asks(parts, "layer", "earlier"))
    )
    return {"model.scan": True} if suits and target.platform == "tpu" else {}


def fitted_batch(train: Train, rows: Rows, *, row_shards: int, is_default: bool) -> Train:
    if rows.batch_size and train.batch_size not in (None, rows.batch_size):
        raise UserError(
            f"train.batch_size is {train.batch_size}, but the batch function gives {rows.batch_size} rows."
        )
    size = train.batch_size or max(1, min(round(train.batch_tokens / rows.length), rows.count // 4))
    if size % rows.group and train.batch_size:
        raise UserError(
            f"train.batch_size counts replies, so it must be a multiple of train.group_size ({rows.group}), "
            f"and it is {size}."
        )
    if size > max(1024, 16 * rows.count):
        raise UserError(
            f"train.batch_size is {size:,} rows, and all the training data makes only {rows.count:,}."
        )
    each = -(-size // row_shards)
    if is_default and each * (row_shards - 1) >= size:  # The last device would hold only padding.
        size = each * row_shards
    size = -(-size // rows.group) * rows.group
    return train.model_copy(update={"batch_size": rows.batch_size or size})


def fitted_length(
    train: Train,
    task: Task,
    rows: Rows,
    valid_rows: int,
    *,
    parameters: int,
    flops_per_row: int = 1,
    is_tuning: bool = False,
    is_demo: bool = False,
) -> Train:
    """Decide how long to train, and how often to validate, once the batch size is known."""
    assert train.batch_size
    per_epoch = rows.count / train.batch_size
    if train.epochs and not train.steps and rows.batch_size:
        raise UserError("A function's batches have no end, so train.epochs means nothing. Set train.steps.")
    if train.epochs and not train.steps and rows.is_estimate:
        if not rows.is_finite:
            raise UserError(
                "These records have no known length, so train.epochs means nothing. Set train.steps."
            )
        logger.warning("A stream's length is estimated from one shard, so train.epochs is only approximate.")
    if train.steps or train.epochs:
        steps = train.steps or math.ceil((train.epochs or 0) * per_epoch)
    elif train.flops:
        steps = max(1, round(train.flops / (flops_per_row * train.batch_size)))
        if steps > 8 * per_epoch and rows.is_finite:
            logger.warning(
                f"train.flops takes {steps / per_epoch:,.0f} passes over the data, and a model so large will "
                "learn it by heart. Use more data, or a smaller budget."
            )
    elif is_demo and not is_tuning:
        steps = math.ceil(4 * per_epoch)  # The demo stays under two minutes on two slow cores.
    else:
        steps = task.default_steps(Epoch(per_epoch, max(rows.tokens, 1), parameters, is_tuning))
        if rows.is_finite or not (is_tuning or rows.batch_size):
            steps = max(steps, math.ceil(per_epoch))
    if steps >= 2**31:
        cause = f"train.epochs={train.epochs:g}" if train.epochs else "This"
        raise UserError(f"{cause} would take {steps:,} steps, and a run has fewer than 2**31.")
    # Validating a batch costs a third of a step, so 8 steps for each keep validation to a twenty-fifth.
    apart = max(steps / 8, min(8 * valid_rows / train.batch_size, steps / 2))
    every = train.checkpoint_every or min(max(10 * math.ceil(apart / 10), 20), 1000)
    return train.model_copy(update={"steps": steps, "checkpoint_every": every})


def fitted_optimizer(recipe: Recipe, train: Train) -> OptimizerConfig:
    config, fitted = recipe.optimizer, dict[str, float]()
    if config.function:
        fitted["clip"] = 0.0  # The user's optimizer gets the gradient as it is.
    if config.kind == "adamw" or recipe.model.norm_position == "post":
        fitted["warmup_steps"] = min((train.steps or 0) // 10, 1000)
    return config.model_copy(
        update={key: x for key, x in fitted.items() if key not in config.model_fields_set}
    )
