"""The one place where bytes become text: compression, encodings and line endings."""

import bz2
import codecs
import contextlib
import functools
import gzip
import hashlib
import io
import logging
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import chardet

from flaxformer_lite.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK = 2**18
MAX_LINE = 2**26
"""The longest line of a file that is read by lines. Plain text has no such limit."""

_COMPRESSIONS: dict[str, tuple[bytes, Callable[..., Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh\d(1AY|\x17rE)", bz2.open),
    "xz": (rb"\xfd7zXZ", lzma.open),
    "Zstandard": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", zstd.open),
}
_SIGNATURES = {
    rb"%PDF-": "a PDF file",
    rb"PK\x03\x04.*word/": "a Word file",
    rb"PK\x03\x04.*xl/": "an Excel file",
    rb"PK\x03\x04": "a zip archive, or a Word, Excel or EPUB file",
    rb"\xd0\xcf\x11\xe0": "a Word or Excel file",
    rb"\{\\rtf": "a Rich Text (Word) file",
    rb"PAR1\x15": "a Parquet file (its name must end in .parquet)",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "a picture",
    rb".{257}ustar[ \0]": "a tar archive that must be unpacked first",
}
_ENCODINGS = (
    "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be",
    *(f"cp{number}" for number in (874, 932, 949, *range(1250, 1258))),
    "mac-roman", "iso-8859-2", "koi8-r", "gb18030", "big5", "euc-jp",
)  # fmt: skip
"""These are detected. Rarer encodings would win on short texts by chance, so they must be named."""
_ENCODING_HINT = "Name its encoding with the option encoding (data.encoding in a recipe), for example cp1251."


class NotTextError(UserError):
    """The file holds something other than text."""


class TextFile:
    """A file, or bytes already in memory, that can be read as text any number of times."""

    def __init__(
        self, content: Path | bytes, encoding: str | None = None, *, name: str | None = None
    ) -> None:
        self.content, self.name = content, name or str(content)
        self._given_encoding = encoding
        self._stamp = self._current_stamp()

    @property
    def suffix(self) -> str:
        return suffix_of(self.name)

    @functools.cached_property
    def digest(self) -> str:
        """This is the SHA-256 of the bytes on disk. On resuming, it is the only pass over the file."""
        with self.opened() as raw:
            return hashlib.file_digest(raw, "sha256").hexdigest()  # type: ignore[call-overload]

    def check_unchanged(self) -> None:
        """Nothing made from a file that was saved in the meantime may be kept under its old digest."""
        if self._current_stamp() != self._stamp and TextFile(self.content).digest != self.digest:
            raise UserError(f"{self.name} changed while it was being read. Run the same command again.")

    def _current_stamp(self) -> tuple[int, ...]:
        if isinstance(self.content, bytes) or not self.content.exists():
            return ()
        status = self.content.stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    @contextlib.contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        try:
            with (
                open(self.content, "rb")
                if isinstance(self.content, Path)
                else io.BytesIO(self.content) as raw
            ):
                yield raw
        except OSError as error:
            raise UserError(f"Cannot read {self.name}: {error.strerror or error}.") from error

    @functools.cached_property
    def encoding(self) -> str:
        return self.find_encoding(self._given_encoding)

    def find_encoding(self, given: str | None) -> str:
        """Detect the encoding, unless it is given. A byte-order mark wins even then."""
        head = next(self._blocks(), b"")
        for signature, kind in _SIGNATURES.items():
            if re.match(signature, head, re.DOTALL):
                raise NotTextError(f"{self.name} is {kind}, not plain text. Save it as text (UTF-8 is best).")
        if given and not head.startswith(
            (codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE, codecs.BOM_UTF32_BE)
        ):
            return _checked_encoding(given, self.name)
        if not (sample := self._sample()):
            return "utf-8"
        found = chardet.detect(
            sample, max_bytes=len(sample), include_encodings=_ENCODINGS, no_match_encoding=None
        )["encoding"]
        if found is None:
            raise NotTextError(
                f"{self.name} is binary, or in a rare encoding. If it is text: {_ENCODING_HINT}"
            )
        return codecs.lookup(found).name.removesuffix("-sig")

    def _sample(self) -> bytes:
        """Return the first block that is not plain ASCII, or nothing if there is none."""
        with self._unpacked() as stream:
            while (block := stream.read(-(-CHUNK // 4) * 4)).isascii() and block and b"\0" not in block:
                pass
            return block + stream.read(1024)  # A character at its very end needs what follows it.

    def is_text(self, given: str | None) -> bool:
        try:
            return "\0" not in next(self._blocks(), b"").decode(self.find_encoding(given), "ignore")
        except NotTextError:
            return False

    def chunks(self) -> Iterator[str]:
        """Yield the text in pieces, without byte-order marks, and with every line ending as a newline.

        A carriage return alone ends a line only in a file that has no other line ending.
        """
        lone = not any("\n" in chunk.rstrip("\n") for chunk in self._decoded())
        held = ""
        for chunk in self._decoded():
            # A chunk may end in the middle of a line ending.
            text = held + chunk
            whole = text.rstrip("\r\n")
            whole, held = (whole, text[len(whole) :]) if len(text) - len(whole) < CHUNK else (text, "")
            yield with_newlines(whole, lone)
        yield with_newlines(held, True)

    def lines(self) -> Iterator[str]:
        """Lines without their endings. U+2028, form feeds and the like end no line."""
        rest, count = "", 0
        for chunk in self.chunks():
            *whole, last = chunk.split("\n")
            if whole:
                whole[0], rest = rest + whole[0], ""
            rest += last
            count += len(whole)
            yield from whole
            if len(rest) > MAX_LINE:
                raise UserError(f"Line {count + 1} of {self.name} is longer than {MAX_LINE:,} characters.")
        if rest:
            yield rest

    @contextlib.contextmanager
    def _unpacked(self) -> Iterator[IO[bytes]]:
        with self.opened() as raw:
            head = raw.read(10)
            raw.seek(0)
            kind = next((kind for kind, (magic, _) in _COMPRESSIONS.items() if re.match(magic, head)), None)
            try:
                yield raw if kind is None else _COMPRESSIONS[kind][1](raw)
            except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
                if kind is None:
                    raise
                raise UserError(f"{self.name} is a damaged or incomplete {kind} file: {error}") from error

    def _blocks(self) -> Iterator[bytes]:
        with self._unpacked() as stream:
            yield from iter(functools.partial(stream.read, CHUNK), b"")

    def _decoded(self) -> Iterator[str]:
        decoder, line, first = codecs.getincrementaldecoder(self.encoding)(), 1, True
        try:
            for block in self._blocks():
                text = decoder.decode(block)
                line += text.count("\n")
                yield text.removeprefix("\ufeff") if first else text
                first = False
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            raise UserError(
                f"Line {line} of {self.name} is not valid {self.encoding}. {_ENCODING_HINT}"
            ) from error


def encoding_notice(name: str, encoding: str, given: str | None) -> str | None:
    """Word a notice about an encoding that had to be guessed."""
    if given or encoding.startswith("utf"):
        return None
    return f"{name} is not UTF-8, so it is read as {encoding}. If that is wrong: {_ENCODING_HINT}"


def warn_of_encoding(file: TextFile) -> None:
    if notice := encoding_notice(file.name, file.encoding, file._given_encoding):
        logging.getLogger(__name__).warning(notice)


def suffix_of(name: str) -> str:
    return os.path.splitext(re.sub(r"\.(gz|bz2|xz|zstd?)$", "", name.lower()))[1]


def _checked_encoding(encoding: str, name: str) -> str:
    try:
        b"a".decode(encoding, "ignore")
    except LookupError as error:
        raise UserError(f"There is no encoding {encoding!r}. Try utf-8 or cp1252.") from error
    if (family := codecs.lookup(encoding).name) in ("utf-16", "utf-32"):
        raise UserError(f"{name} has no byte-order mark, so say {family}-le or {family}-be.")
    return encoding


def with_newlines(text: str, lone_returns: bool) -> str:
    if "\r" not in text:
        return text
    text = re.sub(r"(?<!\r)\r+\n", "\n", text)
    return text.replace("\r", "\n") if lone_returns else text


def open_file(path: str | Path, encoding: str | None = None) -> TextFile:
    file = Path(path).expanduser()
    if not file.exists():
        raise UserError(f"There is no file {path}.")
    if not file.is_file():
        kind = "a folder" if file.is_dir() else "a pipe or device, which can be read only once"
        raise UserError(f"{path} is {kind}; a file is needed here.")
    return TextFile(file, encoding)
