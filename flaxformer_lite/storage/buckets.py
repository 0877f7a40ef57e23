"""A folder in a bucket, through a copy of it on this machine.

A checkpoint goes up as it is written to a mounted bucket: under a marker, which says that it does not count
yet. Old ones are deleted only after that, under markers too. A bucket has no locks, so the trainer that came
last owns the run, and an earlier one stops before it writes again.
"""

import concurrent.futures
import contextlib
import hashlib
import json
import re
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from flaxformer_lite.addresses import is_remote, is_web, shown
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.storage.cache import cache_folder, unwritable_cache
from flaxformer_lite.storage.files import atomic_path, write_atomically
from flaxformer_lite.storage.remote import RemoteFile, file_system, files_under, retried

MARKER, OWNER, _UNFINISHED = ".saving-", ".owner", ".unfinished"
_SNAPSHOT = re.compile(r"(base|(?:checkpoints|damaged)/[^/]+)/")


class Bucket:
    """Each `user` has a copy of its own, so that a reader never disturbs a trainer."""

    def __init__(self, address: str, user: str = "reader") -> None:
        _check_is_bucket(address, writing=user != "reader")
        self.address, self._token = address.rstrip("/"), ""
        home = cache_folder("buckets") / hashlib.sha256(f"{self.address} {user}".encode()).hexdigest()[:16]
        self.path, self._index = home / "copy" / self.address.rpartition("/")[2], home / "index.json"
        self.files: dict[str, RemoteFile] = {}
        """What the bucket holds, by path within the folder."""
        self._same: dict[str, list[Any]] = {}
        """The local files that equal the bucket's: the stamps of both."""

    def refresh(self, wanted: Callable[[str], bool]) -> None:
        """List the bucket, drop from the copy what differs from it, and fetch what is `wanted`."""
        listed = {file.address[len(self.address) + 1 :]: file for file in files_under(self.address + "/")}
        self.files = {name: file for name, file in listed.items() if name and ".." not in name.split("/")}
        with self._alone():
            for name in self._local():
                if name not in self.files or self._same.get(name) != self._stamps(name):
                    (self.path / name).unlink()
            for folder in sorted(filter(Path.is_dir, self.path.rglob("*")), reverse=True):
                with contextlib.suppress(OSError):
                    folder.rmdir()  # If it is empty.
        self.fetch(wanted)

    def fetch(self, wanted: Callable[[str], bool]) -> None:
        def get(name: str) -> None:
            with atomic_path(self.path / name) as partial:
                self.files[name].download(partial)
            self._same[name] = self._stamps(name)

        with self._alone():
            _each(get, [name for name in self.files if wanted(name) and not (self.path / name).exists()])

    def claim(self) -> None:
        self._token = uuid.uuid4().hex
        self._write(OWNER, self._token.encode())

    def publish(self) -> None:
        """Make the bucket hold what the copy does. Nothing else may write the copy's snapshots meanwhile."""
        # Hidden files are locks, markers and partial writes, except in a snapshot, where Zarr has its own.
        local = [name for name in self._local() if _snapshot(name) or not Path(name).name.startswith(".")]
        changed = [
            name for name in local if name not in self.files or self._same.get(name) != self._stamps(name)
        ]
        whole = {folder for folder in map(_snapshot, local) if not (self.path / _marker(folder)).exists()}
        self._check_owner()
        for name in sorted((n for n in changed if not _snapshot(n)), key=lambda name: name != "config.json"):
            self._put(name)  # First, because config.json marks the folder as a run.
        for folder in sorted(whole & set(filter(None, map(_snapshot, changed)))):
            names = [name for name in changed if _snapshot(name) == folder]
            # One object is replaced at once. A marker would only put a sound snapshot at risk.
            is_amended = len(names) == 1 and names[0] in self.files and _marker(folder) not in self.files
            with contextlib.nullcontext() if is_amended else self._marked(folder):
                _each(self._put, names)
        marked = {name.replace(MARKER, "") for name in self.files if MARKER in name}
        for folder in sorted({*filter(None, map(_snapshot, self.files)), *marked} - whole):
            with self._marked(folder):
                _each(self._remove, [name for name in self.files if _snapshot(name) == folder])
        write_atomically(self._index, json.dumps(self._same))

    @contextlib.contextmanager
    def _marked(self, folder: str) -> Iterator[None]:
        self._check_owner()
        self._write(_marker(folder), b"")
        yield
        self._check_owner()
        self._remove(_marker(folder))

    def _check_owner(self) -> None:
        address = f"{self.address}/{OWNER}"
        if retried(address, lambda: file_system(address).cat_file(address)) != self._token.encode():
            raise UserError(f"Another process has begun to train in {self.address}, so this one stops.")

    def _write(self, name: str, content: bytes) -> None:
        address = f"{self.address}/{name}"
        retried(address, lambda: file_system(address).pipe_file(address, content), verb="write")

    def _put(self, name: str) -> None:
        file, before = RemoteFile(f"{self.address}/{name}"), _stamp(self.path / name)
        if _snapshot(name):
            _upload(self.path / name, file.address)
        else:  # The metrics grow while they are sent.
            self._write(name, (self.path / name).read_bytes())
        self.files[name], self._same[name] = file, [before, list(file.known_stamp())]

    def _remove(self, name: str) -> None:
        def remove() -> None:
            with contextlib.suppress(FileNotFoundError):
                file_system(self.address).rm_file(f"{self.address}/{name}")

        retried(f"{self.address}/{name}", remove, verb="delete")
        self.files.pop(name, None)
        self._same.pop(name, None)

    def _local(self) -> list[str]:
        return [path.relative_to(self.path).as_posix() for path in self.path.rglob("*") if path.is_file()]

    def _stamps(self, name: str) -> list[Any]:
        return [_stamp(self.path / name), list(self.files[name].known_stamp())]

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self._index.with_suffix(".lock")):
                with contextlib.suppress(OSError, ValueError):
                    self._same = json.loads(self._index.read_bytes())
                yield
                write_atomically(self._index, json.dumps(self._same))
        except OSError as error:
            raise unwritable_cache(error) from error


