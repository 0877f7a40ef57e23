"""What every step of a survey is given, and the notes that it collects."""

import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence

from flaxformer_lite.data.kinds import Kind
from flaxformer_lite.data.locations import Location
from flaxformer_lite.data.plan import Note
from flaxformer_lite.data.settings import Data


@dataclasses.dataclass(frozen=True)
class Wanted:
    """What the task and the model say about how to read the data. By default its fields alone decide."""

    kinds: Sequence[Kind] = ()
    """Where the data could be read in several ways, these are preferred."""
    fields: tuple[str, ...] = ()
    """The fields that a task reads by name."""
    extra_fields: tuple[str, ...] | None = ()
    """The fields that go with each prompt, in lower case. None means all."""
    whole_passes: bool = False
    """Whether the run lasts for so many passes, which are exact only over data that is read whole."""
    columns: tuple[str, ...] = ()
    """The columns that the model was trained on. A file that has them all is read by them."""
    label_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """What the model's run read these labels as."""
    labels: Collection[str] = ()
    """The model's own labels, which are never taken for anything else."""
    media: bool = False
    """Whether the model is shown the pictures that records name. A folder of them is then not of classes."""


@dataclasses.dataclass(frozen=True)
class Context:
    data: Data
    wanted: Wanted
    locations: Mapping[str, Location]
    notes: list[Note] = dataclasses.field(default_factory=list)

    def warn(self, text: str) -> None:
        self.notes.append(Note(text=text))

    def tell(self, text: str) -> None:
        self.notes.append(Note(text=text, is_warning=False))

    def warn_of_skipped(self, folder: str | None, names: Sequence[str], reason: str) -> None:
        if names:
            listed = ", ".join(os.path.relpath(name, folder or ".") for name in names[:5])
            more = ", ..." if len(names) > 5 else ""
            self.warn(f"Skipped {len(names):,} in {folder or '.'} as {reason}: {listed}{more}")
