"""The one place where bytes become text: compression, encodings and line endings."""

import codecs
import functools
import gzip
import io
import logging
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from flaxformer_lite.errors import UserError

logger = logging.getLogger(__name__)

CHUNK = 2**18
MAX_LINE = 2**26
"""The longest line of a file that is read by lines. Plain text has no such limit."""

_BOMS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_SIGNATURES = {
    rb"%PDF-": "a PDF file",
    rb"PK\x03\x04.*word/": "a Word file",
    rb"PK\x03\x04.*xl/": "an Excel file",
    rb"PK\x03\x04": "a zip archive, or a Word, Excel or EPUB file",
    rb"\xd0\xcf\x11\xe0": "a Word or Excel file",
    rb"\{\\rtf": "a Rich Text (Word) file",
    rb"PAR1\x15": "a Parquet file",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "a picture",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "an archive that must be unpacked first",
    rb".{257}ustar[ \0]": "a tar archive that must be unpacked first",
}
_ENCODING_HINT = "Name its encoding with --encoding (recipe key data.encoding), for example cp1251."


class NotTextError(UserError):
    """The file holds something other than text."""


class TextFile:
    """A file, or bytes already in memory, that can be read as text any number of times."""

    def __init__(
        self, content: Path | bytes, encoding: str | None = None, *, name: str | None = None
    ) -> None:
        self.content, self.name = content, name or str(content)
        self._given_encoding = encoding

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name.lower().removesuffix(".gz"))[1]

    @property
    def identity(self) -> Path | bytes:
        """The same for every path that leads to one file."""
        return self.content.resolve() if isinstance(self.content, Path) else self.content

    @functools.cached_property
    def encoding(self) -> str:
        head = next(self._blocks(), b"")
        for signature, kind in _SIGNATURES.items():
            if re.match(signature, head, re.DOTALL):
                raise NotTextError(f"{self.name} is {kind}, not plain text. Save it as text (UTF-8 is best).")
        for mark, encoding in _BOMS.items():
            if head.startswith(mark):
                return encoding
        if self._given_encoding:
            try:
                b"a".decode(self._given_encoding, "ignore")
            except LookupError as error:
                raise UserError(
                    f"There is no encoding {self._given_encoding!r}. Try utf-8 or cp1252."
                ) from error
            if (name := codecs.lookup(self._given_encoding).name) in ("utf-16", "utf-32"):
                raise UserError(f"{self.name} has no byte-order mark, so say {name}-le or {name}-be.")
            return self._given_encoding
        return self._wide_encoding(head) if b"\0" in head else self._narrow_encoding()

    @property
    def is_text(self) -> bool:
        try:
            return "\0" not in next(self._blocks(), b"").decode(self.encoding, "ignore")
        except NotTextError:
            return False

    def chunks(self) -> Iterator[str]:
        """The text in pieces, without byte-order marks, and with every line ending as a newline.

        A carriage return alone ends a line only in a file that has no other line ending.
        """
        lone = not any("\n" in chunk.rstrip("\n") for chunk in self._decoded())
        held = ""
        for chunk in self._decoded():
            # A chunk may end in the middle of a line ending.
            text = held + chunk
            whole = text.rstrip("\r\n")
            whole, held = (whole, text[len(whole) :]) if len(text) - len(whole) < CHUNK else (text, "")
            yield _with_newlines(whole, lone)
        yield _with_newlines(held, True)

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

    def _blocks(self) -> Iterator[bytes]:
        try:
            with (
                open(self.content, "rb")
                if isinstance(self.content, Path)
                else io.BytesIO(self.content) as raw
            ):
                zipped = raw.read(2) == b"\x1f\x8b"
                raw.seek(0)
                stream: IO[bytes] | Any = gzip.GzipFile(fileobj=raw) if zipped else raw
                yield from iter(functools.partial(stream.read, CHUNK), b"")
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{self.name} is a damaged or incomplete gzip file: {error}") from error
        except OSError as error:
            raise UserError(f"Cannot read {self.name}: {error.strerror}.") from error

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

    def _wide_encoding(self, head: bytes) -> str:
        """UTF-16 without a mark shows itself by zeros in every other byte."""
        even, odd = head[::2].count(0), head[1::2].count(0)
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        if max(even, odd) > max(len(head) / 40, 20 * min(even, odd)):
            text = head.decode(encoding, "ignore")
            if not re.search(r"[\x00-\x08\x0e-\x19]", text):
                return encoding
        raise NotTextError(
            f"{self.name} holds zero bytes, so it is binary, not text. If it is text: {_ENCODING_HINT}"
        )

    def _narrow_encoding(self) -> str:
        """UTF-8 if it all decodes. Otherwise Windows-1252, but only if it looks like a Western language."""
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        stray = letters = in_runs = 0
        for block in self._blocks():
            if not (text := decoder.decode(block)).isascii():
                strays = len(re.findall("[\udc80-\udcff]", text))
                stray += strays
                if strays or not letters:
                    letters += len(re.findall("[^\0-\x7f\udc80-\udcff]", text))
                in_runs += sum(map(len, re.findall(rb"[\x80-\xff]{4,}", block))) if strays else 0
        stray += len(decoder.decode(b"", final=True))
        # Valid UTF-8 beside stray bytes is a damaged file, and long runs are another script's code page.
        if not stray or letters * 20 > stray or in_runs * 4 > stray:
            return "utf-8"
        logger.warning(
            f"{self.name} is not UTF-8, so it is read as Windows-1252. If that is wrong: {_ENCODING_HINT}"
        )
        return "cp1252"


def _with_newlines(text: str, lone_returns: bool) -> str:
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


def find_files(paths: Sequence[str | Path], encoding: str | None = None) -> list[TextFile]:
    """The files named, and the text files within the folders named, in order of name."""
    files = []
    for path in paths:
        folder = Path(path).expanduser()
        files += _text_files_in(folder, encoding) if folder.is_dir() else [open_file(path, encoding)]
    return files


def _text_files_in(folder: Path, encoding: str | None) -> list[TextFile]:
    files, skipped = [], []
    for parent, folders, names in os.walk(folder):
        if "config.json" in names and ("checkpoints" in folders or ".lock" in names):
            folders.clear()  # A run directory kept beside the text must not become part of it.
            continue
        folders[:] = sorted(name for name in folders if not _hidden(name))
        for path in (Path(parent, name) for name in sorted(names) if not _hidden(name)):
            if path.is_file() and (file := TextFile(path, encoding)).is_text:
                files.append(file)
            else:
                skipped.append(path.name)
    if skipped:
        logger.warning(f"Skipped {len(skipped)} in {folder} as not text: {', '.join(skipped[:5])}")
    if not files:
        raise UserError(f"There are no text files in {folder}.")
    return files


def _hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in (
        "thumbs.db",
        "desktop.ini",
        "__macosx",
        "__pycache__",
    )
