"""The `data` section of a recipe."""

from pathlib import PurePath
from typing import Annotated, ClassVar

import pydantic
from pydantic import Field

from flaxformer_lite.addresses import shown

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

    wider_headers: ClassVar[bool] = True
    """Whether headers such as `review,sentiment` are known. They are not for the runs of `earlier.py`."""

    @property
    def paths(self) -> list[str]:
        every = (*self.train, self.source, self.target, *self.valid, self.valid_source, self.valid_target)
        return [path for path in every if path]

    @property
    def source_names(self) -> list[str]:
        """Each training file's name, with its number if names alone would not tell them apart."""
        names = [PurePath(shown(path).partition("#")[0]).name.partition(".")[0] for path in self.train]
        return [name if name and names.count(name) == 1 else f"{name}{i}" for i, name in enumerate(names, 1)]

    @property
    def reading(self) -> str:
        """The settings that decide what is read from a file, for a key in the cache."""
        table = (self.header, self.delimiter, self.quote, self.escape, self.quoted, self.wider_headers)
        return repr((self.columns, self.encoding, *table))
