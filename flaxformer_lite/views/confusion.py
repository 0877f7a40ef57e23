"""A classifier's confusion matrix, as a picture."""

import os

import numpy as np

from flaxformer_lite.tasks.label_scores import Confusion, label_scores
from flaxformer_lite.views.plots import picture_format, save_figure
from flaxformer_lite.views.terminal import printable

MOST_LABELS = 30


def draw_confusion(confusion: Confusion, out: str | os.PathLike) -> None:
    """Draw a confusion matrix.

    A row's colours are shares of that row, so that a rare label shows as clearly as a common one.
    """
    from matplotlib.figure import Figure

    scores = label_scores(confusion)
    sizes = {label: each["examples"] for label, each in scores["labels"].items()}
    commonest = set(sorted(sizes, key=lambda label: -sizes[label])[:MOST_LABELS])
    labels = [label for label in sizes if label in commonest]
    counts = np.array([[confusion.get(true, {}).get(given, 0) for given in labels] for true in labels])
    shares = counts / np.maximum([[sizes[label]] for label in labels], 1)

    side = 3.5 + 0.4 * len(labels)
    figure = Figure(figsize=(side + 1.5, side), dpi=110, layout="compressed")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), shrink=0.7, label="share of the row")
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(
            column, row, f"{count:,}" if count else "·", ha="center", va="center", color=colour, fontsize=9
        )
    names = [printable(label if len(label) <= 24 else label[:23] + "…") for label in labels]
    axes.set_xticks(
        range(len(labels)), names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False
    )
    axes.set_yticks(range(len(labels)), names, parse_math=False)
    title = "accuracy {accuracy:.1%}, macro F1 {macro_f1:.2f}, majority {majority:.1%}".format(**scores)
    title += f"\nthe {len(labels)} commonest of {len(sizes):,} labels" if len(sizes) > len(labels) else ""
    axes.set(xlabel="given label", ylabel="true label")
    axes.set_title(title, fontsize=10)
    save_figure(figure, out, picture_format(out))
