"""The built-in reward: 1 if a reply's final answer equals that of a field, as in GSM8K, and otherwise 0."""

import inspect
import keyword
import numbers
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from flaxformer_lite.errors import UserError
from flaxformer_lite.tasks.formulas import are_equal, require_math_verify
from flaxformer_lite.tokenizing.thoughts import split_thought

_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:(?:,\d{3})+|(?: \d{3})+)(?!\d)|\d+|(?<![\w.])(?=\.\d))"
    r"(?:/[1-9]\d*|(?:\.\d+)?(?:[eE][-+]?\d{1,3}(?!\d))?)"
)
_MARK = re.compile(r"(\\boxed\s*\{)|<answer>((?s:.*?))</answer>|####[ \t]*(.+)\s*\Z")
_LATEX = re.compile(r"\\[A-Za-z]|[\^√π]")
_ALGEBRA = re.compile(r"[+*=<>]|\d[a-z]\b|\b[a-z] ?[-/]|[-/] ?[a-z]\b|[(\[].*\d.*[)\]]")
_OPERAND = re.compile(
    r"(?:[\^{√]|(?<![\w</])[a-z] ?[<>≤≥]) ?\0|(?<!:)(?<!: )\0\}"
    r"|\0(?: ?(?:[\^√π]|\\[A-Za-z])|[a-fi-kn-rt-z]\b)"
)
"""This matches where the number at the NUL is part of a formula. A letter such as m or g is a unit."""
_TAKEN = ("prompts", "completions", "completion_ids")


def answer_field(name: str) -> str:
    """Return the field that `answer` or `answer=FIELD` reads."""
    kind, _, field = (word.strip() for word in name.partition("="))
    field = field or "answer"
    if kind != "answer" or not field.isidentifier() or keyword.iskeyword(field) or field in _TAKEN:
        raise UserError(
            f"There is no reward {name!r}. The built-in one is answer, or answer=FIELD with a field whose "
            "name could be a Python variable's. Your own is named module:function."
        )
    return field


def built_in_reward(name: str) -> Callable[..., list[bool | None]]:
    field = answer_field(name)

    def answer(completions: list[Any], **columns: list[Any]) -> list[bool | None]:
        texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
        return [is_right(text, expected) for text, expected in zip(texts, columns[field], strict=True)]

    # It takes this field alone, so that the others are reported as unused.
    named = [inspect.Parameter(word, inspect.Parameter.KEYWORD_ONLY) for word in ("completions", field)]
    answer.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
    return answer


def has_answer(expected: Any) -> bool:
    return isinstance(expected, str | numbers.Number) and _folded(str(expected)) not in ("", "nan")


def needs_math_verify(expected: Any) -> bool:
    """Say whether an expected answer is a formula, and neither a plain number nor text."""
    text = _plain(written := _expected(expected))
    if _NUMBER.fullmatch(text.removesuffix("%")):
        return False
    has_unit = re.search(r"\d[\\, ]*\\(?:text|mathrm)", written)
    is_algebra = (
        _ALGEBRA.search(text) and re.search(r"\d|[a-z]", text) and not re.search(r"[^\W\d_]{3}", text)
    )
    return bool(_LATEX.search(text) or has_unit or is_algebra)


def is_right(reply: str, expected: Any) -> bool | None:
    """Judge a reply's final answer, or return None if that takes Math-Verify and it is not installed.

    Reasoning is ignored. Either side may mark its answer with \\boxed{} or <answer>, or on its last line with
    ####. Otherwise a reply's answer is its last number, its last formula or its last lines.
    """
    right, reply = _expected(expected), split_thought(reply)[1].strip()
    said = _marked(reply)
    if needs_math_verify(expected):
        return _has_value(said or _last_formula(reply), right.strip("$"))
    if not _NUMBER.fullmatch(number := _plain(right).removesuffix("%")):
        lines = max(1, len(str(expected).strip().splitlines())) if _marked(str(expected)) is None else 1
        last = said or "\n".join(reply.splitlines()[-lines:])
        return _folded(right) in (_folded(last), _folded(re.sub(r"(?i).*answer(?: is:?|:)", "", last)))
    text = _plain(said.rpartition("=")[2] if said else reply)
    found = list(_NUMBER.finditer(text))
    if said and _LATEX.search(text):
        return _has_value(said, str(_value(number)))
    if not found or (said and len(found) > 1):  # A marked answer may not hedge between numbers.
        return False
    if _OPERAND.search(f"{text[: found[-1].start()][-8:]}\0{text[found[-1].end() :]}"):
        formula = said or _last_formula(reply)
        return bool(_LATEX.search(formula)) and _has_value(formula, str(_value(number)))
    return _value(found[-1][0]) == _value(number)


def _has_value(said: str, expected: str) -> bool | None:
    try:
        require_math_verify()
    except UserError:
        return None
    return bool(said) and are_equal(expected, said)


def _expected(expected: Any) -> str:
    return _marked(str(expected)) or str(expected).strip()


def _marked(text: str) -> str | None:
    """Return the last marked answer. A box may hold braces to any depth, and may stand in another mark."""
    if not (found := list(_MARK.finditer(text))):
        return None
    if not found[-1][1]:
        return _marked(inner := found[-1][2] or found[-1][3] or "") or inner.strip()
    rest, depth = text[found[-1].end() :], 1
    for brace in re.finditer(r"\\.|[{}]", rest):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return rest[: brace.start()].strip()
    return None


def _last_formula(reply: str) -> str:
    """Return what a reply last set as mathematics, or else what follows the last word of its last line."""
    line = re.sub(r"[\s.*]+\Z", "", reply)
    if found := re.search(r"(?s)(?:\$([^$]+)\$+|\\[(\[]((?:(?!\\[(\[]).)+)\\[)\]])[^\d$\\]*\Z", line):
        return found[1] or found[2]
    return re.split(r"(?<![\\\w{])[^\W\d_]{2,}[:,]?\s+(?=\S*[\d\\])", line.rpartition("\n")[2])[-1]


def _plain(text: str) -> str:
    """Remove what only styles a number or a text: fonts, spacing, emphasis and a full stop."""
    text = re.sub(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}", r"\1", text.replace("{,}", ","))
    text = re.sub(r"\\(?=[$% ])|\\[!,]", "", re.sub("[−–]", "-", text))
    text = re.sub(r"[^\S\n]+", " ", text).strip("* \n").rstrip(".* \n")
    return text.strip("$") if text.startswith("$") and text.endswith("$") else text


def _folded(text: str) -> str:
    text = " ".join(_plain(text).replace(",", ", ").split()).casefold()
    return re.sub(r"^\((\w)\)$", r"\1", text)  # A choice, as in (B).


def _value(number: str) -> Fraction:
    return Fraction(re.sub("[$, ]", "", number)[:1000].rstrip("./eE+-"))
