"""Sweeps: named variants, or a grid, of one recipe, each trained with several seeds."""

import dataclasses
import itertools
import json
import logging
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pydantic

from flaxformer_lite.addresses import is_remote, redacted, shown
from flaxformer_lite.data.locations import is_pinned
from flaxformer_lite.data.settings import Data
from flaxformer_lite.errors import UserError, argument, first_problem, suggestion
from flaxformer_lite.hardware.process import Parallel, start_devices
from flaxformer_lite.inference.loading import load_model
from flaxformer_lite.layers.parameters import flatten
from flaxformer_lite.model.specs import active_size, count_parameters, model_specs
from flaxformer_lite.recipes.other_models import check_unchanged, fingerprints_by_name
from flaxformer_lite.recipes.request import (
    Location,
    Request,
    anchored,
    import_function,
    make_request,
    override,
    parse_overrides,
    plain,
    read_toml,
)
from flaxformer_lite.recipes.resolving import resolve
from flaxformer_lite.recipes.resuming import has_other_arguments
from flaxformer_lite.recipes.schema import make_recipe, section
from flaxformer_lite.recipes.secrets import remove_stored_secrets
from flaxformer_lite.runs.events import Callback, Event
from flaxformer_lite.runs.loop import run_training
from flaxformer_lite.runs.plan import plan_draft
from flaxformer_lite.runs.progress import DivergedError
from flaxformer_lite.runs.spending import spent
from flaxformer_lite.runs.sweep_tables import csv_table, markdown_table, summary
from flaxformer_lite.storage.checkpoints import best_of_each_scale, folders
from flaxformer_lite.storage.directory import RunConfig, RunDirectory
from flaxformer_lite.storage.files import write_atomically
from flaxformer_lite.storage.functions import code_fingerprint
from flaxformer_lite.storage.scores import StoredScores, read_scores
from flaxformer_lite.storage.upgrade import FORMAT
from flaxformer_lite.tasks.facts import Settings
from flaxformer_lite.tasks.language_modelling import small_text_defaults

logger = logging.getLogger(__name__)

MAX_RUNS = 10_000
MARKER = ".sweep"
"""Marks a sweep's folder, and lists each variant's runs."""
_NOT_TABULATED = re.compile(
    r"step|tokens|grad_norm|skipped|utilization|learning_rate|data_wait|(?!valid_loss).*\.\d+"
)
_ANOTHER_OUT = f"Choose another {argument('out')}."


class _SweepFile(pydantic.BaseModel, extra="forbid"):
    recipe: str | None = None
    seeds: list[int] = pydantic.Field([0], min_length=1)
    measure: str | None = None
    base: dict[str, Any] = {}
    variants: dict[str, dict[str, Any]] = {}
    grid: dict[str, Any] = {}


class _Record(pydantic.BaseModel, strict=True):
    """A finished trial: its figures, or None if it diverged, and all that they depend on."""

    settings: dict[str, Any]
    result: dict[str, float] | None
    text: dict[str, str] | None = None
    code: dict[str, str] | None = None
    measure: str | None = "unknown"


@dataclasses.dataclass(frozen=True)
class Trial:
    variant: str
    request: Request
    folder: Path


