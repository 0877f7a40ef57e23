"""Streams as rows, without a model."""

import collections
import gzip
import itertools
import json
import os
import re
import threading
import time
import types

import fsspec
import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import flaxformer_lite as fl
from flaxformer_lite.data.mixture import Mixture
from flaxformer_lite.data.opening import Stream
from flaxformer_lite.data.streams import lanes, shard, sources
from flaxformer_lite.data.streams.rows import StreamError
from flaxformer_lite.data.survey import streaming
from flaxformer_lite.data.tokens import text_store, windows_of
from flaxformer_lite.runs import feeding
from flaxformer_lite.storage import remote
from flaxformer_lite.tokenizing.plain import ByteTokenizer, IdTokenizer
from tests.data.inputs import halves as split
from tests.data.inputs import opened
from tests.helpers import story
from tests.servers import documents, nginx_etag, web_server, write_shards

BYTES, LENGTH, OPENED = ByteTokenizer(), 16, []


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """So that a few kilobytes have many blocks and chunks."""
    monkeypatch.setattr(remote, "WAITS", (0.001,) * 6)
    monkeypatch.setattr(shard, "BLOCK", 2000)
    monkeypatch.setattr(shard, "PIECE", 300)
    monkeypatch.setattr(lanes, "CHUNK", 700)
    yield
    finish(*OPENED)
    OPENED.clear()


def stream(data, tokenizer=BYTES, **settings):
    OPENED.append(windows_of(split(data, **{"stream": True} | settings)[0], tokenizer, LENGTH, [256]))
    return OPENED[-1]


def batches(rows, steps, first=0, size=8, mine=slice(None), seed=0):
    each = (
        rows.training_batch(seed, step, size, np.arange(size)[mine]) for step in range(first, first + steps)
    )
    return np.array([np.c_[batch["tokens"][:, :1], batch["targets"]] for batch in each])


def finish(*streams):
    """Waits for what their lanes were reading ahead."""
    for rows in streams:
        threads = [lane._thread for lane in rows._lanes.values()]
        rows.close()
        for thread in threads:
            thread.shutdown()


def first_pass(source, lane):
    encode = lambda texts, _: np.array(texts, object)  # noqa: E731
    every = lanes.chunks(source, encode, 0, lane, (0, 0, 0))
    return [
        text for chunk in itertools.takewhile(lambda chunk: not chunk.epoch, every) for text in chunk.tokens
    ]


def jsonl(texts, end="\n"):
    return "".join(json.dumps({"id": 1, "Text": text}, ensure_ascii=False) + end for text in texts)


def as_parquet(texts):
    table, sink = pyarrow.table({"url": ["u"] * len(texts), "text": texts}), pyarrow.BufferOutputStream()
    parquet.write_table(table, sink, 7)
    return sink.getvalue().to_pybytes()


FORMS = {
    "jsonl": lambda texts: jsonl(texts).encode(),
    "crlf.jsonl": lambda texts: jsonl(texts, "\r\n").rstrip().encode("utf-8-sig"),
    "wide.jsonl": lambda texts: jsonl(texts).encode("utf-16"),
    "old.jsonl": lambda texts: jsonl(texts).encode("cp1252"),
    "jsonl.gz": lambda texts: gzip.compress(jsonl(texts).encode()),
    "json": lambda texts: json.dumps([{"text": text} for text in texts], indent=1).encode(),
    "parquet": as_parquet,
}


@pytest.mark.parametrize(("shards", "count"), [(1, 400), (3, 400), (24, 30)])
@pytest.mark.parametrize("form", FORMS)
def test_a_pass_has_every_document_once_and_validation_has_the_rest(tmp_path, form, shards, count):
    for number in range(shards):
        (tmp_path / f"{number}.{form}").write_bytes(FORMS[form](documents(number, count)))
    train, valid = split(tmp_path, stream=True)
    held = list(filter(None, valid.pieces()))
    read = [text for lane in range(train.documents.plan.lanes) for text in first_pass(train.documents, lane)]
    every = [text for number in range(shards) for text in documents(number, count)]
    assert held and sorted(read + held) == sorted(every)
    assert 0.6 < train.size / len("".join(every).encode()) < 1.5


