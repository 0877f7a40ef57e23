"""The real clients of S3, Google's storage and Weights & Biases, against stand-ins on this machine.

Each is given keys or told to be anonymous before its first call, or it would ask a metadata server.
"""

import base64
import email
import gzip
import hashlib
import json
import os
import urllib.parse

import fsspec
import pytest
import wandb

import flaxformer_lite as fl
from flaxformer_lite.storage.directory import RunDirectory
from tests.data.inputs import halves, text_of
from tests.helpers import TINY, assert_identical, contents
from tests.servers import Files, web_server, write_shards


class GoogleStorage(Files):
    """As much of the JSON API as gcsfs uses, for one bucket."""

    def about(self, name):
        content = (self.server.folder / name).read_bytes()
        checksum = base64.b64encode(hashlib.md5(content).digest()).decode()
        about = dict(kind="storage#object", bucket="b", name=name, size=str(len(content)), md5Hash=checksum)
        packed = dict(size=str(len(gzip.compress(content))), contentEncoding="gzip")
        return about | packed if self.server.gzips(self) else about

    def do_GET(self):
        address, folder = urllib.parse.urlsplit(self.path), self.server.folder
        name, query = (
            urllib.parse.unquote(address.path.partition("/o/")[2]),
            dict(urllib.parse.parse_qsl(address.query)),
        )
        if status := self.server.fault(self.command, name):
            return self.reply(status, self.server.refusal)
        if name and not (folder / name).is_file():
            return self.reply(404, b"{}")
        if name:
            return self.send_file(name) if query.get("alt") == "media" else self.as_json(self.about(name))
        prefix, every = (
            query.get("prefix", ""),
            (p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()),
        )
        names = sorted(name for name in every if name.startswith(prefix))
        deeper = [name for name in names if query.get("delimiter") and "/" in name[len(prefix) :]]
        prefixes = sorted({name[: name.index("/", len(prefix)) + 1] for name in deeper})
        self.as_json(
            dict(items=[self.about(name) for name in names if name not in deeper], prefixes=prefixes)
        )

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        boundary = (
            email.message_from_string(f"Content-Type: {self.headers['Content-Type']}").get_boundary().encode()
        )
        about, content = (part.partition(b"\n\n")[2][:-1] for part in body.split(b"--" + boundary)[1:3])
        (path := self.server.folder / (name := json.loads(about)["name"])).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_bytes(content)
        self.as_json(self.about(name))

    def do_DELETE(self):
        (self.server.folder / urllib.parse.unquote(self.path.partition("/o/")[2].partition("?")[0])).unlink(
            missing_ok=True
        )
        self.reply(204)


@pytest.fixture
def google(tmp_path, monkeypatch):
    with web_server(tmp_path / "google", GoogleStorage) as server:
        for protocol in ("gs", "gcs"):
            monkeypatch.setitem(fsspec.config.conf, protocol, dict(token="anon", endpoint_url=server.address))
        yield server


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        (403, "The billing account is disabled"),
        (401, "Anonymous caller"),
        (400, "Bucket is a requester pays"),
    ],
)
@pytest.mark.parametrize(
    "given", [dict(data="gs://b/web"), dict(data="gs://b/*.txt"), dict(out="gs://b/run")]
)
def test_a_refusal_by_googles_storage_gives_its_reason_at_once(google, monkeypatch, given, status, reason):
    monkeypatch.setattr("flaxformer_lite.storage.remote.WAITS", (0.001,))
    google.fault = lambda *_: status
    google.refusal = json.dumps({"error": dict(code=status, message=f"{reason} bucket.")}).encode()
    with pytest.raises(fl.UserError, match=reason[-14:]) as raised:
        fl.train(TINY, **given, progress=False)
    assert "again" not in str(raised.value)


@pytest.mark.parametrize("stream", [None, True])
def test_objects_that_googles_storage_keeps_gzipped_are_read(google, stream):
    folder, google.gzips = write_shards(google.folder / "web", 3), lambda _: True
    far, near = halves("gs://b/web", stream=stream), halves(folder, stream=stream)
    assert far[0].size == near[0].size and text_of(far[1]) == text_of(near[1])


