"""A signal to the job's whole tree does not cost the save, whatever helper processes the step needs."""

import itertools
import multiprocessing
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import preempt
from tests.support.processes import wait_for
from tests.tools.conftest import Commands

JOB = Path(__file__).with_name("helpers_job.py")
CODES = {"SIGUSR2": 75, "SIGTERM": 143}
USUAL = [
    ("fork", "inside", "SIGUSR2", False),
    ("fork", "before", "SIGTERM", False),
    ("spawn", "before", "SIGUSR2", False),
    ("forkserver", "inside", "SIGTERM", False),
    ("spawn", "first", "SIGTERM", True),
    ("fork", "first", "SIGTERM", True),
]
GRID = [
    (method, when, name, supervised)
    for method, name in itertools.product(("fork", "spawn", "forkserver"), CODES)
    for when, supervised in (("first", True), ("inside", True), ("before", False), ("inside", False))
]


def saved_steps(sandbox):
    return [int(path.name.removeprefix("step-")) for path in sandbox.folder.glob("run/step-*")]


@pytest.mark.parametrize(
    ("method", "when", "name", "supervised"),
    [pytest.param(*case, marks=() if case in USUAL else pytest.mark.soak) for case in GRID],
)
def test_pools_executors_and_managers_reach_the_save(sandbox, method, when, name, supervised):
    if supervised:
        job = sandbox.start(
            sys.executable, "-m", "preempt", "run", "--", sys.executable, JOB, method, when, name
        )
    else:
        job = sandbox.python(JOB, method, when, name)
    assert job.wait() == CODES[name], job.output
    assert saved_steps(sandbox) in ([3], [4]), job.output
    assert "Traceback" not in job.output and "resource_tracker" not in job.output


def with_no_guard(sandbox, body):
    """Runs `body` cold and without torch, in a script that has the shield and no open guard."""
    script = sandbox.folder / "script.py"
    lines = "".join(f"    {line}\n" for line in body.strip().splitlines())
    script.write_text(
        "from preempt.signals._workers import shield_new_workers\n"
        "import ctypes, multiprocessing as mp, os, signal, subprocess, sys, time\n"
        "def busy(call):\n    open('busy', 'w').close()\n    eval(call)\n"
        "def start(pool, call):\n    result = pool.apply_async(busy, (call,))\n"
        "    while not os.path.exists('busy'):\n        time.sleep(0.01)\n    return result\n"
        f"if __name__ == '__main__':\n    shield_new_workers([])\n{lines}"
    )
    return sandbox.start("env", "--default-signal=INT", sys.executable, script)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_the_owner_terminates_a_worker_and_a_worker_its_programs(sandbox, method):
    body = f"""
pool = mp.get_context({method!r}).Pool(1)
assert pool.apply(os.system, ("kill $$; sleep 300",)) == signal.SIGTERM
start(pool, "time.sleep(300)")
(worker,) = mp.active_children()
pool.terminate()
assert worker.exitcode == -signal.SIGTERM, worker.exitcode
assert "torch" not in sys.modules
"""
    job = with_no_guard(sandbox, body)
    assert job.wait() == 0, job.output


@pytest.mark.parametrize("ending", ["pool.terminate()", "pass"])
def test_a_worker_that_keeps_the_gil_is_terminated_too(sandbox, ending):
    call = "[ctypes.PyDLL(None).sleep(300) for _ in range(1)] and sum(range(10**15))"
    job = with_no_guard(sandbox, f"pool = mp.Pool(1)\nstart(pool, {call!r})\n{ending}")
    assert job.wait() == 0, job.output


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_no_helper_outlives_a_killed_owner(sandbox, method):
    body = f"""
context = mp.get_context({method!r})
pool, manager = context.Pool(1), context.Manager()
start(pool, "time.sleep(300)")
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert with_no_guard(sandbox, body).wait() == -signal.SIGKILL
    wait_for(lambda: not sandbox.survivors(), lambda: f"{sandbox.survivors()} to end", 30)


def test_a_worker_catches_no_signal_while_python_shuts_down(sandbox):
    script = sandbox.folder / "script.py"
    script.write_text(
        """
