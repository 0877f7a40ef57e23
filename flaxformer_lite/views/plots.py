"""Loss curves."""

import io
import os
import statistics
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flaxformer_lite.errors import UserError
from flaxformer_lite.runs.directory import RunDirectory
from flaxformer_lite.text.storage import write_atomically
from flaxformer_lite.views.terminal import printable

FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")


def plot(
    runs: Sequence[str | os.PathLike] | str | os.PathLike, *, out: str | os.PathLike | None = None
) -> Any:
    """A matplotlib figure of the runs' training and validation losses, also saved to `out` if it is given."""
    directories = [RunDirectory(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    for run in directories:
        if not run.read_metrics():
            raise UserError(
                f"{run.name} has no rows in metrics.jsonl: it is not a run, or has not logged yet."
            )
    return plot_groups({run.name: [run] for run in directories}, out)


def plot_groups(groups: Mapping[str, Sequence[RunDirectory]], out: str | os.PathLike | None) -> Any:
    """The runs of a group share a colour and a label."""
    from matplotlib.figure import Figure  # Not pyplot, which would pick a backend for the whole process.

    kind = "png" if out is None else Path(out).suffix.lower().removeprefix(".")
    if kind not in FORMATS:
        raise UserError(f"Cannot draw {out}: its name must end in one of {', '.join(FORMATS)}.")
    figure = Figure(figsize=(10, 4 + min(len(groups), 100) / 10), dpi=110, layout="constrained")
    panels = dict(
        zip(("train_loss", "valid_loss"), figure.subplots(1, 2, sharex=True, sharey=True), strict=True)
    )
    lines = {}
    for index, (label, runs) in enumerate(groups.items()):
        for rows in (run.read_metrics() for run in runs):
            for name, axes in panels.items():
                steps, losses = ([row[key] for row in rows if name in row] for key in ("step", name))
                style = dict(
                    color=f"C{index % 10}", linestyle=("-", "--", ":")[index // 10 % 3], linewidth=1.2
                )
                (lines[label],) = axes.plot(steps, losses, marker="." if len(steps) < 30 else None, **style)
    for axes, title in zip(panels.values(), ("Training", "Validation"), strict=True):
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
    panels["train_loss"].set_ylabel("loss (nats per token)")
    _frame_the_descent(panels["train_loss"], [line for axes in panels.values() for line in axes.lines])
    labels = [printable(label if len(label) <= 60 else "…" + label[-59:]) for label in lines]
    legend = figure.legend(
        lines.values(), ["label"] * len(lines), fontsize="small", loc="outside lower center", ncols=2
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)  # Set here, a leading _ hides nothing and $ starts no formula.
    if out is not None:
        picture = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            figure.savefig(picture, format=kind)
        write_atomically(Path(out).expanduser(), picture.getvalue())
    return figure


def _frame_the_descent(axes: Any, lines: Sequence[Any]) -> None:
    """A run that explodes leaves the picture, and does not flatten all the others."""
    if curves := [line.get_ydata() for line in lines if len(line.get_ydata())]:
        ceiling = 2 * statistics.median_low(losses[0] for losses in curves)
        if axes.get_ylim()[1] > 2 * ceiling:
            axes.set_ylim(0.9 * min(map(min, curves)), ceiling)
