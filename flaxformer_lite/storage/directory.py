"""The run directory: config.json, the tokenizer, metrics.jsonl and checkpoints/. It stands alone."""

import contextlib
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import pydantic

from flaxformer_lite.addresses import is_remote, redacted
from flaxformer_lite.errors import UserError, argument, first_problem
from flaxformer_lite.layers.parameters import flatten, unflatten
from flaxformer_lite.storage.buckets import Bucket
from flaxformer_lite.storage.files import write_atomically
from flaxformer_lite.storage.locks import LOCK, take_lock
from flaxformer_lite.storage.snapshot import is_present
from flaxformer_lite.tokenizing.kinds import make_tokenizer
from flaxformer_lite.tokenizing.tokenizer import Tokenizer, fingerprint_files

logger = logging.getLogger(__name__)

FORMAT = 3
OUT = argument("out")
_RECORDS = re.compile(
    r"(?!\.owner|.*\.(png|gguf|safetensors)$)[^/]*|.*/(progress\.json|checksums\.json|\.saving-\w+)"
)
"""All of a run but its arrays."""


class _StoredTokenizer(pydantic.BaseModel):
    kind: str
    files: list[str]
    fingerprint: str


class Start(pydantic.BaseModel):
    """What became of the model that a run started from."""

    step: int | None = None
    edits: tuple[str, ...] = ()
    new: tuple[str, ...] = ()
    """The paths of parameters that it did not have."""
    tokens: tuple[str, ...] = ()
    """Those that were added to it."""
    teacher_step: int | None = None
    fingerprints: dict[str, str] = {}
    """Hashes of the weights of `init`, and of each frozen model by its name."""
    branch: str | None = None
    """The run and the step that this one went on from."""


class RunConfig(pydantic.BaseModel):
    """What config.json holds. The defaults are for what format 1 did not record."""

    format: int = FORMAT
    began_in_format: int = 1
    task: str | None = None
    """The built-in task that read the data. The recipe names the user's own."""
    recipe: dict[str, Any]
    code: dict[str, str] = {}
    """A fingerprint of each of the user's functions, by its recipe key."""
    arguments: dict[str, str] = {}
    """Another, of the libraries' functions in it and the arguments that they were made with."""
    start: Start = Start()
    rescaled_after: tuple[int, ...] = ()
    """The steps after which the validation loss was measured in another way."""
    flops_per_token: int | None = None
    parameters: int | None = None
    task_shapes: dict[str, list[int]] = {}
    """Of the parameters that the task has beside the model's, so that they can be read without its code."""
    tokenizer: _StoredTokenizer
    text: dict[str, str]
    """The fingerprints of the `training` and `validation` text. A saved model has none."""

    @property
    def settings(self) -> dict[str, Any]:
        return flatten(self.recipe)


