"""Comparing an export, opened again, with the model that it was made from."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.layout import mesh_of, tracing_on
from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.inference.model import Model
from flaxformer_lite.inference.overflow import random_inputs
from flaxformer_lite.layers.parameters import Params, flatten, unflatten
from flaxformer_lite.model.config import EXECUTION_FIELDS, ModelConfig
from flaxformer_lite.model.precision import compute_dtype
from flaxformer_lite.model.transformer import probe
from flaxformer_lite.pretrained.writing import Reopened, failed_check, meaning_of, reopening
from flaxformer_lite.tokenizing.adding import added_tokens
from flaxformer_lite.tokenizing.chat import DATE_FILE, render
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

TOLERANCES = {
    "float32": (1e-5, 1e-3),
    "float16": (2e-3, 0.05),
    "bfloat16": (2**-6, 0.2),
    "int8": (2**-5, 0.3),
    "int4": (0.25, 0.8),
}
"""How far rounding may move a weight, as a share of its array's largest, and the outputs, of their spread."""

_TEXT = "The old river runs past the town, and the children who live there like to swim in it every summer."
_TEXTS = (_TEXT, "The 12 cats' café:\n\n  ran, and I'M told\t3456.7 said “no”.", "Привет, 日本語 🙂")
_TALK = [{"role": role, "content": "Hi there."} for role in ("user", "assistant", "user")]
_REWRITTEN = ("bias", "qkv_bias", "output_bias", "gated", "activation")
"""A family may say the same in other terms, so these settings are judged by the outputs."""


def check_export(model: Model, copy: Reopened, format: str, rounding: str) -> str:
    """Refuse a copy whose tokens, settings, weights or outputs are not the model's, and word what was found.

    `rounding` is the coarsest precision that the weights went through on either side.
    """
    config, arrays = model.config, flatten(model.params)
    _check_tokens(model.tokenizer, copy.tokenizer, config, format)
    ours, theirs = meaning_of(config), meaning_of(copy.config)
    if not (config.layers or config.labels or config.masked_head or config.patch_size):
        for fields, each in ((ours, config), (theirs, copy.config)):  # These make its embeddings.
            fields |= dict(pooling=each.pooling, unit_embeddings=each.unit_embeddings)
    skipped = (*_REWRITTEN, *["context"] * (format == "peft"))
    if name := next((n for n in ours if n not in skipped and theirs.get(n, ours[n]) != ours[n]), None):
        raise failed_check(f"its model.{name} was {theirs[name]}, not {ours[name]}")

    has_room = 3 * 4 * sum(array.size for array in arrays.values()) < current_target().memory
    params = unflatten(dict(_compared(copy, arrays, TOLERANCES[rounding][0], has_room=has_room)))
    same = {
        name: getattr(config, name) for name in (*EXECUTION_FIELDS, "init", "dropout", "attention_dropout")
    }
    inputs = _inputs(model)
    expected = _outputs(model.params, config, *inputs)
    found = _outputs(params, dataclasses.replace(copy.config, **same), *inputs)
    error = float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) + 1e-30))
    if not np.isfinite(expected).all():
        raise UserError(
            "This model's outputs are not finite, so it is not exported. Try an earlier checkpoint."
        )
    if not error <= max(TOLERANCES[each][1] for each in (rounding, np.dtype(compute_dtype(config)).name)):
        mend = ["Export it with more bits."] if "int" in rounding and format == "gguf" else []
        raise failed_check(f"its outputs differed from the model's by {error:.1%} of their spread", *mend)
    if not has_room and rounding != "float32":
        return "its tokens are the model's, and so are its weights, but for rounding"
    return f"its tokens are the model's, and its outputs differ by {error:.2%} of their spread"


