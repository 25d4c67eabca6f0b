"""The start-up hook. Python runs it before the program's first line, in every Python below `preempt run`.

The hook does what cannot wait until the script has made its guard:

- It makes the process survive the warning signal, even during its imports.
- It reports an uncaught exception to the supervisor, which checks whether the cluster was at fault.
- It makes torchrun and `accelerate launch` pass on the job's exit code.
- It shields the workers of pools and loaders.
- It seeds the random generators, with the same seed on each start of the job.
- With `--auto`, it adds our callback to Hugging Face's `Trainer`.

The hook then removes itself from `sys.path`, and runs the site's own `sitecustomize` if there is one.

A job may also start an old Python, such as the system's. So this file keeps to the syntax of Python 2.7: it
has no f-strings, and its types are in comments. Imports are inside the functions, to keep each start quick.
"""

import os
import sys
from types import ModuleType  # noqa: F401 (The type comments use it.)

TYPE_CHECKING = False  # Python 2.7 has no `typing`.
if TYPE_CHECKING:
    from collections.abc import Callable  # noqa: F401
    from typing import Any  # noqa: F401


def _prepare():
    # type: () -> None
    can_load = sys.version_info >= (3, 8)  # An older Python cannot read the files that `_load` loads.
    if can_load and _load("../../../_base/job_variables").belong_to_another_job():
        return  # A supervised job has submitted this one, which has only inherited its variables.
    channel = os.environ.get("_PREEMPT_CHANNEL")
    if channel:
        _survive_signals()
    if not can_load:
        return

    if channel:
        _report_error_at_exit(channel)
        _adjust_launcher(channel)
        if sys.version_info >= (3, 10):  # noqa: UP036 (`preempt` itself cannot be imported in an older one.)
            when_imported = _load("../../../_base/import_hooks").when_imported
            when_imported("multiprocessing", _shield_workers)
            when_imported("multiprocess", _shield_workers)
        if os.environ.get("_PREEMPT_SEEDS"):
            _seed_when_imported(channel)
    if os.environ.get("_PREEMPT_AUTO"):
        _load("../../../_base/import_hooks").when_imported("transformers.trainer", _add_callback)


