"""Keeping validation text out of a stream, where its repeats cannot be found beforehand."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence

from flaxformer_lite.data.settings import OVERLAP_HINT

logger = logging.getLogger(__name__)

PASSAGE = 500
"""Consecutive lines of this length in all count as a repeat of validation text."""


class Repeats:
    """This knows the documents and the passages of each source's validation text."""

    def __init__(self, sources: Iterable[Iterable[str]] = ()) -> None:
        self._documents, self._lines, self._passages = set[str](), set[str](), set[int]()
        self._parts, self._has_told = list[str](), False
        for documents in filter(None, (list(filter(None, source)) for source in sources)):
            self._documents.update(documents)
            for document in documents:
                self._lines.update(lines := document.splitlines())
                self._passages.update(key for _, key in _passages(lines))
            # Validation may begin or end in the middle of a long document.
            least = min(PASSAGE, sum(map(len, documents)) // 2)
            self._parts += [part for part in (documents[0], documents[-1]) if len(part) >= least]

    def removed_from(self, document: str) -> str:
        """Return what may be trained on of a document."""
        if (kept := self._without_repeats(document)) != document and not self._has_told:
            self._has_told = True
            logger.warning(
                f"The stream repeats validation text, which is left out of training. {OVERLAP_HINT}"
            )
        return kept

    def _without_repeats(self, document: str) -> str:
        if document in self._documents:
            return ""
        for part in self._parts:
            document = document.removeprefix(part).removesuffix(part)
        if not self._passages:
            return document
        repeated, start = set[int](), 0
        # Looking up single lines first is several times as fast as hashing every passage.
        for is_known, group in itertools.groupby(document.splitlines(), self._lines.__contains__):
            lines = list(group)
            if is_known and sum(map(len, lines)) + len(lines) >= PASSAGE:
                found = (numbers for numbers, key in _passages(lines) if key in self._passages)
                repeated.update(start + number for numbers in found for number in numbers)
            start += len(lines)
        if not repeated:
            return document
        return "".join(line for n, line in enumerate(document.splitlines(True)) if n not in repeated)


def _passages(lines: Sequence[str]) -> Iterator[tuple[range, int]]:
    """Yield the line numbers and the hash of the shortest passage that ends with each line."""
    first = size = 0
    for last, line in enumerate(lines):
        size += len(line) + 1
        while size - len(lines[first]) - 1 >= PASSAGE:
            size, first = size - len(lines[first]) - 1, first + 1
        if size >= PASSAGE:
            yield range(first, last + 1), hash(tuple(lines[first : last + 1]))
