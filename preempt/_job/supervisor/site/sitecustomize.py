"""Runs first in every Python below `preempt run`, and then hands over to the site's own file, if any.

A job may also start an old Python, such as the system's. So this file keeps to the syntax of Python 2.7.
"""

import os
import sys
from types import ModuleType  # noqa: F401 (The type comments use it.)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable  # noqa: F401
    from typing import Any  # noqa: F401


def _load(name):
    # type: (str) -> ModuleType
    """A module by its path from here, kept out of `sys.modules`: the program may have one of that name."""
    import importlib.util

    path = os.path.join(os.path.dirname(__file__), name + ".py")
    spec = importlib.util.spec_from_file_location(os.path.basename(name), path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _survive_signals():
    # type: () -> None
    """Have the kernel ignore the warning signals, while `signal.getsignal` still says SIG_DFL.

    Some sites signal every descendant, even one that is still importing. But a program such as Lightning
    sets its own handler only where it finds SIG_DFL.
    """
    import signal

    # A SIG_IGN is ours only if this hook has set it in a Python above. Any other is the user's, and stays.
    inherited = os.environ.get("_PREEMPT_IGNORED", "").split()
    ours = [
        int(word)
        for word in os.environ.get("_PREEMPT_SURVIVE", "").split()
        if signal.getsignal(int(word)) == signal.SIG_DFL
        or (signal.getsignal(int(word)) == signal.SIG_IGN and word in inherited)
    ]
    os.environ["_PREEMPT_IGNORED"] = " ".join(map(str, ours))
    try:
        for signum in ours:
            signal.signal(signum, signal.SIG_IGN)  # At once, since the next import takes a while.
        import ctypes

        libc, mask = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    except (ImportError, OSError, ValueError):  # This Python has no ctypes, or it is a subinterpreter.
        return
    libc.sigprocmask(0, None, mask)
    for signum in ours:
        libc.sighold(signum)  # Blocked, because it would kill us between the next two lines.
        signal.signal(signum, signal.SIG_DFL)
        libc.sigignore(signum)
    libc.sigprocmask(getattr(signal, "SIG_SETMASK", 2), mask, None)


def _report_error(channel):
    # type: (str) -> None
    error = getattr(sys, "last_value", None)
    if isinstance(error, Exception):
        _load("supervisor_link").report_error(channel, _load("../../../_base/faults").causes(error))


def _add_callback(module):
    # type: (ModuleType) -> None
    try:
        import preempt_auto
    except ImportError:
        sys.stderr.write("preempt: --auto needs preempt-slurm to be installed for " + sys.executable + "\n")
    else:
        preempt_auto.patch_transformers(module)


def _shield_workers(_package):
    # type: (ModuleType) -> None
    """A pool or a loader's workers are often started before the script has made its guard."""
    try:
        from preempt.signals._workers import shield_new_workers
    except Exception:  # No guard can run in this Python, and its program must go on as without us.
        return
    shield_new_workers(map(int, os.environ.get("_PREEMPT_SURVIVE", "").split()))


def _seed_when_imported(channel):
    # type: (str) -> None
    """Each generator is seeded as soon as it exists, so that any seed of the script's own comes later."""
    seeds = []  # type: list[Any]

    def with_seed(set_seed):
        # type: (Callable[[Any, int], object]) -> Callable[[Any], None]
        def on_import(module):
            # type: (Any) -> None
            if not seeds:
                seeds.append(None)  # Asking may import `random`.
                seeds[0] = _load("supervisor_link").seed(channel)
            if seeds[0] is not None:
                set_seed(module, seeds[0])

        return on_import

    when_imported = _load("../../../_base/import_hooks").when_imported
    when_imported("random", with_seed(lambda random, seed: random.seed(seed)))
    # With the same number, NumPy would draw the same values as one of the other two.
    when_imported("numpy.random", with_seed(lambda random, seed: random.seed(seed >> 31 & 0xFFFFFFFF)))
    when_imported("torch", with_seed(lambda torch, seed: torch.manual_seed(seed)))


def _link(channel):
    # type: (str) -> None
    import atexit

    atexit.register(_report_error, channel)
    argv = getattr(sys, "orig_argv", [])
    is_worker = os.environ.get("_PREEMPT_LAUNCHER") == str(os.getppid())
    restarted = is_worker and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    if restarted or any("torch" in word or "accelerate" in word for word in argv[1:4]):
        launchers, link = _load("launchers"), _load("supervisor_link")
        if restarted:
            launchers.stay_stopped(lambda: link.outcome(channel))
        if launchers.is_launcher(argv):
            os.environ["_PREEMPT_LAUNCHER"] = str(os.getpid())
            launchers.silence_after_a_stop(lambda: link.outcome(channel))
            wrapped = _load("../../../_base/patches").wrapped
            _load("../../../_base/import_hooks").when_imported(
                "torch.distributed.elastic.multiprocessing.api",
                lambda module: wrapped(module.PContext, "close", launchers.close_in_time),
            )


def _prepare():
    # type: () -> None
    can_load = sys.version_info >= (3, 8)  # An older Python cannot read the files that `_load` loads.
    if can_load and _load("../../../_base/job_variables").are_another_jobs():
        return  # A supervised job has submitted this one, which has only inherited its variables.
    channel = os.environ.get("_PREEMPT_CHANNEL")
    if channel:
        _survive_signals()
    if not can_load:
        return
    if channel:
        _link(channel)
    if channel and sys.version_info >= (3, 10):
        when_imported = _load("../../../_base/import_hooks").when_imported
        when_imported("multiprocessing", _shield_workers)
        when_imported("multiprocess", _shield_workers)
    if channel and os.environ.get("_PREEMPT_SEEDS"):
        _seed_when_imported(channel)
    if os.environ.get("_PREEMPT_AUTO"):
        _load("../../../_base/import_hooks").when_imported("transformers.trainer", _add_callback)


if __name__ == "sitecustomize":
    _prepare()
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    # If the site has no such file, this raises the ImportError that Python expects, and passes over.
    __import__(sys.modules.pop(__name__).__name__)
