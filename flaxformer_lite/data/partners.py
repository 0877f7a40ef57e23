"""Texts that belong together, such as a query and its passage, perhaps with a third that only seems to."""

from collections.abc import Sequence
from typing import Self

from flaxformer_lite.data.fields import named_columns
from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.readers import PLAIN, TABLE, Source, format_of, headings, with_header
from flaxformer_lite.data.readers.record import Record
from flaxformer_lite.data.readers.tables import column_headed
from flaxformer_lite.data.reading import Part, Reading
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.text import Examples, Text, key_of, name_of
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import Notices

logger = Notices(__name__)

_ROLES = (
    ("anchor", "query", "question", "sentence1", "sent0"),
    ("positive", "pos", "passage", "document", "answer", "context", "sentence2", "sent1"),
    ("negative", "neg", "hard_negative", "hard_neg"),
)


class Partners(Examples):
    """Each example is a text, its partner, and a hard negative that may be empty."""

    unit = "pair"

    def texts(self, example: Sequence[str]) -> Sequence[str]:
        return example

    def usable(self) -> Self:
        if empty := self.remember("empty", lambda: sum(not all(example[:2]) for example in self)):
            logger.warning(f"{self.name}: left out {empty:,} with an empty side.")
        return self.where("filled", lambda _, example: all(example[:2]))


class PartnerReader:
    """Other pairs are read as a translator's are."""

    def takes(self, sources: Sequence[Source], data: Data, like: Text | None) -> bool:
        return isinstance(like, Partners) if like else _part(sources[0], data) is not None

    def read(self, sources: Sequence[Source], data: Data) -> Partners:
        parts = [_part(source, data) for source in sources]
        if None in parts:
            raise UserError(f"{sources[parts.index(None)].name} has no fields such as anchor and positive.")
        key = key_of(sources, f"{data.reading} partners")
        reading = Reading([part for part in parts if part], data, key)
        return Partners(name_of(sources), sources, key, reading, reading=reading)


def _part(source: Source, data: Data) -> Part | None:
    if (form := format_of(source, data)) is PLAIN or len(data.columns or "..") < 2:
        return None
    if form is TABLE and not data.columns:
        assert isinstance(source, TextFile)
        if None in (headed := [column_headed(source, names) for names in _ROLES[:2]]):
            return None
        form = with_header(headed)
    if (first := next(form.read(source, data), None)) is None:
        return source, form, lambda record: ()
    if data.columns:
        names = named_columns(first, data)
        return source, form, lambda record: _example(record, names)
    found = [next((name for name in names if name in first.fields), "") for names in _ROLES[:2]]
    if "" in found:
        return None
    if labels := [
        name for name in first.fields if name.rpartition("_")[2] in (*headings.LABELS, *headings.SCORES)
    ]:
        raise UserError(
            f"{source.name} has the field {labels[0]!r}, and the task contrastive takes every pair as a "
            f"match. If all are, say --columns {','.join(found)} (data.columns). Otherwise keep only "
            "those that are."
        )
    return source, form, lambda record: _example(record, [*found, *filter(record.has, _ROLES[2])][:3])


def _example(record: Record, names: Sequence[str]) -> tuple[str, ...]:
    if listed := [name for name in names if isinstance(record.get(name), list | tuple)]:
        raise UserError(f"{record.place}: {listed[0]!r} is a list. Write a record for each of its texts.")
    texts = [record.text(name).strip() if record.has(name) else "" for name in names]
    return (*texts, "")[:3]
