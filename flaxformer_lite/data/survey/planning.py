"""The survey's steps, in order."""

import dataclasses
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from flaxformer_lite.data import kinds
from flaxformer_lite.data.dataset import Dataset, dataset_of, media_digest
from flaxformer_lite.data.locations import DEMO, Listed, Listing, Location, by_key
from flaxformer_lite.data.opening import read_shards
from flaxformer_lite.data.plan import DataFile, DataPlan, Source
from flaxformer_lite.data.readers import FORMATS
from flaxformer_lite.data.settings import PATH_ARGUMENTS, READING_KEYS, Data
from flaxformer_lite.data.streams.shard import Shard
from flaxformer_lite.data.survey import streaming, validation
from flaxformer_lite.data.survey.columns import describe_all
from flaxformer_lite.data.survey.context import Context, Wanted
from flaxformer_lite.data.survey.inventory import take_stock
from flaxformer_lite.data.survey.selection import select
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.storage.downloads import check_room
from flaxformer_lite.storage.remote import RemoteFile, without_copies

PlanSource = Callable[[int, list[DataFile], Context], Source]
"""Plans one source, from its index and its selected files."""


def survey(data: Data, listing: Listing, wanted: Wanted, plan_source: PlanSource | None = None) -> DataPlan:
    """Decide how a run reads its files, and what it validates on."""
    context = Context(data, wanted, by_key(listing))
    if not (data.train or data.source):
        context.tell(f"No data was given, so this is the demo: it learns from {DEMO}.")
    groups = [_selected(paths, context) for paths in _groups(data, listing)]
    held = [file for files in groups for file in files if file.split == "valid"]
    groups = [_without_validation_files(files, held, context, is_strict=not plan_source) for files in groups]
    if plan_source:
        sources = [plan_source(index, files, context) for index, files in enumerate(groups)]
    else:
        sources = [with_validation(described(files, context, data.stream), context) for files in groups]
        if not data.overlap and not all(source.streaming for source in sources):
            texts = [source for source in sources if source.streaming and source.kind == kinds.TEXT.name]
            streamed = [streaming.validation_ahead(source, context) for source in texts]
            sources = validation.without_repeats(sources, streamed, context)
    return _plan(sources, context)


def unused_files(source: Source, locations: Mapping[str, Location]) -> list[str]:
    """Name the files that a source leaves alone, unless it reads them by another path."""
    left = [file for file in source.of("test", "unused") if file.key in locations and not file.held_out]
    used = {locations[file.key].identity for file in source.of("train", "valid")} if left else set()
    for split in ("train", "valid") if left and not source.streaming else ():
        used.update(os.path.realpath(each.name) for each in dataset_of(source, split, locations).media())
    return list(dict.fromkeys(file.name for file in left if locations[file.key].identity not in used))


def survey_whole(
    data: Data, listing: Listing, wanted: Wanted, splits: Sequence[str]
) -> tuple[Dataset, DataPlan]:
    """Read one split, with nothing held out. Of a folder, that is the first of the `splits` that it has."""
    context, files = Context(data, wanted, by_key(listing)), list[DataFile]()
    for path in _named(listing["train"], listing["source"], listing["target"], "", context):
        split = next((split for split in splits if any(file.split == split for file in path)), "train")
        chosen = [file.replace(split="train" if file.split == split else "unused") for file in path]
        if any(file.split not in (split, "unused") for file in path):
            names = [file.name for file in chosen if file.split == "train"]
            more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
            word = dict(train="training", valid="validation").get(split, split)
            context.warn(f"Only the {word} split is read: {names[0]}{more}. For another, name its files.")
        files += chosen
    if (train := [file for file in files if file.split == "train"]) and train[0].name.lower().endswith(
        ".bin"
    ):
        with Shard(context.locations[train[0].key].file, train[0]) as first:
            if first.ids:
                source = Source(kind=kinds.IDS.name, files=tuple(files))
                return read_shards(train, context.locations, None, holds_ids=True), _plan([source], context)
    validation.refuse_named_splits(source := described(files, context, False), context)
    return dataset_of(source, "train", context.locations), _plan([source], context)


