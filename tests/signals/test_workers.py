"""DataLoader workers outlive the job's signals, and nothing else does."""

import signal
import sys

import pytest

from preempt.signals._workers import shield_worker
from tests.support.processes import wait_for

SCRIPT = """
import contextlib, multiprocessing, os, signal, subprocess, sys, threading, time

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP)
method, how, ending = sys.argv[1:]


def signal_from_outside(*pids):
    for signum in SIGNALS:
        subprocess.run(["sh", "-c", f"kill -{int(signum)} {' '.join(map(str, pids))}"], check=True)


if __name__ == "__mp_main__":
    if how == "guard":
        signal_from_outside(os.getpid())  # Before torch is imported.
    else:  # A thread that does not block the signals, as in a BLAS pool.
        threading.Thread(target=time.sleep, args=(300,), daemon=True).start()

from torch.utils.data import DataLoader
from preempt.signals._workers import shield_worker, shielding

if __name__ == "__main__":
    with shielding([signal.SIGHUP]) if how == "guard" else contextlib.nullcontext():
        init = None if how == "guard" else shield_worker
        loader = DataLoader(range(9), num_workers=1, multiprocessing_context=method, worker_init_fn=init)
        batches = iter(loader)
        (worker,) = batches._workers
        if how == "guard":
            signal_from_outside(worker.pid)
        next(batches)
        with open(f"/proc/{worker.pid}/stat") as stat:
            server = {int(stat.read().rpartition(")")[2].split()[1])} - {os.getpid()}
        signal_from_outside(worker.pid, *server)
        assert [next(batches).item() for _ in range(7)] == list(range(1, 8))
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
        print(f"worker {worker.pid} lives")

        if ending == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        worker.terminate()
        worker.join(30)
        assert worker.exitcode == 0, worker.exitcode
        if method == "fork":
            other = multiprocessing.get_context(method).Process(target=time.sleep, args=(60,))
            other.start()
            program = subprocess.Popen(["sleep", "60"])
            subprocess.run(["sh", "-c", f"kill {other.pid} {program.pid}"], check=True)
            other.join(30)
            assert (other.exitcode, program.wait(30)) == (-signal.SIGTERM, -signal.SIGTERM)
    assert not hasattr(multiprocessing.Process.start, "__wrapped__")
"""


@pytest.mark.parametrize(
    ("method", "how", "ending"),
    [
        ("fork", "guard", "terminated"),
        ("fork", "guard", "killed"),
        ("fork", "init", "terminated"),
        ("spawn", "guard", "terminated"),
        ("spawn", "init", "terminated"),
        ("forkserver", "guard", "killed"),
    ],
)
def test_a_worker_outlives_outside_signals_but_not_its_parent(sandbox, method, how, ending):
    script = sandbox.folder / "job.py"
    script.write_text(SCRIPT)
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