class RunDirectory:
    """One in a bucket is used through a copy, into which arrays are fetched only when they are needed."""

    def __init__(self, path: str | os.PathLike, *, user: str = "reader") -> None:
        self.name = os.fspath(path)
        self.bucket = Bucket(self.name, user) if is_remote(self.name) else None
        self.path = self.bucket.path if self.bucket else Path(path).expanduser().absolute()
        self.checkpoints, self.metrics = self.path / "checkpoints", self.path / "metrics.jsonl"
        if user == "reader":
            self.refresh()

    def refresh(self) -> None:
        if self.bucket:
            self.bucket.refresh(lambda name: name == "config.json")
            # Of a folder that is no run, nothing more is fetched.
            if any(name.startswith("checkpoints/") for name in self.bucket.files) or self.is_run:
                self.bucket.fetch(lambda name: bool(_RECORDS.fullmatch(name)))

    def fetched(self, folder: Path) -> Path:
        """A snapshot, with its arrays."""
        if self.bucket:
            within = folder.relative_to(self.path).as_posix() + "/"
            self.bucket.fetch(lambda name: name.startswith(within))
        return folder

    def publish(self) -> None:
        """For the trainer: from the copy to the bucket."""
        if self.bucket and jax.process_index() == 0:
            self.bucket.publish()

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
        return any(map(is_present, self.checkpoints.glob("[0-9]*"))) or (self.path / "damaged").exists()

    def check_usable(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.name} is a file. {OUT} needs a folder.")
        if self.is_run:
            self.read_config()  # Other tools' folders have checkpoints/ and metrics.jsonl too.
        elif self.path.exists():
            names = sorted(
                name
                for name in (self.bucket.files if self.bucket else os.listdir(self.path))
                if not name.startswith(".") and name != "lost+found"
            )
            if names:
                raise UserError(
                    f"{self.name} holds other files ({', '.join(names[:3])}) and is not a run. "
                    f"Choose a new or empty folder with {OUT}."
                )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other trainers out."""
        is_new, file = not self.path.exists(), (self.path.parent if self.bucket else self.path) / LOCK
        lock = take_lock(self.path, file, self.name, "training")
        if not lock.is_locked:
            logger.warning(f"{self.name} is on a file system without locks. Start only one trainer there.")
        try:
            yield
        finally:
            lock.release()
            if is_new and self.path.exists() and set(os.listdir(self.path)) <= {LOCK}:
                (self.path / LOCK).unlink(missing_ok=True)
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
            return RunConfig.model_validate(stored)
        except UserError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            cause = first_problem(error) if isinstance(error, pydantic.ValidationError) else error
            raise UserError(f"{path} is missing, damaged or another tool's ({cause}).") from error

    def write_config(self, settings: dict[str, Any], tokenizer: Tokenizer, **records: Any) -> None:
        """Store the recipe, without its secrets, and without `parallel`, which belongs to the machine."""
        recipe = unflatten({key: value for key, value in settings.items() if not key.startswith("parallel.")})
        files = dict(kind=tokenizer.kind, files=sorted(tokenizer.files), fingerprint=tokenizer.fingerprint)
        config = RunConfig.model_validate(
            dict(began_in_format=FORMAT, recipe=redacted(recipe), tokenizer=files) | records
        )
        # First, because it marks the folder as a run, whatever is cut short afterwards.
        write_atomically(self.path / "config.json", json.dumps(config.model_dump(), indent=2) + "\n")
        for name, content in tokenizer.files.items():
            write_atomically(self.path / name, content)

    def redact_config(self) -> None:
        """Remove the secrets that an earlier release stored, and change nothing else."""
        stored = json.loads((self.path / "config.json").read_bytes())
        stored["recipe"] = redacted(stored["recipe"])
        write_atomically(self.path / "config.json", json.dumps(stored, indent=2) + "\n")

    def read_tokenizer(self, config: RunConfig) -> Tokenizer:
        kind, paths = config.tokenizer.kind, [self.path / Path(name).name for name in config.tokenizer.files]
        files = {path.name: path.read_bytes() for path in paths if path.is_file()}
        if fingerprint_files(kind, files) != config.tokenizer.fingerprint:
            raise UserError(
                f"The tokenizer in {self.name} ({', '.join(path.name for path in paths)}) is missing or is "
                "not the one this run was trained with. Put the original back."
            )
        return make_tokenizer(kind, files)

    def read_metrics(self) -> list[dict[str, Any]]:
        """Every whole row. A row that a crash cut short is passed over."""
        rows = []
        for number, line in enumerate(
            self.metrics.read_bytes().splitlines() if self.metrics.exists() else [], 1
        ):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if not isinstance(row, dict) or "step" not in row:
                continue
            for name, value in row.items():
                if type(value) not in ((int,) if name == "step" else (int, float)):
                    raise UserError(
                        f"Line {number} of {self.metrics}: {name} is {str(value)[:40]!r}, which is not a "
                        "number. Mend that line, or delete it."
                    )
            rows.append(row)
        return rows

    def rewind_metrics(self, step: int) -> None:
        """Forget the rows after `step`, which training is about to write again."""
        self.write_metrics([row for row in self.read_metrics() if row["step"] <= step])

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        write_atomically(self.metrics, "".join(json.dumps(row) + "\n" for row in rows))

    def append_metrics(self, row: dict[str, Any], *, sync: bool = False) -> None:
        with self.metrics.open("a") as file:
            file.write(json.dumps(row) + "\n")
            if sync:
                file.flush()
                os.fsync(file.fileno())
