"""The calls that join runs to views: what the commands do, from Python."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from flaxformer_lite.errors import UserError
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.pretrained.writing import write_pretrained
from flaxformer_lite.runs.directory import RunDirectory
from flaxformer_lite.runs.events import Callback
from flaxformer_lite.runs.loading import load_model
from flaxformer_lite.runs.loop import run_training
from flaxformer_lite.runs.model import Model
from flaxformer_lite.runs.request import (
    Location,
    Locations,
    Overrides,
    Request,
    make_request,
    parse_overrides,
)
from flaxformer_lite.runs.sweeps import Sweep
from flaxformer_lite.views.plots import plot_groups
from flaxformer_lite.views.progress import ProgressView
from flaxformer_lite.views.tensorboard import TensorBoardLog
from flaxformer_lite.views.terminal import DownloadBar, showing_notices, tracker


def train(
    recipe: Location | Mapping[str, Any] | None = None,
    *,
    data: Locations | None = None,
    source: Location | None = None,
    target: Location | None = None,
    valid_data: Locations | None = None,
    valid_source: Location | None = None,
    valid_target: Location | None = None,
    init: Location | None = None,
    out: Location | None = None,
    overrides: Overrides | None = None,
    parts: Parts | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
) -> Model:
    """Train in the run directory `out`, or resume there, and return the best checkpoint.

    `recipe` is a TOML file, a preset's name or a mapping; `overrides` changes its keys, as in
    `{"train.steps": 500}`. What neither sets is fitted to the data. Each callback is given every `Event`.
    """
    files = dict(
        train=data,
        source=source,
        target=target,
        valid=valid_data,
        valid_source=valid_source,
        valid_target=valid_target,
    )
    request = make_request(
        recipe, _with_files(overrides, files) | parse_overrides({"init": init} if init else {}), parts
    )
    run = RunDirectory(default_out(recipe, data or source, init) if out is None else out)
    with showing_notices() if progress else contextlib.nullcontext():
        _train_in_view(request, run, callbacks, progress=progress)
        if jax.process_index() == 0:
            plot_groups({run.path.name: [run]}, run.path / "loss.png")
        return load_model(run.path, parts=request.parts)


def load(
    model: Location, *, checkpoint: str | int = "best", dtype: Any = None, parts: Parts | None = None
) -> Model:
    """Open a run directory, a Hugging Face folder, or a model on the hub by its name.

    `checkpoint` is "best", "latest" or a step. Weights are float32 unless `dtype` is "bfloat16". A run
    that swapped parts needs them again in `parts`: loading never imports code.
    """
    return load_model(model, checkpoint=checkpoint, dtype=dtype, parts=parts, track=tracker("Loading"))


def export(model: Model, *, out: Location) -> None:
    """Write a folder that transformers loads with `from_pretrained`, for a GPT-2, Llama or T5 shape."""
    if model.parts:
        raise UserError(f"This model has its own {', '.join(model.parts)}, which transformers does not have.")
    write_pretrained(model.params, model.config, model.tokenizer, Path(out).expanduser())


def sweep(
    file: Location,
    *,
    out: Location,
    data: Locations | None = None,
    source: Location | None = None,
    target: Location | None = None,
    overrides: Overrides | None = None,
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Run, or resume, a sweep. Writes results.md, results.csv and loss.png, and returns a row per variant."""
    planned = Sweep(file, out, _with_files(overrides, dict(train=data, source=source, target=target)))
    with showing_notices() if progress else contextlib.nullcontext():
        rows = planned.run(
            lambda request, run, callbacks: _train_in_view(request, run, callbacks, progress=progress)
        )
    groups = {
        row["variant"]: [RunDirectory(t.folder) for t in planned.trials if t.variant == row["variant"]]
        for row in rows
    }
    plot_groups(groups, planned.out / "loss.png")
    return rows


def default_out(recipe: Any, data: Locations | None, init: Location | None) -> str:
    """`runs/` and a name made from the recipe's, the first file's and the starting model's."""
    first = data[0] if data and not isinstance(data, Location) else data
    named = [
        Path(name).absolute().name.partition(".")[0]
        for name in (init, recipe, first)
        if isinstance(name, Location)
    ]
    return os.path.join(
        "runs", re.sub(r"[^\w-]+", "_", "-".join(dict.fromkeys(filter(None, named)))) or "demo"
    )


def _with_files(overrides: Overrides | None, files: Mapping[str, Any]) -> dict[str, Any]:
    if empty := [name for name, value in files.items() if value is not None and not value]:
        raise UserError(f"The {empty[0].replace('train', 'data')} argument names no file.")
    given = {f"data.{name}": value for name, value in files.items() if value is not None}
    return parse_overrides(overrides or {}) | parse_overrides(given)


def _train_in_view(
    request: Request, run: RunDirectory, callbacks: Sequence[Callback], *, progress: bool
) -> None:
    views: list[Any] = [ProgressView()] if progress else []
    as_before = run.is_run and run.read_config().recipe.train.tensorboard
    if request.settings.get("train.tensorboard", as_before):
        views.append(TensorBoardLog(run.path / "tensorboard"))
    with contextlib.ExitStack() as stack:
        for view in views:
            stack.callback(view.close)
        run_training(request, run, [*views, *callbacks], DownloadBar if progress else None)
