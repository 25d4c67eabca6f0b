"""`sync=independent`: the ranks tell each other of a stop, and each obeys it at its own next safe point.

This mode is for ranks that do not take their steps together, such as ranks that each train their own model.
They have no common step to agree on, and each saves its own checkpoints. But they share one Slurm job. So all
of them must hear of a stop, and the job must not be requeued before the last one has saved.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from preempt._base.notice import Notice, merge
from preempt._ranks.agreement import Inbox
from preempt._ranks.gate import Gate

if TYPE_CHECKING:
    from preempt._ranks.event_log import EventLog, LogEvent
    from preempt._ranks.store import Store


class Independent:
    """Passes notices between the ranks through the event log. No rank waits for another."""

    def __init__(
        self, gate: Gate, inbox: Inbox, event_log: EventLog, on_notice: Callable[[Notice], None]
    ) -> None:
        """`on_notice` is called on the `listen` thread, with each notice that comes from another rank."""
        self._inbox = inbox
        self._event_log = event_log
        self._on_notice = on_notice
        self._due = Inbox(gate)
        """The notices, of any rank, that this rank acts on at its next safe point."""
        self._has_told_progress = False
        self._has_settled = False
        self.any_progress = False
        """Whether some rank has saved a new step in this attempt."""
        self.all_settled = False
        """Whether all ranks had saved all of their work, as of the last call of `settle`."""
        event_log.subscribe("notice", self._on_notice_event)
        event_log.subscribe("progress", self._on_progress)
        inbox.on_put(lambda: event_log.soon(self._pass_on))

    @property
    def busy(self) -> bool:
        """Whether the next safe point has to ask for a verdict, so that the gate must stay closed."""
        return bool(self._inbox or self._due)

    def verdict(self, topic: str, scheduled: Notice | None) -> Notice | None:
        """Return the notice that this rank acts on at this safe point, or None. This is no collective."""
        self._pass_on()
        return merge([self._due.take(), scheduled])

    def _pass_on(self) -> None:
        """Make this rank's new notices due, and send them to the other ranks."""
        with self._event_log.changed:
            notice = self._inbox.take()
            if notice is None:
                return
            self._due.put(notice)
        if notice.periodic:
            return  # Each rank has its own timer for periodic saves.
        event = {"kind": "notice", "from": self._event_log.rank, "notice": notice.to_json()}
        self._event_log.soon(lambda: self._event_log.post(event))

    def _on_notice_event(self, event: LogEvent, _index: int, _store: Store) -> None:
        if event["from"] == self._event_log.rank:
            return
        notice = Notice.from_json(event["notice"])
        self._on_notice(notice)
        self._due.put(notice)

    def tell_progress(self) -> None:
        """Tell all ranks that this one has saved a new step.

        All of them need to know, since any rank may be the one that judges whether the job is stalled.
        """
        if self.any_progress or self._has_told_progress:
            return
        self._has_told_progress = True
        with self._event_log.using_store():
            self._event_log.post({"kind": "progress", "from": self._event_log.rank})

    def _on_progress(self, _event: LogEvent, _index: int, _store: Store) -> None:
        self.any_progress = True

    def settle(self) -> None:
        """Note that this rank has saved all of its work, and will do no more. This does not block.

        Call it again to bring `all_settled` up to date.
        """
        self._event_log.soon(self._count_settled_ranks)

    def _count_settled_ranks(self) -> None:
        increment = 0 if self._has_settled else 1
        self._has_settled = True
        self.all_settled = self._event_log.store.add("settled", increment) == self._event_log.size
