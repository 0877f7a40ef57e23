"""From a source to a target, with an encoder and a decoder."""

import dataclasses
import json
import math
import re
from collections.abc import Sequence
from typing import Any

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
    RowShape,
    Scoring,
    Settings,
    of_model,
)
from flaxformer_lite.tasks.task import Task, check_has_decoder, laid_out
from flaxformer_lite.tokenizing.tokenizer import GENERATION_FILE, Tokenizer


@dataclasses.dataclass(frozen=True)
class Translation(Task):
    name, reads, layout = "translation", (*kinds.TWO_TEXTS, kinds.LABELS), "packed"
    validated_metrics, validated_examples = ("bleu",), 300
    evaluation_options = (
        "beam", "length_penalty", "prefix", "split_sentences", "exact", "tokenized", "bleu_tokenizer",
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

    def metrics(self, model: Model, examples: Examples) -> dict[str, Any]:
        """Compute BLEU and chrF. In validation the search is greedy."""
        sources, targets = [kinds.first_side(pair) for pair in examples], [pair[1] for pair in examples]
        options, is_quick = examples.options, examples.is_validation
        tokenizer = options.bleu_tokenizer or ("none" if options.tokenized else None)
        translation_scores(
            targets[:1], targets[:1], tokenizer
        )  # A wrong name is refused before the long part.
        translator = Translator(
            decoder_of(model), model.tokenizer, beam=1 if is_quick else options.beam,
            length_penalty=1.0 if is_quick else options.length_penalty, prefix=options.prefix,
            split_sentences=False if is_quick else options.split_sentences, exact=options.exact,
            truncate=True, quiet=is_quick,
        )  # fmt: skip
        outputs = [best[0][0] for best in translator(sources)]
        samples = {"samples": list(dict(zip(sources, outputs, strict=True)).items())[:2]} if is_quick else {}
        return translation_scores(outputs, targets, tokenizer) | samples

    def evaluate(self, model: Model, dataset: Dataset, shape: RowShape, options: Scoring) -> dict[str, Any]:
        return self.metrics(model, Examples(dataset, None, options))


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
    """Choose sacreBLEU's tokenizer for the references' script.

    The usual one splits at spaces, so in a script without them a whole sentence would be one word.
    """
    text = "".join(references)
    letters, han = (len(re.findall(pattern, text)) for pattern in (r"[^\W\d]", "[\u3400-\u9fff]"))
    # Kana; Thai, Lao, Tibetan and Burmese; Khmer.
    others = len(re.findall("[\u3040-\u30ff\u0e00-\u109f\u1780-\u17ff]", text))
    return "13a" if han + others <= letters / 5 else "char" if others > han / 10 else "zh"
