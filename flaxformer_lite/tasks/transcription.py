"""From a recording to its text, with a Whisper that is trained already."""

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from flaxformer_lite.data import kinds
from flaxformer_lite.data.batches import Arrays, Blank, Indices, Rows
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.examples import Columns, Tokenized, next_tokens
from flaxformer_lite.data.media import in_threads
from flaxformer_lite.data.packing import Padded
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.sound import HOP, RATE, log_mel, recorded_samples, whole_recording
from flaxformer_lite.errors import UserError, argument, import_extra
from flaxformer_lite.inference.model import Model, decoder_of
from flaxformer_lite.inference.transcription import language_chances, transcribe
from flaxformer_lite.inference.whisper_opening import language_codes, opening_choices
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
)
from flaxformer_lite.tasks.settings import NO_SETTING
from flaxformer_lite.tasks.task import Task, tokenized
from flaxformer_lite.tasks.text_scores import speech_errors
from flaxformer_lite.tokenizing.tokenizer import GENERATION_FILE, Tokenizer

LISTENED = 16
"""The language is found from so many recordings, spread evenly over the training data."""


class _SpeechRows(Padded):
    """A transcript to a row. Its recording is read when the row is taken."""

    packed = False

    def __init__(self, store: Tokenized, dataset: Dataset, shape: RowShape) -> None:
        super().__init__(store, shape.length, shape.setting)
        self.recordings, self.config = list(dataset.media()), shape.config

    def take(self, indices: Indices, draws: Indices | None = None) -> Arrays:
        frames, bins = 2 * self.config.encoder_context, self.config.mel_bins or 0
        files = [self.recordings[n] for n in self.store.example[self.kept[indices]]]
        source = np.stack(in_threads(lambda file: log_mel(whole_recording(file), frames, bins), files))
        return {name: x for name, x in super().take(indices).items() if name != "segments"} | {
            "source": source
        }


