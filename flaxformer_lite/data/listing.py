"""Which files an address, a pattern or a large folder stands for, without opening them."""

import glob
import itertools
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from flaxformer_lite.addresses import is_remote, is_web, shown
from flaxformer_lite.data.files import suffix_of
from flaxformer_lite.data.folders import (
    ABOUT,
    BACKUP,
    HIDDEN,
    RECORD_SUFFIXES,
    data_files_in,
    walk,
    warn_of_skipped,
)
from flaxformer_lite.data.splits import file_splits
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.remote import RemoteFile, files_under, matching

MAX_SHARDS = 1_000_000
_RANGE = r"\{(\d{1,18})\.\.(\d{1,18})\}"


class Listing(NamedTuple):
    train: list[RemoteFile]
    valid: list[RemoteFile]
    """These files are named as validation data."""
    unused: list[str]


def is_pattern(path: str) -> bool:
    is_there = not is_remote(path) and os.path.lexists(os.path.expanduser(path))
    return not is_there and ("*" in shown(path) or re.search(_RANGE, path) is not None)


def is_pinned(path: str) -> bool:
    """An address with a checksum is downloaded whole, to be checked."""
    return is_web(path) and "#" in path


def listing(path: str, encoding: str | None = None) -> Listing:
    if is_pattern(path):
        folder = re.split(rf"\*|{_RANGE}", shown(os.path.expanduser(path)))[0].rpartition("/")[0]
        files, unused = [file for each in _expanded(path) for file in _named_by(each)], list[str]()
        # A pattern that names no suffix is like a folder.
        if "*" in shown(path).rpartition("/")[2].rpartition(".")[2]:
            files, unused = _data_among(files, folder)
    elif is_web(path) or not (is_remote(path) or os.path.isdir(os.path.expanduser(path))):
        return Listing(_named_by(path), [], [])
    elif is_remote(path):
        folder, files, unused = path.rstrip("/"), files_under(path), []
        if len(files) == 1 and files[0].name.rpartition("/")[2] == path.rpartition("/")[2]:
            return Listing(files, [], [])
        files, unused = _data_among(files, folder)
    else:
        files, unused = _local_folder(Path(folder := os.path.expanduser(path)), encoding)
    if not files:
        raise UserError(f"No data file matches {shown(path)}.")
    has_records = all(suffix_of(file.name) in (*RECORD_SUFFIXES, ".parquet", ".bin") for file in files)
    splits = file_splits(shown(folder), [_within(file, folder) for file in files], has_records=has_records)
    train, valid = (
        [f for f, s in zip(files, splits, strict=True) if s == kind] for kind in ("train", "valid")
    )
    others = [f.name for f, split in zip(files, splits, strict=True) if split not in ("train", "valid")]
    warn_of_skipped(shown(folder), others, "not the training split")
    return Listing(train, valid, unused + others)


def _expanded(path: str) -> list[str]:
    """`{08..11}` stands for 08, 09, 10 and 11, as in a shell."""
    parts = re.split(_RANGE, path)
    ends = list(zip(parts[1::3], parts[2::3], strict=True))
    if math.prod(max(int(last) - int(first) + 1, 0) for first, last in ends) > MAX_SHARDS:
        raise UserError(f"{shown(path)} names more than {MAX_SHARDS:,} files.")
    ranges = [[str(n).zfill(len(first)) for n in range(int(first), int(last) + 1)] for first, last in ends]
    return [
        "".join(text + number for text, number in zip(parts[::3], (*numbers, ""), strict=True))
        for numbers in itertools.product(*ranges)
    ]


def _named_by(path: str) -> list[RemoteFile]:
    if is_remote(path):
        return matching(path) if "*" in shown(path) else [RemoteFile(path)]
    if is_pattern(path):
        escaped = glob.escape(os.path.expanduser(path)).replace("[*]", "*")
        return [
            _local(Path(name)) for name in sorted(glob.glob(escaped, recursive=True)) if os.path.isfile(name)
        ]
    if not Path(path).expanduser().exists():
        raise UserError(f"There is no file {path}.")
    return [_local(Path(path).expanduser())]


def _local(path: Path) -> RemoteFile:
    status = path.stat()
    return RemoteFile(str(path), dict(size=status.st_size, mtime=status.st_mtime))


def _within(file: RemoteFile, folder: str) -> tuple[str, ...]:
    if is_remote(folder):
        return tuple(file.name.split("/")[folder.count("/") + 1 :])
    return Path(os.path.relpath(file.name, folder or ".")).parts


def _local_folder(folder: Path, encoding: str | None) -> tuple[list[RemoteFile], list[str]]:
    every = [_local(path) for path in walk(folder) if path.is_file()]
    if are_mostly_ids(every):
        return _data_among(every, str(folder))
    files, unused = data_files_in(folder, encoding)
    return [_local(Path(file.name)) for file in files], unused


def are_mostly_ids(files: Sequence[RemoteFile]) -> bool:
    """nanoGPT keeps train.bin beside its script and its text. A model's weights may end in .bin too."""
    named = [f for f in files if re.search(r"(train|val)(?!ing_args)[^/]*\.bin$", f.name)]
    sizes = [sum(file.stamp.size or 0 for file in some if file.stamp) for some in (named, files)]
    return bool(named) and 4 * sizes[0] >= sizes[1]


def _data_among(files: list[RemoteFile], folder: str) -> tuple[list[RemoteFile], list[str]]:
    """Choose data files by name: token shards, or else Parquet, or else records, or else all."""
    files = [file for file in files if not any(map(HIDDEN.fullmatch, _within(file, folder)))]
    names = {file: file.name.rpartition("/")[2] for file in files}
    usable = [file for file in files if not (ABOUT.fullmatch(names[file]) or BACKUP.fullmatch(names[file]))]
    kinds = [[".bin"] * are_mostly_ids(usable), [".parquet"], RECORD_SUFFIXES]
    of_each = ([file for file in usable if suffix_of(file.name) in kind] for kind in kinds)
    chosen = next(filter(None, of_each), usable)
    skipped = [file.name for file in sorted(set(files) - set(chosen), key=lambda file: file.name)]
    warn_of_skipped(shown(folder), skipped, "not shards")
    return chosen, skipped
