"""Downloading whole files into the cache. They are kept by their content, whatever their address."""

import contextlib
import contextvars
import hashlib
import logging
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from flaxformer_lite.addresses import is_remote, shown
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import cache_folder, file_digest, unwritable_cache
from flaxformer_lite.storage.files import partial_path, sha256_of, sync, write_atomically
from flaxformer_lite.storage.remote import RemoteFile

logger = logging.getLogger(__name__)

Progress = Callable[[], AbstractContextManager[Any]]
"""Gives an fsspec callback for as long as one download lasts."""
_progress = contextvars.ContextVar[Progress]("progress", default=contextlib.nullcontext)


@contextlib.contextmanager
def showing_downloads(progress: Progress) -> Iterator[None]:
    token = _progress.set(progress)
    try:
        yield
    finally:
        _progress.reset(token)


def local_copy(file: RemoteFile) -> Path:
    """Download a remote file, unless this very address was downloaded before and has the same stamp."""
    if not is_remote(file.address):
        return Path(file.address)
    key = hashlib.sha256(f"{file.address} {file.known_stamp()}".encode()).hexdigest()
    pointer = cache_folder("downloads") / "addresses" / key
    if file.known_stamp().kind and pointer.exists() and (path := _place(file, pointer.read_text())).exists():
        return path
    digest = _download(file)
    with contextlib.suppress(OSError):
        write_atomically(pointer, digest)
    return _place(file, digest)


def pinned_copy(location: str) -> Path:
    """Download `https://...#sha256=...`, unless the cache has that content. No server is asked then."""
    address, _, digest = location.partition("#sha256=")
    if not re.fullmatch("[0-9a-f]{64}", digest := digest.lower()):
        raise UserError(f"{shown(address)} needs its checksum as #sha256= and 64 hexadecimal digits.")
    path = _place(file := RemoteFile(address), digest)
    if not (path.exists() and file_digest(path) == digest):
        _download(file, digest)
    return path


def _download(file: RemoteFile, expected: str | None = None) -> str:
    """Put a file into its place, and return its SHA-256."""
    logger.info(f"Downloading {file.name}.")
    try:
        with partial_path(cache_folder("downloads") / "download") as partial, _progress.get()() as callback:
            file.download(partial, callback)
            if expected not in (None, digest := sha256_of(partial)):
                raise UserError(f"{file.name} does not match its checksum, so it was not kept.")
            sync(partial)
            (place := _place(file, digest)).parent.mkdir(exist_ok=True)
            partial.replace(place)
    except OSError as error:
        raise unwritable_cache(error) from error
    return digest


def _place(file: RemoteFile, digest: str) -> Path:
    return cache_folder("downloads") / digest[:16] / (file.name.rpartition("/")[2] or "file")


def check_room(files: Sequence[RemoteFile]) -> None:
    """Refuse to download files that the cache's disk cannot hold."""
    sizes = [file.stamp.size or 0 for file in files if file.stamp and is_remote(file.address)]
    place = next(folder for folder in cache_folder("downloads").parents if folder.exists())
    if sum(sizes) > shutil.disk_usage(place).free:
        raise UserError(
            f"{files[0].name} and the files beside it hold {sum(sizes) / 1e9:,.1f} GB, more than the cache "
            "has room for. Only running text is streamed, and only for training. Name fewer files."
        )
