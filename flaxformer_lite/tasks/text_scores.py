"""Scores of a written text against its reference."""

import decimal
import functools
import json
import types
import unicodedata
from typing import Any

import regex

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_WORD = regex.compile(
    rf"(?V1)[\p{{L}}\p{{N}}&&{_UNSPACED}]\p{{M}}*|(?:[\p{{L}}\p{{N}}--{_UNSPACED}]\p{{M}}*)+"
)
_INVALID = object()


def text_scores(output: str, reference: str) -> dict[str, float]:
    """Return `exact_match` and `rouge_l`, and `valid_json` if the reference is a JSON object or array."""
    output, reference = (unicodedata.normalize("NFC", text).strip() for text in (output, reference))
    is_same = output == reference
    rouge = _scorer().score(reference, output)["rougeL"].fmeasure if words(reference) else is_same
    scores = {"exact_match": float(is_same), "rouge_l": float(rouge)}
    if isinstance(wanted := _json_value(reference), dict | list):
        found = _json_value(output)
        scores |= {"exact_match": float(found == wanted), "valid_json": float(found is not _INVALID)}
    return scores


def words(text: str) -> list[str]:
    """Split text as rouge-score does, but keep the letters beyond ASCII, which it drops.

    In a script without spaces, each character is a word.
    """
    return _WORD.findall(text.lower())


@functools.cache
def _scorer() -> Any:
    from rouge_score import rouge_scorer  # Slow to import.

    return rouge_scorer.RougeScorer(["rougeL"], tokenizer=types.SimpleNamespace(tokenize=words))


def _json_value(text: str) -> Any:
    """Parse strict JSON. Numbers are exact, and are wrapped because Python takes true to equal 1."""

    def number(digits: str) -> tuple[decimal.Decimal]:
        return (decimal.Decimal(digits),)

    try:  # `int` refuses NaN and Infinity, which JSON does not have.
        return json.loads(text, parse_int=number, parse_float=number, parse_constant=int)
    except (ValueError, RecursionError, decimal.InvalidOperation):
        return _INVALID
