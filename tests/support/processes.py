"""Real processes for tests: ranks on loopback, bounded waits, and a check that none is left."""

import atexit
import base64
import collections
import contextlib
import fcntl
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import cloudpickle
import psutil

from tests.support import zygote

ROOT = Path(__file__).parents[2]
PACED = {"TESTS_PACED": "1"}
"""For an example that is to be interrupted from outside. See tests/support/site."""
WITHOUT_PREEMPT = zygote.WITHOUT_PREEMPT
"""As part of a `preload`: for a script that must do something before it imports this library."""
HUGGING_FACE = (
    "transformers.trainer",
    "transformers.models.bert.modeling_bert",
    "transformers.models.mixtral.modeling_mixtral",
    "torch.utils.tensorboard",
    "torchdata.stateful_dataloader",
    "datasets",
    "deepspeed",  # Accelerate imports it, if it is there.
)
"""One `preload` for the tests of the `Trainer` and of Accelerate, so that they share a fork server."""
_SHARED = "TESTS_SHARED_FOLDER"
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


def pack(value):
    """`value`, lambdas included, as one word that needs no quoting in a shell."""
    return base64.b64encode(cloudpickle.dumps(value)).decode()


def unpack(word):
    return cloudpickle.loads(base64.b64decode(word))


def calling(function, *args):
    """The arguments with which `python` calls `function`."""
    return [str(Path(__file__).with_name("call.py")), pack((function, args))]


def clean_env(**extra):
    """This environment without any surrounding job, kept on loopback and to one thread a process."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN)}
    env.update(
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}",
        PYTHONPATH=f"{ROOT}{os.pathsep}{ROOT / 'tests/support/site'}",
        PYTHONUNBUFFERED="1",
        OMP_NUM_THREADS="1",
        GLOO_SOCKET_IFNAME="lo",
        HF_HUB_OFFLINE="1",
        WANDB_MODE="offline",
        MLFLOW_DISABLE_TELEMETRY="true",
        RES_OPTIONS="timeout:1 attempts:1",
        # With no configuration, Slurm's commands would look for a controller in DNS.
        SLURM_CONF=os.devnull,
    )
    return env | {name: str(value) for name, value in extra.items()}


def shared_folder():
    """A private folder that the processes started from here share. It goes when the one that made it ends."""
    if _SHARED not in os.environ:
        # Not under TMPDIR: a socket's path holds 107 bytes at most.
        os.environ[_SHARED] = tempfile.mkdtemp(prefix="preempt-tests-", suffix=f"-{os.getpid()}", dir="/tmp")
        atexit.register(_remove_shared_folder, os.getpid())
    return Path(os.environ[_SHARED])


def _remove_shared_folder(owner):
    if os.getpid() == owner:  # A forked child has the exit handlers of its parent.
        shutil.rmtree(shared_folder())


def fork_server(preload=()):
    """The address of the server that has imported `preload`. The first caller starts it, for all workers."""
    address = shared_folder() / f"{zlib.crc32(repr(sorted(preload)).encode()):08x}.sock"
    with address.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not address.exists():
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(str(address))
                listener.listen()
                _start_fork_server(listener.fileno(), preload)
    return address


def _start_fork_server(listener, preload):
    owner = shared_folder().name.rpartition("-")[2]
    # A session of its own gets its own share of a busy machine.
    command = ["setsid", "--fork", sys.executable, zygote.__file__, str(listener), owner, *preload]
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    subprocess.run(command, pass_fds=[listener], env=clean_env(), cwd="/", check=True, timeout=60, **quiet)


def warm_tasks(preload=()):
    """With this in a Slurm job's environment, a Python that `srun` starts has its imports done.

    The task is then a stand-in, which passes signals and the exit code between Slurm and a forked process.
    That is unfit for tests of start-up, of `preempt run`, and of which processes Slurm signals.
    """
    return {"TESTS_WARM_TASKS": str(fork_server(preload))}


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
        """Start a script, with torch and `preload` imported already. Each `preload` costs a fork server."""
        log = self._logs / f"{next(self._count)}.log"
        argv = [str(script), *map(str, args)]
        with open(os.devnull) as nothing, log.open("a") as out:
            streams = nothing.fileno(), out.fileno(), out.fileno()
            child = zygote.Child(
                fork_server(preload), argv, cwd=self.folder, env=clean_env(**env or {}), streams=streams
            )
        return Process(log, child.pid, child.poll)

    def call(self, function, *args, env=None, preload=()):
        """Like `python`, for a function. It may be a lambda or a nested one."""
        return self.python(*calling(function, *args), env=env, preload=preload)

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
