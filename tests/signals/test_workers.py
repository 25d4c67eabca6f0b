"""DataLoader workers outlive the job's signals, and nothing else does."""

import signal
import sys
from pathlib import Path

import pytest

from preempt.signals._workers import shield_worker
from tests.support.processes import wait_for


@pytest.mark.parametrize(
    ("method", "how", "ending"),
    [
        ("fork", "guard", "terminated"),
        ("fork", "guard", "killed"),
        ("fork", "init", "terminated"),
        ("fork", "init, and no guard", "terminated"),
        ("spawn", "init, and no guard", "terminated"),
        ("spawn", "guard", "terminated"),
        ("spawn", "init", "terminated"),
        ("forkserver", "guard", "killed"),
    ],
)
def test_a_worker_outlives_outside_signals_but_not_its_parent(sandbox, method, how, ending):
    script = Path(__file__).with_name("workers_job.py")
    job = sandbox.python(script, method, how, ending, env={"PREEMPT_SIGNAL": "HUP"})
    assert job.wait() == (-signal.SIGKILL if ending == "killed" else 0), job.output
    pid = int(job.output.split("worker ")[1].split()[0])
    wait_for(lambda: pid not in [process.pid for process in sandbox.survivors()], "the worker to end", 10)


def test_shield_worker_leaves_the_main_process_alone():
    shield_worker()
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_the_module_imports_no_torch(sandbox):
    code = "import sys, preempt.signals._workers; sys.exit('torch' in sys.modules)"
    assert sandbox.start(sys.executable, "-c", code).wait() == 0
