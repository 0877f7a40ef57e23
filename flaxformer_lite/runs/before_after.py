"""Comparing a tuning run's best checkpoint with the model that it started from, on held-out examples."""

import contextlib
import dataclasses
import functools
import gc
import heapq
import logging
import math
import random
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from flaxformer_lite.errors import UserError, is_out_of_memory
from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.inference.editing import edited
from flaxformer_lite.inference.loading import IN_MEMORY, load_model, loaded, open_model, read_base
from flaxformer_lite.inference.model import Model
from flaxformer_lite.inference.stored import Checkpoint, StoredModel
from flaxformer_lite.model.storing import QUANTIZED
from flaxformer_lite.recipes.spec import RunSpec
from flaxformer_lite.runs.log_levels import log_levels
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.storage.scores import HeldOutScore, held_out_scores, write_scores
from flaxformer_lite.tasks.bootstrap import compare_predictions
from flaxformer_lite.tasks.combined import predictor
from flaxformer_lite.tasks.facts import Examples, Prediction, Scoring
from flaxformer_lite.tasks.predictions import aggregated, examples_with, in_batches, score_columns
from flaxformer_lite.tasks.scoring import records_of
from flaxformer_lite.tasks.task import Task
from flaxformer_lite.training.network import TASK

logger = logging.getLogger(__name__)

SHARE = 0.1
"""The most of a run's time that the comparison takes, though its first batch is always scored."""
MOST = 1000
SHOWN = 3

Pair = tuple[Prediction, Prediction]
"""One example's predictions, after and before."""


class Sample(NamedTuple):
    """These are held-out examples of one source, in a fixed random order."""

    task: Task
    examples: Examples
    suffix: str
    """In a mixture, this ends the names of the source's scores."""


def held_out_samples(spec: RunSpec) -> list[Sample]:
    """Draw from each source whose task predicts something. Only a tuning run on one host has any."""
    recipe, samples = spec.recipe, []
    options = Scoring(
        tokenized=recipe.data.tokenized, window=recipe.train.sequence_length, seed=recipe.train.seed
    )
    sources = spec.validation if recipe.init and jax.process_count() == 1 else ()
    for number, (dataset, _) in enumerate(sources):
        if task := predictor(spec.task, dataset, recipe.model):
            keys = iter(random.Random(0).random, None)
            drawn = [x for _, x in heapq.nsmallest(MOST, zip(keys, records_of(dataset), strict=False))]
            suffix = f".{recipe.data.source_names[number]}" if len(spec.validation) > 1 else ""
            samples.append(Sample(task, Examples(drawn, None, options, is_validation=True), suffix))
    return samples


def score_before_and_after(
    spec: RunSpec, run: RunDirectory, step: int, samples: Sequence[Sample], seconds: float
) -> list[Pair]:
    """Store the scores of the checkpoint at `step`, for a run that took so many `seconds`.

    Return a few examples to show. The two models are in memory one after the other.
    """
    counts, began = spec.request.scored_examples, time.monotonic()
    counts = counts if counts and len(counts) == len(samples) else None
    # A little is kept back for the bootstrap, and for a batch that is slower than the last.
    budget, dtype = math.inf if counts else 0.9 * SHARE * seconds, dtype_after_training(run)
    try:
        if start := _starting_model(spec, run):
            before = _predictions(lambda: loaded(start, run.name, dtype), samples, counts, began + budget / 2)
            counts = [len(each) for each in before]
        best = functools.partial(load_model, run, checkpoint=step, dtype=dtype, parts=spec.request.parts)
        after = _predictions(best, samples, counts, began + budget)
    except Exception as error:
        if not (isinstance(error, UserError) or is_out_of_memory(error)):
            raise
        cause = error if isinstance(error, UserError) else "The device ran out of memory."
        logger.warning(f"The run is whole, but its predictions could not be scored. {cause}")
        return []
    scores, validated, shown = dict[str, HeldOutScore](), held_out_scores(run, step), []
    for (task, examples, suffix), ours, theirs in zip(
        samples, after, before if start else after, strict=True
    ):
        if not (pairs := [(a, b) for a, b in zip(ours, theirs, strict=False) if a and b]):
            continue
        if start:
            found = compare_predictions((task, task), pairs).items()
            own = {name: HeldOutScore(*difference) for name, difference in found}
            shown += pairs[: max(1, SHOWN // len(samples))]
        else:
            means = aggregated(task, columns := score_columns([pair[0] for pair in pairs])).items()
            own = {name: HeldOutScore(x, examples=examples_with(name, columns)) for name, x in means}
        # If time ran out, validation has more examples. Its figures replace all of the sample's, or none.
        same = {name: validated[name] for name in own if name in validated}
        is_partial = len(ours) < min(len(examples), task.validated_examples or MOST)
        if is_partial and same and not suffix and (task.generates or own.keys() <= {*same, "loss"}):
            own = same
        scores |= {name + suffix: x for name, x in own.items() if name != "loss"}
    write_scores(run, step, scores, [len(each) for each in after])
    return shown


def dtype_after_training(run: RunDirectory) -> Any:
    """Choose the dtype in which a run's model is loaded. In float32, a LoRA base might not fit."""
    held = run.read_config().settings.get("lora.dtype")
    return held if held in QUANTIZED else "auto" if held in ("bfloat16", "float16") else None


def _starting_model(spec: RunSpec, run: RunDirectory) -> StoredModel | None:
    """Return the model as it was at step 0, with the run's tokenizer, if it can still be had."""
    recipe, parts, workload = spec.recipe, spec.request.parts, spec.workload
    if TASK in workload.trained:  # The task's own parameters are not in that model.
        return None
    own = open_model(run, parts=parts)
    if workload.keeps_base:
        base = functools.partial(read_base, run.store.fetched(run.path / "base"), workload.specs)
        held = workload.base_dtype
        return dataclasses.replace(own, read=lambda layout, dtype: Checkpoint(base(layout, dtype, held)))
    begun, start = run.read_config().start, spec.start_from
    name = spec.request.model if str(recipe.init).startswith(IN_MEMORY) else recipe.init
    with contextlib.suppress(UserError, OSError):
        if start is None and name and "init" in begun.fingerprints:
            found = open_model(name, checkpoint=begun.step or "best", parts=parts)
            start = edited(found, recipe.model, parts, begun.tokens, recipe.train.seed)
        if start and start.fingerprint() == begun.fingerprints.get("init"):
            return dataclasses.replace(own, read=start.read)
    logger.warning(f"The model that {run.name} started from is gone or has changed, so it is not scored.")
    return None


def _predictions(
    load: Callable[[], Model], samples: Sequence[Sample], counts: Sequence[int] | None, deadline: float
) -> list[list[Prediction | None]]:
    """Predict a batch of each source in turn, until the next round would pass the deadline."""
    gc.collect()  # This frees the arrays of the trainer, or of the other model.
    model = load()
    found: list[list[Prediction | None]] = [[] for _ in samples]
    batches = []
    for number, (task, examples, _) in enumerate(samples):
        size = task.predicted_at_once
        size = size and size // (4 if current_target().is_cpu else 1)
        batches.append(in_batches(task, model, examples, size, counts[number] if counts else None))
    with log_levels({"": logging.ERROR}):  # The run has warned about these examples already.
        while True:
            began, made = time.monotonic(), [next(each, []) for each in batches]
            for predictions, more in zip(found, made, strict=True):
                predictions += more
            if not any(made) or 2 * time.monotonic() - began > deadline:
                return found