@pytest.fixture(params=["s3", "gs"])
def bucket(request, monkeypatch):
    if request.param == "gs":
        request.getfixturevalue("google")
        yield "gs://b"
        return
    from moto.server import ThreadedMotoServer

    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    options = dict(
        endpoint_url=f"http://127.0.0.1:{server.get_host_and_port()[1]}", key="test", secret="test"
    )
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    fsspec.filesystem("s3").mkdir("bucket")
    yield "s3://bucket"
    server.stop()


def test_a_run_streams_from_a_bucket_and_resumes_there_on_another_machine(bucket, tmp_path, monkeypatch):
    system, folder = fsspec.filesystem(bucket.partition(":")[0]), write_shards(tmp_path / "shards", 20)
    for path in folder.iterdir():
        system.pipe_file(f"{bucket}/web/{path.name}", path.read_bytes())
    expected = fl.train(
        streamed := TINY | {"data.stream": True}, data=folder, out=tmp_path / "run", progress=False
    )
    given = dict(out=f"{bucket}/runs/a", progress=False)
    fl.train(streamed, data=f"{bucket}/web/*.jsonl", callbacks=[lambda e: e.step > 5 and e.stop()], **given)
    monkeypatch.setenv("FLAXFORMER_LITE_CACHE", str(tmp_path / "cache"))
    fl.train(TINY, data=f"{bucket}/web", **given)
    assert_identical(fl.load(given["out"]).params, expected.params)
    assert sorted(path.name for path in RunDirectory(given["out"]).checkpoints.iterdir()) == ["40", "60"]
    system.pipe_file(f"{bucket}/web/007.jsonl", (folder / "007.jsonl").read_bytes().replace(b"cat", b"cow"))
    with pytest.raises(fl.UserError, match=r"007\.jsonl has changed"):
        fl.train({"train.steps": 70}, **given)


def test_weights_and_biases_gets_one_run_for_a_run_that_resumes_and_another_for_a_branch(
    text, tmp_path, monkeypatch
):
    # With its statistics or its metadata on, the client may ask a cloud's metadata server.
    quiet = dict(
        MODE="offline", ERROR_REPORTING="false", X_DISABLE_STATS="true", X_DISABLE_META="true", SILENT="true"
    )
    for name, value in (
        quiet | dict.fromkeys(("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), str(tmp_path))
    ).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    with web_server(text.parent) as server:
        address = f"{server.address.replace('//', '//me:hunter2@')}/{text.name}?token=hunter2"
        monkeypatch.setattr("sys.argv", ["flaxformer-lite", "train", f"--data={address}"])
        seen = []  # The command line, as the client would upload it.
        given = dict(data=address, progress=False)
        given["callbacks"] = [lambda event: event.kind == "log" and seen.append(wandb.Settings()._args[-1])]
        fl.train(TINY | {"train.wandb": "poems", "train.steps": 10}, out=tmp_path / "a", **given)
        fl.train({"train.steps": 20}, out=tmp_path / "a", **given)
        fl.train({"train.steps": 30}, branch=f"{tmp_path}/a@20", out=tmp_path / "b", **given)
    assert [path for path, content in contents(tmp_path).items() if b"hunter2" in content] == []
    assert set(seen) == {
        f"--data={address.replace('me:hunter2', '<hidden>').replace('token=hunter2', '<hidden>')}"
    }
    ids = [(tmp_path / name / "wandb-id.txt").read_text() for name in "aab"]
    files = sorted((tmp_path / "wandb").glob("offline-run-*/*.wandb"), key=os.path.getmtime)
    assert [file.stem.removeprefix("run-") for file in files] == ids and ids[0] != ids[2]
    assert all(
        name in file.read_bytes() for file in files for name in (b"valid_loss", b"learning_rate", b"poems")
    )
