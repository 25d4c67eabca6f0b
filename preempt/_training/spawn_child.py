"""`preempt.spawn`, as it runs in each child process. The parent's side is in `spawn.py`."""

from __future__ import annotations

import dataclasses
import multiprocessing.connection
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from preempt._base import threads
from preempt._ranks import group
from preempt._training import observers
from preempt.errors import PreemptError
from preempt.signals import _stops


class ChildTraceback(Exception):
    """Holds the text of a child's traceback, so that the parent can show it as the cause of the error."""


@dataclasses.dataclass(frozen=True)
class ChildError:
    """An exception that a child sends to the parent."""

    rank: int
    sent_at: float
    traceback_text: str
    pickled: bytes
    """The exception itself. This is empty if it cannot be pickled."""
    is_only_an_effect: bool
    """The error only says that another rank has gone."""
    has_failed_first: bool
    """The guards have found that this rank was the first to fail."""

    def rebuild(self) -> BaseException:
        """In the parent: return the child's exception, or a `PreemptError` if that cannot be unpickled."""
        try:
            error: BaseException = pickle.loads(self.pickled)
        except Exception:
            last_line = self.traceback_text.splitlines()[-1]
            error = PreemptError(f"rank {self.rank} failed: {last_line}")
        error.__cause__ = ChildTraceback(f"on rank {self.rank}:\n{self.traceback_text}")
        return error


class _FirstFailureObserver(observers.Observer):
    """Learns from this process's guards whether its rank was the first to fail."""

    has_failed_first = False

    def on_own_failure(self) -> None:
        self.has_failed_first = True


def run_child(
    fn: Callable[..., object],
    rank: int,
    args: tuple[Any, ...],
    environment: dict[str, str],
    blocked_signals: set[int],
    error_pipe: Connection,
) -> None:
    """The main function of a child: call `fn(rank, *args)`, and send its exception to the parent, if any."""
    os.environ.update(environment)
    threads.start("parent", _exit_when_the_parent_dies)
    _unblock(blocked_signals)
    observer = _FirstFailureObserver()
    observers.of_every_attempt.append(observer)
    try:
        fn(rank, *args)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        message = ChildError(
            rank=rank,
            pickled=_pickle_if_possible(error),
            traceback_text=traceback.format_exc().rstrip(),
            sent_at=time.time(),
            is_only_an_effect=group.is_broken_collective(error),
            has_failed_first=observer.has_failed_first,
        )
        error_pipe.send(message)
        sys.exit(1)


def _unblock(signums: set[int]) -> None:
    """Unblock the signals that the parent has blocked for our imports, without letting them kill us."""
    for signum in signums:
        if signum in signal.sigpending():
            _stops.defer(signum)  # It came during the imports. The guard will act on it.
        if not callable(signal.getsignal(signum)):
            # We can ignore it until a guard is open, because the parent keeps its own copy for that guard.
            signal.signal(signum, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signums)


def _pickle_if_possible(error: Exception) -> bytes:
    try:
        return pickle.dumps(error)
    except Exception:
        return b""


def _exit_when_the_parent_dies() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    multiprocessing.connection.wait([parent.sentinel])
    os._exit(1)
