"""Writing greedy replies to prompts, and scoring them against their references."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flaxformer_lite.decoding.decoder import Decoder, bucket
from flaxformer_lite.decoding.generate import Draw, Shapes, write_draws
from flaxformer_lite.decoding.sampling import Sampler
from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.inference.generation import text_of
from flaxformer_lite.tasks.facts import Prediction, Scoring
from flaxformer_lite.tasks.text_scores import text_scores
from flaxformer_lite.tokenizing.thoughts import split_thought
from flaxformer_lite.tokenizing.tokenizer import Tokenizer
from flaxformer_lite.training.costs import cache_bytes


class Question(NamedTuple):
    input: Any
    reference: str
    prompt: Sequence[int]
    reference_tokens: int
    opened: str = ""
    """The tag that opens the model's reasoning, if the prompt ends with one."""


def greedy_predictions(
    decoder: Decoder, tokenizer: Tokenizer, questions: Sequence[Question], options: Scoring
) -> list[Prediction | None]:
    """Reply to each question that fits the window with its reference. Reasoning counts in no score."""
    context, is_end = decoder.config.context, np.asarray(decoder.is_end)
    lengths = {n: len(each.prompt) + each.reference_tokens - 1 for n, each in enumerate(questions)}
    fitting = sorted(
        (n for n in lengths if lengths[n] <= (options.window or context)), key=lengths.__getitem__
    )
    draws = {n: Draw(tuple(questions[n].prompt), 0, n) for n in fitting}
    # Each reply has a limit of its own, so that it does not depend on the others in its batch.
    limits = [
        min(options.max_tokens or 2 * each.reference_tokens + 64, context - len(each.prompt) + 1)
        for each in questions
    ]
    if draws:
        cache = bucket(lengths[fitting[-1]], context, least=64)
        slots = min(bucket(len(draws), 32, least=1), fitting_slots(decoder, min(2 * cache, context)))
        for _ in write_draws(
            decoder, list(draws.values()), Sampler(), max(limits), Shapes(slots, slots, cache), scored=False,
            burst=8, has_stopped=lambda draw: len(draw.ids) >= limits[draw.number],
        ):  # fmt: skip
            pass

    def prediction(question: Question, draw: Draw) -> Prediction:
        limit = limits[draw.number]
        output, last = text_of(decoder, tokenizer, draw, limit), draw.ids[:limit][-1]
        answers = (split_thought(text)[1] for text in (question.opened + output, question.reference))
        scores = text_scores(*answers) | {"cut_off": float(not is_end[last])}
        return Prediction(question.input, question.reference, output, scores)

    return [prediction(each, draws[n]) if n in draws else None for n, each in enumerate(questions)]


def fitting_slots(decoder: Decoder, length: int) -> int:
    """Count the replies that can be written at once. Their KV caches may take a quarter of each device."""
    shards = decoder.mesh.size if decoder.mesh else 1
    each = cache_bytes(dataclasses.replace(decoder.config, context=length), dict(decoder.parts))
    fitting = int(current_target().memory_each(shards) / 4 // (2 * each + 16 * decoder.config.vocab_size))
    return shards * max(1, min(fitting, 256))
