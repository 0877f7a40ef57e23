"""Buckets, clusters, Drive and Windows, as mocks."""

import errno
import fcntl
import os
import shutil
import warnings

import jax
import pytest

import flaxformer_lite as fl
from flaxformer_lite.storage import files, snapshot
from flaxformer_lite.storage.cache import cached_array, keep_compiled_programs, remembered
from tests.helpers import TINY, assert_identical, contents, metrics


@pytest.fixture
def bucket(monkeypatch):
    """It renames files but not folders, and has no locks."""

    def refusing(rename):
        def wrapped(source, *arguments, **options):
            if os.path.isdir(source):
                raise OSError(errno.EOPNOTSUPP, "Operation not supported")
            return rename(source, *arguments, **options)

        return wrapped

    def no_lock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "rename", refusing(os.rename))
    monkeypatch.setattr(os, "replace", refusing(os.replace))
    monkeypatch.setattr(fcntl, "flock", no_lock)


@pytest.mark.slow
def test_on_a_bucket_a_job_killed_in_a_save_or_a_deletion_restarts_elsewhere(
    text, run, model, bucket, tmp_path, monkeypatch, caplog
):
    out, remove, frozen = tmp_path / "run", shutil.rmtree, []

    def freeze(name):
        """What a kill at this moment leaves behind, lock file and all."""
        frozen.append(shutil.copytree(out, tmp_path / name))

    def while_deleting(path, **options):
        freeze("deleting")
        assert not any(file.stat().st_size for file in path.rglob("*") if file.is_file())  # For Drive's bin.
        remove(path, **options)

    def while_saving(path):
        if path == out / "checkpoints/40/arrays":
            freeze("saving")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", while_deleting)
        patch.setattr(snapshot, "sync", while_saving)
        assert_identical(fl.train(data=text, out=out, overrides=TINY, progress=False).params, model.params)
    assert "without locks" in caplog.text and len(frozen) == 2
    assert_identical(fl.load(frozen[0], checkpoint="latest").params, fl.load(frozen[0], checkpoint=20).params)
    for copy in frozen:
        assert_identical(fl.train(data=text, out=copy, overrides=TINY, progress=False).params, model.params)
        assert metrics(copy) == metrics(run) and sorted(os.listdir(copy / "checkpoints")) == ["40", "60"]
    assert "damaged" not in caplog.text

    (out / "checkpoints/60/progress.json").write_text("{}")
    damaged = contents(out / "checkpoints/60")
    assert_identical(fl.train(data=text, out=out, overrides=TINY, progress=False).params, model.params)
    assert contents(out / "damaged/60") == damaged


def test_deleting_a_checkpoint_spares_a_hard_linked_backup(tmp_path):
    (tmp_path / "5").mkdir()
    (tmp_path / "5/array").write_text("weights")
    os.link(tmp_path / "5/array", tmp_path / "backup")
    snapshot.discard(tmp_path / "5")
    assert contents(tmp_path) == {tmp_path.joinpath("backup").relative_to(tmp_path): b"weights"}


def test_another_hosts_half_written_file_is_left_until_it_is_old(tmp_path):
    (theirs := tmp_path / ".partial-4194999-abcd-tokens").write_text("half")
    files.write_atomically(tmp_path / "tokens", "whole")
    assert theirs.exists()
    os.utime(theirs, (0, 0))
    files.write_atomically(tmp_path / "tokens", "whole")
    assert os.listdir(tmp_path) == ["tokens"]


def test_files_are_synced_through_a_descriptor_that_can_write(model, tmp_path, monkeypatch):
    synced = []

    def as_on_windows(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        synced.append(descriptor)

    monkeypatch.setattr(os, "fsync", as_on_windows)
    model.save(tmp_path / "saved")
    assert len(synced) >= len(contents(tmp_path / "saved/checkpoints"))


def test_a_damaged_memory_is_computed_again(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FLAXFORMER_LITE_CACHE", str(tmp_path))
    assert remembered("key", lambda: 41) == remembered("key", lambda: 0) == 41
    (entry,) = tmp_path.glob("surveys/*")
    entry.write_bytes(entry.read_bytes().replace(b"41", b"42"))
    assert remembered("key", lambda: 41) == 41 and "is damaged" in caplog.text


def test_an_unwritable_cache_names_its_setting(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FLAXFORMER_LITE_CACHE", str(tmp_path / "file"))
    assert remembered("key", lambda: 1) == 1
    with pytest.raises(fl.UserError, match="FLAXFORMER_LITE_CACHE"):
        cached_array("key", "u2", lambda: [[1]])


def test_a_damaged_compiled_program_is_replaced(cache, monkeypatch, caplog):
    def twice(x):
        return 2 * x

    for earlier in cache.glob("compiled/jit_twice-*"):  # From other sessions, and other versions of JAX.
        earlier.unlink()
    jax.config.update("jax_compilation_cache_dir", None)
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    keep_compiled_programs()
    with jax._src.config.persistent_cache_min_compile_time_secs(0):
        jax.jit(twice).lower(1.0).compile()
        (entry,) = cache.glob("compiled/jit_twice-*-cache")
        entry.write_bytes(bytes(99))
        again = type(twice)(twice.__code__, {}, "twice")
        assert jax.jit(again)(1.0) == 2
    assert "is damaged" in caplog.text and entry.read_bytes() != bytes(99)
