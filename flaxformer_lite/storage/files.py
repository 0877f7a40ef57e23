"""Writing files so that a crash leaves the old one or the new one."""

import contextlib
import errno
import hashlib
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

ABANDONED_SECONDS = 24 * 3600
"""Age is the only safe sign that a half-written file is dead: its writer may be on another host."""
UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
"""How a file system says that it has no locks, or cannot sync a folder."""


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    with atomic_path(path) as partial, partial.open("wb") as file:
        yield file


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield where to write a file that appears under `path` only once it is whole and on disk."""
    with partial_path(path) as partial:
        yield partial
        sync(partial)
        partial.replace(path)


@contextlib.contextmanager
def partial_path(path: Path) -> Iterator[Path]:
    """Yield a hidden file beside `path`. Unless it is moved it is deleted, as are those that a kill left."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for leftover in path.parent.glob(".partial-*-*"):
        with contextlib.suppress(OSError):
            if (
                leftover.name.endswith(path.name)
                and time.time() - leftover.stat().st_mtime > ABANDONED_SECONDS
            ):
                leftover.unlink()
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:12]}-{path.name}")
    try:
        yield partial
    except OSError as error:
        if error.errno is None:  # NumPy says only how much it wrote.
            raise OSError(
                errno.EIO, f"Writing stopped short ({error}), as on a full disk", str(path)
            ) from error
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(path: Path, content: bytes | str) -> None:
    with atomic_file(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on disk."""
    is_folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)  # Windows syncs only a writer.
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if not (is_folder and error.errno in (*UNSUPPORTED, errno.EACCES, errno.EBADF)):
            raise
