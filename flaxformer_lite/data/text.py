"""What is read from users' files, before it is tokenized."""

import abc
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from flaxformer_lite.data.readers import Source
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import remembered

MAX_VALIDATION_EXAMPLES = 1000


@dataclasses.dataclass(frozen=True)
class Text(abc.ABC):
    """It is read from its sources again on each pass, so that it need not fit in memory."""

    name: str
    sources: Sequence[Source]
    key: str
    """Differs whenever the content may. What a pass finds out is cached under it."""
    read: Callable[[], Iterator[Any]]

    @property
    def size(self) -> int:
        """In bytes of UTF-8."""
        return self.survey["size"]

    @property
    def fingerprint(self) -> str:
        """Depends on the text alone: not on names, formats, encodings or line endings."""
        return self.survey["fingerprint"]

    @functools.cached_property
    def survey(self) -> dict[str, Any]:
        return self.remember("survey", self._survey)

    def remember(self, what: str, compute: Callable[[], Any]) -> Any:
        def checked() -> Any:
            result = compute()
            self.check_unchanged()
            return result

        return remembered(f"{type(self).__name__} {self.key} {what}", checked)

    def check_unchanged(self) -> None:
        for source in self.sources:
            source.check_unchanged()

    def usable(self) -> Self:
        """Without what cannot be trained on."""
        return self

    @abc.abstractmethod
    def _survey(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def split(self) -> tuple[Self, Self]:
        """A part to train on, and a part to validate on."""

    @abc.abstractmethod
    def pieces(self) -> Iterator[str | None]:
        """Text for a tokenizer to learn from."""


class Examples(Text):
    """Items that are kept whole: pairs, conversations and the like."""

    unit = "example"

    def __iter__(self) -> Iterator[Any]:
        return self.read()

    @property
    def count(self) -> int:
        return self.survey["count"]

    @abc.abstractmethod
    def texts(self, example: Any) -> Sequence[str]: ...

    def pieces(self) -> Iterator[str]:
        return (text for example in self for text in self.texts(example))

    def where(self, name: str, keep: Callable[[int, Any], bool]) -> Self:
        """The examples for which `keep(index, example)` holds."""
        return dataclasses.replace(
            self,
            key=f"{self.key} {name}",
            read=lambda: (item for index, item in enumerate(self) if keep(index, item)),
        )

    def split(self) -> tuple[Self, Self]:
        """Hold out a tenth, or 1,000, from all over the file: files are often sorted."""
        if self.count < 2:
            raise UserError(
                f"{self.name} has one {self.unit}; at least two are needed, to hold one out for validation."
            )
        count = min(MAX_VALIDATION_EXAMPLES, max(1, self.count // 10))
        held = set(np.linspace(self.count - 1, 0, count, endpoint=False).round().astype(int).tolist())
        return self.where("training", lambda i, _: i not in held), self.where(
            "validation", lambda i, _: i in held
        )

    def _survey(self) -> dict[str, Any]:
        count, size, digest = 0, 0, hashlib.sha256()
        for example in self:
            count, size = count + 1, size + sum(len(text.encode()) for text in self.texts(example))
            digest.update(json.dumps(example, default=str).encode())
        if not count:
            raise UserError(f"{self.name} holds no {self.unit}s.")
        return dict(count=count, size=size, fingerprint=digest.hexdigest())


def key_of(sources: Sequence[Source], reading: str) -> str:
    return hashlib.sha256(ascii([reading, *((s.name, s.digest) for s in sources)]).encode()).hexdigest()
