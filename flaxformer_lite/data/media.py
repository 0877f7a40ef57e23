"""The recordings and pictures that records name by a path, or hold as bytes.

Either becomes a file that is known by its content. Bytes are copied into the cache, so that an example
stays small and a batch can read its own in any order.
"""

import contextlib
import functools
import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from flaxformer_lite.addresses import is_remote, shown
from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.plan import DataFile
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import cache_folder, unwritable_cache
from flaxformer_lite.storage.files import partial_path, sha256_of


class MediaError(UserError):
    """A file that was there when the run began is gone, or has changed."""


class MediaFile(TextFile):
    """A file that is refused whenever it is opened with other content than it was found with."""

    content: Path

    def __init__(self, path: Path, name: str, digest: str) -> None:
        super().__init__(path, name=name)
        self.digest = digest

    def __str__(self) -> str:
        return self.digest  # Fingerprints and the search for repeats go by this, and not by the path.

    @contextlib.contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        if _digest(self.content) != self.digest:
            raise MediaError(f"{self.name} has changed or gone since the data was first read.")
        with super().opened() as raw:
            yield raw


def named_by(file: DataFile, path: str) -> MediaFile:
    """Find what a data file names. Data may come from a stranger, so it reaches only its own folder."""
    if is_remote(path):
        raise UserError(f"{shown(path)[:200]} is an address. Download it, and name the copy beside the data.")
    if is_remote(file.name):
        raise UserError(
            f"{path[:200]!r} is a path, and the data is not on this machine. Download its folder."
        )
    is_own = file.format == "python"  # These are the program's own arguments.
    folder, path = Path("" if is_own else file.name).parent, path.strip().replace("\0", "")
    names = [os.path.expanduser(path)] if is_own else [path, path.replace("\\", "/"), f"clips/{path}"]
    found = next((folder / name for name in names if os.path.isfile(folder / name)), folder / names[0])
    # In the hub's cache, the data and its media are all links into one other folder.
    allowed = folder.resolve(), Path(file.name).resolve().parent
    if not (is_own or any(map(Path(os.path.realpath(found)).is_relative_to, allowed))):
        raise UserError(
            f"{path[:200]!r} lies outside {folder.absolute()}. Data may name only files in its own folder "
            "or below it: move the data, or the files."
        )
    if (digest := _digest(found)) is None:
        exists = os.path.isfile(found)
        raise UserError(f"{'cannot read' if exists else 'there is no file'} {str(found)[:300]}.")
    return MediaFile(found, str(found), digest)


def held(content: bytes, name: str) -> MediaFile:
    digest = hashlib.sha256(content).hexdigest()
    if _digest(path := cache_folder("media") / digest[:3] / digest) != digest:
        try:
            with partial_path(path) as partial:
                partial.write_bytes(content)
                partial.replace(path)
        except OSError as error:
            raise unwritable_cache(error) from error
    return MediaFile(path, name, digest)


def in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Decode on every core. The libraries for sound and pictures release Python's lock."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(function, items))


def _digest(path: Path) -> str | None:
    """Hash a file, once for each time that it was written. None means that there is none to read."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((status := path.stat()).st_mode):
            return _hashed(os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return None


@functools.lru_cache(maxsize=2**20)
def _hashed(path: str, *stamp: int) -> str:
    return sha256_of(Path(path))
