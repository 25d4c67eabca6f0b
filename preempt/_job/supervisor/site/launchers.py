"""Makes torchrun and `accelerate launch` end quietly after a stop, and with the job's true exit code.

To these launchers, a worker that exits with 75 has failed. They print a long traceback, and exit with 1.
The functions here run inside the launcher's own process, and correct that.

`sitecustomize.py` loads this file by its path, so it imports nothing of ours, and must run on Python 3.8.
"""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

_PROGRAMS = ("torchrun", "accelerate", "accelerate-launch")
_MODULES = (
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate.commands.launch",
    "accelerate.commands.accelerate_cli",
)
_ELASTIC_LOGGERS = ("multiprocessing.api", "multiprocessing.errors.error_handler", "agent.server.api")
"""The loggers below `torch.distributed.elastic` that report a worker's failure."""
_KILLED_BY_SIGTERM = -15


def is_launcher(argv: Sequence[str]) -> bool:
    """Whether a Python's command line, which begins with the interpreter, starts one of these launchers."""
    for word in argv[1:]:
        if not word.startswith("-"):
            return word in _MODULES or os.path.basename(word) in _PROGRAMS
    return False


def stay_stopped(read_outcome: Callable[[], dict[str, Any] | None]) -> None:
    """Exit at once if the job was stopped for good. For a worker that `--max-restarts` has started again.

    `read_outcome` returns the latest outcome of a guard, as `Outcome.to_json` gives it.
    """
    outcome = read_outcome()
    if not outcome or not outcome["code"]:
        return
    notice = outcome["context"]["notice"]
    if notice and not notice["requeue"]:
        os._exit(outcome["code"])


def silence_after_a_stop(read_outcome: Callable[[], dict[str, Any] | None]) -> None:
    """In a launcher: use the workers' exit code, and do not repeat what their guards have reported."""
    earlier_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        code = _exit_code(error)
        outcome = read_outcome()
        if code is None or outcome is None:  # No guard has explained this error.
            earlier_hook(kind, error, traceback)
        if code is None:
            return
        sys.stdout.flush()
        sys.stderr.flush()
        if outcome is not None and outcome["code"] not in (0, 1):  # The job was stopped.
            code = outcome["code"]
        os._exit(code)

    def should_log(record: logging.LogRecord) -> bool:
        message = str(record.msg)
        if "death signal" in message or "closing signal" in message:
            return False  # The launcher only says that it passes a signal on.
        outcome = read_outcome()
        return not outcome or not outcome.get("code")

    sys.excepthook = hook
    for name in _ELASTIC_LOGGERS:
        logging.getLogger(f"torch.distributed.elastic.{name}").addFilter(should_log)


def close_in_time(close: Any, context: Any, /, death_sig: Any = None, *args: Any, **options: Any) -> Any:
    """Stands in for torchrun's `PContext.close`, to give the workers the time to save after a signal.

    Older torchruns do not read `TORCH_ELASTIC_SHUTDOWN_TIMEOUT`, and kill a save 30 s after their SIGTERM.
    """
    # With no `death_sig`, torchrun closes because a worker has ended, and the short timeout is right.
    caller_chose_a_timeout = bool(args or options)
    if death_sig is not None and not caller_chose_a_timeout:
        options = {"timeout": int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30))}
    return close(context, death_sig, *args, **options)


def _exit_code(error: Any) -> int | None:
    """Return the exit code for what a launcher has raised about its workers, or None for any other error."""
    name = type(error).__name__  # By name, since this file must not import torch.
    if name == "SignalException":
        return 128 + int(error.sigval)
    if name == "KeyboardInterrupt":
        return 130
    if name == "CalledProcessError":
        codes = [int(error.returncode)]
    elif name == "ChildFailedError":
        codes = [int(failure.exitcode) for failure in error.failures.values()]
    else:
        return None
    # After one worker has died, the others end with 1, or by the launcher's own SIGTERM. So we prefer any
    # other code to those two.
    code = min(codes, key=lambda each: (each == _KILLED_BY_SIGTERM, each == 1))
    return 128 - code if code < 0 else code
