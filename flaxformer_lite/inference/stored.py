"""A model that has been found and not yet read, and the record of where a model came from."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from flaxformer_lite.hardware.layout import Layout
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.pretrained.peft import Adapter
from flaxformer_lite.storage.lineage import Lineage
from flaxformer_lite.storage.scores import HeldOutScore
from flaxformer_lite.tokenizing.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Provenance:
    """This records where a model's weights came from. A model that is given other weights has none."""

    name: str = "a model from Python"
    task: str | None = None
    reward: str | None = None
    train: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The `train` section of the run that made it."""
    task_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The settings that the user's task had before that section changed them."""
    columns: tuple[str, ...] = ()
    label_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """These two say how that run read its data."""
    new: tuple[str, ...] = ()
    """The paths of parameters that an edit brought, and that have not trained."""
    edits: tuple[str, ...] = ()
    """What was changed as it was loaded, in words."""
    adapter: Adapter | None = None
    """What a LoRA run learnt, unmerged."""
    scores: Mapping[str, HeldOutScore] = dataclasses.field(default_factory=dict)
    """The checkpoint's scores on its run's held-out data, the main one first."""
    lineage: Callable[[], Lineage] = Lineage
    """Finds what a model card says of it, which may ask the hub for its base's licence."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The arrays that are read together, so that all are of one step."""

    params: Params
    task_params: Params = dataclasses.field(default_factory=dict)
    adapter: Adapter | None = None
    scores: Mapping[str, HeldOutScore] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A model whose config is known, and whose tokenizer and weights are read on request."""

    config: ModelConfig
    read_tokenizer: Callable[[], Tokenizer]
    read: Callable[[Layout, Any], Checkpoint]
    """Takes the layout and the dtype."""
    fingerprint: Callable[[], str]
    """Hashes the stored weights."""
    parts: Parts = dataclasses.field(default_factory=dict)
    """The parts that its weights were made with."""
    dtype: Any = np.float32
    """The dtype that its weights have already."""
    provenance: Provenance = dataclasses.field(default_factory=Provenance)
    step: Callable[[], int | None] = lambda: None
    """Gives the step of the checkpoint that is read, if it is a run."""
