"""Scores, comparisons and predictions, as lines of text."""

from collections.abc import Mapping, Sequence
from typing import Any

from flaxformer_lite.runs.events import Event
from flaxformer_lite.runs.prediction_files import as_json
from flaxformer_lite.tasks.bootstrap import FEWEST
from flaxformer_lite.tasks.sampling import shortened
from flaxformer_lite.views.terminal import printable


def score_lines(scores: Mapping[str, Any]) -> list[str]:
    """Lay out what `evaluate` returns."""
    plain = {name: value for name, value in scores.items() if not isinstance(value, dict | list)}
    lines = [f"{name:<14} {round(x, 4) if isinstance(x, float) else x}" for name, x in plain.items()]
    if "labels" in scores:
        lines += ["", "precision  recall      f1  examples  label"]
    for label, each in scores.get("labels", {}).items():
        figures = "{precision:9.4f}  {recall:.4f}  {f1:.4f}  {examples:8,}  ".format(**each)
        lines.append(figures + " ".join(label.split()))
    if compared := scores.get("against"):
        rows = [
            [
                name, f"{x['examples']:,}" if x["examples"] else "", f"{x['score']:.4f}", f"{x['other']:.4f}",
                *_change(x["difference"], x["interval"], x["examples"]),
            ]
            for name, x in compared.items()
        ]  # fmt: skip
        lines += ["", *_table(["", "resampled", "model", "against", "difference", "95% interval", ""], rows)]
    for record in scores.get("worst", ()):
        texts = {name: record[name] for name in ("input", "reference", "output")}
        own = ", ".join(
            f"{name} {x:.4g}" for name, x in record.items() if name not in texts and type(x) is float
        )
        other = {"against": record["against"]["output"]} if "against" in record else {}
        lines += [
            "",
            f"Among the worst is example {record['example']:,}, with {own}:",
            *_texts(texts | other),
        ]
    return list(map(printable, lines))


def show_before_and_after(event: Event) -> None:
    """Print a tuning run's held-out scores when it ends, and a few of its predictions."""
    scores = event.scores
    if not any(score.before is not None for score in scores.values()):
        return
    rows = [
        [name, f"{x.examples:,}" if x.examples else "validation", "", f"{x.after:.4f}"]
        if x.before is None
        else [
            name, f"{x.examples:,}" if x.examples else "validation", f"{x.before:.4f}", f"{x.after:.4f}",
            *_change(x.after - x.before, x.interval, x.examples),
        ]
        for name, x in scores.items()
    ]  # fmt: skip
    lines = _table(["Held out", "examples", "before", "after", "difference", "95% interval", ""], rows)
    for after, before in event.predictions:
        texts = dict(input=after.input, reference=after.reference, before=before.output, after=after.output)
        lines += ["", *_texts(texts)]
    print(printable("\n".join(["", *lines, ""])), flush=True)


def _change(difference: float, interval: Sequence[float] | None, examples: int | None) -> list[str]:
    if interval is None:
        return [f"{difference:+.4f}", f"needs {FEWEST} or more" if examples and examples < FEWEST else ""]
    low, high = interval
    return [
        f"{difference:+.4f}",
        f"{low:+.4f} to {high:+.4f}",
        "within noise" if low <= 0 <= high and low < high else "",
    ]


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    cells = [row + [""] * (len(header) - len(row)) for row in (header, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in cells]


def _texts(values: Mapping[str, Any]) -> list[str]:
    def text(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[-1], dict) and "content" in value[-1]:
            value = value[-1]["content"]  # A conversation is shown by its last message.
        elif isinstance(value, list) and all(
            isinstance(x, dict) and {"text", "label"} <= x.keys() for x in value
        ):
            value = ", ".join(f"{x['text']} ({x['label']})" for x in value) or "[]"
        return shortened(value if isinstance(value, str) else as_json(value))

    return [f"  {name:<10} {text(value)}" for name, value in values.items()]