@contextlib.contextmanager
def destination(out: Any, *, last: str | None = None) -> Iterator[Path]:
    """Yield a local path for a file, or a new folder that ends with `last`, and upload it if need be."""
    if not is_remote(address := str(out).rstrip("/")):
        yield Path(out).expanduser()
        return
    _check_is_bucket(address, writing=True)
    present = {file.address[len(address) + 1 :] for file in files_under(address + "/")} if last else set()
    if last in present or (present and _UNFINISHED not in present):
        raise UserError(f"{address} exists and is not empty. Choose a new folder with {argument('out')}.")
    with tempfile.TemporaryDirectory() as folder:
        yield (path := Path(folder, address.rpartition("/")[2]))
        if path.is_file():
            return _upload(path, address)
        files = sorted(filter(Path.is_file, path.rglob("*")), key=lambda file: file.name == last)
        system, marker = file_system(address), f"{address}/{_UNFINISHED}"
        retried(marker, lambda: system.pipe_file(marker, b""), verb="write")
        for file in files:
            _upload(file, f"{address}/{file.relative_to(path).as_posix()}")
        retried(marker, lambda: system.rm_file(marker), verb="delete")


def _check_is_bucket(address: str, *, writing: bool) -> None:
    if is_web(address) or (writing and address.startswith("hf://")):
        raise UserError(f"{shown(address)} is not a bucket. Name a folder, or a place under gs:// or s3://.")
    if shown(address) != address:
        raise UserError(
            f"{shown(address)} was given with a password or a query. Leave that out: a bucket's credentials "
            "are found as its cloud's own tools find them."
        )


def _upload(path: Path, address: str) -> None:
    retried(address, lambda: file_system(address).put_file(str(path), address), verb="write")


def _each(action: Callable[[str], None], names: Iterable[str]) -> None:
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(action, names))


def _snapshot(name: str) -> str:
    return found[1] if (found := _SNAPSHOT.match(name)) else ""


def _marker(folder: str) -> str:
    parent, slash, name = folder.rpartition("/")
    return f"{parent}{slash}{MARKER}{name}"


def _stamp(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns]
