"""Runs first in every Python below `preempt run`, and then hands over to the site's own file, if any."""

import os
import sys
from types import ModuleType


def _load(name: str) -> ModuleType:
    """A module by its path from here, kept out of `sys.modules`: the program may have one of that name."""
    import importlib.util

    path = os.path.join(os.path.dirname(__file__), f"{name}.py")
    spec = importlib.util.spec_from_file_location(os.path.basename(name), path)
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _report_error(channel: str) -> None:
    if isinstance(error := getattr(sys, "last_value", None), Exception):
        _load("supervisor_link").report_error(channel, error)


def _add_callback(module: ModuleType) -> None:
    try:
        import preempt_auto
    except ImportError:
        print(f"preempt: --auto needs preempt-slurm to be installed for {sys.executable}", file=sys.stderr)
    else:
        preempt_auto.patch_transformers(module)


def _prepare() -> None:
    import atexit
    import importlib
    import signal

    here = os.path.dirname(__file__)
    if channel := os.environ.get("_PREEMPT_CHANNEL"):
        # Ignored signals are inherited, but not through srun, whose tasks slurmd starts.
        for signum in (signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(signum) == signal.SIG_DFL:
                signal.signal(signum, signal.SIG_IGN)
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
                versions = _load("../../_torch_versions")
                when_imported = _load("../../_imports").when_imported
                when_imported(versions.TORCHRUN_PROCESSES, versions.obey_shutdown_timeout)
    if os.environ.get("_PREEMPT_AUTO"):
        _load("../../_imports").when_imported("transformers.trainer", _add_callback)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _prepare()
