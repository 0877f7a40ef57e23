"""What the survey decides about a stream, with blocks and samples of their real sizes."""

import json
import random
import shutil

import pyarrow
import pytest
from pyarrow import parquet

import flaxformer_lite as fl
from flaxformer_lite.data.locations import by_key, list_files
from flaxformer_lite.data.opening import open_splits
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.survey.context import Wanted
from flaxformer_lite.data.survey.resuming import stored_plan
from flaxformer_lite.storage import remote
from tests.data.inputs import halves, opened
from tests.helpers import story
from tests.servers import first_pass, web_server, write_shards


def texts(dataset):
    return list(map("".join, dataset))


def decisions(plan):
    (source,) = plan.sources
    return source.streaming, [file.replace(key="", name="") for file in source.files]


@pytest.mark.parametrize("stream", [None, True])
def test_uneven_shards_get_one_plan_wherever_they_lie(tmp_path, stream):
    (folder := tmp_path / "shards").mkdir()
    for number, count in enumerate((1200, 1200, 16)):
        lines = (json.dumps({"text": f"{number}.{n} {story(n % 9, 36)}"}) + "\n" for n in range(count))
        (folder / f"{number}.jsonl").write_text("".join(lines))
    near = opened(folder, stream=stream)
    with web_server(folder) as server:
        for pattern in ("*", "{0..2}"):
            far = opened(f"{server.address}/{pattern}.jsonl", stream=stream)
            assert decisions(far.plan) == decisions(near.plan) and far.fingerprints == near.fingerprints
    size = sum(len(json.loads(line)["text"].encode()) for path in folder.iterdir() for line in path.open())
    assert near.training[0].size == pytest.approx(size, rel=0.11)
    moved = shutil.move(folder, tmp_path / "moved")
    for paths in ([moved], [moved / "*.jsonl"], sorted(moved.iterdir())) if stream else ():
        listing = list_files(data := Data(train=tuple(map(str, paths)), stream=True), {})
        plan = stored_plan(far.plan, data, listing, Wanted())
        assert decisions(plan) == decisions(near.plan)
        assert open_splits(plan, by_key(listing))[0][1].fingerprint == near.fingerprints["validation"]


@pytest.mark.parametrize("stream", [None, True])
@pytest.mark.parametrize("sizes", [(10_000, 60_000), (2_800_000,)])
def test_at_most_a_tenth_of_small_or_chinese_remote_text_is_held_out(tmp_path, sizes, stream):
    chance, letters = random.Random(0), "的一是不了人我在有他这中大来上国" if len(sizes) == 1 else "abcdefg  "
    for number, size in enumerate(sizes):
        lines = (
            "".join(chance.choices(letters, k=33)) for _ in range(size // (33 * len(letters[0].encode()) + 1))
        )
        (tmp_path / f"{number}.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    with web_server(tmp_path) as server:
        valid = halves(f"{server.address}/*.txt", stream=stream)[1]
    assert 0.05 * sum(sizes) < valid.size <= 0.1 * sum(sizes) + 2  # A character is not cut in two.
    assert set("".join(texts(valid))) == {*letters, "\n"}


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_five_megabytes_of_lines_are_the_same_text(tmp_path, end):
    lines = [f"{number:06} {'é' * (number % 90)}\n" for number in range(52_000)]
    (tmp_path / "a.txt").write_text("".join(lines), encoding="utf-8", newline=end)
    train, valid = halves(tmp_path / "a.txt", stream=True)
    assert "".join(sorted(first_pass(train) + texts(valid))) == "".join(lines)


@pytest.mark.parametrize(("stream", "count"), [(None, 3), (True, 3), (True, 100)])
def test_an_empty_shard_gets_one_notice(tmp_path, caplog, stream, count):
    (write_shards(tmp_path, count) / "001.jsonl").write_text("")
    with web_server(tmp_path) as server:
        for data in (tmp_path, f"{server.address}/*.jsonl"):
            caplog.clear()
            train = halves(data, stream=stream)[0]
            assert first_pass(train) if stream else train.size
            assert ["001.jsonl" in line for line in caplog.messages if "empty" in line] == [True]


def test_a_copy_of_a_validation_file_is_known_by_both_ends_or_a_listed_checksum(tmp_path):
    def listed(name, content):
        (tmp_path / name).write_bytes(content)
        return remote.RemoteFile(
            f"file://{tmp_path}/{name}", dict(size=len(content), md5Hash=content[-9:].hex())
        )

    files = [listed(f"{number}.bin", bytes(remote.HEAD) + bytes([number])) for number in range(40)]
    valid = [listed("val.bin", bytes(remote.HEAD) + bytes([2]))]
    for some in (files[:5], files):
        assert remote.without_copies(some, valid) == some[:2] + some[3:]


def test_many_row_groups_take_linear_work_and_validate_as_one_does(tmp_path, monkeypatch):
    def work(rows, group):
        counts = dict(reads=0, groups=0)

        def read(ranges, start, length):
            counts["reads"] += 1
            return real_read(ranges, start, length)

        class Metadata:
            def __init__(self, reader):
                self.inner = inner = reader.reader.metadata
                self.num_rows, self.num_row_groups = inner.num_rows, inner.num_row_groups

            def row_group(self, number):
                counts["groups"] += 1
                return self.inner.row_group(number)

        every = [f"Document {number}" for number in range(rows)]
        parquet.write_table(
            pyarrow.table({"text": every}), path := tmp_path / f"{rows}-{group}.parquet", group
        )
        with monkeypatch.context() as patch:
            patch.setattr(remote.Ranges, "read", read)
            patch.setattr(parquet.ParquetFile, "metadata", property(Metadata))
            train, valid = halves(path, stream=True)
            assert sorted(first_pass(train) + texts(valid)) == sorted(every)
        return counts, texts(valid)

    real_read = remote.Ranges.read
    counts, held = work(3000, 1)
    assert 0 < counts["reads"] < 2 * 3000 and 0 < counts["groups"] < 12 * 3000  # Each lane lists them once.
    assert held == work(3000, 3000)[1] and len(held) > 250


@pytest.mark.parametrize(
    ("name", "last", "message"),
    [("a.csv", "Cut short, at a comma", "has 3 columns"), ("a.tsv", '"Two\nlines"', "set data.quoted=true")],
)
def test_a_streamed_table_is_checked_beyond_its_first_rows(tmp_path, monkeypatch, name, last, message):
    monkeypatch.setattr("flaxformer_lite.data.survey.streaming.SAMPLE", 500)
    rows = [("id", "text"), *((str(number), f"Document {number}") for number in range(900)), ("900", last)]
    (tmp_path / name).write_text("\n".join(map(("," if name == "a.csv" else "\t").join, rows)))
    with pytest.raises(fl.UserError, match=f"ine 902 of .*{message}"):
        first_pass(halves(tmp_path / name, stream=True)[0])
