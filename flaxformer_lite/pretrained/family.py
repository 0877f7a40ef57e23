"""What it takes to describe a family of Hugging Face models."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from flaxformer_lite.errors import UserError
from flaxformer_lite.model.config import SCORE, ModelConfig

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


def _same(array: np.ndarray) -> np.ndarray:
    return array


@dataclasses.dataclass(frozen=True)
class Link:
    """One of their tensors, and our parameters that lie side by side in it.

    A name with `{}` stands for one tensor for each expert. Without a name, they have no such tensor, and
    ours is zero.
    """

    theirs: str | None
    ours: tuple[str, ...]
    to_ours: Callable[[np.ndarray], np.ndarray] = _same
    to_theirs: Callable[[np.ndarray], np.ndarray] = _same

    def names(self, config: ModelConfig) -> list[str]:
        if self.theirs is None or "{}" not in self.theirs:
            return [self.theirs] if self.theirs else []
        return [self.theirs.format(expert) for expert in range(config.experts)]

    def split(self, whole: np.ndarray, specs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Cut an array in which our parameters lie side by side into one for each."""
        cuts = np.cumsum([specs[path].shape[-1] for path in self.ours[:-1]], dtype=int)
        return dict(zip(self.ours, np.split(whole, cuts, axis=-1), strict=True))


@dataclasses.dataclass(frozen=True)
class Vision:
    """What a family with a vision tower adds. Its links name the text model as if it stood alone."""

    text_model: str
    """The text model's name inside the whole."""
    tokens: Json
    """The keys of config.json that give the ids of its picture tokens, with their defaults."""
    read_processor: Callable[[Json, ModelConfig], Json]
    """Checks preprocessor_config.json, and fills in its defaults."""


@dataclasses.dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]
    """A type `X_text` is also read out of the `text_config` of a model of type `X`."""
    read_config: Callable[[Json], ModelConfig]
    write_config: Callable[[ModelConfig], Json]
    links: Callable[[ModelConfig], list[Link]]
    """For every tensor but the `head`. The first is the table of embeddings."""
    optional_prefix: str
    """Left off the names by checkpoints that were saved without their head."""
    ignored: str
    """A pattern for tensors that transformers does not read either: buffers and leftovers."""
    head: str = "lm_head.weight"
    steers_search: bool = False
    """Whether its generation_config.json says how to search, and not only how to sample."""
    keeps_wrapper: bool = False
    """Whether transformers always builds the towers too, which changes the names that PEFT looks for."""
    vision: Vision | None = None

    def all_links(self, config: ModelConfig) -> list[Link]:
        untied = not config.tie_output and (config.layers or config.masked_head)
        return self.links(config) + ([Link(self.head, ("output",))] if untied else [])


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


def read_sizes(theirs: Json, names: Mapping[str, str]) -> Json:
    """`names` has their key for each of our fields."""
    return {ours: theirs[name] for ours, name in names.items()}


def write_sizes(config: ModelConfig, names: Mapping[str, str]) -> Json:
    return {name: getattr(config.resolved(), ours) for ours, name in names.items()}


def read_labels(theirs: Json) -> tuple[str, ...]:
    names = theirs.get("id2label") or {str(n): f"LABEL_{n}" for n in range(theirs.get("num_labels", 2))}
    if len(names) == 1:
        return SCORE
    require(theirs, problem_type="single_label_classification")
    return tuple(str(names[str(number)]) for number in range(len(names)))


def write_labels(config: ModelConfig) -> Json:
    names = dict(enumerate(config.labels))
    numbers = {
        "id2label": {str(n): name for n, name in names.items()},
        "label2id": {name: n for n, name in names.items()},
    }
    if len(names) == 1:  # sentence-transformers would otherwise put the output through a sigmoid.
        as_it_is = {"activation_fn": "torch.nn.modules.linear.Identity"}
        return numbers | dict(problem_type="regression", sentence_transformers=as_it_is)
    return numbers if names else {}


def linear(theirs: str, *ours: str, bias: bool = False) -> list[Link]:
    """PyTorch keeps a linear layer's weight as [outputs, inputs]. Several of ours lie side by side in it."""
    kernels, biases = (tuple(f"{layer}.{leaf}" for layer in ours) for leaf in ("kernel", "bias"))
    weight = Link(f"{theirs}.weight", kernels, np.transpose, np.transpose)
    return [weight, Link(f"{theirs}.bias", biases)] if bias else [weight]


def convolution(theirs: str, ours: str, window: tuple[int, ...]) -> list[Link]:
    """Theirs is [outputs, channels, *window]; ours is a linear map on a flattened window."""
    weight = Link(
        f"{theirs}.weight",
        (f"{ours}.kernel",),
        lambda w: w.reshape(len(w), -1).T,
        lambda w: w.T.reshape(w.shape[1], -1, *window),
    )
    return [weight, Link(f"{theirs}.bias", (f"{ours}.bias",))]


def norm(theirs: str, ours: str, *, bias: bool = False) -> list[Link]:
    scale = Link(f"{theirs}.weight", (f"{ours}.scale",))
    return [scale, Link(f"{theirs}.bias", (f"{ours}.bias",))] if bias else [scale]


def biased_block(theirs: str, ours: str, names: Mapping[str, str]) -> list[Link]:
    """Return the linear layers and LayerNorms of one block, all with biases.

    `names` has theirs for each of ours.
    """
    return [
        link
        for our_name, name in names.items()
        for link in (norm if our_name.endswith("norm") else linear)(
            f"{theirs}.{name}", f"{ours}.{our_name}", bias=True
        )
    ]
