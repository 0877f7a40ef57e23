"""The training loop: step, log, validate, save."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import jax

from flaxformer_lite.errors import UserError
from flaxformer_lite.model.specs import count_parameters
from flaxformer_lite.runs import checkpoints
from flaxformer_lite.runs.costs import flops_per_token, peak_flops
from flaxformer_lite.runs.dataset import DownloadBar
from flaxformer_lite.runs.directory import RunDirectory
from flaxformer_lite.runs.evaluation import translation_scores
from flaxformer_lite.runs.events import Callback, Event
from flaxformer_lite.runs.interrupts import StopRequests
from flaxformer_lite.runs.loading import open_model
from flaxformer_lite.runs.placement import explaining_memory
from flaxformer_lite.runs.plan import Plan, make_plan
from flaxformer_lite.runs.process import join_hosts, split_cpu, wait_for_all
from flaxformer_lite.runs.recipe import Parallel, section
from flaxformer_lite.runs.request import Request
from flaxformer_lite.runs.snapshot import read_notes
from flaxformer_lite.runs.trainer import Trainer
from flaxformer_lite.runs.translation import translate_all

logger = logging.getLogger(__name__)

MAX_SKIPPED_IN_A_ROW = 10


class DivergedError(UserError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"Training diverged: the loss is not finite at step {step}, and no checkpoint holds that state. "
            "Try a lower optimizer.learning_rate, more optimizer.warmup_steps, or model.dtype=float32."
        )


@dataclasses.dataclass
class Progress:
    """All that the loop remembers besides the arrays. It is saved with them."""

    step: int = 0
    tokens: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    grad_norm: float = 0.0
    unlogged_loss: float = 0.0
    unlogged_tokens: int = 0
    valid_loss: float | None = None


def run_training(
    request: Request, run: RunDirectory, callbacks: Sequence[Callback] = (), bar: DownloadBar | None = None
) -> None:
    """Train from the start, or from the newest sound checkpoint, up to `train.steps`."""
    parallel = section(Parallel, request.settings)
    if parallel.cpu_devices:
        split_cpu(parallel.cpu_devices)
    join_hosts(parallel)
    leads = jax.process_index() == 0
    run.check_usable()
    with run.locked() if leads else contextlib.nullcontext(), explaining_memory():
        plan = make_plan(request, run, bar)
        wait_for_all("planned")
        if leads:
            checkpoints.tidy(run)
        wait_for_all("tidied")
        _Loop(plan, run, callbacks if leads else (), leads).run()
        wait_for_all("finished")


class _Loop:
    def __init__(self, plan: Plan, run: RunDirectory, callbacks: Sequence[Callback], leads: bool) -> None:
        self.plan, self.directory, self.callbacks, self.leads = plan, run, callbacks, leads
        self.settings, self.steps = plan.recipe.train, plan.recipe.train.steps or 0
        self.newest = next(iter(checkpoints.folders(run)), None)
        if plan.recipe.init and not (self.newest or plan.start_from or plan.recipe.lora.rank):
            # Every checkpoint was damaged, so fine-tuning starts again from its model.
            self.plan = dataclasses.replace(plan, start_from=open_model(plan.recipe.init, parts=plan.parts))
        self.progress = Progress(**read_notes(self.newest)) if self.newest else Progress()
        self.clock: float | None = None
        self.timed_tokens, self.timed_seconds = 0.0, 0.0
        peak = peak_flops(plan.strategy.devices[0].device_kind)
        flops = flops_per_token(plan.recipe.model, plan.specs, plan.train_rows.length)
        self.peak_tokens_per_second = peak and peak * len(plan.strategy.devices) / flops

    def run(self) -> None:
        run, plan, step = self.directory, self.plan, self.progress.step
        if step >= self.steps:
            logger.warning(f"{run.name} has already trained for {step} steps. Raise train.steps to go on.")
        else:
            with checkpoints.Saver(run) as saver:
                trainer = self._start(saver)
                with StopRequests() as stops:
                    self._steps(trainer, saver, stops)
                    saver.wait()
        if self.leads:
            best = min(checkpoints.folders(run), key=checkpoints.valid_loss)
            loss = checkpoints.valid_loss(best)
            bits = loss * plan.valid_rows.tokens / plan.valid_bytes / math.log(2)
            self._tell("finish", {"step": int(best.name), "valid_loss": loss, "bits_per_byte": bits})

    def _start(self, saver: checkpoints.Saver) -> Trainer:
        run, plan, strategy = self.directory, self.plan, self.plan.strategy
        base = run.path / "base"
        if self.leads:
            run.write_config(plan.recipe, plan.tokenizer, plan.text_record)
            run.rewind_metrics(self.progress.step if self.newest else -1)
            if plan.start_from:
                checkpoints.discard(base)  # From an attempt that never reached a checkpoint.
            parameters = count_parameters(plan.specs)
            logger.info(
                f"{parameters:,} parameters; {self.steps:,} steps of {self.settings.batch_size} × "
                f"{plan.train_rows.length} over {plan.train_rows.tokens:,} tokens; strategy {strategy.name} "
                f"on {len(strategy.devices)} × {strategy.devices[0].device_kind}."
            )
            if self.newest:
                logger.info(f"Resuming {run.name} from step {self.progress.step}.")
            self._tell("start", {"parameters": parameters})
        wait_for_all("configured")
        trainer = Trainer(plan, self.newest, base)
        if plan.recipe.lora.rank and plan.start_from:
            saver.save(base, {"params": strategy.gather(trainer.base)}, {})
        if plan.recipe.init and not self.newest:
            self._validate(trainer)  # What fine-tuning has to beat.
        return trainer

    def _steps(self, trainer: Trainer, saver: checkpoints.Saver, stops: StopRequests) -> None:
        running = None
        for step in range(self.progress.step + 1, self.steps + 1):
            # A step's result is read once the next has started, so the device never waits for Python.
            previous, running = running, trainer.step(step - 1)
            if previous is not None:
                self._account(*trainer.read(previous))
            saver.check()
            stop = stops.pending(in_step=step % self.settings.log_every == 0)
            due = step == self.steps or step % (self.settings.checkpoint_every or self.steps) == 0
            if not (due or stop):
                continue
            self._account(*trainer.read(running))
            running, self.clock = None, None
            self.progress.valid_loss = self._validate(trainer) if due else None
            if due or not self.progress.skipped_in_a_row:
                saver.save(
                    self.directory.checkpoints / str(step),
                    trainer.arrays(),
                    dataclasses.asdict(self.progress),
                )
            if stop:
                saver.wait()
                logger.warning(f"Stopped at step {step}. The same command resumes.")
                raise stop

    def _account(self, loss: float, tokens: float, grad_norm: float) -> None:
        progress = self.progress
        progress.step += 1
        progress.tokens += round(tokens)
        if math.isfinite(loss) and math.isfinite(grad_norm):
            progress.skipped_in_a_row, progress.grad_norm = 0, grad_norm
            progress.unlogged_loss += loss
            progress.unlogged_tokens += round(tokens)
        else:
            progress.skipped += 1
            progress.skipped_in_a_row += 1
            if progress.skipped_in_a_row >= min(MAX_SKIPPED_IN_A_ROW, self.steps):
                raise DivergedError(progress.step - progress.skipped_in_a_row + 1)
            if progress.skipped_in_a_row == 1 and self.leads:
                logger.warning(f"Step {progress.step} was skipped: its loss or gradient is not finite.")

        speed = self._speed(tokens)
        self._tell("step", {"train_loss": loss / max(tokens, 1), **speed})
        if progress.unlogged_tokens and (
            progress.step % self.settings.log_every == 0 or progress.step == self.steps
        ):
            row = {"train_loss": progress.unlogged_loss / progress.unlogged_tokens}
            row |= {"grad_norm": progress.grad_norm, "tokens": progress.tokens}
            row |= {"skipped": progress.skipped} if progress.skipped else {}
            row |= {"utilization": speed["utilization"]} if "utilization" in speed else {}
            progress.unlogged_loss, progress.unlogged_tokens = 0.0, 0
            self._record("log", row)

    def _speed(self, tokens: float) -> dict[str, float]:
        """A moving average over steps alone, without compiling, validating and saving."""
        before, self.clock = self.clock, time.perf_counter()
        if before is not None:
            self.timed_tokens = 0.95 * self.timed_tokens + tokens
            self.timed_seconds = 0.95 * self.timed_seconds + self.clock - before
        if not self.timed_seconds:
            return {}
        speed = {"tokens_per_second": self.timed_tokens / self.timed_seconds}
        if self.peak_tokens_per_second:
            speed["utilization"] = speed["tokens_per_second"] / self.peak_tokens_per_second
        return speed

    def _validate(self, trainer: Trainer) -> float:
        row, samples = {"valid_loss": trainer.valid_loss()}, []
        if not math.isfinite(row["valid_loss"]):
            raise DivergedError(self.progress.step)
        model = trainer.model()
        whole = all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(model.params))
        if model.config.encoder_layers and self.leads and whole:
            sources, targets = zip(*self.plan.bleu_pairs, strict=True)
            outputs = [best[0][0] for best in translate_all(model._decoder, model.tokenizer, sources)[0]]
            row["valid_bleu"] = translation_scores(
                outputs, targets, tokenized=self.plan.recipe.data.tokenized
            )["bleu"]
            samples = list(zip(sources[:2], outputs, strict=False))
        self._record("validation", row, model=model, samples=samples)
        return row["valid_loss"]

    def _record(self, kind: Any, row: dict[str, Any], **details: Any) -> None:
        row = {"step": self.progress.step, **row}
        if self.leads:
            self.directory.append_metrics(row, sync=kind == "validation")
        self._tell(kind, row, **details)

    def _tell(self, kind: Any, metrics: dict[str, Any], **details: Any) -> None:
        for callback in self.callbacks:
            callback(Event(kind=kind, step=self.progress.step, steps=self.steps, metrics=metrics, **details))
