"""Speech to text, one window of sound at a time, with the checks that keep Whisper from inventing words."""

import dataclasses
import itertools
import logging
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import special

from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.sound import HOP, RATE, is_steady, log_mel, sound_windows
from flaxformer_lite.decoding.beam import beam_search
from flaxformer_lite.decoding.decoder import Decoder
from flaxformer_lite.decoding.rules import Rules
from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.whisper_opening import opening_choices
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

WINDOWS_AT_ONCE = 4
TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
"""A window whose greedy text repeats itself is sampled at each of these, until it does not."""
THRESHOLDS = {"no_speech_threshold": 0.6, "logprob_threshold": -1.0, "compression_ratio_threshold": 2.4}
"""These are OpenAI's defaults for Whisper. A model's generation settings may give others."""


@dataclasses.dataclass(frozen=True)
class _Window:
    file: int
    name: str
    mel: Float[np.ndarray, "frames bins"]


@dataclasses.dataclass(frozen=True)
class _Reading:
    first: int  # The language's token, in a model that has several.
    words: list[int]  # The tokens after the opening, with the end token.
    text: str
    log_prob: float  # Of `words`, and of `first` if the model chose that.
    chose_language: bool


def transcribe(
    decoder: Decoder, tokenizer: Tokenizer, paths: Sequence[Any], language: str | None, *, quiet: bool = False
) -> list[str]:
    """Transcribe each path or `TextFile`. If `quiet`, doubtful windows bring no warning."""
    for path in (path for path in paths if not isinstance(path, TextFile)):
        if not isinstance(path, str | os.PathLike) or not os.path.exists(os.path.expanduser(path)):
            raise UserError(f"This model transcribes sound files, and there is no file {str(path)[:200]!r}.")
    warn = logger.debug if quiet else logger.warning
    listener, windows = _Listener(decoder, tokenizer, language), _windows(decoder, paths)
    texts: list[list[str]] = [[] for _ in paths]
    spoken: dict[int, int] = {}  # A file's language is that of its first window with speech.
    while batch := list(itertools.islice(windows, WINDOWS_AT_ONCE)):
        known = {spoken.get(window.file) for window in batch}
        readings = listener.read(batch, known.pop() if len(known) == 1 else None)
        for window, reading in zip(batch, readings, strict=True):
            if listener.choices and spoken.get(window.file, reading.first) != reading.first:
                (reading,) = listener.read([window], spoken[window.file])
            if listener.hears_no_speech(window, reading):
                warn(f"The model hears no speech in {window.name}, so that is left out.")
                continue
            spoken[window.file] = reading.first
            texts[window.file].append(listener.without_repeats(window, reading, warn))
    return [" ".join(filter(None, parts)) for parts in texts]


def language_chances(
    decoder: Decoder, tokenizer: Tokenizer, paths: Sequence[Any], tokens: Sequence[int]
) -> Float[np.ndarray, "files languages"]:
    """Return the probability of each language's token, for the first window with sound of each file."""
    firsts = (window for path in paths for window in itertools.islice(_windows(decoder, [path]), 1))
    logits = [np.asarray(decoder.finite(_first_logits, x.mel, tokenizer.start_id), float) for x in firsts]
    return special.softmax(np.reshape(logits, (-1, decoder.config.vocab_size))[:, tokens], axis=1)


