"""One reader for each file format. Each yields records, as the file's entry in the plan says."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from flaxformer_lite.data.plan import DataFile
from flaxformer_lite.data.readers import conll, json_records, parquet, plain, tables
from flaxformer_lite.data.readers.in_memory import InMemory
from flaxformer_lite.data.readers.record import Record


@dataclasses.dataclass(frozen=True)
class Format:
    read: Callable[[Any, DataFile], Iterator[Record]]
    """Takes a `TextFile`. Its `lines()` and `chunks()` decompress and decode; `opened()` does neither."""
    suffixes: tuple[str, ...] = ()
    is_text: bool = True
    """Whether its bytes have an encoding."""
    has_fields: bool = True
    """Whether the file names the fields of its records."""


def _whole_file(file: Any, entry: DataFile) -> Iterator[Record]:
    yield Record("File", 1, file.name, {"file": file, "label": entry.label})


FORMATS = {
    "text": Format(plain.read, has_fields=False),
    "lines": Format(plain.read_lines, has_fields=False),
    "json": Format(json_records.read, (".jsonl", ".ndjson", ".json")),
    "table": Format(tables.read, (".csv", ".tsv", ".tab")),
    "conll": Format(conll.read, (".conll", ".conllu", ".conll03", ".iob", ".iob2", ".bio", ".bmes")),
    "parquet": Format(parquet.read, (".parquet",), is_text=False),
    "python": Format(InMemory.read, is_text=False),
    "picture": Format(_whole_file, is_text=False, has_fields=False),
}


def format_named_by(suffix: str) -> str:
    """Name the format of files with this suffix. Any that no format claims are plain text."""
    return next((name for name, form in FORMATS.items() if suffix in form.suffixes), "text")
