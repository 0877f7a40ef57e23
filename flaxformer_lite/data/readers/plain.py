"""Plain text: as one document, as a record for each line, or as two files whose lines are aligned."""

import itertools
from collections.abc import Iterable, Iterator

from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.plan import DataFile
from flaxformer_lite.data.readers.record import Record


def read(file: TextFile, entry: DataFile) -> Iterator[Record]:
    """Yield one record, whose text is an iterator, because it may not fit in memory."""
    yield Record("Line", 1, file.name, {"text": with_one_final_newline(file.chunks())})


def read_lines(file: TextFile, entry: DataFile) -> Iterator[Record]:
    numbered = enumerate(file.lines(), 1)
    return (Record("Line", number, file.name, {"text": line}) for number, line in numbered if line.strip())


def read_aligned(sources: TextFile, targets: TextFile) -> Iterator[Record]:
    """Pair line n of one file with line n of the other, up to the last that is not blank in both."""
    blank: list[Record] = []
    for number, pair in enumerate(itertools.zip_longest(sources.lines(), targets.lines(), fillvalue=""), 1):
        blank.append(Record("Line", number, sources.name, dict(source=pair[0], target=pair[1])))
        if "".join(pair).strip().strip("\x1a"):
            yield from blank
            blank.clear()


def with_one_final_newline(chunks: Iterable[str]) -> Iterator[str]:
    """Editors differ in how they end a file, and that must not change its tokens."""
    held, any_text = "", False
    for chunk in chunks:
        if body := chunk.rstrip("\n \t\x1a"):
            yield held + body
            held, any_text = "", True
        held += chunk[len(body) :]
    if any_text:
        yield held.partition("\n")[0].rstrip("\x1a") + "\n"
