"""A fork server: it starts Python programs as real processes, forked from one that has imported torch.

A cold start costs each rank seconds of CPU. A forked rank has its own pid, session, signals and
interpreter exit, so only tests of start-up itself need a cold one.

A client connects to the server's socket, and sends a request with its three standard streams. The server
answers with the child's pid, and later with its exit code. This module imports only the standard library,
since clients are meant to start quickly.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import importlib.util
import itertools
import json
import os
import runpy
import select
import signal
import socket
import sys
import time
import weakref
from pathlib import Path

USUAL = (
    "cloudpickle",
    "pytest",
    "psutil",
    "numpy.random",
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
)
OURS = ("preempt.guard", "preempt._checkpoint.formats.sharded", "tests.support.events")
WITHOUT_PREEMPT = "-preempt"


def pidfd_open(pid):
    """conda's Python has no `os.pidfd_open`. The call has one number on all architectures."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).syscall(434, pid, 0)) < 0:
        raise OSError(ctypes.get_errno(), f"cannot watch process {pid}")
    return descriptor


class Child:
    """A process that the server at `address` has forked. `argv` is what would follow `python`.

    A `tied` child is killed, with its process group, if this process ends first.
    """

    def __init__(self, address, argv, *, cwd, env, streams=(0, 1, 2), tied=False):
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        weakref.finalize(self, connection.close)
        connection.settimeout(300)  # The server may still be importing.
        connection.connect(str(address))
        request = {"argv": argv, "cwd": str(cwd), "env": env, "tied": tied}
        socket.send_fds(connection, [json.dumps(request).encode()], streams)
        self.pid = int(connection.recv(32))
        self._connection, self._code = connection, None

    def poll(self):
        """The exit code, negative for a signal, or None while it runs."""
        if self._code is None:
            self._connection.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                self._code = int(self._connection.recv(32))
        return self._code

    def wait(self, timeout=600):
        select.select([self._connection], [], [], timeout)
        assert self.poll() is not None, f"waited {timeout} s for pid {self.pid} to end"
        return self._code


def stand_in(address):
    """Have the server run this Python's command line, and act as that process towards Slurm. Never returns.

    Slurm signals a task's every descendant, so the stand-in does that too.
    """
    import psutil

    def relay(signum, _frame):
        with contextlib.suppress(psutil.Error):
            task = psutil.Process(child.pid)
            for process in [*task.children(recursive=True), task]:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(signum)

    relayed = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
    signal.pthread_sigmask(signal.SIG_BLOCK, relayed)
    argv = list(itertools.dropwhile("-u".__eq__, sys.orig_argv[1:]))
    child = Child(address, argv, cwd=os.getcwd(), env=dict(os.environ), tied=True)
    for signum in relayed:
        signal.signal(signum, relay)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, relayed)
    code = child.wait()
    if code < 0 and "_PREEMPT_CHANNEL" in os.environ:
        end_orphans(child.pid)
    if -code in relayed:
        signal.signal(-code, signal.SIG_DFL)
    if code < 0:
        os.kill(os.getpid(), -code)
    os._exit(code)


def end_orphans(group):
    """A supervisor ends the workers of a killed rank, which hold its port. These are out of its reach."""
    import psutil

    orphans = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) == group:
                process.kill()
                orphans.append(pidfd_open(process.pid))
    for ended in orphans:
        select.select([ended], [], [], 10)


def serve(listener, owner):
    """Fork on each request. Returns it and its streams in the child, and exits when the `owner` has."""
    children = {}  # By a descriptor that becomes readable when the child ends.
    tied = {}  # Pids, by the connection whose end kills them.
    while owner not in (ready := select.select([owner, listener, *tied, *children], [], [])[0]):
        for connection in tied.keys() & ready:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(tied.pop(connection), signal.SIGKILL)
        for end in children.keys() & ready:
            pid, connection = children.pop(end)
            tell(connection, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            tied.pop(connection, None)
            connection.close()
            os.close(end)
        if listener in ready:
            connection = listener.accept()[0]
            data, streams, *_ = socket.recv_fds(connection, 1 << 20, 3)
            if not data:  # The client was killed.
                connection.close()
                continue
            request = json.loads(data)
            if (pid := os.fork()) == 0:
                os.setsid()
                tell(connection, os.getpid())  # From here, so that its process group exists by then.
                for each in (listener, connection, *(each for _, each in children.values())):
                    each.close()
                for descriptor in (owner, *children):
                    os.close(descriptor)
                return request, streams
            children[pidfd_open(pid)] = pid, connection
            if request["tied"]:
                tied[connection] = pid
            for descriptor in streams:
                os.close(descriptor)
    sys.exit()


def tell(connection, number):
    with contextlib.suppress(OSError):
        connection.send(b"%d" % number)


def become(request, streams):
    os.chdir(request["cwd"])
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(request["env"])
    if waits := sys.modules.get("preempt._base.waits"):  # It has read the server's environment.
        waits.waits.__init__(**json.loads(os.environ.get(waits.ENV, "{}")))
    # Fresh processes do not share their seeds.
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    argv, cwd = request["argv"], request["cwd"]
    # A guard tells runs apart by the variables of the frames above it, and would take these for the script's.
    del request, streams, descriptor
    if argv[0] == "-m":
        sys.argv, sys.path[0] = argv[1:], cwd
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = argv
        sys.path[0] = str(Path(sys.argv[0]).absolute().parent)
        runpy.run_path(sys.argv[0], run_name="__main__")


def spare_children_the_unloading_of_torch():
    """Unregistering torch's operators costs a child three times as much CPU as a short training does.

    Python still shuts down in full. Only the libraries' own finalizers and C++ destructors are left out.
    """
    gc.freeze()
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
    atexit.register(let_other_threads_rest)


def let_other_threads_rest():
    """A Gloo thread takes the GIL to free a collective's tensors, and aborts a Python that is shutting down.

    In a cold process, it gets the GIL during the finalizers that are left out here.
    """
    import psutil

    deadline, quiet = time.monotonic() + 10, 0
    while quiet < 3 and time.monotonic() < deadline:
        time.sleep(0.001)  # Frees the GIL, which makes a thread that waits for it runnable.
        with contextlib.suppress(psutil.Error):
            others = [each.id for each in psutil.Process().threads() if each.id != os.getpid()]
            quiet = 0 if any(psutil.Process(each).status() == "running" for each in others) else quiet + 1


def main(listener, owner_pid, *preload):
    owner = pidfd_open(int(owner_pid))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    for module in (*USUAL, *preload, *(() if WITHOUT_PREEMPT in preload else OURS)):
        if module != WITHOUT_PREEMPT and importlib.util.find_spec(module.partition(".")[0]):
            importlib.import_module(module)
    # torch 2.6's FSDP2 calls these on the CPU's stand-in for a stream, which lacks them.
    stream = importlib.import_module("torch.cpu").Stream
    for name in {"record_event", "wait_event"} - set(dir(stream)):
        setattr(stream, name, lambda *_: None)
    spare_children_the_unloading_of_torch()
    become(*serve(socket.socket(fileno=int(listener)), owner))


if __name__ == "__main__":
    main(*sys.argv[1:])
