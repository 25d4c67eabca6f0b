"""The channel: how the processes below a supervisor (`preempt run`, `preempt.spawn`) talk to it.

A supervisor cannot simply send Slurm's signals on. They would have to pass through shells and launchers that
die of them, and they would be lost on a process that is still importing. So the supervisor keeps each signal,
and a guard reads them from the channel. In the other direction, the guard gives the supervisor small named
*entries*, such as the outcome of its attempt. A new entry replaces an older one of the same name.

Both travel over a local socket, which no full or stalled disk can hold up. A process on another node, or in a
container with its own network, cannot reach that socket. It uses the supervisor's folder instead, where each
entry is a file.

`_job/supervisor/server.py` has the supervisor's side. Both sides must have the same release of this library.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import socket
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from preempt._base import process_info, threads
from preempt._base.json_files import read_json, write_json
from preempt._base.launch_context import RunContext
from preempt._base.supervisor_search import ANSWER_S, MAX_MESSAGE, peer_of
from preempt._job.state import identity
from preempt._job.state.file_names import tag
from preempt._job.state.job import current_job

if TYPE_CHECKING:
    from preempt._base.outcome import Outcome
    from preempt.config import Config

ENV = "_PREEMPT_CHANNEL"
"""The variable that holds the supervisor's folder."""

# The files that the supervisor writes into its folder.
SIGNALS = "signals"  # One byte for each signal so far.
END_TIME = "end-time"  # When the job reaches its time limit.

# The names of the entries. A name that ends with "-" is followed by an id of the reader, run or process.
OUTCOME = "outcome"  # How the latest attempt has ended.
OPTIONS = "options"  # The options that the script has set.
UP = "up-"  # A guard or a nested supervisor is reading the signals.
OPEN = "open-"  # How far the latest attempt of a run has come.
ENDED = "ended-"  # The number of the last attempt of a run that has reported an outcome.
STOP = "stop-"  # The outcome of a run that was stopped, and has not finished since.
COMPLETE = "complete-"  # A process has done all of its work.
EXITING = "exiting-"  # Python has begun to exit in a process.
ERROR = "error-"  # The exception that has ended a process. `site/supervisor_link.py` sends it.
SEED = "seed"  # This one is not kept. It asks for a seed from `_job/supervisor/seeds.py`.

_OPTIONS_FOR_SUPERVISOR = ("mode", "requeue", "max_requeues", "avoid_failed_nodes")


def address(folder: Path) -> str:
    """Return the name of a supervisor's socket. It is abstract: it needs no file, and ends with its owner."""
    return f"\0preempt{folder.name}"


def folder_of_supervisor() -> str | None:
    """Return the folder of the nearest supervisor above this process, if there is one."""
    # This call drops the variables of another job, and recovers those that a container has cleared.
    RunContext.current()
    return os.environ.get(ENV)


