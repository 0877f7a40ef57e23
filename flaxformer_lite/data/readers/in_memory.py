"""Records that Python already holds: a list of dicts, or a `datasets.Dataset`."""

import functools
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

from flaxformer_lite.data.readers.record import Record, make_record
from flaxformer_lite.data.settings import Data


class InMemory:
    def __init__(self, records: Iterable[Any], name: str) -> None:
        # An iterator can be read only once, and a list might be changed while it is read.
        self.records = list(records) if isinstance(records, Iterator | list) else records
        self.name, self.identity = name, id(records)

    def read(self, data: Data) -> Iterator[Record]:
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
