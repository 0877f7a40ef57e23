"""What it takes to describe a family of Hugging Face models."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from flaxformer_lite.errors import UserError
from flaxformer_lite.model.config import ModelConfig

Json = dict[str, Any]

ACTIVATIONS = {
    "relu": "relu",
    "relu2": "squared_relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


@dataclasses.dataclass(frozen=True)
class Link:
    """One of their tensors, and our parameters that lie side by side in it."""

    theirs: str
    ours: tuple[str, ...]
    transposed: bool = False


@dataclasses.dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]
    read_config: Callable[[Json], ModelConfig]
    write_config: Callable[[ModelConfig], Json]
    links: Callable[[ModelConfig], list[Link]]
    """For every tensor but `lm_head.weight`, which all families share."""
    optional_prefix: str
    """Left off the names by checkpoints that were saved without their head."""
    ignored: str
    """A pattern for tensors that transformers does not read either: buffers and leftovers."""


def our_activation(name: str) -> Any:
    if name not in ACTIVATIONS:
        raise UserError(f"the activation {name!r} is not implemented.")
    return ACTIVATIONS[name]


def their_activation(config: ModelConfig) -> str:
    return next(theirs for theirs, ours in ACTIVATIONS.items() if ours == config.activation)


def require(settings: Mapping[str, Any], **implemented: Any) -> None:
    for name, value in implemented.items():
        if settings.get(name) not in (None, value):
            raise UserError(f"{name} = {settings[name]!r} is not implemented.")


def linear(theirs: str, ours: str, *, bias: bool = False) -> list[Link]:
    """PyTorch keeps a linear layer's weight as [outputs, inputs]."""
    weight = Link(f"{theirs}.weight", (f"{ours}.kernel",), transposed=True)
    return [weight, Link(f"{theirs}.bias", (f"{ours}.bias",))] if bias else [weight]


def norm(theirs: str, ours: str, *, bias: bool = False) -> list[Link]:
    scale = Link(f"{theirs}.weight", (f"{ours}.scale",))
    return [scale, Link(f"{theirs}.bias", (f"{ours}.bias",))] if bias else [scale]
