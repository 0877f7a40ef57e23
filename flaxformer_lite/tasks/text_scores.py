"""Scores of a written text against its reference."""

import decimal
import functools
import json
import types
import unicodedata
from typing import Any, NamedTuple

import regex

from flaxformer_lite.errors import import_extra

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_WORD = regex.compile(
    rf"(?V1)[\p{{L}}\p{{N}}&&{_UNSPACED}]\p{{M}}*|(?:[\p{{L}}\p{{N}}--{_UNSPACED}]\p{{M}}*)+"
)
_CHARACTER = regex.compile(rf"{_UNSPACED}\p{{M}}*")
# A sign that is spoken, or that changes a word or a number, is no mere punctuation: 5%, it's, 3.5, -5.
_PUNCTUATION = regex.compile(r"(?!(?<=\w)'\w|(?<=\d)\p{P}\d|(?<!\w)[-.]\d|[%‰&#@§])\p{P}")
_FENCED = regex.compile(r"(?si)(`{3,}+|~{3,}+)[ \t]*+(?:json)?(.*)\1")


class _Json(NamedTuple):
    value: dict[str, Any] | list[Any]
    canonical: str
    """Its text with the keys sorted, and with letters in place of their escapes."""


def text_scores(output: str, reference: str) -> dict[str, float]:
    """Return `exact_match` and `rouge_l`, and `valid_json` if the reference is a JSON object or array."""
    output, reference = (
        unicodedata.normalize("NFC", text).strip().strip("\ufeff").strip() for text in (output, reference)
    )
    is_same, validity = output == reference, {}
    if wanted := _parsed(bare := _unfenced(reference)):
        output, reference = output if bare == reference else _unfenced(output), bare
        found = _parsed(output)
        validity = {"valid_json": float(found is not None and type(found.value) is type(wanted.value))}
        if found:
            is_same, output, reference = found.value == wanted.value, found.canonical, wanted.canonical
    rouge = _scorer().score(reference, output)["rougeL"].fmeasure if words(reference) else 0
    return {"exact_match": float(is_same), "rouge_l": float(is_same or rouge)} | validity


def speech_errors(output: str, reference: str) -> dict[str, Any]:
    """Return the word and character error rates, and under `_wer` and `_cer` the errors with the lengths.

    Case and punctuation do not count. All else does, so "7" for "seven" is an error.
    """
    jiwer, (said, heard) = import_extra("jiwer", "sound"), map(_as_spoken, (reference, output))
    split = [" ".join(_CHARACTER.sub(r" \g<0> ", text).split()) for text in (said, heard)]
    found = {"wer": jiwer.process_words(*split), "cer": jiwer.process_characters(said, heard)}
    counts = {
        name: (x.substitutions + x.deletions + x.insertions, x.hits + x.substitutions + x.deletions)
        for name, x in found.items()
    }
    rates = {name: errors / max(length, 1) for name, (errors, length) in counts.items()}
    return rates | {f"_{name}": pair for name, pair in counts.items()}


def _as_spoken(text: str) -> str:
    text = _PUNCTUATION.sub(" ", unicodedata.normalize("NFKC", text).lower().replace("’", "'"))
    return regex.sub(rf" (?={_UNSPACED})|(?<={_UNSPACED}) ", "", " ".join(text.split()))


def words(text: str) -> list[str]:
    """Split text as rouge-score does, but keep the letters beyond ASCII, which it drops.

    In a script without spaces, each letter with its combining marks is a word.
    """
    return _WORD.findall(text.lower())


@functools.cache
def _scorer() -> Any:
    from rouge_score import rouge_scorer  # Slow to import.

    return rouge_scorer.RougeScorer(["rougeL"], tokenizer=types.SimpleNamespace(tokenize=words))


def _unfenced(text: str) -> str:
    return found[2] if (found := _FENCED.fullmatch(text)) else text


def _parsed(text: str) -> _Json | None:
    """Parse a strict JSON object or array. Numbers are exact, and wrapped because in Python true equals 1."""

    def number(digits: str) -> tuple[decimal.Decimal]:
        return (decimal.Decimal(digits),)

    try:  # `int` refuses NaN and Infinity, which JSON does not have.
        value = json.loads(text, parse_int=number, parse_float=number, parse_constant=int)
        canonical = json.dumps(value, sort_keys=True, ensure_ascii=False, default=str)
    except (ValueError, RecursionError, decimal.InvalidOperation):
        return None
    return _Json(value, canonical) if isinstance(value, dict | list) else None
