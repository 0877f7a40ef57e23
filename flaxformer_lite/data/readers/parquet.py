"""Parquet, a few rows at a time."""

import itertools
from collections.abc import Iterator

from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.readers.record import Record, make_record
from flaxformer_lite.data.settings import Data
from flaxformer_lite.errors import UserError, import_extra


def read(file: TextFile, data: Data) -> Iterator[Record]:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    with file.opened() as raw:
        try:
            reader = parquet.ParquetFile(
                raw, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in reader.iter_batches(256))
            for number, row in enumerate(rows, 1):
                yield make_record("Row", number, file.name, row)
        except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"{file.name} is damaged, incomplete or not Parquet: {cause}") from error
