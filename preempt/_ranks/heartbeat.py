"""Notices a rank that has died, has frozen, or is out of step with the others.

The ranks form a ring. Every two seconds, each rank writes a heartbeat to the store and reads the heartbeat of
the next rank. So every rank is watched, and the cost to one rank does not grow with the size of the job.

A heartbeat also says where its rank is. That shows a rank that has gone on alone while the next one waits.
A heartbeat is a JSON object with these keys:

- `count` numbers the heartbeats, so that each differs from the one before.
- `met`, `point` and `issued` count the rank's meetings, its safe points, and the collectives of each group.
- `meeting` and `topic` are there while the rank waits at a meeting.
- `unfinished` and `steps` are there while it is stuck in a Gloo collective.
"""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from preempt._base import process_info
from preempt._base.notice import Failure, FailureKind
from preempt._base.waits import waits
from preempt._ranks import stuck
from preempt._ranks.gate import Gate
from preempt._ranks.peers import OutOfStep, StorePeers
from preempt._ranks.roll_call import RollCall

if TYPE_CHECKING:
    from preempt._ranks.event_log import EventLog


@dataclasses.dataclass(frozen=True)
class RankWait:
    """Who waits for whom, when this rank and the next one have both stood still for a while.

    The defaults mean that neither is known to wait for the other.
    """

    is_behind: bool = False
    """Whether the next rank waits for this one."""
    waits_for: str = ""
    """The name of the next rank, if this one waits for it. The fields below describe that wait."""
    at_a_safe_point: bool = False
    """Whether this rank waits at a meeting of ours, and not in one of the script's collectives.

    A meeting has no timeout. But without it the rank would wait in the next step's collective, which has one.
    """
    waited_s: float = 0.0
    timeout_s: float = math.inf
    """The timeout of the process group that applies to the wait."""


