"""Small invented data sets, and reading them as a run does."""

import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from flaxformer_lite.data import kinds
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.survey.context import Wanted
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.recipes.run_data import new_data, read_dataset
from flaxformer_lite.recipes.schema import section

OPINIONS = (
    "Dull from start to finish.",
    "A warm and funny film.",
    "I left after an hour.",
    "I would watch it again.",
)
REVIEWS = [(f"{OPINIONS[i % 4]} ({i // 4})", i % 2) for i in range(24)]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def system(text):
    return {"role": "system", "content": text}


def save(path, records):
    """In the format that the name says. A table gets lists as pandas writes them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".csv", ".tsv"):
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t")
            writer.writerows([records[0], *(record.values() for record in records)])
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        lines = [record["text"] for record in records] if path.suffix == ".txt" else map(json.dumps, records)
        path.write_text("\n".join(lines), encoding="utf-8")
    return path


def draw(root, *folders):
    """Three different pictures in each folder."""
    for number, folder in enumerate(folders):
        (root / folder).mkdir(parents=True)
        for index in range(3):
            Image.new("RGB", (2, 2), (number, index, 0)).save(root / folder / f"{index}.png")
    return root


def _request(train, valid, settings):
    paths = {"data": train, "valid_data": valid}
    return make_request(
        {"data": settings}, files={k: str(x) if isinstance(x, Path) else x for k, x in paths.items()}
    )


def _wanted(needs_labels, fields):
    return Wanted([kinds.LABELS] if needs_labels else [], fields)


def whole(train, *, needs_labels=False, fields=(), **settings):
    return read_dataset(_request(train, None, settings), _wanted(needs_labels, fields))


def examples(path, **options):
    return list(whole(path, **options))


def opened(train, valid=None, *, needs_labels=False, fields=(), **settings):
    request = _request(train, valid, settings)
    return new_data(request, section(Data, request.settings), _wanted(needs_labels, fields))


def halves(train, valid=None, **options):
    return opened(train, valid, **options).splits[0]


def text_of(dataset):
    return "".join("|" if piece is None else piece for piece in dataset.pieces())
