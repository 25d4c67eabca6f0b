"""Faults of a real mount, which pass or last; and a node that has yet to see a name."""

import pytest
import torch

from preempt import Guard
from preempt._base import storage_errors
from preempt._base.launch_context import RunContext
from preempt._checkpoint.tracking.tracked import Tracked
from preempt.errors import CheckpointError
from tests.checkpoint.helpers import Run
from tests.support.faulty_disk import FaultyDisk
from tests.support.jobs import send


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(storage_errors, "PAUSES_S", [0.01] * 5)


def own_file(folder):
    torch.save(torch.ones(5000), folder / "mine.pt")


def save(run, step):
    return run.save(step, [own_file], state={"value": step, "w": torch.ones(5000)})


def test_a_passing_fault_at_any_point_of_a_save_costs_nothing(disk):
    run = Run(disk.path / "run")
    faults = [
        ("mkdir", "staging"),
        *((operation, "state.bin") for operation in ("create", "write", "fsync")),
        *((operation, "mine.pt") for operation in ("create", "write", "open")),
        ("write", "manifest"),
        ("rename", "staging"),
    ]
    for step, (operation, path) in enumerate(faults, 1):
        disk.fail("ESTALE" if step % 2 else "EIO", operation=operation, path=path, times=3)
        assert save(run, step).path.name == f"step-{step}"
        disk.heal()
        assert run.value() == step
    assert [name for name in run.names() if name.startswith("step")] == ["step-8", "step-9"]


@pytest.mark.parametrize(("error", "within_s", "tries"), [("EIO", 99, 6), ("EIO", 0, 3), ("EDQUOT", 99, 1)])
def test_a_save_is_tried_again_only_while_that_may_help(disk, error, within_s, tries):
    run, calls = Run(disk.path / "run"), []
    disk.fail(error, operation="write", path="state.bin")
    with pytest.raises(CheckpointError, match=r"could not save .*state\.bin"):
        run.manager.save(Tracked({}), step=1, info={}, private=None, hooks=[calls.append], within_s=within_s)
    assert (len(calls), run.names()) == (tries, [])


def test_a_passing_fault_at_any_point_of_a_restore_costs_nothing(disk):
    run = Run(disk.path / "run")
    for step in (1, 2):
        save(run, step)
    faults = [("readdir", "run$"), ("readdir", "step-2$"), ("write", "probe"), ("getattr", "step-2$")]
    faults += [(op, name) for op in ("open", "read") for name in ("manifest", "state.bin", "rank-0", "mine")]
    for operation, path in faults:
        disk.fail("EIO", operation=operation, path=path, times=3)
        assert run.value() == 2, (operation, path)
        disk.heal()
        assert run.names() == ["step-1", "step-2"]


def test_a_fault_between_the_check_and_the_load_costs_nothing(disk, monkeypatch):
    run, verify = Run(disk.path / "run"), Run(disk.path / "run").manager._verify
    save(run, 1)

    def then_fail(path):
        damage = verify(path)
        disk.fail("EIO", operation="read", path="state.bin", times=3)
        return damage

    monkeypatch.setattr(run.manager, "_verify", then_fail)
    assert run.value() == 1


def test_a_lasting_read_error_is_no_damage_and_loads_nothing_older(disk):
    run = Run(disk.path / "run")
    for step in (1, 2):
        save(run, step)
    disk.fail("EIO", operation="read", path="step-2/preempt/state.bin")
    with pytest.raises(
        CheckpointError, match=r"step-2/preempt/state\.bin cannot be read: Input/output error"
    ):
        run.value()
    assert run.names() == ["step-1", "step-2"]


@pytest.mark.parametrize("name", ["step-2", "step-2/preempt-manifest.json", "step-2/preempt/state.bin"])
def test_a_name_that_this_node_remembers_as_missing_is_waited_for(tmp_path, name):
    with FaultyDisk(tmp_path / "node", cache_s=1) as node:
        elsewhere = Run(node.backing / "run")
        for step in (1, 2):
            save(elsewhere, step)
        (elsewhere.folder / name).rename(tmp_path / "aside")
        assert not (node.path / "run" / name).exists()
        (tmp_path / "aside").rename(elsewhere.folder / name)
        assert Run(node.path / "run").value() == 2
        assert elsewhere.names() == ["step-1", "step-2"]


def test_one_ranks_write_error_in_a_stop_has_all_ranks_try_again(job, disk):
    job.dir = disk.path / "run"
    disk.fail("EIO", operation="write", path="rank-1.bin", times=1)
    output = job.run(send("USR2", 3, rank=1), codes=[75, 75])
    assert output.count("trying again") == 1
    assert job.events("save", "kind") == ["stop"]
    job.finishes_exactly()


@pytest.mark.parametrize("name", ["record", "run.json", "finished", "lock"])
def test_a_passing_fault_in_a_runs_own_files_changes_nothing(disk, name, monkeypatch, as_new_jobs):
    def start(restarts):
        context = RunContext.current().to_env(root=str(disk.path), restarts=restarts)
        for variable, value in context.items():
            monkeypatch.setenv(variable, value)
        with Guard(dir=disk.path, name="run") as guard:
            guard.resume(state={})
            return guard.run_id, guard.restarts, guard.finished

    run_id, *_ = start(0)
    disk.fail("EIO", operation="open", path=name, times=2)
    assert start(1) == (run_id, 1, True)
