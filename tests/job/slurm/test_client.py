"""Slurm's answers as text, and commands that fail in ways that a healthy cluster cannot show."""

import os
from pathlib import Path

import pytest

from preempt._base.scheduler import JobState
from preempt._base.waits import waits
from preempt._job.slurm import client, requeue
from preempt._job.slurm.job import Allocation, parse_squeue

JOB = Allocation("7", "job", Path(), restarts=0, nodes="")
RUNNING = "7|RUNNING|2000|N/A|0|1|1|None|"


@pytest.mark.parametrize(
    ("rows", "state", "end_time"),
    [
        (RUNNING, "running", 2000),
        ("7|SIGNALING|NONE|995|0|1|1|None|", "preempted", None),
        ("7|RUNNING|2000|100|0|1|1|None|", "running", 2000),  # Suspended by gang scheduling, long ago.
        ("7|COMPLETING|2000|N/A|1|1|1|BeginTime|", "requeued", 2000),
        ("7|COMPLETING|2000|N/A|0|1|1|TimeLimit|", "time limit", 2000),
        ("7|COMPLETING|2000|995|0|1|1|None|", "cancelled", 2000),
        (f"{RUNNING}\n8|RUNNING|1010|995|0|1|1|None|", "preempted", 1010),
        ("a site's banner", "unknown", None),
    ],
)
def test_reading_squeue(rows, state, end_time):
    info = parse_squeue(rows, restarts=0, since=1000)
    assert (info.state.value, info.end_time) == (state, end_time)


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(waits, "requeue_pauses_s", (0, 0, 0))
    monkeypatch.setattr(client, "_prepared", None)
    monkeypatch.setattr(client, "_answers", set())

    def install(name, body):
        (tmp_path / name).write_text(
            f'#!/bin/sh\nPATH={os.defpath}\ncd {tmp_path}\necho "$*" >>{name}.calls\n{body}\n'
        )
        (tmp_path / name).chmod(0o755)
        return lambda: (tmp_path / f"{name}.calls").read_text().splitlines()

    return install


def test_a_missing_scontrol_leaves_the_command_to_run_by_hand(command):
    assert JOB.query().state is JobState.UNKNOWN
    result = requeue.requeue_job(JOB, JobState.UNKNOWN)
    assert not result.comes_back and result.problem.endswith("run: scontrol requeue 7")


def test_a_failing_scontrol_is_tried_three_times(command):
    command("squeue", f"echo '{RUNNING}'")
    calls = command("scontrol", "echo 'Access denied' >&2; exit 1")
    assert requeue.requeue_job(JOB, JobState.RUNNING, 99).problem.startswith("Access denied. To go on")
    assert calls() == ["requeue Incomplete 7"] * 3


def test_a_silent_controller_is_asked_until_it_answers(command):
    command("squeue", 'echo "7|RUNNING|2000|N/A|$(($(wc -l <scontrol.calls) / 6))|1|1|None|"')
    calls = command(
        "scontrol", "[ $(wc -l <scontrol.calls) = 6 ] || { echo 'Socket timed out' >&2; exit 1; }"
    )
    assert requeue.requeue_job(JOB, JobState.RUNNING, 99).comes_back
    assert len(calls()) == 6


def test_a_controller_that_has_never_answered_here_is_not_waited_for(command):
    """A container may have the commands, and no way to the controller."""
    calls = command("squeue", "echo 'Unable to contact slurm controller' >&2; exit 1")
    assert JOB.query().silent and JOB.query(patience_s=999).state is JobState.UNKNOWN
    assert len(calls()) == 4


def test_a_requeue_that_worked_despite_its_error_is_not_repeated(command):
    command("squeue", "echo '7|COMPLETING|2000|N/A|1|1|1|None|'")
    calls = command("scontrol", "exit 1")
    assert requeue.requeue_job(JOB, JobState.RUNNING).comes_back
    assert len(calls()) == 1


def test_a_limit_that_passes_between_query_and_requeue_takes_the_plain_form(command):
    command("squeue", 'echo "7|COMPLETING|2000|N/A|$(($(wc -l <scontrol.calls) - 1))|1|1|TimeLimit|"')
    calls = command("scontrol", "")
    assert requeue.requeue_job(JOB, JobState.RUNNING).comes_back
    assert calls() == ["requeue Incomplete 7", "requeue 7"]


def test_a_slow_command_is_ended_with_its_children(command, sandbox):
    command("scontrol", "sleep 999")
    assert client.run_command(["scontrol"], timeout_s=0.2).err == "scontrol gave no answer in 0.2 s"
