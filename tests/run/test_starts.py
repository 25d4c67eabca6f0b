"""Which commands a job skips when it is started again."""

import dataclasses

import pytest

from preempt._run import starts
from preempt.slurm.job import Allocation


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("ENVIRONMENT", "BATCH")
    return lambda number: dataclasses.replace(Allocation("7", "job", tmp_path, 0, ""), restarts=number)


def run(job, command="train", task=0, *, ends=True):
    """Returns whether the command was skipped."""
    marks = starts.CommandMarks(job, task, [command])
    if not (skipped := marks.was_completed()) and ends:
        marks.note_success(trained=command == "train")
    return skipped


def test_only_a_training_is_skipped_and_in_every_later_start(start):
    skipped = [[run(start(number), each) for each in ("stage", "train")] for number in range(3)]
    assert skipped == [[False, False], [False, True], [False, True]]


@pytest.mark.parametrize(
    "cut",
    [
        lambda job: run(job, "evaluate", ends=False),
        lambda job: run(job, task=1, ends=False),
        lambda job: starts.note_requeue(job, stalled=False),
    ],
    ids=["a later command", "another task", "a requeue"],
)
def test_nothing_is_skipped_after_a_start_that_was_cut_short(start, cut):
    run(start(0))
    cut(start(0))
    assert not run(start(1))


def test_the_same_line_is_another_command_the_second_time_or_with_other_variables(start, monkeypatch):
    run(start(0))
    monkeypatch.setenv("MASTER_PORT", "2")
    assert [run(start(1)), run(start(1), ends=False)] == [True, False]
    monkeypatch.setenv("SEED", "2")
    assert not run(start(2))


def test_stalls_count_in_a_row(start):
    for number, stalled in enumerate([True, False, True, True]):
        starts.note_requeue(start(number), stalled=stalled)
    assert [starts.stalls(start(number)) for number in range(5)] == [0, 1, 0, 1, 2]
