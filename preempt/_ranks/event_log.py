"""One ordered log of events, which all ranks write to and read. It lives in the process group's store.

Every rank reads the same events in the same order. So "the first failure" means the same failure to all of
them, and no rank has to be the leader.

Event number N is stored under the key `log/N`. A writer appends with the store's compare-and-set on the
first key that it believes to be free, so two writers cannot take the same place. A reader blocks on the key
of the next event. So an event costs each rank a constant number of messages, and an idle log costs none.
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
"""An entry of the log. Each has a `kind`. The log ends with the first entry in which `last` is true."""
_T = TypeVar("_T")

# torch logs a warning from C++ whenever a wait times out, so the reader waits for as long as it can. This is
# about the longest time that fits into the argument of poll().
_LONG_WAIT = datetime.timedelta(days=20)


class WaitAborted(BaseException):
    """Ends a wait for other ranks, because the job has failed.

    It does not derive from `Exception`, so that an `except Exception` in the user's code cannot catch it.
    """


class EventLog:
    """This rank's access to the log, through two connections to the store and two threads.

    The `listen` thread blocks on the next event, and calls its handler. The `send` thread runs the jobs that
    it is given through `soon`. Other threads must not block on the store for long: the store's host can
    freeze, and whoever is waiting for it then freezes too.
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
        """`reader` is the connection of the `listen` thread. `on_failure` is called at most once."""
        self.store = store
        self.rank = rank
        self.size = size
        self.store_host = store_host
        """The name of rank 0's host, on which the store runs."""
        self.cursor = 0
        """The index of the first event that this rank has not finished handling."""
        self.failure: Failure | None = None
        """The job's first failure, once this rank knows of it."""
        self.ended = threading.Event()
        """Set once the job has failed, or the ranks have closed the log."""
        self.changed = threading.Condition()
        """Hold this to change anything that a `wait_for` looks at, and notify it afterwards."""

        self._handlers: dict[str, Callable[[LogEvent, int, Store], None]] = {}
        self._reader = reader
        reader.set_timeout(_LONG_WAIT)
        self._on_failure = on_failure
        self._own_failure: Failure | None = None
        """The first failure that this rank has reported. Another rank's may still come first in the log."""
        self._signed_off = False
        self._end_lock = threading.Lock()
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        """The work for the `send` thread. None tells that thread to end."""
        self._threads: list[threading.Thread] = []

    def subscribe(self, kind: str, handler: Callable[[LogEvent, int, Store], None]) -> None:
        """Call `handler(event, index, connection)` for each event of this kind, on the `listen` thread."""
        self._handlers[kind] = handler

    def start(self) -> None:
        """Start the two threads. All handlers must be subscribed by now."""
        self._threads = [threads.start("listen", self._listen), threads.start("send", self._send)]

    def soon(self, job: Callable[[], object]) -> None:
        """Run `job` on the `send` thread. A signal handler may call this, as `SimpleQueue` is reentrant."""
        self._jobs.put(job)

    # Writing and reading events.

    def offer(self, index: int, event: LogEvent, store: Store | None = None) -> LogEvent:
        """Put `event` at `index` if that place is free, and return the event that is there afterwards."""
        connection = store or self.store
        stored = connection.compare_set(f"log/{index}", "", json.dumps(event))
        return dict(json.loads(stored))

    def post(self, event: LogEvent, store: Store | None = None, *, unless: tuple[str, ...] = ()) -> bool:
        """Append `event` at the first free place, and return whether it is in the log.

        It is not appended if the log has ended, or has an unread event of one of the kinds in `unless`.
        """
        index = self.cursor
        # We compare the event with what comes back from the store, where a tuple has become a list.
        event = json.loads(json.dumps(event))
        while True:
            found = self.offer(index, event, store)
            if found == event:
                return True
            if found.get("last") or found["kind"] in unless:
                return False
            index += 1

    def read_one(self) -> bool:
        """Wait for the next event and handle it. Return whether the log goes on after it."""
        event = json.loads(self._reader.get(f"log/{self.cursor}"))
        if event["kind"] != "failure":
            self._handlers[event["kind"]](event, self.cursor, self._reader)
        if not event.get("last"):
            self.cursor += 1
            return True
        if "failure" in event:
            self._end(Failure.from_json(event["failure"]))
        else:
            self._end(None)
        return False

    def who(self, rank: int) -> str:
        """Name a rank for a message, as in "rank 3 (n2)". This reads the store."""
        return f"rank {rank} ({self.host(rank)})"

    def host(self, rank: int) -> str:
        """Return the name of a rank's host, which `HeartbeatWatch.introduce` has put into the store."""
        identity = json.loads(self.store.get(f"who/{rank}"))
        return str(identity["host"])

    # Failures.

    def report(self, failure: Failure, patience_s: float = 1.5) -> None:
        """Tell all ranks of a failure, and return once this rank knows which failure came first.

        If the store does not answer within `patience_s`, this rank takes its own failure for the first.
        """
        if self._own_failure is None:
            self._own_failure = failure
        self.soon(lambda: self.post_failure(failure))
        if not self.ended.wait(patience_s):
            self._end(failure)

    @property
    def is_reporting(self) -> bool:
        """Whether a `report` needs the `send` thread, so that a long job on that thread should give way."""
        return self._own_failure is not None

    def post_failure(self, failure: Failure) -> None:
        """End the log with `failure`, unless it has ended already. This blocks on the store."""
        self.post({"kind": "failure", "last": True, "failure": failure.to_json()})

    def raise_if_failed(self) -> None:
        if self.failure is not None:
            raise WaitAborted

    @contextlib.contextmanager
    def using_store(self) -> Iterator[None]:
        """If the store is lost within this block, make that the job's failure and raise `WaitAborted`."""
        import torch.distributed as dist

        self.raise_if_failed()
        try:
            yield
        except dist.DistError:
            self._on_store_lost()
            raise WaitAborted from None

    # Waiting for other ranks.

    def wait_for(self, look: Callable[[], _T | None]) -> _T:
        """Wait until `look()` returns a value, and return it. Raise `WaitAborted` if the job fails first."""
        while True:
            found = self.wait_up_to(1.0, look)
            if found is not None:
                return found

    def wait_up_to(self, quiet_s: float, look: Callable[[], _T | None]) -> _T | None:
        """Like `wait_for`, but give up and return None once nothing has changed for `quiet_s`."""
        with self.changed:
            while True:
                found = look()
                if found is not None:
                    return found
                self.raise_if_failed()
                if not self.changed.wait(quiet_s):
                    return None

    # The end of the log.

    def close(self, patience_s: float) -> None:
        """End the two threads, after the log has ended.

        The store may run in rank 0's process. So rank 0 waits until the others have read the last event.
        """
        deadline = time.monotonic() + patience_s + 0.2
        listener, sender = self._threads
        threads.join(listener, patience_s)
        if self.rank == 0:
            self.soon(lambda: self._wait_for_sign_offs(patience_s))
        self._jobs.put(None)
        threads.join(sender, max(deadline - time.monotonic(), 0))

    def _wait_for_sign_offs(self, patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        expected = self.size
        if self.failure is not None:
            expected -= self.failure.absent
        while self.store.add("left", 0) < expected and time.monotonic() < deadline:
            time.sleep(0.005)

    def _sign_off(self) -> None:
        """Tell rank 0 that this rank is done with the store.

        A later use might find the store gone, and torch would then log a long C++ stack trace.
        """
        self.store.add("left", 1)
        self._signed_off = True

    def _on_store_lost(self) -> None:
        text = f"rank 0 ({self.store_host}) vanished, and took the store with it"
        self._end(self._own_failure or Failure(FailureKind.LOST, text, self.rank, node=self.store_host))

    def _end(self, failure: Failure | None) -> None:
        """Note how the log has ended, and wake all threads that wait. Only the first call counts."""
        with self._end_lock:
            if self.ended.is_set():
                return
            self.failure = failure
            if failure is not None:
                self._on_failure(failure)
            self.ended.set()
        with self.changed:
            self.changed.notify_all()

    # The two threads. They catch `RuntimeError`, because it is the base class of torch's errors.

    def _listen(self) -> None:
        log_goes_on = True
        while log_goes_on:
            began = time.monotonic()
            try:
                log_goes_on = self.read_one()
            except RuntimeError:
                has_timed_out = time.monotonic() - began >= _LONG_WAIT.total_seconds() - 60
                if not has_timed_out:
                    self._on_store_lost()
                    return
        self.soon(self._sign_off)

    def _send(self) -> None:
        for job in iter(self._jobs.get, None):
            try:
                if self.rank == 0 or not self._signed_off:
                    job()
            except RuntimeError:
                self._on_store_lost()
                return  # Each further use of the store would only log a C++ stack trace.
