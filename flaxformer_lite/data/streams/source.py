"""What a stream's documents come from."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from flaxformer_lite.data.readers.record import Record
from flaxformer_lite.data.streams.shard import Document

CHUNK = 3 * 2**20
"""About so many characters are shuffled and tokenized together."""

Stretch = Callable[[], Iterator[Document]]


@dataclasses.dataclass(frozen=True)
class Turn:
    """What a lane reads of one shard."""

    name: str
    epoch: int
    stretches: Sequence[Stretch]


class Source(abc.ABC):
    """A source is read in lanes. What each reads depends only on the seed, so a host needs only its own."""

    name: str
    files: Sequence[str] = ()
    fingerprint: str
    lanes = 1
    holds_ids = False
    size: int
    """An estimate: the bytes of its text, or its number of ids."""
    is_size_known = True
    first: list[Document]
    """Some documents, for estimates."""
    fields: Sequence[str] = ()
    unused_fields: Sequence[str] = ()

    @abc.abstractmethod
    def turn(self, seed: int, lane: int, number: int) -> AbstractContextManager[Turn]: ...

    @abc.abstractmethod
    def hold_out(self, size: int) -> tuple[str, list[Document]]:
        """Documents of about this size, which no lane reads from now on, and where they come from."""

    @abc.abstractmethod
    def sample(self, size: int) -> list[Document]:
        """Training documents, for a tokenizer to learn from."""

    def stamps(self) -> list[Any]:
        """What is known of each shard's content, as JSON."""
        return []

    def expect(self, stamps: Sequence[Any]) -> None:  # noqa: B027
        """Refuse shards that have changed since these stamps were taken."""

    def _note_fields(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            yield record
            unused = [name for name in record.fields if name not in record.used and record.has(name)]
            self.unused_fields = list(dict.fromkeys([*self.unused_fields, *unused]))[:100]


def leading(documents: Iterable[Document], size: int) -> list[Document]:
    """The first documents, until they have this many characters or ids. The rest stay in the iterator."""
    taken, total = [], 0
    for document in documents:
        taken.append(document)
        if (total := total + len(document)) >= size:
            break
    return taken


def size_of(documents: Iterable[Document]) -> int:
    return sum(len(each.encode() if isinstance(each, str) else each) for each in documents)
