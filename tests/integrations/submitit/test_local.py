"""Attached executors that need no cluster."""

import signal

import pytest
import submitit
from submitit.core.utils import FailedJobError

from preempt import PreemptError
from preempt.integrations.submitit import attach
from tests.integrations.submitit import work
from tests.support.events import at, hold
from tests.support.jobs import recorded
from tests.support.processes import wait_for


def executor(timeout_min=5, tasks=1, **options):
    made = attach(submitit.LocalExecutor("jobs"), **options)
    made.update_parameters(timeout_min=timeout_min, tasks_per_node=tasks)
    return made


def finish(*jobs):
    wait_for(lambda: all(job.done() for job in jobs), lambda: [job.stderr() for job in jobs], 180)


@pytest.mark.soak
def test_a_local_job_resumes_after_its_own_restart(here, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")  # The allocation around us, which is not ours to requeue.
    made = attach(submitit.AutoExecutor("jobs", cluster="local"), signal="USR1")
    made.update_parameters(timeout_min=5, local_setup=["export PREEMPT_KEEP=9"])
    warned = made.submit(work.count, [at(2, hold)])
    many, options = made.submit(work.again, 7), made.submit(work.describe)
    # This warning is the controller's own, halfway to the limit.
    timed = executor(timeout_min=0.25, signal="USR1").submit(work.Unguarded())
    wait_for(lambda: "holding" in (warned.stdout() or ""), warned.stderr)
    warned._process.send_signal(signal.SIGUSR1)
    finish(warned, many, options, timed)

    assert warned.result()["seen"] == [0, 0, 1, 1, 1, 1]
    assert warned.result()["dir"].is_relative_to(here / "preempt-runs")
    assert "job 77" not in warned.stderr()
    assert many.result() == 7
    assert "started again (restart 7)" in many.stderr()
    assert options.result()[0]["keep"] == 9
    assert timed.result() == 1


def test_a_local_job_that_stops_for_good_raises(here):
    cancelled = executor().submit(work.count, [at(2, hold)])
    staying = executor().submit(work.count, [at(2, work.warn)], requeue=False)
    wait_for(lambda: "holding" in (cancelled.stdout() or ""), cancelled.stderr)
    cancelled.cancel()
    finish(cancelled, staying)
    for job, text in [(cancelled, "was interrupted"), (staying, "got the warning signal")]:
        with pytest.raises(FailedJobError, match=f"{text}. To resume"):
            job.result()
        assert job.stderr().count("saved step 2") == 1


def test_a_job_that_never_gets_past_its_start_is_given_up(here):
    job = executor(mode="hands_off").submit(print, work.WarnedWhileUnpickled(99))
    finish(job)
    with pytest.raises(FailedJobError, match="3 attempts in a row have saved no new step"):
        job.result()


def test_each_job_of_an_array_has_its_own_folder(here):
    jobs = executor(dir="runs").map_array(lambda _: work.describe(), range(2))
    finish(*jobs)
    assert [job.result()[0]["dir"] for job in jobs] == [here / "runs/0", here / "runs/1"]


def test_a_rank_that_repeats_the_tasks_command_leaves_no_result(here):
    job = executor().submit(work.start_a_rank)
    finish(job)
    assert job.result() == (0, False)


def test_the_debug_executor_passes_the_options_on(here):
    job = attach(submitit.AutoExecutor("jobs", cluster="debug"), keep=5).submit(work.describe)
    assert (job.result()[0]["keep"], work.describe()[0]["keep"]) == (5, 2)


@pytest.mark.parametrize("size", [1, 2])
def test_submissions_that_share_a_folder_draw_one_warning(here, caplog, size):
    executor = attach(submitit.DebugExecutor("logs"), dir="runs")
    for expected in (0, 1, 1):
        executor.map_array(int, range(size))
        assert caplog.text.count("jobs share dir=") == expected


def test_bad_input_fails_in_attach(here, monkeypatch):
    with pytest.raises(PreemptError, match="Did you mean signal"):
        executor(sginal="USR1")
    with pytest.raises(PreemptError, match="cannot be caught"):
        executor(signal="KILL")
    with pytest.raises(PreemptError, match="Give it an instance"):
        attach(submitit.AutoExecutor)
    monkeypatch.setenv("PREEMPT_MODE", "manged")
    with pytest.raises(PreemptError, match="Did you mean managed"):
        executor()


SUBMITS_ITSELF = """
import pathlib, submitit
from preempt.integrations.submitit import attach

def train():
    import preempt
    seen = []
    with preempt.Guard(dir="run") as guard:
        guard.resume()
        for step in range(4):
            if step == 1:
                guard.request_stop()
            guard.step()
            seen.append(step)
    return seen

executor = attach(submitit.LocalExecutor("jobs"))
executor.update_parameters(timeout_min=5, setup=["while [ ! -e edited ]; do sleep 0.1; done"])
job = executor.submit(train)
pathlib.Path(__file__).write_text("# The file is edited while the job waits.")
pathlib.Path("edited").touch()
print("seen", job.result())
"""


def test_the_loops_of_a_function_from_the_main_script_go_on(sandbox):
    """cloudpickle sends such a function without the name of its file."""
    (sandbox.folder / "submit.py").write_text(SUBMITS_ITSELF)
    process = sandbox.python(sandbox.folder / "submit.py")
    assert process.wait() == 0 and "seen [0, 1, 2, 3]" in process.output, process.output
    assert recorded(sandbox.folder / "run", "resume", "step") == [0, 2]
