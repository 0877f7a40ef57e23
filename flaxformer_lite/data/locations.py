"""Listing the files that a recipe's paths, patterns and addresses stand for. Nothing here is a guess."""

import dataclasses
import functools
import glob
import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from flaxformer_lite.addresses import has_unescaped_password, is_remote, is_web, shown
from flaxformer_lite.data.files import TextFile, open_file, suffix_of
from flaxformer_lite.data.readers.in_memory import InMemory
from flaxformer_lite.data.settings import PATH_ARGUMENTS, Data
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.storage.downloads import local_copy, pinned_copy
from flaxformer_lite.storage.locks import LOCK
from flaxformer_lite.storage.remote import RemoteFile, files_under, matching

MAX_SHARDS = 1_000_000
RECORDS = "<records"
"""Begins the name that a recipe gives to records that came from Python."""
DEMO = "Python's language reference"

_RANGE = r"\{(\d{1,18})\.\.(\d{1,18})\}"
_HIDDEN = re.compile(r"\..*|~\$.*|thumbs\.db|desktop\.ini|__macosx|__pycache__", re.IGNORECASE | re.DOTALL)

Content = TextFile | InMemory


@dataclasses.dataclass(eq=False)
class Location:
    """One file, wherever it lies, or records from Python."""

    key: str
    name: str
    origin: RemoteFile | Content
    parts: tuple[str, ...] = ()
    """Its path within the folder or pattern that holds it."""

    @property
    def suffix(self) -> str:
        return suffix_of(self.name)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.origin, RemoteFile) and is_remote(self.origin.address)

    @property
    def identity(self) -> str:
        """Every path that leads to one local file has this identity."""
        is_local = isinstance(self.origin, RemoteFile) and not self.is_remote
        return (
            os.path.realpath(self.file.address)
            if is_local
            else self.file.address
            if self.is_remote
            else self.key
        )

    @property
    def file(self) -> RemoteFile:
        assert isinstance(self.origin, RemoteFile)
        return self.origin

    @functools.cached_property
    def content(self) -> Content:
        """Open all of it, which downloads a remote file."""
        if isinstance(self.origin, RemoteFile):
            return TextFile(local_copy(self.origin), name=self.name)
        return self.origin.whole() if isinstance(self.origin, InMemory) else self.origin


@dataclasses.dataclass(frozen=True)
class Listed:
    """What one path stands for."""

    locations: Sequence[Location]
    folder: str | None = None
    """Set for a folder or a pattern, whose files' names may say which split they are."""
    is_mixed: bool = False
    """Whether it may hold files that are not data, as a folder may and `*.txt` does not."""


Listing = Mapping[str, Sequence[Listed]]
"""The paths of each key of the `data` section."""


def list_files(data: Data, records: Mapping[str, InMemory]) -> Listing:
    """List every file that the settings name. Without training data, that is the demo's text."""
    if path := next(filter(has_unescaped_password, data.paths), None):
        raise UserError(f"The password in {shown(path)} holds /, ? or #. Write those as %2F, %3F and %23.")
    listing = {
        key: [_listed(f"{key}.{index}", path, data, records) for index, path in enumerate(data.paths_of(key))]
        for key in PATH_ARGUMENTS
    }
    if not (data.train or data.source or data.target):
        listing["train"] = [Listed([Location("demo", DEMO, TextFile(_language_reference(), name=DEMO))])]
    return listing


def by_key(listing: Listing) -> dict[str, Location]:
    return {each.key: each for paths in listing.values() for listed in paths for each in listed.locations}


def is_pattern(path: str) -> bool:
    is_there = not is_remote(path) and os.path.lexists(os.path.expanduser(path))
    return not is_there and ("*" in shown(path) or re.search(_RANGE, path) is not None)


def is_pinned(path: str) -> bool:
    """Say whether an address ends in a checksum."""
    return is_web(path) and "#" in path


