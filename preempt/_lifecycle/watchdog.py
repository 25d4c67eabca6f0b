"""The threads that keep an eye on a rank while it trains."""

from __future__ import annotations

import time
from collections.abc import Callable

from preempt._lifecycle.attempt import Attempt
from preempt._lifecycle.catcher import Catcher
from preempt._lifecycle.faults import Faults
from preempt._threads import Ticker
from preempt._waits import waits
from preempt.notice import Cause, FailureKind, Notice

_TICK_S = 0.1
_MAILBOX_S = 0.5


class Watchdog:
    """One thread never touches the disk or the store, so that it can tell when they hang. The other does."""

    def __init__(self, attempt: Attempt, catcher: Catcher, faults: Faults) -> None:
        self._attempt = attempt
        self._catcher = catcher
        self._faults = faults
        self.save_is_due: Callable[[], bool] = lambda: False
        self.training = False
        """Safe points are expected: the state is restored, and no stop has been agreed."""
        self.saved_point = -1
        """The safe point after which the user saved, so that the stretch from it is free to drop."""
        self.step_s = 0.0
        """The longest stretch between two safe points. The first is left out: it compiles and warms up."""
        self._awake_s = 0.0
        self._ticked_at = time.monotonic()
        self._point, self._point_at, self._warm = 0, 0.0, False
        self._due: dict[str, float] = {}
        self._tickers: list[Ticker] = []

    def clock(self) -> float:
        """Seconds for which this process has been running. A suspended job's clock stands still."""
        return self._awake_s

    def start(self) -> None:
        self._relay()
        self._tickers = [Ticker("watchdog", _TICK_S, self._watch), Ticker("chores", _TICK_S, self._chores)]

    def stop(self) -> None:
        for ticker in self._tickers:
            ticker.stop()

    def _watch(self) -> None:
        now = time.monotonic()
        self._awake_s += min(now - self._ticked_at, 5 * _TICK_S)
        self._ticked_at = now
        faults, team = self._faults, self._faults.team
        if faults.fault is not None or (team and team.event_log and team.event_log.ended.is_set()):
            return
        if not self._attempt.finished:
            faults.check_children()
        if team and team.liveness and (fault := team.liveness.check()):
            faults.report(fault.trouble, fault.text)
        timeout_s = self._attempt.config.hang_timeout_s
        if self._time_since_safe_point() > (timeout_s or float("inf")) and self._attempt.managed:
            steps = self._attempt.gate.steps
            faults.report(
                FailureKind.HUNG,
                f"no safe point has come for hang_timeout_s={timeout_s:g} after step {steps}",
            )

    def _time_since_safe_point(self) -> float:
        point, stretch_s = self._attempt.gate.point, self._awake_s - self._point_at
        if self.training and not self._attempt.saving and point == self._point:
            return stretch_s
        if self.training and point != self._point:
            if self._warm and self._point != self.saved_point:
                self.step_s = max(self.step_s, stretch_s)
            self._warm = self._attempt.gate.steps > self._attempt.first_step
        self._point, self._point_at = point, self._awake_s
        return 0.0

    def _chores(self) -> None:
        attempt, team = self._attempt, self._faults.team
        # However large the job, its ranks look at the shared disk about a thousand times a second in all.
        if self._every("relay", 0 if attempt.rank == 0 else attempt.size / 1000):
            self._relay()
        if team is None or team.run is None:
            return
        if self._every("beat", waits.lock_beat_s):
            team.run.beat(attempt.gate.steps)
        if self.training and self.save_is_due():
            attempt.notify(Notice(None, "save_every_s", periodic=True))
        if attempt.mailbox is not None and self._every("mailbox", _MAILBOX_S):
            for request, asked in attempt.mailbox.collect().items():
                stop = asked["action"] == "stop"
                attempt.notify(
                    Notice(
                        Cause.REQUESTED if stop else None,
                        f"preempt {asked['action']}",
                        requeue=not stop or bool(asked.get("requeue")),
                        requests=(request,),
                    )
                )

    def _relay(self) -> None:
        if self._attempt.channel is not None and self._attempt.managed:
            for signum in self._attempt.channel.receive():
                self._catcher.hear(signum, relayed=True)

    def _every(self, chore: str, interval_s: float) -> bool:
        if time.monotonic() < self._due.get(chore, 0):
            return False
        self._due[chore] = time.monotonic() + interval_s
        return True
