"""Noticing a rank that has died, frozen or lost count.

The ranks form a ring. Each writes one heartbeat and reads the next rank's, so the cost to a rank does
not grow with the job. A heartbeat also says where its rank waits, which shows a rank that has gone on alone.

A failed collective or a hang does not say which rank is to blame. So the rank that sees one calls the roll:
every rank's thread answers with how many collectives it has begun. A rank that does not answer is lost, and
one that has begun fewer than the others is the one that they wait for.
"""

from __future__ import annotations

import dataclasses
import json
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from preempt._base import process_info
from preempt._base.notice import Failure, FailureKind
from preempt._base.waits import waits
from preempt._ranks import stuck
from preempt._ranks.gate import Gate
from preempt._ranks.peers import OutOfStep, StorePeers

if TYPE_CHECKING:
    from preempt._ranks.event_log import EventLog, LogEvent
    from preempt._ranks.store import Store


@dataclasses.dataclass(frozen=True)
class Standing:
    """Where a rank that has stood still for a while is, compared with the next one."""

    is_behind: bool = False
    """The next rank waits for this one."""
    waits_for: str = ""
    """The next rank, if this one waits for it."""
    at_a_safe_point: bool = False
    """That wait is ours, and has no timeout. It stands in for the next step's collective, which has."""
    waited_s: float = 0.0
    timeout_s: float = math.inf


