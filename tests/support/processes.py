"""Real processes for tests: ranks on loopback, bounded waits, and a check that none is left."""

import atexit
import collections
import contextlib
import functools
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PACED = {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests/support/pace'}"}
"""For an example that is to be interrupted from outside."""
_FOREIGN = ("SLURM_", "SBATCH_", "PREEMPT_", "_PREEMPT_", "PYTEST_", "TORCHELASTIC_", "PYTHONDONTWRITE")


def wait_for(condition, what="the awaited event", timeout=90):
    """Poll until `condition()` is true, and return its value. `what` may be a function, for a late look."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what() if callable(what) else what}")
        time.sleep(0.01)
    return value


def free_port():
    """A free loopback port below the range that the kernel hands to outgoing connections.

    A job binds it seconds later, and again after a requeue. So a name keeps other test processes off it.
    """
    for offset in _port_offsets:
        port = 20000 + (os.getpid() * 251 + offset) % 12000
        with socket.socket() as probe, socket.socket(socket.AF_UNIX) as claim, contextlib.suppress(OSError):
            claim.bind(f"\0preempt-test-port-{port}")
            probe.bind(("127.0.0.1", port))
            _port_claims.append(claim.detach())
            if len(_port_claims) > 32:
                os.close(_port_claims.popleft())
            return port


_port_offsets = itertools.count()
_port_claims = collections.deque()


def clean_env(**extra):
    """This environment without any surrounding job, kept on loopback and to one thread a process."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN)}
    env.update(
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}",
        PYTHONPATH=str(ROOT),
        PYTHONUNBUFFERED="1",
        OMP_NUM_THREADS="1",
        GLOO_SOCKET_IFNAME="lo",
        RES_OPTIONS="timeout:1 attempts:1",
        # With no configuration, Slurm's commands would look for a controller in DNS.
        SLURM_CONF=os.devnull,
    )
    return env | {name: str(value) for name, value in extra.items()}


@functools.cache
def _zygote(preload):
    command = [sys.executable, str(Path(__file__).with_name("zygote.py")), *preload]
    # A session of its own gets its own share of a busy machine.
    server = subprocess.Popen(
        command, stdin=subprocess.PIPE, env=clean_env(), cwd="/", start_new_session=True
    )
    atexit.register(lambda: (server.stdin.close(), server.wait(30)))
    return server


class Process:
    """A process in its own session, with its output in a file."""

    def __init__(self, log, pid, poll):
        self.log, self.pid, self.poll = log, pid, poll

    @property
    def output(self):
        return self.log.read_text(errors="replace") if self.log.exists() else ""

    def signal(self, signum):
        os.kill(self.pid, signum)

    def wait(self, timeout=90):
        """The exit code: negative for a signal."""
        wait_for(lambda: self.poll() is not None, lambda: f"{self.log.name} to end:\n{self.output}", timeout)
        return self.poll()

    def wait_for_output(self, text, timeout=90):
        wait_for(lambda: text in self.output, lambda: f"{text!r} in:\n{self.output}", timeout)


class Ranks(list):
    """The processes of one job, by rank."""

    @property
    def output(self):
        return "".join(process.output for process in self)

    def wait(self, timeout=90):
        """The exit codes."""
        wait_for(lambda: None not in [p.poll() for p in self], lambda: f"the ranks:\n{self.output}", timeout)
        return [process.poll() for process in self]


class Sandbox:
    """Starts processes in one folder. Whatever runs there afterwards has leaked."""

    def __init__(self, folder):
        self.folder = Path(folder).resolve()
        self._logs = self.folder / "logs"
        self._logs.mkdir(parents=True, exist_ok=True)
        self._count = itertools.count()

    def start(self, *command, env=None):
        """Start any command, cold."""
        log = self._logs / f"{next(self._count)}.log"
        with log.open("a") as out:
            child = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                cwd=self.folder,
                env=clean_env(**env or {}),
                start_new_session=True,
            )
        return Process(log, child.pid, child.poll)

    def python(self, script, *args, env=None, preload=()):
        """Start a script, with torch and the modules in `preload` imported already."""
        log = self._logs / f"{next(self._count)}.log"
        argv = [str(script), *map(str, args)]
        request = {"argv": argv, "cwd": str(self.folder), "env": clean_env(**env or {}), "log": str(log)}
        server = _zygote(tuple(preload))
        server.stdin.write(json.dumps(request).encode() + b"\n")
        server.stdin.flush()
        pid, code = Path(f"{log}.pid"), Path(f"{log}.code")
        wait_for(pid.exists, "the fork server")
        return Process(log, int(pid.read_text()), lambda: int(code.read_text()) if code.exists() else None)

    def ranks(self, script, *args, size=2, env=None, preload=()):
        """Start a script `size` times, with the environment that `init_process_group` reads."""
        shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **(env or {})}
        return Ranks(
            self.python(script, *args, env={"RANK": rank, "LOCAL_RANK": rank, **shared}, preload=preload)
            for rank in range(size)
        )

    def survivors(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.pid != os.getpid() and Path(process.cwd()).is_relative_to(self.folder):
                    found.append(process)
        return found

    def close(self, patience=10):
        """Fail if a process is left, after ending it."""
        try:
            wait_for(lambda: not self.survivors(), lambda: f"{self.survivors()} to end", patience)
        finally:
            for process in self.survivors():
                with contextlib.suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)
