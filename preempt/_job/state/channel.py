"""How the processes below a supervisor (`preempt run`, `preempt.spawn`) talk to it.

Signals would have to pass through shells and launchers that die of them, and are lost on a process that is
still importing. So the supervisor keeps each signal for whoever asks. In turn, it is given small named
entries, such as the outcome of an attempt. `_job/supervisor/server.py` is its side.

Both travel over a local socket, which no full or stalled disk can hold up. A process that cannot reach the
socket, on another node or in a container with its own network, uses a folder instead: each entry is a file.
Both ends must have the same release of this library.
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
from preempt._job.state import run_dir
from preempt._job.state.job import current_job

if TYPE_CHECKING:
    from preempt._base.outcome import Outcome
    from preempt.config import Config

ENV = "_PREEMPT_CHANNEL"
SIGNALS, END_TIME = "signals", "end-time"
"""The files in which the supervisor speaks."""
OUTCOME, OPTIONS = "outcome", "options"
UP, STOP, OPEN, ENDED = "up-", "stop-", "open-", "ended-"
COMPLETE, EXITING, ERROR = "complete-", "exiting-", "error-"
"""The names of the entries, or how they begin. Errors come from `site/supervisor_link.py`."""
SEED = "seed"
"""This one is a question, to which `_job/supervisor/seeds.py` has the answer."""
_TOLD = ("mode", "requeue", "max_requeues", "avoid_failed_nodes")


def address(folder: Path) -> str:
    """The socket's name. It is abstract, so it needs no file, and goes when its supervisor does."""
    return f"\0preempt{folder.name}"


def folder_of_supervisor() -> str | None:
    RunContext.current()  # It drops the variables of another job, and finds those that were cleared.
    return os.environ.get(ENV)


class _OverSocket:
    def __init__(self, folder: Path) -> None:
        self.signals: list[tuple[int, float | None]] = []
        self.end_time: float | None = None
        self._lock = threading.RLock()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            self._socket.settimeout(ANSWER_S)
            self._socket.connect(address(folder))
            _pid, is_trusted = peer_of(self._socket)
            if not (is_trusted and self._take_news()):
                raise ConnectionRefusedError
        except OSError:
            self._socket.close()
            raise

    def refresh(self) -> None:
        readable = select.poll()
        with self._lock, contextlib.suppress(OSError, ValueError):
            readable.register(self._socket, select.POLLIN)
            while readable.poll(0) and self._take_news():
                pass

    def _take_news(self) -> bool:
        """Each message has all that the supervisor has to say so far."""
        if message := self._socket.recv(MAX_MESSAGE):
            news = json.loads(message)
            self.signals, self.end_time = news["signals"], news["end_time"]
        return bool(message)

    def put(self, name: str, data: dict[str, Any] | None) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(json.dumps([name, data]).encode(), socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._socket.close()


class _OverFolder:
    def __init__(self, folder: Path) -> None:
        self.signals: list[tuple[int, float | None]] = []
        self._folder, self._disk = folder, threads.Timebox()

    @property
    def end_time(self) -> float | None:
        return (self._disk.run(lambda: read_json(self._folder / END_TIME)) or {}).get("at")

    def refresh(self) -> None:
        if sent := self._disk.run((self._folder / SIGNALS).read_bytes):
            self.signals = [(signum, None) for signum in sent]

    def put(self, name: str, data: dict[str, Any] | None) -> None:
        path = self._folder / name
        self._disk.run(lambda: path.unlink() if data is None else write_json(path, data))

    def close(self) -> None: ...


_routes: dict[str, _OverSocket | _OverFolder | None] = {}
"""One for each process, so that the supervisor gets its entries in order, and sees when it is gone."""
_bound: set[_OverSocket | _OverFolder] = set()


class Channel:
    """One reader of the supervisor's signals, and writer of entries. No method waits for long."""

    def __init__(self, route: _OverSocket | _OverFolder) -> None:
        self._route, self._heard = route, 0
        self._presence = f"{UP}{os.urandom(6).hex()}"
        self.is_local = isinstance(route, _OverSocket)
        """Whether using it leaves the shared disk alone."""

    @classmethod
    def inherited(cls) -> Channel | None:
        if not (folder := folder_of_supervisor()):
            return None
        if folder not in _routes:
            try:
                _routes[folder] = _OverSocket(Path(folder))
            except OSError:
                _routes[folder] = _OverFolder(Path(folder)) if os.path.isdir(folder) else None
        return cls(route) if (route := _routes[folder]) else None

    def receive(self) -> list[tuple[int, float | None]]:
        """The signals that are new to this reader, even from before it arrived, with their times if known."""
        self._route.refresh()
        new = self._route.signals[self._heard :]
        self._heard += len(new)
        return new

    def end_time(self) -> float | None:
        if self.is_local:
            self._route.refresh()
        return self._route.end_time

    def arrive(self) -> None:
        """From now until `leave`, this process reads the signals, so the supervisor need not send them."""
        self._route.put(self._presence, process_info.identity())

    def leave(self) -> None:
        self._route.put(self._presence, None)

    def tell_options(self, config: Config) -> None:
        """The supervisor sees only the environment, and the script may have set others."""
        self._route.put(OPTIONS, {name: getattr(config, name) for name in _TOLD})

    def tell_progress(self, so_far: Outcome, ranks: int) -> None:
        """How an attempt would end if it died now. With that, the supervisor can end it in its place."""
        if so_far.progress.run_dir is not None:
            entry = {"outcome": so_far.to_json(), "parent": os.getppid(), "ranks": ranks}
            self._route.put(f"{OPEN}{run_dir.tag(so_far.progress.run_dir)}", entry)

    def tell_complete(self) -> None:
        """This process has run to its own end, so the job needs no further start, even after a signal."""
        self._route.put(f"{COMPLETE}{os.getpid()}", {"pid": os.getpid()})

    def tell_exiting(self) -> None:
        self._route.put(f"{EXITING}{os.getpid()}", {"pid": os.getpid()})

    def report(self, outcome: Outcome, *, binding: bool = False) -> None:
        """Tell the supervisor how an attempt has ended.

        After a `binding` report, this process has been told that the job will come back. The supervisor
        may have yet to requeue it, so only another stop replaces that report.
        """
        if self._route in _bound and not outcome.is_a_stop:
            return
        if binding:
            _bound.add(self._route)
        self._route.put(OUTCOME, outcome.to_json())
        if outcome.progress.run_dir is None:
            return
        run = run_dir.tag(outcome.progress.run_dir)
        self._route.put(f"{ENDED}{run}", {"attempt": outcome.progress.attempt})
        # A wrapper may go on to other trainings after a stop, so each run's stop is kept until it finishes.
        # Outside a job, the ranks that torchrun starts after a lost one finish in a new folder.
        replaced = outcome.context.failure and run_dir.job_folder(current_job()) is None
        if outcome.is_a_stop and not replaced:
            self._route.put(f"{STOP}{run}", outcome.to_json())
        elif outcome.code == 0:
            self._route.put(f"{STOP}{run}", None)


def _forget_in_child() -> None:
    # A DataLoader worker that outlived its parent would hold the connection open for it.
    for route in filter(None, _routes.values()):
        route.close()
    _routes.clear()


os.register_at_fork(after_in_child=_forget_in_child)
