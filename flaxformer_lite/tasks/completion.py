"""Continuing prompts, with a decoder alone. Only the completion counts in the loss."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from flaxformer_lite.data import kinds
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.examples import BYTES, Columns, next_tokens
from flaxformer_lite.inference.model import Model, decoder_of
from flaxformer_lite.tasks.facts import Architecture, Examples, Prediction, RowShape, Scoring
from flaxformer_lite.tasks.replies import Question, greedy_predictions
from flaxformer_lite.tasks.scoring import rows_to_score, token_scores
from flaxformer_lite.tasks.task import Task
from flaxformer_lite.tokenizing.thoughts import opened_by
from flaxformer_lite.tokenizing.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Completion(Task):
    name, reads, layout = "completion", (*kinds.TWO_TEXTS, kinds.LABELS), "packed"
    evaluation_options = ("window", "max_tokens")
    next_command = 'generate {} --prompt "The"'

    def accepts(self, kind: kinds.Kind | None, model: Architecture) -> bool:
        return kind in self.reads

    def example(self, record: tuple[Any, str], tokenizer: Tokenizer) -> Columns:
        first, second = _ids(record, tokenizer)
        counted = [False] * len(first) + [True] * len(second)
        return next_tokens(first + second, counted) | {BYTES: len(record[1].encode())}

    def predict(self, model: Model, examples: Examples) -> list[Prediction | None]:
        def question(pair: tuple[Any, str]) -> Question:
            first, second = _ids(pair, model.tokenizer)
            return Question(kinds.first_side(pair), pair[1], first, len(second), opened_by(_prompt(pair)))

        questions = list(map(question, examples))
        return greedy_predictions(decoder_of(model), model.tokenizer, questions, examples.options)

    def evaluate(self, model: Model, dataset: Dataset, shape: RowShape, options: Scoring) -> dict[str, Any]:
        return token_scores(model, rows_to_score(self, dataset, shape))

    def closing_prompts(self, dataset: Dataset) -> list[tuple[str, str]]:
        return [(_prompt(pair), pair[1]) for pair in itertools.islice(dataset, 2)]

    def closing_sample(self, model: Model, prompts: Sequence[tuple[str, str]]) -> str:
        texts = [prompt for prompt, _ in prompts]
        outputs = model.generate(texts, max_tokens=min(model.config.context // 2, 64), temperature=0)
        return "\n".join(
            f"{prompt.strip()}\n→ {output.strip()}" for prompt, output in zip(texts, outputs, strict=True)
        )


def _ids(pair: tuple[Any, str], tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    # Some tokenizers put a space before every text, so the completion is cut from the whole.
    prompt, completion = _prompt(pair), pair[1]
    first, whole = tokenizer.encode(prompt), tokenizer.encode(prompt + completion)
    second = whole[len(first) :] if whole[: len(first)] == first else tokenizer.encode(completion)
    return [*tokenizer.prefix, *first] or [tokenizer.start_id], [*second, *tokenizer.end_ids[:1]]


def _prompt(pair: tuple[Any, str]) -> str:
    return pair.prompt if isinstance(pair, kinds.Completion) else kinds.first_side(pair) + "\n"
