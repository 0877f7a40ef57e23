"""Scores of a written text against its reference."""

import decimal
import functools
import json
import types
import unicodedata
from typing import Any, NamedTuple

import regex

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_WORD = regex.compile(
    rf"(?V1)[\p{{L}}\p{{N}}&&{_UNSPACED}]\p{{M}}*|(?:[\p{{L}}\p{{N}}--{_UNSPACED}]\p{{M}}*)+"
)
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
