"""Pairs of texts: a source and its translation, a prompt and its completion, or a text and its label."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Self

from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.text import Examples, key_of
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import Notices, remembered

logger = Notices(__name__)

Pair = tuple[str, str]
Form = Literal["sentences", "prompts", "instructions", "labels"]
"""Prompts are joined to their completions as they stand; the others lose the spaces around them."""


@dataclasses.dataclass(frozen=True)
class Pairs(Examples):
    """These are pairs of texts. In the form `labels`, the first side may itself be a pair."""

    form: Form = "sentences"
    unit = "pair"

    @property
    def is_labelled(self) -> bool:
        return self.form == "labels"

    def texts(self, example: tuple[Any, str]) -> Sequence[str]:
        return example if isinstance(example[0], str) else (*example[0], example[1])

    def labelled(self, spell: Callable[[str], str]) -> Self:
        """Treat the second side of each pair as a label."""
        return dataclasses.replace(
            self,
            key=f"{self.key} labels",
            read=lambda: ((text, spell(label)) for text, label in self),
            form="labels",
        )

    def _is_filled(self, example: tuple[Any, str]) -> bool:
        return all(map(str.strip, self.texts(example)))

    def usable(self) -> Self:
        def report() -> None:
            empty, broken = [], []
            for number, pair in enumerate(self, 1):
                empty += [] if self._is_filled(pair) else [number]
                broken += [number] if self.form == "sentences" and "\n" in pair[0] + pair[1] else []
            if broken:
                logger.warning(
                    f"{self.name}: {len(broken):,} with a line break inside (the first is pair {broken[0]}). "
                    "If that is not meant, look for a stray quote."
                )
            if empty:
                logger.warning(
                    f"{self.name}: left out {len(empty):,} with an empty side (the first is pair {empty[0]})."
                )

        self.remember("empty", report)
        return self.where("filled", lambda _, pair: self._is_filled(pair))


def parallel_files(source: TextFile, target: TextFile, reading: str = "") -> Pairs:
    """Line n of one file with line n of the other."""
    key = key_of((source, target), f"parallel {reading}")

    def count() -> int:
        (sources, all_sources), (targets, all_targets) = _line_counts(source), _line_counts(target)
        if sources != targets and all_sources != all_targets:
            raise UserError(
                f"{source.name} has {sources:,} lines and {target.name} has {targets:,}. "
                "They must have the same number, one sentence to a line."
            )
        source.check_unchanged()
        target.check_unchanged()
        return max(sources, targets)

    lines = remembered(key, count)

    def read() -> Iterator[Pair]:
        both = itertools.islice(zip(source.lines(), target.lines(), strict=False), lines)
        return ((left.strip(), right.strip()) for left, right in both)

    return Pairs(f"{source.name} and {target.name}", (source, target), key, read)


def _line_counts(file: TextFile) -> tuple[int, int]:
    """The lines up to the last one that is not blank, and all the lines."""
    filled = total = 0
    for total, line in enumerate(file.lines(), 1):
        filled = total if line.strip().strip("\x1a") else filled
    return filled, total
