"""Writing a new folder so that a failure, or a kill, leaves nothing in the way of the next attempt.

The files are written in a hidden folder inside it, and then moved one by one, because a mounted bucket cannot
rename a folder. They are listed before they move, so that the next attempt can tell them from the user's.
"""

import contextlib
import json
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.storage.files import sync, write_atomically
from flaxformer_lite.storage.locks import LOCK, take_lock

_LIST, _STAGES = ".moving", ".partial-" + "[0-9a-f]" * 12


@contextlib.contextmanager
def new_folder(out: Path, *, last: str) -> Iterator[Path]:
    """Yield a folder in which to write the files of `out`. `last` marks it as whole, so it arrives last."""
    require_empty(out)
    with _locked(out):
        require_empty(out)  # Another writer may have finished since.
        _clear(out)
        (stage := out / f".partial-{uuid.uuid4().hex[:12]}").mkdir()
        try:
            yield stage
            names = [path.relative_to(stage).as_posix() for path in stage.rglob("*") if path.is_file()]
            names.sort(key=lambda name: name == last)
            for name in names:
                sync(stage / name)
            write_atomically(stage / _LIST, json.dumps({name: _stamp(stage / name) for name in names}))
            for name in names:
                (out / name).parent.mkdir(parents=True, exist_ok=True)
                (stage / name).replace(out / name)
            for folder in {(out / name).parent for name in names}:
                sync(folder)
        finally:
            with contextlib.suppress(OSError):
                _clear(out)


def require_empty(folder: Path) -> None:
    """Refuse a folder that holds anything but what an unfinished attempt left."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} exists, and is a file. Choose a new folder with {argument('out')}.")
    ours = {folder / LOCK, *_moved(folder)}
    for stage in folder.glob(_STAGES):
        ours |= {stage, *stage.rglob("*")}
    if other := next((path for path in folder.rglob("*") if path not in ours), None):
        raise UserError(
            f"{folder} exists and is not empty: it holds {other.relative_to(folder)}. "
            f"Choose a new folder with {argument('out')}."
        )


def _moved(out: Path) -> set[Path]:
    """Return the files, unchanged since, that unfinished attempts put in place, and the folders made for
    them.
    """
    found: set[Path] = set()
    for listing in out.glob(f"{_STAGES}/{_LIST}"):
        stamps = json.loads(listing.read_bytes())
        if (listing.parent / list(stamps)[-1]).exists():
            found |= {out / name for name, stamp in stamps.items() if _stamp(out / name) == stamp}
            found |= {out / parent for name in stamps for parent in Path(name).parents[:-1]}
    return found


def _clear(out: Path) -> None:
    moved = _moved(out)
    for path in sorted((path for path in out.rglob("*") if path in moved), reverse=True):
        path.rmdir() if path.is_dir() else path.unlink()
    for stage in out.glob(_STAGES):
        shutil.rmtree(stage)


def _stamp(path: Path) -> list[int] | None:
    return [path.stat().st_size, path.stat().st_mtime_ns] if path.is_file() else None


@contextlib.contextmanager
def _locked(out: Path) -> Iterator[None]:
    """This is the lock that a trainer takes."""
    is_new = not out.exists()
    lock = take_lock(out, out / LOCK, str(out), "writing")
    try:
        yield
    finally:
        lock.release()
        with contextlib.suppress(OSError):
            (out / LOCK).unlink(missing_ok=True)
            if is_new:
                out.rmdir()  # Only if nothing was written.
