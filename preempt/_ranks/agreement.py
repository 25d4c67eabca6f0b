"""How a notice on one rank becomes one verdict, at one safe point, on all of them."""

from __future__ import annotations

import collections
import functools
import json
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from preempt._base import this_rank
from preempt._base.notice import Notice, merge
from preempt._base.peers import Peers
from preempt._ranks import group
from preempt._ranks.gate import Gate

if TYPE_CHECKING:
    from preempt._ranks.event_log import EventLog, LogEvent
    from preempt._ranks.store import Store


class Inbox:
    """The notices that this rank has had and not yet shared. `put` is safe anywhere, even in a handler."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._notices: collections.deque[Notice] = collections.deque()  # A Queue would take a lock.
        self._on_put: Callable[[], None] = lambda: None

    def __bool__(self) -> bool:
        return bool(self._notices)

    def put(self, notice: Notice) -> None:
        self._notices.append(notice)
        self._gate.close()
        self._on_put()

    def on_put(self, callback: Callable[[], None]) -> None:
        """Call `callback` after each `put`, and now, for the notices so far."""
        self._on_put = callback
        callback()

    def take(self) -> Notice | None:
        return merge([self._notices.popleft() for _ in range(len(self._notices))])


class Broadcast:
    """`sync=broadcast`: the ranks compare flags at every safe point. Also serves a lone rank."""

    def __init__(self, inbox: Inbox, peers: Peers) -> None:
        self._inbox = inbox
        self._peers = peers

    @property
    def busy(self) -> bool:
        """Whether the next safe point must look further, so that the gate has to stay closed."""
        return self._peers.size > 1 or bool(self._inbox)

    def verdict(self, topic: str, scheduled: Notice | None) -> Notice | None:
        """Collective, at a safe point. `scheduled` is a notice that all ranks have without being told."""
        mine = merge([self._inbox.take(), scheduled])
        if not (group.anyone(mine is not None) if self._peers.size > 1 else mine):
            return None
        return share(self._peers, topic, mine)


class Notify:
    """`sync=notify`: nothing is sent until some rank has a notice.

    That rank opens a round in the event log. On reading this, each rank's thread closes its gate, and
    then publishes the first safe point that the rank has not passed. The last to publish logs the
    highest. A rank that comes to a closed gate waits only for those threads, never for a training
    thread, which could itself be waiting for this rank in a collective.

    But a training thread can keep the GIL as it waits, as in a kernel launch, and then its rank cannot
    publish. So a rank that has waited for `patience_s()` logs that it goes on. Whichever of that entry and
    the target is first in the log holds, and a later target lies beyond every point that was passed so.
    """

    def __init__(
        self,
        gate: Gate,
        inbox: Inbox,
        event_log: EventLog,
        peers: Peers,
        on_notice: Callable[[Notice], None],
        patience_s: Callable[[], float],
    ) -> None:
        self._patience_s = patience_s
        self._gate = gate
        self._inbox = inbox
        self._event_log = event_log
        self._peers = peers
        self._on_notice = on_notice
        self._changed = event_log.changed
        self._round_open = False
        self._passed = 0
        """The last safe point that found the gate closed and was let through."""
        self._waiting_at: int | None = None
        self._going_on_from = 0
        """The highest safe point that any rank has given up waiting at. All ranks may pass it."""
        self._agreed: list[tuple[int, Notice]] = []
        event_log.subscribe("open", self._on_open)
        event_log.subscribe("target", self._on_target)
        event_log.subscribe("go on", self._on_go_on)
        inbox.on_put(lambda: event_log.soon(self.propose))

    @property
    def busy(self) -> bool:
        """Whether the next safe point must look further, so that the gate has to stay closed."""
        with self._changed:
            return self._round_open or bool(self._agreed) or bool(self._inbox)

    def verdict(self, topic: str, scheduled: Notice | None) -> Notice | None:
        """Collective, at a safe point. `scheduled` is a notice that all ranks have without being told."""
        while (due := self._event_log.wait_up_to(self._patience_s(), self.try_pass)) is None:
            self._event_log.soon(functools.partial(self._go_on, self._gate.point))
        if not due and scheduled is None:
            return None
        # A rank that had miscounted its steps would answer a broadcast with some other collective, which
        # hangs or aborts. So the ranks first meet in the store, which can name it.
        verdict = merge([*due, scheduled])
        self._peers.gather_and_broadcast(topic, None, lambda _: None)
        assert verdict is not None
        return Notice.from_json(group.broadcast(verdict.to_json())) if this_rank.is_up() else verdict

    def try_pass(self) -> list[Notice] | None:
        """The notices that are due at this safe point, or None while that is still being agreed."""
        with self._changed:
            point = self._gate.point
            if (self._round_open or self._inbox) and point > self._going_on_from:
                self._waiting_at = point
                return None
            self._passed, self._waiting_at = point, None
            due = [notice for target, notice in self._agreed if target <= point]
            self._agreed = [(target, notice) for target, notice in self._agreed if target > point]
            return due

    def propose(self) -> None:
        """Open a round for this rank's notices. If another event gets in first, its handler calls again."""
        # The cursor first: read later, it could have passed an "open" that came after our look at the flag.
        index = self._event_log.cursor
        if self._inbox and not self._round_open:
            found = self._event_log.offer(index, {"kind": "open"})
            if found["kind"] != "open" and not self._event_log.ended.is_set():
                self._event_log.soon(self.propose)

    def _go_on(self, point: int) -> None:
        # The cursor first, as in `propose`. An entry that lands is then within the round that we saw open.
        index = self._event_log.cursor
        if self._round_open and self._waiting_at == point:
            self._event_log.offer(index, {"kind": "go on", "point": point})

    def _on_go_on(self, event: LogEvent, _index: int, _store: Store) -> None:
        with self._changed:
            self._going_on_from = max(self._going_on_from, event["point"])
            self._changed.notify_all()

    def _on_open(self, _event: LogEvent, index: int, store: Store) -> None:
        with self._changed:
            self._round_open = True
            # Not the gate's count: a step that was counted behind a closed gate has yet to be passed.
            passed = max(self._gate.close(), self._passed)
            point = passed + 1 if self._waiting_at is None else self._waiting_at
            notice = self._inbox.take()
        if notice is not None:
            self._on_notice(notice)
        store.append(f"round/{index}/points", json.dumps([point, notice and notice.to_json()]) + "\n")
        if store.add(f"round/{index}/count", 1) == self._event_log.size:
            points, notices = zip(
                *map(json.loads, store.get(f"round/{index}/points").splitlines()), strict=True
            )
            self._event_log.post({"kind": "target", "point": max(points), "notice": _merged(notices)}, store)

    def _on_target(self, event: LogEvent, _index: int, _store: Store) -> None:
        notice = Notice.from_json(event["notice"]) if event["notice"] else None
        with self._changed:
            if notice is not None:
                self._agreed.append((max(event["point"], self._going_on_from + 1), notice))
            self._round_open = False
            self._changed.notify_all()
        if notice is not None:
            self._on_notice(notice)
        if self._inbox:
            self._event_log.soon(self.propose)


def share(peers: Peers, topic: str, notice: Notice | None) -> Notice | None:
    """Collective: all ranks' notices, merged."""
    merged = peers.gather_and_broadcast(topic, notice and notice.to_json(), _merged)
    return Notice.from_json(merged) if merged else None


def _merged(notices: Iterable[dict[str, Any] | None]) -> dict[str, Any] | None:
    merged = merge(Notice.from_json(notice) for notice in notices if notice)
    return merged.to_json() if merged else None
