"""Where a run's files are kept: in a folder, or in a bucket. Either is used through a local path."""

import json
import os
import re
from pathlib import Path

import jax

from flaxformer_lite.addresses import is_remote
from flaxformer_lite.storage.buckets import Bucket
from flaxformer_lite.storage.locks import LOCK

_SMALL_FILES = re.compile(
    r"(?!\.owner|.*\.(png|gguf|safetensors)$)[^/]*|.*/(progress\.json|checksums\.json|\.saving-\w+)"
)
"""This matches every file of a run but its arrays."""


class RunStore:
    """A folder. Its path is the run itself, so there is nothing to keep in step."""

    is_mirror = False
    """Whether `path` is this host's own copy, into which arrays must be downloaded."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, path / LOCK

    def names(self) -> list[str]:
        """List what it holds, to tell a folder of other files from an empty one."""
        return os.listdir(self.path) if self.path.exists() else []

    def refresh(self) -> None:
        """See what another process has written."""

    def fetched(self, snapshot: Path) -> Path:
        """Return a snapshot's folder, once its arrays are in it."""
        return snapshot

    def claim(self) -> None:
        """Become the one trainer that may write, where the lock cannot ensure that."""

    def publish(self) -> None:
        """Put what the trainer has written where other machines see it."""


class BucketStore(RunStore):
    """A folder in a bucket, through a copy of it in the cache."""

    is_mirror = True

    def __init__(self, address: str, *, for_training: bool) -> None:
        self._bucket = Bucket(address, f"trainer {jax.process_index()}" if for_training else "reader")
        self.path, self.lock = self._bucket.path, self._bucket.path.parent / LOCK

    def names(self) -> list[str]:
        return list(self._bucket.files)

    def refresh(self) -> None:
        self._bucket.refresh(lambda name: name == "config.json")
        # Of a folder that is no run, nothing more is fetched.
        if has_run_config(self.path) or any(name.startswith("checkpoints/") for name in self.names()):
            self._bucket.fetch(lambda name: bool(_SMALL_FILES.fullmatch(name)))

    def fetched(self, snapshot: Path) -> Path:
        within = snapshot.relative_to(self.path).as_posix() + "/"
        self._bucket.fetch(lambda name: name.startswith(within))
        return snapshot

    def claim(self) -> None:
        self._bucket.claim()
        self.refresh()  # A trainer that has just lost the run may have saved in the meantime.

    def publish(self) -> None:
        if jax.process_index() == 0:
            self._bucket.publish()


def open_store(name: str, *, for_training: bool) -> RunStore:
    if is_remote(name):
        return BucketStore(name, for_training=for_training)
    return RunStore(Path(name).expanduser().absolute())


def has_run_config(folder: Path) -> bool:
    try:
        stored = json.loads((folder / "config.json").read_bytes())
        return isinstance(stored["format"], int) and "recipe" in stored
    except (OSError, ValueError, TypeError, KeyError):
        return False
