"""The run directory: config.json, the tokenizer, metrics.jsonl and checkpoints/. It stands alone."""

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.parameters import flatten
from flaxformer_lite.pretrained.tokenizer import HuggingFaceTokenizer
from flaxformer_lite.runs.recipe import Recipe, make_recipe
from flaxformer_lite.text.storage import write_atomically
from flaxformer_lite.text.tokenizers import (
    ByteTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    fingerprint_files,
)

logger = logging.getLogger(__name__)

FORMAT = 1


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """What config.json holds."""

    recipe: Recipe
    tokenizer: dict[str, Any]
    """Its `kind`, `files` and `fingerprint`."""
    text: dict[str, Any]
    """The fingerprints of the `training` and `validation` text."""


class RunDirectory:
    def __init__(self, path: str | os.PathLike) -> None:
        self.name = os.fspath(path)
        if "://" in self.name:
            raise UserError(
                f"{self.name} is an address. A run needs a folder; mount the bucket and name that."
            )
        self.path = Path(path).expanduser().absolute()
        self.checkpoints, self.metrics = self.path / "checkpoints", self.path / "metrics.jsonl"

    @property
    def is_run(self) -> bool:
        try:
            stored = json.loads((self.path / "config.json").read_bytes())
            marked = isinstance(stored["format"], int) and "recipe" in stored
        except (OSError, ValueError, TypeError, KeyError):
            marked = False
        # With a damaged or newer config.json it is still a run, and `read_config` says what is wrong.
        return marked or (self.checkpoints.is_dir() and self.metrics.is_file())

    @property
    def has_trained(self) -> bool:
        """Whether there is anything to lose. Until then a run may start again with other settings."""
        return any(self.checkpoints.glob("[0-9]*")) or (self.path / "damaged").exists()

    def check_usable(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.name} is a file. --out needs a folder.")
        if self.is_run:
            self.read_config()  # Other tools' folders have checkpoints/ and metrics.jsonl too.
        elif self.path.exists():
            names = sorted(
                name for name in os.listdir(self.path) if not name.startswith(".") and name != "lost+found"
            )
            if names:
                raise UserError(
                    f"{self.name} holds other files ({', '.join(names[:3])}) and is not a run. "
                    "Choose a new or empty folder with --out."
                )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other trainers out. The system drops the lock when its process dies."""
        is_new = not self.path.exists()
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout as error:
            raise UserError(
                f"Another process is training in {self.name}. Wait, or choose another --out."
            ) from error
        except NotImplementedError:
            logger.warning(f"{self.name} is on a file system without locks. Start only one trainer there.")
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.name}: {error.strerror}. Choose another --out."
            ) from error
        try:
            yield
        finally:
            lock.release()
            if is_new and self.path.exists() and set(os.listdir(self.path)) <= {".lock"}:
                (self.path / ".lock").unlink(missing_ok=True)
                self.path.rmdir()

    def read_config(self) -> RunConfig:
        path = os.path.join(self.name, "config.json")
        try:
            stored = json.loads((self.path / "config.json").read_bytes())
            if stored["format"] > FORMAT:
                raise UserError(
                    f"{self.name} is in format {stored['format']}, from a newer flaxformer_lite; "
                    f"this one reads up to format {FORMAT}. Upgrade to open it."
                )
            return RunConfig(make_recipe(flatten(stored["recipe"])), stored["tokenizer"], stored["text"])
        except UserError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is missing, damaged or another tool's ({error}).") from error

    def write_config(self, recipe: Recipe, tokenizer: Tokenizer, text: dict[str, Any]) -> None:
        stored = {
            "format": FORMAT,
            "recipe": recipe.model_dump(mode="json", exclude={"parallel"}),
            "tokenizer": {
                "kind": tokenizer.kind,
                "files": sorted(tokenizer.files),
                "fingerprint": tokenizer.fingerprint,
            },
            "text": text,
        }
        # First, because it marks the folder as a run, whatever is cut short afterwards.
        write_atomically(self.path / "config.json", json.dumps(stored, indent=2) + "\n")
        for name, content in tokenizer.files.items():
            write_atomically(self.path / name, content)

    def read_tokenizer(self, config: RunConfig) -> Tokenizer:
        kind, paths = (
            config.tokenizer["kind"],
            [self.path / Path(name).name for name in config.tokenizer["files"]],
        )
        files = {path.name: path.read_bytes() for path in paths if path.is_file()}
        if fingerprint_files(kind, files) != config.tokenizer["fingerprint"]:
            raise UserError(
                f"The tokenizer in {self.name} ({', '.join(path.name for path in paths)}) is missing or is "
                "not the one this run was trained with. Put the original back."
            )
        if kind == "sentencepiece":
            return SentencePieceTokenizer(files["tokenizer.model"])
        return ByteTokenizer() if kind == "bytes" else HuggingFaceTokenizer(files)

    def read_metrics(self) -> list[dict[str, Any]]:
        """Every whole row. A row that a crash cut short is passed over."""
        rows = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
        return [row for row in rows if isinstance(row, dict) and "step" in row]

    def rewind_metrics(self, step: int) -> None:
        """Forget the rows after `step`, which training is about to write again."""
        rows = [row for row in self.read_metrics() if row["step"] <= step]
        write_atomically(self.metrics, "".join(json.dumps(row) + "\n" for row in rows))

    def append_metrics(self, row: dict[str, Any], *, sync: bool = False) -> None:
        with self.metrics.open("a") as file:
            file.write(json.dumps(row) + "\n")
            if sync:
                file.flush()
                os.fsync(file.fileno())