class _SocketRoute:
    """The usual way to the supervisor. The constructor raises `OSError` if the socket cannot be reached."""

    def __init__(self, folder: Path) -> None:
        self.signals: list[tuple[int, float | None]] = []
        """All of the supervisor's signals up to the last `refresh`, with the times of their arrival."""
        self.end_time: float | None = None
        self._lock = threading.RLock()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            self._socket.settimeout(ANSWER_S)
            self._socket.connect(address(folder))
            _pid, is_trusted = peer_of(self._socket)
            # A supervisor sends its first message as soon as it accepts a connection.
            if not is_trusted or not self._receive_message():
                raise ConnectionRefusedError
        except OSError:
            self._socket.close()
            raise

    def refresh(self) -> None:
        """Read the messages that have arrived, without waiting for more."""
        readable = select.poll()
        with self._lock, contextlib.suppress(OSError, ValueError):
            readable.register(self._socket, select.POLLIN)
            while readable.poll(0):
                if not self._receive_message():
                    return

    def _receive_message(self) -> bool:
        """Read one message, which has all that the supervisor has to say so far. False if it has gone."""
        message = self._socket.recv(MAX_MESSAGE)
        if not message:
            return False
        news = json.loads(message)
        self.signals = news["signals"]
        self.end_time = news["end_time"]
        return True

    def put(self, name: str, data: dict[str, Any] | None) -> None:
        """Set an entry, or remove it if `data` is None."""
        with contextlib.suppress(OSError):
            self._socket.send(json.dumps([name, data]).encode(), socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._socket.close()


class _FolderRoute:
    """The way through the supervisor's folder. It has the same members as `_SocketRoute`."""

    def __init__(self, folder: Path) -> None:
        self.signals: list[tuple[int, float | None]] = []
        self._folder = folder
        self._disk = threads.Timebox()

    @property
    def end_time(self) -> float | None:
        stored = self._disk.run(lambda: read_json(self._folder / END_TIME))
        return stored.get("at") if stored else None

    def refresh(self) -> None:
        signums = self._disk.run((self._folder / SIGNALS).read_bytes)
        if signums:
            self.signals = [(signum, None) for signum in signums]  # The file has no times.

    def put(self, name: str, data: dict[str, Any] | None) -> None:
        path = self._folder / name
        if data is None:
            self._disk.run(path.unlink)
        else:
            self._disk.run(lambda: write_json(path, data))

    def close(self) -> None:
        """Do nothing, since no file is kept open."""


_Route = _SocketRoute | _FolderRoute

_routes: dict[str, _Route | None] = {}
"""The route to each supervisor's folder. All channels of a process share one route, so that the supervisor
gets the process's entries in order, and sees when the process is gone."""
_routes_with_a_binding_report: set[_Route] = set()


def _open_route(folder: str) -> _Route | None:
    try:
        return _SocketRoute(Path(folder))
    except OSError:
        return _FolderRoute(Path(folder)) if os.path.isdir(folder) else None


class Channel:
    """One reader of the supervisor's signals, which can also send entries. No method waits for long."""

    def __init__(self, route: _Route) -> None:
        self._route = route
        self._signals_read = 0
        self._up_entry = f"{UP}{os.urandom(6).hex()}"
        self.is_local = isinstance(route, _SocketRoute)
        """Whether this channel uses the socket, and so puts no load on the shared disk."""

    @classmethod
    def inherited(cls) -> Channel | None:
        """Return a new channel to the supervisor above this process, or None if none can be reached."""
        folder = folder_of_supervisor()
        if not folder:
            return None
        if folder not in _routes:
            _routes[folder] = _open_route(folder)
        route = _routes[folder]
        return None if route is None else cls(route)

    def receive(self) -> list[tuple[int, float | None]]:
        """Return the signals that this reader has not had yet, each with its time if that is known.

        The first call also returns the signals from before this channel was made.
        """
        self._route.refresh()
        new = self._route.signals[self._signals_read :]
        self._signals_read += len(new)
        return new

    def end_time(self) -> float | None:
        """Return when the job reaches its time limit, if the supervisor has learned that from Slurm."""
        if self.is_local:
            self._route.refresh()
        return self._route.end_time

    def arrive(self) -> None:
        """Say that this process reads the signals until `leave`, so the supervisor need not send them."""
        self._route.put(self._up_entry, process_info.identity())

    def leave(self) -> None:
        self._route.put(self._up_entry, None)

    def tell_options(self, config: Config) -> None:
        """Send the options that decide how a job ends. The supervisor cannot see those set in code."""
        self._route.put(OPTIONS, {name: getattr(config, name) for name in _OPTIONS_FOR_SUPERVISOR})

    def tell_progress(self, so_far: Outcome, ranks: int) -> None:
        """Say how an attempt would end if it died now, so that the supervisor can end it in its place."""
        run_folder = so_far.progress.run_dir
        if run_folder is not None:
            entry = {"outcome": so_far.to_json(), "parent": os.getppid(), "ranks": ranks}
            self._route.put(f"{OPEN}{tag(run_folder)}", entry)

    def tell_complete(self) -> None:
        """Say that this process has done all its work. The job needs no new start, even after a signal."""
        self._route.put(f"{COMPLETE}{os.getpid()}", {"pid": os.getpid()})

    def tell_exiting(self) -> None:
        """Say that Python has begun to exit. A crash from now on is no reason to run the script again."""
        self._route.put(f"{EXITING}{os.getpid()}", {"pid": os.getpid()})

    def report(self, outcome: Outcome, *, binding: bool = False) -> None:
        """Tell the supervisor how an attempt has ended.

        A report is `binding` if the script has been told that the job will come back. The supervisor may
        still have to requeue the job for it, so only another stop can replace such a report.
        """
        if self._route in _routes_with_a_binding_report and not outcome.is_a_stop:
            return
        if binding:
            _routes_with_a_binding_report.add(self._route)
        self._route.put(OUTCOME, outcome.to_json())
        if outcome.progress.run_dir is None:
            return

        run = tag(outcome.progress.run_dir)
        self._route.put(f"{ENDED}{run}", {"attempt": outcome.progress.attempt})
        # A wrapper script may go on to other trainings after a stop, and their outcomes replace this one. So
        # each run's stop is also kept by itself, until that run finishes. There is one exception: outside a
        # job, torchrun restarts failed ranks in a new run's folder, so the old run never finishes.
        run_is_abandoned = outcome.context.failure is not None and identity.job_folder(current_job()) is None
        if outcome.is_a_stop and not run_is_abandoned:
            self._route.put(f"{STOP}{run}", outcome.to_json())
        elif outcome.code == 0:
            self._route.put(f"{STOP}{run}", None)


def _forget_in_child() -> None:
    """Close the inherited sockets. A worker that outlived its parent would make the parent seem alive."""
    for route in _routes.values():
        if route is not None:
            route.close()
    _routes.clear()


os.register_at_fork(after_in_child=_forget_in_child)
