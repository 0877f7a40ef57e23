"""The run directory: config.json, data.json, the tokenizer, metrics.jsonl and checkpoints/."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import jax
import pydantic

from flaxformer_lite.addresses import redacted
from flaxformer_lite.errors import UserError, argument, first_problem
from flaxformer_lite.hardware.process import wait_for_all
from flaxformer_lite.layers.parameters import Specs, flatten, unflatten
from flaxformer_lite.storage.files import write_atomically
from flaxformer_lite.storage.lineage import Lineage
from flaxformer_lite.storage.locks import LOCK, take_lock
from flaxformer_lite.storage.snapshot import is_present
from flaxformer_lite.storage.stores import has_run_config, open_store
from flaxformer_lite.storage.upgrade import FORMAT, upgraded_config, with_roles_by_rank
from flaxformer_lite.tokenizing.kinds import make_tokenizer
from flaxformer_lite.tokenizing.tokenizer import Tokenizer, fingerprint_files

logger = logging.getLogger(__name__)

OUT = argument("out")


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
    """These tokens were added to its vocabulary."""
    teacher_step: int | None = None
    fingerprints: dict[str, str] = {}
    """Hashes of the weights of `init`, and of each frozen model by its name."""
    branch: str | None = None
    """The run and the step that this one went on from."""
    lineage: Lineage | None = None


class RunConfig(pydantic.BaseModel):
    """What config.json holds."""

    format: int = FORMAT
    began_in_format: int = FORMAT
    roles_by_rank: bool = False
    holds_out: Literal["by input", "by label", "at even steps"] = "by input"
    """These two are habits of earlier releases, which a run keeps if it began with them."""
    task: str | None = None
    """The built-in task that read the data. The recipe names the user's own."""
    source_tasks: tuple[str, ...] = ()
    """The built-in task that reads each source."""
    columns: list[str] = []
    """The fields that its first file of pairs or labelled texts was read from."""
    recipe: dict[str, Any]
    task_defaults: dict[str, Any] = {}
    """The settings that the user's task had before the recipe changed them."""
    code: dict[str, str] = {}
    """A fingerprint of each of the user's functions, by its recipe key."""
    arguments: dict[str, str] = {}
    """A fingerprint of the library functions in each, and of the arguments that they were made with."""
    start: Start = Start()
    rescaled_after: tuple[int, ...] = ()
    """The steps after which the validation loss was measured in another way."""
    changed_keys: tuple[str, ...] = ()
    """The settings that were changed when it resumed, so that `recipe` has not held from the start."""
    data_restarted_at: int | None = None
    """The step after which its files gave other examples, so that streams began again."""
    has_own_masks: bool = False
    """Whether its task gave the decoder masks that `model.visibility` does not declare."""
    flops_per_token: int | None = None
    parameters: int | None = None
    task_shapes: dict[str, list[int]] = {}
    """The shapes of the task's own parameters, so that they load without its code."""
    tokenizer: _StoredTokenizer
    text: dict[str, str]
    """The fingerprints of the `training` and `validation` text. A saved model has none."""

    @property
    def settings(self) -> dict[str, Any]:
        return flatten(self.recipe)

    def as_begun(self, specs: Specs) -> Specs:
        return with_roles_by_rank(specs) if self.roles_by_rank else specs


class RunDirectory:
    """A run's config, tokenizer and metrics. Its `store` knows whether they lie in a folder or a bucket."""

    def __init__(self, path: str | os.PathLike, *, for_training: bool = False) -> None:
        self.name = os.fspath(path)
        self.store = open_store(self.name, for_training=for_training)
        self.path = self.store.path
        self.checkpoints, self.metrics = self.path / "checkpoints", self.path / "metrics.jsonl"
        if not for_training:  # A trainer looks only once it holds the lock.
            self.store.refresh()

    @property
    def is_run(self) -> bool:
        # With a damaged config.json it is still a run, and `read_config` says what is wrong.
        return has_run_config(self.path) or (self.checkpoints.is_dir() and self.metrics.is_file())

    @property
    def has_trained(self) -> bool:
        """Say whether there is anything to lose. Until then a run may start again with other settings."""
        return any(map(is_present, self.checkpoints.glob("[0-9]*"))) or (self.path / "damaged").exists()

    def check_usable(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.name} is a file. {OUT} needs a folder.")
        if self.is_run:
            self.read_config()  # Other tools' folders have checkpoints/ and metrics.jsonl too.
        elif names := sorted(n for n in self.store.names() if not n.startswith(".") and n != "lost+found"):
            raise UserError(
                f"{self.name} holds other files ({', '.join(names[:3])}) and is not a run. "
                f"Choose a new or empty folder with {OUT}."
            )

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Keep other trainers out, and refuse a place that holds something other than a run."""
        if not self.store.is_mirror:
            self.check_usable()  # So that no lock's file is left among somebody else's.
        with self._locked() if jax.process_index() == 0 else contextlib.nullcontext():
            self.store.refresh()
            self.check_usable()
            yield

    def after_leader(self, barrier: str) -> None:
        """Wait for every host, and let the others see what the first has written."""
        wait_for_all(barrier)
        if jax.process_index():
            self.store.refresh()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        is_new, lock = not self.path.exists(), take_lock(self.path, self.store.lock, self.name, "training")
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
            return RunConfig.model_validate(upgraded_config(stored))
        except UserError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            cause = first_problem(error) if isinstance(error, pydantic.ValidationError) else error
            raise UserError(f"{path} is missing, damaged or another tool's ({cause}).") from error

    def write_config(self, settings: dict[str, Any], tokenizer: Tokenizer, **records: Any) -> None:
        """Store the recipe, without its secrets, and without `parallel`, which belongs to the machine."""
        recipe = unflatten({key: value for key, value in settings.items() if not key.startswith("parallel.")})
        files = dict(kind=tokenizer.kind, files=sorted(tokenizer.files), fingerprint=tokenizer.fingerprint)
        config = RunConfig.model_validate(dict(recipe=redacted(recipe), tokenizer=files) | records)
        # First, because it marks the folder as a run, whatever is cut short afterwards.
        write_atomically(self.path / "config.json", json.dumps(config.model_dump(), indent=2) + "\n")
        for name, content in tokenizer.files.items():
            write_atomically(self.path / name, content)

    def read_data_plan(self) -> bytes | None:
        return path.read_bytes() if (path := self.path / "data.json").is_file() else None

    def write_data_plan(self, plan: dict[str, Any] | None) -> None:
        if plan is None:
            (self.path / "data.json").unlink(missing_ok=True)
        else:
            write_atomically(self.path / "data.json", json.dumps(plan) + "\n")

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
        """Return every whole row. A row that a crash cut short is passed over."""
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
