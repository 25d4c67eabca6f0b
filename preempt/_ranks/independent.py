"""`sync=independent`: the ranks tell each other of a stop, and each obeys it at its own next safe point."""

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
    def __init__(
        self, gate: Gate, inbox: Inbox, event_log: EventLog, on_notice: Callable[[Notice], None]
    ) -> None:
        self._inbox, self._event_log, self._on_notice = inbox, event_log, on_notice
        self._due = Inbox(gate)
        self._has_told_progress = self._has_settled = False
        self.any_progress = False
        """Some rank has saved a new step in this attempt."""
        self.all_settled = False
        """No rank has unsaved work, as of the last call of `settle`."""
        event_log.subscribe("notice", self._on_shared)
        event_log.subscribe("progress", self._on_progress)
        inbox.on_put(lambda: event_log.soon(self._pass_on))

    @property
    def busy(self) -> bool:
        return bool(self._inbox or self._due)

    def verdict(self, topic: str, scheduled: Notice | None) -> Notice | None:
        """At a safe point. Waits for no other rank."""
        self._pass_on()
        return merge([self._due.take(), scheduled])

    def _pass_on(self) -> None:
        with self._event_log.changed:
            if (notice := self._inbox.take()) is None:
                return
            self._due.put(notice)
        if not notice.periodic:  # Each rank has its own timer.
            event = {"kind": "notice", "from": self._event_log.rank, "notice": notice.to_json()}
            self._event_log.soon(lambda: self._event_log.post(event))

    def _on_shared(self, event: LogEvent, _index: int, _store: Store) -> None:
        if event["from"] != self._event_log.rank:
            self._on_notice(notice := Notice.from_json(event["notice"]))
            self._due.put(notice)

    def tell_progress(self) -> None:
        """This rank has saved a new step. Any rank may be the one to judge whether the job is stalled."""
        if not (self.any_progress or self._has_told_progress):
            self._has_told_progress = True
            with self._event_log.using_store():
                self._event_log.post({"kind": "progress", "from": self._event_log.rank})

    def _on_progress(self, _event: LogEvent, _index: int, _store: Store) -> None:
        self.any_progress = True

    def settle(self) -> None:
        """This rank has saved all of its work, and will do no more. Does not block."""

        def count() -> None:
            is_new, self._has_settled = not self._has_settled, True
            self.all_settled = self._event_log.store.add("settled", is_new) == self._event_log.size

        self._event_log.soon(count)
