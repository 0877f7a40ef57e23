"""The data plan: every decision about a run's files, as a plain value that the run stores.

The survey makes it. The code that reads the files follows it, and guesses nothing.
"""

from collections.abc import Iterable
from typing import Any, Literal, Self

import pydantic

Split = Literal["train", "valid", "test", "unused"]
Spans = tuple[tuple[int, int], ...]
"""Sorted half-open ranges within a file: of its records or, for running text, of its bytes or token ids."""


class Frozen(pydantic.BaseModel, frozen=True):
    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class Note(Frozen, frozen=True):
    text: str
    is_warning: bool = True


class Table(Frozen, frozen=True):
    """The layout of a CSV, TSV or CoNLL file."""

    delimiter: str
    quote: str | None = '"'
    is_quoting_known: bool = True
    """False if the survey saw no quote, so that one in the rest of a stream could be read in two ways."""
    escape: str | None = None
    spaced: bool = False
    """Whether a space may stand between a delimiter and an opening quote."""
    first_line: int = 1
    """The lines above this one are a title."""
    header: tuple[str, ...] | None = None
    names: tuple[str, ...] = ()
    """A column without a heading of its own is named by its number, from 1."""
    group: int | None = None
    """Where each row is a word, the index of a column that names its sentence."""


class DataFile(Frozen, frozen=True):
    key: str
    """The setting that names the file, and its place within that. No address is stored."""
    name: str
    split: Split = "train"
    format: str = "text"
    digest: str | None = None
    """The SHA-256 of a file that is read whole."""
    media_digest: str | None = None
    """The SHA-256 of the recordings or pictures in its records, if it has any."""
    encoding: str | None = None
    table: Table | None = None
    columns: dict[str, str] = {}
    """For each role in an example, the field that fills it."""
    extra_fields: tuple[str, ...] | None = ()
    """The fields that a prompt carries to its reward. None means all."""
    label: str | None = None
    """The label that a picture takes from its folder."""
    label_names: dict[str, str] = {}
    """What each of these labels is read as. An empty name marks an example that has none."""
    numeric_fields: tuple[str, ...] = ()
    """The columns of a table that hold only numbers."""
    aligned_with: str | None = None
    """The key of the file whose line n is the target of this one's line n."""
    size: int = 0
    """The number of its records or, for running text, of its bytes."""
    held_out: Spans = ()
    left_out: Spans = ()
    fields: tuple[str, ...] = ()
    unused_fields: tuple[str, ...] = ()


class Streaming(Frozen, frozen=True):
    """How a source is streamed. These values decide the order of its rows."""

    size: int
    """An estimate of the bytes of its text, or of its number of ids."""
    is_size_known: bool = True
    lanes: int = 1
    is_striped: bool = False
    """Whether every lane reads a part of each shard. Otherwise shards are dealt out whole."""
    probe: int = 0
    """The index of the shard that estimates are made from."""
    valid_limit: int | None = None
    """Only so many characters or ids of the validation files are read."""
    skips_repeats: bool = False
    """Whether documents that equal a validation document are skipped."""


class Source(Frozen, frozen=True):
    """One entry of a mixture, or all of a run's data if it has no weights."""

    kind: str
    files: tuple[DataFile, ...]
    streaming: Streaming | None = None

    def of(self, *splits: Split) -> list[DataFile]:
        return [file for file in self.files if file.split in splits]

    def with_files(self, changed: Iterable[DataFile]) -> Self:
        new = {file.key: file for file in changed}
        return self.replace(files=tuple(new.get(file.key, file) for file in self.files))


class DataPlan(Frozen, frozen=True):
    sources: tuple[Source, ...]
    settings: dict[str, Any] = {}
    """The settings that it was made under."""
    notes: tuple[Note, ...] = ()


def spans_of(ranges: Iterable[tuple[int, int]]) -> Spans:
    """Sort ranges, and join those that touch."""
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        elif start < stop:
            joined.append((start, stop))
    return tuple(joined)
