"""Seeded properties: neither the format nor the place of records changes what a run makes of them."""

import csv
import json
import random
import re
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import flaxformer_lite as fl
from flaxformer_lite.data.opening import Stream
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.runs.plan import plan_training
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from tests.data.inputs import assistant, opened, user
from tests.helpers import FAMILY_SHAPES, random_params
from tests.servers import first_pass, web_server

SEEDS = range(2)
FORMATS = ("jsonl", "json", "csv", "tsv", "parquet")
AWKWARD = (
    '"', '""', '"so"', "'", "\t", "\n", "\n\n", "\r\n", "\r", ",", ", ", ";", "|", "\\", "\\n", " ", "\u2028",
    "\x0c", "\x85", "日本語", "Привет", "نعم", "🙂", "é",
    "12", "007", "-1.50", "1e5", "NA", "null", "#", "[]", "{",
)  # fmt: skip
WORDS = ("cat", "dog ", "The sea", " runs", "to ", "moon.")


def texts_from(chance):
    """Each seed has a few awkward values, as real files do, so that every guess about quoting is met."""
    pieces = [*chance.sample(AWKWARD, chance.choice((1, 2, 4, len(AWKWARD)))), *WORDS]
    return lambda: "".join(chance.sample([*chance.choices(pieces, k=3), f"w{chance.randrange(40)}"], 4))


KINDS = {
    "running text": lambda text, n: dict(text={5: "", 7: "42", 8: "\n"}.get(n, text())),
    "running text with a number": lambda text, n: dict(id=n, text=text() + text()),
    "completions": lambda text, n: dict(prompt=text(), completion=text()),
    "conversations": lambda text, n: dict(messages=[user(text()), assistant(text())] * (1 + n % 2)),
    "completions that are numbers": lambda text, n: dict(prompt=text(), completion=n * 37 - 99),
    "pairs with gaps": lambda text, n: dict(source=text(), target={3: "", 4: None}.get(n, text())),
    "pairs": lambda text, n: dict(source=text(), target=text()),
    "labels": lambda text, n: dict(text=text(), label=("yes", 'a "no"', "也许")[n % 3]),
    "numbered labels": lambda text, n: dict(text=text(), label=n % 3),
    "scores": lambda text, n: dict(sentence1=text(), sentence2=text(), score=n % 7 / 4),
    "preferences": lambda text, n: dict(prompt=text(), chosen=text(), rejected=text()),
    "prompts": lambda text, n: dict(prompt=text(), answer=(n, n / 4, -n)[n % 3] * 1.0),
    "prompts with texts": lambda text, n: dict(prompt=text(), answer=text()),
    "prompts alone": lambda text, n: dict(prompt=text()),
}


def write(path, records):
    """Tables are written as pandas and spreadsheets do, with lists as JSON."""
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(records), path, 7)
    elif path.suffix in (".csv", ".tsv"):
        rows = ([json.dumps(x) if isinstance(x, list) else x for x in each.values()] for each in records)
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t").writerows([records[0], *rows])
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=1))
    elif path.suffix == ".txt":
        path.write_bytes("".join(record["text"] for record in records).encode())
    else:
        path.write_bytes("".join(json.dumps(x, ensure_ascii=False) + "\n" for x in records).encode())
    return path


def records_of(kind, seed):
    text = texts_from(random.Random(f"{kind} {seed}"))
    return [KINDS[kind](text, number) for number in range(60)]


@pytest.fixture(scope="module")
def base(once):
    config = FAMILY_SHAPES["llama"]
    return once("bytes-model", lambda out: fl.Model(random_params(config), config, ByteTokenizer()).save(out))


def reward(completions, answer=None):
    return [0.0] * len(completions)


def outcome(kind, data, base, run):
    """What is decided about the data, all of its examples, and the rows of the first step."""
    settings, given = {"parallel.strategy": "single", "tokenizer.kind": "bytes"}, {}
    if kind.startswith(("prompts", "preferences")):
        settings = {"parallel.strategy": "single", "model.context": 256}
        given = dict(init=base) | (dict(reward=reward) if kind.startswith("prompts") else {})
    plan = plan_training(make_request(settings, files=dict(data=str(data)), **given), RunDirectory(run))
    (source,) = plan.spec.data.plan.sources
    (file,) = source.files
    found = plan.spec.recipe.settings() | dict(kind=source.kind, steps=plan.steps)
    found |= file.model_dump(include={"columns", "size", "held_out", "left_out", "unused_fields"})
    for name, dataset in zip(("train", "valid"), plan.spec.data.splits[0], strict=True):
        found[name] = list(filter(None, map("".join, dataset)) if source.kind == "running text" else dataset)
    found |= {f"batch {name}": np.asarray(x).tolist() for name, x in plan.batch(0, 0).items()}
    return found | {"data.train": None}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_format_and_place_gives_one_plan_and_the_same_tokens(tmp_path, base, kind, seed):
    paths = [write(tmp_path / f"data.{form}", records_of(kind, seed)) for form in FORMATS]
    expected = outcome(kind, paths[0], base, tmp_path / "run")
    with web_server(tmp_path) as server:
        far = f"{server.address}/{paths[(seed + list(KINDS).index(kind)) % len(paths)].name}"
        for data in (*paths[1:], far):
            found = outcome(kind, data, base, tmp_path / "run")
            for name, value in expected.items():
                assert found[name] == value, f"{name} of {data}"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["running text", "running text with a number"])
