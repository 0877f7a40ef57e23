"""A run's checkpoints: which to keep, which to resume from or load, and what to do with a damaged one."""

import bisect
import concurrent.futures
import contextlib
import itertools
import logging
import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax

from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.process import whole_on_host
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.storage.remote import RemoteError
from flaxformer_lite.storage.snapshot import (
    DamagedError,
    SnapshotWriter,
    amend_progress,
    discard,
    discard_unfinished,
    is_present,
    read_progress,
    verify,
)

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


def folders(run: RunDirectory) -> list[Path]:
    """Return the checkpoints, newest first."""
    found = [path for path in run.checkpoints.glob("*") if path.name.isascii() and path.name.isdigit()]
    return sorted(filter(is_present, found), key=lambda path: -int(path.name))


def valid_loss(folder: Path) -> float:
    """Infinite for a checkpoint saved on an interrupt, which is not validated."""
    with contextlib.suppress(DamagedError):
        if isinstance(loss := read_progress(folder).get("valid_loss"), float):
            return loss
    return math.inf


def best_of_each_scale(run: RunDirectory, among: Sequence[Path]) -> list[Path]:
    """Losses are compared only between changes to what they measure. The best by today's measure is first."""
    changes = run.read_config().rescaled_after if (run.path / "config.json").exists() else ()
    stretches = itertools.groupby(among, lambda folder: bisect.bisect_left(changes, int(folder.name)))
    bests = [min(stretch, key=valid_loss) for _, stretch in stretches]
    return sorted(bests, key=lambda folder: valid_loss(folder) == math.inf)


def read_checkpoint(run: RunDirectory, which: str | int, read: Callable[[Path], Result]) -> Result:
    """`read` the "best" or "latest" sound checkpoint, or one step's. Changes nothing, and needs no lock."""
    if str(which) not in ("best", "latest") and not str(which).isdigit():
        raise UserError(f"A checkpoint is 'best', 'latest' or a step, not {which!r}.")
    damaged: set[Path] = set()

    def sound(folder: Path) -> bool:
        try:
            verify(run.store.fetched(folder))
        except RemoteError:
            run.store.refresh()  # A running trainer may have deleted it.
            if is_present(folder):
                raise
            return False
        except DamagedError as error:
            if is_present(folder):
                logger.warning(
                    f"The checkpoint at step {folder.name} is damaged ({error}), so it is passed over."
                )
                damaged.add(folder)
            return False
        return True

    # Listed afresh each time: a running trainer may delete a checkpoint while it is being read.
    while candidates := [folder for folder in folders(run) if folder not in damaged]:
        chosen = best_of_each_scale(run, candidates)[0] if which == "best" else candidates[0]
        if str(which).isdigit() and (chosen := run.checkpoints / str(which)) not in candidates:
            steps = ", ".join(folder.name for folder in candidates)
            raise UserError(f"{run.name} has no sound checkpoint at step {which}; it has {steps}.")
        if all(map(sound, {chosen} if run.store.is_mirror else {candidates[0], chosen})):
            try:
                result = read(chosen)
            except Exception:
                if is_present(chosen):
                    raise
            if is_present(chosen):
                return result
    raise UserError(
        f"Every checkpoint in {run.name} is damaged." if damaged else f"{run.name} has no checkpoint yet."
    )


def tidy(run: RunDirectory) -> None:
    """Clear half-done saves, and set damaged checkpoints aside. The caller holds the lock."""
    _clear_leftovers(run)
    for folder in folders(run):
        if not set_aside_if_damaged(run, folder) and run.store.is_mirror:
            break  # The others would have to be downloaded, and are checked whenever they are read.


def _clear_leftovers(run: RunDirectory) -> None:
    for parent in (run.path, run.checkpoints):
        discard_unfinished(parent)


def set_aside_if_damaged(run: RunDirectory, folder: Path) -> bool:
    try:
        verify(run.store.fetched(folder))
    except DamagedError as error:
        names = (folder.name + (f".{count}" if count else "") for count in itertools.count())
        place = next(path for name in names if not (path := run.path / "damaged" / name).exists())
        place.parent.mkdir(exist_ok=True)
        shutil.move(folder, place)  # It copies where a folder cannot be renamed.
        logger.warning(
            f"The checkpoint at step {folder.name} is damaged ({error}). It is now in damaged/{place.name}."
        )
        return True
    return False


def prune(run: RunDirectory) -> None:
    """Keep the two newest, the best, and those that train.keep_every marked."""
    present = folders(run)
    best = best_of_each_scale(run, present)
    for folder in present[2:]:
        if not (
            folder in best
            or _is_kept(folder)
            or (not run.store.is_mirror and set_aside_if_damaged(run, folder))
        ):
            discard(folder)


def _is_kept(folder: Path) -> bool:
    with contextlib.suppress(DamagedError):
        return bool(read_progress(folder).get("is_kept"))
    return False


class Saver:
    """Saves in the background, one checkpoint at a time. Leaving the context waits for the last."""

    def __init__(self, run: RunDirectory, *, frozen: bool = False) -> None:
        """`frozen` promises that nothing will overwrite the arrays that it is given."""
        self.run = run
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        # Each host has its own copy of a bucket, so there the first writes everything.
        self._alone = run.store.is_mirror and jax.process_count() > 1
        self._writes = not (self._alone and jax.process_index())
        # Orbax is imported while the step compiles.
        self._writer = self._thread.submit(
            lambda: SnapshotWriter(alone=self._alone, frozen=frozen) if self._writes else None
        )
        self._saving: concurrent.futures.Future | None = None

    def save(self, folder: Path, arrays: dict[str, Any], progress: dict[str, Any]) -> None:
        self.wait()
        if self._alone:
            arrays = jax.tree.map(whole_on_host, arrays)
        if (writer := self._writer.result()) is None:
            return

        def finish() -> None:
            writer.finish(folder, progress)
            if folder.parent == self.run.checkpoints and jax.process_index() == 0:
                prune(self.run)
                self.run.store.publish()

        self._reporting_failure(lambda: writer.begin(folder, arrays))
        self._saving = self._thread.submit(finish)

    def amend(self, folder: Path, progress: dict[str, Any]) -> None:
        """Give a checkpoint that is whole another progress.json."""
        if jax.process_index() == 0:
            self._reporting_failure(lambda: amend_progress(folder, progress, self.run.store.publish))

    def check(self) -> None:
        """Raise now if the last save has failed."""
        if self._saving is not None and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            self._reporting_failure(saving.result)

    def _reporting_failure(self, action: Callable[[], Any]) -> None:
        try:
            action()
        except Exception as error:  # Orbax raises a bare Exception or ValueError for a full disk.
            if jax.process_index() == 0:
                with contextlib.suppress(OSError):
                    _clear_leftovers(self.run)
            chain = f"{error} {error.__cause__}"
            causes = (
                "No space left on device",
                "Disk quota exceeded",
                "File too large",
                "Permission denied",
                "Read-only file system",
            )
            cause = next((cause for cause in causes if cause in chain), str(error)[:300].rstrip("."))
            raise UserError(
                f"Cannot write a checkpoint in {self.run.name}: {cause}. "
                "Earlier checkpoints are whole: mend this, and the same command resumes."
            ) from error

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.wait()
        finally:
            if writer := self._writer.result():
                writer.close()
            self._thread.shutdown()