@pytest.mark.parametrize("text", [story(lines=2000), story(lines=2000).replace("\n", " "), "日本語" * 5000])
def test_plain_text_is_cut_without_losing_a_character(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    train, valid = split(tmp_path / "a.txt", stream=True, overlap=True)
    read = [piece for lane in range(8) for piece in first_pass(train.documents, lane)] + list(
        filter(None, valid.pieces())
    )
    assert collections.Counter("".join("".join(read).split())) == collections.Counter("".join(text.split()))


def test_rows_spell_whole_documents_in_an_order_that_the_seed_decides(tmp_path):
    folder = write_shards(tmp_path, 32)
    one, again, other = (batches(stream(folder), 200, seed=seed) for seed in (0, 0, 1))
    assert (one == again).all() and (one != other).any()
    ids = one[:, 0, 1:].ravel()
    texts = [bytes(part[1:].tolist()).decode() for part in np.split(ids, np.flatnonzero(ids == 256))[1:-1]]
    places = [tuple(map(int, re.match(r"<(\d+)\.(\d+)", text).groups())) for text in texts]
    assert [documents(number)[index] for number, index in places] == texts
    assert len(set(places)) == len(places) > 30
    assert [index for _, index in places[:8]] != sorted(index for _, index in places[:8])


@pytest.mark.parametrize("size", [4, 12, 32])
def test_two_hosts_make_one_hosts_batches_from_their_own_shards(tmp_path, size):
    write_shards(tmp_path, 200)
    with web_server(tmp_path) as server:
        whole, halves, read = batches(rows := stream(f"{server.address}/*.jsonl"), 60, size=size), [], []
        finish(rows)
        for mine in (slice(size // 2), slice(size // 2, size)):
            rows = stream(f"{server.address}/{{000..199}}.jsonl")
            server.log.clear()
            halves.append(batches(rows, 60, size=size, mine=mine))
            finish(rows)
            read.append({name for name, *_ in server.log})
    assert (np.concatenate(halves, axis=1) == whole).all()
    assert size == 12 or not read[0] & read[1]


def test_the_first_batch_takes_as_many_requests_for_any_number_of_shards(tmp_path):
    write_shards(tmp_path, 300, count=60)
    asked = {}
    for last in (79, 299):
        with web_server(tmp_path) as server:
            server.fault = lambda _, name, names=asked.setdefault(last, set()): names.add(name)  # noqa: B008
            batches(stream(f"{server.address}/{{000..{last}}}.jsonl"), 1)
    assert max(map(len, asked.values())) <= streaming.MEASURED + 8 + 8


@pytest.mark.parametrize("form", ["jsonl", "jsonl.gz", "parquet"])
def test_it_resumes_exactly_without_the_shards_that_were_used(tmp_path, form):
    for number in range(56):
        (tmp_path / f"{number:02}.{form}").write_bytes(FORMS[form](documents(number, 30)))
    with web_server(tmp_path) as server:
        pattern = f"{server.address}/*.{form}"
        whole, rows = batches(unbroken := stream(pattern), 400), stream(pattern)
        text = b"|".join(map(bytes, batches(rows, 100).astype(np.uint8).reshape(-1, LENGTH + 1)))
        early = set(map(int, re.findall(rb"<(\d+)\.", text)))
        batches(rows, 200, first=100)
        position, resumed = json.loads(json.dumps(rows.position(2400))), stream(pattern)
        finish(unbroken, rows)
        server.log.clear()
        resumed.seek(position, 2400)
        assert (batches(resumed, 100, first=300) == whole[300:]).all()
    assert len(early) >= 8 and not early & {int(name[:2]) for name, *_ in server.log}


def test_a_mixture_goes_on_where_it_was_when_its_weights_change(tmp_path):
    folder = write_shards(tmp_path, 1, count=30)

    def mixed(weights):
        return Mixture([stream(folder), stream([{"text": "-" * 99}] * 50, overlap=True)], weights)

    def own(ids):
        return [row.tolist() for row in ids.reshape(-1, LENGTH + 1) if ord("-") not in row]

    before, after = mixed((1, 1)), mixed((1, 3))
    first = batches(before, 10)
    feeding.Feed(after, feeding.Feed(before, None, 0).positions(80), 80)
    assert own(first) + own(batches(after, 10, first=10)) == own(batches(stream(folder), 60, size=1))


@pytest.mark.parametrize("ranges", [True, False])
def test_dropped_connections_and_busy_servers_change_nothing(tmp_path, ranges):
    faults = collections.Counter()
    for number in range(3):  # The last is the largest, so a listing without sizes validates on the same.
        (tmp_path / f"{number}.jsonl").write_bytes(FORMS["jsonl"](documents(number, 300 + 100 * number)))

    def fault(method, name):
        faults[method, name] += 1
        return {1: 429, 2: "drop", 5: 503}.get(faults[method, name])

    expected = batches(stream(tmp_path), 50)
    with web_server(tmp_path) as server:
        server.fault, server.ranges = fault, ranges
        assert (batches(stream(f"{server.address}/*.jsonl"), 50) == expected).all()
    assert min(count for (method, name), count in faults.items() if method == "GET" and name) > 2


@pytest.mark.parametrize(
    ("fault", "message"), [(429, "again and again: status 429"), ("drop", "again"), (403, "denied")]
)
def test_a_shard_that_keeps_failing_is_named_without_its_signature(tmp_path, fault, message):
    with web_server(write_shards(tmp_path, 4)) as server:
        server.fault = lambda _, name: fault if name == "001.jsonl" else None
        with pytest.raises(fl.UserError, match=rf"/001\.jsonl.*{message}") as raised:
            batches(stream(f"{server.address}/{{000..003}}.jsonl?signature=secret"), 1)
    assert "secret" not in str(raised.value)


def test_a_closed_stream_stops_trying_again(tmp_path, monkeypatch):
    with web_server(write_shards(tmp_path, 4)) as server:
        rows, asked = stream(f"{server.address}/*.jsonl"), threading.Event()
        monkeypatch.setattr(remote, "WAITS", (60,))
        server.fault = lambda *_: asked.set() or 503
        coming = rows._lane(0, 0)._coming[0]
        assert asked.wait(60)
        rows.close()
        with pytest.raises(fl.UserError, match="no longer needed"):
            coming.result()


def test_a_shard_that_has_changed_is_noticed(tmp_path, caplog):
    def resumed(data, edit):
        batches(rows := stream(data), 3)
        position = rows.position(24)
        edit()
        (rows := stream(data)).seek(position, 24)
        batches(rows, 1, first=3)

    def swap(old, new):
        return lambda: (tmp_path / "001.jsonl").write_text(
            (tmp_path / "001.jsonl").read_text().replace(old, new)
        )

    with web_server(write_shards(tmp_path, 4)) as server:
        for data, edit in (
            (f"{server.address}/*.jsonl", swap("e", "E")),
            (tmp_path, swap("o", "oo")),
            (tmp_path, swap("a ", "A ")),
        ):
            write_shards(tmp_path, 4)
            with pytest.raises(fl.UserError, match=r"001\.jsonl has changed"):
                resumed(data, edit)
    caplog.clear()
    resumed(tmp_path, lambda: os.utime(tmp_path / "001.jsonl", (5, 5)))
    assert "001.jsonl, have been copied or written again" in caplog.text


@pytest.mark.parametrize("while_reading", [False, True])
def test_behind_nginx_a_touched_shard_gets_a_notice_and_a_changed_one_is_refused(
    tmp_path, monkeypatch, caplog, while_reading
):
    def go_on(edit):
        batches(rows := stream(f"{server.address}/*.jsonl"), 3)
        finish(rows)
        position, later = json.loads(json.dumps(rows.position(24))), path.stat().st_mtime + 9
        path.write_bytes(edit(path.read_bytes()))
        os.utime(path, (later, later))
        if not while_reading:
            (rows := stream(f"{server.address}/*.jsonl")).seek(position, 24)
        monkeypatch.setattr(sources, "RECHECK_SECONDS", 0 if while_reading else 60)
        return batches(rows, 3, first=3)

    path = write_shards(tmp_path, 2, count=30) / "000.jsonl"
    expected = batches(stream(tmp_path), 6)[3:]
    with web_server(tmp_path) as server:
        server.etag = nginx_etag
        assert (go_on(bytes) == expected).all() and re.search(r"000\.jsonl.* written again", caplog.text)
        with pytest.raises(fl.UserError, match=r"000\.jsonl has changed"):
            go_on(lambda content: content.replace(b"<0.29>", b"<0.99>"))  # In no chunk that a lane was in.


@pytest.mark.parametrize(
    "gzips",
    [
        lambda request: "gzip" in request.headers.get("Accept-Encoding", ""),
        lambda request: request.command == "GET",
        lambda request: True,
    ],
    ids=["if it may", "but lists sizes", "always"],
)
def test_a_server_that_gzips_and_ignores_ranges_is_read(tmp_path, monkeypatch, gzips):
    monkeypatch.setattr(remote, "HEAD", 3000)
    monkeypatch.setattr(remote, "WAITS", ())
    for number, count in enumerate((200, 200, 5)):
        (tmp_path / f"{number}.jsonl").write_bytes(FORMS["jsonl"](documents(number, count)))
    with web_server(tmp_path) as server:
        server.gzips, server.ranges = gzips, False
        far, near = stream(f"{server.address}/{{0..2}}.jsonl"), stream(tmp_path)
        assert far.count == near.count and (batches(far, 20) == batches(near, 20)).all()
        assert split(f"{server.address}/0.jsonl")[0].fingerprint == split(tmp_path / "0.jsonl")[0].fingerprint


@pytest.fixture
def hub(tmp_path, monkeypatch):
    write_shards(tmp_path / "sample", 4)
    with web_server(tmp_path) as server:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.HfFileSystem.cachable", False)
        monkeypatch.setitem(fsspec.config.conf, "hf", dict(endpoint=server.address, token=False))
        yield server
        finish(*OPENED)


def test_the_hub_gives_what_the_disk_does(hub, tmp_path, monkeypatch):
    (tmp_path / "sample/README.md").write_text("About")
    monkeypatch.setattr(sources, "RECHECK_SECONDS", 0)
    for name in ("sample", "sample/*.jsonl"):
        far, near = stream(f"hf://datasets/me/data/{name}"), stream(tmp_path / name)
        assert (batches(far, 9) == batches(near, 9)).all()


@pytest.mark.parametrize("name", ["data/sample", "data/sample/000.jsonl", "private/*.jsonl", "private/train"])
@pytest.mark.parametrize("streams", [None, True])
def test_a_gated_or_private_data_set_gives_a_hint_to_log_in(hub, name, streams):
    hub.fault, hub.refusal_headers = lambda *_: 401, dict(X_Error_Code="GatedRepo")
    with pytest.raises(fl.UserError, match="hf auth login"):
        split(f"hf://datasets/me/{name}", stream=streams)


def test_a_server_is_given_the_time_that_it_asks_for():
    for headers in ({"Retry-After": "250"}, {"RateLimit": '"api";r=0;t=250'}):
        (error := OSError()).response = types.SimpleNamespace(status_code=429, headers=headers)
        assert remote._diagnosis(error, "hf://datasets/me/data") == ("status 429", True, 250)


@pytest.mark.parametrize("header", [(20240520, 1, "<u2"), (20240801, 7, "<u4"), (None, None, "<u2")])
def test_shards_of_ids_are_read_as_they_are(tmp_path, header):
    magic, version, dtype = header
    for name, ids in dict(
        train_1=np.arange(4001), train_2=5000 + np.arange(4001), val_0=np.arange(9100, 10000)
    ).items():
        head = np.array([magic, version, len(ids), *[0] * 253], "<i4").tobytes() if magic else b""
        (tmp_path / f"web_{name}.bin").write_bytes(head + ids.astype(dtype).tobytes())
    (tmp_path / "prepare.py").write_text("print()")
    train, valid = split(tmp_path)
    assert text_store(valid, IdTokenizer(10_000)).tolist() == list(
        range(9100, 10000)
    ) and train.documents.plan.size in range(8002, 9100)
    ids = batches(windows_of(train, IdTokenizer(10_000), LENGTH, []), 60).reshape(-1, LENGTH + 1)
    assert (np.diff(ids) == 1).all() and len(np.unique(ids[:, 1:])) == ids[:, 1:].size and ids.max() < 9100
    with pytest.raises(fl.UserError, match=r"web_train_2\.bin: there is the token id"):
        batches(windows_of(train, IdTokenizer(4500), LENGTH, []), 1)
    (path := tmp_path / "web_train_2.bin").write_bytes(path.read_bytes()[:-1])
    with pytest.raises(fl.UserError, match=r"incomplete|16 bits"):
        split(path)


def test_an_endless_generator_is_streamed_and_a_short_one_is_read_whole(monkeypatch):
    monkeypatch.setattr("flaxformer_lite.data.readers.in_memory.LONG", 50_000)
    monkeypatch.setattr(streaming, "SAMPLE", 50_000)
    monkeypatch.setattr(streaming, "MAX_BYTES", 5000)

    def records(count=None):
        return ({"text": f"<{n}>"} for n in itertools.islice(itertools.count(), count))

    assert isinstance(split(records())[0], Stream) and not isinstance(split(records(50))[0], Stream)
    whole, rows = batches(stream(records(2000)), 150), stream(records(2000))  # Into a third pass.
    batches(rows, 100)
    (resumed := stream(records(2000))).seek(rows.position(800), 800)
    assert (batches(resumed, 50, first=100) == whole[100:]).all()
    monkeypatch.setattr(sources, "KEPT_BYTES", 12_000)
    with pytest.raises(StreamError, match="cannot start again"):
        batches(stream(records(2000)), 150)


def test_what_is_streamed_by_default(tmp_path, monkeypatch, caplog):
    folder = write_shards(tmp_path / "shards", 4)
    (folder / "test.jsonl").write_text('{"text": "unseen"}')
    for number in range(4):
        (folder / f"{number:03}.jsonl").rename(folder / f"train-{number}.jsonl")
    (tmp_path / "pairs.tsv").write_text("source\ttarget\n" + "un\tone\ndeux\ttwo\n" * 9)
    assert not isinstance(split(folder / "*.jsonl")[0], Stream)
    monkeypatch.setattr(streaming, "LARGE", 100)
    monkeypatch.setattr(streaming, "SMALL", 10)
    for data in (folder, folder / "*.jsonl"):
        (source,) = opened(data).plan.sources
        assert source.streaming and [file.split for file in source.files] == ["test", *["train"] * 4]
    assert not isinstance(split(folder, stream=False)[0], Stream)
    with web_server(tmp_path) as server:
        assert (
            split(f"{server.address}/pairs.tsv")[0].fingerprint
            == split(tmp_path / "pairs.tsv")[0].fingerprint
        )
        with pytest.raises(fl.UserError, match=r"for running text, and .*pairs\.tsv holds pairs"):
            split(f"{server.address}/pairs.tsv", stream=True)
        with pytest.raises(fl.UserError, match="No data file matches"):
            split(f"{server.address}/*.parquet")
        with pytest.raises(fl.UserError, match=r"gone\.txt: it is not there"):
            split(f"{server.address}/gone.txt")


def test_a_long_wait_is_logged_and_warned_of(monkeypatch, caplog):
    def slowly():
        for number in itertools.count():
            time.sleep(0.002 * (number > 2000))
            yield {"text": f"{number:99}"}

    monkeypatch.setattr("flaxformer_lite.data.readers.in_memory.LONG", 5000)
    monkeypatch.setattr(streaming, "SAMPLE", 5000)
    monkeypatch.setattr(streaming, "MAX_BYTES", 500)
    monkeypatch.setattr("flaxformer_lite.data.streams.rows.AT_ONCE", 5000)
    monkeypatch.setattr(feeding, "SECONDS_TO_JUDGE", 0)
    feed = feeding.Feed(rows := stream(slowly()), None, 0)
    for step in range(30):
        batches(rows, 1, first=step, size=512)
        feed.after_step()
    assert 0.2 < feed.take_row()["data_wait"] <= 1 and "waiting for data" in caplog.text
