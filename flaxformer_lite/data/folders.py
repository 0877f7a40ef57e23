"""Which files of a folder are data."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from flaxformer_lite.data.files import TextFile
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import Notices
from flaxformer_lite.storage.locks import LOCK

logger = Notices(__name__)

HIDDEN = re.compile(r"\..*|~\$.*|thumbs\.db|desktop\.ini|__macosx|__pycache__", re.IGNORECASE | re.DOTALL)
BACKUP = re.compile(r".*(~|\.(bak|orig|sw[op]))|#.*#", re.IGNORECASE | re.DOTALL)
ABOUT = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json", re.IGNORECASE)
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".tab")


def walk(folder: Path) -> Iterator[Path]:
    """Files that are not hidden. Linked folders are followed, each once."""
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        # A run directory kept beside the data must not become part of it.
        is_run = "config.json" in names and ("checkpoints" in folders or LOCK in names)
        if is_run or (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not HIDDEN.fullmatch(name))
        yield from (Path(parent, name) for name in sorted(names) if not HIDDEN.fullmatch(name))


def data_files_in(folder: Path, encoding: str | None = None) -> tuple[list[TextFile], list[str]]:
    """The files that may hold data, in order of name, and the names of the others."""
    files, skipped = {path: TextFile(path, encoding) for path in walk(folder)}, list[str]()

    def pass_over(reason: str, paths: list[Path]) -> None:
        skipped.extend(names := [files.pop(path).name for path in paths])
        warn_of_skipped(folder, names, reason)

    pass_over("backups", [path for path in files if BACKUP.fullmatch(path.name)])
    if shards := {path for path in files if path.suffix.lower() == ".parquet"}:
        pass_over("not Parquet shards", [path for path in files if path not in shards])
        return list(files.values()), skipped
    about = [path for path in files if ABOUT.fullmatch(path.name)]
    others = {file.suffix for path, file in files.items() if path not in about}
    if others and others <= set(RECORD_SUFFIXES):
        pass_over("describing the data", about)
    pass_over("not text", [path for path, file in files.items() if not (path.is_file() and file.is_text)])
    if not files:
        raise UserError(f"There are no text files in {folder}.")
    return list(files.values()), skipped


def warn_of_skipped(folder: Path | str, names: list[str], reason: str) -> None:
    if names:
        listed = ", ".join(os.path.relpath(name, folder or ".") for name in names[:5]) + (
            ", ..." if len(names) > 5 else ""
        )
        logger.warning(f"Skipped {len(names):,} in {folder} as {reason}: {listed}")
