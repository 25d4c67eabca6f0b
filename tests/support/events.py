"""What the events of the tests' training scripts are written with."""

import os
import signal
import time
from pathlib import Path


def say(text):
    os.write(1, f"{text}\n".encode())


def send(name, pid=None):
    os.kill(pid or os.getpid(), signal.Signals[f"SIG{name}"])


def until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the awaited event never came"
        time.sleep(0.005)


def meet(name, rank, ranks):
    """Wait until all of `ranks` have come to `name`. In files: the next event may end the store's host."""
    Path("logs", f"met-{name}-{rank}").touch()
    until(lambda: all(Path("logs", f"met-{name}-{each}").exists() for each in ranks))
