import functools
import hashlib
import http.server
import threading
from pathlib import Path

import pytest

import flaxformer_lite as fl
from flaxformer_lite.text.downloads import local_copy
from flaxformer_lite.views.terminal import DownloadBar


def test_a_file_is_fetched_once_checked_and_explained_when_offline(tmp_path, capsys):
    (tmp_path / "poems.txt").write_bytes(content := b"Roses are red.\n")
    server = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}/poems.txt"
    good, bad = (f"{address}#sha256={digest}" for digest in (hashlib.sha256(content).hexdigest(), "0" * 64))
    try:
        assert Path(local_copy(good, "--data", DownloadBar(good))).read_bytes() == content
        assert "Downloading poems.txt" in capsys.readouterr().err
        with pytest.raises(fl.UserError, match="does not match its checksum"):
            local_copy(bad, "--data")
        with pytest.raises(fl.UserError, match="needs its checksum"):
            local_copy(address, "--data")
    finally:
        server.shutdown()
        server.server_close()
    assert Path(local_copy(good, "--data")).read_bytes() == content
    with pytest.raises(fl.UserError, match=r"poems\.txt \(no connection\).*--valid-data"):
        fl.train({"data": {"train": str(tmp_path / "poems.txt"), "valid": bad}}, out=tmp_path / "run")
    with pytest.raises(fl.UserError, match=r"(?s)pass it with --source.*--target http.*poems\.txt$"):
        fl.train(source=bad, target=good, out=tmp_path / "run")
