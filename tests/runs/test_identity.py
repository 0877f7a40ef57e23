"""A file or a model is known by its content, or by its whole address."""

import functools
import hashlib
import json
import shutil

import huggingface_hub
import pytest

import flaxformer_lite as fl
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from tests.data.inputs import halves, opened, whole
from tests.helpers import FAMILY_SHAPES, random_params, serving, story
from tests.pretrained.test_round_trips import edit, exported
from tests.servers import Files, web_server, write_shards

LLAMA = FAMILY_SHAPES["llama"]
SHORT = {"train.steps": 2, "train.batch_size": 2, "parallel.strategy": "single"}


class ByQuery(Files):
    """It gives the file `a` for /get?file=a. As under nginx, files of one size and time have one ETag."""

    def do_GET(self):
        self.send_file(self.path.partition("?file=")[2] or self.path.partition("?")[0].lstrip("/"))

    def reply(self, status, body=b"", **headers):
        super().reply(status, body, **headers | dict(ETag='"same"'))

    do_HEAD = do_GET


def test_files_that_differ_only_in_their_query_are_two_files(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f"This is the file {name}.\n")
    with web_server(tmp_path, ByQuery) as server:
        a, b = (f"{server.address}/get?file={name}" for name in "ab")
        for stream in (False, True):
            train, valid = halves([a, b], b, stream=stream)
            assert ["".join(filter(None, text.pieces())).strip() for text in (train, valid)] == [
                f"This is the file {name}." for name in "ab"
            ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "valid",
    ["{web}/002.jsonl?token=other", "{web}/copy.jsonl", "{disk}/copy.jsonl", "{web}/002.jsonl#sha256={sum}"],
)
def test_a_validation_shard_is_not_trained_on_under_another_address(valid, stream, tmp_path):
    copy = shutil.copy(write_shards(tmp_path, 4) / "002.jsonl", tmp_path / "copy.jsonl")
    with web_server(tmp_path) as server:
        train = f"{server.address}/{{000..003}}.jsonl?token=one"
        valid = valid.format(
            web=server.address, disk=tmp_path, sum=hashlib.sha256(copy.read_bytes()).hexdigest()
        )
        text, _ = halves(train, valid, stream=stream)
        trained = "".join(filter(None, text.pieces()))
    assert [f"<{shard}.0>" in trained for shard in range(4)] == [True, True, False, True]


@pytest.mark.parametrize("stream", [False, True])
def test_no_source_trains_on_another_sources_validation_shard(stream, tmp_path):
    train = [f"{write_shards(tmp_path, 4)}/{{000..001}}.jsonl", f"{tmp_path}/{{002..003}}.jsonl"]
    valid = [f"{tmp_path}/003.jsonl", f"{tmp_path}/001.jsonl"]
    splits = opened(train, valid, weights=(1, 1), stream=stream).splits
    trained = "".join(piece or "" for text, _ in splits for piece in text.pieces())
    assert [f"<{shard}.0>" in trained for shard in range(4)] == [True, False, True, False]


def test_a_query_may_hold_a_range_and_the_format(tmp_path):
    with web_server(write_shards(tmp_path, 2), ByQuery) as server:
        paths = f"{server.address}/get?file={{000..001}}.jsonl", str(tmp_path)
        remote, local = (list(whole(path).pieces()) for path in paths)
        assert remote == local
        with pytest.raises(fl.UserError, match=r"a \* cannot go with a query"):
            whole(f"{server.address}/*.jsonl?token=1")


def saved(folder, seed, kind):
    shutil.rmtree(folder, ignore_errors=True)
    model = fl.Model(random_params(LLAMA, seed), LLAMA, ByteTokenizer())
    model.save(folder) if kind == "ours" else fl.export(model, out=folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "kind"), [("teacher", "ours"), ("teacher", "theirs"), ("init", "ours"), ("frozen", "theirs")]
)
def test_a_model_with_other_weights_in_the_same_place_is_refused_on_resuming(role, kind, tmp_path):
    class Guided(fl.Task):
        def frozen(self):
            return {"guide": "other"}

    def train(steps):
        given = dict(init=tmp_path / "start") | (dict(task=Guided) if role == "frozen" else {role: "other"})
        fl.train(SHORT | {"train.steps": steps}, data=[{"text": story()}], out="run", progress=False, **given)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        saved(tmp_path / "start", 0, kind)
        saved(tmp_path / "other", 1, kind)
        train(2)
        saved(tmp_path / "other", 2, kind)
        with pytest.raises(fl.UserError, match="has changed since"):
            train(3)
        saved(tmp_path / "other", 1, kind)
        train(3)
    assert (tmp_path / "run/checkpoints/3").exists()


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json", "generation_config.json"])
def test_offline_a_file_that_was_never_fetched_is_not_taken_to_be_absent(name, tmp_path, monkeypatch):
    exported(folder := tmp_path / "mirror/someone/tiny/resolve/main")
    (folder / "chat_template.jinja").write_text("its own")
    shutil.copytree(folder, folder.with_name("a" * 40))
    monkeypatch.setenv("FLAXFORMER_LITE_CACHE", str(tmp_path / "ours"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with serving(tmp_path / "mirror") as address:
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=address, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        fl.load("someone/tiny")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert fl.load("someone/tiny").tokenizer.chat_template() == "its own"
    (snapshot,) = (tmp_path / "cache/models--someone--tiny/snapshots").iterdir()
    (snapshot / name).unlink()
    with pytest.raises(fl.UserError, match=f"The cache lacks {name}"):
        fl.load("someone/tiny")

    listed = {path.name: dict(size=0, blob_id="0") for path in snapshot.iterdir()}  # As `hf download` leaves.
    (trees := snapshot.parent.with_name("trees")).mkdir()
    (trees / f"{snapshot.name}.json").write_text(json.dumps(dict(format_version=1, files=listed)))
    assert fl.load("someone/tiny").config == fl.load(snapshot).config


def test_an_export_holds_no_path_from_its_bases_files(tmp_path):
    exported(tmp_path / "base")
    paths = dict.fromkeys(("name_or_path", "special_tokens_map_file"), "/home/me/models/base")
    edit(tmp_path / "base/tokenizer_config.json", **paths)
    fl.export(tmp_path / "base", out=tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir() if b"/home/me" in path.read_bytes()] == []