def described(
    files: Sequence[DataFile], context: Context, stream: bool | None, probe: int | None = None
) -> Source:
    """Describe the training and validation files of one source. Nothing is held out yet."""
    if not any(file.split == "train" for file in files):
        raise UserError(
            f"{files[0].name} and the files beside it are validation and test files, and none is to train "
            "on. Name the files to read."
        )
    source = streaming.plan_stream(files, context, stream, probe)
    if source is None:
        source = Source(kind="", files=tuple(files))
        return _read_whole(source, [*source.of("train"), *source.of("valid")], context)
    if not source.of("valid"):
        return source
    source = streaming.with_validation_limit(source, context)
    if source.streaming and source.streaming.valid_limit:
        return source
    context = dataclasses.replace(context, wanted=Wanted([kinds.TEXT]))
    if (valid := _read_whole(source, source.of("valid"), context)).kind != source.kind:
        raise UserError(f"{source.of('valid')[0].name} must hold {source.kind}, as the training files do.")
    return valid


def with_validation(source: Source, context: Context) -> Source:
    """Hold out a part of a source that has no validation files."""
    validation.refuse_named_splits(source, context)
    overlap = context.data.overlap
    if source.streaming:
        skips = source.kind == kinds.TEXT.name and not overlap
        source = source.replace(streaming=source.streaming.replace(skips_repeats=skips))
        return source if source.of("valid") else streaming.hold_out_beginning(source, context)
    if not source.of("valid"):
        return validation.hold_out(source, context, by_input=not overlap)
    if not (valid := dataset_of(source, "valid", context.locations)).parts or not valid.size:
        raise UserError(f"There is nothing to validate on in {source.of('valid')[0].name}.")
    return source


def settings_of(data: Data, wanted: Wanted) -> dict[str, Any]:
    """Return what a plan depends on besides its files, as JSON. Settings at their defaults are left out."""
    found = data.model_dump(
        mode="json", include={*READING_KEYS, "labels", "verbatim", "overlap"}, exclude_defaults=True
    )
    found |= {"sources": len(data.weights)} if data.weights else {}
    found |= {"fields": list(wanted.fields)} if wanted.fields else {}
    extra = wanted.extra_fields
    return found | ({} if extra == () else {"extra_fields": extra and list(extra)})


def idle_setting(data: Data, plan: DataPlan) -> str | None:
    """Word a message about the first setting that was given and has no effect on any of the files."""
    files = [
        file
        for source in plan.sources
        for file in source.of("train", "valid")
        if source.kind != kinds.IDS.name
    ]
    formats, held = {file.format for file in files}, {kinds.KINDS[source.kind] for source in plan.sources}
    is_demo = not (data.train or data.source)
    applies = dict.fromkeys(
        ("header", "delimiter", "quote", "escape", "quoted"),
        ("CSV and TSV files", bool(formats & {"table", "conll"})),
    )
    applies["columns"] = ("tables and records", any(FORMATS[name].has_fields for name in formats))
    applies["encoding"] = ("text files", not is_demo and any(FORMATS[name].is_text for name in formats))
    applies["verbatim"] = ("plain text", "text" in formats)
    applies["labels"] = ("labelled data", bool(held & {kinds.LABELS, kinds.PICTURES, kinds.TAGGED}))
    applies["tokenized"] = ("the BLEU of translations", bool(held & {*kinds.TWO_TEXTS, kinds.LABELS}))
    for name, (what, found) in applies.items():
        if getattr(data, name) != Data.model_fields[name].default and not found:
            where = plan.sources[0].files[0].name
            return f"data.{name} is for {what}, so it has no effect on {where}. Leave it out."
    if data.quote and data.quoted is False:
        return "data.quote has no effect with data.quoted=false. Leave one of them out."
    if data.header is False and not all(str(column).strip().isdecimal() for column in data.columns or ()):
        return "data.columns names columns, so there is a header, and data.header=false has no effect."
    return None


