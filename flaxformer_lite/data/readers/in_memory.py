"""Records that come from Python: a list of dicts, a `datasets.Dataset`, or any iterable."""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from flaxformer_lite.data.plan import DataFile
from flaxformer_lite.data.readers.record import Record, make_record

LONG = 2**25
"""An iterable without a length is taken to be long once it has given records of about so many bytes."""


class InMemory:
    def __init__(self, records: Iterable[Any], name: str) -> None:
        # A list might be changed while it is read.
        self.records = list(records) if isinstance(records, list) else records
        self.name = name

    def is_long(self) -> bool:
        """Look ahead in an iterable that has no length, and keep a short one as a list."""
        if isinstance(self.records, Sized):
            return False
        rest, first, size = iter(self.records), [], 0
        for record in rest:
            first.append(record)
            if (size := size + 200 + len(repr(record))) >= LONG:
                self.records = itertools.chain(first, rest) if rest is self.records else self.records
                return True
        self.records = first
        return False

    def lookahead(self) -> "InMemory":
        """Return a copy that can be read without using up an iterator."""
        if not isinstance(self.records, Iterator):
            return self
        self.records, ahead = itertools.tee(self.records)
        return InMemory(ahead, self.name)

    def whole(self) -> "InMemory":
        """Keep an iterator's records, so that they can be read more than once."""
        self.records = list(self.records) if isinstance(self.records, Iterator) else self.records
        return self

    def read(self, entry: DataFile) -> Iterator[Record]:
        return (
            make_record("Record", number, self.name, value) for number, value in enumerate(self.records, 1)
        )

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for record in self.records:
            digest.update(ascii(record).encode())
        return digest.hexdigest()

    def check_unchanged(self) -> None:
        """Nothing else runs while they are read."""
