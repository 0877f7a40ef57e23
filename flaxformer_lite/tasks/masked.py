"""Masked language modelling (Devlin et al. 2019): an encoder restores tokens that were hidden from it."""

import dataclasses
import math
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from pydantic import Field

from flaxformer_lite.data import kinds
from flaxformer_lite.data.batches import Arrays, Blank, Rows
from flaxformer_lite.data.corruption import Corrupted
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.tokens import windows_of
from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.model import Model
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.tasks.encoders import check_reads_text, new_encoder
from flaxformer_lite.tasks.facts import Architecture, Epoch, Facts, RowShape, Scoring, Settings, of_model
from flaxformer_lite.tasks.task import Task
from flaxformer_lite.tokenizing.tokenizer import MASK, Tokenizer
from flaxformer_lite.training.loss import Batch, in_chunks, position_losses
from flaxformer_lite.training.network import Network


class _MaskedRows(Corrupted):
    """These rows are masked as BERT's: 80% of the chosen tokens become the mask, 10% random, and 10% stay."""

    def __init__(self, text: Dataset, shape: RowShape, rate: float) -> None:
        tokenizer, self.length, self.rate = shape.tokenizer, shape.length, rate
        self.before, _, self.after = tokenizer.pair_marks
        if (room := shape.length - len(self.before) - len(self.after)) < 1:
            raise UserError(f"{shape.setting} leaves no room for text beside the special tokens.")
        super().__init__(windows_of(text, tokenizer, room, [*self.after, *self.before]), text.name)
        self.mask, self.most = tokenizer.mask_id or 0, max(1, round(rate * room))
        special = [self.mask, *self.before, *self.after, *tokenizer.unused_ids, *tokenizer.markers.values()]
        self.is_ordinary = ~np.isin(np.arange(tokenizer.size), special * (tokenizer.kind != "ids"))
        self.ordinary, self.tokens = (
            np.flatnonzero(self.is_ordinary),
            max(1, round(rate * self.windows.tokens)),
        )

    def corrupted(self, ids: np.ndarray, random: np.random.RandomState) -> Arrays:
        row = np.array([*self.before, *ids, *self.after], np.int32)
        candidates = np.flatnonzero(self.is_ordinary[row])
        places = np.sort(random.permutation(candidates)[: max(1, round(self.rate * len(candidates)))])
        targets, fate = row[places], random.random_sample(len(places))
        others = self.ordinary[random.randint(len(self.ordinary), size=len(places))]
        row[places] = np.where(fate < 0.8, self.mask, np.where(fate < 0.9, others, targets))
        inputs = self.padded(self.length, tokens=row, segments=np.ones_like(row))
        return inputs | self.padded(self.most, places=places, targets=targets, weights=np.ones(len(places)))


@dataclasses.dataclass(frozen=True)
class Denoising(Task):
    """What the tasks share that restore damaged running text."""

    mask_rate: Annotated[float, Field(gt=0, lt=1)] = 0.15

    reads, predicts_tokens = (kinds.TEXT, kinds.IDS), False

    def default_steps(self, epoch: Epoch) -> int:
        if epoch.is_tuning:
            return super().default_steps(epoch)
        # Each pass hides other tokens, so the text lasts longer than it does for a language model.
        return max(math.ceil(min(24, 20 * epoch.parameters / epoch.tokens) * epoch.steps), 100)

    def evaluate(self, model: Model, dataset: Dataset, shape: RowShape, options: Scoring) -> dict[str, Any]:
        shape = dataclasses.replace(shape, length=options.window or min(shape.length, 512))
        return super().evaluate(model, dataset, shape, options)


@dataclasses.dataclass(frozen=True)
class Masked(Denoising):
    name, loss_keys = "masked", ("loss", "label_smoothing")
    next_command = "unmask {} --input FILE"

    def accepts(self, kind: kinds.Kind | None, model: Architecture) -> bool:
        return kind in self.reads and bool(model.masked_head)

    def suggest(self, facts: Facts) -> Settings:
        needs_head = not (facts.start and (facts.start.masked_head or facts.start.layers))
        head = of_model(masked_head=True, output_bias=True, tie_output=True, labels=[]) if needs_head else {}
        head |= of_model(pooling="mean") if facts.start and facts.start.tags_tokens else {}
        return super().suggest(facts) | new_encoder(facts) | head

    def check_model(self, config: ModelConfig, dataset: Dataset) -> None:
        check_reads_text(self.name, config)
        if not config.masked_head:
            raise UserError("The task masked needs a head for masked tokens (model.masked_head).")

    def special_tokens(self, tokenizer: Tokenizer) -> list[str]:
        return [MASK] if tokenizer.mask_id is None else []

    def rows(self, dataset: Dataset, shape: RowShape) -> Rows:
        if shape.tokenizer.mask_id is None:
            raise UserError("This model's tokenizer has no mask token.")
        return _MaskedRows(dataset, shape, self.mask_rate)

    def blank_rows(self, shape: RowShape) -> Rows:
        chosen = dict.fromkeys(("places", "targets", "weights"), max(1, round(self.mask_rate * shape.length)))
        return Blank(shape.length, dict(tokens=shape.length, segments=shape.length) | chosen)

    def loss(self, model: Network, batch: Batch) -> tuple[Array, dict[str, Array]]:
        """Cross-entropy at the chosen `places`. The others need no logits."""

        def losses(states: Array, targets: Array) -> tuple[Array, dict[str, Array]]:
            logits, settings = model.logits(states), model.settings
            descended, plain = position_losses(logits, targets, settings.label_smoothing, settings.token_loss)
            return descended, {"loss": plain, "accuracy": logits.argmax(axis=-1) == targets}

        states = jnp.take_along_axis(model.states(batch), batch["places"][..., None], axis=1)
        loss, metrics = in_chunks(losses, model.chunk(states), states, batch["targets"])
        return loss, metrics | {"tokens": batch["segments"] * batch["weights"].any(axis=1, keepdims=True)}
