"""From a source to a target, with an encoder and a decoder."""

import dataclasses
import functools
import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from flaxformer_lite.data import kinds
from flaxformer_lite.data.batches import Blank, Rows
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.examples import BYTES, CUT, Columns, next_tokens
from flaxformer_lite.data.settings import Data
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.inference.model import Model, decoder_of
from flaxformer_lite.inference.translation import Translator, are_sentences, reads_sentences, with_prefix
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.tasks.facts import (
    Architecture,
    Epoch,
    Examples,
    Facts,
    Prediction,
    RowShape,
    Scoring,
    Settings,
    of_model,
)
from flaxformer_lite.tasks.task import Task, check_has_decoder, laid_out
from flaxformer_lite.tasks.text_scores import text_scores
from flaxformer_lite.tokenizing.tokenizer import GENERATION_FILE, Tokenizer


@dataclasses.dataclass(frozen=True)
class Translation(Task):
    name, reads, layout = "translation", (*kinds.TWO_TEXTS, kinds.LABELS), "packed"
    validated_metrics, validated_examples, predicted_at_once = ("bleu",), 300, 256
    evaluation_options = (
        "beam", "length_penalty", "prefix", "split_sentences", "exact", "tokenized", "bleu_tokenizer",
        "max_tokens",
    )  # fmt: skip
    next_command = "translate {} --input FILE"

    def accepts(self, kind: kinds.Kind | None, model: Architecture) -> bool:
        has_encoder = kind is kinds.PAIRS if model.encoder_layers is None else model.encoder_layers > 0
        return has_encoder and kind in (None, *self.reads)

    def suggest(self, facts: Facts) -> Settings:
        if not facts.is_free:
            return super().suggest(facts)
        layers = facts.given.get("model.layers", max(3, facts.layers - 2))
        return {"train.label_smoothing": 0.1} | of_model(
            layers=layers, encoder_layers=layers, context=256, tie_output=True, scale_embeddings=True,
            ff_width=2 * facts.given.get("model.width", facts.width), dropout=0.1,
        )  # fmt: skip

    def default_steps(self, epoch: Epoch) -> int:
        if epoch.is_tuning:
            return super().default_steps(epoch)
        return max(math.ceil(min(max(1600, 6 * epoch.steps), 16 * epoch.steps)), 100)

    def check_model(self, config: ModelConfig, dataset: Dataset) -> None:
        check_has_decoder(config)
        if not config.encoder_layers:
            raise UserError("Translation needs an encoder, and this model has none. Try the task completion.")

    def prepare_tokenizer(self, tokenizer: Tokenizer, data: Data, datasets: Sequence[Dataset]) -> Tokenizer:
        """Keep the prefix with the model. A summarizer's least length belongs to its earlier data."""
        settings = {key: x for key, x in tokenizer.generation.items() if not (key == "min_length" and x)}
        settings |= {} if data.prefix is None else {"prefix": data.prefix}
        # Whether `translate` gives the model sentences or whole lines follows from its data.
        if pairs := [dataset for dataset in datasets if dataset.kind in self.reads]:
            splits = all(are_sentences(map(kinds.first_side, dataset)) for dataset in pairs)
            if splits != reads_sentences(tokenizer) or "min_length" in tokenizer.generation:
                settings["split_sentences"] = splits
        is_same = settings == tokenizer.generation
        return (
            tokenizer if is_same else tokenizer.with_files({GENERATION_FILE: json.dumps(settings).encode()})
        )

    def rows(self, dataset: Dataset, shape: RowShape) -> Rows:
        tokenizer, limit = shape.tokenizer, shape.length
        prefix = tokenizer.generation.get("prefix", "")

        def example(pair: tuple[Any, str]) -> Columns:
            source = tokenizer.source_ids(with_prefix(prefix, kinds.first_side(pair)))
            target, is_cut = [tokenizer.start_id, *tokenizer.target_ids(pair[1])], len(source) > limit
            read = {"source": source[: limit - 1] + source[-1:] if is_cut else source, CUT: is_cut}
            return read | next_tokens(target, [True] * len(target)) | {BYTES: len(pair[1].encode())}

        return laid_out(self, dataset, shape, example, limit)

    def blank_rows(self, shape: RowShape) -> Rows:
        names = ("tokens", "targets", "weights", "segments", "source", "source_segments")
        return Blank(shape.length, dict.fromkeys(names, shape.length))

    def predict(self, model: Model, examples: Examples) -> list[Prediction]:
        """Translate each source. In a run the search is greedy."""
        sources, options, is_quick = (
            list(map(kinds.first_side, examples)),
            examples.options,
            examples.is_validation,
        )
        translator = Translator(
            decoder_of(model), model.tokenizer, beam=1 if is_quick else options.beam,
            length_penalty=1.0 if is_quick else options.length_penalty, max_tokens=options.max_tokens,
            prefix=options.prefix, split_sentences=False if is_quick else options.split_sentences,
            exact=options.exact, truncate=True, quiet=is_quick,
        )  # fmt: skip
        outputs = [best[0][0] for best in translator(sources, examples.first + 1)]
        bleu, references = _bleu(examples.whole, options), [pair[1] for pair in examples]
        counts = (
            metric._extract_corpus_statistics(outputs, [references]) for metric in (bleu, _metrics()[1])
        )

        def prediction(source: str, reference: str, output: str, of_bleu: Any, of_chrf: Any) -> Prediction:
            scores = {"chrf": _metrics()[1]._compute_score_from_stats(of_chrf).score} | text_scores(
                output, reference
            )
            return Prediction(source, reference, output, scores | {"_bleu": of_bleu, "_chrf": of_chrf})

        return list(map(prediction, sources, references, outputs, *counts))

    def aggregate(self, scores: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Compute BLEU and chrF from the sums of their counts, as sacreBLEU's own bootstrap does."""
        corpus = {
            name: metric._compute_score_from_stats(scores[f"_{name}"].sum(axis=0).tolist()).score
            for name, metric in zip(("bleu", "chrf"), _metrics(), strict=True)
        }
        return corpus | dict(super().aggregate(scores)) | corpus

    def breakdown(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        return {"samples": list({each.input: each.output for each in predictions}.items())[:2]}

    def evaluate(self, model: Model, dataset: Dataset, shape: RowShape, options: Scoring) -> dict[str, Any]:
        (bleu := _bleu(dataset, options)).corpus_score([""], [[""]])  # Only then does it have a signature.
        return {"signature": str(bleu.get_signature())}


@functools.cache
def _metrics() -> tuple[Any, Any]:
    import sacrebleu

    return sacrebleu.BLEU(), sacrebleu.CHRF()


def _bleu(pairs: Iterable[tuple[Any, str]], options: Scoring) -> Any:
    """Return sacreBLEU's metric with the tokenizer that was asked for, or else one that suits the targets."""
    import sacrebleu

    tokenizer = options.bleu_tokenizer or ("none" if options.tokenized else None)
    tokenizer = tokenizer or suitable_tokenizer([pair[1] for pair in itertools.islice(pairs, 5000)])
    if tokenizer not in sacrebleu.BLEU.TOKENIZERS:
        raise UserError(
            f"{argument('bleu_tokenizer')} must be one of {', '.join(sacrebleu.BLEU.TOKENIZERS)}."
        )
    try:
        return sacrebleu.BLEU(tokenize=tokenizer, force=True)
    except (RuntimeError, OSError, ImportError) as error:
        raise UserError(f"sacreBLEU cannot use {tokenizer}: {' '.join(str(error).split())}") from error


def suitable_tokenizer(references: Sequence[str]) -> str:
    """Choose sacreBLEU's tokenizer for the references' script.

    The usual one splits at spaces, so in a script without them a whole sentence would be one word.
    """
    text = "".join(references)
    letters, han = (len(re.findall(pattern, text)) for pattern in (r"[^\W\d]", "[\u3400-\u9fff]"))
    # Kana; Thai, Lao, Tibetan and Burmese; Khmer.
    others = len(re.findall("[\u3040-\u30ff\u0e00-\u109f\u1780-\u17ff]", text))
    return "13a" if han + others <= letters / 5 else "char" if others > han / 10 else "zh"
