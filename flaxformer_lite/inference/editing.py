"""Changing a trained model: other parts or mixers, more tokens, a longer context, other labels.

A parameter is kept wherever it still means what it meant. The others are initialized.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from flaxformer_lite.hardware.layout import Layout
from flaxformer_lite.inference.stored import Checkpoint, StoredModel
from flaxformer_lite.layers.parameters import Param, flatten, initialize, unflatten
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.model.storing import put, quantized_as
from flaxformer_lite.tokenizing.adding import with_tokens
from flaxformer_lite.tokenizing.pictures import with_picture_side

EDITABLE_FIELDS = (
    *("mixers", "convolution_size", "delta_heads", "delta_key_heads", "delta_key_dim", "delta_value_dim"),
    *("rotary_base", "window_rotary_base", "rotary_scaling", "rotary_scaling_kind"),
    *("visibility", "vision_layers", "picture_side"),
)
"""These change what a trained model computes. Its context may change too."""


def edited(
    stored: StoredModel, config: ModelConfig, parts: Parts, tokens: Sequence[str] = (), seed: int = 0
) -> StoredModel:
    """Give a stored model this config and these parts, and add `tokens` to it."""
    old_tokenizer = functools.cache(stored.read_tokenizer)
    tokenizer = functools.cache(lambda: with_picture_side(with_tokens(old_tokenizer(), tokens), config))
    if tokens:
        config = dataclasses.replace(config, vocab_size=max(config.vocab_size, tokenizer().size))
    before, after = flatten(model_specs(stored.config, stored.parts)), flatten(model_specs(config, parts))
    remade = _remade_branches(stored.config, config)
    kept = {p for p in after if p in before and _fits(before[p], after[p]) and not p.startswith(remade)}
    new, dropped = [p for p in after if p not in kept], [p for p in before if p not in kept]

    def read_edited(layout: Layout, dtype: Any) -> Checkpoint:
        checkpoint = stored.read(layout, dtype)
        # Each old array is freed once its new one is made.
        read, params, checkpoint = flatten(checkpoint.params), {}, dataclasses.replace(checkpoint, params={})
        for path, spec in after.items():
            if path not in kept:
                array = flatten(initialize(jax.random.key(seed), {path: spec}))[path]
            elif tokens and spec.axes[:1] == ("vocab",):
                spellings = [old_tokenizer().encode(token) for token in tokens]
                array = _with_rows(np.asarray(read.pop(path)), spec, old_tokenizer().size, spellings)
            elif before[path].shape != spec.shape:  # A shorter context than the one that was learnt.
                array = np.asarray(read.pop(path))[: spec.shape[0]]
            elif isinstance(array := read.pop(path), quantized_as(spec, dtype) or jax.Array):
                params[path] = array
                continue
            params[path] = put(layout, spec, array, dtype)
        return dataclasses.replace(checkpoint, params=unflatten(params))

    edits = [
        f"model.{name} goes from {getattr(stored.config, name)} to {getattr(config, name)}"
        for name in (*EDITABLE_FIELDS, *["context"] * (config.context > stored.config.context))
        if getattr(stored.config, name) != getattr(config, name) and name != "picture_side"
    ]
    edits += [f"{len(tokens):,} token(s) are added, from id {old_tokenizer().size:,}"] if tokens else []
    edits += [f"{_listed(new, after)} are new, and start untrained"] if new else []
    edits += [f"{_listed(dropped, before)} are left out"] if dropped else []
    past = stored.provenance
    untrained = tuple(dict.fromkeys([*(path for path in past.new if path in kept), *new]))
    return dataclasses.replace(
        stored, config=config, read_tokenizer=tokenizer, read=read_edited, parts=parts,
        provenance=dataclasses.replace(past, new=untrained, edits=(*past.edits, *edits)),
    )  # fmt: skip


def _remade_branches(old: ModelConfig, new: ModelConfig) -> tuple[str, ...]:
    """List the path prefixes of changed mixers and heads, whose names now mean other things."""
    layers = [layer for layer in range(new.layers) if old.mixer_of(layer) != new.mixer_of(layer)]
    return *(f"decoder.blocks.{layer}.attention." for layer in layers), *["head."] * (
        old.labels != new.labels
    )


def _fits(old: Param, new: Param) -> bool:
    grows = new.axes[:1] == ("vocab",) and old.shape[0] <= new.shape[0]
    shrinks = new.axes[:1] == ("position",) and old.shape[0] >= new.shape[0]
    return old.shape == new.shape or ((grows or shrinks) and old.shape[1:] == new.shape[1:])


def _with_rows(table: np.ndarray, spec: Param, first: int, spellings: Sequence[list[int]]) -> np.ndarray:
    """Add embedding rows for new tokens.

    A new token starts as the mean of those that used to spell it, so its logit is never the largest.
    """
    grown = np.zeros(spec.shape, np.float32)
    grown[: len(table)] = table
    for token, ids in enumerate(spellings, first):
        grown[token] = grown[ids or slice(first)].mean(axis=0)
    return grown


def _listed(paths: Iterable[str], specs: dict[str, Param]) -> str:
    count = sum(math.prod(specs[path].shape) for path in paths)
    kinds = list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", path).rpartition(".")[0] or path for path in paths))
    return f"{count:,} parameters ({', '.join(kinds[:4])}{', ...' if len(kinds) > 4 else ''})"
