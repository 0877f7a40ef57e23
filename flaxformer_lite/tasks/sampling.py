"""What the tasks share in which the model learns from replies that it has just written."""

import copy
import dataclasses
import functools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from pydantic import Field

from flaxformer_lite.data import kinds
from flaxformer_lite.data.batches import Arrays, Indices, Rows
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.packing import NothingFitsError
from flaxformer_lite.data.settings import Data
from flaxformer_lite.decoding.decoder import Decoder
from flaxformer_lite.decoding.generate import Draw, Shapes, write_draws
from flaxformer_lite.decoding.sampling import Sampler
from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.generation import text_of
from flaxformer_lite.inference.model import Model, decoder_of
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.tasks.facts import Epoch, Facts, RowShape, Settings, Step
from flaxformer_lite.tasks.replies import fitting_slots
from flaxformer_lite.tasks.settings import COLDEST, NO_SETTING, Temperature
from flaxformer_lite.tasks.task import Task
from flaxformer_lite.tasks.templated import Templated, variables_of
from flaxformer_lite.tokenizing import thoughts
from flaxformer_lite.tokenizing.dropped import dropped_from_prompt
from flaxformer_lite.tokenizing.tokenizer import Tokenizer, warn_of_loss
from flaxformer_lite.training.loss import Batch
from flaxformer_lite.training.network import Network

logger = logging.getLogger(__name__)

PROMPT = "_prompt"
"""This key of a batch holds the number of each row's prompt."""
LONGEST = 2048
SHOWN = 3


