"""The password and the query of an address reach the server, and nothing else."""

import base64
import hashlib
import json
import logging
import shutil
import traceback
import urllib.parse

import pytest
from typer.testing import CliRunner

import flaxformer_lite as fl
from flaxformer_lite.cli.main import app
from flaxformer_lite.storage import remote
from tests.helpers import TINY, assert_identical, contents, metrics, story
from tests.servers import Files, web_server

PASSWORD, TOKEN = "hunter2", "sesame7"
SHORT = TINY | {"train.steps": 4, "train.checkpoint_every": 2, "tokenizer.vocab_size": 260}


class Guarded(Files):
    """It wants the password and the token, and gives the file `a` for /get?file=a."""

    def do_GET(self):
        query = dict(urllib.parse.parse_qsl(self.path.partition("?")[2]))
        login = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()
        if self.headers.get("Authorization") != login or not query.get("token", "").startswith(TOKEN):
            return self.reply(403)
        self.send_file(query.get("file") or self.path.partition("?")[0].lstrip("/"))

    do_HEAD = do_GET


@pytest.fixture
def address(tmp_path, monkeypatch, caplog):
    """Makes an address with secrets. The run and the cache go into `tmp_path / "here"`."""
    (served := tmp_path / "served").mkdir()
    for seed, name in enumerate(("a", "b", "a.txt")):
        (served / name).write_text(story(seed))
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("FLAXFORMER_LITE_CACHE", "cache")
    monkeypatch.setattr(remote, "WAITS", (0.001,))
    caplog.set_level(logging.INFO, "flaxformer_lite")
    with web_server(served, Guarded) as server:
        host = server.address.replace("//", f"//me:{PASSWORD}@")
        yield lambda path: f"{host}/{path}{'&' if '?' in path else '?'}token={TOKEN}"


def leaks(folder, *texts):
    found = {str(path): str(path).encode() + content for path, content in contents(folder).items()}
    found |= {text: text.encode() for text in texts}
    return [
        name for name, content in found.items() if PASSWORD.encode() in content or TOKEN.encode() in content
    ]


@pytest.mark.slow
def test_a_run_keeps_no_secret_and_resumes_when_it_is_given_the_address(address, tmp_path, capsys, caplog):
    digest = hashlib.sha256(story(2).encode()).hexdigest()
    data = [address("get?file=a"), f"{address('a.txt')}#sha256={digest}"]
    recipe = SHORT | {"data.weights": [1, 1], "data.valid": [str(tmp_path / "served/b")] * 2}
    fl.train(recipe | {"data.train": data}, out="whole", progress=False)
    given = dict(data=data, valid_data=recipe["data.valid"])
    fl.train(recipe, **given, callbacks=[lambda event: event.step == 2 and event.stop()])
    with pytest.raises(fl.UserError, match="Give the whole address again, as data="):
        fl.train(out="runs/get")
    fl.train({"parallel.strategy": "single"}, data=[data[0] + "-renewed", data[1]])
    assert_identical(*(fl.load(run, checkpoint=4).params for run in ("runs/get", "whole")))
    assert {"valid_loss.get", "valid_loss.a"} <= metrics(tmp_path / "here/whole")[-1].keys()
    understood = json.dumps(fl.train(recipe, **given, out="dry", dry_run=True))
    assert leaks(tmp_path / "here", *capsys.readouterr(), caplog.text, understood) == []


@pytest.mark.slow
def test_a_run_of_an_earlier_release_resumes_by_its_stored_address_and_then_forgets_it(address, tmp_path):
    data, run = [address("get?file=a"), address("a.txt")], tmp_path / "here/run"
    fl.train(SHORT | {"data.weights": [1, 1]}, data=data, out=run, progress=False)
    stored, expected = json.loads((run / "config.json").read_text()), metrics(run)
    stored["recipe"]["data"]["train"] = data
    (run / "config.json").write_text(json.dumps(stored))
    rows = (run / "metrics.jsonl").read_text().replace("loss.get", f"loss.get?file=a&token={TOKEN}")
    (run / "metrics.jsonl").write_text(rows)
    shutil.copytree(run, tmp_path / "parent")
    fl.train({"train.steps": 6}, branch=f"{tmp_path}/parent@4", out="branch", progress=False)
    fl.train(out=run, progress=False)
    assert leaks(tmp_path / "here") == [] and metrics(run) == expected


@pytest.mark.slow
def test_a_sweep_keeps_no_secret_and_tells_addresses_apart_by_their_content(address, tmp_path):
    def sweep(*names):
        base = "".join(f"{key} = {json.dumps(value)}\n" for key, value in SHORT.items())
        grid = json.dumps([address(f"get?file={name}") for name in names])
        (tmp_path / "sweep.toml").write_text(f"[base]\n{base}[grid]\ndata.train = {grid}\n")
        return fl.sweep(tmp_path / "sweep.toml", out="sweep", progress=False)

    rows = sweep("a", "b")
    assert rows[0]["valid_loss"] != rows[1]["valid_loss"] and sweep("a", "b") == rows
    assert leaks(tmp_path / "here", str(rows)) == []
    with pytest.raises(fl.UserError, match="its training text is not the text"):
        sweep("b", "a")


@pytest.mark.parametrize(
    "given",
    [
        lambda address: dict(data=address("absent.txt")),
        lambda address: dict(data=address("*.txt")),
        lambda address: dict(data=address("a.txt") + "#md5=0"),
        lambda address: dict(data=address("a.txt") + "#sha256=" + "0" * 64),
        lambda address: dict(source=address("x") + "#sha256=" + "0" * 64, target=address("y") + "#sha256=0"),
        lambda address: dict(data=address("a.txt").replace(PASSWORD, f"{PASSWORD}/{PASSWORD}")),
        lambda address: dict(data=address("a.txt").replace("http", "nothing")),
        lambda address: dict(data=address("a.txt"), out=address("run")),
        lambda address: dict(data=address("a.txt"), out=address("run").replace("http", "memory")),
        lambda address: dict(data=address("a.txt").removeprefix("http://")),
        lambda address: dict(init=address("model")),
        lambda address: dict(recipe=address("recipe.toml")),
        lambda address: dict(data=address("a.txt"), overrides={"tokenizer.path": address("absent.model")}),
        lambda address: dict(overrides={"train.steps": address("a.txt")}),
    ],
)
def test_no_error_holds_a_secret_even_with_its_traceback(given, address, tmp_path, caplog):
    with pytest.raises(fl.UserError) as raised:
        fl.train(**given(address), progress=False)
    assert leaks(tmp_path / "here", "".join(traceback.format_exception(raised.value)), caplog.text) == []


def test_an_address_in_the_wrong_place_is_not_echoed(address, tmp_path):
    result = CliRunner().invoke(app, ["evaluate", "run", address("a.txt")])
    assert "extra argument" in result.output and leaks(tmp_path / "here", result.output) == []


def test_a_folder_that_an_earlier_release_named_after_a_query_is_not_passed_over(address, tmp_path):
    (tmp_path / f"here/runs/get_file_a_token_{TOKEN}").mkdir(parents=True)
    with pytest.raises(fl.UserError, match="Rename it to runs/get,"):
        fl.train(data=address("get?file=a"))
