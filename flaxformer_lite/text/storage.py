"""Writing files so that a crash leaves the old one or the new one, and where the cache lives."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import psutil


def cache_folder(name: str) -> Path:
    """A folder for things that can be made again: token stores, downloads, compiled programs."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flaxformer_lite"
    return Path(os.environ.get("FLAXFORMER_LITE_CACHE") or default).absolute() / name


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that appears under `path` only once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for leftover in path.parent.glob(".partial-*-*"):
        owner = leftover.name.split("-")[1]
        if leftover.name.endswith(path.name) and owner.isdigit() and not psutil.pid_exists(int(owner)):
            leftover.unlink(missing_ok=True)
    partial = path.with_name(f".partial-{os.getpid()}-{os.urandom(4).hex()}-{path.name}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with atomic_file(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)
