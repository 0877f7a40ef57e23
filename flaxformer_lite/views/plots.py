"""Curves of logged metrics."""

import fnmatch
import io
import os
import statistics
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flaxformer_lite.errors import UserError, argument, suggestion
from flaxformer_lite.runs.spending import flops_of_a_token
from flaxformer_lite.runs.sweeps import MARKER, sweep_runs
from flaxformer_lite.storage.buckets import destination
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.storage.files import write_atomically
from flaxformer_lite.views import scaling
from flaxformer_lite.views.terminal import printable

FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
X_LABELS = {"steps": "step", "tokens": "training tokens", "flops": "training FLOPs"}
_LOSSES = {"train_loss": "training", "valid_loss": "validation"}
_REWARDS = {"reward": "training", "valid_reward": "validation"}

Location = str | os.PathLike
Rows = list[dict[str, Any]]


def plot(
    runs: Sequence[Location] | Location,
    *,
    out: Location | None = None,
    metric: str | None = None,
    x: str = "steps",
) -> Any:
    """Return a matplotlib figure of runs, or of a sweep's variants, also saved to `out` if it is given.

    It draws losses or rewards, or the metrics that `metric` names (`*` matches anything), against `x`:
    "steps", "tokens" or "flops". A variant is the mean of its seeds, in a band of one standard deviation.
    Against "compute" or "size" it draws each run's final loss, the best size of each budget, and a power law.
    """
    groups: dict[str, Sequence[RunDirectory]] = {}
    for run in map(RunDirectory, [runs] if isinstance(runs, Location) else runs):
        if (run.path / MARKER).is_file():
            groups |= {
                (f"{run.name}: {n}" if n in groups else n): seeds for n, seeds in sweep_runs(run.path).items()
            }
        elif run.read_metrics():
            groups[run.name] = [run]
        else:
            raise UserError(
                f"{run.name} has no rows in metrics.jsonl: it is not a run, or has not logged yet."
            )
    return plot_groups(groups, out, metric=metric, x=x)


def plot_groups(
    groups: Mapping[str, Sequence[RunDirectory]],
    out: Location | None,
    *,
    metric: str | None = None,
    x: str = "steps",
) -> Any:
    """Plot groups of runs, with one line for each group."""
    from matplotlib.figure import Figure  # Not pyplot, which would pick a backend for the whole process.

    kind = "png" if out is None else picture_format(out)
    if x.lower() in scaling.X_LABELS:
        figure = scaling.scaling_figure(groups, x.lower(), metric)
        if out is not None:
            save_figure(figure, out, kind)
        return figure
    if (x := x.lower().removesuffix("s") + "s") not in X_LABELS:
        raise UserError(f"{argument('x')} must be one of {', '.join(X_LABELS | scaling.X_LABELS)}.")
    logs = {label: [_with_x(run, x) for run in runs] for label, runs in groups.items()}
    logged = list(
        dict.fromkeys(name for runs in logs.values() for rows in runs for row in rows for name in row if name)
    )
    usual = _REWARDS if metric is None and "valid_reward" in logged else _LOSSES
    names = (
        list(usual)
        if metric is None
        else [name for name in logged if name == metric or fnmatch.fnmatchcase(name, metric)]
    )
    if not names:
        raise UserError(f"No metric {metric!r} was logged. {suggestion(metric or '', logged)}")

    # One run has all its curves on one pair of axes. Several are compared in a panel for each metric.
    together, curves = len(groups) == 1, len(names) if len(groups) == 1 else len(groups)
    if not together and len(names) > 4:
        raise UserError(f"{metric!r} matches {len(names)} metrics. For several runs, name at most four.")
    panels = 1 if together else len(names)
    figure = Figure(figsize=(1.5 + 4.5 * panels, 4 + min(curves, 100) / 10), dpi=110, layout="constrained")
    all_axes, lines = figure.subplots(1, panels, sharex=True, sharey=True, squeeze=False)[0], {}
    for group, (label, runs) in enumerate(logs.items()):
        for number, name in enumerate(names):
            axes, index = (all_axes[0], number) if together else (all_axes[number], group)
            lines[usual.get(name, name) if together else label] = _draw(axes, runs, name, index)
    for axes, title in zip(all_axes, groups if together else (usual.get(n, n) for n in names), strict=True):
        axes.set_xlabel(X_LABELS[x])
        axes.set_title(_short(title), parse_math=False)
        axes.grid(alpha=0.3)
    all_axes[0].set_ylabel(
        _short(metric or ("reward" if usual is _REWARDS else "loss (nats per token)")), parse_math=False
    )
    if metric is None and usual is _LOSSES:
        _frame_the_descent(all_axes[0], [line for axes in all_axes for line in axes.lines])
    legend = figure.legend(
        lines.values(), ["label"] * len(lines), fontsize="small", loc="outside lower center", ncols=2
    )
    for text, label in zip(legend.get_texts(), lines, strict=True):
        text.set(
            text=_short(label), parse_math=False
        )  # Set here, a leading _ hides nothing and $ starts no formula.
    if out is not None:
        save_figure(figure, out, kind)
    return figure