class Liveness:
    """Call `introduce` on all ranks, let them meet, call `start`, and then `check` several times a second."""

    def __init__(
        self,
        event_log: EventLog,
        meetings: StorePeers,
        gate: Gate,
        timeout_s: float,
        clock: Callable[[], float],
        own_failure: Callable[[], str | None] = lambda: None,
        at_a_safe_point: Callable[[], bool] = lambda: False,
        *,
        in_step: bool = True,
    ) -> None:
        self._at_a_safe_point, self._in_step = at_a_safe_point, in_step
        self._event_log = event_log
        self._meetings = meetings
        self._gate = gate
        self._clock = clock
        self._interval_s = min(2.0, timeout_s / 10)
        # Short of the timeout, since the job has to be gone by then.
        self._patience_s = max(timeout_s - 8, 0.6 * timeout_s)
        self._next = (event_log.rank + 1) % event_log.size
        self._neighbours: dict[int, dict[str, Any]] = {}
        self._beats = 0
        self._beating = False
        self._their_beat: dict[str, Any] = {}
        self._beat_at = self._heard_at = self._store_answered_at = clock()
        self._ahead_since: float | None = None
        self._stall = stuck.Stall(self._patience_s / 4)
        self._unfinished: stuck.Unfinished = {}
        self._issued: dict[str, int] = {}
        self._place: object = None
        self._moved_at = self._they_moved_at = clock()
        """When this rank, and the next, last began a collective or a meeting, or passed a safe point."""
        self._called = False
        self._own_failure = own_failure
        """For a roll call: the error that this rank has had, and has not been able to report yet."""
        event_log.subscribe("call", self._answer_call)

    def introduce(self) -> None:
        self._event_log.store.set(f"who/{self._event_log.rank}", json.dumps(process_info.identity()))
        self._event_log.store.set(f"beat/{self._event_log.rank}", "{}")

    def start(self) -> None:
        for rank in (self._next, (self._event_log.rank - 1) % self._event_log.size):
            self._neighbours[rank] = json.loads(self._event_log.store.get(f"who/{rank}"))
        self._heard_at = self._store_answered_at = self._clock()

    def check(self) -> Failure | None:
        """Send a heartbeat if one is due, and return what is wrong, if anything. Never blocks."""
        now = self._clock()
        if not self._beating and now - self._beat_at >= self._interval_s:
            self._beating, self._beat_at = True, now
            self._event_log.soon(self._beat)
        for rank, neighbour in self._neighbours.items():
            # A launcher kills the survivors of a dead worker long before its silence would show.
            state = process_info.state(neighbour)
            if state in process_info.GONE:
                return self._lost(f"{self._name(rank)} vanished", neighbour["host"])
            if state == "R" and rank == self._next:
                self._heard_at = now  # Native code that keeps the GIL silences a rank's threads.
        if now - self._store_answered_at > self._patience_s:
            return self._silent(0, self._event_log.store_host)
        if (
            now - self._heard_at > self._patience_s
            and self._store_answered_at - self._heard_at > self._patience_s / 2
        ):
            return self._silent(self._next, self._neighbours[self._next]["host"])
        return (self._in_step and self._out_of_step(now)) or self._mismatched_collectives()

    def investigate(self, symptom: Failure) -> None:
        """Find the rank behind a failed collective or a stuck job, and report it. Returns once reported."""
        self._event_log.soon(lambda: self._call_roll(symptom))
        if not self._event_log.ended.wait(waits.roll_call_s + 1):
            frozen = self._clock() - self._store_answered_at > waits.roll_call_s + self._interval_s
            self._event_log.report(self._silent(0, self._event_log.store_host) if frozen else symptom, 0.5)

    def standing(self) -> Standing:
        """As of the latest heartbeats. Never blocks."""
        mine, theirs, met = self._issued, self._their_beat.get("issued", {}), self._their_beat.get("met", 0)
        waited_s = self._clock() - self._moved_at
        if min(waited_s, self._clock() - self._they_moved_at) < 2 * self._interval_s or not self._their_beat:
            return Standing()
        next_one = self._name(self._next)
        if ahead := [name for name, count in mine.items() if count > theirs.get(name, count)]:
            if not stuck.waits_beyond(theirs):
                return Standing()
            return Standing(False, next_one, False, waited_s, stuck.timeout_s(ahead))
        if self._at_a_safe_point() and self._meetings.meetings > met:
            return Standing(False, next_one, True, waited_s, stuck.timeout_s())
        return Standing(met > self._meetings.meetings or any(n > mine.get(g, n) for g, n in theirs.items()))

    def _beat(self) -> None:
        self._beats += 1
        meeting, topic, issued = (
            self._meetings.meetings,
            self._meetings.waiting_for,
            stuck.collectives_issued(),
        )
        beat: dict[str, Any] = {
            "count": self._beats,
            "met": meeting,
            "point": self._gate.point,
            "issued": issued,
        }
        if _place(beat) != self._place:
            self._issued, self._place, self._moved_at = issued, _place(beat), self._clock()
        if topic is not None:
            beat.update(meeting=meeting, topic=topic)
        self._unfinished = self._stall.look(self._clock())
        if self._unfinished:
            beat.update(unfinished=self._unfinished, steps=self._gate.steps)
        self._event_log.store.set(f"beat/{self._event_log.rank}", json.dumps(beat))
        theirs = json.loads(self._event_log.store.get(f"beat/{self._next}"))
        self._store_answered_at = self._clock()
        if _place(theirs) != _place(self._their_beat):
            self._they_moved_at = self._clock()
        if theirs != self._their_beat:
            self._their_beat, self._heard_at = theirs, self._clock()
        self._beating = False

    def _out_of_step(self, now: float) -> Failure | None:
        """The next rank waits at a meeting. Has this one gone past it, or into a collective without it?"""
        theirs = self._their_beat
        ahead = theirs.get("meeting", 0) > self._meetings.meetings and (
            self._gate.point > theirs["point"] or stuck.waits_beyond(theirs["issued"])
        )
        self._ahead_since = (self._ahead_since or now) if ahead else None
        if self._ahead_since is None or now - self._ahead_since < min(5.0, self._patience_s / 2):
            return None
        return self._failed(
            f"the ranks are out of step: {self._name(self._next)} waits at {theirs['topic']}, but "
            f"{self._me()} has gone on after step {self._gate.steps}. "
            f"{OutOfStep.ADVICE}",
        )

    def _mismatched_collectives(self) -> Failure | None:
        """Does the next rank answer this one's collective with another kind? Both would wait for good."""
        theirs = self._their_beat
        for name, (number, kind) in self._unfinished.items():
            their_number, their_kind = theirs.get("unfinished", {}).get(name, (None, None))
            if their_number == number and their_kind != kind:
                return self._failed(
                    f"the ranks are out of step: {self._name(self._next)} waits in {their_kind} after step "
                    f"{theirs['steps']}, but {self._me()} in {kind} after step "
                    f"{self._gate.steps}. Give every rank as many batches, and the same collectives",
                )
        return None

    def _call_roll(self, symptom: Failure) -> None:
        event_log = self._event_log
        if self._called or not event_log.post({"kind": "call", "by": event_log.rank}, unless=("call",)):
            return
        deadline = time.monotonic() + waits.roll_call_s
        while event_log.store.add("call/count", 0) < event_log.size and time.monotonic() < deadline:
            if event_log.ended.wait(0.02) or event_log.is_reporting:
                return
        lines = (
            event_log.store.get("call/answers").splitlines()
            if event_log.store.check(["call/answers"])
            else []
        )
        answers = [json.loads(line) for line in lines]
        issued = {rank: count for rank, count, _ in answers}
        blamed, node = event_log.rank, ""
        if failed := [(rank, text) for rank, _, text in answers if text]:
            kind, (blamed, text) = FailureKind.FAILED, failed[0]
        elif missing := [rank for rank in range(event_log.size) if rank not in issued]:
            kind, text = FailureKind.LOST, f"{self._names(missing)} vanished or froze"
            hosts = set(map(event_log.host, missing[:64]))
            node = hosts.pop() if len(hosts) == 1 else ""  # Several at once point at the network.
        elif behind := [rank for rank in sorted(issued) if issued[rank] < max(issued.values())]:
            kind, text = symptom.kind, f"{symptom.text}; the others wait for {self._names(behind)}"
        else:
            kind, text = symptom.kind, symptom.text
        absent = event_log.size - len(issued) if kind is FailureKind.LOST else 0
        event_log.post_failure(Failure(kind, text, blamed, symptom.notice, node=node, absent=absent))

    def _answer_call(self, _event: LogEvent, _index: int, store: Store) -> None:
        self._called = True
        # Waiting at a meeting of ours counts as one collective more.
        issued = sum(stuck.collectives_issued().values()) + self._meetings.meetings
        store.append("call/answers", json.dumps([self._event_log.rank, issued, self._own_failure()]) + "\n")
        store.add("call/count", 1)

    def _me(self) -> str:
        return f"rank {self._event_log.rank} ({process_info.host()})"

    def _name(self, rank: int) -> str:
        return f"rank {rank} ({self._neighbours[rank]['host']})"

    def _names(self, ranks: list[int]) -> str:
        more = f" and {len(ranks) - 4} more" if len(ranks) > 4 else ""
        return ", ".join(map(self._event_log.who, ranks[:4])) + more

    def _silent(self, rank: int, host: str) -> Failure:
        text = f"rank {rank} ({host}) has fallen silent: it is frozen, or its node is lost"
        return self._lost(text, host)

    def _lost(self, text: str, node: str) -> Failure:
        return Failure(FailureKind.LOST, text, self._event_log.rank, node=node, absent=1)

    def _failed(self, text: str) -> Failure:
        return Failure(FailureKind.FAILED, text, self._event_log.rank)


def _place(beat: dict[str, Any]) -> object:
    return [beat.get(key) for key in ("met", "point", "issued")]
