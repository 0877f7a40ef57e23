"""Copying the metrics to Weights & Biases."""

import sys
import uuid
from typing import Any

from flaxformer_lite.addresses import redacted_text
from flaxformer_lite.errors import UserError, import_extra
from flaxformer_lite.runs.events import Event
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.storage.files import write_atomically

ID_FILE = "wandb-id.txt"


class WandbLog:
    """A training callback. The run directory keeps the id, so a run that resumes stays one run there."""

    def __init__(self, run: RunDirectory, project: str) -> None:
        self._directory, self._project, self._library = run, project, import_extra("wandb", "wandb")
        self._run: Any = None
        self._argv = sys.argv

    def __call__(self, event: Event) -> None:
        if event.kind == "start":
            self._start()
        elif event.kind in ("log", "validation"):
            self._run.log({**event.metrics})
        elif event.kind == "finish" and self._run is not None and event.replies.metrics:
            self._run.log({"step": event.step, **event.replies.metrics})

    def _start(self) -> None:
        path, (entity, _, project) = self._directory.path / ID_FILE, self._project.rpartition("/")
        if not path.exists():
            write_atomically(path, uuid.uuid4().hex[:16])
        sys.argv = list(map(redacted_text, self._argv))  # The library uploads the command line.
        try:
            self._run = self._library.init(
                entity=entity or None, project=project, id=path.read_text().strip(), resume="allow",
                name=self._directory.name, reinit="create_new",
            )  # fmt: skip
        except self._library.Error as error:
            raise UserError(f"Weights & Biases did not start (train.wandb): {error}") from error
        self._run.config.update(self._directory.read_config().settings, allow_val_change=True)
        # Its own steps may only rise, and a run that was killed logs some again.
        self._run.define_metric("*", step_metric="step")

    def close(self) -> None:
        try:
            if self._run is not None:
                self._run.finish()
        finally:
            sys.argv = self._argv