class HeartbeatWatch:
    """Sends this rank's heartbeats, and watches those of the next rank.

    Call `introduce` on all ranks, let them meet, call `start`, and then call `check` several times a second.
    """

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
        """Set up the watch. Nothing is sent yet.

        Args:
            timeout_s: The job must have ended this long after a rank has fallen silent.
            clock: Gives the time. It should stand still while this process is suspended.
            own_failure: Returns the error that this rank has had and not yet reported, for a roll call.
            at_a_safe_point: Returns whether the training thread is at a safe point.
            in_step: Whether the ranks must pass their safe points together.
        """
        self._event_log = event_log
        self._meetings = meetings
        self._gate = gate
        self._clock = clock
        self._at_a_safe_point = at_a_safe_point
        self._in_step = in_step
        self._interval_s = min(2.0, timeout_s / 10)
        self._patience_s = max(timeout_s - 8, 0.6 * timeout_s)
        """How long a rank may be silent. It is less than the timeout, as ending the job takes time too."""
        self._next_rank = (event_log.rank + 1) % event_log.size
        self._neighbours: dict[int, dict[str, Any]] = {}
        """The `process_info.identity()` of the two ranks beside this one in the ring."""
        self._stuck_collectives = stuck.StuckCollectives(self._patience_s / 4)
        self._roll_call = RollCall(event_log, meetings, own_failure)
        now = clock()

        # What this rank has sent.
        self._beats = 0
        self._is_beat_pending = False
        self._beat_at = now
        self._store_answered_at = now
        self._issued: dict[str, int] = {}
        self._unfinished: stuck.Unfinished = {}
        self._position: object = None
        self._moved_at = now
        """When this rank last began a collective or a meeting, or passed a safe point."""

        # What it knows of the next rank.
        self._next_beat: dict[str, Any] = {}
        self._heard_at = now
        self._next_moved_at = now
        self._ahead_since: float | None = None
        """Since when this rank has been beyond the meeting at which the next rank waits."""

    def introduce(self) -> None:
        """Tell the other ranks which process this is, and give them a first heartbeat to read."""
        store = self._event_log.store
        store.set(f"who/{self._event_log.rank}", json.dumps(process_info.identity()))
        store.set(f"beat/{self._event_log.rank}", "{}")

    def start(self) -> None:
        """Read which processes the neighbours are, and begin to measure silence."""
        previous_rank = (self._event_log.rank - 1) % self._event_log.size
        for rank in (self._next_rank, previous_rank):
            self._neighbours[rank] = json.loads(self._event_log.store.get(f"who/{rank}"))
        self._heard_at = self._store_answered_at = self._clock()

    def check(self) -> Failure | None:
        """Send a heartbeat if one is due, and return what is wrong, if anything. This never blocks."""
        now = self._clock()
        if not self._is_beat_pending and now - self._beat_at >= self._interval_s:
            self._is_beat_pending = True
            self._beat_at = now
            self._event_log.soon(self._beat)
        return (
            self._check_processes(now)
            or self._check_silence(now)
            or self._check_meetings(now)
            or self._check_collectives()
        )

    def investigate(self, symptom: Failure) -> None:
        """Find the rank behind a failed collective or a hang, and return once a failure has been reported."""
        self._event_log.soon(lambda: self._roll_call.call(symptom))
        if self._event_log.ended.wait(waits.roll_call_s + 1):
            return
        # The roll call has led nowhere. If the store is silent too, then its host is to blame.
        failure = symptom
        store_silence_s = self._clock() - self._store_answered_at
        if store_silence_s > waits.roll_call_s + self._interval_s:
            failure = self._silent(0, self._event_log.store_host)
        self._event_log.report(failure, 0.5)

    def standing(self) -> RankWait:
        """Return who waits for whom, as of the latest heartbeats. This never blocks."""
        own_counts = self._issued
        next_counts = self._next_beat.get("issued", {})
        next_meetings = self._next_beat.get("met", 0)
        waited_s = self._clock() - self._moved_at
        next_waited_s = self._clock() - self._next_moved_at
        has_either_moved = min(waited_s, next_waited_s) < 2 * self._interval_s
        if has_either_moved or not self._next_beat:
            return RankWait()

        next_name = self._neighbour_name(self._next_rank)
        groups = stuck.groups_ahead(own_counts, next_counts)
        if groups:
            if not stuck.waits_beyond(next_counts):
                return RankWait()
            return RankWait(waits_for=next_name, waited_s=waited_s, timeout_s=stuck.timeout_s(groups))
        if self._at_a_safe_point() and self._meetings.meetings > next_meetings:
            return RankWait(
                waits_for=next_name, at_a_safe_point=True, waited_s=waited_s, timeout_s=stuck.timeout_s()
            )
        is_behind_in_meetings = next_meetings > self._meetings.meetings
        is_behind_in_collectives = bool(stuck.groups_ahead(next_counts, own_counts))
        return RankWait(is_behind=is_behind_in_meetings or is_behind_in_collectives)

    # The heartbeat, on the `send` thread.

    def _beat(self) -> None:
        self._write_own_beat()
        self._read_next_beat()
        self._is_beat_pending = False

    def _write_own_beat(self) -> None:
        self._beats += 1
        meeting = self._meetings.meetings
        topic = self._meetings.waiting_for
        issued = stuck.collectives_issued()
        beat: dict[str, Any] = {
            "count": self._beats,
            "met": meeting,
            "point": self._gate.point,
            "issued": issued,
        }
        if _position_in(beat) != self._position:
            self._moved_at = self._clock()
            self._issued = issued
            self._position = _position_in(beat)
        if topic is not None:
            beat.update(meeting=meeting, topic=topic)
        self._unfinished = self._stuck_collectives.look(self._clock())
        if self._unfinished:
            beat.update(unfinished=self._unfinished, steps=self._gate.steps)
        self._event_log.store.set(f"beat/{self._event_log.rank}", json.dumps(beat))

    def _read_next_beat(self) -> None:
        beat = json.loads(self._event_log.store.get(f"beat/{self._next_rank}"))
        now = self._clock()
        self._store_answered_at = now
        if _position_in(beat) != _position_in(self._next_beat):
            self._next_moved_at = now
        if beat != self._next_beat:
            self._next_beat = beat
            self._heard_at = now

    # The four checks.

    def _check_processes(self, now: float) -> Failure | None:
        """Look in /proc for a neighbour on this node that has died.

        We cannot wait for its silence: a launcher kills the other workers long before that would show.
        """
        for rank, neighbour in self._neighbours.items():
            state = process_info.state(neighbour)
            if state in process_info.GONE:
                return self._lost(f"{self._neighbour_name(rank)} vanished", neighbour["host"])
            # A running process is alive even without heartbeats. Native code may be keeping its GIL.
            if state == "R" and rank == self._next_rank:
                self._heard_at = now
        return None

    def _check_silence(self, now: float) -> Failure | None:
        """Check that the store answers, and that the next rank's heartbeat changes."""
        if now - self._store_answered_at > self._patience_s:
            return self._silent(0, self._event_log.store_host)
        next_is_silent = now - self._heard_at > self._patience_s
        # If the store has fallen silent at about the same time, the next rank may be healthy.
        store_has_answered_since = self._store_answered_at - self._heard_at > self._patience_s / 2
        if next_is_silent and store_has_answered_since:
            return self._silent(self._next_rank, self._neighbours[self._next_rank]["host"])
        return None

    def _check_meetings(self, now: float) -> Failure | None:
        """Check that this rank has not left the next one waiting at a meeting."""
        if not self._in_step:
            return None
        beat = self._next_beat
        if not self._has_skipped_meeting(beat):
            self._ahead_since = None
            return None
        # Heartbeats are a little out of date, so the difference has to last for a while before it counts.
        if not self._ahead_since:
            self._ahead_since = now
        if now - self._ahead_since < min(5.0, self._patience_s / 2):
            return None
        return self._failed(
            f"the ranks are out of step: {self._neighbour_name(self._next_rank)} waits at {beat['topic']}, "
            f"but {self._own_name()} has gone on after step {self._gate.steps}. {OutOfStep.ADVICE}"
        )

    def _has_skipped_meeting(self, beat: dict[str, Any]) -> bool:
        """Whether this rank has gone on to a later safe point or collective than the meeting in `beat`."""
        if beat.get("meeting", 0) <= self._meetings.meetings:
            return False
        return self._gate.point > beat["point"] or stuck.waits_beyond(beat["issued"])

    def _check_collectives(self) -> Failure | None:
        """Check that the next rank does not answer our collective with another kind. Both would hang."""
        beat = self._next_beat
        for group, (number, kind) in self._unfinished.items():
            next_number, next_kind = beat.get("unfinished", {}).get(group, (None, None))
            if next_number == number and next_kind != kind:
                return self._failed(
                    f"the ranks are out of step: {self._neighbour_name(self._next_rank)} waits in "
                    f"{next_kind} after step {beat['steps']}, but {self._own_name()} in {kind} after step "
                    f"{self._gate.steps}. Give every rank as many batches, and the same collectives"
                )
        return None

    # The failures and their messages. None of these reads the store, which may be frozen.

    def _own_name(self) -> str:
        return f"rank {self._event_log.rank} ({process_info.host()})"

    def _neighbour_name(self, rank: int) -> str:
        return f"rank {rank} ({self._neighbours[rank]['host']})"

    def _silent(self, rank: int, host: str) -> Failure:
        return self._lost(f"rank {rank} ({host}) has fallen silent: it is frozen, or its node is lost", host)

    def _lost(self, text: str, node: str) -> Failure:
        return Failure(FailureKind.LOST, text, self._event_log.rank, node=node, absent=1)

    def _failed(self, text: str) -> Failure:
        return Failure(FailureKind.FAILED, text, self._event_log.rank)


def _position_in(beat: dict[str, Any]) -> object:
    """Return the part of a heartbeat that changes only if its rank's training thread moves on."""
    return [beat.get(key) for key in ("met", "point", "issued")]
