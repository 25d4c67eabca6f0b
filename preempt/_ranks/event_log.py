"""One ordered log of events, in the process group's store, that all ranks write to and read.

Every rank reads the same events in the same order, so "the first failure" means the same one to all.
An event is appended with a compare-and-set on the next free index, so two writers cannot take one place.
An event costs each rank a constant number of messages, and between events the reader only waits.
"""

from __future__ import annotations

import contextlib
import datetime
import json
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from preempt._base import threads
from preempt._base.notice import Failure, FailureKind

if TYPE_CHECKING:
    from preempt._ranks.store import Store

LogEvent = dict[str, Any]
"""Has a `kind`. The log ends with one whose `last` is true."""
_T = TypeVar("_T")

# A wait that times out logs a warning from C++. This is about the longest that fits poll()'s argument.
_LONG_WAIT = datetime.timedelta(days=20)


class WaitAborted(BaseException):
    """Ends a wait for other ranks, because the job has a failure. No `except Exception` may hold it up."""


class EventLog:
    """Two connections and two threads: one blocks on the next event, the other sends.

    Nothing else may block on the store for long: its host can be frozen, and then so is the caller.
    """

    def __init__(
        self,
        store: Store,
        reader: Store,
        rank: int,
        size: int,
        on_failure: Callable[[Failure], object],
        store_host: str = "",
    ) -> None:
        self.store = store
        self.rank = rank
        self.size = size
        self.store_host = store_host
        """Rank 0's, where the store is."""
        self._handlers: dict[str, Callable[[LogEvent, int, Store], None]] = {}
        self.cursor = 0
        """The index of the first event that has not been handled in full."""
        self.failure: Failure | None = None
        self.ended = threading.Event()
        """Set once there is a failure, or the ranks have closed the log."""
        self.changed = threading.Condition()
        """Held to change what a `wait_for` looks at, and notified then."""
        self._reader = reader
        reader.set_timeout(_LONG_WAIT)
        self._on_failure = on_failure
        self._own_failure: Failure | None = None
        self._signed_off = False
        self._lock = threading.Lock()
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def subscribe(self, kind: str, handler: Callable[[LogEvent, int, Store], None]) -> None:
        """Call `handler` on the reading thread, with each event of a kind, its index and that connection."""
        self._handlers[kind] = handler

    def start(self) -> None:
        self._threads = [threads.start("listen", self._listen), threads.start("send", self._send)]

    def soon(self, job: Callable[[], object]) -> None:
        """Run `job` on the sending thread. Safe in a signal handler."""
        self._jobs.put(job)

    def offer(self, index: int, event: LogEvent, store: Store | None = None) -> LogEvent:
        """Put `event` at `index` unless another is there, and return the one that stands."""
        return dict(json.loads((store or self.store).compare_set(f"log/{index}", "", json.dumps(event))))

    def post(self, event: LogEvent, store: Store | None = None, *, unless: tuple[str, ...] = ()) -> bool:
        """Append `event`, unless the log has ended or has an unread event of a kind in `unless`."""
        index, event = self.cursor, json.loads(json.dumps(event))
        while (found := self.offer(index, event, store)) != event:
            if found.get("last") or found["kind"] in unless:
                return False
            index += 1
        return True

    def read_one(self) -> bool:
        """Wait for the next event and handle it. Returns whether the log goes on."""
        event = json.loads(self._reader.get(f"log/{self.cursor}"))
        if event["kind"] != "failure":
            self._handlers[event["kind"]](event, self.cursor, self._reader)
        if event.get("last"):
            self._end(Failure.from_json(event["failure"]) if "failure" in event else None)
            return False
        self.cursor += 1
        return True

    def who(self, rank: int) -> str:
        """A rank as messages name it: "rank 3 (n2)". Reads the store."""
        return f"rank {rank} ({self.host(rank)})"

    def host(self, rank: int) -> str:
        return str(json.loads(self.store.get(f"who/{rank}"))["host"])

    def report(self, failure: Failure, patience_s: float = 1.5) -> None:
        """Tell all ranks of a failure, and return once this one knows which failure came first."""
        self._own_failure = self._own_failure or failure
        self.soon(lambda: self.post_failure(failure))
        if not self.ended.wait(patience_s):
            self._end(failure)

    @property
    def is_reporting(self) -> bool:
        """Whether a `report` needs the sending thread, so that a long job there should give way."""
        return self._own_failure is not None

    def post_failure(self, failure: Failure) -> None:
        self.post({"kind": "failure", "last": True, "failure": failure.to_json()})

    def wait_for(self, look: Callable[[], _T | None]) -> _T:
        """What `look` returns once that is not None. Raises `WaitAborted` on a failure."""
        while (found := self.wait_up_to(1.0, look)) is None:
            pass
        return found

    def wait_up_to(self, quiet_s: float, look: Callable[[], _T | None]) -> _T | None:
        """The same, or None once nothing has changed for `quiet_s`."""
        with self.changed:
            while (found := look()) is None:
                self.raise_if_failed()
                if not self.changed.wait(quiet_s):
                    break
            return found

    def raise_if_failed(self) -> None:
        if self.failure is not None:
            raise WaitAborted

    @contextlib.contextmanager
    def using_store(self) -> Iterator[None]:
        """Turns a lost store into the job's failure."""
        import torch.distributed as dist

        self.raise_if_failed()
        try:
            yield
        except dist.DistError:
            self._lose_store()
            raise WaitAborted from None

    def close(self, patience_s: float) -> None:
        """After the log has ended: end the threads. Rank 0 may hold the store, so it goes last."""
        deadline = time.monotonic() + patience_s + 0.2
        listener, sender = self._threads
        threads.join(listener, patience_s)
        if self.rank == 0:
            self.soon(lambda: self._await_the_others(patience_s))
        self._jobs.put(None)
        threads.join(sender, max(deadline - time.monotonic(), 0))

    def _await_the_others(self, patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        present = self.size - (self.failure.absent if self.failure else 0)
        while self.store.add("left", 0) < present and time.monotonic() < deadline:
            time.sleep(0.005)

    def _listen(self) -> None:
        going = True
        while going:
            began = time.monotonic()
            try:
                going = self.read_one()
            except RuntimeError:  # The base of torch's errors.
                if time.monotonic() - began < _LONG_WAIT.total_seconds() - 60:
                    self._lose_store()
                    return
        self.soon(self._sign_off)

    def _sign_off(self) -> None:
        """This rank's last use of the store. A later one might find it gone, which torch logs at length."""
        self.store.add("left", 1)
        self._signed_off = True

    def _send(self) -> None:
        for job in iter(self._jobs.get, None):
            try:
                if self.rank == 0 or not self._signed_off:
                    job()
            except RuntimeError:
                self._lose_store()
                return  # Each further use of the store would only log a C++ stack trace.

    def _lose_store(self) -> None:
        text = f"rank 0 ({self.store_host}) vanished, and took the store with it"
        self._end(self._own_failure or Failure(FailureKind.LOST, text, self.rank, node=self.store_host))

    def _end(self, failure: Failure | None) -> None:
        with self._lock:
            if self.ended.is_set():
                return
            self.failure = failure
            if failure is not None:
                self._on_failure(failure)
            self.ended.set()
        with self.changed:
            self.changed.notify_all()
