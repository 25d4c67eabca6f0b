"""The job's journal, what its entries fold into, and the turns in which tasks answer through it."""

import concurrent.futures
import os
import time

import pytest

from preempt._base.waits import waits
from preempt._job.state import start
from preempt._job.state.job_history import fold
from preempt._job.state.journal import FOLDER, Journal
from preempt._job.state.turns import answer_once, my_turn


@pytest.fixture
def journal(tmp_path, monkeypatch):
    monkeypatch.setattr(waits, "turn_s", 0.5)
    monkeypatch.setattr(waits, "silence_s", 1.0)
    return Journal(None, str(tmp_path))


def entry(event, number, at=0.0, **fields):
    return {"event": event, "at": at, "job": "7.0", "start": number, **fields}


@pytest.mark.parametrize(
    ("later", "earlier", "repeats"),
    [
        ("1.0.0", "0.0.0", True),
        ("1.0:a.0", "0.3:b.2:c", True),
        ("0.1:a.0", "0.0:a.0", True),
        ("0.0.1:c", "0.0.0:c", True),
        ("0.1:a.0:d", "0.0:a.2:c", True),
        ("0.0.0", "0.0.0", False),
        ("0.0:b.0", "0.1:a.0", False),  # The next command, after a retry of the one before.
        ("0.2:b.0", "0.1:a.0", False),  # Its own retries.
        ("0.1:b.0", "0.0.0", False),
        ("0.0.2:d", "0.0.1:c", False),
        ("0.0.0:c", "0.0.1:c", False),  # Two torchruns that cannot be told apart.
    ],
)
def test_a_restart_repeats_only_the_work_of_its_own_launcher(later, earlier, repeats):
    assert start.repeats(later, earlier) == repeats


def test_stalls_count_in_a_row_and_for_one_command():
    endings = {"0.0.0": True, "1.0.0": False, "2.0.0": True, "3.0:a.0": True, "3.1:a.0": True}
    history = fold(entry("cut short", number, stalled=stalled) for number, stalled in endings.items())
    expected = {"0.0.0": 0, "1.0.0": 1, "2.0.0": 0, "3.0:b.0": 1, "3.2:a.0": 3, "4.0.0": 3, "5.0.0": 0}
    assert {number: history.stalls_before(start.Start("7", number)) for number in expected} == expected


def test_a_later_start_has_the_last_word_though_its_clock_is_behind():
    begun = entry("run", "0.0.0", at=9.0, dir="a", script="train", holds_work=True)
    assert list(fold([begun]).unfinished_runs) == ["a"]
    assert not fold([entry("run finished", "1.0.0", at=1.0, dir="a"), begun]).unfinished_runs


def test_stray_files_and_torn_lines_cost_only_themselves(journal, tmp_path):
    journal.add("death", node="n1")
    (ours,) = (tmp_path / FOLDER).glob("*/*")
    with ours.open("a") as file:
        file.write('\n{"event": "dea')
    journal.add("death", node="n2")
    for folder in (ours.parent, ours.parent.parent):
        (folder / ".DS_Store").write_bytes(b"\0\xff")
        (folder / f"._{ours.name}").write_bytes(b'\xff\n[]\n{"event": 1}')
        (folder / "folder.jsonl").mkdir()
    assert [each["node"] for each in journal.read()] == ["n1", "n2"]


@pytest.mark.parametrize(
    ("variables", "turn"),
    [
        ("SLURM_PROCID=0", 0),
        ("RANK=2", 2),
        ("SLURM_PROCID=8 SLURM_STEP_NUM_NODES=4 SLURM_NODEID=1 SLURM_LOCALID=0", 1),
        ("RANK=16 LOCAL_RANK=0 GROUP_RANK=2 SLURM_STEP_NUM_NODES=4 SLURM_NODEID=0 SLURM_LOCALID=0", 2),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_NODES=4 SLURM_NODEID=0 SLURM_LOCALID=1", 3),
        ("SLURM_PROCID=16 SLURM_STEP_NUM_NODES=9 SLURM_NODEID=8 SLURM_LOCALID=0", 4),
    ],
)
def test_the_first_ranks_of_two_other_nodes_come_after_rank_0(monkeypatch, variables, turn):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    assert my_turn() == turn


@pytest.mark.parametrize(
    ("turns", "has_begun", "worker"),
    [([3, 2, 1, 0], False, 0), ([3, 1], False, 1), ([3, 1], True, 1)],
    ids=["all are there", "task 0 is gone", "task 0 has died at work"],
)
def test_the_first_task_that_is_there_works_however_slowly_and_all_get_its_answer(
    journal, turns, has_begun, worker
):
    done = []
    if has_begun:
        journal.add("working", question="why")

    def call(turn):
        return answer_once(journal, "why", lambda: done.append(turn) or time.sleep(3) or turn, turn=turn)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert (list(pool.map(call, turns)), done) == ([worker] * len(turns), [worker])


def test_work_is_done_although_the_disk_hangs(journal, tmp_path, monkeypatch):
    monkeypatch.setattr(waits, "disk_s", 0.2)
    (tmp_path / FOLDER / "local").mkdir(parents=True)
    os.mkfifo(stalled := tmp_path / FOLDER / "local/other.jsonl")  # Whoever opens it waits.
    assert answer_once(journal, "why", lambda: "done") == "done"
    os.close(os.open(stalled, os.O_WRONLY))
