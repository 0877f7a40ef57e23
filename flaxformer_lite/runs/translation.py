"""Translating many sentences: grouped by length into a few shapes, and put back in order."""

import math
import re
from collections.abc import Sequence

import numpy as np

from flaxformer_lite.decoding.beam import beam_search
from flaxformer_lite.decoding.decoder import Decoder, bucket, pad_rows
from flaxformer_lite.errors import UserError
from flaxformer_lite.text.tokenizers import Tokenizer

MAX_BEAM = 4096


def translate_all(
    decoder: Decoder,
    tokenizer: Tokenizer,
    sentences: Sequence[str],
    n_best: int = 1,
    beam: int = 1,
    length_penalty: float = 1.0,
    max_tokens: int | None = None,
) -> tuple[list[list[tuple[str, float]]], list[str]]:
    """Each sentence's (translation, score) list, and warnings about whatever was cut."""
    if not 1 <= n_best <= beam <= MAX_BEAM:
        raise UserError(
            f"The beam ({beam}) must be from 1 to {MAX_BEAM}, and n-best ({n_best}) from 1 to the beam."
        )
    if (max_tokens is not None and max_tokens < 1) or not math.isfinite(length_penalty):
        raise UserError("max-tokens must be at least 1, and the length penalty a finite number.")
    context, warnings, sources = decoder.config.context, [], {}
    for index, sentence in enumerate(sentences):
        if len(ids := tokenizer.source_ids(sentence.strip())) > context:
            warnings.append(
                f"Line {index + 1} has {len(ids)} tokens; only the first {context} are translated."
            )
            ids = ids[: context - 1] + ids[-1:]
        if sentence.strip():
            sources[index] = ids

    found: list[list[tuple[str, float]]] = [[("", 0.0)] for _ in sentences]
    widths = {index: bucket(len(ids), context, least=32) for index, ids in sources.items()}
    for width in sorted(set(widths.values())):
        chosen = [index for index in sources if widths[index] == width]
        rows = [sources[index] for index in chosen]
        limits = np.array([min(context, max_tokens or 2 * len(row) + 16) for row in rows], np.int32)
        result = beam_search(
            decoder, pad_rows(rows, width), tokenizer.start_id, limits, length_penalty,
            length=min(context, max_tokens or 2 * width + 16), beam=beam, n_best=n_best,
        )  # fmt: skip
        for index, tokens, scores in zip(chosen, result.tokens, result.scores.tolist(), strict=True):
            outputs = [(ids[ids >= 0], s) for ids, s in zip(tokens, scores, strict=True) if s > -math.inf]
            texts = [(_one_line(tokenizer.decode(ids)), score) for ids, score in outputs]
            found[index] = texts or [("", -math.inf)]
            if outputs and (best := outputs[0][0])[-1] not in tokenizer.end_ids:
                warnings.append(
                    f"Line {index + 1}'s translation was cut at {len(best)} tokens (--max-tokens)."
                )
    return found, warnings


def _one_line(text: str) -> str:
    return re.sub(r"[\r\n]+", " ", text).strip()
