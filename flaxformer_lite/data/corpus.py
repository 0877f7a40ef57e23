"""Running text: documents read as a stream, and split into training and validation."""

import dataclasses
import hashlib
import itertools
import re
from collections.abc import Iterator
from typing import Any, Self

from flaxformer_lite.data.text import Text
from flaxformer_lite.errors import UserError

MAX_VALIDATION_BYTES = 500_000
PIECE = 2**16

END = None
"""Stands between two documents in a stream of text."""


@dataclasses.dataclass(frozen=True)
class Corpus(Text):
    """The UTF-8 bytes from `start` to `stop` of some documents, which `read` gives as streams of text."""

    start: int = 0
    stop: int | None = None

    def split(self) -> tuple[Self, Self]:
        """Hold out the last tenth for validation."""
        cut = max(self.size * 9 // 10, self.size - MAX_VALIDATION_BYTES)
        return (
            dataclasses.replace(self, key=f"{self.key} to {cut}", stop=cut),
            dataclasses.replace(self, key=f"{self.key} from {cut}", start=cut),
        )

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

    def understood(self) -> dict[str, Any]:
        found = super().understood() | {"bytes": self.size}
        if self.reading:  # The last tenth lies in the last files only.
            (first, last), counts = self.survey["documents"], self.reading.account["records"]
            spans = itertools.pairwise(itertools.accumulate((count for _, count in counts), initial=0))
            found["files"] = [
                name
                for (name, _), (begin, end) in zip(counts, spans, strict=True)
                if begin <= last and first < end
            ]
        return found

    def _survey(self) -> dict[str, Any]:
        size, digest, first, last = 0, hashlib.sha256(), -1, -1
        for number, chunk in self._numbered():
            digest.update(b"\xff" if size and number != last else b"")
            digest.update(data := chunk.encode())
            size, first, last = size + len(data), first if size else number, number
        if not size and self.stop is None and not self.start:
            raise UserError(f"{self.name} is empty.")
        return dict(size=size, fingerprint=digest.hexdigest(), documents=[first, last])

    def _sliced(self) -> Iterator[str | None]:
        last = None
        for number, chunk in self._numbered():
            yield from (chunk,) if last in (None, number) else (END, chunk)
            last = number

    def _numbered(self) -> Iterator[tuple[int, str]]:
        """The text in chunks, each with the index of its document."""
        offset = 0
        for number, document in enumerate(self.read()):
            for chunk in document:
                data = chunk.encode()
                last = len(data) if self.stop is None else _character_start(data, self.stop - offset)
                if kept := data[_character_start(data, self.start - offset) : last]:
                    yield number, kept.decode()
                offset += len(data)
                if self.stop is not None and offset >= self.stop:
                    return


def _character_start(data: bytes, index: int) -> int:
    index = min(max(index, 0), len(data))
    while index < len(data) and data[index] & 0xC0 == 0x80:
        index += 1
    return index
