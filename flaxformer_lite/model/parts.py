"""Swapping a piece of the block for a function of one's own, in every layer or in some."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from flaxformer_lite.errors import UserError, suggestion
from flaxformer_lite.layers.parameters import Specs
from flaxformer_lite.model.config import ModelConfig

PART_NAMES = ("mixer", "attention", "values", "cross_attention", "feed_forward", "norm", "residual", "stack")

Parts = Mapping[str, Any]
"""Parts are keyed by what they replace. Each is one part, or a list that repeats over the layers.

In a recipe that is `["module:name", "none"]`, and after `--part` it is `module:name,none`. The norms before
and after the stack are those of its first and last layer.
"""


@dataclasses.dataclass(frozen=True)
class Part:
    """A part with parameters of its own, which `specs(config)` declares and `apply` takes first."""

    apply: Callable[..., Any]
    specs: Callable[[ModelConfig], Specs]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.apply(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class AttentionLayer(Part):
    """A whole attention layer, with its own projections, that chooses what it caches.

    `cache(params, x)` gives what each token leaves for the others: arrays of [batch, time, ...].
    `apply(params, x, cached, *, mask)` gets the same arrays for every key, earlier ones included, and returns
    the layer's output.
    """

    cache: Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Mixer:
    """A way for tokens to see earlier ones, in place of attention, defined by its step for one token.

    `specs(config)` declares the parameters, and `state(config)` gives the arrays that a text starts from.
    `step(params, x, state) -> (y, state)` takes and gives one vector of the model's width. It is scanned
    over each row, restarted at each packed text and held at padding, and its state is kept in the cache.

    `rows(params, x, segments) -> y` may compute the same faster, for x of [batch, time, width]. `segments`
    numbers each row's texts from 1, and is 0 at the padding after them. If it also takes `*, state` (each
    row's) and returns (y, state), it reads prompts too.
    """

    specs: Callable[[ModelConfig], Specs]
    state: Callable[[ModelConfig], Any]
    step: Callable[..., tuple[Any, Any]]
    rows: Callable[..., Any] | None = None


def unchecked(function: Callable[..., Any]) -> Callable[..., Any]:
    """Declare that a part may see the future, mix packed texts, or decode otherwise than it trains.

    Decorate the part's function: that of a `Part` is its `apply`, and that of a `Mixer` its `step`.
    """
    if isinstance(function, Part | Mixer):
        raise UserError("fl.unchecked takes a function: a Part's apply, or a Mixer's step.")

    @functools.wraps(function)
    def declared(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    vars(declared)["is_unchecked"] = True
    return declared


def is_unchecked(part: Any) -> bool:
    return hasattr(part.step if isinstance(part, Mixer) else getattr(part, "apply", part), "is_unchecked")


def checked_parts(parts: Parts | None) -> dict[str, Any]:
    """Lists become tuples, which can be hashed, and names that swap nothing are left out."""
    checked = {}
    for name, given in (parts or {}).items():
        if name not in PART_NAMES:
            raise UserError(f"There is no part {name!r}. {suggestion(name, PART_NAMES)}")
        own = [part for part in by_layer(given) if part is not None]
        for part in own:
            if not (isinstance(part, Mixer) if name == "mixer" else callable(part)):
                kind = "a Mixer(specs, state, step)" if name == "mixer" else "a function"
                raise UserError(f"The part {name!r} must be {kind}, or a list of them, not {part!r}.")
            if isinstance(part, AttentionLayer) and name != "attention":
                raise UserError(f"An AttentionLayer is the part 'attention', and cannot be {name!r}.")
        if name == "stack" and own and len(by_layer(given)) > 1:
            raise UserError("The part 'stack' runs all the layers, so it is one function and not a list.")
        if own:
            checked[name] = own[0] if name == "stack" else tuple(given) if isinstance(given, list) else given
    return checked


def by_layer(given: Any) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, list | tuple) else (given,)


def part_at(parts: Parts, name: str, layer: int) -> Any:
    """Return one layer's part, or None if it has the built-in one."""
    pattern = by_layer(parts.get(name))
    return pattern[layer % len(pattern)]


def functions_of(parts: Parts) -> Iterator[Callable[..., Any]]:
    for given in parts.values():
        for part in filter(None, by_layer(given)):
            yield from filter(None, (part.step, part.rows)) if isinstance(part, Mixer) else (part,)
            yield from [part.cache] if isinstance(part, AttentionLayer) else []


def asked_by(function: Callable[..., Any]) -> set[str]:
    """Return what a function asks for by name: its keyword-only arguments that have no default, and `tap`."""
    try:
        arguments = inspect.signature(getattr(function, "apply", function)).parameters.values()
    except ValueError:  # A built-in, which has no signature.
        return set()
    return {
        a.name for a in arguments if a.name == "tap" or (a.kind is a.KEYWORD_ONLY and a.default is a.empty)
    }


def any_asks(parts: Parts, *names: str) -> bool:
    return any(asked_by(function).intersection(names) for function in functions_of(parts))
