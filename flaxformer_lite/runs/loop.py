"""The training loop: step, log, validate, save."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from flaxformer_lite.data.streams.rows import StreamError
from flaxformer_lite.hardware.process import wait_for_all
from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.layers.parameters import flatten
from flaxformer_lite.model.specs import count_parameters
from flaxformer_lite.model.storing import as_dicts
from flaxformer_lite.recipes.other_models import checked_fingerprints
from flaxformer_lite.recipes.request import Request
from flaxformer_lite.recipes.resuming import rescales_validation
from flaxformer_lite.recipes.secrets import remove_stored_secrets
from flaxformer_lite.runs.branches import Branch
from flaxformer_lite.runs.events import Callback, Event
from flaxformer_lite.runs.feeding import Feed
from flaxformer_lite.runs.interrupts import FINISH, StopRequests
from flaxformer_lite.runs.placement import explaining_memory
from flaxformer_lite.runs.plan import Plan, plan_training
from flaxformer_lite.runs.progress import DivergedError, Progress, Speedometer
from flaxformer_lite.runs.trainer import Trainer
from flaxformer_lite.runs.understanding import in_words, understood
from flaxformer_lite.storage import checkpoints
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.storage.functions import arguments_fingerprint, code_fingerprint
from flaxformer_lite.storage.snapshot import discard, read_progress
from flaxformer_lite.tasks.label_scores import warn_if_no_better
from flaxformer_lite.tasks.rewards import RewardError
from flaxformer_lite.training.network import TASK
from flaxformer_lite.training.objective import Sums
from flaxformer_lite.training.optimizers import follows_schedule, rate_factor

logger = logging.getLogger(__name__)


def run_training(
    request: Request,
    run: RunDirectory,
    callbacks: Sequence[Callback] = (),
    views: Sequence[Callback] = (),
    branch: Branch | None = None,
) -> None:
    """Train from the start, from a `branch` or from the newest sound checkpoint, up to `train.steps`.

    `views` are told of each event after the `callbacks`, so they also see what those logged.
    The caller has called `start_devices`, which a bucket needs before the run can be opened.
    """
    leads = jax.process_index() == 0
    callbacks = [*callbacks, *filter(None, [request.functions.get("train.callback")])]
    with run.training(), explaining_memory():
        origin = branch.origin_of(run) if branch else run
        plan = plan_training(request, origin)
        fingerprints = checked_fingerprints(plan.resolved, origin)
        wait_for_all("planned")
        if leads:
            _prepare(run, plan, None if origin is run else branch)
        run.after_leader("tidied")
        loop = _Loop(plan, run, fingerprints, callbacks if leads else (), views if leads else ())
        wait_for_all("read")
        with contextlib.closing(loop.feed):
            loop.run()
        run.after_leader("finished")


def _prepare(run: RunDirectory, plan: Plan, branch: Branch | None) -> None:
    stored = plan.resolved.stored
    if branch and stored:
        branch.check(plan, stored)
    run.store.claim()
    checkpoints.tidy(run)
    if branch and stored:
        branch.copy_into(run, stored)
    remove_stored_secrets(run)
    run.store.publish()


class _Loop:
    def __init__(
        self,
        plan: Plan,
        run: RunDirectory,
        fingerprints: dict[str, str],
        callbacks: Sequence[Callback],
        views: Sequence[Callback],
    ) -> None:
        self.fingerprints = fingerprints
        self.plan, self.directory, self.callbacks, self.views = plan, run, callbacks, views
        self.resolved, self.settings, self.leads = (
            plan.resolved,
            plan.resolved.recipe.train,
            jax.process_index() == 0,
        )
        self.newest = next(iter(checkpoints.folders(run)), None)
        self.progress = Progress(**read_progress(self.newest)) if self.newest else Progress()
        if self.newest and not self.progress.rows:  # Format 1 did not count them.
            self.progress.rows = self.progress.step * run.read_config().settings["train.batch_size"]
        resolved, peak = self.resolved, current_target().peak_flops
        self.flops = (
            resolved.workload.flops_per_token(resolved.train_rows.length) // resolved.reader.sequences
        )
        self.speed = Speedometer(peak and peak * len(plan.strategy.devices) / self.flops)
        self.feed = Feed(resolved.train_rows, self.progress.streams, self.progress.rows)
        self.saved = self.progress.step
        self.running: Sums | None = None
        self.stops, self.asked_to_log = StopRequests(), dict[str, float]()
        valid_text, valid_rows = resolved.validation[0]
        self.validator = resolved.reader.validator(valid_text, valid_rows, resolved.recipe.data)
        self.prompts = resolved.reader.held_out_prompts(valid_text)

    @property
    def _owes_validation(self) -> bool:
        """Whether a reward failed while the newest checkpoint was being validated."""
        step, every = self.progress.step, self.settings.checkpoint_every or self.plan.steps
        is_due = self.newest is not None and (step == self.plan.steps or step % every == 0)
        return is_due and self.progress.valid_loss is None and bool(self.resolved.recipe.reward)

    def run(self) -> None:
        run, step = self.directory, self.progress.step
        if step >= self.plan.steps and not self._owes_validation:
            logger.warning(f"{run.name} has already trained for {step} steps. Raise train.steps to go on.")
        else:
            with checkpoints.Saver(run) as saver:
                trainer = self._start(saver)
                with self.stops, self._saving_if_input_fails(trainer, saver):
                    self._steps(trainer, saver)
                    saver.wait()
                    if self.stops.pending(in_step=True) > FINISH:
                        logger.warning(f"Stopped at step {self.progress.step}. The same command resumes.")
        if self.leads:
            best = checkpoints.best_of_each_scale(run, checkpoints.folders(run))[0]
            loss = checkpoints.valid_loss(best)
            bits = read_progress(best).get("bits_per_byte") or self._bits_per_byte([loss])
            metrics = {"step": int(best.name), "valid_loss": loss} | ({"bits_per_byte": bits} if bits else {})
            if confusion := read_progress(best).get("confusion"):
                warn_if_no_better(confusion, "the validation data")
            self._tell("finish", metrics, samples=self.prompts)

    def _start(self, saver: checkpoints.Saver) -> Trainer:
        run, resolved, strategy = self.directory, self.resolved, self.plan.strategy
        base = run.path / "base"
        if self.leads:
            self._write_config()
            run.rewind_metrics(self.progress.step if self.newest else -1)
            if not resolved.stored:
                discard(base)  # From an attempt that never reached a checkpoint.
            for line in in_words(understood(self.plan)):
                logger.info(line)
            if self.newest:
                logger.info(f"Resuming {run.name} from step {self.progress.step}.")
            self._tell("start", {"parameters": count_parameters(resolved.workload.specs)})
        wait_for_all("configured")
        newest = self.newest and run.store.fetched(self.newest)
        trainer = Trainer(self.plan, newest, run.store.fetched(base), self.progress.loss_scale)
        trainer.check_rows_are_apart(self.progress.rows)
        if resolved.workload.keeps_base and not resolved.stored:
            saver.save(base, {"params": as_dicts(strategy.gather(trainer.base))}, {})
        if resolved.recipe.init and not self.newest:
            self._validate(trainer)  # What fine-tuning has to beat.
        if self.newest and self._owes_validation:
            self._validate(trainer)
            saver.amend(self.newest, dataclasses.asdict(self.progress))
        return trainer

    def _write_config(self) -> None:
        resolved, functions, step = self.resolved, self.resolved.request.functions, self.progress.step
        assert resolved.tokenizer is not None
        changes = [old for old in resolved.stored.rescaled_after if old <= step] if resolved.stored else []
        if resolved.stored and rescales_validation(
            resolved.recipe, resolved.task, resolved.request, resolved.stored
        ):
            changes.append(step)
            logger.warning(
                "The validation loss now measures something else, so the best checkpoint is chosen among "
                f"those after step {step:,}."
            )
        branch = self.directory.read_config().start.branch if resolved.stored else None
        own = flatten(resolved.workload.trained.get(TASK, {}))
        self.directory.write_config(
            resolved.recipe.settings(),
            resolved.tokenizer,
            text=resolved.data.fingerprints,
            task=resolved.reader.name,
            task_shapes={path: spec.shape for path, spec in own.items()},
            code={key: code_fingerprint(function) for key, function in functions.items()},
            arguments={key: arguments_fingerprint(function) for key, function in functions.items()},
            start=resolved.start.model_copy(update=dict(branch=branch, fingerprints=self.fingerprints)),
            rescaled_after=changes,
            began_in_format=resolved.began_in_format,
            flops_per_token=self.flops,
            parameters=count_parameters(resolved.workload.specs),
        )

    def _steps(self, trainer: Trainer, saver: checkpoints.Saver) -> None:
        rows_seen, steps = self.progress.rows, self.plan.steps
        for step in range(self.progress.step + 1, steps + 1):
            # A step's result is read once the next has started, so the device never waits for Python.
            previous, self.running = self.running, trainer.step(step - 1, rows_seen)
            rows_seen += self.plan.batch_size
            if previous is not None:
                self._account(trainer, previous)
            saver.check()
            stop = self.stops.pending(in_step=step % self.settings.log_every == 0)
            is_last = step == steps or stop == FINISH
            due = is_last or step % (self.settings.checkpoint_every or steps) == 0 or self._keeps(step)
            if not (due or stop):
                continue
            self._account(trainer, self.running, is_last=is_last)
            self.running, self.progress.valid_loss, self.progress.bits_per_byte = None, None, None
            self.progress.confusion = None
            self.speed.pause()
            self.feed.pause()
            if due:
                self._validate(trainer)
            if due or not self.progress.skipped_in_a_row:
                self._save(trainer, saver)
            if self.stops.pending(in_step=True):
                return

    def _keeps(self, step: int) -> bool:
        return self.settings.keep_every is not None and step % self.settings.keep_every == 0

    def _save(self, trainer: Trainer, saver: checkpoints.Saver) -> None:
        self.saved = step = self.progress.step
        self.progress.is_kept = self._keeps(step)
        self.progress.streams = self.feed.positions(self.progress.rows)
        self.progress.loss_scale = trainer.scaling.scale if trainer.scaling else None
        saver.save(
            self.directory.checkpoints / str(step), trainer.arrays(), dataclasses.asdict(self.progress)
        )

    @contextlib.contextmanager
    def _saving_if_input_fails(self, trainer: Trainer, saver: checkpoints.Saver) -> Iterator[None]:
        """Hosts must save together, and the others do not know of the failure."""
        try:
            yield
        except (RewardError, StreamError) as error:
            if jax.process_count() > 1:
                raise
            if self.running is not None:
                self._account(trainer, self.running)
            if self.progress.step > self.saved:
                self.progress.valid_loss = None
                self._save(trainer, saver)
            saver.wait()
            what = "the reward" if isinstance(error, RewardError) else "this"
            saved = f" The run is saved at step {self.saved:,}: mend {what}, and the same command resumes."
            raise type(error)(error.wording + saved * bool(self.saved)) from error.__cause__

    def _account(self, trainer: Trainer, result: Sums, *, is_last: bool = False) -> None:
        progress, sums = self.progress, trainer.read(result)
        speed = self.speed.after(progress.add(sums, batch_size=self.plan.batch_size, steps=self.plan.steps))
        self.feed.after_step()
        if progress.skipped_in_a_row == 1 and self.leads:
            logger.warning(f"Step {progress.step} was skipped: its loss or gradient is not finite.")
        means = {
            name: sums[name] / (sums["count"] or 1) for name in sums.keys() - {"count", "grad_norm", "tokens"}
        }
        self._tell("step", {"train_loss": means.pop("loss"), **means, **speed})
        if progress.unlogged_tokens and (progress.step % self.settings.log_every == 0 or is_last):
            row = progress.take_row() | {name: speed[name] for name in speed.keys() & {"utilization"}}
            self._tell("log", {"step": progress.step, **row, **self._rate(), **self.feed.take_row()})

    def _rate(self) -> dict[str, float]:
        """Return the learning rate of the last update, if the schedule is ours."""
        config = self.resolved.recipe.optimizer
        factor = float(rate_factor(config, self.plan.steps, self.progress.step - 1, np))
        is_ours = follows_schedule(self.resolved.request.functions.get("optimizer.function"))
        return {"learning_rate": config.learning_rate * factor} if is_ours else {}

    def _validate(self, trainer: Trainer) -> None:
        sources, data = self.resolved.validation, self.resolved.recipe.data
        each = [trainer.validate(rows) for _, rows in sources]
        weights = data.weights if len(sources) > 1 else None
        row = {
            f"valid_{name}": float(np.average([means[name] for means in each], weights=weights))
            for name in each[0]
        }
        if weights:
            row |= {
                f"valid_loss.{name}": means["loss"]
                for name, means in zip(data.source_names, each, strict=True)
            }
        if not math.isfinite(row["valid_loss"]):
            raise DivergedError(self.progress.step)
        self.progress.valid_loss = row["valid_loss"]
        self.progress.bits_per_byte = self._bits_per_byte([means["loss"] for means in each])
        model = trainer.model()
        samples: Sequence[tuple[str, str]] = ()
        whole = self.plan.strategy.name == "pmap" or jax.process_count() == 1
        if self.validator and self.leads and whole:
            more, samples, self.progress.confusion = self.validator(model)
            # A classifier of format 2 keeps the columns that it began with.
            row |= {} if self.progress.confusion and self.resolved.began_in_format < 3 else more
        self._tell("validation", {"step": self.progress.step, **row}, model=model, samples=samples)

    def _bits_per_byte(self, losses: Sequence[float]) -> float | None:
        """Over all the validation text, if its targets spell text."""
        rows = [rows for _, rows in self.resolved.validation]
        if len(rows) != len(losses) or not all(each.bytes for each in rows):
            return None
        nats = sum(loss * each.tokens for loss, each in zip(losses, rows, strict=True))
        return nats / sum(each.bytes or 0 for each in rows) / math.log(2)

    def _tell(self, kind: Any, metrics: dict[str, Any], **details: Any) -> None:
        event = Event(kind=kind, step=self.progress.step, steps=self.plan.steps, metrics=metrics, **details)
        try:
            for callback in self.callbacks:
                callback(event)
        finally:
            self.asked_to_log |= event.replies.metrics
            if self.leads and (kind in ("log", "validation") or (kind == "finish" and self.asked_to_log)):
                row = {"step": event.step} if kind == "finish" else metrics
                row |= self.asked_to_log
                self.directory.append_metrics(row, sync=kind != "log")
                self.asked_to_log = {}
        if event.replies.stop:
            self.stops.finish()
        for view in self.views:
            view(event)