def _listed(key: str, path: str, data: Data, records: Mapping[str, InMemory]) -> Listed:
    setting = PATH_ARGUMENTS[key.partition(".")[0]]
    if path in records:
        return Listed([Location(key, records[path].name, records[path])])
    if path.startswith(RECORDS):
        raise UserError(f"This run's data came from Python. Pass the same records as {setting}= again.")
    if is_pinned(path):
        name = RemoteFile(path.partition("#")[0]).name
        return Listed([Location(key, name, _local(_downloaded(path, setting, data)))])
    path = path if is_remote(path) else os.path.expanduser(path)
    if setting.endswith("data") and is_pattern(path):
        folder = re.split(rf"\*|{_RANGE}", shown(path))[0].rpartition("/")[0]
        found = [(f"{n}/", file) for n, each in enumerate(_expanded(path)) for file in _matches(each, folder)]
        is_mixed = "*" in shown(path).rpartition("/")[2].rpartition(".")[2]
    elif is_web(path) or not (is_remote(path) or (os.path.isdir(path) and setting.endswith("data"))):
        file = RemoteFile(path) if is_remote(path) else _local(Path(open_file(path).name))
        return Listed([Location(key, file.name, file)])
    else:
        folder, is_mixed = shown(path).rstrip("/") or "/", True
        found = [("0/", file) for file in _in_order(_under(path), folder)]
        if len(found) == 1 and (file := found[0][1]).name == folder:
            return Listed([Location(key, file.name, file)])
    if not found:
        raise UserError(f"No data file matches {shown(path)}.")
    within = [_within(file, folder) for _, file in found]
    locations = [
        Location(f"{key}/{number}{'/'.join(parts)}", file.name, file, parts)
        for (number, file), parts in zip(found, within, strict=True)
    ]
    return Listed(locations, folder, is_mixed)


def _expanded(path: str) -> list[str]:
    """Expand each range as a shell does, so that `{08..11}` gives 08, 09, 10 and 11."""
    parts = re.split(_RANGE, path)
    ends = list(zip(parts[1::3], parts[2::3], strict=True))
    if math.prod(max(int(last) - int(first) + 1, 0) for first, last in ends) > MAX_SHARDS:
        raise UserError(f"{shown(path)} names more than {MAX_SHARDS:,} files.")
    ranges = [[str(n).zfill(len(first)) for n in range(int(first), int(last) + 1)] for first, last in ends]
    return [
        "".join(text + number for text, number in zip(parts[::3], (*numbers, ""), strict=True))
        for numbers in itertools.product(*ranges)
    ]


def _matches(pattern: str, folder: str) -> list[RemoteFile]:
    """List the files that a pattern without ranges names. A folder that it matches gives all of its own."""
    if not is_pattern(pattern):
        return [RemoteFile(pattern) if is_remote(pattern) else _local(Path(open_file(pattern).name))]
    if is_remote(pattern):
        return _in_order(matching(pattern), folder)
    names = glob.glob(glob.escape(pattern).replace("[*]", "*"), recursive=True)
    found = {file.name: file for name in names for file in _under(name)}
    return _in_order(list(found.values()), folder)


def _under(path: str) -> list[RemoteFile]:
    if is_remote(path):
        return files_under(path)
    paths = _walk(Path(path)) if os.path.isdir(path) else [Path(path)]
    return [_local(each) for each in paths if each.is_file()]


def _walk(folder: Path) -> Iterator[Path]:
    """Yield a folder's files. Linked folders are followed, each once."""
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        # A run directory kept beside the data must not become part of it.
        is_run = "config.json" in names and ("checkpoints" in folders or LOCK in names)
        if is_run or (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not _HIDDEN.fullmatch(name))
        yield from (Path(parent, name) for name in names)


def _in_order(files: list[RemoteFile], folder: str) -> list[RemoteFile]:
    """Drop hidden files, and sort the rest by name, with a folder's own before those of its subfolders."""
    placed = [(_within(file, folder), file) for file in files]
    placed.sort(key=lambda item: (item[0][:-1], item[0][-1:]))
    return [file for parts, file in placed if not any(map(_HIDDEN.fullmatch, parts))]


def _within(file: RemoteFile, folder: str) -> tuple[str, ...]:
    if is_remote(folder):
        return tuple(file.name.split("/")[folder.count("/") + 1 :])
    return Path(os.path.relpath(file.name, folder or ".")).parts


def _local(path: Path) -> RemoteFile:
    status = path.stat()
    return RemoteFile(str(path), dict(size=status.st_size, mtime=status.st_mtime))


def _downloaded(address: str, setting: str, data: Data) -> Path:
    try:
        return pinned_copy(address)
    except UserError as error:
        # Files that are passed replace all of a recipe's, so someone who is offline needs the whole list.
        others = "".join(
            f"\n  {argument(name)} {path.partition('#')[0]}"
            for key, name in PATH_ARGUMENTS.items()
            for path in data.paths_of(key)
            if path != address and is_pinned(path)
        )
        more = f" With it, pass your copies of:{others}" if others else ""
        advice = f"Get that file and pass it with {argument(setting)}.{more}"
        raise UserError(f"{error.wording} {advice}") from error


def _language_reference() -> bytes:
    from pydoc_data.topics import topics

    # Many topics repeat each other, which would put the validation text into training.
    paragraphs = (paragraph for name in sorted(topics) for paragraph in re.split(r"\n\n+", topics[name]))
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()
