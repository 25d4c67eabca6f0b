"""The checkpoints that the user has asked for stay, and a run counts as finished only with its last one."""

import errno
import os
import resource
import shutil
import types
from pathlib import Path

import pytest
import torch

import preempt
from preempt import Guard, Preempted, PreemptError
from preempt._run import requests
from tests.checkpoint.helpers import flip_bit
from tests.support import internals
from tests.support.processes import wait_for


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch, as_new_jobs):
    monkeypatch.chdir(tmp_path)


def names():
    return sorted(path.name for path in Path("run").glob("step-*"))


def total_in(checkpoint):
    return preempt.load(checkpoint, "state")["total"]


def count(steps, *, stop_at=None, hook=None, **options):
    state = {"total": 0}
    with Guard(dir=".", name="run", **options) as guard:
        guard.resume(state=state)
        if hook is not None:
            guard.on_checkpoint(lambda _: hook(guard))
        for _ in guard.batches(range(100), until_step=steps):
            state["total"] += 1
            if guard.steps + 1 == stop_at:
                guard.request_stop()
            guard.step()
    return state["total"]


# What stays.


def test_a_returned_folder_keeps_its_name_and_its_contents_through_later_saves_of_its_step():
    state = {"total": 1}
    with Guard(dir="run", keep=1) as guard:
        guard.resume(state=state)
        guard.step()
        first = guard.save()
        state["total"] = 2
        second = guard.save()
        state["total"] = 3
        guard.save(keep=False)
        state["total"] = 4
    assert names() == ["step-1", "step-1.later-1", "step-1.later-3"]
    assert count(5, keep=1, save_every_steps=1) == 8
    assert (total_in(first), total_in(second)) == (1, 2)


@pytest.mark.parametrize(("keep", "left"), [(False, 2), (True, 6)])
def test_a_save_in_each_epoch_is_pruned_only_if_it_says_so(caplog, keep, left):
    with Guard(dir="run") as guard:
        guard.resume(state={})
        for _ in guard.epochs(6):
            for _ in guard.batches(range(1)):
                guard.step()
            guard.save(keep=keep)
    assert len({name.partition(".")[0] for name in names()}) == left
    assert caplog.text.count("guard.save(keep=False)") == keep


@pytest.mark.parametrize("ending", ["a stop", "a crash after the save"])
def test_a_resumed_script_gets_the_same_folders_from_its_saves(ending):
    def train(*, is_disturbed):
        state, paths = {"total": 0}, []
        with Guard(dir="run", keep=1) as guard:
            guard.resume(state=state)
            initial = guard.save()
            for epoch in guard.epochs(3):
                for _ in guard.batches(range(2)):
                    state["total"] += 1
                    if is_disturbed and ending == "a stop" and guard.steps == 2:
                        guard.request_stop()
                    guard.step()
                paths.append(guard.save())
                assert not (is_disturbed and epoch == 1)
        return [(path.name, total_in(path)) for path in (initial, *paths)]

    with pytest.raises((Preempted, AssertionError)):
        train(is_disturbed=True)
    assert train(is_disturbed=False) == [(f"step-{step}", step) for step in (0, 2, 4, 6)]


def test_the_folder_that_the_save_command_reports_stays():
    with Guard(dir="run", keep=1) as guard:
        guard.resume(state={})
        request = requests.send(guard.dir, guard.restarts, "save")
        wait_for(lambda: guard.step() or requests.reply(guard.dir, request), "the answer", 20)
        guard.step()
    assert Path(requests.reply(guard.dir, request)["checkpoint"]).is_dir()


def test_a_longer_job_keeps_the_final_checkpoint_of_the_first_and_a_repeated_job_adds_none():
    count(3, keep=1)
    count(3, keep=1)
    with pytest.raises(KeyError), Guard(dir="run", keep=1) as guard:
        guard.resume(state={"total": 0})
        raise KeyError(guard.save(keep=False))
    count(6, keep=1, save_every_steps=1)
    assert (names(), total_in("run/step-3")) == (["step-3", "step-6"], 3)


# The end of a run.


def full_disk_at_the_end(guard):
    if guard.steps == 5:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


LOSSES = {
    "failed": None,
    "deleted": lambda: shutil.rmtree("run/step-5"),
    "damaged": lambda: flip_bit(Path("run/step-5/preempt/state.bin")),
}


