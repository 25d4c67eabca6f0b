"""Finds the rank that is to blame for a failed collective or a hang.

When a collective fails, the error appears on the healthy ranks, and does not say which rank has caused it. So
the rank that sees such a *symptom* calls the roll. It appends a "call" event to the event log, and the
`listen` thread of every rank answers with the number of collectives that its rank has begun. The caller then
reports the first of these explanations that fits:

1. A rank has had an error of its own, which it has not been able to report yet.
2. A rank does not answer, so it has died or is frozen.
3. A rank has begun fewer collectives than the others, so the others are waiting for it.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from preempt._base.notice import Failure, FailureKind
from preempt._base.waits import waits
from preempt._ranks import stuck
from preempt._ranks.peers import StorePeers

if TYPE_CHECKING:
    from preempt._ranks.event_log import EventLog, LogEvent
    from preempt._ranks.store import Store

_MOST_RANKS_NAMED = 4
_MOST_HOSTS_LOOKED_UP = 64


class _RollCallAnswer(NamedTuple):
    rank: int
    collectives: int
    """How many collectives and meetings the rank has begun."""
    error: str | None


class RollCall:
    """Calls the roll, and answers when any rank calls it. An attempt has at most one roll call."""

    def __init__(
        self, event_log: EventLog, meetings: StorePeers, own_failure: Callable[[], str | None]
    ) -> None:
        """`own_failure` returns the error that this rank has had and not yet reported, if there is one."""
        self._event_log = event_log
        self._meetings = meetings
        self._own_failure = own_failure
        self._was_called = False
        event_log.subscribe("call", self._answer)

    def call(self, symptom: Failure) -> None:
        """Call the roll, and post the failure that explains `symptom`. This runs on the `send` thread.

        It does nothing if another rank has called the roll first, since that rank will post the failure.
        """
        if self._was_called:
            return
        if not self._event_log.post({"kind": "call", "by": self._event_log.rank}, unless=("call",)):
            return
        answers = self._collect_answers()
        if answers is not None:
            self._event_log.post_failure(self._explain(symptom, answers))

    def _answer(self, _event: LogEvent, _index: int, store: Store) -> None:
        self._was_called = True
        # A meeting of ours counts as a collective, since a rank waits there for the others just the same.
        collectives = sum(stuck.collectives_issued().values()) + self._meetings.meetings
        answer = _RollCallAnswer(self._event_log.rank, collectives, self._own_failure())
        store.append("call/answers", json.dumps(answer) + "\n")
        store.add("call/count", 1)

    def _collect_answers(self) -> list[_RollCallAnswer] | None:
        """Return the answers that come in time, or None if a failure is reported in the meantime."""
        event_log = self._event_log
        store = event_log.store
        deadline = time.monotonic() + waits.roll_call_s
        while store.add("call/count", 0) < event_log.size and time.monotonic() < deadline:
            if event_log.ended.wait(0.02) or event_log.is_reporting:
                return None
        if not store.check(["call/answers"]):
            return []
        return [_RollCallAnswer(*json.loads(line)) for line in store.get("call/answers").splitlines()]

    def _explain(self, symptom: Failure, answers: list[_RollCallAnswer]) -> Failure:
        for answer in answers:
            if answer.error:
                return Failure(FailureKind.FAILED, answer.error, answer.rank, symptom.notice)

        this_rank = self._event_log.rank
        counts = {answer.rank: answer.collectives for answer in answers}
        silent = [rank for rank in range(self._event_log.size) if rank not in counts]
        if silent:
            text = f"{self._names(silent)} vanished or froze"
            node = self._common_host(silent)
            return Failure(FailureKind.LOST, text, this_rank, symptom.notice, node=node, absent=len(silent))

        text = symptom.text
        highest_count = max(counts.values())
        behind = [rank for rank in sorted(counts) if counts[rank] < highest_count]
        if behind:
            text += f"; the others wait for {self._names(behind)}"
        return Failure(symptom.kind, text, this_rank, symptom.notice)

    def _common_host(self, ranks: list[int]) -> str:
        """Return the host of `ranks`, or "" if they have several. The network is then the likelier cause."""
        hosts = {self._event_log.host(rank) for rank in ranks[:_MOST_HOSTS_LOOKED_UP]}
        return hosts.pop() if len(hosts) == 1 else ""

    def _names(self, ranks: list[int]) -> str:
        names = ", ".join(self._event_log.who(rank) for rank in ranks[:_MOST_RANKS_NAMED])
        if len(ranks) > _MOST_RANKS_NAMED:
            names += f" and {len(ranks) - _MOST_RANKS_NAMED} more"
        return names
