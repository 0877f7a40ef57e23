"""One shard, as stretches of documents. Each stretch can be read without those before it."""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any, Self

import numpy as np

from flaxformer_lite.data.corpus import PIECE
from flaxformer_lite.data.files import MAX_LINE, TextFile
from flaxformer_lite.data.readers import JSON, PARQUET, PLAIN, format_of, parquet
from flaxformer_lite.data.readers.record import Record
from flaxformer_lite.data.settings import Data
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.remote import HEAD, Ranges, RemoteFile

STRETCH = 2**21
"""Bytes of lines, or of token ids."""
_ID_FORMATS = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
"""llm.c's headers: 256 int32, of which the first are a magic number, a version and the count of tokens."""

Document = str | np.ndarray


class Shard(TextFile):
    """A Parquet file's stretches are its row groups. What is compressed, or a table, is one stretch."""

    def __init__(self, file: RemoteFile, data: Data, field: str = "text") -> None:
        super().__init__(b"", data.encoding, name=file.name)
        self.ranges, self.data, self.field = Ranges(file), data, field
        self.format, self._closing = format_of(self, data), contextlib.ExitStack()
        self._cursor: IO[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()
        self.ranges.close()

    @contextlib.contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        self._cursor = self.ranges.as_file(2**16 if self.format is PARQUET else STRETCH)
        yield self._cursor

    @functools.cached_property
    def encoding(self) -> str:
        """As its beginning has it."""
        head = next(self._blocks(), b"")[: HEAD - 4]
        if len(head) == HEAD - 4 and b"\0" not in head:
            head = head.rstrip(bytes(range(128, 256)))  # Not half of a character.
        return TextFile(head, self._given_encoding, name=self.name).encoding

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
    def stretches(self) -> int:
        if self.format is PARQUET:
            return self._parquet.num_row_groups
        return -(-self.ranges.size // STRETCH) if self.ids or self._has_lines else 1

    def documents(self, stretch: int) -> Iterator[Document]:
        if self.ids:
            start, dtype = self.ids  # One id more, which is the last row's last target.
            data = self.ranges.read(start + stretch * STRETCH, STRETCH + dtype.itemsize)
            return iter([np.frombuffer(data, dtype)] * bool(data))
        if self.format is PARQUET:
            return self.texts(parquet.read_group(self._parquet, self.name, stretch, self.field))
        return self.texts(self.format.read(self._lines(stretch) if self._has_lines else self, self.data))

    def texts(self, records: Iterable[Record]) -> Iterator[str]:
        for record in records:
            if self.format is PLAIN:
                yield from _in_pieces(record.get("text"))
            elif text := record.text(self.field):
                yield text

    def text_per_byte(self, read: int, records: int) -> float:
        """For sizing up the whole, once its first `records` have given `read` bytes of text."""
        if self.format is PARQUET:
            return read / max(records, 1) * self._parquet.metadata.num_rows / self.ranges.size
        return read / max(self._cursor.tell() if self._cursor else 0, 1)

    @functools.cached_property
    def _parquet(self) -> Any:
        return parquet.reader_of(self._closing.enter_context(self.opened()), self.name)

    @functools.cached_property
    def _has_lines(self) -> bool:
        """Whether it can be cut at any line's end."""
        head = self.ranges.read(0, HEAD)
        if self.ranges.size <= STRETCH or b"\0" in head or next(self._blocks()) != head:
            return False
        is_array = head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
        return self.format is PLAIN or (self.format is JSON and b"\n" in head and not is_array)

    def _lines(self, stretch: int) -> TextFile:
        first = stretch * STRETCH
        data = self.ranges.read(first, STRETCH + PIECE)
        while self.format is JSON and data.find(b"\n", STRETCH) < 0 and first + len(data) < self.ranges.size:
            if len(data) > MAX_LINE:
                raise UserError(f"{self.name} has a line of more than {MAX_LINE:,} bytes.")
            data += self.ranges.read(first + len(data), len(data))

        def border(offset: int) -> int:
            """Running text may have no lines, or even no spaces."""
            end = len(data) if self.format is JSON else offset + PIECE
            marks = (b"\n",) if self.format is JSON else (rb"\n|\r(?!\n)", b" ", rb"(?=[^\x80-\xbf])")
            found = next(filter(None, (re.compile(mark).search(data, offset, end) for mark in marks)), None)
            return found.end() if found else len(data)

        start = border(0) if stretch else 0
        place = f" (counting from byte {first + start:,})" if stretch else ""
        lines = TextFile(data[start : border(STRETCH)], name=self.name + place)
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
    yield from [pending] * bool(pending)
