"""The training loop: step, log, validate, save."""

import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from flaxformer_lite.data.media import MediaError
from flaxformer_lite.data.streams.rows import StreamError
from flaxformer_lite.hardware.process import wait_for_all
from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.layers.parameters import flatten
from flaxformer_lite.model.specs import count_parameters
from flaxformer_lite.model.storing import as_dicts
from flaxformer_lite.recipes.other_models import checked_fingerprints
from flaxformer_lite.recipes.request import Request
from flaxformer_lite.recipes.resuming import LENGTH_KEYS, check_has_steps_left, rescales_validation
from flaxformer_lite.recipes.secrets import remove_stored_secrets
from flaxformer_lite.runs.before_after import Sample, held_out_samples, score_before_and_after
from flaxformer_lite.runs.branches import Branch
from flaxformer_lite.runs.events import Callback, Event
from flaxformer_lite.runs.feeding import Feed
from flaxformer_lite.runs.interrupts import FINISH, StopRequests
from flaxformer_lite.runs.placement import explaining_memory
from flaxformer_lite.runs.plan import Plan, plan_training
from flaxformer_lite.runs.progress import DivergedError, Progress, Speedometer
from flaxformer_lite.runs.trainer import Trainer
from flaxformer_lite.runs.understanding import in_words, understood
from flaxformer_lite.runs.upgrading import gets_other_tokens
from flaxformer_lite.storage import checkpoints
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.storage.functions import arguments_fingerprint, code_fingerprint
from flaxformer_lite.storage.scores import held_out_scores, read_scores
from flaxformer_lite.storage.snapshot import discard, read_progress
from flaxformer_lite.storage.upgrade import upgraded_progress
from flaxformer_lite.tasks.combined import source_task_names
from flaxformer_lite.tasks.facts import Examples, Scoring
from flaxformer_lite.tasks.label_scores import warn_if_no_better
from flaxformer_lite.tasks.predictions import validates_examples, validation_scores
from flaxformer_lite.tasks.rewards import RewardError
from flaxformer_lite.tasks.scoring import examples_of
from flaxformer_lite.tasks.task import overrides
from flaxformer_lite.training.network import TASK
from flaxformer_lite.training.objective import Sums
from flaxformer_lite.training.optimizers import follows_schedule, rate_factor

logger = logging.getLogger(__name__)

