"""Plain text: one record, whose text is a stream, because it may not fit in memory."""

from collections.abc import Iterable, Iterator

from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.readers.record import Record
from flaxformer_lite.data.settings import Data


def read(file: TextFile, data: Data) -> Iterator[Record]:
    yield Record("Line", 1, file.name, {"text": _one_final_newline(file.chunks())})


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
