"""Keeping a second writer out of a folder. The system drops a lock when its process dies."""

import inspect
from pathlib import Path
from typing import Any

import filelock

from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.storage.files import UNSUPPORTED

LOCK = ".lock"


def take_lock(folder: Path, file: Path, name: str, work: str) -> filelock.BaseFileLock:
    """Make `folder`, which messages call `name`, and lock `file`. Where locks are lacking, none is held."""
    # Without locks, newer filelocks fall back to a file that would keep a killed job from restarting.
    falls_back = "fallback_to_soft" in inspect.signature(filelock.FileLock.__init__).parameters
    options: dict[str, Any] = {"fallback_to_soft": False} if falls_back else {}
    lock, out = filelock.FileLock(file, timeout=0, **options), argument("out")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise UserError(f"Another process is {work} in {name}. Wait, or choose another {out}.") from error
    except (NotImplementedError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in UNSUPPORTED:
            raise UserError(f"Cannot write to {name}: {error.strerror}. Choose another {out}.") from error
    return lock
