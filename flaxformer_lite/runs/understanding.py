"""What a run understood of its request, as JSON and in words."""

from collections.abc import Sequence
from typing import Any

from flaxformer_lite.data.batches import Rows
from flaxformer_lite.data.mixture import Mixture
from flaxformer_lite.data.text import Text
from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.model.specs import count_parameters
from flaxformer_lite.runs.plan import Plan
from flaxformer_lite.tasks.data_task import BuiltIn
from flaxformer_lite.tasks.distillation import TEACHER

Json = dict[str, Any]


def understood(plan: Plan) -> Json:
    resolved, recipe, rows = plan.resolved, plan.resolved.recipe, plan.resolved.train_rows
    each, shares = (rows.sources, rows.shares.tolist()) if isinstance(rows, Mixture) else ([rows], [1.0])
    sources: list[Json] = [
        dict(share=share, training=_split(train, train_rows), validation=_split(*valid))
        for share, (train, _), train_rows, valid in zip(
            shares, resolved.data.splits, each, resolved.validation, strict=True
        )
    ]
    for split in (source[side] for source in sources for side in ("training", "validation")):
        if len(recipe.model.labels) == 1 and "labels" in split:
            scores = list(map(float, split.pop("labels")))
            split["scores"] = [min(scores), max(scores)]
    start = resolved.start
    return dict(
        task=recipe.task,
        task_is_detected=not (resolved.request.settings.get("task") or recipe.reward or resolved.stored),
        sources=sources,
        init=recipe.init and dict(model=recipe.init, step=start.step, edits=list(start.edits)),
        method=_method(plan),
        parameters=count_parameters(resolved.workload.specs),
        trained_parameters=count_parameters(resolved.workload.trained),
        steps=plan.steps,
        batch_size=plan.batch_size,
        sequence_length=rows.length,
        strategy=plan.strategy.name,
        devices=f"{len(plan.strategy.devices)} × {current_target().kind}",
    )


def _method(plan: Plan) -> dict[str, str]:
    resolved, task = plan.resolved, plan.resolved.task
    lines = {}
    if (teacher := resolved.workload.frozen.get(TEACHER)) and resolved.recipe.teacher:
        step = f" at step {resolved.start.teacher_step:,}" if resolved.start.teacher_step else ""
        size = f"{count_parameters(teacher.specs):,} parameters in {teacher.dtype}"
        lines["Teacher"] = f"{resolved.recipe.teacher}{step}, with {size}"
    return lines | (task.understood() if isinstance(task, BuiltIn) else {})


def _split(text: Text, rows: Rows) -> Json:
    sizes = dict(targets=rows.tokens, left_out=rows.left_out) if rows.is_finite else {}
    return dict(name=text.name) | text.understood() | sizes


def in_words(found: Json) -> list[str]:
    detected = " (detected; the setting task overrules it)" if found["task_is_detected"] else ""
    lines = [f"Task: {found['task']}{detected}"]
    for source in found["sources"]:
        train, valid = source["training"], source["validation"]
        share = f", for {source['share']:.0%} of the rows" if source["share"] < 1 else ""
        is_held_out = train["files"] and valid["files"] == train["files"]
        lines += [f"Training: {_files(train)}{_sizes(train)}{share}"]
        lines += [f"Validation: {'held out from the same' if is_held_out else _files(valid)}{_sizes(valid)}"]
        lines += [f"Files not used: {_few(train['unused_files'])}"] * bool(train["unused_files"])
        for title, key in (("Fields", "fields"), ("Fields not used", "unused_fields")):
            names = list(dict.fromkeys(train[key] + valid[key]))
            lines += [f"{title}: {_few(list(map(_quoted, names)), 20)}"] * bool(names)
        if "scores" in train:
            lines.append("Scores: from {:g} to {:g}".format(*train["scores"]))
        if "labels" in train:
            counts = [
                f"{_quoted(label)} {count:,} + {valid['labels'].get(label, 0):,}"
                for label, count in train["labels"].items()
            ]
            lines.append(f"Labels (training + validation): {_few(counts, 20)}")
    if init := found["init"]:
        step = "" if init["step"] is None else f", at its best checkpoint, step {init['step']:,}"
        lines += [f"Start: {init['model']}{step}", *(f"Edit: {edit}" for edit in init["edits"])]
    lines += [f"{title}: {words}" for title, words in found["method"].items()]
    trained = (
        "all" if found["trained_parameters"] == found["parameters"] else f"{found['trained_parameters']:,}"
    )
    lines.append(
        f"Model: {found['parameters']:,} parameters; {trained} train, for {found['steps']:,} steps of "
        f"{found['batch_size']} × {found['sequence_length']}; "
        f"strategy {found['strategy']} on {found['devices']}"
    )
    return lines


def _files(split: Json) -> str:
    files = split["files"]
    if len(files) <= 4:
        return ", ".join(files) or split["name"]
    return f"{len(files):,} files, from {files[0]} to {files[-1]}"


def _sizes(split: Json) -> str:
    units = dict(examples="examples", bytes="bytes", targets="tokens to predict", left_out="left out")
    units |= (
        {"targets": ""}
        if "labels" in split or "scores" in split or split.get("targets") == split.get("examples")
        else {}
    )
    sizes = [
        f"{split[key]:,} {unit.replace('examples', 'example') if split[key] == 1 else unit}"
        for key, unit in units.items()
        if unit and split.get(key)
    ]
    if split.get("streamed"):
        sizes = ["streamed", *(f"about {size}" for size in sizes)]
    return f" ({', '.join(sizes)})" if sizes else ""


def _few(items: Sequence[str], most: int = 6) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def _quoted(name: str) -> str:
    return repr(name if len(name) <= 40 else name[:40] + "…")
