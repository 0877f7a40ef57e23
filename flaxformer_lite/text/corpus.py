"""Running text: documents read as a stream, and split into training and validation."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence

from flaxformer_lite.errors import UserError
from flaxformer_lite.text import records, tables
from flaxformer_lite.text.files import TextFile

MAX_VALIDATION_BYTES = 500_000
PIECE = 2**16

END = None
"""Stands between two documents in a stream of text."""


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The UTF-8 bytes from `start` to `stop` of some files. A file, a JSON line or a row is a document."""

    files: Sequence[TextFile]
    field: str = "text"
    start: int = 0
    stop: int | None = None

    @property
    def name(self) -> str:
        return self.files[0].name + (f" and {len(self.files) - 1} more" if len(self.files) > 1 else "")

    @property
    def size(self) -> int:
        return self._survey[0]

    @property
    def predicted_bytes(self) -> int:
        return self.size

    @property
    def fingerprint(self) -> str:
        """Depends on the text alone: not on names, encodings or line endings."""
        return self._survey[1]

    def split(self) -> tuple["Corpus", "Corpus"]:
        """All but the last tenth, and the last tenth."""
        cut = max(self.size * 9 // 10, self.size - MAX_VALIDATION_BYTES)
        return dataclasses.replace(self, stop=cut), dataclasses.replace(self, start=cut)

    def pieces(self) -> Iterator[str | None]:
        """The text in pieces of bounded size that can be tokenized one by one, with END between documents."""
        pending = ""
        for chunk in self._sliced():
            if chunk is END:
                yield from (pending, END)
                pending = ""
                continue
            pending, start = pending + chunk, 0
            while len(pending) - start > PIECE:
                # No tokenizer joins a word to the space after it, so a cut there changes no token.
                word_end = re.match(r"(?s).*\S(?= \S)", pending[start : start + PIECE])
                length = word_end.end() if word_end else PIECE
                yield pending[start : start + length]
                start += length
            pending = pending[start:]
        yield pending

    @functools.cached_property
    def _survey(self) -> tuple[int, str]:
        size, digest = 0, hashlib.sha256()
        for chunk in self._sliced():
            data = b"\xff" if chunk is END else chunk.encode()
            size += 0 if chunk is END else len(data)
            digest.update(data)
        if not size and self.stop is None and not self.start:
            raise UserError(f"{self.name} is empty.")
        return size, digest.hexdigest()

    def _sliced(self) -> Iterator[str | None]:
        offset, started = 0, False
        for document in self._documents():
            between = started
            for chunk in document:
                data = chunk.encode()
                last = len(data) if self.stop is None else _character_start(data, self.stop - offset)
                if kept := data[_character_start(data, self.start - offset) : last]:
                    if between:
                        yield END
                    yield kept.decode()
                    between, started = False, True
                offset += len(data)
                if self.stop is not None and offset >= self.stop:
                    return

    def _documents(self) -> Iterator[Iterable[str]]:
        for file in self.files:
            if file.suffix in records.SUFFIXES:
                for number, record in records.read_records(file):
                    yield [records.text_field(file, number, record, self.field)]
            elif file.suffix in tables.SUFFIXES:
                yield from ([cell] for cell, _ in tables.Table(file, [self.field] * 2))
            else:
                yield _one_final_newline(file.chunks())


def _character_start(data: bytes, index: int) -> int:
    index = min(max(index, 0), len(data))
    while index < len(data) and data[index] & 0xC0 == 0x80:
        index += 1
    return index


def _one_final_newline(chunks: Iterable[str]) -> Iterator[str]:
    """Editors differ in how they end a file, and that must not change its tokens."""
    held, any_text = "", False
    for chunk in chunks:
        if body := chunk.rstrip("\n \t\x1a"):
            yield held + body
            held, any_text = "", True
        held += chunk[len(body) :]
    if any_text:
        yield held.partition("\n")[0].rstrip("\x1a") + "\n"