class Sweep:
    """Reading the file checks every variant's settings, so that a typo in the last stops the first."""

    def __init__(self, file: Location, out: Location, overrides: Settings) -> None:
        if is_remote(os.fspath(out)):
            raise UserError(f"A sweep needs a folder as its {argument('out')}. To use a bucket, mount it.")
        self.out, folder = Path(out).expanduser(), Path(file).expanduser().parent
        try:
            sweep = _SweepFile(**read_toml(file))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            hint = (
                suggestion(key, _SweepFile.model_fields)
                if first["type"] == "extra_forbidden"
                else first["msg"]
            )
            raise UserError(f"{file} cannot have {key!r} as it is. {hint}") from error
        self.measure = import_function(sweep.measure, folder) if sweep.measure else None
        base = (
            anchored(read_toml(folder / sweep.recipe), (folder / sweep.recipe).parent) if sweep.recipe else {}
        )
        base = override(parse_overrides(base), parse_overrides(anchored(sweep.base, folder)))
        self.trials: list[Trial] = []
        self.points: dict[str, Settings] = {}
        self._moves: dict[Path, Path] = {}
        """Earlier releases named a variant's folder after a whole address."""
        for number, (variant, point, changes) in enumerate(_variants(sweep, folder), 1):
            name = _label(variant, point)
            if redacted(point) != point:  # Addresses may differ only in their secrets.
                old, name = name, f"{number}, {_label(variant, redacted(point))}"
                self._moves[self._place(old)] = self._place(name)
            self.points[name], place = redacted(point), self._place(name)
            if any(trial.folder.parent == place for trial in self.trials):
                raise UserError(f"Two variants in {file} would share the folder {place}. Rename {name!r}.")
            settings = override(override(base, parse_overrides(changes)), overrides)
            if settings.get("parallel.distributed") or settings.get("parallel.coordinator"):
                raise UserError(
                    "A sweep runs on one host. Leave out parallel.distributed and parallel.coordinator."
                )
            for seed in dict.fromkeys(sweep.seeds):
                request = make_request(settings, {"train.seed": seed}, folder=folder)
                self.trials.append(Trial(name, request, place / f"seed-{seed}"))

    def _place(self, name: str) -> Path:
        return self.out / (re.sub(r"[^\w=+-]+", "_", name)[:100] or "_")

    def run(
        self, train: Callable[[Request, RunDirectory, list[Callback]], None] = run_training
    ) -> list[dict[str, Any]]:
        """Train what is not done yet, write the tables, and return a row for each variant."""
        marker = self.out / MARKER
        if self.out.exists() and not marker.exists() and (not self.out.is_dir() or any(self.out.iterdir())):
            raise UserError(f"{self.out} holds other files and is not a sweep. {_ANOTHER_OUT}")
        for old, new in self._moves.items():
            if old.exists() and not new.exists():
                old.rename(new)
        places = {trial.variant: trial.folder.parent.name for trial in self.trials}
        seeds = list(dict.fromkeys(trial.folder.name for trial in self.trials))
        write_atomically(marker, json.dumps({"variants": places, "seeds": seeds}))
        results: dict[str, list[dict[str, float] | None]] = {}
        kept, counts = self._earlier_defaults(), None
        for number, trial in enumerate(self.trials, 1):
            request = dataclasses.replace(
                trial.request, kept_defaults=kept, is_trial=True, scored_examples=counts
            )
            if kept and not RunDirectory(trial.folder).has_trained:
                request = _with_earlier_rates(request)
            trial = dataclasses.replace(trial, request=request)
            logger.info(f"[{number}/{len(self.trials)}] {trial.variant}, {trial.folder.name}")
            if (result := self._result(trial, train)) and "flops" not in result and trial.folder.exists():
                result = result | _cost(RunDirectory(trial.folder))  # Earlier formats did not record it.
            results.setdefault(trial.variant, []).append(result)
            if result and not counts and (stored := _stored_scores(RunDirectory(trial.folder))):
                counts = stored.counts
        rows = [summary(name, self.points[name], found) for name, found in results.items()]
        write_atomically(self.out / "results.md", markdown_table(rows))
        write_atomically(self.out / "results.csv", csv_table(rows))
        return rows

    def _earlier_defaults(self) -> Settings:
        """Find the defaults that have changed since the first trial ran, so that the rest get the same."""
        begun = [trial for trial in self.trials if RunDirectory(trial.folder).has_trained]
        if len(begun) in (0, len(self.trials)):
            return {}
        request, stored = begun[0].request, RunDirectory(begun[0].folder).read_config()
        if stored.began_in_format == FORMAT:
            return {}
        lenient = dataclasses.replace(request, kept_defaults={"data.max_left_out": 1.0})
        before, now = (
            make_recipe(stored.settings).settings(),
            plan_draft(resolve(_with_earlier_rates(lenient))).spec.recipe.settings(),
        )
        fitted = ("model.vocab_size", "train.checkpoint_every", "optimizer.warmup_steps")
        keys = [
            key for key in now if key.startswith(("train.", "optimizer.", "model.")) and key not in fitted
        ]
        changed = {
            key: before.get(key)
            for key in keys
            if before.get(key) != now[key] and key not in request.settings
        }
        return changed | {"data.overlap": True, "data.max_left_out": 1.0}

    def _result(self, trial: Trial, train: Callable[..., None]) -> dict[str, float] | None:
        """Figures are reused only while the settings, the text and the user's code are what they were."""
        path, run, request = trial.folder.with_suffix(".json"), RunDirectory(trial.folder), trial.request
        code = {key: code_fingerprint(function) for key, function in request.functions.items()}
        done = _read_record(path) if path.exists() else None
        if done and redacted(done.settings) != done.settings:
            remove_stored_secrets(run)
            done.settings = redacted(done.settings)
            write_atomically(path, json.dumps(done.model_dump(), indent=2))
        text = (_fingerprints(request, run) if done or run.has_trained else None) or (done and done.text)
        record = _Record(
            settings=redacted(request.settings), result=None, text=text or None, code=code,
            measure=self.measure and code_fingerprint(self.measure),
        )  # fmt: skip
        if run.has_trained:
            _refuse_changes(trial, done.settings if done else record.settings, run.read_config(), record)
            init, teacher = map(request.settings.get, ("init", "teacher"))
            check_unchanged(run, run.read_config().start, fingerprints_by_name(init, teacher, request.parts))
        if (
            done
            and done.settings == record.settings
            and (run.has_trained or done.text in (None, text))
            and done.code in (None, code)
        ):
            if done.result is None or done.measure == record.measure or not run.has_trained:
                return done.result
            best: dict[str, float] = {
                name: done.result[name] for name in ("valid_loss", "bits_per_byte") if name in done.result
            }
            record.result = self._figures(trial, best)
        else:
            events: dict[str, Event] = {}
            start_devices(section(Parallel, request.settings))
            try:
                train(request, run, [lambda event: events.update({event.kind: event})])
                record.result = self._figures(trial, dict(events["finish"].metrics))
            except DivergedError as error:
                logger.warning(str(error))
            record.text = run.read_config().text
        write_atomically(path, json.dumps(record.model_dump(), indent=2))
        return record.result

    def _figures(self, trial: Trial, best: dict[str, float]) -> dict[str, float]:
        """Return the best checkpoint's validation metrics, and the last value of each other metric."""
        run, parts = RunDirectory(trial.folder), trial.request.parts
        config = make_recipe(run.read_config().settings).model
        specs, rows = model_specs(config, parts), run.read_metrics()
        figures: dict[str, float] = {"parameters": count_parameters(specs)}
        if (active := sum(active_size(config, spec) for spec in flatten(specs).values())) != figures[
            "parameters"
        ]:
            figures["active_parameters"] = active
        for row in rows:
            figures |= row if row.get("valid_loss", best["valid_loss"]) == best["valid_loss"] else {}
        figures = {
            name: value for name, value in (figures | best).items() if not _NOT_TABULATED.fullmatch(name)
        }
        for name, score in stored.scores.items() if (stored := _stored_scores(run)) else ():
            if score.examples:  # The others are validation's.
                figures |= {
                    "scored_examples": max(score.examples, figures.get("scored_examples", 0)),
                    name: score.after,
                }
                figures |= {} if score.before is None else {f"{name}_before": score.before}
        figures |= _cost(run)
        if self.measure:
            measured = self.measure(load_model(trial.folder, parts=parts))
            try:
                figures |= {str(name): float(value) for name, value in measured.items()}
            except (AttributeError, TypeError, ValueError) as error:
                raise UserError(
                    f"The sweep's measure must return a dict of numbers, not {measured!r}."
                ) from error
        return figures


