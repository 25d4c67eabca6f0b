"""The supervisor's side of the channel, which `_job/state/channel.py` describes."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import re
import select
import socket
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from preempt._base import process_info, threads
from preempt._base.json_files import read_json, write_json
from preempt._base.launch_context import RunContext, slurm_variables
from preempt._base.supervisor_search import MAX_MESSAGE, peer_of
from preempt._job.state import channel, run_dir
from preempt._job.state.job import current_job
from preempt._job.supervisor.seeds import Seeds

_FOLDER_S = 0.5
_KEPT_SIGNALS = 1000
_OF_SLURM = re.compile(r"SLURM_(JOB|ARRAY|STEP|SUBMIT|RESTART|PROCID|LOCALID|NODEID|TASK_PID)|ENVIRONMENT$")


class Hub:
    """Any thread may use it. It looks at its folder only when asked, so an idle job spares the disk."""

    def __init__(self) -> None:
        self._offered: Mapping[str, str] = {}
        self._disk = threads.Timebox()
        self.folder = self._make_folder()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(channel.address(self.folder))
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._peers: dict[socket.socket, set[str]] = {}
        """Each connection, with the entries that go when it does."""
        self._local: dict[str, Any] = {}
        self._remote: dict[str, Any] = {}
        self._remote_at = -math.inf
        self._signals: list[tuple[int, float]] = []
        self._end_time: float | None = None
        self._lock, self._closed = threading.RLock(), False
        self._thread: threading.Thread | None = None

    def _make_folder(self) -> Path:
        """In a Slurm job it is on the shared disk, which other nodes see too. The socket works without it."""
        name, job = f".launch-{os.urandom(6).hex()}", current_job()
        parents = [*([run_dir.slurm_folder(job)] if job else []), Path(os.environ.get("TMPDIR") or "/tmp")]

        def make(folder: Path) -> bool:
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.mkdir(mode=0o700)
            (folder / channel.SIGNALS).touch()  # Now, because NFS remembers that a name was missing.
            return True

        for parent in parents:
            folder = parent.absolute() / name
            if threads.Timebox().run(functools.partial(make, folder)):
                break
        return folder

    def offer_variables(self) -> None:
        """From now on, tell a descendant whose environment was cleared what it should have inherited."""
        ours = {name: text for name, text in os.environ.items() if name.startswith(("PREEMPT_", "_PREEMPT_"))}
        slurm = {name: text for name, text in slurm_variables().items() if _OF_SLURM.match(name)}
        self._offered = {**ours, **RunContext.current().to_env(slurm=slurm), channel.ENV: str(self.folder)}

    def start(self) -> None:
        """Begin to answer. It is apart from the constructor so that the supervisor can fork in between."""
        self._thread = threads.start("hub", self._run)

    def close(self) -> None:
        self._closed = True
        self._listener.shutdown(socket.SHUT_RDWR)
        threads.join(self._thread)
        for each in (self._listener, *self._peers):
            each.close()
        import shutil

        self._disk.run(lambda: shutil.rmtree(self.folder))

    def send(self, signum: int, at: float) -> None:
        def append() -> None:
            with (self.folder / channel.SIGNALS).open("ab") as file:
                file.write(bytes([signum]))

        with self._lock:
            # One message must hold them all. Only saves are asked for that often.
            if len(self._signals) < _KEPT_SIGNALS or signum not in dict(self._signals):
                self._signals.append((signum, at))
            self._tell(*self._peers)
        self._disk.run(append)

    def set_end_time(self, end_time: float) -> None:
        with self._lock:
            self._end_time = end_time
            self._tell(*self._peers)
        self._disk.run(lambda: write_json(self.folder / channel.END_TIME, {"at": end_time}))

    def entries(self, prefix: str, *, local_only: bool = False) -> dict[str, Any]:
        """The entries whose names begin so, by the rest of their names."""
        self._serve()
        if not local_only and time.monotonic() - self._remote_at > _FOLDER_S:
            self.read_folder()
        with self._lock:
            found = self._local if local_only else {**self._remote, **self._local}
            return {name[len(prefix) :]: found[name] for name in sorted(found) if name.startswith(prefix)}

    def entry(self, name: str, *, local_only: bool = False) -> Any:
        return self.entries(name, local_only=local_only).get("")

    def read_folder(self) -> None:
        def read() -> dict[str, Any]:
            paths = (path for path in self.folder.iterdir() if not path.name.startswith("."))
            return {path.name: data for path in paths if (data := read_json(path))}

        if (found := self._disk.run(read)) is not None:
            self._remote = found
        self._remote_at = time.monotonic()

    def has_listener(self, *, trust_remote: bool = True) -> bool:
        """Whether a guard is up. One that was killed leaves its file, which shows only on this host."""
        if self.entries(channel.UP, local_only=True):
            return True
        states = map(process_info.state, self.entries(channel.UP).values())
        return any(trust_remote if state is None else state not in process_info.GONE for state in states)

    def _run(self) -> None:
        while not self._closed:
            readable = select.poll()
            with self._lock:
                for each in (self._listener, *self._peers):
                    readable.register(each, select.POLLIN)
            readable.poll(500)
            self._serve()

    def _serve(self) -> None:
        """Take all that has arrived. Readers call this too, so that they never miss an entry."""
        with self._lock:
            for peer in list(self._peers):
                self._read(peer)
            with contextlib.suppress(OSError):
                while True:
                    self._welcome(self._listener.accept()[0])

    def _welcome(self, peer: socket.socket) -> None:
        pid, is_trusted = peer_of(peer)
        if not is_trusted:
            return peer.close()
        peer.setblocking(False)
        self._peers[peer] = set()
        self._tell(peer, offer=self._offer_to(pid))
        self._read(peer)

    def _offer_to(self, pid: int) -> dict[str, Any] | None:
        """For `_base/supervisor_search.py`. Only a descendant gets one."""
        distance = 0
        with contextlib.suppress(OSError):
            while pid > 1 and pid != os.getpid():
                pid, distance = int(process_info.stat(pid)[3]), distance + 1
        is_descendant = pid == os.getpid()
        return {"distance": distance, "variables": self._offered} if is_descendant and self._offered else None

    def _read(self, peer: socket.socket) -> None:
        while True:
            try:
                message = peer.recv(MAX_MESSAGE)
            except BlockingIOError:
                return
            except ConnectionResetError:  # It has left our news unread. What it sent is still there.
                continue
            if not message:
                break
            with contextlib.suppress(ValueError):
                self._put(peer, *json.loads(message))
        for name in self._peers.pop(peer):
            self._local.pop(name, None)
        peer.close()

    def _put(self, peer: socket.socket, name: str, data: Any) -> None:
        if name == channel.SEED:
            self._give_seed(peer, data)
        elif data is None:
            self._local.pop(name, None)
        else:
            self._local[name] = data
            self._peers[peer].update([name] if name.startswith(channel.UP) else [])

    def _give_seed(self, peer: socket.socket, process: dict[str, Any]) -> None:
        seed = Seeds(current_job()).for_process(process)
        with contextlib.suppress(OSError):
            peer.send(json.dumps({"seed": seed}).encode(), socket.MSG_NOSIGNAL)

    def _tell(self, *peers: socket.socket, offer: dict[str, Any] | None = None) -> None:
        outcome = self._local.get(channel.OUTCOME)  # For `site/launchers.py`.
        news = {"signals": self._signals, "end_time": self._end_time, "outcome": outcome, "offer": offer}
        for peer in peers:
            with contextlib.suppress(OSError):
                peer.send(json.dumps(news).encode(), socket.MSG_NOSIGNAL)
