"""Makes torchrun and `accelerate launch` end quietly after a stop, and with the job's true exit code."""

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
_LOGGERS = ("multiprocessing.api", "multiprocessing.errors.error_handler", "agent.server.api")


def is_launcher(argv: Sequence[str]) -> bool:
    """Whether a Python's command line, interpreter included, starts one of them."""
    first = next((word for word in argv[1:] if not word.startswith("-")), "")
    return first in _MODULES or os.path.basename(first) in _PROGRAMS


def stay_stopped(read_outcome: Callable[[], dict[str, Any] | None]) -> None:
    """In a worker that `--max-restarts` has started again: leave at once if the job was stopped for good."""
    outcome = read_outcome()
    if outcome and outcome["code"] and (notice := outcome["context"]["notice"]) and not notice["requeue"]:
        os._exit(outcome["code"])


def silence_after_a_stop(read_outcome: Callable[[], dict[str, Any] | None]) -> None:
    shown = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        code, outcome = _exit_code(error), read_outcome()
        if code is None or outcome is None:
            shown(kind, error, traceback)
        if code is not None:
            sys.stdout.flush()
            sys.stderr.flush()
            stopped = outcome is not None and outcome["code"] not in (0, 1)
            os._exit(outcome["code"] if outcome and stopped else code)

    def should_log(record: logging.LogRecord) -> bool:
        relays_a_signal = "death signal" in str(record.msg) or "closing signal" in str(record.msg)
        return not relays_a_signal and not (read_outcome() or {}).get("code")

    sys.excepthook = hook
    for name in _LOGGERS:
        logging.getLogger(f"torch.distributed.elastic.{name}").addFilter(should_log)


def close_in_time(close: Any, context: Any, /, death_sig: Any = None, *args: Any, **options: Any) -> Any:
    """Wraps torchrun's `PContext.close`.

    Older torchruns know no `TORCH_ELASTIC_SHUTDOWN_TIMEOUT`, and kill a save 30 s after their SIGTERM.
    """
    if death_sig is not None and not (args or options):  # With no signal, a worker has ended first.
        options = {"timeout": int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30))}
    return close(context, death_sig, *args, **options)


def _exit_code(error: Any) -> int | None:
    """A shell's code for what the launcher has raised about its workers. None for an error of its own."""
    name = type(error).__name__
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
    # Most telling first: the other workers end with 1, or by the launcher's own SIGTERM.
    code = min(codes, key=lambda each: (each == -15, each == 1))
    return 128 - code if code < 0 else code
