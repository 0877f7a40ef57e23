"""T5's span corruption (Raffel et al. 2020): the decoder writes out the spans that the encoder's text lacks.

"Thank you <X> me to your party <Y> week" has the target "<X> for inviting <Y> last".
"""

import bisect
import dataclasses
import itertools
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from flaxformer_lite.data.batches import Arrays, Rows
from flaxformer_lite.data.corruption import Corrupted
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.tokens import marks_between, windows_of
from flaxformer_lite.errors import UserError
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.tasks.facts import Facts, RowShape, Settings
from flaxformer_lite.tasks.masked import Denoising
from flaxformer_lite.tasks.translation import Translation
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

SENTINELS = [f"<extra_id_{number}>" for number in range(100)]


class _SpanRows(Corrupted):
    def __init__(self, text: Dataset, shape: RowShape, settings: "Spans") -> None:
        tokenizer, self.settings = shape.tokenizer, settings
        named = map(tokenizer.token_named, SENTINELS)
        self.sentinels = list(itertools.takewhile(lambda token: token is not None, named))
        self.start, self.end = tokenizer.start_id, tokenizer.end_ids[:1]
        # The most tokens whose source and target both fit.
        room = (
            bisect.bisect_right(range(2, 2 * shape.length), shape.length, key=lambda n: max(self._lengths(n)))
            + 1
        )
        if room < 2:
            raise UserError(f"{shape.setting} leaves no room for a span and the text around it.")
        if (spans := self._counts(room)[1]) > len(self.sentinels):
            raise UserError(
                f"A row would have {spans:,} spans, and the tokenizer has {len(self.sentinels)} tokens like "
                f"{SENTINELS[0]} to stand for them. Lower {shape.setting}, or raise train.span_length."
            )
        super().__init__(windows_of(text, tokenizer, room, marks_between(tokenizer)), text.name)
        self.length, self.target_length = shape.length, max(self._lengths(n)[1] for n in range(2, room + 1))
        self.tokens = self.count * self.target_length

    def _counts(self, tokens: int) -> tuple[int, int]:
        """Count the tokens that are hidden, and their spans."""
        hidden = min(max(round(tokens * self.settings.mask_rate), 1), tokens - 1)
        return hidden, max(1, round(min(hidden, tokens - hidden) / self.settings.span_length))

    def _lengths(self, tokens: int) -> tuple[int, int]:
        hidden, spans = self._counts(tokens)
        return tokens - hidden + spans + len(self.end), hidden + spans + len(self.end)

    def corrupted(self, ids: np.ndarray, random: np.random.RandomState) -> Arrays:
        def split(total: int) -> np.ndarray:
            """Split a total into `spans` lengths of at least 1, each way as likely as any other."""
            return np.diff([0, *np.sort(random.permutation(total - 1)[: spans - 1] + 1), total])

        hidden, spans = self._counts(len(ids))
        lengths = (
            np.stack([split(len(ids) - hidden), split(hidden)], axis=1) if len(ids) > 1 else np.array([0, 1])
        )
        pieces, source, target = np.split(ids, np.cumsum(lengths)[:-1]), list[Any](), list[Any]()
        for sentinel, kept, dropped in zip(self.sentinels, pieces[::2], pieces[1::2], strict=False):
            source, target = [*source, *kept, sentinel], [*target, sentinel, *dropped]
        source, target = [*source, *self.end], [*target, *self.end]
        ones, shifted = np.ones(len(target)), [self.start, *target[:-1]]
        written = self.padded(self.target_length, tokens=shifted, targets=target, segments=ones, weights=ones)
        return written | self.padded(self.length, source=source, source_segments=np.ones(len(source)))


@dataclasses.dataclass(frozen=True)
class Spans(Denoising):
    span_length: Annotated[float, Field(ge=1)] = 3.0

    name = "spans"
    next_command = "train --init {} --source FILE --target FILE"

    def suggest(self, facts: Facts) -> Settings:
        """Suggest a translator's shape, since that is what it is to become."""
        length = min(facts.context, facts.given.get("model.context", 256))
        own = {"train.label_smoothing": 0.0, "train.sequence_length": length} if facts.is_free else {}
        return Translation().suggest(facts) | own

    def check_model(self, config: ModelConfig, dataset: Dataset) -> None:
        if config.mel_bins or config.patch_size or not (config.layers and config.encoder_layers):
            raise UserError("The task spans needs an encoder of text and a decoder, as T5 has.")

    def special_tokens(self, tokenizer: Tokenizer) -> list[str]:
        return SENTINELS if tokenizer.token_named(SENTINELS[0]) is None else []

    def rows(self, dataset: Dataset, shape: RowShape) -> Rows:
        return _SpanRows(dataset, shape, self)

    def blank_rows(self, shape: RowShape) -> Rows:
        return Translation().blank_rows(shape)
