"""The cache holds things that can be made again. Every entry has a checksum, and a damaged one is remade."""

import contextlib
import hashlib
import json
import logging
import os
import re
import warnings
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.files import atomic_file, sha256_of

logger = logging.getLogger(__name__)

_VERSION = "5"
"""Part of every entry's name. Change it when the same input would give another result."""


def cache_folder(name: str) -> Path:
    chosen = os.environ.get("FLAXFORMER_LITE_CACHE")
    return Path(chosen or platformdirs.user_cache_dir("flaxformer_lite", appauthor=False)).absolute() / name


def unwritable_cache(error: OSError) -> UserError:
    return UserError(
        f"Cannot write to the cache in {cache_folder('')}: {error.strerror}. "
        "Set the environment variable FLAXFORMER_LITE_CACHE to a folder with room."
    )


def cached_array(key: str, dtype: Any, make: Callable[[], Iterable[Any]]) -> np.ndarray:
    """Join and memory-map the pieces that `make` yields. They are made only once for each key."""
    path, dtype = _entry("tokens", key), np.dtype(dtype).newbyteorder("<")
    if not _is_whole(path):
        try:
            _write(path, (np.asarray(piece, dtype).tobytes() for piece in make()))
        except OSError as error:
            raise unwritable_cache(error) from error
    return np.memmap(path, dtype, "r")[: -8 // dtype.itemsize]


def remembered(key: str, compute: Callable[[], Any]) -> Any:
    """Return what `compute` does, as JSON, computing it once for each key."""
    if _is_whole(path := _entry("surveys", key)):
        return json.loads(path.read_bytes()[:-8])
    content = json.dumps(compute())
    with contextlib.suppress(OSError):  # Without a cache, this is merely done again next time.
        _write(path, [content.encode()])
    return json.loads(content)


def file_digest(path: Path) -> str:
    """Return a file's SHA-256. A large file is read again only if it has been written since."""
    if (status := path.stat()).st_size < 2**26:
        return sha256_of(path)
    stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return remembered(f"digest {path.resolve()} {stamp}", lambda: sha256_of(path))


def _entry(folder: str, key: str) -> Path:
    return cache_folder(folder) / hashlib.sha256(f"{_VERSION} {key}".encode(errors="replace")).hexdigest()


def _write(path: Path, pieces: Iterable[bytes]) -> None:
    checksum = 1  # From 0, an empty entry would look like one that was zeroed.
    with atomic_file(path) as file:
        for piece in pieces:
            checksum = zlib.crc32(piece, checksum)
            file.write(piece)
        file.write(checksum.to_bytes(8, "little"))


def _is_whole(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            checksum, left = 1, os.fstat(file.fileno()).st_size - 8
            while left > 0 and (block := file.read(min(left, 2**20))):
                checksum, left = zlib.crc32(block, checksum), left - len(block)
            if file.read() == checksum.to_bytes(8, "little"):
                return True
    except OSError:
        return False
    logger.warning(f"The cache's file {path} is damaged, so it is made again.")
    return False


def keep_compiled_programs() -> None:
    """Turn on JAX's compilation cache, unless the user has one."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"]:
        return
    folder, show = cache_folder("compiled"), warnings.showwarning
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return  # Compiling is merely slower.
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)

    def remove_damaged(message: Any, *details: Any, **more: Any) -> None:
        """JAX warns of an entry that it cannot read, and would never replace it."""
        if not (
            found := re.match(r"Error reading persistent compilation cache entry for '(\w+)'", str(message))
        ):
            return show(message, *details, **more)
        logger.warning(f"A compiled program in {folder} is damaged, so it is made again.")
        for entry in folder.glob(f"{found[1]}-*"):
            with contextlib.suppress(OSError):
                entry.unlink()

    warnings.showwarning = remove_damaged
