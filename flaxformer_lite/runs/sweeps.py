"""Sweeps: named variants, or a grid, of one recipe, each trained with several seeds."""

import csv
import dataclasses
import io
import itertools
import json
import logging
import math
import re
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pydantic

from flaxformer_lite.errors import UserError, suggestion
from flaxformer_lite.runs.directory import RunDirectory
from flaxformer_lite.runs.events import Callback, Event
from flaxformer_lite.runs.loading import load_model
from flaxformer_lite.runs.loop import DivergedError, run_training
from flaxformer_lite.runs.recipe import Settings
from flaxformer_lite.runs.request import (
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
from flaxformer_lite.text.storage import write_atomically

logger = logging.getLogger(__name__)

MAX_RUNS = 10_000


class _SweepFile(pydantic.BaseModel, extra="forbid"):
    recipe: str | None = None
    seeds: list[int] = pydantic.Field([0], min_length=1)
    measure: str | None = None
    base: dict[str, Any] = {}
    variants: dict[str, dict[str, Any]] = {}
    grid: dict[str, Any] = {}


@dataclasses.dataclass(frozen=True)
class Trial:
    variant: str
    request: Request
    folder: Path


class Sweep:
    """Reading the file checks every variant's settings, so that a typo in the last stops the first."""

    def __init__(self, file: Location, out: Location, overrides: Settings) -> None:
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
        for name, changes in _variants(sweep, folder):
            place = self.out / (re.sub(r"[^\w=+-]+", "_", name)[:100])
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

    def run(
        self, train: Callable[[Request, RunDirectory, list[Callback]], None] = run_training
    ) -> list[dict[str, Any]]:
        """Train what is not done yet, write the tables, and return a row for each variant."""
        marker = self.out / ".sweep"
        if self.out.exists() and not marker.exists() and (not self.out.is_dir() or any(self.out.iterdir())):
            raise UserError(
                f"{self.out} holds other files and is not a sweep. Choose a new folder with --out."
            )
        write_atomically(marker, "")
        results: dict[str, list[dict[str, float] | None]] = {}
        for number, trial in enumerate(self.trials, 1):
            logger.info(f"[{number}/{len(self.trials)}] {trial.variant}, {trial.folder.name}")
            results.setdefault(trial.variant, []).append(self._result(trial, train))
        rows = [_summary(name, found) for name, found in results.items()]
        write_atomically(self.out / "results.md", markdown_table(rows))
        write_atomically(self.out / "results.csv", _csv_table(rows))
        return rows

    def _result(self, trial: Trial, train: Callable[..., None]) -> dict[str, float] | None:
        """The trial's figures, or None if it diverged."""
        record = trial.folder.with_suffix(".json")
        run, events = RunDirectory(trial.folder), dict[str, Event]()
        if record.exists():
            done = json.loads(record.read_bytes())
            if done["settings"] == trial.request.settings:
                return done["result"]
            if run.has_trained:
                _refuse_changes(trial, done["settings"])
        result = None
        try:
            train(trial.request, run, [lambda event: events.update({event.kind: event})])
        except DivergedError as error:
            logger.warning(str(error))
        else:
            rows, best = run.read_metrics(), events["finish"].metrics
            result = {"train_loss": [row["train_loss"] for row in rows if "train_loss" in row][-1]}
            result |= {"valid_loss": best["valid_loss"], "bits_per_byte": best["bits_per_byte"]}
            for row in rows:
                if row["step"] == best["step"] and "valid_bleu" in row:
                    result["valid_bleu"] = row["valid_bleu"]
            if self.measure:
                measured = self.measure(load_model(trial.folder, parts=trial.request.parts))
                result |= {name: float(value) for name, value in measured.items()}
        write_atomically(record, json.dumps({"settings": trial.request.settings, "result": result}, indent=2))
        return result


def _refuse_changes(trial: Trial, before: Settings) -> None:
    """A finished run would take no step under new settings, and its old figures would stand for them."""
    now = trial.request.settings
    for key in sorted(before.keys() | now.keys()):
        longer = key == "train.steps" and now.get(key, 0) > before.get(key, math.inf)
        if before.get(key) != now.get(key) and not longer and not key.startswith(("data.", "parallel.")):
            raise UserError(
                f"{trial.folder} was trained with {key} = {before.get(key)}, and now it is {now.get(key)}. "
                "Choose another --out."
            )


def _variants(sweep: _SweepFile, folder: Path) -> Iterator[tuple[str, Settings]]:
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
        labels = [name, *(f"{key.rpartition('.')[2]}={value}" for key, value in point.items())]
        yield ", ".join(filter(None, labels)), anchored(plain(changes) | point, folder)


def _summary(variant: str, results: list[dict[str, float] | None]) -> dict[str, Any]:
    finished = [result for result in results if result is not None]
    row: dict[str, Any] = {
        "variant": variant,
        "seeds": len(results),
        "diverged": len(results) - len(finished),
    }
    for name in finished[0] if finished else ():
        values = [result[name] for result in finished if name in result]
        mean = statistics.fmean(values)
        row |= {
            name: mean,
            f"{name}_std": (sum((v - mean) ** 2 for v in values) / max(len(values) - 1, 1)) ** 0.5,
        }
    return row


def _columns(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def markdown_table(rows: list[dict[str, Any]]) -> str:
    """Each figure as its mean ± its sample standard deviation over the seeds that finished."""

    def escaped(text: str) -> str:
        return re.sub(r"([\\`*\[\]<>|$&]|\b_|_\b)", r"\\\1", " ".join(text.split()))

    def cell(row: dict[str, Any], name: str) -> str:
        if f"{name}_std" in row:
            return f"{row[name]:.4g} ± {row[f'{name}_std']:.2g}"
        return escaped(str(row.get(name, "")))

    names = [name for name in _columns(rows) if not name.endswith("_std")]
    lines = [
        list(map(escaped, names)),
        ["---"] * len(names),
        *([cell(row, name) for name in names] for row in rows),
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _csv_table(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _columns(rows), lineterminator="\n")
    writer.writeheader()
    # A spreadsheet would run a name that starts like a formula.
    writer.writerows(row | {"variant": re.sub(r"^(?=[=+@-])", "'", row["variant"])} for row in rows)
    return text.getvalue()