def _windows(decoder: Decoder, paths: Sequence[Any]) -> Iterator[_Window]:
    frames = 2 * decoder.config.encoder_context
    for file, path in enumerate(paths):
        end, name = 0.0, path.name if isinstance(path, TextFile) else path
        for samples in sound_windows(path, frames):
            start, end = end, end + len(samples) / RATE
            mel = log_mel(samples, frames, decoder.config.mel_bins or 0)
            # On silence, hiss or hum the model invents words, and is too sure of them to be caught later.
            # The first and last frames are left out of the test, because a sudden start or stop is a click.
            if samples.any() and not is_steady(mel[: len(samples) // HOP][2:-2]):
                yield _Window(file, f"{name} from {start:.1f} to {end:.1f} seconds", mel)


class _Listener:
    def __init__(self, decoder: Decoder, tokenizer: Tokenizer, language: str | None) -> None:
        self.tokenizer, self.settings = tokenizer, THRESHOLDS | dict(tokenizer.generation)
        self.choices = opening_choices(tokenizer.generation, language)
        self.vocabulary = np.arange(decoder.config.vocab_size)
        allowed = np.asarray(decoder.allowed) & ~np.isin(
            self.vocabulary, self.settings.get("suppress_tokens", [])
        )
        allowed &= self.vocabulary <= self.settings.get("no_timestamps_token_id", len(self.vocabulary))
        self.decoder = decoder.replace(allowed=allowed)

    def read(
        self, windows: Sequence[_Window], first: int | None, temperature: float | None = None
    ) -> list[_Reading]:
        """Greedily, unless there is a `temperature`. `first` is the language's token, if that is known."""
        choices = [[first], *self.choices[1:]] if self.choices and first is not None else self.choices
        opening = [np.isin(self.vocabulary, choice) for choice in choices]
        suppressed = np.isin(self.vocabulary, self.settings.get("begin_suppress_tokens", []))
        rules = Rules(
            np.stack([*opening, self.decoder.allowed & ~suppressed]),
            renormalizes=True,
            temperature=temperature,
        )
        limit, mel = self.decoder.config.context - 1, np.stack([window.mel for window in windows])
        found = self.decoder.finite(
            beam_search, (mel, None), self.tokenizer.start_id, np.full(len(mel), limit, np.int32), 0.0,
            length=limit, beam=1, rules=rules, checked=lambda found: found.scores,
        )  # fmt: skip
        readings, chose = [], bool(choices) and len(choices[0]) > 1
        for tokens, log_prob in zip(found.tokens[:, 0].tolist(), found.scores[:, 0].tolist(), strict=True):
            words = [token for token in tokens[len(opening) :] if token >= 0]
            readings.append(_Reading(tokens[0], words, self.tokenizer.decode(words).strip(), log_prob, chose))
        return readings

    def hears_no_speech(self, window: _Window, reading: _Reading) -> bool:
        """Say whether the model expected no speech here, and is also unsure of the words that it wrote."""
        least = self.settings["logprob_threshold"] * len(reading.words)
        if reading.log_prob > least or "no_timestamps_token_id" not in self.settings:
            return False  # Most windows stop here, which spares a second pass through the encoder.
        logits = self.decoder.finite(_first_logits, window.mel, self.tokenizer.start_id)
        log_prob = reading.log_prob
        if reading.chose_language:
            log_prob -= float(logits[reading.first] - jax.nn.logsumexp(logits[np.array(self.choices[0])]))
        no_speech = jax.nn.softmax(logits)[self.settings["no_timestamps_token_id"] - 1]
        return log_prob <= least and bool(no_speech > self.settings["no_speech_threshold"])

    def without_repeats(self, window: _Window, greedy: _Reading, warn: Callable[[str], None]) -> str:
        sampled = (self.read([window], greedy.first, temperature)[0] for temperature in TEMPERATURES)
        readings = itertools.chain([greedy], sampled)
        reading = next((each for each in readings if not self._repeats(each.text)), greedy)
        if self._repeats(reading.text):
            warn(f"The text of {window.name} repeats itself, and may be wrong.")
        elif reading is not greedy:
            warn(f"The text of {window.name} repeated itself, so it was written again by sampling.")
        if reading.words and reading.words[-1] not in self.tokenizer.end_ids:
            warn(f"The text of {window.name} was cut at {self.decoder.config.context - 1} tokens.")
        return reading.text

    def _repeats(self, text: str) -> bool:
        """Text that repeats itself compresses well."""
        ratio = len(text.encode()) / len(zlib.compress(text.encode()))
        return ratio > self.settings["compression_ratio_threshold"]


@jax.jit
def _first_logits(decoder: Decoder, mel: Float[Array, "frames bins"], start: Any) -> Float[Array, " vocab"]:
    source: Any = (mel[None], None)
    return decoder.advance(decoder.start(1, 1, source), jnp.full((1, 1), start, jnp.int32))[0][0]
