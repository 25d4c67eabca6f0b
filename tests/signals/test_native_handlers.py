"""Handlers that Python does not know of: those of native code and of `faulthandler`."""

import ctypes
import faulthandler
import os
import signal
from signal import SIGUSR1, SIGUSR2

import pytest

import preempt
from preempt.signals import _native
from tests.support.processes import wait_for


def set_native_handler(signum):
    libc = ctypes.CDLL(None)
    libc.signal(signum, ctypes.cast(libc.getpid, ctypes.c_void_p))


@pytest.mark.parametrize(
    ("thief", "named"),
    [
        (set_native_handler, "native code in libc"),
        (faulthandler.register, "faulthandler.register"),
        (lambda signum: ctypes.CDLL(None).signal(signum, ctypes.c_void_p(1)), "native code"),
    ],
    ids=["function", "faulthandler", "ignored"],
)
def test_a_theft_is_undone_inside_the_step_and_named(sandbox, thief, named):
    def train():
        with preempt.Guard(dir="run") as guard:
            guard.resume()
            ours = _native.get_handler(SIGUSR2)
            thief(SIGUSR2)
            wait_for(lambda: _native.get_handler(SIGUSR2) == ours)
            os.kill(os.getpid(), SIGUSR2)
            guard.step()

    job = sandbox.call(train)
    assert job.wait() == 75 and (sandbox.folder / "run/step-1").exists(), job.output
    assert job.output.count(f"preempt: {named}") == 1 and "replaced the handler of SIGUSR2" in job.output


def test_a_handler_from_before_the_guard_keeps_the_spare_signal_and_gets_the_warning_back(sandbox):
    def train():
        for signum in (SIGUSR1, SIGUSR2):
            faulthandler.register(signum)
        with preempt.Guard(dir="run") as guard:
            guard.resume()
            signal.raise_signal(SIGUSR1)
            guard.step()
        signal.raise_signal(SIGUSR2)

    job = sandbox.call(train)
    assert job.wait() == 0 and job.output.count("most recent call first") >= 2, job.output
    assert job.output.count("Current thread") == 2 and "replaced" not in job.output


def test_os_system_is_no_thief(sandbox):
    def train():
        with preempt.Guard(dir="run") as guard:
            guard.resume()
            os.system("sleep 1.5")  # It ignores Ctrl-C meanwhile.
            guard.step()

    job = sandbox.call(train)
    assert job.wait() == 0 and "replaced" not in job.output, job.output
