"""Opening a run's teacher, and refusing one that cannot teach this student."""

import dataclasses
import functools

import jax.numpy as jnp

from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.abilities import abilities
from flaxformer_lite.inference.loading import IN_MEMORY, open_model
from flaxformer_lite.inference.stored import StoredModel
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.precision import held_dtype
from flaxformer_lite.model.storing import check_parts, is_quantizing
from flaxformer_lite.recipes.request import Request
from flaxformer_lite.tasks.facts import Settings
from flaxformer_lite.tokenizing.tokenizer import Tokenizer


def open_teacher(request: Request, asked: Settings) -> StoredModel | None:
    if not (name := asked.get("teacher")):
        return None
    if name.startswith(IN_MEMORY) and request.teacher is None:
        raise UserError("This run's teacher came from Python. Pass the same model as teacher= again.")
    teacher = open_model(request.teacher or name)
    if not teacher.config.layers or teacher.config.mel_bins:
        raise UserError(f"The teacher {name} does not write text from text, so it has nothing to teach here.")
    # How it was computed while it trained belongs to the machine it trained on.
    config = dataclasses.replace(teacher.config, kernel="auto", dtype=asked.get("model.dtype", "auto"))
    usual = teacher.dtype if is_quantizing(teacher.dtype) else held_dtype(config)
    check_parts(dtype := jnp.dtype(asked.get("train.teacher_dtype") or usual), teacher.parts)
    read_tokenizer = functools.cache(teacher.read_tokenizer)
    return dataclasses.replace(teacher, config=config, dtype=dtype, read_tokenizer=read_tokenizer)


def within_context(defaults: Settings, given: Settings, teacher: ModelConfig, *, is_new: bool) -> Settings:
    """Return the defaults, with rows no longer than the teacher can read."""
    if is_new:
        defaults = defaults | {"model.context": min(defaults["model.context"], teacher.context)}
    length = defaults.get("train.sequence_length") or (defaults | given)["model.context"]
    if length <= teacher.context:
        return defaults
    replies = {"train.max_tokens": max(1, teacher.context // 2)} if "train.max_tokens" in defaults else {}
    return defaults | {"train.sequence_length": teacher.context} | replies


def check_shapes(student: ModelConfig, teacher: ModelConfig, length: int) -> None:
    if not teacher.predicts_next_token:
        raise UserError(f"A teacher must predict the next token, and this one {abilities(teacher)[0]}.")
    if bool(student.encoder_layers) != bool(teacher.encoder_layers):
        has, lacks = ("teacher", "student") if teacher.encoder_layers else ("student", "teacher")
        raise UserError(
            f"The {has} has an encoder and the {lacks} has none, so they cannot read the same rows."
        )
    if length > teacher.context:
        raise UserError(
            f"Rows have {length:,} tokens, and the teacher's context holds {teacher.context:,}. "
            "Lower train.sequence_length."
        )


def check_vocabularies(student: Tokenizer, teacher: Tokenizer) -> None:
    """Refuse a teacher whose vocabulary is not the student's.

    Each id must spell the same in both. Which of the special tokens start and end a text may differ.
    """
    if student.fingerprint == teacher.fingerprint and student.size == teacher.size:
        return
    advice = (
        "A new student takes its teacher's tokenizer, unless a key of the section tokenizer changes that."
    )
    if student.size != teacher.size:
        raise UserError(f"The student has {student.size:,} tokens and the teacher {teacher.size:,}. {advice}")
    for token, (ours, theirs) in enumerate(zip(_spellings(student), _spellings(teacher), strict=True)):
        if ours != theirs:
            raise UserError(
                f"The vocabularies differ: token {token:,} is {ours!r} to the student and {theirs!r} to the "
                f"teacher. {advice}"
            )


def _spellings(tokenizer: Tokenizer) -> list[str]:
    names = {token: name for name, token in tokenizer.markers.items() if tokenizer.kind == "huggingface"}
    anchor = tokenizer.encode("0")  # Some tokenizers drop the space from the first token of a text.
    return [names.get(token) or tokenizer.decode([*anchor, token])[1:] for token in range(tokenizer.size)]
