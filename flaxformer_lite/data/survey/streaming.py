"""Whether a source is streamed, in how many lanes, and what of it is held out."""

import concurrent.futures
import dataclasses
import itertools
import statistics
from collections.abc import Iterator, Sequence, Sized
from typing import Any

from flaxformer_lite.data import kinds
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.opening import BYTES_PER_TOKEN, documents_of, validation_of
from flaxformer_lite.data.plan import DataFile, Source, Streaming
from flaxformer_lite.data.readers import FORMATS
from flaxformer_lite.data.readers.in_memory import LONG, InMemory
from flaxformer_lite.data.readers.record import Record
from flaxformer_lite.data.streams.shard import Document, Shard, leading, size_of
from flaxformer_lite.data.streams.sources import LANES, evenly_spaced
from flaxformer_lite.data.survey.columns import describe
from flaxformer_lite.data.survey.context import Context
from flaxformer_lite.data.survey.inventory import fields_of, warn_of_empty, warn_of_unused
from flaxformer_lite.data.survey.validation import MAX_BYTES
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.remote import Ranges, RemoteFile

LARGE, SMALL = 2**28, 2**20
"""By default, files are streamed if they hold LARGE bytes and, on a local disk, are not SMALL on average."""
MEASURED = 64
"""At most so many shards, evenly spaced, are asked for their sizes."""
SAMPLE = 3 * 2**20
"""A stream's size is estimated from a sample of this many characters."""
MANY = 1000
"""More remote files than this are streamed, however small they are."""
VALIDATION_BYTES, VALIDATION_IDS = 2**24, 10_485_760
"""The most of a stream's validation files that is used. FineWeb's public losses are on so many ids."""


def plan_stream(
    files: Sequence[DataFile], context: Context, wanted: bool | None, probe: int | None = None
) -> Source | None:
    """Describe the training files as a stream, or return None if they are to be read whole."""
    train = [file for file in files if file.split == "train"]
    origins = [context.locations[file.key].origin for file in train]
    is_text = not (context.wanted.fields or list(context.wanted.kinds) == [kinds.PROMPTS])
    is_text = is_text and not any(file.aligned_with or file.format == "picture" for file in train)
    found = None
    if is_text and all(isinstance(origin, RemoteFile) for origin in origins):
        found = _shards(train, context, wanted, probe)
    elif is_text and len(train) == 1 and isinstance(origins[0], InMemory):
        found = _iterable(train[0], origins[0], context, wanted)
    elif wanted:
        raise UserError(
            "data.stream is for running text, in files or in one iterable of records. To mix records from "
            "Python with more, give data.weights."
        )
    if found is None:
        return None
    warn_of_unused(found.files, context)
    return found.replace(files=tuple(files)).with_files(found.files)


def with_validation_limit(source: Source, context: Context) -> Source:
    """Plan to read only the start of the validation files, unless they are text that is small enough."""
    files, holds_ids = source.of("valid"), source.kind == kinds.IDS.name
    assert source.streaming is not None
    if not all(isinstance(context.locations[file.key].origin, RemoteFile) for file in files):
        if holds_ids:
            raise UserError(f"{files[0].name} must hold token ids, as the other files do.")
        return source
    sizes = itertools.accumulate(context.locations[file.key].file.known_stamp().size or 0 for file in files)
    if not holds_ids and all(size <= VALIDATION_BYTES for size in sizes):
        return source
    streaming = source.streaming.replace(valid_limit=VALIDATION_IDS if holds_ids else VALIDATION_BYTES)
    return source.replace(streaming=streaming).with_files(_like(source.of("train"), files, context))


