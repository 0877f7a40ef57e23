"""One folder of arrays: written by Orbax, and sealed with checksums.

Orbax alone restores a flipped byte without complaint, so nothing is read before its checksum is.
A mounted bucket cannot rename a folder, so a snapshot is written and deleted in place. For as long as
that takes, a marker beside it tells readers and later trainers that it does not count.
"""

import contextlib
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.process import wait_for_all
from flaxformer_lite.layers.parameters import flatten, unflatten
from flaxformer_lite.model.specs import check_shapes
from flaxformer_lite.storage.buckets import MARKER
from flaxformer_lite.storage.files import sha256_of, sync, write_atomically

CHECKSUMS = "checksums.json"


class DamagedError(Exception):
    """A snapshot is incomplete, or is not what was written."""


class SnapshotWriter:
    """`begin` returns once the arrays are copied. `finish` may run in another thread."""

    def __init__(self, *, alone: bool = False, frozen: bool = False) -> None:
        """`alone`, the first of several hosts writes whole arrays by itself.

        Arrays that are `frozen` need no copy, so they pass through the host a gigabyte at a time.
        """
        import orbax.checkpoint as ocp  # Slow to import, and not needed to read a Hugging Face model.
        from orbax.checkpoint._src.path.atomicity import CommitFileTemporaryPath

        # One file for each array: the default, a merged store, cannot be written under a name like `run[1]`.
        self._alone, hosts = alone, _hosts(alone)
        lean = dict(
            save_device_host_concurrent_gb=1,
            is_prioritized_key_fn=lambda _: False,
            enable_pinned_host_transfer=jax.default_backend() != "cpu",  # There it would copy them all.
        )
        self._checkpointer = ocp.AsyncCheckpointer(
            ocp.PyTreeCheckpointHandler(
                use_ocdbt=False, use_compression=False, **hosts, **lean if frozen else {}
            ),
            temporary_path_class=CommitFileTemporaryPath,
            **hosts,
        )

    def begin(self, folder: Path, arrays: dict[str, Any]) -> None:
        if jax.process_index() == 0:
            _mark(folder)
        if not self._alone:
            wait_for_all("marked")
        with _quiet_orbax():
            self._checkpointer.save(folder / "arrays", arrays)

    def finish(self, folder: Path, progress: dict[str, Any]) -> None:
        with _quiet_orbax():
            self._checkpointer.wait_until_finished()
        if jax.process_index():
            return
        (folder / "progress.json").write_text(json.dumps(progress, indent=2) + "\n")
        for marker in folder.glob("arrays/commit_success.txt"):
            marker.write_text("")  # Orbax puts this machine's path in it, and runs get shared.
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        sums = {path.relative_to(folder).as_posix(): sha256_of(path) for path in files}
        (folder / CHECKSUMS).write_text(json.dumps(sums, indent=0))
        for path in (*files, folder / CHECKSUMS, folder / "arrays", folder):
            sync(path)
        _marker(folder).unlink()
        sync(folder.parent)

    def close(self) -> None:
        with contextlib.suppress(Exception), _quiet_orbax():  # A failed save was reported by `finish`.
            self._checkpointer.close()


def _hosts(alone: bool) -> dict[str, Any]:
    import orbax.checkpoint as ocp

    only = ocp.options.MultiprocessingOptions(
        primary_host=0, active_processes={0}, barrier_sync_key_prefix="alone"
    )
    return {"multiprocessing_options": only} if alone else {}


def _marker(folder: Path) -> Path:
    return folder.with_name(MARKER + folder.name)


