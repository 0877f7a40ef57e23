import hashlib
import os

import pytest

import flaxformer_lite as fl
from flaxformer_lite.storage import remote
from flaxformer_lite.storage.downloads import pinned_copy, showing_downloads
from flaxformer_lite.views.terminal import download_bar
from tests.helpers import serving


def test_a_file_is_fetched_once_checked_and_explained_when_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "WAITS", (0.001,))
    monkeypatch.setenv("FLAXFORMER_LITE_CACHE", str(tmp_path / "cache"))
    drawn = []
    monkeypatch.setattr("rich.progress.Progress.update", lambda *_, **state: drawn.append(state))
    (tmp_path / "poems.txt").write_bytes(content := b"Roses are red.\n")
    with serving(tmp_path) as server, showing_downloads(download_bar):
        address, digest = f"{server}/poems.txt", hashlib.sha256(content).hexdigest()
        good, bad = f"{address}#sha256={digest}", f"{address}#sha256={'0' * 64}"
        with pytest.raises(fl.UserError, match="does not match its checksum"):
            pinned_copy(bad)
        assert not any(path.is_file() for path in (tmp_path / "cache").rglob("*"))
        with pytest.raises(fl.UserError, match="needs its checksum"):
            pinned_copy(f"{address}#md5=0")
        pinned_copy(good).write_bytes(b"Damaged.")
        assert pinned_copy(good).read_bytes() == content and drawn[-1] == dict(total=15, completed=15)
    assert pinned_copy(good).read_bytes() == content
    with pytest.raises(fl.UserError, match=r"Cannot read .*poems\.txt.*valid_data="):
        fl.train({"data": {"train": str(tmp_path / "poems.txt"), "valid": bad}}, out=tmp_path / "run")
    with pytest.raises(fl.UserError, match=r"(?s)pass it with source=.*target= http.*poems\.txt$"):
        fl.train(source=bad, target=good, out=tmp_path / "run")


def test_what_a_killed_download_left_is_cleared_by_a_later_one(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAXFORMER_LITE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "poems.txt").write_bytes(b"")
    partials, download = [], remote.RemoteFile.download
    monkeypatch.setattr(
        remote.RemoteFile, "download", lambda *given: partials.append(given[1]) or download(*given)
    )
    with serving(tmp_path) as server:
        address = f"{server}/poems.txt#sha256={hashlib.sha256(b'').hexdigest()}"
        pinned_copy(address).rename(left := partials[0])
        os.utime(left, (0, 0))
        pinned_copy(address)
    assert not left.exists()
