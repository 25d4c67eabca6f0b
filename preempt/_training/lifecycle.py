"""The state of one attempt on one rank: its phase, and the stops that it has heard of."""

from __future__ import annotations

import dataclasses
import threading
import time
import typing
from collections.abc import Callable

from preempt._base import process_info, this_rank
from preempt._base.notice import Cause, Failure, Notice, merge
from preempt._job.state.channel import Channel
from preempt._job.state.job import current_job
from preempt._ranks.agreement import Inbox
from preempt._ranks.gate import Gate
from preempt._training.observers import Observer, of_every_attempt
from preempt._training.pace import Pace
from preempt._training.phases import Event, Joined, Phase, next_phase
from preempt.config import Config

_E = typing.TypeVar("_E", bound=Event)


class Lifecycle:
    """Any thread may read it, `post` an event, or `notify` it of a request. Only its methods change it."""

    def __init__(self, config: Config, gate: Gate, on_failure: Callable[[Failure], None]) -> None:
        self.config, self.gate, self.inbox = config, gate, Inbox(gate)
        self.managed = config.mode == "managed"
        self.independent = config.sync == "independent"
        self.job, self.channel, self.host = current_job(), Channel.inherited(), process_info.host()
        self.phase = Phase.ENTERED
        self.rank, self.size = this_rank.likely_rank(), 1
        """A guess until the ranks have joined."""
        self.stops: dict[Cause, Notice] = {}
        """The stops that this rank has heard of, agreed or not: the first of each cause."""
        self.pace = Pace()
        self.observers = list(of_every_attempt)
        self._on_failure = on_failure
        self._events: dict[type, Event] = {}
        self._arrived = {kind: threading.Event() for kind in typing.get_args(Event)}
        self._lock = threading.RLock()

    def post(self, event: Event) -> bool:
        """Move to the next phase, and return whether the table has one. Does not block."""
        with self._lock:
            if (phase := next_phase(self.phase, event)) is None:
                return False
            if isinstance(event, Joined):
                self.rank, self.size = event.rank, event.size
            self._events[type(event)], self.phase = event, phase
            self.gate.close()  # The next safe point must look at the new phase.
            if isinstance(event, Failure):
                self._on_failure(event)
        self._arrived[type(event)].set()
        return True

    def event(self, kind: type[_E]) -> _E | None:
        """The event of this kind that has changed the phase, if one has."""
        return typing.cast("_E | None", self._events.get(kind))

    def wait_for(self, kind: type[_E], timeout_s: float | None = None) -> _E | None:
        self._arrived[kind].wait(timeout_s)
        return self.event(kind)

    def observe(self, observer: Observer) -> None:
        self.observers.append(observer)

    def notify(self, notice: Notice) -> None:
        """Ask all ranks to stop or save. Takes no lock, so it is safe in a signal handler."""
        notice = dataclasses.replace(notice, at=notice.at or time.time(), rank=self.rank, host=self.host)
        self.remember(notice)
        self.inbox.put(notice)

    def remember(self, notice: Notice) -> None:
        """Count a notice toward the outcome, without telling the other ranks."""
        if notice.cause is not None:
            self.stops[notice.cause] = merge([self.stops.get(notice.cause), notice]) or notice

    @property
    def notice(self) -> Notice | None:
        """The strongest of `stops`."""
        return merge(list(self.stops.values()))

    @property
    def name(self) -> str:
        return f"rank {self.rank} ({self.host})"
