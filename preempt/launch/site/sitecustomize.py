"""Runs first in every Python below `preempt run`, and then hands over to the site's own file, if any."""

import os
import sys


def _prepare() -> None:
    import importlib
    import signal

    here = os.path.dirname(__file__)
    if channel := os.environ.get("_PREEMPT_CHANNEL"):
        # Ignored signals are inherited, but not through srun, whose tasks slurmd starts.
        for signum in (signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(signum) == signal.SIG_DFL:
                signal.signal(signum, signal.SIG_IGN)
        argv = getattr(sys, "orig_argv", [])
        is_worker = os.environ.get("_PREEMPT_LAUNCHER") == str(os.getppid())
        restarted = is_worker and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        if restarted or any("torch" in word or "accelerate" in word for word in argv[1:4]):
            launchers = importlib.import_module("launchers")
            del sys.modules["launchers"]  # The program may have a module of that name.
            outcome_file = os.path.join(channel, "ending.json")
            if restarted:
                launchers.stay_stopped(outcome_file)
            if launchers.is_launcher(argv):
                os.environ["_PREEMPT_LAUNCHER"] = str(os.getpid())
                launchers.silence_after_a_stop(outcome_file)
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
