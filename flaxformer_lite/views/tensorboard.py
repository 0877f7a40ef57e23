"""Copying the metrics to TensorBoard, without TensorFlow."""

from pathlib import Path
from typing import Any

from flaxformer_lite.errors import import_extra
from flaxformer_lite.runs.events import Event


class TensorBoardLog:
    """A training callback."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._library = folder, import_extra("tensorboardX", "tensorboard")
        self._writer: Any = None

    def __call__(self, event: Event) -> None:
        if event.kind == "start":  # Purging hides what an interrupted run logged after its last checkpoint.
            self._writer = self._library.SummaryWriter(str(self._folder), purge_step=event.step + 1)
        elif event.kind in ("log", "validation"):
            self._add(event.metrics, event.step)
        elif event.kind == "finish" and self._writer is not None:
            self._add(event.replies.metrics, event.step)

    def _add(self, metrics: Any, step: int) -> None:
        for name in metrics.keys() - {"step"}:
            self._writer.add_scalar(name, metrics[name], step)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
