"""What the tasks share in which the model learns from replies that it has just written."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Annotated, Any, Self

import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float
from pydantic import Field

from flaxformer_lite.data.batches import Arrays, Indices, Rows
from flaxformer_lite.data.prompts import Prompts
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.text import Text
from flaxformer_lite.decoding.decoder import Decoder
from flaxformer_lite.decoding.generate import Draw, Shapes, write_draws
from flaxformer_lite.decoding.sampling import Sampler
from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.inference.generation import text_of
from flaxformer_lite.inference.model import Model, decoder_of
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.tasks.data_task import DataTask, RowShape, Settings, Temperature, Validated, Validator
from flaxformer_lite.tasks.task import Step
from flaxformer_lite.tokenizing.chat import Template, date_of, with_date
from flaxformer_lite.tokenizing.tokenizer import Tokenizer, warn_of_loss
from flaxformer_lite.tokenizing.unwritten import unwritten_in_prompt
from flaxformer_lite.training.costs import cache_bytes
from flaxformer_lite.training.loss import Batch
from flaxformer_lite.training.network import Network

logger = logging.getLogger(__name__)

PROMPT = "_prompt"
"""This key of a batch holds the number of each row's prompt."""
LONGEST = 2048
SHOWN = 3


class SamplingSettings(Temperature, frozen=True):
    max_tokens: Annotated[int, Field(ge=1, le=2**26)] | None = None
    chat: bool | None = None


@dataclasses.dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]
    example: dict[str, Any]

    def __str__(self) -> str:
        given = self.example["prompt"]
        return shortened(given if isinstance(given, str) else given[-1]["content"])


@dataclasses.dataclass(frozen=True)
class Reply:
    prompt: Prompt
    draw: Draw
    text: str


