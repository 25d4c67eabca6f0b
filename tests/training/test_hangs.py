"""Hangs that are found with no setting, and how the usual pace is learned."""

import pytest

from preempt._training.timing import Pace
from tests.support import internals
from tests.support.events import awaits_file, hang, sleeps
from tests.support.jobs import at, send


def paced(*stretches):
    pace = Pace()
    for seconds in stretches:
        pace.add(seconds, must_wait=True)
    return pace


def test_one_stall_is_forgotten_and_a_validation_is_not():
    epoch = [1] * 1000
    assert paced(*epoch, 300).step_s == 300
    assert paced(*epoch, 300, *epoch).step_s == 1
    assert paced(*epoch, 50, *epoch, 50, *epoch).step_s == 50
    assert paced(*epoch, 50, *epoch, 300, *epoch, 50, *epoch, 50, *epoch).step_s == 50
    assert paced(*epoch, 50, *epoch, 50, *epoch * 4).step_s == 1


def test_the_pace_goes_over_to_the_next_attempt():
    later = Pace()
    later.load(paced(*[1] * 500, 50, *[1] * 500, 50, 1).to_json())
    assert (later.step_s, later.longest_s) == (50, 50)


@pytest.mark.slow
def test_a_long_stall_is_shown_and_named_and_ends_nothing(job):
    env = internals.waits_env(stall_s=0.5)
    ranks = job.start(at(6, awaits_file("go"), rank=1), env=env, options={"peer_timeout_s": 5})
    ranks[1].wait_for_output("The others wait for rank 1")
    ranks[0].wait_for_output("no safe point has come for")  # Each rank has a timer of its own.
    (job.sandbox.folder / "go").touch()
    assert ranks.wait() == [0, 0], ranks.output
    assert "in wait_for" in ranks[1].output


@pytest.mark.slow
def test_a_validation_of_an_earlier_attempt_is_no_stall(job):
    validates = at("validation", sleeps(1), attempt=None)
    env = internals.waits_env(stall_s=0.5)
    job.run(validates, send("USR2", 6), codes=[75], env=env)
    assert "no safe point" not in job.run(validates, codes=[0], env=env)


@pytest.mark.slow
def test_the_job_ends_just_before_the_groups_timeout_would_end_it(job):
    output = job.run(at(6, hang, rank=1), codes=[75, 75], timeout_s=12, options={"peer_timeout_s": 2})
    assert "and its group's timeout is 12 s; the others wait for rank 1" in output
    assert job.events("end", "outcome") == ["hung"] and job.events("hang", "seconds")[0] > 10
