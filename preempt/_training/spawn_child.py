"""`preempt.spawn`: the child's side."""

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
    """Shows a child's traceback as the cause of its error."""


@dataclasses.dataclass(frozen=True)
class ChildError:
    rank: int
    at: float
    text: str
    pickled: bytes
    secondary: bool
    """It only says that another rank has gone."""
    first: bool
    """The guards have found that this rank failed first."""

    def error(self) -> BaseException:
        """The child's own exception, if it can be unpickled."""
        try:
            error: BaseException = pickle.loads(self.pickled)
        except Exception:
            error = PreemptError(f"rank {self.rank} failed: {self.text.splitlines()[-1]}")
        error.__cause__ = ChildTraceback(f"on rank {self.rank}:\n{self.text}")
        return error


class _Blame(observers.Observer):
    first = False

    def on_own_failure(self) -> None:
        self.first = True


def run_child(
    fn: Callable[..., object],
    rank: int,
    args: tuple[Any, ...],
    env: dict[str, str],
    held_back: set[int],
    errors: Connection,
) -> None:
    os.environ.update(env)
    threads.start("parent", _end_with_parent)
    for signum in held_back:
        if signum in signal.sigpending():
            _stops.defer(signum)
        if not callable(signal.getsignal(signum)):
            signal.signal(signum, signal.SIG_IGN)  # Until a guard is up; the parent keeps it for that.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, held_back)
    observers.of_every_attempt.append(blame := _Blame())
    try:
        fn(rank, *args)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        try:
            pickled = pickle.dumps(error)
        except Exception:
            pickled = b""
        text = traceback.format_exc().rstrip()
        errors.send(
            ChildError(rank, time.time(), text, pickled, group.is_broken_collective(error), blame.first)
        )
        sys.exit(1)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    multiprocessing.connection.wait([parent.sentinel])
    os._exit(1)