def _with_earlier_rates(request: Request) -> Request:
    """Give a trial on a small text the optimizer and the dropout that earlier releases chose for one."""
    given = request.kept_defaults | request.settings
    today, found = small_text_defaults(given), resolve(request).recipe.settings()
    if any(found[key] != today[key] for key in today.keys() - given.keys()):
        return request
    rate = given.get("optimizer.learning_rate", 0.01)
    earlier = dict(
        learning_rate=rate, adam_learning_rate=None, weight_decay=0.4, momentum=0.9, decay_fraction=0.7
    )
    kept = {f"optimizer.{name}": value for name, value in earlier.items()} | {"model.dropout": 0.1}
    return dataclasses.replace(request, kept_defaults=kept | request.kept_defaults)


def _stored_scores(run: RunDirectory) -> StoredScores | None:
    best = best_of_each_scale(run, folders(run))
    return read_scores(run, int(best[0].name)) if best else None


def _cost(run: RunDirectory) -> dict[str, float]:
    return {name: value for name, value in spent(run).items() if name != "parameters"} if run.is_run else {}


def sweep_runs(folder: Path) -> dict[str, list[RunDirectory]]:
    """Return each variant's runs.

    Format 1's marker is empty, so there the variants go by their folders' names.
    """
    try:
        listed = json.loads((folder / MARKER).read_bytes())
        return {
            name: [RunDirectory(folder / place / seed) for seed in listed["seeds"]]
            for name, place in listed["variants"].items()
        }
    except (ValueError, TypeError, KeyError, AttributeError):
        places = sorted({seed.parent for seed in folder.glob("*/seed-*")})
        return {
            place.name: [RunDirectory(p) for p in sorted(place.glob("seed-*")) if p.is_dir()]
            for place in places
        }


