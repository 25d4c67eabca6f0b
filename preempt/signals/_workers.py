"""The owner's side of the shield: starting workers behind it, and terminating them through it.

A worker is a `multiprocessing.Process` whose target comes from a DataLoader, a pool or a manager. The owner
blocks the job's signals while it starts one, which is then safe from its first instruction until `_shield`
takes over. A fork hook would need no patch, but it cannot tell a worker from any other child, and it never
runs for a spawned one.

A shielded process outlives SIGTERM, so its `terminate()` must send `TERMINATE` instead. We change that method
on each child, since any of them may call `shield_worker`. For a child with no shield it does what it did.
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
import weakref
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from preempt._base import patches, threads
from preempt._base.import_hooks import when_imported
from preempt._base.launch_context import slurm_variables
from preempt._base.log import log
from preempt._torch import private_api as private
from preempt.config import Config, signal_number
from preempt.signals import _shield
from preempt.signals._registry import on_main_thread, registry
from preempt.signals._shield import FORCE, GUARD_IS_OPEN, TERMINATE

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
_PACKAGES = ("multiprocessing", "multiprocess")  # The second is a copy of the first, which `datasets` uses.
_TRACKER_STARTERS = (
    "multiprocessing.util",
    "multiprocess.util",
    "loky.backend.resource_tracker",
    "joblib.externals.loky.backend.resource_tracker",
)
_FORCE_AFTER_S = 2.0

_signums: set[int] = set(_ALWAYS)
"""What new workers outlive. It grows if a guard's warning is an unusual signal."""
_starting = threading.RLock()


def shield_worker(worker_id: int = 0) -> None:
    """Let the `multiprocessing` child that calls this outlive the signals that Slurm sends to its job.

    Call it first thing in a `Process` of your own, or give it to a loader as `worker_init_fn`, or to a pool
    as `initializer`. Loaders and pools need that only if they start before the `Guard` is made, in a job
    without `preempt run`. The child still obeys its parent's `terminate()`, and ends when its parent does.
    In the main process this does nothing.
    """
    for package in _imported_packages():
        parent = package.parent_process()
        if parent is not None:
            signums = frozenset({*_signums, signal_number(Config().signal)})
            shield_new_workers(signums)
            _shield.shield_this_process(signums, parent.pid, package.current_process())
            return


def shield_new_workers(signums: Iterable[int], holder: object = None) -> patches.Undo:
    """Workers that start from now on outlive the usual signals and `signums`.

    That holds until the result is closed or `holder` is garbage collected, and else until the process ends.
    """
    _signums.update(map(int, signums))
    return _PATCHES.hold(holder)


