"""Scoring a model that is not training, on a task's rows."""

import itertools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from flaxformer_lite.data.batches import Arrays, Rows, shaped, with_dense_mask
from flaxformer_lite.data.dataset import Corpus, Dataset
from flaxformer_lite.data.examples import BYTES
from flaxformer_lite.data.kinds import BATCHES
from flaxformer_lite.data.packing import Packed
from flaxformer_lite.decoding.decoder import Decoder
from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.layout import tracing_on
from flaxformer_lite.inference.loading import load_model
from flaxformer_lite.inference.model import Model, decoder_of
from flaxformer_lite.inference.scoring import batches_for_scoring, row_log_probs
from flaxformer_lite.layers.parameters import Params, flatten
from flaxformer_lite.tasks.facts import Examples, RowShape, Scoring, Step
from flaxformer_lite.tasks.task import START, Task, overrides
from flaxformer_lite.training.loss import Batch
from flaxformer_lite.training.network import TASK, Network
from flaxformer_lite.training.objective import Objective

logger = logging.getLogger(__name__)

SUMS = "_sums"
"""Under this key, `evaluate` may give the bootstrap each score's two sums for each part of the data."""


def task_batch(task: Task, batch: Arrays, step: Step) -> Arrays:
    """Apply the task's `batch`. It sees plain rows, however they are laid over the devices."""
    if not overrides(task, "batch"):
        return batch
    rows = batch["rows"]
    flat = {name: array.reshape(rows.size, *array.shape[rows.ndim :]) for name, array in batch.items()}
    counts = np.asarray(flat["weights"].any(axis=1))
    made = task.batch(flat, step)
    if not isinstance(made, Mapping) or np.ndim(made.get("weights", ())) != 2:
        raise UserError("A task's batch() must return a dict of arrays, with weights of two axes.")
    arrays = {name: np.asarray(array) for name, array in with_dense_mask(made).items() if name != "rows"}
    if odd := [name for name, array in arrays.items() if array.shape[:1] != (rows.size,)]:
        raise UserError(f"From the task's batch(), {odd[0]} must have the batch's {rows.size} rows.")
    return shaped(arrays | {"weights": arrays["weights"].astype(np.float32)}, rows, counts)


def check_left_out(rows: Sequence[Rows], most: float, setting: str) -> None:
    """Say what these rows left out or cut, and refuse if over the share `most` of examples is left out."""
    left_out, examples = sum(each.left_out for each in rows), sum(each.examples for each in rows)
    notes = [note for each in rows for note in each.notes]
    if left_out > most * examples:
        raise UserError(
            f"{left_out:,} of {examples:,} examples do not fit, and at most {most:.0%} may be "
            f"left out. {notes[0]} Raise {setting} if the model allows it, shorten the examples, or set "
            f"data.max_left_out={math.ceil(100 * left_out / examples) / 100:g}."
        )
    for note in notes:
        logger.warning(note)


def rows_to_score(task: Task, dataset: Dataset, shape: RowShape) -> Rows:
    check_left_out([rows := task.rows(dataset, shape)], shape.data.max_left_out, shape.setting)
    return rows


def records_of(dataset: Dataset) -> Iterable[Any]:
    """Return a dataset's examples. Those of running text are its documents, and a function has none."""
    if dataset.kind is BATCHES:
        return ()
    return ({"text": "".join(each)} for each in dataset) if isinstance(dataset, Corpus) else dataset


def examples_of(
    dataset: Dataset, rows: Rows | None, options: Scoring, most: int | None = None, **more: bool
) -> Examples:
    return Examples(itertools.islice(records_of(dataset), most), rows, options, **more)


