"""Of two live jobs, one alone writes to a folder; and a `lock` that is the user's stays the user's."""

import concurrent.futures
import json
import os
import time

import pytest

from preempt import Guard, PreemptError
from preempt._base.threads import Ticker
from preempt._base.waits import waits
from preempt._checkpoint.disk import folders
from preempt._checkpoint.manager import CheckpointManager
from preempt._ranks.peers import Alone
from preempt._run import lock
from preempt.errors import CheckpointError
from tests.checkpoint.helpers import Run
from tests.support.jobs import recorded
from tests.support.processes import wait_for


@pytest.fixture
def no_flock(monkeypatch):
    """As between two nodes, where the file system's flock does not span them."""
    monkeypatch.setattr(lock, "_flock", lambda fd: None)
    monkeypatch.setattr(waits, "lock_beat_s", 0.1)


def holding(folder, job):
    run, held = Run(folder), lock.Lock(folder, job, "0.0.0")
    run.manager = CheckpointManager(run.folder, Alone(), keep=1, check_owner=held.check)
    return run, held


@pytest.mark.parametrize("paused", ["before the save", "in a hook", "before the rename", "before the prune"])
def test_a_job_that_was_paused_changes_nothing_once_it_wakes(tmp_path, no_flock, monkeypatch, paused):
    def take_over(*_):
        monkeypatch.setattr(folders, "commit", commit)
        monkeypatch.setattr(folders, "prune", prune)
        second, held = holding(tmp_path, "2")
        second.value()
        second.save(1, state={"value": "second"})
        held.release()
        left.update(second.snapshot())

    commit, prune, left = folders.commit, folders.prune, {}
    first, held = holding(tmp_path, "1")
    first.save(1, state={"value": "first"})
    if paused == "before the save":
        take_over()
    elif paused == "before the rename":
        monkeypatch.setattr(folders, "commit", lambda *args: (take_over(), commit(*args)))
    if paused == "before the prune":
        monkeypatch.setattr(folders, "prune", lambda *args: (take_over(), prune(*args)))
        first.save(2, state={"value": "first"})
    else:
        with pytest.raises(CheckpointError):
            first.save(2, [take_over] * (paused == "in a hook"), state={"value": "first"})
    with pytest.raises(CheckpointError, match=r"another run \(job 2, .* has taken"):
        held.check()
    held.release()
    assert first.snapshot() == left


def test_a_holder_whose_clock_is_behind_is_still_refused(tmp_path, no_flock):
    def beat():
        heartbeat = {"host": "far", "pid": 1, "job": "7", "restart": 0, "at": time.time() - 1000}
        (tmp_path / "next").write_text(json.dumps(heartbeat))
        (tmp_path / "next").replace(tmp_path / "lock")

    beat()
    heart = Ticker("test", 0.02, beat)
    with pytest.raises(PreemptError, match="in use by a live run"):
        lock.Lock(tmp_path, "8", "0.0.0")
    heart.stop()


@pytest.mark.parametrize("used_before", [False, True])
def test_of_jobs_that_start_at_once_one_holds_the_folder(tmp_path, no_flock, used_before):
    if used_before:
        lock.Lock(tmp_path, "0", "0.0.0").release()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        starts = [pool.submit(lock.Lock, tmp_path, job, "0.0.0") for job in "1234"]
    locks = [start.result() for start in starts if not isinstance(start.exception(), PreemptError)]
    for each in locks:
        each.beat()
    assert sum(each.loss is None for each in locks) == 1
    for each in locks:
        each.release()
    assert os.listdir(tmp_path) == ["lock"]


def test_a_lock_that_another_job_is_just_making_is_not_taken_for_the_users_file(tmp_path, monkeypatch):
    """The other job creates the file just as we look at it, and writes to it a moment later."""
    find, file = lock._find, tmp_path / "lock"

    def find_in_between(folder):
        monkeypatch.setattr(lock, "_find", find)
        file.touch()
        found = find(folder)
        file.write_text('{"host": "far", "job": "1", "restart": 0, "released": true}')
        return found

    monkeypatch.setattr(lock, "_find", find_in_between)
    lock.Lock(tmp_path, "2", "0.0.0").release()
    assert os.listdir(tmp_path) == ["lock"]


def test_a_guard_that_has_lost_its_folder_fails_without_waiting_for_a_save(tmp_path, no_flock, monkeypatch):
    with pytest.raises(CheckpointError, match="has taken"), Guard(dir=tmp_path) as guard:
        guard.resume(state={})
        monkeypatch.setattr(lock, "_changes", lambda *_: False)
        lock.Lock(tmp_path, "2", "0.0.0").release()
        wait_for(guard.step, "the guard to notice", 30)
    assert not list(tmp_path.glob("step-*")) and recorded(tmp_path, "end") == []


USERS_LOCKS = {
    "text": lambda path: path.write_text("mine"),
    "empty": lambda path: path.touch(),
    "json": lambda path: path.write_text('{"host": "n1", "pid": 12}'),
    "folder": lambda path: path.mkdir(),
    "link": lambda path: path.symlink_to("target"),
}


@pytest.mark.parametrize("kind", USERS_LOCKS)
def test_a_lock_of_the_users_is_left_alone(tmp_path, kind, as_new_jobs):
    USERS_LOCKS[kind](tmp_path / "lock")
    before = (tmp_path / "lock").lstat()
    for steps in (1, 2):
        with Guard(dir=tmp_path) as guard:
            guard.resume(state={})
            guard.step()
        assert json.loads(lock.path(tmp_path).read_text())["step"] == steps
    after = (tmp_path / "lock").lstat()
    assert (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert not (tmp_path / "target").exists()


@pytest.mark.parametrize("text", [None, "mine"])
def test_a_script_may_remove_or_write_lock_while_it_trains(tmp_path, text):
    with Guard(dir=tmp_path) as guard:
        guard.resume(state={})
        (tmp_path / "lock").write_text(text) if text else (tmp_path / "lock").unlink()
        guard.step()
    assert (tmp_path / "step-1").is_dir()
    assert text is None or (tmp_path / "lock").read_text() == text


def test_a_full_disk_does_not_keep_a_job_from_its_lock(disk):
    lock.Lock(disk.path, "1", "0.0.0").release()
    disk.fail("EDQUOT", operation="create")
    held = lock.Lock(disk.path, "1", "1.0.0")
    held.check()
    held.release()
