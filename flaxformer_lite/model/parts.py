"""Swapping a piece of the block for a function of one's own."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from flaxformer_lite.errors import UserError, suggestion
from flaxformer_lite.layers.parameters import Specs
from flaxformer_lite.model.config import ModelConfig

PART_NAMES = ("attention", "cross_attention", "feed_forward", "norm", "residual")

Parts = Mapping[str, Callable[..., Any]]
"""Functions by the name of the part they replace."""


@dataclasses.dataclass(frozen=True)
class Part:
    """A part with parameters of its own, which `specs(config)` declares and `apply` takes first."""

    apply: Callable[..., Any]
    specs: Callable[[ModelConfig], Specs]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.apply(*args, **kwargs)


def checked_parts(parts: Parts | None) -> dict[str, Callable[..., Any]]:
    for name, part in (parts or {}).items():
        if name not in PART_NAMES:
            raise UserError(f"There is no part {name!r}. {suggestion(name, PART_NAMES)}")
        if not callable(part):
            raise UserError(f"The part {name!r} must be a function, not {part!r}.")
    return dict(parts or {})
