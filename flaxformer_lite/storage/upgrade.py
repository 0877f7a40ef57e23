"""Reading what earlier releases stored as today's format. No other file knows what a format number means."""

import dataclasses
from typing import Any

import jax

from flaxformer_lite.layers.parameters import Param, Specs

FORMAT = 4


def upgraded_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Fill in what an earlier config.json left unsaid. Formats 1 to 3 had no data plan."""
    if stored["format"] == FORMAT:
        return stored
    began, task = stored.get("began_in_format", 1), stored.get("task")
    return stored | dict(
        began_in_format=began,
        recipe=stored["recipe"] | {"task": stored["recipe"].get("task") or task},
        source_tasks=[task] if task else [],
        roles_by_rank=began == 1,
        holds_out="at even steps" if began <= 2 else "by label",
    )


def upgraded_progress(stored: dict[str, Any], batch_size: int) -> dict[str, Any]:
    """Fill in what an earlier checkpoint's progress.json left unsaid."""
    if "is_upgraded" in stored:
        return stored
    streams = [
        position | {"marks": [[*mark, False] for mark in position["marks"]]}  # See `Mark.is_strict`.
        for position in stored.get("streams") or ()
    ]
    rows = stored.get("rows") or stored.get("step", 0) * batch_size
    return stored | dict(rows=rows, streams=streams or None, is_upgraded=True)


def with_roles_by_rank(specs: Specs) -> Specs:
    """Format 1 took an array's role from its rank, and laid out its optimizer state and adapters so."""

    def by_rank(spec: Param) -> Param:
        if len(spec.shape) > 2:
            return dataclasses.replace(spec, role="table")
        is_matrix = spec.axes[:1] == ("experts",) and spec.shape[1:]
        return dataclasses.replace(spec, role="matrix") if is_matrix else spec

    return jax.tree.map(by_rank, specs)
