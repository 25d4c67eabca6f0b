import os
import sys
from pathlib import Path

import pytest
import torch

from preempt._checkpoint.disk.files import write_file
from preempt._checkpoint.save import saving
from preempt.errors import CheckpointError
from tests.checkpoint.helpers import flip_bit


def test_outside_a_save_it_replaces_the_file_whole_or_not_at_all(tmp_path):
    path = tmp_path / "a.pt"
    write_file({"w": torch.arange(5), "where": Path("x")}, path)
    with pytest.raises(TypeError, match="pickle"):
        write_file([torch.ones(1), sys.stdout], path)
    assert torch.load(path, mmap=True, weights_only=False)["w"].tolist() == [0, 1, 2, 3, 4]
    assert list(tmp_path.iterdir()) == [path]
    assert torch.serialization.get_crc32_options()


def test_in_a_hook_its_file_is_checksummed_without_being_read(run, monkeypatch):
    def hook(folder):
        write_file(0, folder / "fast.pt")
        write_file(torch.ones(9999), str(folder / "fast.pt"))
        torch.save(1, folder / "plain.pt")

    read, checksum = [], saving.checksum
    monkeypatch.setattr(saving, "checksum", lambda path: read.append(path.name) or checksum(path))
    path = run.save(1, [hook]).path
    assert read == ["plain.pt"]
    assert run.restore().path == path
    flip_bit(path / "fast.pt")
    with pytest.raises(CheckpointError, match=r"fast\.pt does not match its checksum"):
        run.restore()


def test_a_file_that_the_hook_then_moves_or_changes_is_still_right(run):
    def hook(folder):
        for name in ("a.tmp", "b"):
            write_file(1, folder / name)
        (folder / "a.tmp").rename(folder / "a")
        (folder / "b").write_text("other")

    run.save(1, [hook])
    assert torch.load(run.restore().path / "a") == 1


def test_a_file_that_is_still_to_be_written_overwrites_nothing(run):
    def hook(folder):
        write_file(1, folder / "a")
        (folder / "a").write_text("other")

    with pytest.raises(CheckpointError, match=r"File exists: .*/a'"):
        run.start(1, [hook]).result(30)


def test_everything_is_synced_before_the_rename_and_the_rename_after_it(run, monkeypatch):
    def hook(folder):
        (folder / "sub").mkdir()
        (folder / "sub/plain").write_text("a")

    synced, fsync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append(Path(f"/proc/self/fd/{fd}").resolve()) or fsync(fd)
    )
    path = run.save(1, [hook]).path
    *before, staging, last = synced
    assert staging.name.startswith(".preempt-staging-")
    assert {file.relative_to(staging) for file in before} == {
        file.relative_to(path) for file in path.rglob("*")
    }
    assert last == run.folder
