"""Scoring a model on files: loss for a language model, BLEU and chrF for a translator."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flaxformer_lite.decoding.decoder import bucket
from flaxformer_lite.errors import UserError
from flaxformer_lite.runs.dataset import make_rows, read_text
from flaxformer_lite.runs.model import Model
from flaxformer_lite.runs.recipe import Data, section
from flaxformer_lite.runs.request import Location, Locations, parse_overrides
from flaxformer_lite.runs.scoring import row_log_probs
from flaxformer_lite.text.corpus import Corpus
from flaxformer_lite.text.pairs import Pairs
from flaxformer_lite.text.store import text_store


def evaluate(
    model: Model,
    *,
    data: Locations | None = None,
    source: Location | None = None,
    target: Location | None = None,
    beam: int = 4,
    length_penalty: float = 1.0,
    tokenized: bool = False,
    columns: str | Sequence[str | int] | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """`loss` (nats per token), `perplexity`, `bits_per_byte` and `tokens`; for a translator `bleu`, `chrf`
    and `signature`.

    Every token is scored exactly once, in windows of the model's context that do not overlap; of
    prompts and completions, only the completions. `tokenized` text is scored as it stands, as papers do.
    """
    named = dict(train=data or (), source=source, target=target, columns=columns, encoding=encoding)
    text = read_text(section(Data, parse_overrides({"data": named})))
    if text is None:
        raise UserError("Give the text to score: --data, or --source and --target.")
    if model.config.encoder_layers:
        if not isinstance(text, Pairs) or not text.count:
            raise UserError("A translator is scored on pairs: give --source and --target.")
        sources, targets = zip(*text, strict=True)
        outputs = model.translate(sources, beam=beam, length_penalty=length_penalty)
        return translation_scores(outputs, targets, tokenized=tokenized)

    length = model.config.context
    if isinstance(text, Corpus):  # A short file needs no long window.
        length = bucket(len(text_store(text, model.tokenizer)), length)
    rows = make_rows(text, model.tokenizer, model.config, length)
    nats = -sum(float(part.sum(dtype=np.float64)) for part in row_log_probs(model._decoder, rows))
    loss = nats / rows.tokens
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "bits_per_byte": nats / math.log(2) / text.predicted_bytes,
        "tokens": rows.tokens,
    }


def translation_scores(
    outputs: Sequence[str], references: Sequence[str], *, tokenized: bool
) -> dict[str, Any]:
    import sacrebleu

    bleu = sacrebleu.BLEU(tokenize="none" if tokenized else "13a", force=True)
    score = bleu.corpus_score(outputs, [references]).score
    chrf = sacrebleu.CHRF().corpus_score(outputs, [references]).score
    return {"bleu": score, "chrf": chrf, "signature": str(bleu.get_signature())}
