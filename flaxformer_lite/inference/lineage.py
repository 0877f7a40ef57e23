"""Summing up what a run began from and what it trained on, for model cards."""

import collections
import contextlib
import re
from collections.abc import Iterator, Sequence

import pydantic

from flaxformer_lite.data import kinds
from flaxformer_lite.data.plan import DataFile, DataPlan, Source, Spans, spans_of
from flaxformer_lite.data.settings import Data
from flaxformer_lite.errors import UserError
from flaxformer_lite.pretrained.cards import last_name, lineage_of
from flaxformer_lite.pretrained.hub import Repository
from flaxformer_lite.storage.directory import RunConfig, RunDirectory
from flaxformer_lite.storage.lineage import DataUsed, Lineage, Stage

_ON_HUB = re.compile(r"(?:hf://|https://huggingface\.co/)datasets/([\w.-]+/[\w.-]+)")


def run_lineage(stored: RunConfig, plan: bytes | None) -> Lineage:
    """Add a run to the lineage of its starting model. `plan` is the run's data.json."""
    recipe, found = stored.recipe, stored.start.lineage
    if found is None and (init := recipe.get("init")):  # It began before runs stored this.
        found = Lineage(base="" if init.startswith("<") else last_name(init))
        with contextlib.suppress(UserError, pydantic.ValidationError):
            if (run := RunDirectory(init)).is_run:
                found = run_lineage(run.read_config(), run.read_data_plan())
            elif (repository := Repository(init)).folder or repository.file("config.json"):
                found = lineage_of(repository)
    elif found is None:
        found = Lineage(base=None if stored.text else "")
    elif found.is_on_hub and not found.license:  # It may have begun offline.
        with contextlib.suppress(UserError):
            name = "@".join(filter(None, (found.base, found.revision)))
            found = found.replace(license=lineage_of(Repository(name)).license)
    if not stored.text:  # A saved model has trained no further.
        return found

    lora, teacher = recipe.get("lora", {}), recipe.get("teacher")
    method = [f"LoRA of rank {lora['rank']}"] if lora.get("rank") else []
    method += [f"a base in {lora['dtype']}"] if method and "int" in lora.get("dtype", "") else []
    method += [f"the teacher {last_name(teacher)}"] if teacher and not teacher.startswith("<") else []
    data = Data.model_validate(recipe.get("data", {}))
    sources: Sequence[Source] = ()
    with contextlib.suppress(pydantic.ValidationError):
        sources = DataPlan.model_validate_json(plan or "").sources
    task = str(recipe.get("task") or stored.task or "").rpartition(":")[2]
    used = tuple(each for source in sources for each in _data_used(source, data))
    stage = Stage(task=task, method=" and ".join(method), data=used, may_overlap=data.overlap)
    return found.replace(stages=(*found.stages, stage))


def _data_used(source: Source, data: Data) -> Iterator[DataUsed]:
    """Sum up each file, folder or pattern that the recipe names."""
    groups, by_key = collections.defaultdict(list), {file.key: file for file in source.files}
    targets = {file.aligned_with for file in source.files}
    for file in source.files:
        if file.key not in targets and (file.split in ("train", "valid") or file.held_out):
            groups[file.key.partition("/")[0]].append(file)
    kind = kinds.KINDS.get(source.kind, kinds.RECORDS)
    unit = "byte" if kind is kinds.TEXT or (source.streaming and kind is not kinds.IDS) else kind.unit
    for key, files in groups.items():
        setting, _, index = key.partition(".")
        given = data.paths_of(setting)[int(index) :] if index.isdecimal() else ()
        # The name of a folder such as `.` is not stored, so it goes by its first file.
        path = given[0] if given and last_name(given[0]).strip(".~") else files[0].name
        names = [path, *(by_key[file.aligned_with].name for file in files if file.aligned_with)]
        name = " and ".join(map(last_name, names)) + f" ({len(files):,} files)" * (len(files) > 1)
        if on_hub := _ON_HUB.match(path):
            name = on_hub[1]
        elif files[0].format == "python":
            name = "records from Python"
        training, validation = (
            f"{size:,} {unit}{'s' * (size != 1)}" if size > 0 else ""
            for size in map(sum, zip(*map(_sizes, files), strict=True))
        )
        if stream := source.streaming:
            about = f", of about {stream.size:,} {unit}s" if stream.is_size_known else ""
            training = f"a stream{about}" if any(file.split == "train" for file in files) else ""
            validation = "a sample" if any(file.split == "valid" or file.held_out for file in files) else ""
        yield DataUsed(
            name=name,
            kind=source.kind,
            training=training,
            validation=validation,
            is_on_hub=bool(on_hub),
            has_media=any(file.media_digest for file in files),
        )


def _sizes(file: DataFile) -> tuple[int, int]:
    """Count what a file gives to training, and to validation."""

    def count(spans: Spans) -> int:
        return sum(stop - start for start, stop in spans_of(spans))

    kept = file.size - count(file.left_out)
    trained = file.size - count(file.left_out + file.held_out) if file.split == "train" else 0
    return trained, kept - trained