class PromptRows(Rows):
    """A row for each reply. The `group` of replies to one prompt stand together."""

    packed, tokens = True, 0

    def __init__(self, numbers: range, group: int, length: int, left_out: int) -> None:
        self.numbers, self.group, self.length, self.left_out = numbers, group, length, left_out
        self.count = len(numbers) * group

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        numbers = (self.numbers.start + indices // self.group).astype(np.int32)
        return {PROMPT: numbers[:, None], "weights": np.ones((len(indices), 1), np.float32)}

    def draw(self, seed: int, places: Indices) -> Arrays:
        return Rows.draw(PromptRows(self.numbers, 1, self.length, 0), seed, places // self.group)

    def for_validation(self) -> Rows:
        """One reply to each prompt, or more where so few would say little."""
        repeats = min(self.group, -(-32 // len(self.numbers)))
        return PromptRows(self.numbers, repeats, self.length, self.left_out)


class Sampling(DataTask):
    """A row holds its prompt, with padding before it, and then `max_tokens` places for the reply."""

    reads, loss_keys, predicts_tokens = (Prompts,), (), False
    keeps_beside_preset = ("model.dropout", "train.sequence_length", "train.max_tokens", "train.batch_size")
    options = ()
    group = 1
    """How many replies each prompt gets in a step."""

    def configured(self, train: pydantic.BaseModel) -> Self:
        task = super().configured(train)
        task._prompts, task._shown, task._turn_ends = list[Prompt](), list[tuple[str, str]](), set[int]()
        task._allowed, task._longest = None, 1
        return task

    _prompts: list[Prompt]
    _shown: list[tuple[str, str]]
    _turn_ends: set[int]
    _allowed: np.ndarray | None
    _longest: int

    def check(self, config: ModelConfig, text: Text) -> None:
        if config.encoder_layers or not config.layers:
            raise UserError(f"The task {self.name} is for a language model, and this model has an encoder.")
        if config.dropout or config.attention_dropout:
            logger.warning(
                "With dropout, the model that learns is not the one that wrote, which biases the gradient."
            )

    def tuning_defaults(self, given: Settings, config: ModelConfig) -> Settings:
        # With dropout, the model that learns would not be the one that wrote.
        quiet = {"model.dropout": 0.0, "model.attention_dropout": 0.0}
        return quiet | self._sizes(given, min(given.get("model.context", config.context), LONGEST))

    def fitted_defaults(self, given: Settings, fitted: Settings) -> Settings:
        context = given.get("model.context", 512)
        return {"model.dropout": 0.0, "model.context": context} | self._sizes(given, context)

    def _sizes(self, given: Settings, length: int) -> Settings:
        length = given.get("train.sequence_length") or length
        sizes = {"train.sequence_length": length, "train.max_tokens": max(1, min(256, length // 2))}
        return sizes | {"train.batch_size": 32}

    def default_steps(self, steps_per_epoch: float, tokens: int, parameters: int) -> int:
        return max(math.ceil(3 * steps_per_epoch), 200)

    def prepare_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        return with_date(tokenizer)

    def rows(self, text: Prompts, shape: RowShape) -> PromptRows:
        every = self._tokenized(text, shape.tokenizer)
        room = shape.length - self.max_tokens + 1
        kept, longest = [p for p in every if len(p.ids) <= room], max(len(p.ids) for p in every)
        too_long = (
            f"too long for a reply of {self.max_tokens:,} tokens (train.max_tokens) to fit within "
            f"{shape.length:,} ({shape.setting}); the longest has {longest:,}"
        )
        if not kept:
            raise UserError(f"Every prompt in {text.name} is {too_long}.")
        if len(kept) < len(every):
            logger.warning(f"{text.name}: left out {len(every) - len(kept):,} prompt(s) that are {too_long}.")
        allowed, _ = shape.tokenizer.vocabulary_masks(shape.config.vocab_size)
        self._allowed = allowed | np.isin(np.arange(len(allowed)), list(self._turn_ends))
        return self._rows_of(kept, shape.length, len(every) - len(kept))

    def blank_rows(self, config: ModelConfig, length: int) -> Rows:
        rows = self._rows_of([Prompt((0,) * max(1, length - self.max_tokens), {})], length, 0)
        rows.count, rows.is_finite = 2**26, False
        return rows

    def _rows_of(self, prompts: list[Prompt], limit: int, left_out: int) -> PromptRows:
        numbers = range(len(self._prompts), len(self._prompts) + len(prompts))
        self._prompts += prompts
        length = max(len(prompt.ids) for prompt in self._prompts) + self.max_tokens - 1
        length = max(length, min(limit, -(-length // 8) * 8))
        self._longest = length - self.max_tokens + 1
        return PromptRows(numbers, self.group, length, left_out)

    def _tokenized(self, text: Prompts, tokenizer: Tokenizer) -> list[Prompt]:
        template, prompts, unwritten = None, [], dict[str, None]()
        for example in text:
            given, is_chat = example["messages"] or example["prompt"], self.settings.chat
            if not isinstance(given, str) and is_chat is False:
                raise UserError(f"{text.name} holds conversations, and train.chat=false is for texts.")
            if isinstance(given, str):
                if not (example["asks"] and tokenizer.chat_template() if is_chat is None else is_chat):
                    ids = (*tokenizer.prefix, *tokenizer.encode(given)) or (tokenizer.start_id,)
                    prompts.append(Prompt(ids, example))
                    continue
                given = [{"role": "user", "content": given}]
            template = template or Template(tokenizer, date=date_of(tokenizer))
            messages, tools = template.prepared(given, example["tools"])
            prompts.append(
                Prompt(tuple(template.encode(template.write(messages, tools, reply=True))), example)
            )
            unwritten |= dict.fromkeys(unwritten_in_prompt(template, messages, tools))
        if unwritten:
            logger.warning(f"{text.name}: the model's chat template does not write {', '.join(unwritten)}.")
        warn_of_loss(tokenizer, text.pieces())
        self._turn_ends |= template.ends if template else set()
        return prompts

    @property
    def max_tokens(self) -> int:
        return self.settings.max_tokens or 256

    def understood(self) -> dict[str, str]:
        prompts = "go through the chat template" if self._turn_ends else "are continued as they stand"
        return {
            "Sampling": f"{self.group} for each prompt, of up to {self.max_tokens:,} tokens, at temperature "
            f"{self.settings.temperature:g}; prompts {prompts} (the setting train.chat overrules it)"
        }

    def replies(self, batch: Arrays, step: Step) -> tuple[list[Reply], Indices]:
        """Whole groups of replies, and each row's place among them. A row that fills up a device has none."""
        group = self.group if step.is_training else 1
        rows, numbers, is_real = batch["rows"], batch[PROMPT][:, 0], batch["weights"].any(axis=1)
        # Hosts that share a group each write all of it, and draw the same.
        prompts = dict(zip((rows // group)[is_real].tolist(), numbers[is_real].tolist(), strict=True))
        seed = int(np.random.RandomState([step.seed, step.number, step.is_training]).randint(2**32))
        asked = [
            (prompt := self._prompts[number % len(self._prompts)], Draw(prompt.ids, seed, first * group + j))
            for first, number in prompts.items()
            for j in range(group)
        ]
        places = {draw.number: place for place, (_, draw) in enumerate(asked)}
        chosen = np.where(is_real, [places.get(row, -1) for row in rows.tolist()], -1)
        if not step.has_weights:
            return [Reply(prompt, draw, "") for prompt, draw in asked], chosen
        return self.written(step.model, asked, len(rows)), chosen

    def written(self, model: Model, asked: Sequence[tuple[Prompt, Draw]], rows: int) -> list[Reply]:
        decoder = decoder_of(model)
        is_end = np.asarray(decoder.is_end) | np.isin(
            np.arange(model.config.vocab_size), list(self._turn_ends)
        )
        decoder = decoder.replace(allowed=self._allowed, is_end=is_end)
        draws, sampler = [draw for _, draw in asked], Sampler(self.settings.temperature)
        for _ in write_draws(decoder, draws, sampler, self.max_tokens, self._shapes(decoder, rows)):
            pass
        return [Reply(prompt, draw, text_of(decoder, model.tokenizer, draw)) for prompt, draw in asked]

    def _shapes(self, decoder: Decoder, rows: int) -> Shapes:
        """The caches may take a quarter of each device."""
        target, length = current_target(), self._longest + self.max_tokens - 1
        shards = decoder.mesh.size if decoder.mesh else 1
        each = cache_bytes(dataclasses.replace(decoder.config, context=length), dict(decoder.parts))
        fitting = int(target.memory_each(shards) / 4 // (2 * each + 16 * decoder.config.vocab_size))
        slots = min(rows, shards * max(1, min(fitting, 256)))
        return Shapes(slots, -(-slots // self.group), length, max(1, self._longest - 1))

    def laid_out(self, replies: Sequence[Reply]) -> Arrays:
        """Lay the replies out as rows, with one blank row at the end for the index -1."""
        tokens, segments = np.zeros((2, len(replies) + 1, self._longest + self.max_tokens), np.int32)
        for row, reply in enumerate(replies):
            span = slice(self._longest - len(reply.prompt.ids), self._longest + len(reply.draw.ids))
            tokens[row, span], segments[row, span] = (*reply.prompt.ids, *reply.draw.ids), 1
        is_cut = np.array([not reply.draw.finished for reply in replies] + [False], np.float32)
        return {"tokens": tokens, "segments": segments, "_cut_off": is_cut}

    def reply_states(self, model: Network, batch: Batch) -> Float[Array, "rows reply width"]:
        """The vectors from which each place of the reply is predicted. The prompt needs no logits."""
        inputs = {name: batch[name][:, :-1] for name in ("tokens", "segments")}
        return model.states(inputs)[:, -self.max_tokens :]

    def policy_logits(self, model: Network, states: Array, size: int | None = None) -> Array:
        """As they are sampled from: at the temperature, and without the tokens that are never written."""
        logits = model.logits(states)[..., :size] / self.settings.temperature
        return logits if self._allowed is None else jnp.where(self._allowed[None, None, :size], logits, -1e30)

    def show(self, step: Step, replies: Sequence[Reply], notes: Sequence[str]) -> None:
        """Keep a few of the validation's replies, to different prompts."""
        if not step.is_training and step.number == 0:
            each = {str(r.prompt): shortened(r.text) + note for r, note in zip(replies, notes, strict=True)}
            self._shown = list(each.items())[:SHOWN]

    def validator(self, text: Any, rows: Rows, data: Data) -> Validator:
        return lambda model: Validated({}, self._shown)

    def closing_sample(self, model: Model, prompts: Sequence[tuple[str, str]]) -> str:
        return ""


def shortened(text: str) -> str:
    line = text.strip().replace("\n", "↵")
    return line if len(line) <= 160 else f"{line[:100]} … {line[-50:]}"
