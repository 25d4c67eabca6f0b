"""Starting the workers of loaders, pools and managers behind a shield, and terminating them through it.

`import preempt` patches `multiprocessing`, since pools are often made before the guard. A worker is a
`Process` whose target comes from one of a few known modules, and all other children stay as they are. A fork
hook would need no patch, but it cannot tell a worker from any other child, and never runs for a spawned one.

The parent blocks the signals while it starts a worker, which is then safe from its first instruction until
`_shield` takes over. From then on `os.kill`, which every kind of `terminate()` ends in, gives a worker
`TERMINATE` in place of SIGTERM.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from preempt import _threads
from preempt import _torch_private as private
from preempt._imports import when_imported
from preempt.config import Config, signal_number
from preempt.errors import ConfigError
from preempt.signals import _shield
from preempt.signals._registry import on_main_thread, registry
from preempt.signals._shield import FORCE, TERMINATE

_ALWAYS = frozenset({signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT})
_LOADERS = ("torch.utils.data.", "torchdata.stateful_dataloader.")
_POOLS = (
    "multiprocessing.pool",
    "multiprocessing.managers",
    "concurrent.futures.process",
    "torch.multiprocessing.pool",
    "multiprocess.pool",
    "multiprocess.managers",
    "loky.process_executor",
    "joblib.externals.loky.process_executor",
)
_TRACKER_STARTERS = {
    "multiprocessing": (
        "multiprocessing.util",
        "loky.backend.resource_tracker",
        "joblib.externals.loky.backend.resource_tracker",
    ),
    "multiprocess": ("multiprocess.util",),
}
_FORCE_AFTER_S = 2.0

_patched: set[str] = set()
_of_guards: set[int] = set()
"""The signals of this process's guards so far, whose warning may be an unusual one."""
_unstarted: WeakKeyDictionary[Any, frozenset[int]] = WeakKeyDictionary()
_started: WeakValueDictionary[int, Any] = WeakValueDictionary()
_starting = threading.RLock()


def shield_worker(worker_id: int = 0) -> None:
    """Let the `multiprocessing` child that calls this outlive the signals that Slurm sends to its job.

    It still obeys its parent's `terminate()`, and ends when its parent does. Workers of loaders and pools
    need this only if they start before `import preempt`. It can serve as a `worker_init_fn`.
    """
    if _shield.is_shielded():
        _shield.insist()
    else:
        from preempt.signals._sender import obey_only_the_parent

        obey_only_the_parent(_signals())


@contextlib.contextmanager
def shielding(signums: Iterable[int]) -> Iterator[None]:
    """While a guard is open: new workers outlive its `signums`, and all workers leave Ctrl-C to it."""
    _of_guards.update(map(int, signums))
    patch("multiprocessing")
    with contextlib.ExitStack() as undo:
        if TERMINATE > 0 and on_main_thread():
            undo.enter_context(registry.claim(TERMINATE, lambda *_: None, owner="", weak=True))
        yield


def patch(package: str) -> None:
    """Shield the workers that `multiprocessing`, or its copy `multiprocess`, starts from now on."""
    base = importlib.import_module(f"{package}.process").BaseProcess
    if package in _patched or sys.platform != "linux":
        return
    _patched.add(package)
    stock_init, stock_start = base.__init__, base.start

    @functools.wraps(stock_init)
    def init(process: Any, group: None = None, target: Any = None, *args: Any, **kwargs: Any) -> None:
        home = str(getattr(target, "__module__", None))
        if (loads := home.startswith(_LOADERS)) or home in _POOLS:
            _unstarted[process] = signums = _signals()
            target = functools.partial(_shield.run_worker, signums, os.getpid(), loads, target)
        stock_init(process, group, target, *args, **kwargs)

    @functools.wraps(stock_start)
    def start(process: Any) -> None:
        if process not in _unstarted:
            return stock_start(process)  # type: ignore[no-any-return]
        _patch_kill()
        with _inherited_block(package, process, _unstarted.pop(process) | {TERMINATE}):
            stock_start(process)
        _started[process.pid] = process

    base.__init__, base.start = init, start
    for name in _TRACKER_STARTERS[package]:
        when_imported(name, _patch_tracker_start)


def is_worker(pid: int) -> bool:
    return pid in _started


def _signals() -> frozenset[int]:
    signums = _ALWAYS | _of_guards
    with contextlib.suppress(ConfigError):  # The guard will say so.
        signums |= {signal_number(Config().signal)}
    return frozenset(map(int, signums))


@contextlib.contextmanager
def _blocked(signums: Iterable[int]) -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signums)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _inherited_block(package: str, process: Any, signums: frozenset[int]) -> Iterator[None]:
    """`process`, started in the block, has the signals blocked from the start, across `exec` too."""
    method = _start_method(sys.modules[package], process)
    with contextlib.ExitStack() as undo:
        if method == "forkserver":
            # Workers count as dead once their fork server is, so it must block the signals too. They get a
            # server of their own: all other children of the shared one would inherit its blocked signals.
            if package != "multiprocessing" or not private.FORK_SERVER.available():
                yield
                return
            undo.enter_context(_starting)
            undo.enter_context(private.own_fork_server((os.getpid(), signums)))
        undo.enter_context(_blocked(signums))
        if method != "fork":
            # Starting the tracker unblocks SIGTERM and SIGINT in this thread.
            importlib.import_module(f"{package}.resource_tracker").ensure_running()
            signal.pthread_sigmask(signal.SIG_BLOCK, signums)
        yield


def _start_method(package: ModuleType, process: Any) -> str | None:
    """None for a kind that the package does not know, such as loky's."""
    for method in package.get_all_start_methods():
        if isinstance(process, package.get_context(method).Process):
            return str(method)
    return package.get_start_method() if isinstance(process, package.Process) else None


def _patch_tracker_start(module: Any) -> None:
    """A resource tracker ignores SIGTERM and SIGINT, but not the warning. It starts no programs."""
    stock = getattr(module, "spawnv_passfds", None)

    def spawn(path: Any, args: Any, *rest: Any, **options: Any) -> Any:
        with _blocked(_signals() if "resource_tracker import main" in str(args[-1]) else ()):
            return stock(path, args, *rest, **options)  # type: ignore[misc]

    if stock is not None:
        module.spawnv_passfds = spawn


@functools.cache
def _patch_kill() -> None:
    stock = os.kill

    @functools.wraps(stock)
    def kill(pid: int, signum: int, /) -> None:
        if signum != signal.SIGTERM or not is_worker(pid):
            return stock(pid, signum)
        stock(pid, TERMINATE)
        _force_later(pid)

    kill.__module__ = "os"  # Where pickle finds it.
    os.kill = kill


def _force_later(pid: int) -> None:
    def force() -> None:
        deadline = time.monotonic() + _FORCE_AFTER_S
        while _shield.is_alive(pid):  # Polled, as a while later the pid may be another process's.
            if time.monotonic() > deadline:
                with contextlib.suppress(OSError):
                    os.kill(pid, FORCE)
                return
            time.sleep(0.02)

    try:
        _threads.start("terminate", force)
    except RuntimeError:  # From Python 3.12 on, no thread starts during the exit.
        force()


def _forget() -> None:
    global _starting
    _starting = threading.RLock()
    _started.clear()


os.register_at_fork(after_in_child=_forget)
