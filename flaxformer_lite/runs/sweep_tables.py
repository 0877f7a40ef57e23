"""A sweep's figures, summed up over the seeds, as Markdown and CSV."""

import csv
import io
import re
import statistics
from typing import Any

Row = dict[str, Any]
_COUNTS = ("parameters", "active_parameters", "tokens", "flops", "scored_examples")


def summary(variant: str, point: Row, results: list[dict[str, float] | None]) -> Row:
    finished = [result for result in results if result is not None]
    row: Row = {"variant": variant, **point, "seeds": len(results), "diverged": len(results) - len(finished)}
    for name in dict.fromkeys(name for result in finished for name in result if name not in row):
        values = [result[name] for result in finished if name in result]
        mean = statistics.fmean(values)
        spread = (sum((value - mean) ** 2 for value in values) / max(len(values) - 1, 1)) ** 0.5
        row |= {name: round(mean)} if name in _COUNTS else {name: mean, f"{name}_std": spread}
    return row


def _columns(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def markdown_table(rows: list[Row]) -> str:
    """Tabulate each figure as its mean ± its sample standard deviation over the seeds that finished."""

    def escaped(text: str) -> str:
        text = re.sub(r"([\\`*\[\]<>|$&~]|\b_|_\b)", r"\\\1", " ".join(text.split()))
        return "".join(character for character in text if character.isprintable())

    def cell(row: Row, name: str) -> str:
        if f"{name}_std" in row:
            return f"{row[name]:.4g} ± {row[f'{name}_std']:.2g}"
        if (value := row.get(name, "")) != "" and name in ("flops", "train.flops"):
            return f"{float(value):.3g}"
        return escaped(f"{value:,}" if type(value) is int else str(value))

    every = _columns(rows)
    names = [name for name in every if not (name.endswith("_std") and name.removesuffix("_std") in every)]
    lines = [
        list(map(escaped, names)),
        ["---"] * len(names),
        *([cell(row, name) for name in names] for row in rows),
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def csv_table(rows: list[Row]) -> str:
    def as_text(value: Any) -> Any:
        """Escape a name that starts like a formula, which a spreadsheet would run."""
        return re.sub(r"^(?=\s*[=+@-])", "'", value) if isinstance(value, str) else value

    text, names = io.StringIO(), _columns(rows)
    lines = [names, *([row.get(name, "") for name in names] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(as_text, line) for line in lines)
    return text.getvalue()
