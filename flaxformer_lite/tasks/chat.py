"""Learning to reply. The loss counts each of the assistant's turns with the token that ends it."""

import collections
import itertools
import logging
from collections.abc import Sequence
from typing import Any

from flaxformer_lite.data import earlier
from flaxformer_lite.data.batches import Rows
from flaxformer_lite.data.conversations import Conversations
from flaxformer_lite.data.packing import GROUP_END, Packed, Sequences
from flaxformer_lite.data.pairs import Pairs
from flaxformer_lite.data.text import Examples, Text
from flaxformer_lite.data.tokens import example_store
from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.model import Model
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.tasks.data_task import DataTask, RowShape, Settings, target_bytes
from flaxformer_lite.tokenizing.chat import (
    Template,
    date_of,
    undeclared_ends,
    with_date,
    with_template,
    with_turn_ends,
)
from flaxformer_lite.tokenizing.replies import Counted, reply_sequences
from flaxformer_lite.tokenizing.replies_format_2 import render_with_mask
from flaxformer_lite.tokenizing.tokenizer import Tokenizer
from flaxformer_lite.tokenizing.unwritten import unlearnt

logger = logging.getLogger(__name__)

CONTEXT = 2048
"""Ordinary conversations fit in this. Rows are only as long as the data needs."""


class Chat(DataTask):
    name = "chat"
    reads: tuple[type[Text], ...] = (Conversations, Pairs)
    next_command = "chat {}"

    def accepts(self, text: Text | None, shape: Settings) -> bool:
        return isinstance(text, Conversations) or (isinstance(text, Pairs) and text.form == "instructions")

    def rows(self, text: Examples, shape: RowShape) -> Rows:
        is_earlier = shape.began_in_format <= earlier.LAST_FORMAT

        def replies(example: Any) -> list[str]:
            messages = self._conversation(example)["messages"][1:]
            return [
                m["content"]
                for m in messages
                if m["role"] == "assistant" and (is_earlier or m.get("weight", 1))
            ]

        sequences = self._sequences(text, shape)
        rows = Packed(sequences, shape.length)
        rows.bytes = target_bytes(text, sequences, replies)
        return rows

    def _sequences(self, text: Examples, shape: RowShape) -> Sequences:
        """A conversation has any number of sequences, and a comparison has one for each side."""
        tokenizer, sides, form = with_template(shape.tokenizer), self.sequences, f"{self.name} replies"
        if shape.began_in_format <= earlier.LAST_FORMAT:

            def as_begun(example: Any) -> list[Counted]:
                return [render_with_mask(tokenizer, **side) for side in self._sides(example)]

            return shape.sequences(text, f"{form} of format 2", as_begun, sides)

        tokenizer = with_date(tokenizer)
        template, grouped = Template(tokenizer, date=date_of(tokenizer)), sides == 1

        def encode(example: Any) -> list[Counted]:
            each = (reply_sequences(template, **side, limit=shape.length) for side in self._sides(example))
            return [*itertools.chain.from_iterable(each), *[GROUP_END] * grouped]

        form = f"{form} within {shape.length}"
        sequences = Sequences(
            example_store(text, tokenizer, form, encode), sides, name=text.name, unit=text.unit,
            context=shape.length, setting=shape.setting, grouped=grouped,
        )  # fmt: skip
        left_out = set(sequences.left_out.tolist())
        found = text.remember(
            f"unlearnt {form} {tokenizer.fingerprint}", lambda: self._unlearnt(text, template, left_out)
        )
        for phrase, count in found.items():
            logger.warning(f"{text.name}: in {count:,} {text.unit}{'s' if count > 1 else ''}, {phrase}.")
        return sequences

    def _unlearnt(self, text: Examples, template: Template, left_out: set[int]) -> dict[str, int]:
        """What never reaches the model, and in how many of the examples that are kept."""
        counts = collections.Counter[str]()
        for index, example in enumerate(text):
            if index in left_out:
                continue
            try:
                found = [phrase for side in self._sides(example) for phrase in unlearnt(template, **side)]
            except UserError as error:
                raise UserError(f"{text.name}, {text.unit} {index + 1}: {error.wording}") from error
            counts.update(dict.fromkeys(found, 1))
        return counts

    def _sides(self, example: Any) -> list[dict[str, Any]]:
        """The `messages` of each side, perhaps with `tools` and the place of the `first` that may count."""
        return [self._conversation(example)]

    def _conversation(self, example: Any) -> dict[str, Any]:
        if isinstance(example, dict):
            return example
        return {
            "messages": [
                {"role": role, "content": text}
                for role, text in zip(("user", "assistant"), example, strict=True)
            ]
        }

    def fitted_defaults(self, given: Settings, fitted: Settings) -> Settings:
        return {"model.context": CONTEXT}

    def tuning_defaults(self, given: Settings, config: ModelConfig) -> Settings:
        context = config.context if config.positions == "learned" else max(config.context, CONTEXT)
        return {
            "model.context": context,
            "train.sequence_length": min(given.get("model.context", context), CONTEXT),
        }

    def prepare_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        tokenizer = with_date(with_template(tokenizer))
        for token in undeclared_ends(tokenizer):
            logger.warning(
                f"The chat template ends a turn with {tokenizer.piece(token)}, which this model does not "
                "declare as an end, so it may be a base model. The tuned model will stop there too. LoRA "
                "teaches such a token poorly: tune all the weights, or start from a chat model."
            )
        return with_turn_ends(tokenizer)

    def held_out_prompts(self, text: Examples) -> list[tuple[str, str]]:
        def first_turns() -> list[tuple[str, str]]:
            each = (self._conversation(example)["messages"] for example in itertools.islice(text, 20))
            turns = (
                [m["content"] for m in messages if m["role"] in ("user", "assistant")] for messages in each
            )
            return sorted(
                ((turn[0], turn[1]) for turn in turns if len(turn) > 1), key=lambda turn: len(turn[0])
            )[:3]

        return text.remember("first turns", first_turns)

    def closing_sample(self, model: Model, prompts: Sequence[tuple[str, str]]) -> str:
        texts = [prompt for prompt, _ in prompts]
        replies = model.generate(
            texts, max_tokens=min(model.config.context // 2, 64), temperature=0, chat=True
        )
        return "\n".join(f"> {prompt}\n{reply.strip()}" for prompt, reply in zip(texts, replies, strict=True))
