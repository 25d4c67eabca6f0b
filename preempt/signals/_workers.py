"""The shield, as seen from the owner: start workers behind it, and terminate them through it.

`_shield.py` says what the shield is for. A *worker* is a `multiprocessing.Process` whose target comes from a
DataLoader, a pool or a manager. We patch `Process.start` to block the job's signals while it starts a worker.
The worker inherits the block, so it is safe from its first instruction until its shield is up. A fork hook
would need no patch. But it cannot tell a worker from any other child, and it never runs for a spawned one.

A shielded process survives SIGTERM, so its `terminate()` must send `TERMINATE` instead. We replace that
method on every child, because any child may call `shield_worker`. For a child that has no shield, the
method does what it did before.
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

# A process is a worker if its target is defined in one of the next two groups of modules.
_LOADER_MODULE_PREFIXES = ("torch.utils.data.", "torchdata.stateful_dataloader.")
_POOL_MODULES = (
    "multiprocessing.pool",
    "multiprocessing.managers",
    "concurrent.futures.process",
    "torch.multiprocessing.pool",
    "multiprocess.pool",
    "multiprocess.managers",
    "loky.process_executor",
    "joblib.externals.loky.process_executor",
)
_PACKAGES = ("multiprocessing", "multiprocess")
"""The packages that we patch. The second is a copy of the first, which Hugging Face's `datasets` uses."""
_MODULES_THAT_START_TRACKERS = (
    "multiprocessing.util",
    "multiprocess.util",
    "loky.backend.resource_tracker",
    "joblib.externals.loky.backend.resource_tracker",
)
"""A resource tracker is the process that cleans up shared memory and semaphores after the workers."""
_FORCE_AFTER_S = 2.0

_signums: set[int] = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT}
"""The signals that new workers survive. The set grows if a guard uses an unusual signal as its warning."""
_fork_server_lock = threading.RLock()
"""Held while our own fork server stands in for the shared one."""


def shield_worker(worker_id: int = 0) -> None:
    """Let the `multiprocessing` child that calls this survive the signals that Slurm sends to its job.

    Slurm may signal every process of a job. If a training step needs a child that has died of the signal,
    the step never ends, and the job cannot save.

    Call this first thing in a `Process` of your own, on any rank that has one. The workers of loaders and
    pools usually get the same protection by themselves. They need this function only if they start before
    the `Guard` is made, in a job that does not use `preempt run`. Then give it to the loader as
    `worker_init_fn`, or to the pool as `initializer`.

    The child still obeys its parent's `terminate()`, and it ends when its parent does. In the main process,
    this function does nothing.

    Args:
        worker_id: Is not used. It is there because a `DataLoader` passes it to its `worker_init_fn`.

    Example:
        Protect a process that fills a queue::

            def produce(queue):
                preempt.shield_worker()
                while True:
                    queue.put(make_batch())
    """
    for package in _imported_packages():
        parent = package.parent_process()
        if parent is not None:
            signums = frozenset({*_signums, signal_number(Config().signal)})
            shield_new_workers(signums)
            _shield.shield_this_process(signums, parent.pid, package.current_process())
            return


def shield_new_workers(signums: Iterable[int], holder: object = None) -> patches.Undo:
    """Make the workers that start from now on survive the usual signals, and `signums` too.

    This lasts until the result is closed or `holder` is garbage collected. If neither happens, it lasts
    until the process ends.
    """
    _signums.update(map(int, signums))
    return _PATCHES.hold(holder)


@contextlib.contextmanager
def shielding(signums: Iterable[int]) -> Iterator[None]:
    """For an open guard: shield new workers from `signums`, and make all workers leave Ctrl-C to it."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(shield_new_workers(signums))
        if sys.platform == "linux" and on_main_thread():
            _adopt_earlier_children()
            undo.enter_context(registry.claim(GUARD_IS_OPEN, patches.nothing, owner="", weak=True))
        yield


def _adopt_earlier_children() -> None:
    """Patch `terminate()` on the children from before our patch, and warn of those that have no shield.

    Such a child has a shield only if it has called `shield_worker` itself.
    """
    children = []
    for package in _imported_packages():
        children += package.active_children()
    earlier = [child for child in children if not hasattr(child, _shield.OWNER_SENDS_TERMINATE)]
    for child in earlier:
        _patch_terminate(child, is_worker=False)

    unshielded = [child.name for child in earlier if not _shield.has_a_shield(child.pid)]
    if unshielded and "SLURM_JOB_ID" in slurm_variables():
        log.warning(
            "%s started before the Guard was made, so Slurm's signals will end them. If a training step "
            "needs them, a stop cannot save. Start the job with `preempt run`, or make the Guard first.",
            ", ".join(unshielded),
        )


def _imported_packages() -> list[Any]:
    # We look for the submodule, because the user may have an unrelated module named `multiprocess`.
    return [sys.modules[name] for name in _PACKAGES if f"{name}.process" in sys.modules]


# Starting a worker


def _apply_patches(undo: contextlib.ExitStack) -> None:
    """Patch each module that starts workers or resource trackers, now or as soon as it is imported."""

    def patch_start(module: Any) -> None:
        start = functools.partial(_start_process, sys.modules[module.__package__])
        undo.enter_context(patches.wrapped(module.BaseProcess, "start", start))

    def patch_tracker_start(module: Any) -> None:
        if hasattr(module, "spawnv_passfds"):
            undo.enter_context(patches.wrapped(module, "spawnv_passfds", _start_program))

    if sys.platform == "linux":
        for name in _PACKAGES:
            undo.callback(when_imported(f"{name}.process", patch_start))
        for name in _MODULES_THAT_START_TRACKERS:
            undo.callback(when_imported(name, patch_tracker_start))


_PATCHES = patches.SharedPatches(_apply_patches)


def _start_process(package: ModuleType, start: Any, process: Any) -> None:
    """Stands in for `BaseProcess.start` of `package`. `start` is the original method."""
    target: Any = getattr(process, "_target", None)
    target_module = str(getattr(target, "__module__", None))
    is_loader_worker = target_module.startswith(_LOADER_MODULE_PREFIXES)
    is_worker = is_loader_worker or target_module in _POOL_MODULES

    setattr(process, _shield.OWNER_SENDS_TERMINATE, True)
    if is_worker:
        signums = frozenset(_signums)
        process._target = functools.partial(_run_worker, signums, os.getpid(), is_loader_worker, target)
        with _blocked_in_child(package, process, signums | {TERMINATE}):
            start(process)
    else:
        start(process)
    _patch_terminate(process, is_worker=is_worker)


def _run_worker(
    signums: frozenset[int], parent: int, is_loader_worker: bool, target: Any, /, *args: Any, **kwargs: Any
) -> None:
    """Put up the shield, and then call the worker's own target. This runs in the worker."""
    shield_new_workers(signums)  # The worker's task may start a pool of its own.
    _shield.shield_new_worker(signums, parent, is_loader_worker)
    target(*args, **kwargs)


