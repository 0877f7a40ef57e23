"""Parquet, a few rows at a time."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import IO, Any

from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.plan import DataFile
from flaxformer_lite.data.readers.record import Record, make_record
from flaxformer_lite.errors import UserError, import_extra


def read(file: TextFile, entry: DataFile) -> Iterator[Record]:
    with file.opened() as raw:
        yield from _records(reader_of(raw, file.name), file.name, 1)


def reader_of(raw: IO[bytes], name: str) -> Any:
    with _naming(name):
        return import_extra("pyarrow.parquet", "parquet").ParquetFile(
            raw, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )


def read_group(reader: Any, name: str, group: int, first: int, field: str) -> Iterator[Record]:
    """Read the row group that begins with row `first`. Only the column that holds `field` is fetched."""
    columns = [c for c in reader.schema_arrow.names if f"{field}.".startswith(f"{c.strip().lower()}.")]
    return _records(reader, name, first, row_groups=[group], columns=columns or None)


def _records(reader: Any, name: str, first: int, **chosen: Any) -> Iterator[Record]:
    with _naming(name):
        batches = reader.iter_batches(256, use_threads=False, **chosen)
        for number, row in enumerate(itertools.chain.from_iterable(b.to_pylist() for b in batches), first):
            yield make_record("Row", number, name, row)


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    arrow = import_extra("pyarrow", "parquet")
    try:
        yield
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{name} is damaged, incomplete or not Parquet: {cause}") from error
