"""The supervisor's side of the channel, which `_job/state/channel.py` describes.

The server has a socket and a folder. It sends each signal both ways, since it cannot know which way a guard
will use. The entries that arrive over the socket are called *local*, and those in the folder *remote*. The
folder is read only on demand, so that an idle job puts no load on the shared disk.

Any user of the node can connect to the socket, so the server talks only to its own user and to root.
"""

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
from preempt._job.state import channel, identity
from preempt._job.state.job import current_job
from preempt._job.supervisor.seeds import Seeds

_REREAD_FOLDER_S = 0.5
_MAX_KEPT_SIGNALS = 1000
"""One message must hold all signals so far. Only a signal that asks for a save can come this often."""
_SLURM_VARIABLES_TO_OFFER = re.compile(
    r"SLURM_(JOB|ARRAY|STEP|SUBMIT|RESTART|PROCID|LOCALID|NODEID|TASK_PID)|ENVIRONMENT$"
)


class ChannelServer:
    """Keeps a supervisor's signals for the guards, and the guards' entries for the supervisor.

    Any thread may use it.
    """

    def __init__(self) -> None:
        self._disk = threads.Timebox()
        self.folder = _make_folder()
        """Its name is also that of the socket. The processes below get its path in `channel.ENV`."""
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.bind(channel.address(self.folder))
        self._socket.listen(socket.SOMAXCONN)
        self._socket.setblocking(False)
        self._peers: dict[socket.socket, set[str]] = {}
        """Each connection, with the names of the entries that are removed when it closes."""

        self._local_entries: dict[str, Any] = {}
        self._remote_entries: dict[str, Any] = {}
        self._folder_read_at = -math.inf
        self._signals: list[tuple[int, float]] = []
        """The signals so far, with the times of their arrival."""
        self._end_time: float | None = None
        self._offered_variables: Mapping[str, str] = {}

        self._lock = threading.RLock()
        self._closed = False
        self._thread: threading.Thread | None = None

    def offer_variables(self) -> None:
        """From now on, tell a descendant whose environment was cleared what it should have inherited."""
        ours = {name: text for name, text in os.environ.items() if name.startswith(("PREEMPT_", "_PREEMPT_"))}
        slurms = {
            name: text for name, text in slurm_variables().items() if _SLURM_VARIABLES_TO_OFFER.match(name)
        }
        # Slurm's variables travel inside our context, because the program itself must not get them back.
        context = RunContext.current().to_env(slurm=slurms)
        self._offered_variables = {**ours, **context, channel.ENV: str(self.folder)}

    def start(self) -> None:
        """Start the thread that answers. The constructor does not, so that the supervisor can fork first."""
        self._thread = threads.start("channel", self._run)

    def close(self) -> None:
        """End the thread, close all connections, and remove the folder."""
        self._closed = True
        self._socket.shutdown(socket.SHUT_RDWR)  # This wakes the thread.
        threads.join(self._thread)
        for connection in (self._socket, *self._peers):
            connection.close()
        import shutil

        self._disk.run(lambda: shutil.rmtree(self.folder))

    # From the supervisor to the guards

    def send(self, signum: int, at: float) -> None:
        """Give a signal to all guards, including those that open later."""

        def append_to_file() -> None:
            with (self.folder / channel.SIGNALS).open("ab") as file:
                file.write(bytes([signum]))

        with self._lock:
            if len(self._signals) < _MAX_KEPT_SIGNALS or signum not in dict(self._signals):
                self._signals.append((signum, at))
            self._send_news(*self._peers)
        self._disk.run(append_to_file)

    def set_end_time(self, end_time: float) -> None:
        """Tell all guards when the job reaches its time limit."""
        with self._lock:
            self._end_time = end_time
            self._send_news(*self._peers)
        self._disk.run(lambda: write_json(self.folder / channel.END_TIME, {"at": end_time}))

    def _send_news(self, *peers: socket.socket, offer: dict[str, Any] | None = None) -> None:
        """Send all that we have to say, so that a peer needs only the latest message."""
        news = {
            "signals": self._signals,
            "end_time": self._end_time,
            "outcome": self._local_entries.get(channel.OUTCOME),  # For `site/launchers.py`.
            "offer": offer,
        }
        for peer in peers:
            with contextlib.suppress(OSError):
                peer.send(json.dumps(news).encode(), socket.MSG_NOSIGNAL)

    # From the guards to the supervisor

    def entries(self, prefix: str, *, local_only: bool = False) -> dict[str, Any]:
        """Return the entries whose names begin with `prefix`, each under the rest of its name.

        With `local_only`, the folder is left alone, so a stalled disk cannot delay the answer.
        """
        self._serve()
        if not local_only and time.monotonic() - self._folder_read_at > _REREAD_FOLDER_S:
            self.read_folder()
        with self._lock:
            known = self._local_entries
            if not local_only:
                known = {**self._remote_entries, **self._local_entries}
            return {
                name.removeprefix(prefix): known[name] for name in sorted(known) if name.startswith(prefix)
            }

    def entry(self, name: str, *, local_only: bool = False) -> Any:
        """Return the entry with exactly this name, or None."""
        return self.entries(name, local_only=local_only).get("")

    def read_folder(self) -> None:
        """Read the remote entries now. If the disk does not answer, the earlier ones stay."""

        def read() -> dict[str, Any]:
            found = {}
            for path in self.folder.iterdir():
                if path.name.startswith("."):  # This file is still being written.
                    continue
                data = read_json(path)
                if data:
                    found[path.name] = data
            return found

        entries = self._disk.run(read)
        if entries is not None:
            self._remote_entries = entries
        self._folder_read_at = time.monotonic()

    def has_signal_reader(self, *, trust_remote: bool = True) -> bool:
        """Whether a guard, or a nested supervisor, is reading the signals.

        A guard that uses the folder leaves its entry behind if it is killed. On this node we can check that
        its process is alive. On another node we cannot, and it counts as alive if `trust_remote` is true.
        """
        if self.entries(channel.UP, local_only=True):
            return True
        for process in self.entries(channel.UP).values():
            state = process_info.state(process)
            if state is None:  # The process is on another node.
                if trust_remote:
                    return True
            elif state not in process_info.GONE:
                return True
        return False

    # The socket

    def _run(self) -> None:
        while not self._closed:
            readable = select.poll()
            with self._lock:
                for connection in (self._socket, *self._peers):
                    readable.register(connection, select.POLLIN)
            readable.poll(500)
            self._serve()

    def _serve(self) -> None:
        """Take all messages and connections that have arrived. `entries` calls this too, to miss nothing."""
        with self._lock:
            for peer in list(self._peers):
                self._read_from(peer)
            with contextlib.suppress(OSError):  # `accept` raises once no more connection is waiting.
                while True:
                    peer, _address = self._socket.accept()
                    self._add_peer(peer)

    def _add_peer(self, peer: socket.socket) -> None:
        pid, is_trusted = peer_of(peer)
        if not is_trusted:
            peer.close()
            return
        peer.setblocking(False)
        self._peers[peer] = set()
        self._send_news(peer, offer=self._offer_for(pid))
        self._read_from(peer)

    def _offer_for(self, pid: int) -> dict[str, Any] | None:
        """Return our variables for a process that searches its supervisor, if it descends from this one.

        With the `distance`, `_base/supervisor_search.py` picks the nearest of several supervisors.
        """
        distance = 0
        with contextlib.suppress(OSError):
            while pid > 1 and pid != os.getpid():
                pid = int(process_info.stat(pid)[3])  # Its parent.
                distance += 1
        if pid != os.getpid() or not self._offered_variables:
            return None
        return {"distance": distance, "variables": self._offered_variables}

    def _read_from(self, peer: socket.socket) -> None:
        """Take a peer's messages. If it has closed the connection, forget it."""
        while True:
            try:
                message = peer.recv(MAX_MESSAGE)
            except BlockingIOError:
                return
            except ConnectionResetError:
                continue  # The peer has closed with our news unread. What it has sent is still there.
            if not message:
                break
            with contextlib.suppress(ValueError):
                self._on_entry(peer, *json.loads(message))

        for name in self._peers.pop(peer):
            self._local_entries.pop(name, None)
        peer.close()

    def _on_entry(self, peer: socket.socket, name: str, data: Any) -> None:
        if name == channel.SEED:
            self._send_seed(peer, data)
        elif data is None:
            self._local_entries.pop(name, None)
        else:
            self._local_entries[name] = data
            if name.startswith(channel.UP):  # A process that has died reads no signals any more.
                self._peers[peer].add(name)

    def _send_seed(self, peer: socket.socket, process: dict[str, Any]) -> None:
        seed = Seeds(current_job()).for_process(process)
        with contextlib.suppress(OSError):
            peer.send(json.dumps({"seed": seed}).encode(), socket.MSG_NOSIGNAL)


def _make_folder() -> Path:
    """Make the server's folder. In a Slurm job it is on the shared disk, so that other nodes see it too.

    If no folder can be made, we return a path all the same. The socket needs only its name.
    """
    name = f".launch-{os.urandom(6).hex()}"
    parents = [Path(os.environ.get("TMPDIR") or "/tmp")]
    job = current_job()
    if job is not None:
        parents.insert(0, identity.slurm_folder(job))

    def make(folder: Path) -> bool:
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.mkdir(mode=0o700)
        # We make this file now, because NFS would remember that a guard has found it missing.
        (folder / channel.SIGNALS).touch()
        return True

    for parent in parents:
        folder = parent.absolute() / name
        if threads.Timebox().run(functools.partial(make, folder)):
            break
    return folder