def _with_x(run: RunDirectory, x: str) -> Rows:
    """Return the run's metrics, each row with its place on the x axis under the empty name."""
    rows = run.read_metrics()
    if x == "steps" or not rows:
        return [row | {"": row["step"]} for row in rows]
    steps, tokens = zip(
        (0, 0), *((row["step"], row["tokens"]) for row in rows if "tokens" in row), strict=True
    )
    scale = 1 if x == "tokens" else flops_of_a_token(run)
    return [row | {"": scale * np.interp(row["step"], steps, tokens)} for row in rows]


def _draw(axes: Any, runs: Sequence[Rows], name: str, index: int) -> Any:
    """Draw the mean over the runs, at the steps that all of them logged."""
    points = [
        found
        for rows in runs
        if (found := {row["step"]: (row[""], row[name]) for row in rows if name in row})
    ]
    steps = sorted(set.intersection(*map(set, points))) if points else []
    places, values = (
        np.array([[run[step] for step in steps] for run in points], float)
        .reshape(len(points), len(steps), 2)
        .T
    )
    place, mean = (array.sum(axis=1) / max(len(points), 1) for array in (places, values))
    style = dict(color=f"C{index % 10}", linestyle=("-", "--", ":")[index // 10 % 3], linewidth=1.2)
    if len(points) > 1:
        spread = values.std(axis=1, ddof=1)
        axes.fill_between(
            place,
            mean - spread,
            mean + spread,
            color=style["color"],
            alpha=0.2,
            linewidth=int(len(steps) == 1) * 4,
        )
    return axes.plot(place, mean, marker="." if len(steps) < 30 else None, **style)[0]


def _short(label: str) -> str:
    return printable(label if len(label) <= 60 else "…" + label[-59:])


def picture_format(out: Location) -> str:
    if (kind := Path(out).suffix.lower().removeprefix(".")) not in FORMATS:
        raise UserError(f"Cannot draw {out}: its name must end in one of {', '.join(FORMATS)}.")
    return kind


def save_figure(figure: Any, out: Location, kind: str) -> None:
    import matplotlib

    picture = io.BytesIO()
    with (
        warnings.catch_warnings(),
        matplotlib.rc_context({"pdf.fonttype": 42}),
    ):  # Journals refuse Type 3 fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(picture, format=kind)
    with destination(out) as path:
        write_atomically(path, picture.getvalue())


def _frame_the_descent(axes: Any, lines: Sequence[Any]) -> None:
    """Set the y range so that a run that explodes leaves the picture, and does not flatten the others."""
    if curves := [line.get_ydata() for line in lines if len(line.get_ydata())]:
        ceiling = 2 * statistics.median_low(losses[0] for losses in curves)
        if axes.get_ylim()[1] > 2 * ceiling:
            axes.set_ylim(0.9 * min(map(min, curves)), ceiling)
