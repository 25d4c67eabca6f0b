"""The state that all parts of an attempt share: its phase, its rank, and the stops that it has heard of."""

from __future__ import annotations

import dataclasses
import threading
import time
import typing

from preempt._base import process_info, this_rank
from preempt._base.notice import Cause, Failure, Notice, merge
from preempt._job.state.channel import Channel
from preempt._job.state.job import current_job
from preempt._ranks.agreement import Inbox
from preempt._ranks.event_log import WaitAborted
from preempt._ranks.gate import Gate
from preempt._training.observers import Observer, of_every_attempt
from preempt._training.phases import Event, Finalized, Joined, Phase, next_phase
from preempt._training.timing import AwakeClock, Pace
from preempt.config import Config
from preempt.errors import PreemptError

_E = typing.TypeVar("_E", bound=Event)


class FailureListener(typing.Protocol):
    """Ends the job when it cannot wait for a safe point. Any thread may call it, so it must not block."""

    def on_first_failure(self, failure: Failure) -> None: ...

    def on_second_ctrl_c(self) -> None: ...


class AttemptState:
    """What one attempt knows on one rank. Any thread may read it, and only its methods change it.

    The parts of an attempt do not call the parts above them. A thread that has news leaves it here, with
    `notify` or `post`. Both close the gate, so the training thread finds the news at its next safe point.

    There is one exception. After a failure or a second Ctrl-C, the training thread may never come to a safe
    point. So these two are also passed at once to the `FailureListener`, which `failures.py` provides.
    """

    def __init__(self, config: Config, gate: Gate) -> None:
        self.config = config
        self.gate = gate
        """Counts the steps. While it is closed, each step looks for work to do."""
        self.inbox = Inbox(gate)
        """The notices that this rank has not yet shared with the other ranks."""
        self.is_managed = config.mode == "managed"
        """Whether the guard owns the signals. In the other modes, a framework or the script owns them."""
        self.is_independent = config.sync == "independent"
        """Whether each rank stops at a step of its own, and has checkpoints of its own."""
        self.job = current_job()
        """The Slurm job, or None outside Slurm."""
        self.channel = Channel.inherited()
        """The connection to the supervisor, such as `preempt run`. It is None if there is no supervisor."""
        self.host = process_info.host()
        self.rank = this_rank.likely_rank()
        """Until the ranks have joined, this is a guess from the environment, and `size` is 1."""
        self.size = 1
        self.phase = Phase.ENTERED
        self.stops: dict[Cause, Notice] = {}
        """The stops that this rank has heard of, agreed or not. The notices of one cause are merged."""
        self.fatal_error: PreemptError | None = None
        """An error of ours that has cut training short. The run is not finished, even if it was caught."""
        self.clock = AwakeClock()
        self.pace = Pace()
        self.observers = list(of_every_attempt)
        self._failure_listener: FailureListener | None = None
        self._events: dict[type, Event] = {}
        self._arrived = {kind: threading.Event() for kind in typing.get_args(Event)}
        self._lock = threading.RLock()

    @property
    def rank_name(self) -> str:
        """This rank as messages name it, such as "rank 3 (node2)"."""
        return f"rank {self.rank} ({self.host})"

    def observe(self, observer: Observer) -> None:
        self.observers.append(observer)

    # Notices: requests to stop or to save.

    def notify(self, notice: Notice) -> None:
        """Ask all ranks to stop or to save. This takes no lock, so it is safe in a signal handler."""
        notice = dataclasses.replace(notice, at=notice.at or time.time(), rank=self.rank, host=self.host)
        self.remember(notice)
        self.inbox.put(notice)

    def remember(self, notice: Notice) -> None:
        """Count a stop toward the outcome, without telling the other ranks. A mere save is ignored."""
        if notice.cause is None:
            return
        merged = merge([self.stops.get(notice.cause), notice])
        assert merged is not None
        self.stops[notice.cause] = merged

    @property
    def strongest_stop(self) -> Notice | None:
        """The one of `stops` that decides how the job ends, or None if there are none."""
        return merge(list(self.stops.values()))

    def has_notice(self) -> bool:
        """Whether this rank has heard that the job will stop. Slurm may end its processes from then on."""
        if self.stops:
            return True
        finalized = self.event(Finalized)
        return finalized is not None and finalized.outcome.is_a_stop

    # Events, which change the phase.

    def post(self, event: Event) -> bool:
        """Move to the next phase. Return False if the event comes too late. This does not block."""
        with self._lock:
            phase = next_phase(self.phase, event)
            if phase is None:
                return False
            if isinstance(event, Joined):
                self.rank = event.rank
                self.size = event.size
            self._events[type(event)] = event
            self.phase = phase
            self.gate.close()  # The next safe point must look at the new phase.
            if isinstance(event, Failure) and self._failure_listener is not None:
                self._failure_listener.on_first_failure(event)
        self._arrived[type(event)].set()
        return True

    def post_or_raise(self, event: Event) -> None:
        """Post an event of the training thread. Normally only a failure can make such an event too late."""
        if not self.post(event):
            self.raise_if_failed()
            raise PreemptError(f"the guard cannot go on with {type(event).__name__}: {self.phase.value}.")

    def has_seen(self, kind: type[Event]) -> bool:
        """Whether an event of this kind has changed the phase."""
        return kind in self._events

    def event(self, kind: type[_E]) -> _E | None:
        """Return the event of this kind that has changed the phase, if there is one."""
        return typing.cast("_E | None", self._events.get(kind))

    def wait_for(self, kind: type[_E], timeout_s: float | None = None) -> _E | None:
        """Wait for an event of this kind, and return it. Return None if the time runs out."""
        self._arrived[kind].wait(timeout_s)
        return self.event(kind)

    # Failures.

    def set_failure_listener(self, listener: FailureListener) -> None:
        self._failure_listener = listener

    def report_second_ctrl_c(self) -> None:
        """Have the process ended at once."""
        if self._failure_listener is not None:
            self._failure_listener.on_second_ctrl_c()

    def raise_if_failed(self) -> None:
        """Raise `WaitAborted` if the job has failed. `FailureHandler` turns that into the real error."""
        if self.has_seen(Failure):
            raise WaitAborted

    def remember_fatal_error(self, error: PreemptError) -> None:
        """Keep `error`, so that `finish` raises it again if the script has caught it."""
        self.fatal_error = error
