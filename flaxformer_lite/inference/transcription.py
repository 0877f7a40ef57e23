"""Speech to text: greedy decoding of one window of sound at a time."""

import itertools
import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from flaxformer_lite.data.sound import log_mel, sound_windows
from flaxformer_lite.decoding.beam import beam_search
from flaxformer_lite.decoding.decoder import Decoder
from flaxformer_lite.decoding.rules import Rules
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

WINDOWS_AT_ONCE = 4


def transcribe(
    decoder: Decoder, tokenizer: Tokenizer, paths: Sequence[Any], language: str | None
) -> list[str]:
    config, settings = decoder.config, tokenizer.generation
    for path in paths:
        if not isinstance(path, str | os.PathLike) or not os.path.exists(os.path.expanduser(path)):
            raise UserError(f"This model transcribes sound files, and there is no file {str(path)[:200]!r}.")
    vocabulary, frames = np.arange(config.vocab_size), 2 * config.encoder_context
    allowed = np.asarray(decoder.allowed) & ~np.isin(vocabulary, settings.get("suppress_tokens") or [])
    allowed &= vocabulary <= settings.get("no_timestamps_token_id", config.vocab_size)
    opening = [np.isin(vocabulary, choice) for choice in _opening(settings, language)]
    opening.append(allowed & ~np.isin(vocabulary, settings.get("begin_suppress_tokens") or []))
    decoder, rules, limit = decoder.replace(allowed=allowed), Rules(np.stack(opening)), config.context - 1

    texts: list[list[str]] = [[] for _ in paths]
    # On pure silence the model invents words.
    windows = (
        (n, samples)
        for n, path in enumerate(paths)
        for samples in sound_windows(path, frames)
        if samples.any()
    )
    while batch := list(itertools.islice(windows, WINDOWS_AT_ONCE)):
        mel = np.stack([log_mel(samples, frames, config.mel_bins or 0) for _, samples in batch])
        limits = np.full(len(batch), limit, np.int32)
        found = beam_search(
            decoder, (mel, None), tokenizer.start_id, limits, 0.0, length=limit, beam=1, rules=rules
        )
        for (number, _), tokens in zip(batch, found.tokens[:, 0], strict=True):
            texts[number].append(tokenizer.decode(tokens[tokens >= 0][len(opening) - 1 :]).strip())
            if tokens[-1] >= 0 and tokens[-1] not in tokenizer.end_ids:
                logger.warning(
                    f"Part of {paths[number]} was cut at {limit} tokens. The model may be repeating itself."
                )
    return [" ".join(filter(None, parts)) for parts in texts]


def _opening(settings: Any, language: str | None) -> list[list[int]]:
    """The choices for the tokens that say the language, the task, and that there are no timestamps."""
    languages = {name.strip("<|>"): token for name, token in (settings.get("lang_to_id") or {}).items()}
    if language is not None and (language := str(language).lower()) not in (languages or ["en"]):
        raise UserError(
            f"{argument('language')} must be one of this model's codes: {', '.join(languages or ['en'])}."
        )
    opening = [[languages[language]] if language else list(languages.values())] if languages else []
    opening += [[settings["task_to_id"]["transcribe"]]] if settings.get("task_to_id") else []
    return opening + ([[settings["no_timestamps_token_id"]]] if "no_timestamps_token_id" in settings else [])
