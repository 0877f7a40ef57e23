"""A save or an export that fails, or is killed, can be tried again."""

import errno
import os
import resource
import shutil
from pathlib import Path

import pytest

import flaxformer_lite as fl
from flaxformer_lite.storage.folders import new_folder
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from tests.helpers import FAMILY_SHAPES, assert_identical, contents, random_params

NAMES = ("config.json", "weights", "deep/er/array")


@pytest.fixture(scope="module")
def llama():
    return fl.Model(random_params(FAMILY_SHAPES["llama"]), FAMILY_SHAPES["llama"], ByteTokenizer())


def write(out, text="new"):
    with new_folder(out, last="config.json") as stage:
        for name in NAMES:
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            (stage / name).write_text(text)


def killed(attempt, out, monkeypatch):
    """What a kill would leave just before each file is moved."""
    copies, replace = [], Path.replace

    def freezing(path, target):
        copies.append(shutil.copytree(out, out.with_name(f"killed-{len(copies)}")))
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", freezing)
        attempt(out)
    return copies


def test_a_kill_at_any_moment_leaves_nothing_in_the_way(tmp_path, monkeypatch):
    copies = killed(lambda out: write(out, "old"), tmp_path / "out", monkeypatch)
    assert len(copies) > len(NAMES)
    for copy in copies:
        assert not (copy / "config.json").exists()
        write(copy)
        assert contents(copy) == dict.fromkeys(map(Path, NAMES), b"new") and len(os.listdir(copy)) == 3


@pytest.mark.parametrize("name", ["notes.txt", "weights", "deep/notes.txt", ".partial-download"])
def test_the_users_files_beside_what_a_kill_left_are_never_deleted(tmp_path, monkeypatch, name):
    out = killed(write, tmp_path / "out", monkeypatch)[-1]
    (out / name).write_text("the user's")
    before = contents(out)
    with pytest.raises(fl.UserError, match=f"not empty: it holds {name}"):
        write(out)
    assert contents(out) == before


def test_a_second_writer_leaves_the_first_alone(tmp_path):
    with new_folder(tmp_path, last="first") as stage:
        (stage / "first").touch()
        with pytest.raises(fl.UserError, match="Another process is writing"):
            write(tmp_path)
    assert os.listdir(tmp_path) == ["first"]


def test_a_failure_among_the_moves_takes_back_what_was_moved(tmp_path, monkeypatch):
    def failing(path, target, replace=Path.replace):
        if target.name == "config.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(OSError, match="No space"):
        write(tmp_path / "out")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("format", ["save", "transformers", "gguf"])
def test_a_full_disk_is_named_and_the_next_attempt_works(llama, tmp_path, format):
    def attempt():
        llama.save(tmp_path / "out") if format == "save" else fl.export(
            llama, out=tmp_path / "out", format=format
        )

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises((fl.UserError, OSError), match=r"File too large|full disk") as caught:
        resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, limits[1]))
        try:
            attempt()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(tmp_path / "out") in str(caught.value) and os.listdir(tmp_path) == []
    attempt()
    assert set(os.listdir(tmp_path)) - {"out.README.md"} == {"out"}


def test_a_killed_save_can_be_made_again(llama, tmp_path, monkeypatch):
    out = killed(llama.save, tmp_path / "out", monkeypatch)[-1]
    llama.save(out)
    assert_identical(fl.load(out).params, llama.params)
