"""Records become examples here, and every field that none of them took is accounted for."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from flaxformer_lite.data.readers import PLAIN, Format, Source
from flaxformer_lite.data.readers.record import Record
from flaxformer_lite.data.settings import Data
from flaxformer_lite.storage.cache import Notices, remembered

logger = Notices(__name__)

MAX_NAMES = 1000
"""Nested objects may have other keys in every record."""

Part = tuple[Source, Format, Callable[[Record], Any]]
"""A source, its reader, and what makes an example of each of its records."""


class Reading:
    """Each call is a pass over the examples."""

    def __init__(self, parts: Sequence[Part], data: Data, key: str, hint: str = "") -> None:
        self.parts, self.data, self.key, self.hint = parts, data, key, hint
        self._account: dict[str, Any] = {}

    def __call__(self) -> Iterator[Any]:
        used, unused, counts = dict[str, None](), dict[str, None](), []
        for source, form, example_of in self.parts:
            count = 0
            for record in form.read(source, self.data):
                yield example_of(record)
                count += 1
                for name in () if self._account or form is PLAIN else record.fields:
                    if name in record.used:
                        used[name] = None
                    elif name not in unused and len(unused) < MAX_NAMES and record.has(name):
                        unused[name] = None
            counts.append([source.name, count])
        self._account = self._account or dict(fields=list(used), unused_fields=list(unused), records=counts)

    @functools.cached_property
    def account(self) -> dict[str, Any]:
        """The `fields` used, the `unused_fields`, and each source's name with its number of `records`.

        A field that only some examples took is in both lists. Any whole pass settles this.
        """

        def settle() -> dict[str, Any]:
            collections.deque(() if self._account else self(), maxlen=0)
            for source, *_ in self.parts:
                source.check_unchanged()
            return self._account

        return remembered(f"account {self.key}", settle)

    def warn_of_unused(self, name: str) -> None:
        if unused := self.account["unused_fields"]:
            listed = [
                repr(field) + (" (in some records)" if field in self.account["fields"] else "")
                for field in unused
            ]
            more = f" and {len(listed) - 40:,} more" if len(listed) > 40 else ""
            logger.warning(
                f"{name}: these fields are not used: {', '.join(listed[:40])}{more}. {self.hint}".strip()
            )