def _mark(folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    _marker(folder).touch()
    sync(folder.parent)


def is_present(folder: Path) -> bool:
    """Say whether it exists, and is neither being written nor being deleted."""
    return folder.exists() and not _marker(folder).is_file() and folder.exists()


def discard(folder: Path) -> None:
    if folder.exists():
        _mark(folder)
        # Google Drive keeps deleted files in its bin, where they count against the quota. Empty ones do not.
        for path in folder.rglob("*"):
            if (
                path.is_file()
                and not (path.is_symlink() or folder.is_symlink())
                and path.stat().st_nlink == 1
            ):
                with contextlib.suppress(OSError):
                    os.truncate(path, 0)
        folder.unlink() if folder.is_symlink() else shutil.rmtree(folder)
    _marker(folder).unlink(missing_ok=True)


def copy_snapshot(folder: Path, to: Path) -> None:
    discard(to)
    _mark(to)
    shutil.copytree(folder, to, copy_function=shutil.copyfile)
    for path in to.rglob("*"):
        sync(path)
    _marker(to).unlink()


def discard_unfinished(parent: Path) -> None:
    """Delete half-written folders, under format 1's names too. The caller holds the lock."""
    for leftover in (*parent.glob(f"{MARKER}*"), *parent.glob(".deleting-*")):
        if leftover.is_dir():
            shutil.rmtree(leftover, ignore_errors=True)
        elif (name := leftover.name.removeprefix(MARKER)).isalnum():
            discard(parent / name)


def verify(folder: Path) -> None:
    try:
        sums = json.loads((folder / CHECKSUMS).read_bytes())
        wrong = [name for name, expected in sums.items() if sha256_of(folder / name) != expected]
    except (OSError, ValueError, AttributeError) as error:
        raise DamagedError("a file is missing or unreadable") from error
    if wrong or not sums:
        raise DamagedError(f"{wrong[0] if wrong else CHECKSUMS} does not match its checksum")


def read_progress(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "progress.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise DamagedError("a file is missing or unreadable") from error


def amend_progress(folder: Path, progress: dict[str, Any], after_each: Callable[[], None]) -> None:
    """Replace a snapshot's progress.json, one file at a time, so that the snapshot is sound throughout."""
    sums, text = json.loads((folder / CHECKSUMS).read_bytes()), json.dumps(progress, indent=2) + "\n"
    others = {name: checksum for name, checksum in sums.items() if name != "progress.json"}
    amended = others | {"progress.json": hashlib.sha256(text.encode()).hexdigest()}
    for name, content in (
        (CHECKSUMS, json.dumps(others, indent=0)),
        ("progress.json", text),
        (CHECKSUMS, json.dumps(amended, indent=0)),
    ):
        write_atomically(folder / name, content)
        after_each()


def params_digest(*folders: Path) -> str:
    """Hash the parameters in these snapshots, by way of their checksums."""
    each = [json.loads((folder / CHECKSUMS).read_bytes()) for folder in folders]
    sums = [sorted(item for item in one.items() if item[0].startswith("arrays/params.")) for one in each]
    return hashlib.sha256(json.dumps(sums).encode()).hexdigest()


def read_arrays(folder: Path, wanted: dict[str, Any]) -> dict[str, Any]:
    """Restore the branches in `wanted`, whose leaves give each array's shape, dtype and sharding."""
    with _reading(folder, wanted) as restore:
        return restore(wanted)


def stored_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """Return the shape of each stored parameter, by its path."""
    import orbax.checkpoint as ocp

    with _quiet_orbax(), ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        stored = checkpointer.metadata(folder / "arrays").item_metadata.tree
    return {path: tuple(leaf.shape) for path, leaf in _by_path(stored["params"]).items()}


def _by_path(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def read_each(folder: Path, params: dict[str, Any]) -> Iterator[tuple[str, jax.Array]]:
    """Yield the parameters one at a time, for when they would not all fit as they are stored."""
    with _reading(folder, {"params": params}) as restore:
        for path, leaf in flatten(params).items():
            yield path, jax.tree.leaves(restore({"params": unflatten({path: leaf})}))[0]


@contextlib.contextmanager
def _reading(folder: Path, wanted: dict[str, Any]) -> Iterator[Callable[[dict[str, Any]], dict[str, Any]]]:
    import orbax.checkpoint as ocp

    def how(leaf: jax.ShapeDtypeStruct) -> Any:
        return ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape, dtype=leaf.dtype)

    def shapes(tree: Any) -> dict[str, tuple]:
        return {name: tuple(leaf.shape) for name, leaf in flatten(dict(tree or {})).items()}

    def restore(part: dict[str, Any]) -> dict[str, Any]:
        request = ocp.args.PyTreeRestore(part, restore_args=jax.tree.map(how, part), partial_restore=True)
        return checkpointer.restore(folder / "arrays", args=request)

    # The host holds little more than the largest array at once.
    gigabytes = 1 + 4 * max(leaf.size for leaf in jax.tree.leaves(wanted)) // 10**9
    with (
        _quiet_orbax(),
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler(restore_concurrent_gb=gigabytes)) as checkpointer,
    ):
        stored = checkpointer.metadata(folder / "arrays").item_metadata.tree
        check_shapes(_by_path(stored["params"]), _by_path(wanted["params"]), str(folder))
        if "optimizer" in wanted and shapes(stored.get("optimizer")) != shapes(wanted["optimizer"]):
            raise UserError(
                f"{folder} holds the state of another optimizer. Resume with the one it began with."
            )
        yield restore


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
