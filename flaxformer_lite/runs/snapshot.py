"""One folder of arrays: written by Orbax, sealed with checksums, and renamed into place when whole.

Orbax alone restores a flipped byte without complaint, so nothing is read before its checksum is.
"""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from flaxformer_lite.model.specs import check_shapes

CHECKSUMS = "checksums.json"


class DamagedError(Exception):
    """A snapshot is incomplete, or is not what was written."""


class SnapshotWriter:
    """`begin` returns once the arrays are copied. `finish` may run in another thread."""

    def __init__(self) -> None:
        import orbax.checkpoint as ocp  # Slow to import, and not needed to read a Hugging Face model.

        # One file for each array: the default, a merged store, cannot be written under a name like `run[1]`.
        self._checkpointer = ocp.AsyncCheckpointer(
            ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_compression=False)
        )

    def begin(self, folder: Path, arrays: dict[str, Any]) -> None:
        with _quiet_orbax():
            self._checkpointer.save(staging_folder(folder) / "arrays", arrays)

    def finish(self, folder: Path, notes: dict[str, Any]) -> None:
        with _quiet_orbax():
            self._checkpointer.wait_until_finished()
        if jax.process_index():
            return
        staging = staging_folder(folder)
        (staging / "progress.json").write_text(json.dumps(notes, indent=2) + "\n")
        for marker in staging.glob("arrays/commit_success.txt"):
            marker.write_text("")  # Orbax puts this machine's path in it, and runs get shared.
        files = sorted(path for path in staging.rglob("*") if path.is_file())
        sums = {path.relative_to(staging).as_posix(): _checksum(path) for path in files}
        (staging / CHECKSUMS).write_text(json.dumps(sums, indent=0))
        for path in (*files, staging / CHECKSUMS, staging / "arrays", staging):
            _sync(path)
        staging.rename(folder)
        _sync(folder.parent)

    def close(self) -> None:
        with contextlib.suppress(Exception), _quiet_orbax():  # A failed save was reported by `finish`.
            self._checkpointer.close()


def staging_folder(folder: Path) -> Path:
    return folder.with_name(f".saving-{folder.name}")


def verify(folder: Path) -> None:
    try:
        sums = json.loads((folder / CHECKSUMS).read_bytes())
        wrong = [name for name, expected in sums.items() if _checksum(folder / name) != expected]
    except (OSError, ValueError, AttributeError) as error:
        raise DamagedError("a file is missing or unreadable") from error
    if wrong or not sums:
        raise DamagedError(f"{wrong[0] if wrong else CHECKSUMS} does not match its checksum")


def read_notes(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "progress.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise DamagedError("a file is missing or unreadable") from error


def read_arrays(folder: Path, wanted: dict[str, Any]) -> dict[str, Any]:
    """Restore the branches in `wanted`, whose leaves give each array's shape, dtype and sharding."""
    import orbax.checkpoint as ocp

    def how(leaf: jax.ShapeDtypeStruct) -> Any:
        return ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape, dtype=leaf.dtype)

    request = ocp.args.PyTreeRestore(wanted, restore_args=jax.tree.map(how, wanted), partial_restore=True)
    with _quiet_orbax(), ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        stored = checkpointer.metadata(folder / "arrays").item_metadata.tree
        check_shapes(stored["params"], wanted["params"], str(folder))
        return checkpointer.restore(folder / "arrays", args=request)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync(path: Path) -> None:
    with contextlib.suppress(PermissionError):  # Windows cannot open a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _quiet_orbax() -> Iterator[None]:
    """Orbax logs a traceback for each failure that it also raises."""

    def reject(_: logging.LogRecord) -> bool:
        return False

    logging.getLogger("absl").addFilter(reject)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(reject)
