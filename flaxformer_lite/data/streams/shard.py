"""One shard, as blocks of documents. Each block can be read without those before it."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any, Self

import numpy as np

from flaxformer_lite.data.dataset import PIECE, character_start
from flaxformer_lite.data.files import MAX_LINE, TextFile
from flaxformer_lite.data.plan import DataFile
from flaxformer_lite.data.readers import FORMATS, parquet, plain
from flaxformer_lite.data.readers.record import Record
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.remote import HEAD, Ranges, RemoteFile

BLOCK = 2**21
"""Bytes of lines, or of token ids."""
_ID_FORMATS = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
"""llm.c's headers: 256 int32, of which the first are a magic number, a version and the count of tokens."""

Document = str | np.ndarray


class Shard(TextFile):
    """A Parquet file's blocks are its row groups. A compressed file or a table is one block."""

    def __init__(self, file: RemoteFile, plan: DataFile) -> None:
        super().__init__(b"", plan.encoding, name=plan.name)
        self.ranges, self.plan, self.format = Ranges(file), plan, plan.format
        self._closing = contextlib.ExitStack()
        self._cursor: IO[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()
        self.ranges.close()

    @contextlib.contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        self._cursor = self.ranges.as_file(2**16 if self.format == "parquet" else BLOCK)
        yield self._cursor

    def _sample(self) -> bytes:
        """Look only at the beginning, since the rest may be far away."""
        head = next(self._blocks(), b"")
        return b"" if head.isascii() and b"\0" not in head else head

    def check_holds(self, ids: bool) -> None:
        if (self.ids is not None) != ids:
            raise UserError(f"{self.name} must hold {'token ids' if ids else 'text'}, as the other files do.")

    @functools.cached_property
    def ids(self) -> tuple[int, np.dtype] | None:
        """If the shard holds token ids, give their offset and their dtype."""
        if not self.name.lower().endswith(".bin"):
            return None
        head, size = self.ranges.read(0, HEAD), self.ranges.size
        magic, version, count = np.frombuffer(head[:12].ljust(12, b"\0"), "<i4").tolist()
        if magic in (known for known, _ in _ID_FORMATS):
            if (magic, version) not in _ID_FORMATS:
                raise UserError(
                    f"{self.name} is a token shard of version {version}, which is not implemented."
                )
            dtype = np.dtype(_ID_FORMATS[magic, version])
            if size != 1024 + count * dtype.itemsize:
                raise UserError(
                    f"{self.name} is incomplete or damaged: its header promises {count:,} tokens."
                )
            return 1024, dtype
        if b"\0" not in head or head.startswith((b"\xff\xfe", b"\xfe\xff", b"PK\x03\x04")):
            return None
        numbers = np.frombuffer(head[: len(head) // 4 * 4], "<u2")
        if size % 2 or (len(numbers) > 64 and numbers[1::2].max() < 4 <= numbers[::2].max()):
            raise UserError(
                f"{self.name} has no header, and does not hold token ids of 16 bits as nanoGPT's do."
            )
        return 0, np.dtype("<u2")

    @property
    def blocks(self) -> int:
        if not self.ranges.size:
            return 0
        if self.format == "parquet":
            return self._parquet.num_row_groups
        return -(-self.ranges.size // BLOCK) if self.ids or self._has_lines else 1

    def documents(self, block: int) -> Iterator[Document]:
        if self.ids:
            start, dtype = self.ids  # One id more, which is the last row's last target.
            data = self.ranges.read(start + block * BLOCK, BLOCK + dtype.itemsize)
            return iter([np.frombuffer(data, dtype)] * bool(data))
        if self.format == "parquet":
            first, field = self._first_rows[block], self.plan.columns["text"]
            return self.texts(parquet.read_group(self._parquet, self.name, block, first, field))
        file = self._lines(block) if self._has_lines else self
        if self.format != "text":
            return self.texts(FORMATS[self.format].read(file, self.plan))
        is_last = block == self.blocks - 1
        return _in_pieces(plain.with_one_final_newline(file.chunks()) if is_last else file.chunks())

    def everything(self) -> Iterator[Document]:
        for block in range(self.blocks):
            for document in self.documents(block):
                yield document[1:] if self.ids and block else document  # Blocks of ids overlap by one.

    def texts(self, records: Iterable[Record]) -> Iterator[str]:
        for record in records:
            if self.format == "text":
                yield from _in_pieces(record.get("text"))
            elif text := record.text(self.plan.columns["text"]):
                yield text

    def text_per_byte(self, read: int, records: int) -> float:
        """Estimate the share of text in the file, once its first `records` have given `read` bytes."""
        if self.format == "parquet":
            return read / max(records, 1) * self._parquet.metadata.num_rows / self.ranges.size
        return read / max(self._cursor.tell() if self._cursor else 0, 1)

    @functools.cached_property
    def _parquet(self) -> Any:
        return parquet.reader_of(self._closing.enter_context(self.opened()), self.name)

    @functools.cached_property
    def _first_rows(self) -> list[int]:
        metadata = self._parquet.metadata
        return list(
            itertools.accumulate((metadata.row_group(n).num_rows for n in range(self.blocks)), initial=1)
        )

    @functools.cached_property
    def _has_lines(self) -> bool:
        """Say whether it can be cut at any line's end."""
        head = self.ranges.read(0, HEAD)
        if self.ranges.size <= BLOCK or b"\0" in head or next(self._blocks()) != head:
            return False
        is_array = head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
        return self.format == "text" or (self.format == "json" and b"\n" in head and not is_array)

    def _lines(self, block: int) -> TextFile:
        first = block * BLOCK
        data = self.ranges.read(first, BLOCK + PIECE)
        while self.format == "json" and data.find(b"\n", BLOCK) < 0 and first + len(data) < self.ranges.size:
            if len(data) > MAX_LINE:
                raise UserError(f"{self.name} has a line of more than {MAX_LINE:,} bytes.")
            data += self.ranges.read(first + len(data), len(data))

        def border(offset: int) -> int:
            """Running text may have no lines, or even no spaces."""
            end = len(data) if self.format == "json" else offset + PIECE
            marks = (b"\n",) if self.format == "json" else (rb"\n|\r(?!\n)", b" ", rb"(?=[^\x80-\xbf])")
            found = next(filter(None, (re.compile(mark).search(data, offset, end) for mark in marks)), None)
            return found.end() if found else len(data)

        start = border(0) if block else 0
        place = f" (counting from byte {first + start:,})" if block else ""
        lines = TextFile(data[start : border(BLOCK)], name=self.name + place)
        lines.encoding = self.encoding
        return lines


def _in_pieces(chunks: Iterable[str]) -> Iterator[str]:
    """Plain text has no documents to shuffle, so it is cut at the ends of lines."""
    pending = ""
    for chunk in chunks:
        pending += chunk
        while len(pending) > PIECE:
            cut = pending.rfind("\n", 0, PIECE) + 1 or pending.rfind(" ", 0, PIECE) + 1 or PIECE
            yield pending[:cut]
            pending = pending[cut:]
    if pending:
        yield pending


def leading(documents: Iterable[Document], size: int) -> list[Document]:
    """Take documents until they have this many characters or ids. The rest stay in the iterator."""
    taken, total = [], 0
    for document in documents:
        taken.append(document)
        if (total := total + len(document)) >= size:
            break
    return taken


def size_of(documents: Iterable[Document]) -> int:
    """Count the documents' bytes of UTF-8, or their ids."""
    return sum(len(each.encode() if isinstance(each, str) else each) for each in documents)


def before(documents: Iterable[Document], size: int) -> list[Document]:
    """Return the first `size` bytes or ids, as documents."""
    return _cut(iter(documents), size)[0]


def after(documents: Iterable[Document], size: int) -> Iterator[Document]:
    """Yield the documents without their first `size` bytes or ids."""
    yield from _cut(rest := iter(documents), size)[1]
    yield from rest


def _cut(documents: Iterator[Document], size: int) -> tuple[list[Document], list[Document]]:
    """Take `size` bytes or ids. Also return the remainder of a document that this cuts in two."""
    taken: list[Document] = []
    while size > 0 and (document := next(documents, None)) is not None:
        if size < size_of([document]):
            at = size
            if isinstance(document, str):
                at = len((data := document.encode())[: character_start(data, size)].decode())
            return [*taken, document[:at]], [document[at:]]
        taken.append(document)
        size -= size_of([document])
    return taken, []