def _plan(sources: Sequence[Source], context: Context) -> DataPlan:
    notes = tuple(dict.fromkeys(context.notes))
    return DataPlan(sources=tuple(sources), settings=settings_of(context.data, context.wanted), notes=notes)


def _groups(data: Data, listing: Listing) -> list[Listing]:
    """Share the paths out among the sources: one for each weight, or else one for all."""
    if not data.weights:
        return [listing]
    if len(data.weights) != len(data.train) or len(data.valid) not in (0, len(data.train)):
        raise UserError(
            f"data.weights has {len(data.weights)} numbers, for {len(data.train)} training and "
            f"{len(data.valid)} validation paths. Give one weight for each source, and one validation "
            "path for each or none."
        )
    return [
        {**listing, **{key: listing[key][n : n + 1] for key in ("train", "valid")}}
        for n in range(len(data.train))
    ]


def _selected(paths: Listing, context: Context) -> list[DataFile]:
    """Select one source's files. Validation data that is named replaces a folder's own."""
    offered = []
    for path in _named(paths["valid"], paths["valid_source"], paths["valid_target"], "valid_", context):
        own = "valid" if any(file.split == "valid" for file in path) else "train"
        offered += [file.replace(split="valid" if file.split == own else "unused") for file in path]
    held = {context.locations[file.key].identity for file in offered if file.split == "valid"}
    named = _named(paths["train"], paths["source"], paths["target"], "", context, held)
    files = []
    for listed, path in zip(paths["train"] or paths["source"], named, strict=True):
        files += (path := [f.replace(split="test") if offered and f.split == "valid" else f for f in path])
        left = [f.name for f in path if f.split == "test" and context.locations[f.key].identity not in held]
        context.warn_of_skipped(listed.folder, left, "not the training split")
    return files + offered


def _named(
    paths: Sequence[Listed],
    sources: Sequence[Listed],
    targets: Sequence[Listed],
    prefix: str,
    context: Context,
    held: Collection[str] = (),
) -> list[list[DataFile]]:
    """Select the files of each path, or the two whose lines are aligned."""
    if len(sources) != len(targets) or (paths and sources):
        names = [
            argument(PATH_ARGUMENTS[key])
            for key in (f"{prefix}source", f"{prefix}target", prefix[:-1] or "train")
        ]
        raise UserError(f"Give {names[0]} and {names[1]} together, or {names[2]} alone.")
    if not sources:
        return [select(listed, context, held) for listed in paths]
    source, target = (
        DataFile(key=x.locations[0].key, name=x.locations[0].name, format="lines")
        for x in (*sources, *targets)
    )
    return [[source.replace(aligned_with=target.key), target]]


def _without_validation_files(
    files: list[DataFile], held: Sequence[DataFile], context: Context, *, is_strict: bool
) -> list[DataFile]:
    """Leave out training files that are copies of any source's validation files."""

    def remote(some: Sequence[DataFile]) -> dict[RemoteFile, str]:
        origins = ((context.locations[file.key].origin, file) for file in some)
        return {x: f.key for x, f in origins if isinstance(x, RemoteFile) and f.format != "lines"}

    train = remote(trained := [file for file in files if file.split == "train"])
    copies = set(train.values()).difference(map(train.get, without_copies(list(train), list(remote(held)))))
    if len(copies) == len(trained) > 0:
        if is_strict and not context.data.overlap:
            raise validation.nothing_to_train_on(trained[0].name)
        context.warn("The validation text is the training text, so its loss says nothing about new text.")
        return files
    return [file.replace(split="unused") if file.key in copies else file for file in files]


def _read_whole(source: Source, files: Sequence[DataFile], context: Context) -> Source:
    locations = [context.locations[file.key] for file in files]
    check_room([location.file for location in locations if location.is_remote])
    kind, found = describe_all(files, context)
    found = [file.replace(digest=each.content.digest) for file, each in zip(found, locations, strict=True)]
    found = [file.replace(media_digest=media_digest(file, kind, context.locations)) for file in found]
    stocked = take_stock(Source(kind=kind.name, files=tuple(found)), context)
    return source.replace(kind=kind.name).with_files(stocked.files)
