"""Final loss against compute or size: a parabola for each budget, and power laws through their minima."""

import dataclasses
import logging
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flaxformer_lite.errors import UserError
from flaxformer_lite.recipes.schema import make_recipe
from flaxformer_lite.runs.spending import spent
from flaxformer_lite.storage.directory import RunDirectory

logger = logging.getLogger(__name__)

X_LABELS = {"compute": "training compute C (FLOPs)", "size": "parameters N"}
SAME_BUDGET = 1.1


class Point(NamedTuple):
    flops: float
    size: float
    loss: float


@dataclasses.dataclass(frozen=True)
class Budget:
    points: list[Point]
    """The lowest loss of each size."""
    best: Point
    parabola: np.ndarray | None
    """It fits log loss against log size, and is None unless its minimum lies among the sizes tried."""


def final_points(groups: Mapping[str, Sequence[RunDirectory]], metric: str) -> list[Point]:
    """Return each group's final metric, as the mean over its seeds. Only finished runs count."""
    points, measures = [], {}
    for label, runs in groups.items():
        found = []
        for run in filter(lambda run: run.is_run, runs):
            stored, rows = run.read_config(), run.read_metrics()
            last = [
                row[metric]
                for row in rows
                if metric in row and row["step"] == make_recipe(stored.settings).train.steps
            ]
            if last and last[-1] > 0:
                measures[stored.tokenizer.fingerprint, stored.text.get("validation")] = run.name
                cost = spent(run)
                found.append(Point(cost["flops"], cost["parameters"], last[-1]))
        if len(found) < len(runs):
            logger.warning(
                f"{label}: {len(runs) - len(found)} unfinished run(s), without a final {metric}, left out."
            )
        points += [Point(*map(statistics.fmean, zip(*found, strict=True)))] if found else []
    if len(measures) > 1:
        first, second, *_ = measures.values()
        raise UserError(
            f"{first} and {second} differ in their tokenizer or validation text, "
            "so their losses cannot be compared."
        )
    if not points:
        raise UserError(f"None of these runs has finished with a {metric} above zero.")
    return points


def budgets_of(points: Sequence[Point]) -> list[Budget]:
    groups: list[list[Point]] = []
    for point in sorted(points):
        if not groups or point.flops > SAME_BUDGET * groups[-1][0].flops:
            groups.append([])
        groups[-1].append(point)
    return list(map(_budget, groups))


def _budget(tried: list[Point]) -> Budget:
    points = sorted({p.size: p for p in sorted(tried, key=lambda p: -p.loss)}.values(), key=lambda p: p.size)
    flops, (_, sizes, losses) = statistics.fmean(p.flops for p in points), np.log(points).T
    if len(points) >= 3 and (parabola := np.polyfit(sizes, losses, 2))[0] > 0:
        lowest = -parabola[1] / (2 * parabola[0])
        if sizes[0] < lowest < sizes[-1]:
            size, loss = np.exp([lowest, np.polyval(parabola, lowest)]).tolist()
            return Budget(points, Point(flops, size, loss), parabola)
    best = min(points, key=lambda point: point.loss)._replace(flops=flops)
    if len(points) > 1 and best.size in (points[0].size, points[-1].size):
        end = "smallest" if best.size == points[0].size else "largest"
        logger.warning(
            f"At {flops:.2g} FLOPs the {end} model is the best, so a better size may lie beyond it."
        )
    return Budget(points, best, None)


def power_law(xs: Sequence[float], ys: Sequence[float]) -> tuple[float, float]:
    """Fit y = a · xᵇ by least squares on the logarithms, and return a and b."""
    exponent, logarithm = np.polyfit(np.log(xs), np.log(ys), 1)
    return float(np.exp(logarithm)), float(exponent)


def scaling_figure(groups: Mapping[str, Sequence[RunDirectory]], x: str, metric: str | None) -> Any:
    from matplotlib import colormaps, ticker
    from matplotlib.figure import Figure

    budgets = budgets_of(final_points(groups, metric or "valid_loss"))
    figure = Figure(figsize=(6.4, 4), dpi=200, layout="constrained")
    axes, place = figure.subplots(), "flops" if x == "compute" else "size"
    for budget, colour in zip(budgets, colormaps["viridis"](np.linspace(0.85, 0, len(budgets))), strict=True):
        label = f"C = {_scientific(budget.best.flops, 1)}: best N = {_scientific(budget.best.size, 1)}"
        xs = [getattr(point, place) for point in budget.points]
        axes.plot(xs, [point.loss for point in budget.points], "o", color=colour, markersize=4, label=label)
        axes.plot(
            getattr(budget.best, place), budget.best.loss, "*", color=colour, markersize=13, mec="k", mew=0.5
        )
        if x == "size" and budget.parabola is not None:
            curve = np.geomspace(xs[0], xs[-1])
            axes.plot(curve, np.exp(np.polyval(budget.parabola, np.log(curve))), color=colour, linewidth=1)
    if len(budgets) > 1:
        flops, sizes, losses = zip(*(budget.best for budget in budgets), strict=True)
        (a, b), (k, e) = power_law(flops, losses), power_law(flops, sizes)
        logger.info(
            f"Fitted to {len(budgets)} budgets: loss = {a:.5g} · C^{b:.5f}, best size = {k:.5g} · C^{e:.5f}"
        )
        ends = np.array([flops[0] / 1.5, flops[-1] * 1.5])
        label = f"L = {_scientific(a, 3)} $C^{{{b:.4f}}}$\nN = {_scientific(k, 3)} $C^{{{e:.4f}}}$"
        axes.plot(ends if x == "compute" else k * ends**e, a * ends**b, "k--", linewidth=1, label=label)
    else:
        logger.warning("These runs have one budget. A power law needs two or more.")
    axes.set(xscale="log", yscale="log", xlabel=X_LABELS[x])
    axes.set_ylabel(f"final {metric or 'validation loss L (nats per token)'}", parse_math=False)
    for set_format in (axes.yaxis.set_major_formatter, axes.yaxis.set_minor_formatter):
        set_format(ticker.StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(ticker.LogFormatterSciNotation(minor_thresholds=(1, 0)))
    axes.grid(alpha=0.2, which="both")
    figure.legend(fontsize="small", loc="outside upper center", ncols=2, frameon=False)
    return figure


def _scientific(number: float, decimals: int) -> str:
    digits, _, exponent = f"{number:.{decimals}e}".partition("e")
    return (
        f"{number:.{decimals + 1}g}" if abs(int(exponent)) < 3 else rf"${digits}\times10^{{{int(exponent)}}}$"
    )
