"""The `data` section of a recipe."""

from pathlib import PurePath
from typing import Annotated

import pydantic
from pydantic import Field

from flaxformer_lite.addresses import shown

PATH_ARGUMENTS = {
    "train": "data", "source": "source", "target": "target",
    "valid": "valid_data", "valid_source": "valid_source", "valid_target": "valid_target",
}  # fmt: skip
"""The keys that hold paths, each with the argument of `train` that sets it."""

READING_KEYS = ("columns", "encoding", "header", "delimiter", "quote", "escape", "quoted")

OVERLAP_HINT = "To let training and validation overlap, set data.overlap=true."

Paths = Annotated[
    tuple[str, ...], pydantic.BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]
Columns = Annotated[
    tuple[str | int, ...],
    pydantic.BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value),
    Field(min_length=1, max_length=3),
]
Weights = Annotated[
    tuple[Annotated[float, Field(gt=0, le=1e12)], ...],
    pydantic.BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value),
]
LabelNames = Annotated[
    tuple[Annotated[str, Field(pattern=".=")], ...],
    pydantic.BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value),
]
Character = Annotated[
    str,
    pydantic.BeforeValidator(lambda value: "\t" if value in ("tab", "\\t") else value),
    Field(pattern=r"^[^\r\n]$"),
]


class Data(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    train: Paths = ()
    source: str | None = None
    target: str | None = None
    valid: Paths = ()
    valid_source: str | None = None
    valid_target: str | None = None
    weights: Weights = ()
    function: str | None = None
    valid_function: str | None = None
    columns: Columns | None = None
    encoding: str | None = None
    header: bool | None = None
    delimiter: Character | None = None
    quote: Character | None = None
    escape: Character | None = None
    quoted: bool | None = None
    tokenized: bool = False
    stream: bool | None = None
    prefix: str | None = None
    overlap: bool = False
    verbatim: bool = False
    labels: LabelNames = ()
    max_left_out: Annotated[float, Field(ge=0, le=1)] = 0.05

    @property
    def label_names(self) -> dict[str, str]:
        return {old.strip(): new.strip() for old, _, new in (each.rpartition("=") for each in self.labels)}

    def paths_of(self, key: str) -> tuple[str, ...]:
        value = getattr(self, key)
        return (value,) if isinstance(value, str) else value or ()

    @property
    def paths(self) -> list[str]:
        return [path for key in PATH_ARGUMENTS for path in self.paths_of(key)]

    @property
    def source_names(self) -> list[str]:
        """Name each source after its file, with its number if names alone would not tell them apart."""
        names = [PurePath(shown(path).partition("#")[0]).name.partition(".")[0] for path in self.train]
        return [name if name and names.count(name) == 1 else f"{name}{i}" for i, name in enumerate(names, 1)]

    @property
    def reading(self) -> str:
        """Spell out the settings that decide what is read from a file."""
        return repr([getattr(self, key) for key in READING_KEYS])
