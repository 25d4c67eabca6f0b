"""Two threads that look after a rank while it trains.

The watchdog touches neither the disk nor the store, so that it can tell when they hang. The other thread
does the chores that need the disk: the lock's heartbeat, and messages from commands and from a
supervisor that is out of a socket's reach.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from preempt._base.notice import Failure, FailureKind, Notice
from preempt._base.threads import Ticker
from preempt._base.waits import waits
from preempt._data import source
from preempt._ranks import stuck
from preempt._run.folder import RunFolder
from preempt._training.coordinator import Coordinator
from preempt._training.finalizer import Finalizer
from preempt._training.hangs import HangWatch
from preempt._training.lifecycle import Lifecycle
from preempt._training.phases import Phase
from preempt._training.saver import Saver
from preempt._training.signal_handlers import SignalHandlers

_TICK_S = 0.1
_MAILBOX_S = _PROGRESS_S = 0.5


class Monitor:
    def __init__(
        self,
        lifecycle: Lifecycle,
        coordinator: Coordinator,
        folder: RunFolder,
        saver: Saver,
        handlers: SignalHandlers,
        finalizer: Finalizer,
    ) -> None:
        self._lifecycle, self._coordinator, self._finalizer = lifecycle, coordinator, finalizer
        self._folder, self._saver, self._handlers = folder, saver, handlers
        self._hangs = HangWatch(lifecycle, coordinator)
        self._awake_s, self._ticked_at = 0.0, time.monotonic()
        self._point, self._point_at, self._warm, self._ignored_point = 0, 0.0, False, -1
        self._due: dict[str, float] = {}

    def clock(self) -> float:
        """Seconds for which this process has been running. A suspended job's clock stands still."""
        return self._awake_s

    def ignore_this_stretch(self) -> None:
        """A save has made the work up to the next safe point free to drop, so no stop waits for it."""
        self._ignored_point = self._lifecycle.gate.point

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._take_forwarded_signals()
        with contextlib.ExitStack() as undo:
            undo.callback(Ticker("watchdog", _TICK_S, self._watch).stop)
            undo.callback(Ticker("chores", _TICK_S, self._chores).stop)
            yield

    def _watch(self) -> None:
        life, now = self._lifecycle, time.monotonic()
        self._awake_s += min(now - self._ticked_at, 5 * _TICK_S)
        self._ticked_at = now
        if life.channel is not None and life.channel.is_local:
            self._take_forwarded_signals()
            if self._is_due("progress", _PROGRESS_S):
                self._finalizer.tell_progress()
        if life.event(Failure):
            return
        self._coordinator.check()
        if (stretch_s := self._time_since_safe_point()) and life.managed:
            life.pace.note(stretch_s)
            self._hangs.check(stretch_s, is_first=not self._warm)
            self._stop_with_no_safe_point(stretch_s)

    def _stop_with_no_safe_point(self, stretch_s: float) -> None:
        """If nothing has happened since the checkpoint, a stop need not wait for one."""
        life, others = self._lifecycle, self._coordinator.independent
        if not life.stops or life.gate.steps != self._saver.saved_step:
            return
        replay, why = source.replay_under_way(), None
        if replay and replay.is_long():
            why = f"loader {replay.name!r} was still being replayed"
        elif others and stretch_s > waits.gate_s and stuck.in_a_collective():
            why = f"{life.name} had ended its loop, and was waiting for the others"
        if why and others:
            others.settle()
        if why and (others is None or others.all_settled):
            self._coordinator.report(FailureKind.NOTHING_TO_SAVE, why)

    def _time_since_safe_point(self) -> float:
        gate, running = self._lifecycle.gate, self._lifecycle.phase is Phase.RUNNING
        point, stretch_s = gate.point, self._awake_s - self._point_at
        if running and not self._saver.is_busy and point == self._point:
            return stretch_s
        if running and point != self._point:
            if self._warm:  # The first stretch is left out: it compiles and warms up.
                self._lifecycle.pace.add(stretch_s, must_wait=self._point != self._ignored_point)
            self._warm = gate.steps > self._saver.first_step
        self._point, self._point_at = point, self._awake_s
        return 0.0

    def _chores(self) -> None:
        life, held = self._lifecycle, self._folder.held
        # One rank's notice stops them all. The others together look at the shared disk once a second.
        is_remote = life.channel is not None and not life.channel.is_local
        if is_remote and self._is_due("signals", 0.25 if life.rank == 0 else life.size):
            self._take_forwarded_signals()
        if life.phase is Phase.RUNNING and (held or life.independent) and self._saver.take_due_save():
            life.notify(Notice(None, "save_every_s", periodic=True))
        if held is None or life.phase is Phase.ENTERED:
            return
        if self._is_due("beat", waits.lock_beat_s):
            held.beat(life.gate.steps)
        if self._is_due("mailbox", _MAILBOX_S):
            for notice in held.mailbox.collect():
                life.notify(notice)

    def _take_forwarded_signals(self) -> None:
        if self._lifecycle.channel is not None and self._lifecycle.managed:
            for signum, at in self._lifecycle.channel.receive():
                self._handlers.on_signal(signum, forwarded=True, at=at)

    def _is_due(self, chore: str, interval_s: float) -> bool:
        if time.monotonic() < self._due.get(chore, 0):
            return False
        self._due[chore] = time.monotonic() + interval_s
        return True