def _read_record(path: Path) -> _Record:
    try:
        return _Record.model_validate(json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        cause = first_problem(error) if isinstance(error, pydantic.ValidationError) else error
        raise UserError(
            f"{path} is damaged ({cause}). Delete it, and its figures are worked out again."
        ) from error


def _fingerprints(request: Request, run: RunDirectory) -> dict[str, str] | None:
    """Fingerprint the data as it is now, or return None if its stored names must stand for it."""
    paths = section(Data, request.settings).paths
    is_ambiguous = any(shown(path) != path and not is_pinned(path) for path in paths)
    if not is_ambiguous and any(is_remote(p) or not os.path.exists(os.path.expanduser(p)) for p in paths):
        return None
    return resolve(request, run if run.has_trained else None).data.fingerprints


def _refuse_changes(trial: Trial, before: Settings, stored: RunConfig, now: _Record) -> None:
    """Refuse changes to a trial that has trained.

    A finished run would take no step after a change, and its old figures would stand for the new state.
    """
    for key in sorted(before.keys() | now.settings.keys()):
        old, new = before.get(key), now.settings.get(key)
        longer = key == "train.steps" and (new or 0) > (old if isinstance(old, int) else math.inf)
        if (
            old != new
            and not longer
            and (key == "data.weights" or not key.startswith(("data.", "parallel.")))
        ):
            raise UserError(
                f"{trial.folder} was trained with {key} = {old}, and now it is {new}. {_ANOTHER_OUT}"
            )
    if now.text and now.text != stored.text:
        raise UserError(
            f"The data has changed since {trial.folder} was trained: it is another text. {_ANOTHER_OUT}"
        )
    for key, fingerprint in (now.code or {}).items():
        if key not in stored.code:
            logger.warning(
                f"{trial.folder} did not record the code of {key}. "
                "If that has changed, its figures are stale."
            )
        elif stored.code[key] != fingerprint or has_other_arguments(
            key, trial.request.functions[key], stored
        ):
            raise UserError(
                f"The code of {key} ({now.settings[key]}) has changed since {trial.folder} was trained. "
                f"{_ANOTHER_OUT}"
            )


def _variants(sweep: _SweepFile, folder: Path) -> Iterator[tuple[str, Settings, Settings]]:
    grid = plain(sweep.grid)
    if not (grid or sweep.variants) or not all(
        isinstance(values, list) and values for values in grid.values()
    ):
        raise UserError(
            "A sweep needs [variants.NAME] tables, or a [grid] that gives each key a list of values."
        )
    points = list(itertools.islice(itertools.product(*grid.values()), MAX_RUNS + 1))
    if len(points) * max(1, len(sweep.variants)) * len(sweep.seeds) > MAX_RUNS:
        raise UserError(f"A sweep may have at most {MAX_RUNS:,} runs.")
    for (name, changes), values in itertools.product((sweep.variants or {"": {}}).items(), points):
        point = dict(zip(grid, values, strict=True))
        yield name, point, anchored(plain(changes) | point, folder)


def _label(variant: str, point: Settings) -> str:
    labels = [variant, *(f"{key.rpartition('.')[2]}={value}" for key, value in point.items())]
    return ", ".join(filter(None, labels))
