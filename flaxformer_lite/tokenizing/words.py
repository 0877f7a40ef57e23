"""Finding the words of a text, and the token with which each begins, with any tokenizer."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import regex

from flaxformer_lite.tokenizing.tokenizer import Tokenizer

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Line_Break=Complex_Context}"
"""The scripts that put no spaces between words: Chinese, Japanese, Thai and its neighbours."""
_ALONE = rf"\p{{P}}$+<=>^`|~\p{{Emoji_Presentation}}{UNSPACED}"
_LETTERS = rf"[^\s\p{{Cc}}\p{{Cf}}{_ALONE}]+"
_WORD = regex.compile(rf"(?=[{_ALONE}])\X|{_LETTERS}(?:\p{{Cf}}+{_LETTERS})*")
"""These are BERT's words, except that each character of an unspaced script may begin one."""
_LONGEST_RUN = 100
"""Finding the words in a run of characters without a space takes quadratic time."""


class Word(NamedTuple):
    start: int
    end: int
    token: int
    """The index of its first token."""


class WordEncoder:
    """Encodes a text as if single spaces stood for its white space. Words that share a token become one.

    tokenizers 1.0 gives no offsets, so a token is taken to begin wherever the text before it, encoded alone,
    gives the tokens before it.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._encode: Callable[[str], list[int]] = functools.lru_cache(2**16)(tokenizer.encode)
        # Some tokenizers put a space before every text.
        self._space = " " if self._encode("1") + self._encode(" 2") == self._encode("1 2") else ""

    def __call__(self, text: str) -> tuple[list[int], list[Word]]:
        ids, words = list[int](), list[Word]()
        for run in _runs(text):
            begin = run[0][0]
            lead = self._space if ids and text[begin - 1].isspace() else ""
            tokens = self._encode(lead + text[begin : run[-1][1]])
            firsts = {0: 0}
            for number, (start, _) in enumerate(run[1:], 1):
                before = self._encode(lead + text[begin:start])
                if before == tokens[: len(before)] and len(before) < len(tokens):
                    firsts[len(before)] = number
            places = sorted(firsts.items(), key=lambda item: item[1])
            for (token, first), (_, stop) in zip(places, [*places[1:], (0, len(run))], strict=True):
                words += [Word(run[first][0], run[stop - 1][1], len(ids) + token)] if tokens else []
            ids += tokens
        return ids, words


def _runs(text: str) -> Iterator[list[tuple[int, int]]]:
    """Group the spans of the words that no white space parts."""
    run: list[tuple[int, int]] = []
    for word in _WORD.finditer(text):
        if run and (word.start() > run[-1][1] or word.end() - run[0][0] > _LONGEST_RUN):
            yield run
            run = []
        run.append(word.span())
    if run:
        yield run
