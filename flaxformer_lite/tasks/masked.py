"""Masked language modelling (Devlin et al. 2019): an encoder restores tokens that were hidden from it."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from pydantic import Field

from flaxformer_lite.data.batches import Arrays, Blank, Rows
from flaxformer_lite.data.corpus import Corpus
from flaxformer_lite.data.corruption import Corrupted
from flaxformer_lite.data.text import Text
from flaxformer_lite.data.tokens import windows_of
from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.model import Model
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.tasks.data_task import (
    DataTask,
    NoSettings,
    RowShape,
    Scoring,
    Settings,
    validation_means,
)
from flaxformer_lite.tasks.encoders import check_reads_text, encoder_shape
from flaxformer_lite.tokenizing.tokenizer import MASK, Tokenizer
from flaxformer_lite.training.loss import Batch, in_chunks, position_losses
from flaxformer_lite.training.network import Network


class MaskSettings(NoSettings, frozen=True):
    mask_rate: Annotated[float, Field(gt=0, lt=1)] = 0.15


class _MaskedRows(Corrupted):
    """These rows are masked as BERT's: 80% of the chosen tokens become the mask, 10% random, and 10% stay."""

    def __init__(self, text: Corpus, shape: RowShape, rate: float) -> None:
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


class Masked(DataTask):
    name, reads = "masked", (Corpus,)
    settings, loss_keys, predicts_tokens = MaskSettings(), ("loss", "label_smoothing"), False
    next_command = "unmask {} --input FILE"

    def accepts(self, text: Text | None, shape: Settings) -> bool:
        return isinstance(text, Corpus) and bool(shape.get("model.masked_head"))

    def check(self, config: ModelConfig, text: Text) -> None:
        check_reads_text(self.name, config)
        if not config.masked_head:
            raise UserError("The task masked needs a head for masked tokens (model.masked_head).")

    def special_tokens(self, tokenizer: Tokenizer) -> list[str]:
        return [MASK] * (tokenizer.mask_id is None)

    def rows(self, text: Corpus, shape: RowShape) -> Rows:
        if shape.tokenizer.mask_id is None:
            raise UserError("This model's tokenizer has no mask token.")
        return _MaskedRows(text, shape, self.settings.mask_rate)

    def blank_rows(self, config: ModelConfig, length: int) -> Rows:
        chosen = dict.fromkeys(
            ("places", "targets", "weights"), max(1, round(self.settings.mask_rate * length))
        )
        return Blank(length, dict(tokens=length, segments=length) | chosen)

    def loss(self, model: Network, batch: Batch) -> tuple[Array, dict[str, Array]]:
        """Cross-entropy at the chosen `places`. The others need no logits."""

        def losses(states: Array, targets: Array) -> tuple[Array, dict[str, Array]]:
            logits, settings = model.logits(states), model.settings
            descended, plain = position_losses(logits, targets, settings.label_smoothing, settings.token_loss)
            return descended, {"loss": plain, "accuracy": logits.argmax(axis=-1) == targets}

        states = jnp.take_along_axis(model.states(batch), batch["places"][..., None], axis=1)
        loss, metrics = in_chunks(losses, model.chunk(states), states, batch["targets"])
        return loss, metrics | {"tokens": batch["segments"] * batch["weights"].any(axis=1, keepdims=True)}

    def settings_from_data(
        self, texts: Sequence[Any], start: ModelConfig | None, given: Settings
    ) -> Settings:
        if start and (start.masked_head or start.layers):
            return {}
        head = dict(masked_head=True, output_bias=True, tie_output=True, labels=[])
        return {f"model.{name}": value for name, value in head.items()}

    def fitted_defaults(self, given: Settings, fitted: Settings) -> Settings:
        return encoder_shape(given, fitted)

    def default_steps(self, steps_per_epoch: float, tokens: int, parameters: int) -> int:
        # Each pass hides other tokens, so the text lasts longer than it does for a language model.
        return max(math.ceil(min(24, max(1, 20 * parameters / tokens)) * steps_per_epoch), 100)

    def evaluate(self, model: Model, text: Corpus, scoring: Scoring) -> dict[str, Any]:
        length = scoring.window or min(model.config.context, 512)
        return validation_means(self, model, self.rows(text, RowShape(model.tokenizer, model.config, length)))

    def closing_sample(self, model: Model, prompts: Sequence[tuple[str, str]]) -> str:
        return ""
