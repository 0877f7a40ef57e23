"""The transformer, decoder-only and encoder-decoder, as pure JAX functions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flaxformer_lite import layers
    from flaxformer_lite.api import (
        batches,
        evaluate,
        export,
        inspect,
        load,
        setup,
        sweep,
        train,
        train_tokenizer,
    )
    from flaxformer_lite.errors import UserError
    from flaxformer_lite.inference.model import Model
    from flaxformer_lite.model.cached import decode, init_cache
    from flaxformer_lite.model.config import ModelConfig
    from flaxformer_lite.model.linen import LinenTransformer
    from flaxformer_lite.model.nnx import NNXTransformer
    from flaxformer_lite.model.parts import AttentionLayer, Mixer, Part, unchecked
    from flaxformer_lite.model.presets import preset
    from flaxformer_lite.model.specs import init
    from flaxformer_lite.model.taps import tap_names
    from flaxformer_lite.model.transformer import encode, forward, probe
    from flaxformer_lite.runs.description import describe
    from flaxformer_lite.runs.doctor import doctor
    from flaxformer_lite.runs.events import Event
    from flaxformer_lite.tasks.facts import Prediction
    from flaxformer_lite.tasks.task import Task
    from flaxformer_lite.views.plots import plot

__all__ = [
    "AttentionLayer", "Event", "LinenTransformer", "Mixer", "Model", "ModelConfig", "NNXTransformer", "Part",
    "Prediction", "Task", "UserError", "batches", "decode", "describe", "doctor", "encode", "evaluate",
    "export", "forward", "init", "init_cache", "inspect", "layers", "load", "plot", "preset", "probe",
    "setup", "sweep", "tap_names", "train", "train_tokenizer", "unchecked",
]  # fmt: skip

# Names are imported on first use, so that `--help` does not wait for JAX.
_HOMES = {
    "api": ("batches", "evaluate", "export", "inspect", "load", "setup", "sweep", "train", "train_tokenizer"),
    "errors": ("UserError",),
    "inference.model": ("Model",),
    "model.cached": ("decode", "init_cache"),
    "model.config": ("ModelConfig",),
    "model.linen": ("LinenTransformer",),
    "model.nnx": ("NNXTransformer",),
    "model.parts": ("AttentionLayer", "Mixer", "Part", "unchecked"),
    "model.presets": ("preset",),
    "model.specs": ("init",),
    "model.taps": ("tap_names",),
    "model.transformer": ("encode", "forward", "probe"),
    "runs.description": ("describe",),
    "runs.doctor": ("doctor",),
    "runs.events": ("Event",),
    "tasks.facts": ("Prediction",),
    "tasks.task": ("Task",),
    "views.plots": ("plot",),
}


def __getattr__(name: str) -> Any:
    if name == "layers":
        return import_module(f"{__name__}.layers")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