import atexit, multiprocessing as mp, shutil
from preempt.signals._workers import shield_new_workers
if __name__ == "__main__":
    shield_new_workers([])
    pool = mp.get_context("spawn").Pool(1)
    pool.apply(shutil.copy, ("/proc/self/status", "working"))
    pool.close()
    pool.join()
else:
    atexit.register(shutil.copy, "/proc/self/status", "exiting")  # Runs after the hooks of the worker.
"""
    )
    job = sandbox.start(sys.executable, script)
    assert job.wait() == 0, job.output

    def caught(moment):
        mask = int((sandbox.folder / moment).read_text().split("SigCgt:")[1].split()[0], 16)
        return {each for each in signal.valid_signals() if mask >> (each - 1) & 1}

    assert caught("working") >= {signal.SIGTERM, signal.SIGUSR2, signal.SIGRTMAX - 3}
    assert caught("exiting") == set()


def test_ctrl_c_reaches_a_worker_while_no_guard_is_open(sandbox):
    body = """
pool = mp.Pool(1)
start(pool, "time.sleep(300)")
(worker,) = mp.active_children()
os.kill(worker.pid, signal.SIGINT)
while worker in mp.active_children():
    time.sleep(0.01)
"""
    job = with_no_guard(sandbox, body)
    assert job.wait() == 0 and "KeyboardInterrupt" in job.output, job.output


def test_a_worker_that_is_terminated_while_it_puts_up_its_shield_ends(sandbox):
    body = """
from preempt.signals._shield import _Shield
def handle_signals_late(shield, handle_signals=_Shield.handle_signals):
    while not shield._terminated:
        time.sleep(0.01)
    time.sleep(0.2)  # The thread that acts on the request gets the time to be first.
    handle_signals(shield)
_Shield.handle_signals = handle_signals_late
pool = mp.Pool(1)
(worker,) = mp.active_children()
pool.terminate()
assert worker.exitcode == -signal.SIGTERM
"""
    job = with_no_guard(sandbox, body)
    assert job.wait(20) == 0, job.output


def test_terminated_workers_leave_no_descriptor_to_the_garbage_collector(sandbox):
    body = """
import gc
gc.disable()
counts = []
for _ in range(3):
    child = mp.Process(target=time.sleep, args=(300,))
    child.start()
    child.terminate()
    child.join(30)
    assert child.exitcode == -signal.SIGTERM
    counts.append(len(os.listdir("/proc/self/fd")))
assert len(set(counts)) == 1, counts
"""
    job = with_no_guard(sandbox, body)
    assert job.wait() == 0, job.output


NESTED = """
def leaf(signum):
    os.killpg(0, signum)

def task(signum):
    with ProcessPoolExecutor(1, mp.get_context("fork")) as inner:
        inner.submit(leaf, signum).result(60)

if __name__ == "__main__":
    import preempt

    method, name = sys.argv[1:]
    with preempt.Guard(dir="run") as guard, ProcessPoolExecutor(1, mp.get_context(method)) as outer:
        guard.resume()
        while guard.steps < 1000:
            outer.submit(task, signal.Signals[name] if guard.steps == 2 else 0).result(60)
            guard.step()
"""


@pytest.mark.parametrize(("method", "name", "code"), [("spawn", "SIGTERM", 143), ("fork", "SIGINT", 130)])
def test_the_workers_of_a_worker_have_the_shield_too(sandbox, method, name, code):
    script = sandbox.folder / "script.py"
    imports = (
        "import multiprocessing as mp, os, signal, sys\nfrom concurrent.futures import ProcessPoolExecutor\n"
    )
    script.write_text(imports + NESTED)
    job = sandbox.python(script, method, name)
    assert job.wait() == code and saved_steps(sandbox) == [3], job.output


def test_a_child_with_a_handler_for_every_signal_still_gets_its_sigterm(sandbox):
    body = """
def child():
    for signum in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(signum, lambda signum, _: signum == signal.SIGTERM and os._exit(3))
    ready.set()
    time.sleep(300)