@dataclasses.dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]
    example: dict[str, Any]
    opened: str = ""
    """The tag that opens the model's reasoning, if the prompt ends with one."""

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

    def __init__(self, numbers: range, group: int, length: int) -> None:
        self.numbers, self.group, self.length, self.count = numbers, group, length, len(numbers) * group

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        numbers = (self.numbers.start + indices // self.group).astype(np.int32)
        return {PROMPT: numbers[:, None], "weights": np.ones((len(indices), 1), np.float32)}

    def draw(self, seed: int, places: Indices) -> Arrays:
        return Rows.draw(PromptRows(self.numbers, 1, self.length), seed, places // self.group)

    def for_validation(self) -> Rows:
        """Give each prompt one reply, or more where so few would say little."""
        rows = copy.copy(self)
        rows.group = min(self.group, -(-32 // len(self.numbers)))
        rows.count = len(self.numbers) * rows.group
        return rows


@dataclasses.dataclass(frozen=True)
class Prompts:
    """The prompts of all of a run's datasets, tokenized."""

    every: Sequence[Prompt]
    rows: Mapping[str, PromptRows]
    """The rows of each dataset, by its key."""
    width: int
    """The places that a row has for its prompt."""
    turn_ends: Sequence[int]
    """The tokens that end a reply, if any prompt goes through the chat template."""
    allowed: Bool[np.ndarray, " vocab"] | None

    @functools.cached_property
    def by_example(self) -> dict[str, Prompt]:
        """Find a prompt by the `repr` of its example."""
        return {repr(prompt.example): prompt for prompt in self.every}


@dataclasses.dataclass(frozen=True)
class Sampling(Templated):
    """A row holds its prompt, with padding before it, and then `max_tokens` places for the reply."""

    temperature: Temperature = 1.0
    max_tokens: Annotated[int, Field(ge=1, le=2**26)] | None = None
    chat: bool | None = None
    prompts: Prompts = dataclasses.field(default=Prompts((), {}, 1, (), None), metadata=NO_SETTING)

    reads, predicts_tokens, generates, evaluation_options = (kinds.PROMPTS,), False, True, ()
    next_command = 'generate {} --prompt "The"'

    @property
    def group(self) -> int:
        """Return the number of replies that each prompt gets in a step."""
        return 1

    @property
    def reply_length(self) -> int:
        return self.max_tokens or 256

    def check_model(self, config: ModelConfig, dataset: Dataset) -> None:
        if config.encoder_layers or not config.layers:
            raise UserError(f"The task {self.name} is for a language model, and this model has an encoder.")

    def suggest(self, facts: Facts) -> Settings:
        # With dropout, the model that learns would not be the one that wrote.
        given, settings = facts.given, Settings({"model.dropout": 0.0, "train.batch_size": 32})
        if any(given.get(key) for key in ("model.dropout", "model.attention_dropout")):
            logger.warning(
                "With dropout, the model that learns is not the one that wrote, which biases the gradient."
            )
        context = given.get("model.context", 512 if facts.is_free else facts.context)
        if facts.start:
            settings, context = settings | {"model.attention_dropout": 0.0}, min(context, LONGEST)
        length = given.get("train.sequence_length") or context
        settings |= {"train.sequence_length": length, "train.max_tokens": max(1, min(256, length // 2))}
        return (
            settings | self.suggest_variables(facts) | ({"model.context": context} if facts.is_free else {})
        )

    def default_steps(self, epoch: Epoch) -> int:
        return super().default_steps(epoch) if epoch.is_tuning else max(math.ceil(3 * epoch.steps), 200)

    def prepare_tokenizer(self, tokenizer: Tokenizer, data: Data, datasets: Sequence[Dataset]) -> Tokenizer:
        return self.configured_tokenizer(tokenizer)

    def prepared(self, datasets: Sequence[Dataset], shape: RowShape) -> Task:
        room = shape.length - self.reply_length + 1
        if not datasets:
            blank = Prompts([Prompt((0,) * max(1, room), {})], {}, max(1, room), (), None)
            return dataclasses.replace(self, prompts=blank)
        found = [self._tokenized(dataset, shape.tokenizer) for dataset in datasets]
        every = [prompt for prompts, _ in found for prompt in prompts if len(prompt.ids) <= room]
        length = max((len(prompt.ids) for prompt in every), default=1) + self.reply_length - 1
        length, rows, first = max(length, min(shape.length, -(-length // 8) * 8)), {}, 0
        for dataset, (prompts, _) in zip(datasets, found, strict=True):
            too_long = (
                f"too long for a reply of {self.reply_length:,} tokens (train.max_tokens) to fit within "
                f"{shape.length:,} ({shape.setting}); the longest has {max(len(p.ids) for p in prompts):,}"
            )
            if not (count := sum(len(prompt.ids) <= room for prompt in prompts)):
                raise NothingFitsError(f"Every prompt in {dataset.name} is {too_long}.")
            rows[dataset.key] = own = PromptRows(range(first, first := first + count), self.group, length)
            own.examples, own.left_out = len(prompts), len(prompts) - count
            if own.left_out:
                own.notes = (f"{dataset.name}: left out {own.left_out:,} prompt(s) that are {too_long}.",)
        ends = sorted({token for _, tokens in found for token in tokens})
        if self.variables and not ends:
            raise UserError(
                "These prompts are continued as they stand, so train.variables has no effect. Leave it out, "
                "or put them into the chat template with train.chat=true."
            )
        allowed, _ = shape.tokenizer.vocabulary_masks(shape.config.vocab_size)
        allowed = allowed | np.isin(np.arange(len(allowed)), ends)
        return dataclasses.replace(
            self, prompts=Prompts(every, rows, length - self.reply_length + 1, ends, allowed)
        )

    def rows(self, dataset: Dataset, shape: RowShape) -> PromptRows:
        return self.prompts.rows[dataset.key]

    def blank_rows(self, shape: RowShape) -> Rows:
        rows = PromptRows(range(1), self.group, self.prompts.width + self.reply_length - 1)
        rows.count, rows.is_finite = 2**26, False
        return rows

    def _tokenized(self, dataset: Dataset, tokenizer: Tokenizer) -> tuple[list[Prompt], set[int]]:
        """Tokenize the prompts. Also return the chat template's end tokens, if any went through it."""
        template, prompts, notes = None, [], dict[str, None]()
        for example in dataset:
            given = example["messages"] or example["prompt"]
            if not isinstance(given, str) and self.chat is False:
                raise UserError(f"{dataset.name} holds conversations, and train.chat=false is for texts.")
            if isinstance(given, str):
                if not (example["asks"] and tokenizer.chat_template() if self.chat is None else self.chat):
                    ids = (*tokenizer.prefix, *tokenizer.encode(given)) or (tokenizer.start_id,)
                    prompts.append(Prompt(ids, example, thoughts.opened_by(given)))
                    continue
                given = [{"role": "user", "content": given}]
            template = template or self.template(tokenizer)
            own = template.given(variables_of(example))
            messages, tools = own.prepared(given, example["tools"])
            text = own.write(messages, tools, reply=True)
            prompts.append(Prompt(tuple(own.encode(text)), example, thoughts.opened_by(text)))
            self.check_dropped(dropped := dropped_from_prompt(own, messages, tools))
            notes |= dict.fromkeys(dropped.phrases)
        for note in notes:
            logger.warning(f"{dataset.name}: {note}.")
        warn_of_loss(tokenizer, filter(None, dataset.pieces()))
        return prompts, set(template.ends if template else ())

    def method_lines(self) -> dict[str, str]:
        prompts = "go through the chat template" if self.prompts.turn_ends else "are continued as they stand"
        return {
            "Sampling": f"{self.group} for each prompt, of up to {self.reply_length:,} tokens, at "
            f"temperature {self.temperature:g}; prompts {prompts} (the setting train.chat overrules it)"
        }

    def replies(self, batch: Arrays, step: Step) -> tuple[list[Reply], Indices]:
        """Write whole groups of replies, and give each row's place among them, or -1 for padding."""
        group = self.group if step.is_training else 1
        rows, numbers, is_real = batch["rows"], batch[PROMPT][:, 0], batch["weights"].any(axis=1)
        # Hosts that share a group each write all of it, and draw the same.
        prompts = dict(zip((rows // group)[is_real].tolist(), numbers[is_real].tolist(), strict=True))
        seed = int(np.random.RandomState([step.seed, step.number, step.is_training]).randint(2**32))
        asked = [
            (
                prompt := self.prompts.every[number % len(self.prompts.every)],
                Draw(prompt.ids, seed, first * group + j),
            )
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
            np.arange(model.config.vocab_size), self.prompts.turn_ends
        )
        decoder = decoder.replace(allowed=self.prompts.allowed, is_end=is_end)
        draws, sampler = (
            [draw for _, draw in asked],
            Sampler(self.temperature if self.temperature >= COLDEST else None),
        )
        for _ in write_draws(decoder, draws, sampler, self.reply_length, self._shapes(decoder, rows)):
            pass
        return [Reply(prompt, draw, text_of(decoder, model.tokenizer, draw)) for prompt, draw in asked]

    def _shapes(self, decoder: Decoder, rows: int) -> Shapes:
        length = self.prompts.width + self.reply_length - 1
        slots = min(rows, fitting_slots(decoder, length))
        return Shapes(slots, -(-slots // self.group), length, max(1, self.prompts.width - 1))

    def laid_out(self, replies: Sequence[Reply]) -> Arrays:
        """Lay the replies out as rows, with one blank row at the end for the index -1."""
        tokens, segments = np.zeros((2, len(replies) + 1, self.prompts.width + self.reply_length), np.int32)
        for row, reply in enumerate(replies):
            span = slice(self.prompts.width - len(reply.prompt.ids), self.prompts.width + len(reply.draw.ids))
            tokens[row, span], segments[row, span] = (*reply.prompt.ids, *reply.draw.ids), 1
        is_cut = np.array([not reply.draw.finished for reply in replies] + [False], np.float32)
        return {"tokens": tokens, "segments": segments, "_cut_off": is_cut}

    def reply_states(self, model: Network, batch: Batch) -> Float[Array, "rows reply width"]:
        """Compute the vectors from which each place of the reply is predicted."""
        inputs = {name: batch[name][:, :-1] for name in ("tokens", "segments")}
        return model.states(inputs)[:, -self.reply_length :]

    def policy_logits(self, model: Network, states: Array, size: int | None = None) -> Array:
        """Compute logits as sampling does: at the temperature, and without tokens that are never written."""
        logits = model.logits(states)[..., :size] / self.temperature
        return (
            logits
            if self.prompts.allowed is None
            else jnp.where(self.prompts.allowed[None, None, :size], logits, -1e30)
        )

    def show(self, step: Step, replies: Sequence[Reply], notes: Sequence[str]) -> None:
        """Keep a few of the validation's replies, to different prompts."""
        if not step.is_training and step.number == 0:
            each = {str(r.prompt): shortened(r.text) + note for r, note in zip(replies, notes, strict=True)}
            step.samples.extend(list(each.items())[:SHOWN])


def shortened(text: str) -> str:
    line = text.strip().replace("\n", "↵")
    return line if len(line) <= 160 else f"{line[:100]} … {line[-50:]}"