LONG_RUN = 600
"""A default run of more seconds than this says so."""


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
        fingerprints = checked_fingerprints(plan.spec, origin)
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
    stored = plan.spec.stored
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
        self.fingerprints, self.began = fingerprints, time.monotonic()
        self.plan, self.directory, self.callbacks, self.views = plan, run, callbacks, views
        self.spec, self.settings, self.leads = (
            plan.spec,
            plan.spec.recipe.train,
            jax.process_index() == 0,
        )
        self.newest = next(iter(checkpoints.folders(run)), None)
        spec, peak, self.progress = self.spec, current_target().peak_flops, Progress()
        if self.newest and spec.stored:
            size = spec.stored.settings["train.batch_size"]
            self.progress = Progress(**upgraded_progress(read_progress(self.newest), size))
        self.flops = spec.workload.flops_per_token(spec.train_rows.length) // spec.task.sequences
        self.speed = Speedometer(peak and peak * len(plan.strategy.devices) / self.flops)
        self.has_default_length = not (spec.stored or spec.given.intersection(LENGTH_KEYS))
        self.restarted_at = spec.stored.data_restarted_at if spec.stored else None
        if spec.stored and spec.data.fingerprints["training"] != spec.stored.text["training"]:
            self.restarted_at = self.progress.step
        positions = None if self.restarted_at == self.progress.step else self.progress.streams
        self.feed = Feed(spec.train_rows, positions, self.progress.rows)
        self.saved = self.progress.step
        self.running: Sums | None = None
        self.stops, self.asked_to_log = StopRequests(), dict[str, float]()
        self.examples: Examples | None = None
        valid = spec.validation[0][0]
        self.prompts = []
        if overrides(spec.task, "closing_prompts"):
            self.prompts = valid.remember(
                f"closing {spec.task.name}", lambda: spec.task.closing_prompts(valid)
            )

    @property
    def _owes_validation(self) -> bool:
        """Say whether a reward failed while the newest checkpoint was being validated."""
        step, every = self.progress.step, self.settings.checkpoint_every or self.plan.steps
        is_due = self.newest is not None and (step == self.plan.steps or step % every == 0)
        return is_due and self.progress.valid_loss is None and bool(self.spec.recipe.reward)

    @property
    def _has_own_masks(self) -> bool:
        """Say whether the task has masks that the recipe does not declare. Its first step shows that."""
        if self.spec.stored:
            return self.spec.stored.has_own_masks
        is_unsaid = (
            self.spec.recipe.model.visibility == "causal" and "model.visibility" not in self.spec.given
        )
        return is_unsaid and "visible" in self.plan.objective.noticed

    def run(self) -> None:
        run, step = self.directory, self.progress.step
        if step >= self.plan.steps and not self._owes_validation:
            check_has_steps_left(self.spec.changes, run, step, self.plan.steps)
            logger.warning(f"{run.name} has already trained for {step} steps. Raise train.steps to go on.")
        else:
            self._train()
        if self.leads:
            best = checkpoints.best_of_each_scale(run, checkpoints.folders(run))[0]
            loss = checkpoints.valid_loss(best)
            bits = read_progress(best).get("bits_per_byte") or self._bits_per_byte([loss])
            metrics = {"step": int(best.name), "valid_loss": loss} | ({"bits_per_byte": bits} if bits else {})
            if confusion := read_progress(best).get("confusion"):
                warn_if_no_better(confusion, "the validation data")
            shown = []
            if not read_scores(run, int(best.name)) and self.held_out and not self._has_own_masks:
                seconds = time.monotonic() - self.began + (self.speed.seconds_for(step) or 0)
                shown = score_before_and_after(self.spec, run, int(best.name), self.held_out, seconds)
            scores = held_out_scores(run, int(best.name))
            self._tell("finish", metrics, samples=self.prompts, scores=scores, predictions=shown)

    @functools.cached_property
    def held_out(self) -> list[Sample]:
        return held_out_samples(self.spec)

    def _train(self) -> None:
        _ = self.held_out  # Now, so that the user's files are not needed again.
        with checkpoints.Saver(self.directory) as saver:
            trainer = self._start(saver)
            with self.stops, self._saving_if_input_fails(trainer, saver):
                self._steps(trainer, saver)
                saver.wait()
                if self.stops.pending(in_step=True) > FINISH:
                    logger.warning(f"Stopped at step {self.progress.step}. The same command resumes.")

    def _start(self, saver: checkpoints.Saver) -> Trainer:
        run, spec, strategy = self.directory, self.spec, self.plan.strategy
        base = run.path / "base"
        is_rescaled = self._announce_changes()
        if validates_examples(spec.task):  # Now, so that the user's files are not needed again.
            options = Scoring(tokenized=spec.recipe.data.tokenized, seed=self.settings.seed)
            self.examples = examples_of(
                *spec.validation[0], options, spec.task.validated_examples, is_validation=True
            )
        if self.leads:
            self._write_config(is_rescaled)
            run.rewind_metrics(self.progress.step if self.newest else -1)
            if not spec.stored:
                discard(base)  # From an attempt that never reached a checkpoint.
            for line in in_words(understood(self.plan)):
                logger.info(line)
            if self.newest:
                logger.info(f"Resuming {run.name} from step {self.progress.step}.")
            self._tell("start", {"parameters": count_parameters(spec.workload.specs)})
        wait_for_all("configured")
        newest = self.newest and run.store.fetched(self.newest)
        trainer = Trainer(self.plan, newest, run.store.fetched(base), self.progress.loss_scale)
        trainer.check_rows_are_apart(self.progress.rows)
        if spec.workload.keeps_base and not spec.stored:
            # No step overwrites the base, so it need not be copied to the host first.
            arrays = (strategy.one_copy if jax.process_count() == 1 else strategy.gather)(trainer.base)
            with checkpoints.Saver(run, frozen=True) as once:
                once.save(base, {"params": as_dicts(arrays)}, {})
        if spec.recipe.init and not self.newest:
            self._validate(trainer)  # What fine-tuning has to beat.
        if self.newest and self._owes_validation:
            self._validate(trainer)
            saver.amend(self.newest, dataclasses.asdict(self.progress))
        return trainer

    def _announce_changes(self) -> bool:
        """Say what differs from the stored run, and return whether validation now measures something else."""
        spec, run, step = self.spec, self.directory, self.progress.step
        if spec.stored is None:
            return False
        notices, afresh = (
            list(spec.changes.values()),
            f"the best checkpoint is chosen among those after step {step:,}.",
        )
        is_rescaled = rescales_validation(spec.recipe, spec.task, spec.request, spec.stored)
        is_unchecked = (
            self.progress.is_upgraded and not is_rescaled and step not in spec.stored.rescaled_after
        )
        if spec.data.has_changed or (is_unchecked and gets_other_tokens(self.plan, run, self.progress)):
            is_rescaled = True
            notices.append(
                f"{run.name} began under an earlier release, and its data now gives other tokens. It goes on "
                f"from its weights, and {afresh}"
            )
            if spec.data.fingerprints["validation"] != spec.stored.text["validation"]:
                notices.append("Its validation examples differ too, so it may have trained on some of them.")
        elif is_rescaled:
            notices.append(f"The validation loss now measures something else, so {afresh}")
        for notice in notices if self.leads else ():
            logger.warning(notice)
        return is_rescaled

    def _write_config(self, is_rescaled: bool) -> None:
        spec, functions, step, run = (
            self.spec,
            self.spec.request.functions,
            self.progress.step,
            self.directory,
        )
        assert spec.tokenizer is not None
        changes = [old for old in spec.stored.rescaled_after if old <= step] if spec.stored else []
        branch = run.read_config().start.branch if spec.stored else None
        own, source_tasks = (
            flatten(spec.workload.trained.get(TASK, {})),
            source_task_names(spec.task, len(spec.validation)),
        )
        kept = {"began_in_format", "roles_by_rank", "holds_out"}
        run.write_config(
            spec.recipe.settings(),
            spec.tokenizer,
            **spec.stored.model_dump(include=kept) if spec.stored else {},
            text=spec.data.fingerprints,
            columns=spec.data.columns,
            task=source_tasks[0],
            source_tasks=source_tasks,
            task_defaults={key.removeprefix("train."): x for key, x in spec.request.own_settings.items()},
            task_shapes={path: param.shape for path, param in own.items()},
            code={key: code_fingerprint(function) for key, function in functions.items()},
            arguments={key: arguments_fingerprint(function) for key, function in functions.items()},
            start=spec.start.model_copy(update=dict(branch=branch, fingerprints=self.fingerprints)),
            rescaled_after=[*changes, step] if is_rescaled else changes,
            changed_keys=sorted({*spec.changes, *spec.stored.changed_keys}) if spec.stored else [],
            data_restarted_at=self.restarted_at,
            has_own_masks=self._has_own_masks,
            flops_per_token=self.flops,
            parameters=count_parameters(spec.workload.specs),
        )
        run.write_data_plan(spec.data.plan.model_dump(exclude_defaults=True) if spec.data.plan else None)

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
        if self.leads and not self.saved and self._has_own_masks:
            self._write_config(is_rescaled=False)
        self.saved = step = self.progress.step
        self.progress.is_kept, self.progress.is_upgraded = self._keeps(step), False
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
        except (RewardError, StreamError, MediaError) as error:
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
        self._say_if_long()
        if progress.skipped_in_a_row == 1 and self.leads:
            logger.warning(f"Step {progress.step} was skipped: its loss or gradient is not finite.")
        means = {
            name: sums[name] / (sums["count"] or 1) for name in sums.keys() - {"count", "grad_norm", "tokens"}
        }
        self._tell("step", {"train_loss": means.pop("loss"), **means, **speed})
        if progress.unlogged_tokens and (progress.step % self.settings.log_every == 0 or is_last):
            row = progress.take_row() | {name: speed[name] for name in speed.keys() & {"utilization"}}
            self._tell("log", {"step": progress.step, **row, **self._rate(), **self.feed.take_row()})

    def _say_if_long(self) -> None:
        """Say once, at the start, how long a run of the default length will take."""
        if not self.has_default_length or (seconds := self.speed.seconds_for(self.plan.steps)) is None:
            return
        self.has_default_length = False
        if seconds > LONG_RUN and self.leads:
            length = f"{seconds / 3600:,.1f} hours" if seconds > 7200 else f"{seconds / 60:.0f} minutes"
            logger.warning(
                f"These {self.plan.steps:,} steps will take about {length}. For a shorter run, stop it and "
                f"set train.steps: {max(1, round(self.plan.steps * LONG_RUN / seconds)):,} take ten minutes."
            )

    def _rate(self) -> dict[str, float]:
        """Return the learning rate of the last update, if the schedule is ours."""
        config = self.spec.recipe.optimizer
        factor = float(rate_factor(config, self.plan.steps, self.progress.step - 1, np))
        is_ours = follows_schedule(self.spec.request.functions.get("optimizer.function"))
        return {"learning_rate": config.learning_rate * factor} if is_ours else {}

    def _validate(self, trainer: Trainer) -> None:
        sources, data = self.spec.validation, self.spec.recipe.data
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
        model, samples, task = trainer.model(), trainer.samples, self.spec.task
        has_whole_model = self.plan.strategy.name == "pmap" or jax.process_count() == 1
        if self.examples is not None and self.leads and has_whole_model:
            found = validation_scores(task, model, self.examples)
            samples, self.progress.confusion = found.get("samples", samples), found.get("confusion")
            more: dict[str, Any] = {
                f"valid_{name}": found.get(name) for name in task.validated_metrics or found
            }
            row |= {n: float(x) for n, x in more.items() if n not in row and hasattr(x, "__float__")}
        self._tell("validation", {"step": self.progress.step, **row}, model=model, samples=samples)

    def _bits_per_byte(self, losses: Sequence[float]) -> float | None:
        """Over all the validation text, if its targets spell text."""
        rows = [rows for _, rows in self.spec.validation]
        predicts = self.spec.recipe.model.predicts_next_token and not self._has_own_masks
        if len(rows) != len(losses) or not (predicts and all(each.bytes for each in rows)):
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
