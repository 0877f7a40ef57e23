"""Whether data is streamed, and what is validated on if it is."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from flaxformer_lite.addresses import is_remote
from flaxformer_lite.data.corpus import MAX_VALIDATION_BYTES, Corpus
from flaxformer_lite.data.fields import Fields, choose_fields
from flaxformer_lite.data.folders import walk
from flaxformer_lite.data.listing import Listing, is_pattern, is_pinned
from flaxformer_lite.data.readers.in_memory import InMemory
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.streams.iterated import Iterated
from flaxformer_lite.data.streams.shard import Document, Shard
from flaxformer_lite.data.streams.shards import Shards, largest
from flaxformer_lite.data.streams.source import Source, leading
from flaxformer_lite.data.streams.texts import BYTES_PER_TOKEN, Stream, in_memory
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import Notices
from flaxformer_lite.storage.remote import RemoteFile

logger = Notices(__name__)

LARGE, SMALL = 2**28, 2**20
"""By default, local files are streamed if they hold LARGE bytes and are not SMALL on average."""
VALIDATION_BYTES, VALIDATION_IDS = 2**24, 10_485_760
"""The most of a stream's validation files that is used. FineWeb's public losses are on so many ids."""


@dataclasses.dataclass(frozen=True)
class Streaming:
    data: Data
    records: Mapping[str, InMemory]
    labels: bool
    wanted: bool | None
    """None is wherever the data is large or remote."""
    is_counted: bool = False
    """Whether the run lasts for so many passes, which are exact only over data that was read whole."""

    def may_stream(self, paths: Sequence[str]) -> bool:
        """Say whether these paths might be streamed, without listing anything remote or opening a file."""
        if not paths or any(map(is_pinned, paths)):
            return False
        if self.wanted or any(is_remote(path) or is_pattern(path) or path in self.records for path in paths):
            return True
        places = [Path(path).expanduser() for path in paths]
        files = [f for place in places for f in (walk(place) if place.is_dir() else [place]) if f.is_file()]
        named = [file for file in files if file.suffix.lower() == ".bin"]
        if any(file in places or file.stem.lower().count("train") for file in named):
            return True
        return self.wanted is None and _is_large([os.path.getsize(file) for file in files])

    def stream(self, paths: Sequence[str], found: Listing) -> Stream | None:
        """None if the data is to be read whole."""
        source = self._iterated(paths) if any(p in self.records for p in paths) else self._shards(found.train)
        if source is None:
            return None
        if source.unused_fields:
            logger.warning(
                f"{source.name}: these fields are not used: {', '.join(map(repr, source.unused_fields))}."
            )
        return Stream(source.name, (), "", lambda: iter(()), unused_files=found.unused, source=source)

    def _iterated(self, paths: Sequence[str]) -> Source | None:
        if len(paths) > 1:
            if self.wanted:
                raise UserError(
                    "Records from Python are streamed alone. To mix them with more, give data.weights."
                )
            return None
        records = self.records[paths[0]]
        if self.wanted is False or (self.wanted is None and self.is_counted):
            return None
        if not (records.is_long() or self.wanted):
            return None
        field = self._field(records.name, choose_fields(records.beginning(), self.data, self.labels))
        return None if field is None else Iterated(records, self.data, field)

    def _shards(self, files: Sequence[RemoteFile]) -> Source | None:
        probed = files[largest(files)]
        if any(is_remote(file.address) for file in files):
            is_due = len(files) > 1 or (probed.known_stamp().size or LARGE) > SMALL
        else:
            is_due = not self.is_counted and _is_large([file.known_stamp().size or 0 for file in files])
        is_wanted = is_due if self.wanted is None else self.wanted
        if not (is_wanted or probed.name.lower().endswith(".bin")):
            return None
        with Shard(probed, self.data) as probe:
            if probe.ids and self.wanted is False:
                raise UserError(
                    f"{probed.name} holds token ids, which are always streamed. Leave out data.stream."
                )
            if not probe.ids:
                field = is_wanted and self._field(probed.name, choose_fields(probe, self.data, self.labels))
                if not field:
                    return None
                probe.field = field
            return Shards(files, self.data, probe)

    def _field(self, name: str, fields: Fields | None) -> str | None:
        if fields and fields.kind == "running text":
            if fields.hint:
                logger.warning(f"{name} is read as running text. {fields.hint}")
            return fields.names[0]
        if self.wanted:
            holds = fields.kind if fields else "nothing"
            raise UserError(f"data.stream is for running text, and {name} holds {holds}.")
        return None

    def held_out(self, source: Source) -> Corpus:
        most = MAX_VALIDATION_BYTES // (BYTES_PER_TOKEN if source.holds_ids else 1)
        return in_memory(*source.hold_out(max(1, min(most, source.size // 10))))

    def beginning(self, files: Sequence[RemoteFile], source: Source) -> Corpus | None:
        """Read the start of the validation files, or return None if they are text that is small enough."""
        most = VALIDATION_IDS if source.holds_ids else VALIDATION_BYTES
        sizes = itertools.accumulate(file.known_stamp().size or 0 for file in files)
        if not source.holds_ids and all(size <= most for size in sizes):
            return None
        return read_whole(files, self.data, most, next(iter(source.fields), "text"), are_ids=source.holds_ids)


def read_whole(
    files: Sequence[RemoteFile], data: Data, most: int | None, field: str, *, are_ids: bool
) -> Corpus:
    """Their documents in order, up to `most` characters or ids."""

    def documents(file: RemoteFile) -> Iterator[Document]:
        with Shard(file, data, field) as shard:
            if (shard.ids is not None) != are_ids:
                raise UserError(
                    f"{file.name} must hold {'token ids' if are_ids else 'text'}, as the other files do."
                )
            for stretch in range(shard.stretches):
                for document in shard.documents(stretch):
                    yield (
                        document[bool(stretch) :] if are_ids else document
                    )  # Stretches of ids overlap by one.

    name = files[0].name + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")
    every = itertools.chain.from_iterable(map(documents, files))
    taken = list(every) if most is None else leading(every, most)
    if most is not None and (over := sum(map(len, taken)) - most) >= 0:
        taken[-1] = taken[-1][: len(taken[-1]) - over]
        name = f"the first {most:,} {'ids' if are_ids else 'characters'} of {name}"
    return in_memory(name, taken)


def _is_large(sizes: Sequence[int]) -> bool:
    return sum(sizes) >= max(LARGE, SMALL * len(sizes))
