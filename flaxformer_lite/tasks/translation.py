"""From a source to a target, with an encoder and a decoder."""

import itertools
import json
import math
import re
from collections.abc import Sequence
from typing import Any

from flaxformer_lite.data.batches import Blank, Rows
from flaxformer_lite.data.packing import Packed
from flaxformer_lite.data.pairs import Pair, Pairs
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.text import Text
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.inference.model import Model, decoder_of
from flaxformer_lite.inference.translation import Translator
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.tasks.data_task import (
    DataTask,
    RowShape,
    Scoring,
    Settings,
    Validated,
    Validator,
    target_bytes,
)
from flaxformer_lite.tokenizing.tokenizer import GENERATION_FILE, Tokenizer

BLEU_SENTENCES = 300


class Translation(DataTask):
    name, reads = "translation", (Pairs,)
    options = ("beam", "length_penalty", "prefix", "split_sentences", "exact", "tokenized", "bleu_tokenizer")
    next_command = "translate {} --input FILE"

    def accepts(self, text: Text | None, shape: Settings) -> bool:
        if text is not None and not isinstance(text, Pairs):
            return False
        sentences = text.form == "sentences" if text is not None else shape.get("data.source")
        return bool(shape.get("model.encoder_layers", sentences))

    def rows(self, text: Pairs, shape: RowShape) -> Rows:
        tokenizer = shape.tokenizer

        def encode(pair: Pair) -> list[tuple[list[int], list[bool]]]:
            source, target = tokenizer.source_ids(pair[0]), tokenizer.target_ids(pair[1])
            return [
                (source, [False] * len(source)),
                ([tokenizer.start_id, *target], [False] + [True] * len(target)),
            ]

        sequences = shape.sequences(text, "translations", encode, 2, source=True)
        rows = Packed(sequences, shape.length)
        rows.bytes = target_bytes(text, sequences, lambda pair: pair[1:])
        return rows

    def blank_rows(self, config: ModelConfig, length: int) -> Rows:
        return Blank(
            length,
            dict.fromkeys(("tokens", "targets", "weights", "segments", "source", "source_segments"), length),
        )

    def check(self, config: ModelConfig, text: Text) -> None:
        if config.mel_bins or not config.layers:
            super().check(config, text)
        if not config.encoder_layers:
            raise UserError("Translation needs an encoder, and this model has none. Try the task completion.")

    def fitted_defaults(self, given: Settings, fitted: Settings) -> Settings:
        layers = given.get("model.layers", max(3, fitted["model.layers"] - 2))
        shape = dict(
            layers=layers, encoder_layers=layers, context=256, tie_output=True, scale_embeddings=True
        )
        shape |= dict(ff_width=2 * (fitted | given)["model.width"], dropout=0.1)
        return {f"model.{name}": value for name, value in shape.items()} | {"train.label_smoothing": 0.1}

    def prepare_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        """A summarizer's least length belongs to the data that it was made for."""
        settings = dict(tokenizer.generation)
        return (
            tokenizer.with_files({GENERATION_FILE: json.dumps(settings).encode()})
            if settings.pop("min_length", 0)
            else tokenizer
        )

    def default_steps(self, steps_per_epoch: float, tokens: int, parameters: int) -> int:
        return max(math.ceil(min(max(1600, 6 * steps_per_epoch), 16 * steps_per_epoch)), 100)

    def validator(self, text: Pairs, rows: Rows, data: Data) -> Validator:
        pairs = text.remember("first pairs", lambda: list(itertools.islice(text, BLEU_SENTENCES)))
        sources, targets = zip(*pairs, strict=True)

        def validate(model: Model) -> Validated:
            outputs = [
                best[0][0]
                for best in Translator(
                    decoder_of(model), model.tokenizer, beam=1, length_penalty=1.0, quiet=True
                )(sources)
            ]
            bleu = translation_scores(outputs, targets, "none" if data.tokenized else None)["bleu"]
            return Validated({"valid_bleu": bleu}, list(zip(sources[:2], outputs, strict=False)))

        return validate

    def evaluate(self, model: Model, text: Pairs, scoring: Scoring) -> dict[str, Any]:
        if not (pairs := list(text)):
            raise UserError(f"{text.name} holds no pairs.")
        sources, targets = zip(*pairs, strict=True)
        tokenizer = scoring.bleu_tokenizer or ("none" if scoring.tokenized else None)
        translation_scores(
            targets[:1], targets[:1], tokenizer
        )  # A wrong name is refused before the long part.
        outputs = model.translate(
            sources, beam=scoring.beam, length_penalty=scoring.length_penalty, prefix=scoring.prefix,
            split_sentences=scoring.split_sentences, exact=scoring.exact,
        )  # fmt: skip
        return translation_scores(outputs, targets, tokenizer)

    def closing_sample(self, model: Model, prompts: Sequence[tuple[str, str]]) -> str:
        return ""  # Every validation has shown some.


def translation_scores(
    outputs: Sequence[str], references: Sequence[str], tokenizer: str | None = None
) -> dict[str, Any]:
    import sacrebleu

    if (tokenizer := tokenizer or suitable_tokenizer(references)) not in sacrebleu.BLEU.TOKENIZERS:
        raise UserError(
            f"{argument('bleu_tokenizer')} must be one of {', '.join(sacrebleu.BLEU.TOKENIZERS)}."
        )
    try:
        bleu = sacrebleu.BLEU(tokenize=tokenizer, force=True)
    except (RuntimeError, OSError, ImportError) as error:
        raise UserError(f"sacreBLEU cannot use {tokenizer}: {' '.join(str(error).split())}") from error
    score = bleu.corpus_score(outputs, [references]).score
    chrf = sacrebleu.CHRF().corpus_score(outputs, [references]).score
    return {"bleu": score, "chrf": chrf, "signature": str(bleu.get_signature())}


def suitable_tokenizer(references: Sequence[str]) -> str:
    """The usual one splits at spaces, so in a script without them a whole sentence would be one word."""
    text = "".join(references)
    letters, han = (len(re.findall(pattern, text)) for pattern in (r"[^\W\d]", "[\u3400-\u9fff]"))
    # Kana; Thai, Lao, Tibetan and Burmese; Khmer.
    others = len(re.findall("[\u3040-\u30ff\u0e00-\u109f\u1780-\u17ff]", text))
    return "13a" if han + others <= letters / 5 else "char" if others > han / 10 else "zh"
