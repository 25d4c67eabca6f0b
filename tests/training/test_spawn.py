import atexit
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import preempt
from tests.support.events import hold, raises, say
from tests.support.jobs import TRAIN, at, send
from tests.support.processes import free_port, pack, wait_for

SPAWNED = TRAIN.with_name("spawned.py")


def spawn(sandbox, work):
    return sandbox.python(Path(__file__).with_name("parent.py"), pack(work))


def test_success_is_silent_however_slowly_the_last_one_exits(sandbox):
    def work(rank):
        if rank:
            atexit.register(lambda: (time.sleep(6), Path("done").touch()))

    parent = spawn(sandbox, work)
    assert (parent.wait(), parent.output) == (0, "")
    assert (sandbox.folder / "done").exists()


def test_the_first_error_is_raised_and_the_rest_get_term_then_kill(sandbox):
    def work(rank):
        if rank == 0:
            signal.signal(signal.SIGTERM, lambda *_: Path("termed").touch())
            subprocess.Popen(["sleep", "999"])
            Path("ready").touch()
            time.sleep(999)
        wait_for(Path("ready").exists)
        raise KeyError("first")

    parent = spawn(sandbox, work)
    assert parent.wait() == 1
    assert "on rank 1:" in parent.output and parent.output.endswith("KeyError: 'first'\n")
    assert (sandbox.folder / "termed").exists()


@pytest.mark.parametrize(
    ("death", "told"),
    [
        (lambda _: sys.exit(3), "rank 1 exited with code 3"),
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), "rank 1 was killed by SIGKILL"),
        (raises(ValueError(lambda: 0)), "rank 1 failed: ValueError: <function"),
    ],
)
def test_a_death_with_no_error_to_pass_on_is_named(sandbox, death, told):
    parent = spawn(sandbox, lambda rank: death(rank) if rank else time.sleep(999))
    assert parent.wait() == 1
    assert f"PreemptError: {told}" in parent.output


def test_children_end_with_a_killed_parent(sandbox):
    parent = spawn(sandbox, lambda rank: (say(f"up {rank}"), time.sleep(999)))
    for rank in range(2):
        parent.wait_for_output(f"up {rank}")
    parent.signal(signal.SIGKILL)
    sandbox.close()


def test_a_warning_to_the_parent_during_imports_stops_the_ranks(job):
    parent = job.sandbox.python(
        SPAWNED, job.spec(at(1, hold), before=lambda _: os.kill(os.getppid(), signal.SIGUSR2)), 2, free_port()
    )
    assert parent.wait() == 75, parent.output
    assert f"the parent saw warning at step 1 in {job.dir}/step-1" in parent.output
    job.finishes_exactly()


@pytest.mark.parametrize(
    ("event", "code", "told"),
    [
        (at(3, raises(KeyError("real")), rank=1), 1, "KeyError: 'real'"),
        (send("KILL", 3, rank=0), 75, "vanished"),
    ],
)
def test_the_parent_gives_the_true_reason(job, event, code, told):
    parent = job.sandbox.python(SPAWNED, job.spec(event), 2, free_port())
    assert parent.wait() == code, parent.output
    assert told in parent.output
    assert parent.output.count("Traceback (") == (2 if code == 1 else 0)  # The child's, and the parent's.


@pytest.mark.parametrize("bad", [{"fn": 3}, {"args": "x"}, {"nprocs": 0}])
def test_bad_arguments_are_named(bad):
    with pytest.raises(preempt.PreemptError, match=f"^{next(iter(bad))}="):
        preempt.spawn(**{"fn": print, **bad})
