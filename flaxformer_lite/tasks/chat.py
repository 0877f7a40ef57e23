"""Learning to reply. The loss counts each of the assistant's turns with the token that ends it."""

import collections
import dataclasses
import functools
import itertools
import logging
from collections.abc import Sequence
from typing import Any, ClassVar

from flaxformer_lite.data import kinds
from flaxformer_lite.data.batches import Rows
from flaxformer_lite.data.conversations import pictures_in
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.examples import BYTES, Columns, next_tokens
from flaxformer_lite.data.settings import Data
from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.chat import ending_at_turns
from flaxformer_lite.inference.model import Model, decoder_of
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.tasks.facts import Architecture, Examples, Facts, Prediction, RowShape, Scoring, Settings
from flaxformer_lite.tasks.pictures import NUMBERS, PictureRows, PictureSet, by_name
from flaxformer_lite.tasks.replies import Question, greedy_predictions
from flaxformer_lite.tasks.scoring import rows_to_score, token_scores
from flaxformer_lite.tasks.task import laid_out, tokenized
from flaxformer_lite.tasks.templated import Templated, first_examples, variables_of
from flaxformer_lite.tokenizing.chat import Template, undeclared_ends, with_template, with_turn_ends
from flaxformer_lite.tokenizing.dropped import dropped_in_training, has_reasoning
from flaxformer_lite.tokenizing.replies import Talk, counted_replies, reply_sequences
from flaxformer_lite.tokenizing.thoughts import opened_by
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

CONTEXT = 2048
"""Ordinary conversations fit in this. Rows are only as long as the data needs."""