@dataclasses.dataclass(frozen=True)
class Transcription(Task):
    name, reads, needs, predicts_tokens = "transcription", (kinds.SPEECH,), ("init",), False
    validated_metrics, validated_examples, lower_is_better = ("wer", "cer"), 100, ("loss", "wer", "cer")
    evaluation_options, next_command = (), "transcribe {} FILE"

    language: str | None = None
    """A code such as "fr". A run stores the one that it found."""
    load_model: Callable[[], Model] | None = dataclasses.field(default=None, metadata=NO_SETTING)

    def accepts(self, kind: kinds.Kind | None, model: Architecture) -> bool:
        return kind is kinds.SPEECH or bool(model.mel_bins and model.layers != 0)

    def check_model(self, config: ModelConfig, dataset: Dataset) -> None:
        if not (config.mel_bins and config.layers):
            raise UserError(
                f"{dataset.name} holds recordings, and this model hears none. Start from one that does, as "
                f"with {argument('init')} openai/whisper-tiny, or name the text's field with --columns "
                "(data.columns)."
            )
        if dataset.kind is not kinds.SPEECH:
            raise UserError(
                f"This model turns speech into text, and {dataset.name} holds {dataset.kind.name}. Give it a "
                "table with the columns file_name and transcription, beside the recordings."
            )
        import_extra("jiwer", "sound")

    def suggest(self, facts: Facts) -> Settings:
        if not (facts.start and facts.start.mel_bins):
            return {}
        # OpenAI advises a fortieth of each size's own rate, which falls about so with the width.
        rate = 1e-3 if facts.has_lora else 4e-5 * (384 / max(facts.width, 384)) ** 1.5
        settings: Settings = {"optimizer.learning_rate": rate}
        speech = [dataset for dataset in facts.data if dataset.kind is kinds.SPEECH]
        if "train.batch_tokens" not in facts.given:
            settings["train.batch_size"] = min(8, max(1, sum(x.count for x in speech) // 4)) if speech else 8
        for dataset in speech:
            _check_recordings(dataset, facts.start)
        if speech and not facts.given.get("train.language") and (tokenizer := facts.read_tokenizer()):
            settings["train.language"] = _own_language(tokenizer) or self._found_language(speech, tokenizer)
        return settings

    def _found_language(self, datasets: Sequence[Dataset], tokenizer: Tokenizer) -> str | None:
        if not (codes := language_codes(tokenizer.generation)) or self.load_model is None:
            return None
        files = [file for dataset in datasets for file in dataset.media()]
        chosen = [files[n] for n in np.unique(np.linspace(0, len(files) - 1, LISTENED).astype(int))]
        chances = language_chances(decoder_of(self.load_model()), tokenizer, chosen, list(codes))
        shares = chances.sum(axis=0) / max(len(chances), 1)
        (first, most), (second, share) = sorted(
            [*zip(codes.values(), shares, strict=True), ("", 0)], key=lambda each: -each[1]
        )[:2]
        if most < 0.5 or share > 0.25:
            raise UserError(
                f"The model is unsure of the language of {datasets[0].name}: {first} {most:.0%}, {second} "
                f"{share:.0%}. A run learns one language. Say which, as in train.language={first}."
            )
        return first

    def default_steps(self, epoch: Epoch) -> int:
        return min(max(math.ceil(2 * epoch.steps), 20), 1000)

    def method_lines(self) -> dict[str, str]:
        return {"Language": f"{self.language} (train.language sets it)"} if self.language else {}

    def prepare_tokenizer(self, tokenizer: Tokenizer, data: Data, datasets: Sequence[Dataset]) -> Tokenizer:
        """Keep the language with the model, and let it write every token that it is taught."""
        settings, opening = dict(tokenizer.generation), self._opening(tokenizer)
        if codes := language_codes(settings):
            settings.pop("forced_decoder_ids", None)
            settings |= {"language": codes[opening[0]], "task": "transcribe"}
        taught = {token for dataset in datasets for x in dataset for token in _text_ids(x.text, tokenizer)}
        if "suppress_tokens" in settings:
            settings["suppress_tokens"] = [x for x in settings["suppress_tokens"] if x not in taught]
        return tokenizer.with_files({GENERATION_FILE: json.dumps(settings).encode()})

    def _opening(self, tokenizer: Tokenizer) -> list[int]:
        try:
            choices = opening_choices(tokenizer.generation, self.language)
        except UserError as error:
            raise UserError(error.wording.replace(argument("language"), "train.language")) from error
        return [tokens[0] for tokens in choices]

    def rows(self, dataset: Dataset, shape: RowShape) -> Rows:
        _check_recordings(dataset, shape.config)
        tokenizer = shape.tokenizer
        opening = [tokenizer.start_id, *self._opening(tokenizer)]

        def example(spoken: kinds.Spoken) -> Columns:
            text = [*_text_ids(spoken.text, tokenizer), *tokenizer.end_ids[:1]]
            return next_tokens(opening + text, [False] * len(opening) + [True] * len(text))

        return _SpeechRows(tokenized(self, dataset, shape, example), dataset, shape)

    def blank_rows(self, shape: RowShape) -> Rows:
        sound = {"source": (2 * shape.config.encoder_context, shape.config.mel_bins)}
        return Blank(shape.length, dict.fromkeys(("tokens", "targets", "weights"), shape.length) | sound)

    def examples_in(self, row: Arrays) -> list[Arrays]:
        length = len(np.trim_zeros(row["weights"], "b"))
        return [{name: x if name == "source" else x[:length] for name, x in row.items()}]

    def predict(self, model: Model, examples: Examples) -> list[Prediction]:
        """Transcribe each recording just as `transcribe` does."""
        files = [example.recording for example in examples]
        outputs = transcribe(
            decoder_of(model), model.tokenizer, files, self.language, quiet=examples.is_validation
        )
        return [
            Prediction(file.name, text, output, speech_errors(output, text))
            for (file, text), output in zip(examples, outputs, strict=True)
        ]

    def aggregate(self, scores: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Divide all the errors by the length of all the transcripts, as jiwer does."""
        sums = {name: scores[f"_{name}"].sum(axis=0) for name in ("wer", "cer")}
        return {name: errors / max(length, 1) for name, (errors, length) in sums.items()}

    def breakdown(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        return {"samples": [(each.reference, each.output) for each in predictions[:2]]}

    def evaluate(self, model: Model, dataset: Dataset, shape: RowShape, options: Scoring) -> dict[str, Any]:
        """Check the recordings. A long one is transcribed whole, so it can be scored."""
        _lengths(dataset)
        opening, codes = self._opening(model.tokenizer), language_codes(model.tokenizer.generation)
        is_known = codes and (self.language or _own_language(model.tokenizer))
        return {"language": codes[opening[0]]} if is_known else {}


def _own_language(tokenizer: Tokenizer) -> str | None:
    codes, choices = language_codes(tokenizer.generation), opening_choices(tokenizer.generation, None)
    if not codes:
        return "en" if tokenizer.generation.get("is_multilingual") is False else None
    return codes.get(choices[0][0]) if len(choices[0]) == 1 else None


def _text_ids(text: str, tokenizer: Tokenizer) -> list[int]:
    """Encode a transcript as Whisper writes one: after a space, unless that would be a token alone."""
    ids = tokenizer.encode(f" {text}")
    return tokenizer.encode(text) if ids[:1] == tokenizer.encode(" ") else ids


def _lengths(dataset: Dataset) -> list[int]:
    """Decode every recording once, so that a damaged one is named before any work is done."""
    return dataset.remember("samples", lambda: in_threads(recorded_samples, dataset.media()))


def _check_recordings(dataset: Dataset, config: ModelConfig) -> None:
    lengths, most = np.array(_lengths(dataset)), 2 * config.encoder_context * HOP
    if len(long := np.flatnonzero(lengths > most)):
        first = next(itertools.islice(dataset.media(), long[0], None))
        more = f", as do {len(long) - 1:,} more in {dataset.name}" if len(long) > 1 else ""
        raise UserError(
            f"{first.name} lasts {lengths[long[0]] / RATE:.2f} seconds, which is over the {most / RATE:g} "
            f"that the model hears at once{more}. Cut it into shorter recordings, each with its own text."
        )