@contextlib.contextmanager
def _blocked(signums: Iterable[int]) -> Iterator[None]:
    """Block signals in this thread. A child that the thread starts meanwhile inherits the block."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signums)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _blocked_in_child(package: ModuleType, process: Any, signums: frozenset[int]) -> Iterator[None]:
    """If `process` is started inside this block, it begins with `signums` blocked, by any start method."""
    method = _start_method(package, process)
    with contextlib.ExitStack() as undo:
        if method == "forkserver":
            # Workers count as dead once their fork server has died, so the server must block the signals
            # too. They get a server of their own, or all children of the shared one would inherit the block.
            can_have_own_server = package.__name__ == "multiprocessing" and private.FORK_SERVER.available()
            if not can_have_own_server:
                yield
                return
            undo.enter_context(_fork_server_lock)
            undo.enter_context(private.own_fork_server((os.getpid(), signums)))
        undo.enter_context(_blocked(signums))
        if method != "fork":
            # Starting the resource tracker unblocks SIGTERM and SIGINT in this thread. So we start it
            # ahead of the worker, and then block the signals again.
            importlib.import_module(f"{package.__name__}.resource_tracker").ensure_running()
            signal.pthread_sigmask(signal.SIG_BLOCK, signums)
        yield


def _start_method(package: ModuleType, process: Any) -> str | None:
    """Return "fork", "spawn" or "forkserver", or None for a kind that `package` lacks, such as loky's."""
    for method in package.get_all_start_methods():
        if isinstance(process, package.get_context(method).Process):
            return str(method)
    if isinstance(process, package.Process):
        default_method: str = package.get_start_method()
        return default_method
    return None


def _start_program(spawn: Any, path: Any, args: Any, *rest: Any, **options: Any) -> Any:
    """Stands in for `spawnv_passfds`, to start resource trackers with the job's signals blocked.

    A tracker ignores SIGTERM and SIGINT by itself, but it would die of the warning. The block can stay for
    good, because a tracker starts no programs that would inherit it.
    """
    is_a_tracker = "resource_tracker import main" in str(args[-1])
    with _blocked(_signums if is_a_tracker else ()):
        return spawn(path, args, *rest, **options)


# Terminating a child


def _patch_terminate(process: Any, *, is_worker: bool) -> None:
    """Make `process.terminate()` work even if the child has a shield."""
    # We patch the handle and not the `Process`, since Python calls the handle directly for daemons at exit.
    handle = getattr(process, "_popen", None)
    if handle is None or "terminate" in vars(handle):
        return
    # A strong reference would make a cycle, and only the garbage collector would close the descriptors.
    terminate = functools.partial(_terminate, weakref.ref(handle), is_worker)
    patches.replaced(handle, "terminate", terminate)


def _terminate(reference: weakref.ref[Any], is_worker: bool) -> None:
    """Stands in for the `terminate` method of a child's handle."""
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
    """Send `FORCE` to a child unless it ends soon. The caller does not wait for that."""

    def force() -> None:
        deadline = time.monotonic() + _FORCE_AFTER_S
        # After one long sleep, the pid might belong to another process. So we poll.
        while _shield.is_alive(pid):
            if time.monotonic() > deadline:
                with contextlib.suppress(OSError):
                    os.kill(pid, FORCE)
                return
            time.sleep(0.02)

    try:
        threads.start("terminate", force)
    except RuntimeError:  # From Python 3.12 on, no thread can start while Python exits.
        force()


def _reset_in_child() -> None:
    """Make a new lock in a forked child, since a thread of the parent may have held the old one."""
    global _fork_server_lock
    _fork_server_lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_in_child)