def test_every_format_and_place_streams_the_same_documents(tmp_path, monkeypatch, kind, seed):
    records, found = records_of(kind, seed), []
    with web_server(tmp_path) as server:
        for form in FORMATS:
            for data in (write(tmp_path / f"data.{form}", records), f"{server.address}/data.{form}"):
                ((train, valid),) = opened(data, stream=True, overlap=True).splits
                found.append((train.size, list(map("".join, valid)), sorted(first_pass(train))))
                assert found[-1] == found[0], data
    size, held, trained = found[0]
    every = [re.sub("\r+\n", "\n", record["text"]) for record in records if record["text"]]
    assert sorted(held + trained) == sorted(every) and size == len("".join(every).encode())


@pytest.mark.parametrize("form", ["csv", "tsv"])
def test_a_stream_reads_a_table_whose_sample_ends_within_a_cell(tmp_path, monkeypatch, caplog, form):
    records = [
        dict(id=n, text=f'Document {n},\nwith "lines",\nand\ttabs, too\nof its own') for n in range(90)
    ]
    for size in range(500, 560, 12):
        monkeypatch.setattr("flaxformer_lite.data.survey.streaming.SAMPLE", size)
        ((train, valid),) = opened(write(tmp_path / f"a.{form}", records), stream=True).splits
        assert sorted([*first_pass(train), *map("".join, valid)]) == sorted(x["text"] for x in records)
    assert "quote" not in caplog.text


@pytest.mark.parametrize("seed", range(36))
def test_no_validation_document_of_a_stream_is_trained_on(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("flaxformer_lite.data.streams.shard.BLOCK", 20_000)
    chance, form = random.Random(seed), (*FORMATS, "txt")[seed % 6]
    lines = 40 if form == "txt" else chance.choice((1, 3, 40))  # Plain text is known by passages.
    pool = [dict(text="".join(f"<{n}.{i}> {'la ' * 12}\n" for i in range(lines))) for n in range(60)]

    def shards(folder, names):
        records = []
        for name in names:
            is_copy = records and chance.random() < 0.3 and "valid" not in name
            count = 3 if "valid" in name else chance.choice((6, 25))
            records = records if is_copy else chance.choices(pool, k=count)
            write(tmp_path / folder / f"{name}.{form}", records)
        return str(tmp_path / folder)

    namings = (["a"], ["b", "a", "a copy"], ["train-0", "train-1", "validation"], list(map(str, range(21))))
    data, valid, settings = [shards("first", chance.choice(namings))], None, {}
    if chance.random() < 0.4:
        data, settings = [*data, shards("second", chance.choice(namings))], dict(weights=[1, 1])
    elif chance.random() < 0.3:
        valid = shards("other", ["valid"])
    if len(data) == 2 and seed % 4 == 0:  # One source is read whole.
        sizes = [sum(x.stat().st_size for x in Path(y).iterdir() if "valid" not in x.name) for y in data]
        monkeypatch.setattr("flaxformer_lite.data.survey.streaming.LARGE", max(sizes) - 0.5)
        monkeypatch.setattr("flaxformer_lite.data.survey.streaming.SMALL", 0)
    else:
        settings["stream"] = True
    splits = opened(data, valid, **settings).splits

    def all_of(dataset):
        return first_pass(dataset) if isinstance(dataset, Stream) else list(map("".join, dataset))

    trained, held = ([text for split in splits for text in all_of(split[side])] for side in (0, 1))
    # Of plain text, and of a document that the split cuts in two, passages of 500 characters count.
    whole, learnt = {record["text"] for record in pool}, "|".join(trained)
    passages = [x for text in held for x in re.findall(r"(?m)(?=^((?:.*\n){12}))", text)]
    assert trained and held and not [x for x in (*whole.intersection(held), *passages) if x in learnt]