def hold_out_beginning(source: Source, context: Context, *, is_capped: bool = True) -> Source:
    """Hold out the beginning of the probed shard or, where shards are tiny, of a few.

    `is_capped` keeps that within a tenth of the text, even if the first document is longer. Without it, this
    holds out what runs that stored no plan did, which was from one block.
    """
    files, plan, holds_ids = source.of("train"), source.streaming, source.kind == kinds.IDS.name
    assert plan is not None
    tenth, held = max(1, plan.size // 10), list[DataFile]()
    if is_capped and not plan.is_size_known:
        tenth = max(1, size_of(_beginning(files[0], context, 10 * MAX_BYTES, 1)[0]) // 10)
    left = min(MAX_BYTES // (BYTES_PER_TOKEN if holds_ids else 1), tenth)
    for back in range(max(1, min(LANES, len(files) // 10))):
        if left <= 0:
            break
        file = files[(plan.probe - back) % len(files)]
        blocks = _beginning(file, context, left, None if is_capped and not holds_ids else 1)
        taken = list(itertools.chain.from_iterable(blocks))
        size = min(size_of(taken), left) if holds_ids else size_of(taken)
        left -= size if holds_ids else sum(map(len, taken))
        if is_capped and size > tenth:
            whole = [end for end in itertools.accumulate(size_of([each]) for each in taken) if end <= tenth]
            size, left = whole[-1] if whole and (held or 2 * whole[-1] > tenth) else 0 if held else tenth, 0
        tenth -= size
        edges = [edge for edge in itertools.accumulate(map(size_of, blocks), initial=0) if edge < size]
        held.append(file.replace(held_out=tuple(itertools.pairwise([*edges, size]))))
    return source.with_files(held)


def validation_ahead(source: Source, context: Context) -> Dataset:
    """Read a stream's validation text, without using up a generator."""
    locations = dict(context.locations)
    for file in source.of("train")[:1]:
        if isinstance(origin := locations[file.key].origin, InMemory):
            locations[file.key] = dataclasses.replace(locations[file.key], origin=origin.lookahead())
    return validation_of(source, documents_of(source, locations), locations)


def _beginning(file: DataFile, context: Context, size: int, most: int | None) -> list[list[Document]]:
    """Read the first `size` characters or ids of a file, from at `most` so many blocks, block by block."""
    if isinstance(origin := context.locations[file.key].origin, InMemory):
        texts = (record.text(file.columns["text"]) for record in origin.lookahead().read(file))
        return [leading(filter(None, texts), size)]
    blocks = []
    with Shard(context.locations[file.key].file, file) as shard:
        for block in range(shard.blocks)[:most]:
            blocks.append(leading(shard.documents(block), size))
            if (size := size - sum(map(len, blocks[-1]))) <= 0:
                break
    return blocks


def _iterable(file: DataFile, records: InMemory, context: Context, wanted: bool | None) -> Source | None:
    if (
        wanted is False
        or (wanted is None and context.wanted.whole_passes)
        or not (records.is_long() or wanted)
    ):
        return None
    if (described := _as_text(file, records.lookahead(), context, wanted)) is None:
        return None
    read: list[Record] = []
    texts = (r.text(described.columns["text"]) for r in _noted(records.lookahead().read(file), read))
    first, is_sized = leading(filter(None, texts), SAMPLE), isinstance(records.records, Sized)
    size = max(1, size_of(first) * len(records.records) // max(len(first), 1)) if is_sized else LONG  # type: ignore[arg-type]
    described = described.replace(**{name: tuple(found) for name, found in fields_of(read).items()})
    return Source(
        kind=kinds.TEXT.name, files=(described,), streaming=Streaming(size=size, is_size_known=is_sized)
    )


def _shards(
    files: Sequence[DataFile], context: Context, wanted: bool | None, probe: int | None
) -> Source | None:
    may_hold_ids = any(file.name.lower().endswith(".bin") for file in files)
    if wanted is False and not may_hold_ids:
        return None
    locations = [context.locations[file.key] for file in files]
    measured = evenly_spaced(len(files), MEASURED)
    with concurrent.futures.ThreadPoolExecutor(LANES) as threads:
        sizes = list(threads.map(lambda index: locations[index].file.known_stamp().size or 0, measured))
    total = statistics.fmean(sizes) * len(files)
    if any(location.is_remote for location in locations):
        is_due = total >= LARGE or len(files) > MANY
    else:
        is_due = total >= max(LARGE, SMALL * len(files)) and not context.wanted.whole_passes
    if not ((is_wanted := is_due if wanted is None else wanted) or may_hold_ids):
        return None

    if any(locations[index].file.known_stamp().size is None for index in measured):
        measured = evenly_spaced(len(files), LANES)  # A server that gives no sizes must send these whole.
        sizes = [Ranges(locations[index].file).size for index in measured]
        total = statistics.fmean(sizes) * len(files)
    probe = max(zip(sizes, measured, strict=True))[1] if probe is None else probe
    with Shard(locations[probe].file, files[probe]) as shard:
        if shard.ids:
            if wanted is False:
                raise UserError(
                    f"{shard.name} holds token ids, which are always streamed. Leave out data.stream."
                )
            described, per_byte = files[probe].replace(columns={"text": "text"}), 1 / shard.ids[1].itemsize
        elif is_wanted and (
            text := _as_text(files[probe], _head(shard, context.data.quote), context, wanted)
        ):
            shard.plan = described = text
            read: list[Record] = []
            first = leading(shard.texts(_noted(FORMATS[text.format].read(shard, text), read)), SAMPLE)
            per_byte = shard.text_per_byte(size_of(first), len(read))
            if FORMATS[text.format].has_fields:
                described = text.replace(**{name: tuple(found) for name, found in fields_of(read).items()})
        else:
            return None
        is_striped = len(files) < 8 * LANES and shard.blocks >= 2 * LANES
        size = max(1, round(per_byte * total))
    warn_of_empty([each.name for each in locations if each.file.stamp and each.file.stamp.size == 0], context)
    count = len(files) if len(files) < 2 * LANES and not is_striped else LANES
    planned = _like([described], files, context)
    planned[probe] = planned[probe].replace(fields=described.fields, unused_fields=described.unused_fields)
    return Source(
        kind=(kinds.IDS if shard.ids else kinds.TEXT).name,
        files=tuple(planned),
        streaming=Streaming(size=size, lanes=count, is_striped=is_striped, probe=probe),
    )


def _like(described: Sequence[DataFile], files: Sequence[DataFile], context: Context) -> list[DataFile]:
    """Give shards the column and the layout of one that was opened. Each finds its own encoding."""
    tables, planned = {file.format: file.table for file in described}, []
    for file in files:
        if file.format == "table" and not tables.get("table"):
            with Shard(context.locations[file.key].file, file) as shard:
                head = _head(shard, context.data.quote)
                tables["table"] = describe(file, head, context, [kinds.TEXT]).file.table
        column = described[0].columns if FORMATS[file.format].has_fields else {"text": "text"}
        planned.append(
            file.replace(columns=column, table=tables.get(file.format), encoding=context.data.encoding)
        )
    return planned


def _head(shard: Shard, quote: str | None) -> TextFile:
    """Return the shard or, since laying out a table takes a pass over all of it, a table's first rows."""
    if shard.format != "table":
        return shard
    lines = list(map(str, leading(rest := shard.lines(), SAMPLE)))
    if next(rest, None) is not None:  # The sample must not end within a quoted cell.
        quotes = itertools.accumulate(line.count(quote or '"') for line in lines)
        ends = [number for number, count in enumerate(quotes, 1) if count % 2 == 0 and number > 1]
        lines = lines[: max(ends, default=None)]
    return TextFile("\n".join(lines).encode("utf-8-sig"), name=shard.name)


def _as_text(file: DataFile, content: Any, context: Context, wanted: bool | None) -> DataFile | None:
    trial = Context(context.data, context.wanted, context.locations)
    described, kind = describe(file, content, trial, context.wanted.kinds)
    if kind is kinds.TEXT:
        context.notes.extend(trial.notes)
        return described
    if wanted:
        raise UserError(
            f"data.stream is for running text, and {file.name} holds {kind.name if kind else 'nothing'}."
        )
    return None


def _noted(records: Iterator[Record], read: list[Record]) -> Iterator[Record]:
    for record in records:
        read.append(record)
        yield record