@pytest.mark.parametrize("save_every_steps", [None, 2])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_finished_job_without_its_final_checkpoint_trains_again(
    monkeypatch, caplog, loss, save_every_steps
):
    internals.pretend_restart(monkeypatch, "job")
    hook = full_disk_at_the_end if loss == "failed" else None
    assert count(5, hook=hook, save_every_steps=save_every_steps) == 5
    assert ("No space left" in caplog.text) == (loss == "failed")
    if LOSSES[loss]:
        LOSSES[loss]()
    internals.pretend_restart(monkeypatch, "job", 1)
    with pytest.raises(Preempted):
        count(5, stop_at=5)
    assert not Path("run/finished.json").exists()
    internals.pretend_restart(monkeypatch, "job", 2)
    assert count(5) == 5


def test_the_final_checkpoint_of_a_shorter_job_does_not_pass_for_this_ones(monkeypatch):
    count(3)
    internals.pretend_restart(monkeypatch, "job")
    count(5, hook=full_disk_at_the_end)
    internals.pretend_restart(monkeypatch, "job", 1)
    assert count(5) == 5


def test_a_disk_that_takes_no_byte_at_the_end_does_not_stop_the_script():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with Guard(dir="run") as guard:
            guard.resume(state={})
            guard.step()
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert guard.finished and not names() and not Path("run/finished.json").exists()


def test_a_script_that_has_heard_too_early_that_it_is_finished(monkeypatch):
    def skip_training(**objects):
        with Guard(dir=".", name="run") as guard:
            assert guard.finished
            guard.resume(**objects)
            return guard.finished

    internals.pretend_restart(monkeypatch, "job")
    count(5)
    LOSSES["deleted"]()
    internals.pretend_restart(monkeypatch, "job", 1)
    assert skip_training()  # It has files of its own.
    internals.pretend_restart(monkeypatch, "job", 2)
    with pytest.raises(PreemptError, match="checkpoint of step 5 is lost"):
        skip_training(state={"total": 0})
    internals.pretend_restart(monkeypatch, "job", 3)
    assert count(5) == 5


# Room.


def take_a_step_with_adam(*, saves_itself=False):
    """The weights have 256 KiB, and a checkpoint has three times that."""
    model = torch.nn.Linear(256, 256, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    with Guard(dir="run") as guard:
        guard.resume(model=model, tied=preempt.per_rank(torch.nn.Sequential(model)), optimizer=optimizer)
        model(torch.ones(256)).sum().backward()
        optimizer.step()
        guard.should_stop() if saves_itself else guard.step()


def pretend_free_kib(monkeypatch, free):
    disk = types.SimpleNamespace(f_frsize=1024, f_blocks=10**6, f_bfree=free, f_bavail=free)
    monkeypatch.setattr(os, "statvfs", lambda _: disk)


def test_a_disk_that_cannot_hold_one_checkpoint_is_refused_at_the_first_step(monkeypatch, caplog):
    pretend_free_kib(monkeypatch, 700)
    with pytest.raises(PreemptError, match=r"at least 768.* has 700.* free, so every save would fail"):
        take_a_step_with_adam()
    pretend_free_kib(monkeypatch, 800)
    take_a_step_with_adam()
    assert "too little for 3 more" in caplog.text


def test_frozen_weights_need_room_only_once(monkeypatch, caplog):
    def train():
        with Guard(dir="run") as guard:
            guard.resume(model=torch.nn.Linear(512, 512, bias=False).requires_grad_(False))
            guard.step()

    for free in (1100, 100):  # The first run leaves a checkpoint of 1024 KiB.
        pretend_free_kib(monkeypatch, free)
        train()
    assert "too little" not in caplog.text and Path("run/step-2").is_dir()


def test_a_script_that_saves_by_itself_needs_no_room_for_our_checkpoints(monkeypatch):
    pretend_free_kib(monkeypatch, 1)
    take_a_step_with_adam(saves_itself=True)
    assert Path("run/finished.json").exists()


def test_a_limit_on_the_size_of_a_file_is_seen_at_the_first_step(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (600 << 10, 600 << 10))
    with pytest.raises(PreemptError, match="ulimit -f"):
        take_a_step_with_adam()
