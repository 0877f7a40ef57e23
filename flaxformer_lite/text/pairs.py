"""Pairs of texts: a source and its translation, or a prompt and its completion."""

import dataclasses
import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from flaxformer_lite.errors import UserError
from flaxformer_lite.text import records, tables
from flaxformer_lite.text.files import TextFile

logger = logging.getLogger(__name__)

MAX_VALIDATION_PAIRS = 1000

Pair = tuple[str, str]


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Pairs that are read from their files again on each pass, so that they need not fit in memory."""

    name: str
    files: Sequence[TextFile]
    read: Callable[[], Iterator[Pair]]
    prompts: bool = False
    """Whether these are prompts and completions, which are joined as they stand."""

    def __iter__(self) -> Iterator[Pair]:
        return self.read()

    @property
    def count(self) -> int:
        return self._survey[0]

    @property
    def size(self) -> int:
        return self._survey[1]

    @property
    def predicted_bytes(self) -> int:
        return max(1, sum(len(target.encode()) for _, target in self))

    @property
    def fingerprint(self) -> str:
        return self._survey[2]

    def pieces(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self)

    def without_empty(self) -> "Pairs":
        empty, broken = [], []
        for number, pair in enumerate(self, 1):
            empty += [] if _filled(pair) else [number]
            broken += [number] if "\n" in "".join(pair) and not self.prompts else []
        if broken:
            logger.warning(
                f"{self.name}: {len(broken):,} with a line break inside (the first is pair {broken[0]}). "
                "If that is not meant, look for a stray quote."
            )
        if empty:
            logger.warning(
                f"{self.name}: left out {len(empty):,} with an empty side (the first is pair {empty[0]})."
            )
        return dataclasses.replace(self, read=lambda: filter(_filled, self))

    def split(self) -> tuple["Pairs", "Pairs"]:
        """Hold out a tenth, or 1,000 pairs, from all over the file: files are often sorted."""
        if self.count < 2:
            raise UserError(
                f"{self.name} has one pair; at least two are needed, to hold one out for validation."
            )
        count = min(MAX_VALIDATION_PAIRS, max(1, self.count // 10))
        held = set(np.linspace(self.count - 1, 0, count, endpoint=False).round().astype(int).tolist())

        def side(validation: bool) -> "Pairs":
            return dataclasses.replace(
                self, read=lambda: (pair for index, pair in enumerate(self) if (index in held) == validation)
            )

        return side(False), side(True)

    @functools.cached_property
    def _survey(self) -> tuple[int, int, str]:
        count, size, digest = 0, 0, hashlib.sha256()
        for pair in self:
            count, size = count + 1, size + sum(len(side.encode()) for side in pair)
            digest.update(json.dumps(pair).encode())
        if not count:
            raise UserError(f"{self.name} holds no pairs.")
        return count, size, digest.hexdigest()


def _filled(pair: Pair) -> bool:
    return bool(pair[0].strip() and pair[1].strip())


def parallel_files(source: TextFile, target: TextFile) -> Pairs:
    """Line n of one file with line n of the other."""
    (sources, all_sources), (targets, all_targets) = _line_counts(source), _line_counts(target)
    if sources != targets and all_sources != all_targets:
        raise UserError(
            f"{source.name} has {sources:,} lines and {target.name} has {targets:,}. "
            "They must have the same number, one sentence to a line."
        )

    def read() -> Iterator[Pair]:
        both = itertools.islice(zip(source.lines(), target.lines(), strict=False), max(sources, targets))
        return ((left.strip(), right.strip()) for left, right in both)

    return Pairs(f"{source.name} and {target.name}", (source, target), read)


def _line_counts(file: TextFile) -> tuple[int, int]:
    """The lines up to the last one that is not blank, and all the lines."""
    filled = total = 0
    for total, line in enumerate(file.lines(), 1):
        filled = total if line.strip().strip("\x1a") else filled
    return filled, total


def holds_pairs(file: TextFile, columns: Sequence[str | int] | None) -> bool:
    if columns:
        return len(columns) == 2
    if file.suffix in records.SUFFIXES:
        return "text" not in (first := _first_record(file)) and _pair_fields(first) is not None
    return file.suffix in tables.SUFFIXES


def pair_files(files: Sequence[TextFile], columns: Sequence[str | int] | None) -> Pairs:
    """Pairs from TSV, CSV or JSON Lines files."""
    first = files[0]
    layouts = [None if file.suffix in records.SUFFIXES else tables.Table(file, columns) for file in files]
    names = layouts[0].names if layouts[0] else columns or _pair_fields(_first_record(first)) or ()
    prompts = [str(name).lower() for name in names] == ["prompt", "completion"]

    def read() -> Iterator[Pair]:
        for file, table in zip(files, layouts, strict=True):
            for source, target in table or _record_pairs(file, columns):
                yield (source, target) if prompts else (source.strip(), target.strip())

    return Pairs(first.name, files, read, prompts)


def _first_record(file: TextFile) -> dict:
    return next(records.read_records(file), (0, {}))[1]


def _pair_fields(record: dict) -> Sequence[str] | None:
    named = [pair for pair in tables.ROLES if all(name in record for name in pair)]
    languages = [name for name in record if name.rpartition(".")[2] in tables.HEADINGS]
    return named[0] if named else languages if len(languages) == 2 else None


def _record_pairs(file: TextFile, columns: Sequence[str | int] | None) -> Iterator[Pair]:
    fields = columns or _pair_fields(_first_record(file)) or tables.ROLES[0]
    for number, record in records.read_records(file):
        source, target = (records.text_field(file, number, record, str(name)) for name in fields)
        yield source, target
