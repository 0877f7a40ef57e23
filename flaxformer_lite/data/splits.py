"""What trains and what validates: by the names of files and folders, or else by holding examples out."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.storage.cache import Notices

logger = Notices(__name__)

MAX_VALIDATION_EXAMPLES = 1000
_SPLITS = (
    dict.fromkeys(("train", "training"), "train")
    | dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "valid")
    | dict.fromkeys(("test", "testing", "unsupervised"), "test")
)

Parts = tuple[str, ...]
"""A path within a folder."""


def hold_out(groups: Sequence[Sequence[int]]) -> list[int]:
    """A tenth of the indices, or 1,000. Each group of two or more has some on both sides.

    One is taken from each of equal stretches, because files are often sorted. Its place in the stretch is
    scrambled, because they often repeat a pattern too.
    """
    total, held = sum(map(len, groups)), []
    share = min(MAX_VALIDATION_EXAMPLES, total // 10) / max(total, 1)
    for group in groups:
        count = min(max(1, round(share * len(group))), len(group) - 1)
        for stretch in range(count):
            start, stop = stretch * len(group) // count, (stretch + 1) * len(group) // count
            scrambled = int.from_bytes(hashlib.sha256(b"%d" % group[start]).digest()[:8])
            held.append(group[start + scrambled % (stop - start)])
    return held


def file_splits(folder: Path | str, paths: Sequence[Parts], *, has_records: bool) -> list[str | None]:
    """For each file `train`, `valid`, or something else if it is left alone."""
    places = [_place(parts) for parts in paths]
    named = [
        None if place is None else _split_in(parts[place]) for parts, place in zip(paths, places, strict=True)
    ]
    kinds = set(named)
    if "train" in kinds and 2 * named.count(None) <= len(named):
        _refuse_configurations(
            folder,
            {
                parts[:place]
                for parts, place, name in zip(paths, places, named, strict=True)
                if name == "train"
            },
        )
        if kinds & {"valid", "test"}:
            return named
    if kinds == {"valid", "test"}:
        raise UserError(
            f"{folder} has validation and test files, and none to train on. Name the files to read."
        )
    if kinds & {"valid", "test"} and kinds & {"train", None}:
        if has_records:
            return [name or "train" for name in named]
        # Among many books or source files, a few will have such words in their names.
        first = next(
            Path(*parts) for parts, name in zip(paths, named, strict=True) if name in ("valid", "test")
        )
        logger.warning(
            f"{folder} is read whole, although {first} is named like held-out data. To validate on a file or "
            "folder within it, name that as validation data."
        )
    return ["train"] * len(paths)


def picture_splits(folder: Path, paths: Sequence[Parts]) -> list[tuple[str | None, str]]:
    """For each picture's folders, its split and its label. `train` may be a class too, beside `car`."""
    for depth in range(min(3, max(map(len, paths)))):
        named = [_split_in(parts[depth]) if len(parts) > depth else None for parts in paths]
        trained = [parts for parts, name in zip(paths, named, strict=True) if name == "train"]
        has_classes = any(len(parts) > depth + 1 for parts in trained)
        if trained and (all(named) or (has_classes and {"valid", "test"} & set(named))):
            _refuse_configurations(folder, {parts[:depth] for parts in trained if has_classes})
            return [
                (name, _label(folder, parts, depth) if name in ("train", "valid") else "")
                for parts, name in zip(paths, named, strict=True)
            ]
    return [("train", parts[0]) for parts in paths]


def _label(folder: Path, parts: Parts, depth: int) -> str:
    """The folder below the split's, which an archive may have doubled, or else the one above it."""
    below = parts[depth + 1 :]
    if len(below) > 1 and below[0] == parts[depth]:
        return below[1]
    if not (below or depth):
        raise UserError(f"{folder / parts[0]} holds pictures. It must hold a folder of them for each class.")
    return below[0] if below else parts[depth - 1]


def _place(parts: Parts) -> int | None:
    """Find the part of a path that names its split: a folder so named, or else the last to hold it."""
    exact = [i for i, part in enumerate(parts[:-1]) if part.lower() in _SPLITS]
    return next(iter(exact or [i for i, part in enumerate(parts) if _split_in(part)][::-1]), None)


def _split_in(name: str) -> str | None:
    words = re.findall(r"[^\W\d_]+", name.lower())
    return next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None)


def _refuse_configurations(folder: Path | str, found: set[Parts]) -> None:
    if len(found) > 1:
        names = sorted("/".join(parts) or "." for parts in found)
        raise UserError(
            f"{folder} holds {len(names)} data sets or configurations, each with its own training split: "
            f"{', '.join(names[:10])}{', ...' if len(names) > 10 else ''}. Name each one that you want with "
            f"{argument('data')}, such as {folder}/{names[-1]}."
        )
