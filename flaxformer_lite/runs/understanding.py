"""What a run understood of its request, as JSON and in words."""

from collections.abc import Sequence
from typing import Any

from flaxformer_lite.data import kinds
from flaxformer_lite.data.batches import Rows
from flaxformer_lite.data.dataset import Corpus, Dataset
from flaxformer_lite.data.mixture import Mixture
from flaxformer_lite.data.opening import Stream
from flaxformer_lite.data.plan import DataFile, Source
from flaxformer_lite.data.readers import FORMATS
from flaxformer_lite.data.survey.planning import unused_files
from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.model.specs import count_parameters
from flaxformer_lite.runs.plan import Plan
from flaxformer_lite.tasks.distillation import TEACHER

Json = dict[str, Any]


def understood(plan: Plan) -> Json:
    spec, recipe, rows = plan.spec, plan.spec.recipe, plan.spec.train_rows
    each, shares = (rows.sources, rows.shares.tolist()) if isinstance(rows, Mixture) else ([rows], [1.0])
    data, sources = spec.data, list[Json]()
    for index, (share, train_rows, valid) in enumerate(zip(shares, each, spec.validation, strict=True)):
        source = data.plan.sources[index] if data.plan else Source(kind=kinds.BATCHES.name, files=())
        training = _split(source, "train", data.training[index], train_rows)
        training["unused_files"] = unused_files(source, data.locations)
        sources.append(dict(share=share, training=training, validation=_split(source, "valid", *valid)))
    for split in (source[side] for source in sources for side in ("training", "validation")):
        if len(recipe.model.labels) == 1 and "labels" in split:
            scores = list(map(float, split.pop("labels")))
            split["scores"] = [min(scores), max(scores)]
    start = spec.start
    return dict(
        task=recipe.task,
        task_is_detected=not (spec.request.settings.get("task") or recipe.reward or spec.stored),
        sources=sources,
        plan=data.plan and data.plan.model_dump(mode="json", exclude_defaults=True),
        init=recipe.init and dict(model=recipe.init, step=start.step, edits=list(start.edits)),
        method=_method(plan),
        parameters=count_parameters(spec.workload.specs),
        trained_parameters=count_parameters(spec.workload.trained),
        steps=plan.steps,
        batch_size=plan.batch_size,
        sequence_length=rows.length,
        optimizer=recipe.optimizer.model_dump(mode="json"),
        dropout=recipe.model.dropout,
        strategy=plan.strategy.name,
        microbatches=plan.microbatches,
        remat=plan.objective.config.remat,
        base_dtype=recipe.lora.dtype if recipe.lora.rank else None,
        devices=f"{len(plan.strategy.devices)} × {current_target().kind}",
    )


def _method(plan: Plan) -> dict[str, str]:
    spec, task = plan.spec, plan.spec.task
    lines = {}
    if (teacher := spec.workload.frozen.get(TEACHER)) and spec.recipe.teacher:
        step = f" at step {spec.start.teacher_step:,}" if spec.start.teacher_step else ""
        size = f"{count_parameters(teacher.specs):,} parameters in {teacher.dtype}"
        lines["Teacher"] = f"{spec.recipe.teacher}{step}, with {size}"
    return lines | task.method_lines()


def _split(source: Source, split: str, dataset: Dataset, rows: Rows) -> Json:
    files = [part.file for part in dataset.parts] or [
        file for file in source.files if file.split == split or (split == "valid" and file.held_out)
    ]
    found: Json = dict(
        name=dataset.name,
        files=[x.name for part in dataset.parts for x in part.contents] or [file.name for file in files],
        unused_files=[],
        fields=list(dict.fromkeys(name for file in files for name in file.fields)),
        unused_fields=list(dict.fromkeys(name for file in files for name in file.unused_fields)),
        read_as=list(
            dict.fromkeys(_reading(file, source.kind) for file in files if file.columns or file.label)
        ),
    )
    if isinstance(dataset, Stream):
        has_size = dataset.documents.plan.is_size_known and dataset.kind is kinds.TEXT
        found |= {"streamed": True} | ({"bytes": dataset.size} if has_size else {})
    elif dataset.kind is not kinds.BATCHES:
        found |= {"bytes": dataset.size} if isinstance(dataset, Corpus) else {"examples": dataset.count}
        found |= {"labels": dict(dataset.label_counts)} if dataset.label_counts else {}
    return found | (dict(targets=rows.tokens, left_out=rows.left_out) if rows.is_finite else {})


def _reading(file: DataFile, kind: str) -> str:
    """Word how the plan reads a file."""
    how = [kind]
    if kind != kinds.IDS.name:
        how += [f"format {file.format}", *([file.encoding] if file.encoding else [])]
    if table := file.table:
        how += [f"split at {table.delimiter!r}"] if len(table.names) > 1 else []
        how.append(f"header on line {table.first_line}" if table.header else "no header")
    if FORMATS[file.format].has_fields:
        how += [f"{role} from {_quoted(field)}" for role, field in file.columns.items()]
    return ", ".join(how)


def in_words(found: Json) -> list[str]:
    detected = " (detected; the setting task overrules it)" if found["task_is_detected"] else ""
    lines = [f"Task: {found['task']}{detected}"]
    for source in found["sources"]:
        train, valid = source["training"], source["validation"]
        share = f", for {source['share']:.0%} of the rows" if source["share"] < 1 else ""
        is_held_out = train["files"] and valid["files"] == train["files"]
        lines += [f"Training: {_files(train)}{_sizes(train)}{share}"]
        lines += [f"Validation: {'held out from the same' if is_held_out else _files(valid)}{_sizes(valid)}"]
        lines += [f"Read as: {how}" for how in list(dict.fromkeys(train["read_as"] + valid["read_as"]))[:6]]
        lines += [f"Files not used: {_few(train['unused_files'])}"] if train["unused_files"] else []
        for title, key in (("Fields", "fields"), ("Fields not used", "unused_fields")):
            names = list(dict.fromkeys(train[key] + valid[key]))
            lines += [f"{title}: {_few(list(map(_quoted, names)), 20)}"] if names else []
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
    lines.append(f"Optimizer: {_optimizer(found['optimizer'])}; dropout {found['dropout']:g}")
    saving = [f"{found['microbatches']:,} microbatches"] if found["microbatches"] > 1 else []
    saving += ["activations are recomputed"] if found["remat"] else []
    saving += (
        [f"the base is in {found['base_dtype']}"] if found["base_dtype"] not in (None, "float32") else []
    )
    return lines + ([f"Memory: {'; '.join(saving)}"] if saving else [])


def _optimizer(config: Json) -> str:
    if config["function"]:
        return str(config["function"])
    rate, words = config["learning_rate"], f"weight decay {config['weight_decay']:g}"
    if config["kind"] == "adamw":
        return f"AdamW at {rate:g}, {words}"
    return f"Muon at {rate:g} and AdamW at {config['adam_learning_rate'] or rate:g}, {words}"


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
