"""The plan of a run that resumes: the stored one or, failing that, one with the same examples held out."""

import collections
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from flaxformer_lite.data import kinds
from flaxformer_lite.data.dataset import dataset_of, media_digest
from flaxformer_lite.data.locations import Listing, Location, by_key
from flaxformer_lite.data.opening import STREAMED
from flaxformer_lite.data.plan import DataFile, DataPlan, Source
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.survey import planning, streaming, validation
from flaxformer_lite.data.survey.context import Context, Wanted
from flaxformer_lite.errors import UserError


def stored_plan(plan: DataPlan, data: Data, listing: Listing, wanted: Wanted) -> DataPlan | None:
    """Return the stored plan under the files' present names, or None if it is not the plan of these files."""
    plan = _under_present_keys(plan, locations := by_key(listing))
    files = [file for source in plan.sources for file in source.files]
    if plan.settings != planning.settings_of(data, wanted) or locations.keys() - {file.key for file in files}:
        return None
    for file in files:
        if (file.split in ("train", "valid") or file.held_out) and file.key not in locations:
            return None
        if file.digest and file.key in locations and locations[file.key].content.digest != file.digest:
            return None
    sources = [
        source.with_files(f.replace(name=locations[f.key].name) for f in source.files if f.key in locations)
        for source in plan.sources
    ]
    for source in sources:
        kind, read = kinds.KINDS[source.kind], source.of("train", "valid")
        if any(x.media_digest and x.media_digest != media_digest(x, kind, locations) for x in read):
            return None
    return plan.replace(sources=tuple(sources))


def _under_present_keys(plan: DataPlan, locations: Mapping[str, Location]) -> DataPlan:
    """Find a stream's shards by their names, since a range, a folder and a list give them different keys."""
    shards = [file for source in plan.sources if source.streaming for file in source.of("train", "valid")]
    if all(file.key in locations for file in shards):
        return plan

    def identity(file: DataFile | Location) -> tuple[str, str]:
        return file.key.partition(".")[0], os.path.basename(file.name)

    keys = collections.defaultdict(list)
    for location in reversed(list(locations.values())):
        keys[identity(location)].append(location.key)

    def moved(file: DataFile) -> DataFile:
        return file.replace(key=found.pop()) if (found := keys[identity(file)]) else file

    return plan.replace(sources=tuple(x.replace(files=tuple(map(moved, x.files))) for x in plan.sources))


def recovered_plan(
    data: Data,
    listing: Listing,
    wanted: Wanted,
    fingerprints: Sequence[tuple[str, str]],
    *,
    at_even_steps: bool,
) -> DataPlan:
    """Read the files by today's rules, and hold out what gives each source's validation fingerprint.

    If nothing does, the run's own way of holding out is applied to today's examples.
    """

    def plan_source(index: int, files: list[DataFile], context: Context) -> Source:
        trained, validated = fingerprints[min(index, len(fingerprints) - 1)]
        first = None
        for trial, source in _candidates(files, context, trained.startswith(STREAMED), at_even_steps):
            first = first or (trial, source)
            if _validation_fingerprint(source, trial) == validated:
                first = trial, source
                break
        assert first is not None
        context.notes.extend(first[0].notes)
        return first[1]

    return planning.survey(data, listing, wanted, plan_source)


def _candidates(
    files: list[DataFile], context: Context, is_streamed: bool, at_even_steps: bool
) -> Iterator[tuple[Context, Source]]:
    """Yield each way in which a release has split such files, the likeliest first, with its notes."""

    def trial() -> Context:
        return dataclasses.replace(context, notes=[])

    source = planning.described(files, notes := trial(), is_streamed)
    if source.of("valid"):
        yield notes, source
    elif is_streamed:
        yield notes, streaming.hold_out_beginning(source, notes, is_capped=False)
        yield notes, planning.with_validation(source, notes)
        # A web server lists no sizes, and the last shard was taken for the largest.
        yield from _by_probe(files, trial(), len(source.of("train")) - 1)
    else:
        for is_even in (at_even_steps, not at_even_steps):
            yield notes, _held_out(source, notes, is_even)
    data = context.data
    if not (is_streamed or data.valid or data.valid_source) and source.of("valid", "test"):
        # Files were read whatever their names. What was held out of test files still is; the rest is unused.
        every = [file.replace(split="train") if file.split != "unused" else file for file in files]
        try:
            source = _held_out(planning.described(every, notes := trial(), False), notes, at_even_steps)
        except UserError:
            return
        named = {file.key for file in files if file.split in ("valid", "test")}
        yield notes, source.with_files(f.replace(split="test") for f in source.files if f.key in named)


def _by_probe(files: list[DataFile], context: Context, probe: int) -> Iterator[tuple[Context, Source]]:
    if (source := planning.described(files, context, True, probe)).streaming:
        yield context, streaming.hold_out_beginning(source, context, is_capped=False)


def _held_out(source: Source, context: Context, at_even_steps: bool) -> Source:
    dataset = dataset_of(source, "train", context.locations)
    if dataset.kind is kinds.TEXT or not at_even_steps or dataset.count < 2:
        return validation.hold_out(source, context, by_input=False)
    if dataset.kind is kinds.CONVERSATIONS:  # Those with nothing to learn were counted too.
        dataset = dataset_of(
            source.with_files(f.replace(left_out=()) for f in source.files), "train", context.locations
        )
    places = np.linspace(dataset.count - 1, 0, min(1000, max(1, dataset.count // 10)), endpoint=False)
    return validation.with_chosen(source, dataset, "even steps", lambda: places.round().astype(int).tolist())


def _validation_fingerprint(source: Source, context: Context) -> str:
    if source.streaming:
        return streaming.validation_ahead(source, context).fingerprint
    return dataset_of(source, "valid", context.locations).fingerprint