def _check_tokens(ours: Tokenizer, theirs: Tokenizer, config: ModelConfig, format: str) -> None:
    if ours.kind == "ids" or config.patch_size:
        return
    first, count = added_tokens(ours)
    texts = (*_TEXTS, *(f"A{ours.decode([token])}." for token in range(first, first + min(count, 100))))
    theirs = theirs.with_files({name: x for name, x in ours.files.items() if name == DATE_FILE})
    questions: dict[str, Any] = {
        f"tokens for {text!r}": lambda t, text=text: (
            t.source_ids(text) if config.encoder_layers else [*t.prefix, *t.encode(text)]
        )
        for text in texts
    }
    if config.layers:  # A GGUF file has room for three, and an adapter names one.
        ends = ours.end_ids[: {"gguf": 3, "peft": 1}.get(format)]
        questions["end tokens"] = lambda t: [token for token in ends if token in t.end_ids]
        questions["start token"] = lambda t: t.start_id
    else:
        questions["tokens for a pair of texts"] = lambda t: [[*mark, *t.encode("a")] for mark in t.pair_marks]
    if config.vision_layers and ours.preprocessing:
        questions["settings for pictures"] = lambda t: (t.preprocessing, t.origin.get("vision"))
    if ours.chat_template():
        questions["chat template"] = lambda t: t.chat_template()
        if format != "gguf":
            questions["tokens for a conversation"] = lambda t: render(t, _TALK, reply=True)

    def answer(question: Any, tokenizer: Tokenizer) -> Any:
        try:
            return question(tokenizer)
        except UserError:  # What the model itself refuses, its export may refuse too.
            return None

    for name, question in questions.items():
        if (expected := answer(question, ours)) is not None and answer(question, theirs) != expected:
            mend = "Export it for transformers." if format == "gguf" else "Keep it with model.save."
            raise failed_check(f"its {name} differed from the model's", f"Its tokenizer may not fit. {mend}")


def _compared(
    copy: Reopened, arrays: dict[str, Any], tolerance: float, *, has_room: bool
) -> Iterator[tuple[str, Any]]:
    """Compare the copy's arrays with the model's as they are read, and yield those to run it with.

    To save memory, the model's own array stands in for an equal one, and without room, for a rounded one.
    """
    while True:
        with reopening():
            path, array = next(copy.arrays, ("", None))
        if array is None:
            return
        own = arrays.get(path)
        # A family may add a bias of zeros, or drop the keys' bias, which is idle. The outputs will tell.
        if own is None or own.shape != array.shape or (path.endswith("key.bias") and not array.any()):
            yield path, array
            continue
        gap, largest = _largest_gap(np.asarray(own), array)
        if not np.isfinite(largest):
            raise UserError(
                f"{path} is not finite, so this model is not exported. Try an earlier checkpoint."
            )
        if not gap <= tolerance * (largest + 1e-3):
            raise failed_check(f"its {path} differed from the model's by up to {gap:.2g}")
        if gap and has_room:
            own = jax.device_put(
                array.astype(getattr(own, "dtype", np.float32)), getattr(own, "sharding", None)
            )
        yield path, own


def _largest_gap(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float]:
    """Return the largest difference and our largest value. Rows are taken in chunks, to save memory."""
    found = []
    for start in range(0, len(ours), rows := max(1, 2**22 // ours[0].size)):
        a, b = (x[start : start + rows].astype(np.float32, copy=False) for x in (ours, theirs))
        found.append((np.abs(a - b).max(), np.abs(a).max()))
    return tuple(np.max(found, axis=0))


def _inputs(model: Model) -> tuple[np.ndarray, np.ndarray | None]:
    """Return tokens and a source. Rounding is judged on text that a model knows, if it reads text."""
    tokens, source = random_inputs(model.config)
    if tokens.ndim == 2:
        try:
            ids = [*model.tokenizer.prefix, *model.tokenizer.encode(_TEXT)]
        except UserError:
            return tokens, source
        tokens = np.resize(ids, tokens.shape) % model.config.vocab_size
    return tokens, source


def _outputs(
    params: Params, config: ModelConfig, tokens: np.ndarray, source: np.ndarray | None
) -> np.ndarray:
    mesh = mesh_of(jax.tree.leaves(params)[0])
    outputs = np.asarray(_run(params, config.resolved(), mesh, tokens, source), np.float64)
    # A shift of all of a position's logits changes nothing.
    return outputs - outputs.mean(axis=-1, keepdims=True) if config.layers or config.masked_head else outputs


@functools.partial(jax.jit, static_argnums=(1, 2))
def _run(params: Params, config: ModelConfig, mesh: Any, tokens: Any, source: Any) -> jax.Array:
    with tracing_on(mesh):
        return probe(params, config, tokens, source=source)[0]
