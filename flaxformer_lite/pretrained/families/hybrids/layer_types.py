"""Which layers attend and which recur, in their configs and in ours."""

from collections.abc import Sequence

from flaxformer_lite.errors import UserError
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.mixers.built_in import delta_sizes
from flaxformer_lite.pretrained.family import Json, Link

ATTENDS = "full_attention"
DELTA_FIELDS = ("delta_heads", "delta_key_heads", "delta_key_dim", "delta_value_dim")


def read_mixers(layer_types: Sequence[str], layers: int, *, theirs: str, ours: str) -> tuple[str, ...]:
    """`theirs` and `ours` are the two names of the family's recurrence."""
    if unknown := sorted(set(layer_types) - {ATTENDS, theirs}):
        raise UserError(f"layer_types holds {unknown[0]!r}, which is not implemented.")
    if len(layer_types) != layers:
        raise UserError(f"layer_types lists {len(layer_types)} layers, and num_hidden_layers is {layers}.")
    return _pattern(["attention" if kind == ATTENDS else ours for kind in layer_types])


def write_mixers(config: ModelConfig, *, theirs: str) -> list[str]:
    return [ATTENDS if config.mixer_of(layer) == "attention" else theirs for layer in range(config.layers)]


def _pattern(mixers: Sequence[str]) -> tuple[str, ...]:
    """Return the shortest `model.mixers` that repeats to these, so that `model.scan` compiles the fewest
    blocks.
    """
    if set(mixers) <= {"attention"}:
        return ()
    period = next(n for n in range(1, len(mixers) + 1) if mixers[n:] == mixers[:-n])
    return tuple(mixers[:period])


def with_mixers_resolved(fields: Json, config: ModelConfig) -> Json:
    """Return a config's `fields`, written alike for all configs whose layers mix alike."""
    mixers = _pattern([config.mixer_of(layer) for layer in range(config.layers)])
    fields = fields | dict(zip(DELTA_FIELDS, delta_sizes(config), strict=True), mixers=mixers)
    idle = (*(() if "delta" in mixers else DELTA_FIELDS), *(() if mixers else ("convolution_size",)))
    return {name: value for name, value in fields.items() if name not in idle}


def filters(theirs: str, ours: tuple[str, ...]) -> Link:
    """PyTorch keeps a convolution with a filter for each channel as [channels, 1, size]."""
    return Link(f"{theirs}.weight", ours, lambda w: w[:, 0].T, lambda w: w.T[:, None])
