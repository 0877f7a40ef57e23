"""What a model was made from, in terms that may be published: no example, path or secret."""

from typing import Any, Self

import pydantic


class DataUsed(pydantic.BaseModel, frozen=True):
    name: str
    kind: str
    training: str = ""
    validation: str = ""
    """These two are sizes with their units, such as "900 pairs"."""
    is_on_hub: bool = False
    has_media: bool = False


class Stage(pydantic.BaseModel, frozen=True):
    """One training run."""

    task: str
    method: str = ""
    data: tuple[DataUsed, ...] = ()
    may_overlap: bool = False
    """Whether its validation examples were allowed to be in its training data."""


class Lineage(pydantic.BaseModel, frozen=True):
    base: str | None = ""
    """The Hugging Face model that came first. None stands for random weights, and "" for unknown ones."""
    is_on_hub: bool = False
    revision: str | None = None
    adapter: str | None = None
    """The PEFT adapter that was merged into it."""
    license: dict[str, str] = {}
    """The base's `license`, `license_name` and `license_link`, as far as its card has them."""
    stages: tuple[Stage, ...] = ()

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
