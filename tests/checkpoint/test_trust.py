"""A pickle is loaded only from a checkpoint that no other user can write to."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

import preempt
from preempt import Guard, PreemptError


class Simulator:
    steps = 0


@pytest.fixture(autouse=True)
def as_on_a_cluster_with_shared_groups(tmp_path, monkeypatch, as_new_jobs):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o002)
    yield
    os.umask(before)


def write_own_files(folder):
    assert folder.stat().st_mode & 0o077 == 0
    (folder / "mine").mkdir()
    (folder / "mine/file").touch()


def train(steps, mark=preempt.pickled):
    simulator = Simulator()
    with Guard(dir="run") as guard:
        guard.on_checkpoint(write_own_files)
        guard.resume(simulator=mark(simulator))
        for _ in guard.batches(range(9), until_step=steps):
            simulator.steps += 1
            guard.step()
    return simulator.steps


def test_our_checkpoints_can_be_read_but_not_written_by_the_group_and_resume():
    train(2)
    checkpoint = Path("run/step-2")
    assert {path.stat().st_mode & 0o777 for path in (checkpoint, *checkpoint.rglob("*"))} == {0o644, 0o755}
    (checkpoint / "scores.json").touch()  # The group can write to this, and it is never loaded.
    assert train(3) == 3


@pytest.mark.parametrize("part", [".", "preempt", "preempt/state.bin", "preempt-manifest.json", "mine/file"])
def test_a_part_that_others_can_write_to_is_refused_with_a_command_that_mends_it(part):
    train(2)
    Path("run/step-2", part).chmod(0o775)
    with pytest.raises(PreemptError, match="loading simulator can run code") as refusal:
        train(3)
    subprocess.run(shlex.split(str(refusal.value).rpartition("run: ")[2]), check=True, timeout=60)
    assert train(3) == 3


def test_another_users_checkpoint_is_refused(monkeypatch):
    train(2)
    if os.geteuid() == 0:
        os.chown("run/step-2", 1234, -1)
    else:
        monkeypatch.setattr("preempt._checkpoint.preflight.check_folder", lambda *_: None)
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(PreemptError, match="belongs to another user"):
        train(3)


def test_permissions_do_not_matter_without_a_pickle():
    train(2, mark=lambda simulator: simulator)
    subprocess.run(["chmod", "-R", "go+w", "run"], check=True, timeout=60)
    assert train(3, mark=lambda simulator: simulator) == 3


def test_a_file_system_without_permissions_is_refused_before_training(monkeypatch):
    monkeypatch.setattr(Path, "chmod", lambda *_: None)
    with pytest.raises(PreemptError, match="cannot make a file writable for you alone"):
        train(2)
