"""What is read from users' files, before it is tokenized."""

import abc
import collections
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from flaxformer_lite.data.labels import are_scores
from flaxformer_lite.data.readers import Source
from flaxformer_lite.data.reading import Reading
from flaxformer_lite.data.splits import hold_out
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import remembered


@dataclasses.dataclass(frozen=True)
class Text(abc.ABC):
    """This is a dataset. It is read from its sources again on each pass, so it need not fit in memory."""

    name: str
    sources: Sequence[Source]
    key: str
    """Differs whenever the content may. What a pass finds out is cached under it."""
    read: Callable[[], Iterator[Any]]
    _: dataclasses.KW_ONLY
    reading: Reading | None = None
    """How its records became examples, if it has records."""
    unused_files: Sequence[str] = ()

    @property
    def size(self) -> int:
        """The size is counted in bytes of UTF-8."""
        return self.survey["size"]

    @property
    def pieces_size(self) -> int:
        """The bytes that `pieces` gives."""
        return self.size

    @property
    def fingerprint(self) -> str:
        """Depends on the text alone: not on names, formats, encodings or line endings."""
        return self.survey["fingerprint"]

    @functools.cached_property
    def survey(self) -> dict[str, Any]:
        return self.remember("survey", self._survey)

    def understood(self) -> dict[str, Any]:
        """What was read and what was not, as JSON. Examples that were held out name their whole's files."""
        account = self.reading.account if self.reading else {}
        return dict(
            files=[source.name for source in self.sources],
            unused_files=list(self.unused_files),
            fields=list(account.get("fields", ())),
            unused_fields=list(account.get("unused_fields", ())),
        )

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
        """Leave out what cannot be trained on."""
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

    @property
    def is_labelled(self) -> bool:
        """Whether each example is an input and its label."""
        return False

    @property
    def label_counts(self) -> dict[str, int]:
        return self.survey["labels"]

    def understood(self) -> dict[str, Any]:
        counts = {"examples": self.count} | ({"labels": dict(self.label_counts)} if self.is_labelled else {})
        return super().understood() | counts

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
        if self.count < 2:
            raise UserError(
                f"{self.name} has one {self.unit}; at least two are needed, to hold one out for validation."
            )

        def held() -> list[int]:
            has_classes = self.is_labelled and not are_scores(self.label_counts)
            places = collections.defaultdict(list)
            for index, (_, label) in enumerate(self if has_classes else ()):
                places[label].append(index)
            return hold_out(list(places.values())) or hold_out([range(self.count)])

        return self.without(set(self.remember("held out", held)))

    def without(self, held: set[int]) -> tuple[Self, Self]:
        """The examples that are not at these indices, and those that are."""
        return (
            self.where("training", lambda index, _: index not in held),
            self.where("validation", lambda index, _: index in held),
        )

    def _survey(self) -> dict[str, Any]:
        count, size, digest, labels = 0, 0, hashlib.sha256(), collections.Counter[str]()
        for example in self:
            count, size = count + 1, size + sum(len(text.encode()) for text in self.texts(example))
            digest.update(json.dumps(example, default=str).encode())
            if self.is_labelled:
                labels[example[1]] += 1
        if not count:
            raise UserError(f"{self.name} holds no {self.unit}s.")
        return dict(
            count=count, size=size, fingerprint=digest.hexdigest(), labels=dict(sorted(labels.items()))
        )


def key_of(sources: Sequence[Source], reading: str) -> str:
    return hashlib.sha256(ascii([reading, *((s.name, s.digest) for s in sources)]).encode()).hexdigest()


def name_of(sources: Sequence[Source]) -> str:
    return sources[0].name + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")