@dataclasses.dataclass(frozen=True)
class Chat(Templated):
    name, layout = "chat", "packed"
    reads: ClassVar[Sequence[kinds.Kind]] = (kinds.CONVERSATIONS, *kinds.TWO_TEXTS, kinds.LABELS)
    evaluation_options: ClassVar[Sequence[str]] = ("window", "max_tokens")
    next_command = "chat {}"

    def accepts(self, kind: kinds.Kind | None, model: Architecture) -> bool:
        return kind in (kinds.CONVERSATIONS, kinds.INSTRUCTIONS)

    def check_model(self, config: ModelConfig, dataset: Dataset) -> None:
        super().check_model(config, dataset)
        if dataset.has_media and not config.vision_layers:
            raise UserError(
                f"{dataset.name} holds pictures, and this model has no vision tower. SmolVLM and Qwen3.5 do."
            )
        if config.vision_layers and (number := dataset.remember("marks", lambda: self._first_mark(dataset))):
            raise UserError(
                f"{dataset.name}, {dataset.kind.unit} {number}: a message has the mark <image>, and no "
                "picture for it. Name the picture in the field image, or remove the mark."
            )

    def _first_mark(self, dataset: Dataset) -> int:
        """Find the first example, from 1, in which a question still begins or ends with LLaVA's mark."""
        for number, example in enumerate(dataset, 1):
            messages = (m for talk in self._conversations(example) for m in talk["messages"])
            asked = (m["content"].strip() for m in messages if m["role"] == "user")
            if any(text.startswith("<image>") or text.endswith("<image>") for text in asked):
                return number
        return 0

    def suggest(self, facts: Facts) -> Settings:
        own = [dataset for dataset in facts.data if dataset.kind in self.reads]  # A mixture has others too.
        messages = (m for x in first_examples(own) for t in self._conversations(x) for m in t["messages"])
        settings = self.suggest_variables(facts, has_reasoning=any(map(has_reasoning, messages)))
        if facts.start is None:
            return settings | ({"model.context": CONTEXT} if facts.is_free else {})
        if facts.data and facts.has_lora and not facts.given.get("train.only"):
            _check_can_learn_to_stop(facts.read_tokenizer())
        context = facts.context if facts.start.positions == "learned" else max(facts.context, CONTEXT)
        length = min(facts.given.get("model.context", context), CONTEXT)
        return settings | {"model.context": context, "train.sequence_length": length}

    def prepare_tokenizer(self, tokenizer: Tokenizer, data: Data, datasets: Sequence[Dataset]) -> Tokenizer:
        tokenizer = self.configured_tokenizer(with_template(tokenizer))
        for token in undeclared_ends(tokenizer):
            logger.info(f"The tuned model will also stop at {tokenizer.piece(token)}, which ends its turns.")
        return with_turn_ends(tokenizer)

    def rows(self, dataset: Dataset, shape: RowShape) -> Rows:
        template = self.template(with_template(shape.tokenizer))
        shape = dataclasses.replace(shape, tokenizer=template.tokenizer)
        rows: Rows
        if dataset.has_media:
            pictures = PictureSet(dataset)
            encode = functools.partial(self._with_pictures, template, shape.length, pictures)
            rows = PictureRows(
                tokenized(self, dataset, shape, encode, shape.length), shape.length, shape.setting, pictures,
                shape.tokenizer, shape.config, shape.tower,
            )  # fmt: skip
        else:
            rows = laid_out(
                self, dataset, shape, lambda x: self._sequences(x, template, shape.length), shape.length
            )
        key = f"dropped {self.name} {self.allow_dropped} {shape.length} {shape.tokenizer.fingerprint}"
        for phrase, count in dataset.remember(key, lambda: self._dropped(dataset, template, rows)).items():
            rows.notes += (
                f"{dataset.name}: in {count:,} {dataset.kind.unit}{'s' if count > 1 else ''}, {phrase}.",
            )
        return rows

    def _sequences(self, example: Any, template: Template, limit: int) -> Columns | list[Columns]:
        """Tokenize a conversation. It needs several sequences if the template rewrites earlier turns."""
        (talk,) = self._conversations(example)
        replies = [m for m in talk["messages"][1:] if m["role"] == "assistant" and m.get("weight", 1)]
        size = sum(len(reply["content"].encode()) for reply in replies)
        sequences = enumerate(reply_sequences(template.given(variables_of(example)), **talk, limit=limit))
        return [next_tokens(*sequence) | {BYTES: 0 if number else size} for number, sequence in sequences]

    def _with_pictures(
        self, template: Template, limit: int, pictures: PictureSet, example: Any
    ) -> list[Columns]:
        sequences: Any = self._sequences(example, template, limit)
        return [columns | {NUMBERS: pictures.numbers(columns["tokens"])} for columns in sequences]

    def _conversations(self, example: Any) -> list[dict[str, Any]]:
        """Return an example's `messages`, perhaps with `tools` and the index of the `first` that counts."""
        if isinstance(example, dict):
            return [dict(messages=example["messages"], tools=example["tools"])]
        turns = {"user": kinds.first_side(example), "assistant": example[1]}
        return [{"messages": [{"role": role, "content": text} for role, text in turns.items()]}]

    def _dropped(self, dataset: Dataset, template: Template, rows: Any) -> dict[str, int]:
        """Count the examples in which each thing never reaches the model."""
        counts, kept = collections.Counter[str](), set(rows.store.example[rows.kept].tolist())
        for index, example in enumerate(dataset):
            try:
                talks = self._conversations(example) if index in kept else []
                found = [dropped_in_training(template.given(variables_of(example)), **talk) for talk in talks]
                for dropped in found:
                    self.check_dropped(dropped)
                counts.update({phrase for dropped in found for phrase in dropped.phrases})
            except UserError as error:
                raise UserError(
                    f"{dataset.name}, {dataset.kind.unit} {index + 1}: {error.wording}"
                ) from error
        return counts

    def predict(self, model: Model, examples: Examples) -> list[Prediction | None]:
        """Write the last reply that counts in each conversation, after the turns before it."""
        template = self.template(tokenizer := with_template(model.tokenizer))

        def question(example: Any) -> Question:
            (talk,), own = self._conversations(example), template.given(variables_of(example))
            place = counted_replies(messages := talk["messages"])[-1]
            turn = Talk(own, *own.prepared(messages, talk.get("tools"))).turn(place)
            prompt, reference = own.encode(turn.prompt), messages[place]["content"]
            if messages[place].get("tool_calls"):  # The model writes its calls as the template does.
                reference = tokenizer.decode_written(own.encode(turn.reply))
            length = len(own.encode(turn.prompt + turn.reply + turn.end)) - len(prompt)
            is_talk = isinstance(example, dict)
            given = list(map(by_name, messages[:place])) if is_talk else kinds.first_side(example)
            return Question(given, reference, prompt, length, opened_by(turn.prompt))

        decoder = ending_at_turns(decoder_of(model), tokenizer)
        return greedy_predictions(decoder, tokenizer, list(map(question, examples)), examples.options)

    def evaluate(self, model: Model, dataset: Dataset, shape: RowShape, options: Scoring) -> dict[str, Any]:
        return token_scores(model, rows_to_score(self, dataset, shape))

    def closing_prompts(self, dataset: Dataset) -> list[tuple[str, str]]:
        each = (self._conversations(example)[0]["messages"] for example in itertools.islice(dataset, 20))
        each = (messages for messages in each if not pictures_in(messages))
        turns = ([m["content"] for m in messages if m["role"] in ("user", "assistant")] for messages in each)
        return sorted(((turn[0], turn[1]) for turn in turns if len(turn) > 1), key=lambda turn: len(turn[0]))[
            :3
        ]

    def closing_sample(self, model: Model, prompts: Sequence[tuple[str, str]]) -> str:
        if not (texts := [prompt for prompt, _ in prompts]):
            return ""
        replies = model.generate(
            texts, max_tokens=min(model.config.context // 2, 64), temperature=0, chat=True
        )
        return "\n".join(f"> {prompt}\n{reply.strip()}" for prompt, reply in zip(texts, replies, strict=True))


def _check_can_learn_to_stop(tokenizer: Tokenizer | None) -> None:
    if tokenizer and tokenizer.chat_template() and (ends := undeclared_ends(tokenizer)):
        raise UserError(
            f"The chat template ends a turn with {tokenizer.piece(min(ends))}, which this model does not "
            "declare as an end, so it may be a base model. LoRA would not train that token's embedding, "
            "and the model might never stop. Start from a chat model, leave out lora.rank, or train the "
            "tables too with train.only=embedding (embedding,output if they are not tied)."
        )