ready = mp.Event()
process = mp.get_context("fork").Process(target=child, daemon=True)
process.start()
assert ready.wait(30)
process.terminate()
process.join(30)
assert process.exitcode == 3
"""
    job = with_no_guard(sandbox, body)
    assert job.wait() == 0, job.output


def test_a_module_of_the_users_may_be_called_multiprocess(sandbox):
    (sandbox.folder / "multiprocess.py").touch()
    body = (
        "import multiprocess\nfrom preempt.signals._workers import shielding\nwith shielding([]):\n    pass"
    )
    job = with_no_guard(sandbox, body)
    assert job.wait() == 0, job.output


def use_loky():
    from joblib.externals.loky import get_reusable_executor

    with preempt.Guard(dir="run") as guard:
        guard.resume()
        executor = get_reusable_executor(1)
        worker = executor.submit(os.getpid).result(60)
        try:
            while guard.steps < 1000:
                if guard.steps == 2:
                    subprocess.run(["sh", "-c", "trap '' TERM USR1; kill -USR1 0; kill 0"], check=True)
                assert executor.submit(os.getpid).result(60) == worker
                guard.step()
        finally:
            (process,) = (each for each in multiprocessing.active_children() if each.pid == worker)
            process.terminate()
            wait_for(lambda: not psutil.pid_exists(worker) or process.exitcode is not None)
            print("the worker has obeyed")


def test_lokys_workers_outlive_the_jobs_signals_and_obey_their_owner(sandbox):
    job = sandbox.call(use_loky)
    assert job.wait() == 143 and saved_steps(sandbox) == [3], job.output
    assert "the worker has obeyed" in job.output and "resource_tracker" not in job.output


def produce(requests, answers):
    preempt.shield_worker()
    while True:
        answers.put(requests.get())


def need_a_process(when):
    requests, answers = multiprocessing.Queue(), multiprocessing.Queue()
    child = multiprocessing.Process(target=produce, args=(requests, answers), daemon=True)
    if when == "first":
        child.start()
    guard = preempt.Guard(dir="run")
    if when == "before":
        child.start()
    try:
        with guard:
            guard.resume()
            while guard.steps < 1000:
                if guard.steps == 2:
                    subprocess.run(["sh", "-c", "trap '' TERM; kill 0"], check=True)
                requests.put(guard.steps)
                assert answers.get(timeout=30) == guard.steps
                guard.step()
    finally:
        child.terminate()
        child.join(30)
        print("the child has ended with", child.exitcode)


@pytest.mark.parametrize("when", ["first", "before"])
def test_a_process_of_the_scripts_own_can_shield_itself_and_still_obeys(sandbox, when):
    job = sandbox.call(need_a_process, when)
    assert job.wait() == 143 and saved_steps(sandbox) == [3], job.output
    assert "the child has ended with -15" in job.output


def start_pools_first():
    with multiprocessing.Pool(1), multiprocessing.Pool(1, preempt.shield_worker) as shielded:
        shielded.apply(int)
        with preempt.Guard(dir="run") as guard:
            guard.resume()


def test_in_a_job_the_guard_names_the_workers_that_have_no_shield(sandbox):
    job = sandbox.call(start_pools_first, env={"SLURM_JOB_ID": "1"})
    assert job.wait() == 0, job.output
    assert re.search(r"preempt: \w+Worker-1 started before the Guard", job.output), job.output


@pytest.mark.parametrize("needs_a_program", [False, True])
def test_the_drill_signals_the_whole_tree(sandbox, needs_a_program):
    cli = Commands(sandbox)
    command = cli.warm(JOB.with_name("drilled_job.py"), "program" if needs_a_program else "")
    output = cli.run("drill", "--steps", 12, "--stops", 2, "--", *command, code=int(needs_a_program))
    assert ("raised BrokenPipeError" in output) == needs_a_program, output


def map_a_dataset():
    import datasets

    def signal_the_job(row):
        os.killpg(0, signal.SIGTERM)
        return {"worker": os.getpid()}

    with preempt.Guard(dir="run") as guard:
        guard.resume()
        while guard.steps < 1000:
            if guard.steps == 2:
                mapped = datasets.Dataset.from_dict({"x": [1, 2]}).map(signal_the_job, num_proc=2)
                assert len(mapped) == 2 and os.getpid() not in list(mapped["worker"])
            guard.step()


def test_the_workers_of_datasets_map_outlive_the_jobs_signals(sandbox):
    pytest.importorskip("datasets")
    job = sandbox.call(map_a_dataset)
    assert job.wait() == 143 and saved_steps(sandbox) == [3], job.output
    assert "Traceback" not in job.output