def _load(name):
    # type: (str) -> ModuleType
    """Load a module by its path from this folder.

    The module is kept out of `sys.modules`, because the program may have a module of the same name.
    """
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

    Some sites signal every descendant, even one that is still importing. A plain SIG_IGN would protect it,
    but a library such as Lightning sets its own handler only where it finds SIG_DFL.
    """
    import signal

    signums = _signals_to_ignore()
    os.environ["_PREEMPT_IGNORED"] = " ".join(map(str, signums))
    try:
        for signum in signums:
            signal.signal(signum, signal.SIG_IGN)  # We do this at once, since the next import takes a while.
        import ctypes

        libc = ctypes.CDLL(None)
        earlier_mask = ctypes.create_string_buffer(128)
    except (ImportError, OSError, ValueError):  # This Python has no ctypes, or it is a subinterpreter.
        return

    # Python 2.7 has no `signal.pthread_sigmask`, so we call the C library.
    libc.sigprocmask(0, None, earlier_mask)
    for signum in signums:
        libc.sighold(signum)  # We block the signal, because it would kill us between the next two lines.
        signal.signal(signum, signal.SIG_DFL)
        libc.sigignore(signum)
    libc.sigprocmask(getattr(signal, "SIG_SETMASK", 2), earlier_mask, None)


def _signals_to_ignore():
    # type: () -> list[int]
    """Return the warning signals, without those that the user has chosen to ignore or handle."""
    import signal

    # An inherited SIG_IGN is ours only if this hook has set it in a Python above. Any other one must stay.
    ignored_by_hook_above = os.environ.get("_PREEMPT_IGNORED", "").split()
    signums = []
    for word in os.environ.get("_PREEMPT_SURVIVE", "").split():
        handler = signal.getsignal(int(word))
        is_ignored_by_us = handler == signal.SIG_IGN and word in ignored_by_hook_above
        if handler == signal.SIG_DFL or is_ignored_by_us:
            signums.append(int(word))
    return signums


def _report_error_at_exit(channel):
    # type: (str) -> None
    """If an exception ends this process, send it to the supervisor."""
    import atexit

    def report():
        # type: () -> None
        error = getattr(sys, "last_value", None)  # Python sets this after an uncaught exception.
        if isinstance(error, Exception):
            _load("supervisor_link").report_error(channel, _load("../../../_base/faults").causes(error))

    atexit.register(report)


def _adjust_launcher(channel):
    # type: (str) -> None
    """Apply `launchers.py` if this process is a launcher, or a worker that a launcher has restarted."""
    argv = getattr(sys, "orig_argv", [])
    is_a_launchers_worker = os.environ.get("_PREEMPT_LAUNCHER") == str(os.getppid())
    is_restarted = is_a_launchers_worker and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    # This rough test saves most processes the time to load the two files.
    may_be_a_launcher = any("torch" in word or "accelerate" in word for word in argv[1:4])
    if not is_restarted and not may_be_a_launcher:
        return

    launchers = _load("launchers")
    link = _load("supervisor_link")
    if is_restarted:
        launchers.stay_stopped(lambda: link.outcome(channel))
    if launchers.is_launcher(argv):
        os.environ["_PREEMPT_LAUNCHER"] = str(os.getpid())
        launchers.silence_after_a_stop(lambda: link.outcome(channel))
        wrapped = _load("../../../_base/patches").wrapped
        _load("../../../_base/import_hooks").when_imported(
            "torch.distributed.elastic.multiprocessing.api",
            lambda module: wrapped(module.PContext, "close", launchers.close_in_time),
        )


def _shield_workers(_package):
    # type: (ModuleType) -> None
    """Shield the workers of pools and loaders, which often start before the script has made its guard."""
    try:
        from preempt.signals._workers import shield_new_workers
    except Exception:  # No guard can run in this Python, and its program must go on as it would without us.
        return
    shield_new_workers(map(int, os.environ.get("_PREEMPT_SURVIVE", "").split()))


def _seed_when_imported(channel):
    # type: (str) -> None
    """Seed each random generator as soon as it exists. A seed that the script sets comes later, and wins."""
    cache = {}  # type: dict[str, int | None]

    def seeding(set_seed):
        # type: (Callable[[Any, int], object]) -> Callable[[Any], None]
        def on_import(module):
            # type: (Any) -> None
            if "seed" not in cache:
                cache["seed"] = None  # Asking may import `random`, which would bring us here again.
                cache["seed"] = _load("supervisor_link").seed(channel)
            seed = cache["seed"]
            if seed is not None:
                set_seed(module, seed)

        return on_import

    when_imported = _load("../../../_base/import_hooks").when_imported
    when_imported("random", seeding(lambda random, seed: random.seed(seed)))
    # NumPy gets other bits of the seed. With the same bits, it would repeat the values of one of the others.
    when_imported("numpy.random", seeding(lambda random, seed: random.seed((seed >> 31) & 0xFFFFFFFF)))
    when_imported("torch", seeding(lambda torch, seed: torch.manual_seed(seed)))


def _add_callback(module):
    # type: (ModuleType) -> None
    """For `--auto`: make each Hugging Face `Trainer` take our callback."""
    try:
        import preempt_auto
    except ImportError:
        sys.stderr.write("preempt: --auto needs preempt-slurm to be installed for " + sys.executable + "\n")
    else:
        preempt_auto.patch_transformers(module)


if __name__ == "sitecustomize":
    _prepare()
    # Python imports only the first `sitecustomize` on its path, so we must import the site's own one for it.
    # If the site has none, this raises the ImportError that Python expects and ignores.
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    # Under Python 2, a module's globals are cleared once nothing refers to it. So this is one statement.
    __import__(sys.modules.pop(__name__).__name__)
