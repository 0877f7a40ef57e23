"""Which files of a folder are data."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from flaxformer_lite.data.files import TextFile, open_file
from flaxformer_lite.errors import UserError

logger = logging.getLogger(__name__)

_HIDDEN = re.compile(r"\..*|~\$.*|thumbs\.db|desktop\.ini|__macosx|__pycache__", re.IGNORECASE | re.DOTALL)
_BACKUP = re.compile(r".*(~|\.(bak|orig|sw[op]))|#.*#", re.IGNORECASE | re.DOTALL)
_ABOUT = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json", re.IGNORECASE)
_HELD_OUT = re.compile(r"(^|[/_-])(test|validation|valid|dev)([/_.-]|$)")


def find_files(paths: Sequence[str | Path], encoding: str | None = None) -> list[TextFile]:
    """The files named, and the data files within the folders named, in order of name."""
    files = []
    for path in paths:
        folder = Path(path).expanduser()
        files += _data_files_in(folder, encoding) if folder.is_dir() else [open_file(path, encoding)]
    return files


def walk(folder: Path) -> Iterator[Path]:
    """Files that are not hidden. Linked folders are followed, each once."""
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        # A run directory kept beside the data must not become part of it.
        is_run = "config.json" in names and ("checkpoints" in folders or ".lock" in names)
        if is_run or (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not _HIDDEN.fullmatch(name))
        yield from (Path(parent, name) for name in sorted(names) if not _HIDDEN.fullmatch(name))


def _data_files_in(folder: Path, encoding: str | None) -> list[TextFile]:
    files = {path: TextFile(path, encoding) for path in walk(folder)}

    def pass_over(reason: str, paths: list[Path]) -> None:
        if paths:
            names = ", ".join(path.name for path in paths[:5]) + ", ..." * (len(paths) > 5)
            logger.warning(f"Skipped {len(paths)} in {folder} as {reason}: {names}")
        for path in paths:
            del files[path]

    pass_over("backups", [path for path in files if _BACKUP.fullmatch(path.name)])
    if shards := {
        path: path.relative_to(folder).as_posix() for path in files if path.suffix.lower() == ".parquet"
    }:
        pass_over("not Parquet shards", [path for path in files if path not in shards])
        held_out = [path for path, name in shards.items() if _HELD_OUT.search(name)]
        if any("train" in name for path, name in shards.items() if path not in held_out):
            pass_over("not the training split", held_out)
        return list(files.values())
    about = [path for path in files if _ABOUT.fullmatch(path.name)]
    others = {file.suffix for path, file in files.items() if path not in about}
    if others and others <= {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".tab"}:
        pass_over("describing the data", about)
    pass_over("not text", [path for path, file in files.items() if not (path.is_file() and file.is_text)])
    if not files:
        raise UserError(f"There are no text files in {folder}.")
    return list(files.values())