def token_scores(model: Model, rows: Rows) -> dict[str, Any]:
    """Score the prediction of tokens. Every figure covers exactly the targets in `rows`."""
    units, tokens, sizes = _pieces(rows)
    ends, each, done = np.cumsum(tokens), np.zeros(len(units)), 0
    for part in row_log_probs(decoder_of(model), rows):
        np.subtract.at(each, np.searchsorted(ends, np.arange(done, done := done + len(part)), "right"), part)
    nats = float(each.sum())
    scores = dict(loss=nats / rows.tokens, perplexity=math.exp(min(nats / rows.tokens, 700)))
    sums = {"loss": (each, tokens)}
    if rows.bytes:  # Token ids come without their text.
        scores["bits_per_byte"], sums["bits_per_byte"] = (
            nats / math.log(2) / rows.bytes,
            (each / math.log(2), sizes),
        )
    by_unit = {
        name: np.stack([np.bincount(units, x, rows.examples) for x in pair], axis=1)
        for name, pair in sums.items()
    }
    return scores | {"tokens": rows.tokens, SUMS: by_unit} | _left_out(rows)


def _pieces(rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut the targets into runs, and return each run's unit for the bootstrap, its tokens and its bytes.

    A unit is an example or, in running text, one of up to 100 equal parts.
    """
    if isinstance(rows, Packed):
        store, each = rows.store, rows.sequences[:, None]
        tokens, sizes = [store.targets(x) for x in each], [store.total(BYTES, x) or 0 for x in each]
        return store.example[rows.sequences], np.array(tokens), np.array(sizes)
    count = min(100, -(-(rows.bytes or rows.tokens) // 256))
    ends = np.arange(count + 1) * rows.tokens // count
    return np.arange(count), np.diff(ends), np.full(count, (rows.bytes or 0) / count)


def mean_loss_and_metrics(
    task: Task, model: Model, dataset: Dataset, shape: RowShape, options: Scoring
) -> dict[str, Any]:
    """Score a model as a run of this task would validate it."""
    rows, frozen = rows_to_score(task, dataset, shape), _frozen_models(task)
    declared = {path: spec.shape for path, spec in flatten(task.specs(model.config.resolved())).items()}
    if declared and declared != {path: x.shape for path, x in flatten(model.task_params).items()}:
        raise UserError(
            f"The task declares the parameters {', '.join(declared)}, and this model was not trained with "
            "them."
        )
    objective = Objective(
        model.config, model.parts, task.loss, task.encode if overrides(task, "encode") else None
    )

    def network(decoder: Decoder, own: Params, **more: Any) -> Network:
        return Network(decoder.params | own, decoder.config, dict(decoder.parts), **more)

    @jax.jit
    def sums(decoder: Decoder, own: Params, others: dict[str, Decoder], batch: Batch) -> dict[str, Any]:
        with tracing_on(decoder.mesh):
            whole = network(decoder, {TASK: own}, others={name: network(x, {}) for name, x in others.items()})
            encoded = {**batch, **task.encode(whole, batch)}
            return objective.sums(whole, encoded)[1] | {"count": batch["weights"].sum()}

    each = []
    for number, batch in enumerate(batches_for_scoring(rows)):
        step = Step(number, options.seed, False, make_model=lambda name: frozen[name] if name else model)
        others = {name: decoder_of(other) for name, other in frozen.items()}
        each.append(sums(decoder_of(model), model.task_params, others, task_batch(task, dict(batch), step)))
    totals = {name: sum(float(one[name]) for one in each) for name in each[0] if name != "tokens"}
    count = totals.pop("count")
    means: dict[str, Any] = {name: total / (count or math.nan) for name, total in totals.items()} | {
        "tokens": round(count)
    }
    means[SUMS] = {name: np.array([[one[name], one["count"]] for one in each], float) for name in totals}
    own = task.metrics(model, examples_of(dataset, rows, options)) if overrides(task, "metrics") else {}
    return means | {name: x for name, x in own.items() if name not in ("loss", "samples")} | _left_out(rows)


def _frozen_models(task: Task) -> dict[str, Model]:
    if START in task.frozen().values():
        raise UserError(
            'This task compares with the model that its run started from, which "init" names only in '
            "training. To evaluate, let frozen() name that model."
        )
    return {name: x if isinstance(x, Model) else load_model(x) for name, x in task.frozen().items()}


def _left_out(rows: Rows) -> dict[str, int]:
    return {"left_out": rows.left_out} if rows.left_out else {}