@contextlib.contextmanager
def shielding(signums: Iterable[int]) -> Iterator[None]:
    """While a guard is open: new workers outlive its `signums`, and all workers leave Ctrl-C to it."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(shield_new_workers(signums))
        if sys.platform == "linux" and on_main_thread():
            _adopt_earlier_children()
            undo.enter_context(registry.claim(GUARD_IS_OPEN, patches.nothing, owner="", weak=True))
        yield


def _adopt_earlier_children() -> None:
    """Children from before the patch have no shield, unless they have called `shield_worker`."""
    children = [child for package in _imported_packages() for child in package.active_children()]
    earlier = [child for child in children if not hasattr(child, _shield.OWNER_SENDS_TERMINATE)]
    for child in earlier:
        _terminate_through_the_shield(child, is_worker=False)
    exposed = [child.name for child in earlier if not _shield.has_a_shield(child.pid)]
    if exposed and "SLURM_JOB_ID" in slurm_variables():
        log.warning(
            "%s started before the Guard was made, so Slurm's signals will end them. If a training step "
            "needs them, a stop cannot save. Start the job with `preempt run`, or make the Guard first.",
            ", ".join(exposed),
        )


def _imported_packages() -> list[Any]:
    return [sys.modules[name] for name in _PACKAGES if f"{name}.process" in sys.modules]


def _patch(undo: contextlib.ExitStack) -> None:
    def patch_start(module: Any) -> None:
        start = functools.partial(_start, sys.modules[module.__package__])
        undo.enter_context(patches.wrapped(module.BaseProcess, "start", start))

    def patch_tracker_start(module: Any) -> None:
        if hasattr(module, "spawnv_passfds"):
            undo.enter_context(patches.wrapped(module, "spawnv_passfds", _start_program))

    if sys.platform == "linux":
        for name in _PACKAGES:
            undo.callback(when_imported(f"{name}.process", patch_start))
        for name in _TRACKER_STARTERS:
            undo.callback(when_imported(name, patch_tracker_start))


_PATCHES = patches.SharedPatches(_patch)


def _start(package: ModuleType, start: Any, process: Any) -> None:
    target: Any = getattr(process, "_target", None)
    home = str(getattr(target, "__module__", None))
    loads = home.startswith(_LOADERS)
    is_worker = loads or home in _POOLS
    setattr(process, _shield.OWNER_SENDS_TERMINATE, True)
    if is_worker:
        signums = frozenset(_signums)
        process._target = functools.partial(_run_worker, signums, os.getpid(), loads, target)
        with _inherited_block(package, process, signums | {TERMINATE}):
            start(process)
    else:
        start(process)
    _terminate_through_the_shield(process, is_worker=is_worker)


def _run_worker(
    signums: frozenset[int], parent: int, loads: bool, target: Any, /, *args: Any, **kwargs: Any
) -> None:
    """Runs in the worker, in place of its target."""
    shield_new_workers(signums)  # Its task may start a pool of its own.
    _shield.shield_new_worker(signums, parent, loads)
    target(*args, **kwargs)


@contextlib.contextmanager
def _blocked(signums: Iterable[int]) -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signums)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _inherited_block(package: ModuleType, process: Any, signums: frozenset[int]) -> Iterator[None]:
    """`process`, started in the block, has the signals blocked from the start, across `exec` too."""
    method = _start_method(package, process)
    with contextlib.ExitStack() as undo:
        if method == "forkserver":
            # Workers count as dead once their fork server is, so it must block the signals too. They get a
            # server of their own: all other children of the shared one would inherit its blocked signals.
            if package.__name__ != "multiprocessing" or not private.FORK_SERVER.available():
                yield
                return
            undo.enter_context(_starting)
            undo.enter_context(private.own_fork_server((os.getpid(), signums)))
        undo.enter_context(_blocked(signums))
        if method != "fork":
            # Starting the tracker unblocks SIGTERM and SIGINT in this thread.
            importlib.import_module(f"{package.__name__}.resource_tracker").ensure_running()
            signal.pthread_sigmask(signal.SIG_BLOCK, signums)
        yield


def _start_method(package: ModuleType, process: Any) -> str | None:
    """None for a kind that the package does not know, such as loky's."""
    for method in package.get_all_start_methods():
        if isinstance(process, package.get_context(method).Process):
            return str(method)
    return package.get_start_method() if isinstance(process, package.Process) else None


def _start_program(spawn: Any, path: Any, args: Any, *rest: Any, **options: Any) -> Any:
    """A resource tracker ignores SIGTERM and SIGINT, but not the warning. It starts no programs."""
    is_a_tracker = "resource_tracker import main" in str(args[-1])
    with _blocked(_signums if is_a_tracker else ()):
        return spawn(path, args, *rest, **options)


def _terminate_through_the_shield(process: Any, *, is_worker: bool) -> None:
    """We change the handle of the process, since Python calls that one directly for its daemons at exit."""
    handle = getattr(process, "_popen", None)
    if handle is not None and "terminate" not in vars(handle):
        # With a strong reference, only the garbage collector would close the handle's descriptors.
        terminate = functools.partial(_terminate, weakref.ref(handle), is_worker)
        patches.replaced(handle, "terminate", terminate)


def _terminate(reference: weakref.ref[Any], is_worker: bool) -> None:
    handle: Any = reference()
    if handle.returncode is not None:
        return
    if not is_worker and not _shield.has_a_shield(handle.pid):
        type(handle).terminate(handle)
    # We look again, since the child may have called `shield_worker` just before that SIGTERM came.
    if is_worker or _shield.has_a_shield(handle.pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(handle.pid, TERMINATE)
            _force_later(handle.pid)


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
        threads.start("terminate", force)
    except RuntimeError:  # From Python 3.12 on, no thread starts during the exit.
        force()


def _forget() -> None:
    global _starting
    _starting = threading.RLock()


os.register_at_fork(after_in_child=_forget)
