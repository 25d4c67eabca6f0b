"""Turns a notice on one rank into the same verdict, at the same safe point, on all ranks.

A *notice* is a request to save or to stop that one rank has had, for example from a signal. The *verdict* is
the notice that all ranks then act on together. Each rank collects its notices in an `Inbox`. The option
`sync` chooses how the ranks come to a verdict:

- `Broadcast` is the simple way. The ranks compare flags with a collective at every safe point.
- `Notify` is the fast way. The ranks send nothing until one of them has a notice.

Both have the same two members, `busy` and `verdict`, and so has `Independent` in `independent.py`.
"""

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
    """The notices that this rank has had, and has not yet shared with the other ranks."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        # A Queue would take a lock, which the code that a signal handler has interrupted may be holding.
        self._notices: collections.deque[Notice] = collections.deque()
        self._on_put: Callable[[], None] = lambda: None

    def __bool__(self) -> bool:
        return bool(self._notices)

    def put(self, notice: Notice) -> None:
        """Add a notice, and close the gate. This is safe on any thread, and in a signal handler."""
        self._notices.append(notice)
        self._gate.close()
        self._on_put()

    def on_put(self, callback: Callable[[], None]) -> None:
        """Call `callback` after each `put`. It is also called now, for the notices that have come so far."""
        self._on_put = callback
        callback()

    def take(self) -> Notice | None:
        """Remove all notices, and return them merged into one. Return None if there are none."""
        return merge([self._notices.popleft() for _ in range(len(self._notices))])


class Broadcast:
    """`sync=broadcast`: the ranks compare flags at every safe point. A job of one rank uses this too."""

    def __init__(self, inbox: Inbox, peers: Peers) -> None:
        self._inbox = inbox
        self._peers = peers

    @property
    def busy(self) -> bool:
        """Whether the next safe point has to ask for a verdict, so that the gate must stay closed."""
        return self._peers.size > 1 or bool(self._inbox)

    def verdict(self, topic: str, scheduled: Notice | None) -> Notice | None:
        """Return the notice that all ranks act on at this safe point, or None.

        This is a collective, which every rank calls at every safe point. `topic` names the safe point.
        `scheduled` is a notice that all ranks have without being told, such as a save every 100 steps.
        """
        own_notice = merge([self._inbox.take(), scheduled])
        has_notice = own_notice is not None
        if self._peers.size > 1:
            has_notice = group.anyone(has_notice)
        if not has_notice:
            return None
        return share(self._peers, topic, own_notice)


class Notify:
    """`sync=notify`: the ranks send nothing until one of them has a notice.

    The ranks then agree on a safe point in a *round*, which runs on the threads of the event log:

    1. The rank with the notice appends an "open" event to the log.
    2. Each rank reads it, closes its gate, and publishes the first safe point that it has not passed.
    3. The last rank to publish appends a "target" event with the highest of these safe points.
    4. Each rank trains on until it reaches the target, and acts on the notice there.

    A rank that comes to its closed gate during a round waits for the target. It waits only for background
    threads. It never waits for another rank's training thread, which could itself be waiting for this rank in
    a collective.

    But a training thread can keep the GIL while it waits, as it does in a blocked kernel launch. Its rank
    then cannot publish, and the job would deadlock. So a rank that has waited for `patience_s()` appends a
    "go on" event, which lets all ranks pass that safe point. The log decides whether that event or the target
    came first. A target that comes second is moved beyond every safe point that was passed in this way.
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
        """`on_notice` is called on the `listen` thread, as soon as a round tells this rank of a notice."""
        self._patience_s = patience_s
        self._gate = gate
        self._inbox = inbox
        self._event_log = event_log
        self._peers = peers
        self._on_notice = on_notice
        self._changed = event_log.changed
        """A thread holds this lock to change any of the attributes below."""
        self._round_open = False
        self._passed = 0
        """The last safe point that found the gate closed and was let through."""
        self._waiting_at: int | None = None
        """The safe point at which the training thread is waiting for a target, if it is waiting."""
        self._going_on_from = 0
        """The highest safe point at which any rank has given up waiting. All ranks may pass it."""
        self._agreed: list[tuple[int, Notice]] = []
        """The targets that this rank has not reached yet, each with its notice."""
        event_log.subscribe("open", self._on_open)
        event_log.subscribe("target", self._on_target)
        event_log.subscribe("go on", self._on_go_on)
        inbox.on_put(lambda: event_log.soon(self._open_round))

    # On the training thread.

    @property
    def busy(self) -> bool:
        """Whether the next safe point has to ask for a verdict, so that the gate must stay closed."""
        with self._changed:
            return self._round_open or bool(self._agreed) or bool(self._inbox)

    def verdict(self, topic: str, scheduled: Notice | None) -> Notice | None:
        """Return the notice that all ranks act on at this safe point, or None.

        A rank calls this at each safe point that finds its gate closed. If a notice is due, all ranks are at
        the same safe point, and this is a collective. The arguments are as in `Broadcast.verdict`.
        """
        due = self._wait_for_due_notices()
        if not due and scheduled is None:
            return None
        verdict = merge([*due, scheduled])
        # A rank that had miscounted its steps would answer our broadcast with some other collective, which
        # hangs or aborts. So the ranks first meet in the store, where such a rank can be named in an error.
        self._peers.gather_and_broadcast(topic, None, lambda _: None)
        assert verdict is not None
        if not this_rank.is_up():
            return verdict
        return Notice.from_json(group.broadcast(verdict.to_json()))

    def _wait_for_due_notices(self) -> list[Notice]:
        """Wait until this rank may pass its safe point, and return the notices whose target that is."""
        while True:
            due = self._event_log.wait_up_to(self._patience_s(), self._try_to_pass)
            if due is not None:
                return due
            self._event_log.soon(functools.partial(self._ask_to_go_on, self._gate.point))

    def _try_to_pass(self) -> list[Notice] | None:
        """Return the notices that are due at this safe point, or None while the ranks are still agreeing."""
        with self._changed:
            point = self._gate.point
            is_undecided = self._round_open or bool(self._inbox)
            if is_undecided and point > self._going_on_from:
                self._waiting_at = point
                return None
            self._passed = point
            self._waiting_at = None
            due = [notice for target, notice in self._agreed if target <= point]
            self._agreed = [(target, notice) for target, notice in self._agreed if target > point]
            return due

    # On the `send` thread.

    def _open_round(self) -> None:
        """Open a round for this rank's notices, unless one is open. `_on_target` then calls this again."""
        # Read the cursor before the flag. If we read it afterwards, it could have moved past an "open" event
        # that came after our look at the flag, and we would open a second round within the first.
        index = self._event_log.cursor
        if not self._inbox or self._round_open:
            return
        found = self._event_log.offer(index, {"kind": "open"})
        other_event_came_first = found["kind"] != "open"
        if other_event_came_first and not self._event_log.ended.is_set():
            self._event_log.soon(self._open_round)

    def _ask_to_go_on(self, point: int) -> None:
        """Propose that all ranks pass `point`, at which this rank has waited for too long."""
        # Read the cursor first, as in `_open_round`. If our event gets that place, it is then sure to lie
        # within the round that we have seen open.
        index = self._event_log.cursor
        if self._round_open and self._waiting_at == point:
            self._event_log.offer(index, {"kind": "go on", "point": point})

    # On the `listen` thread.

    def _on_open(self, _event: LogEvent, index: int, store: Store) -> None:
        """Close the gate, and publish the first safe point at which this rank can still stop."""
        with self._changed:
            self._round_open = True
            # The gate's own count would be wrong here. A step that was counted behind a closed gate has not
            # been passed yet, and the rank can still stop at it.
            passed = max(self._gate.close(), self._passed)
            point = passed + 1
            if self._waiting_at is not None:
                point = self._waiting_at
            notice = self._inbox.take()
        if notice is not None:
            self._on_notice(notice)
        store.append(f"round/{index}/points", json.dumps([point, _to_json(notice)]) + "\n")
        is_last_to_publish = store.add(f"round/{index}/count", 1) == self._event_log.size
        if is_last_to_publish:
            self._post_target(index, store)

    def _post_target(self, round_index: int, store: Store) -> None:
        """End a round in which all ranks have published a safe point."""
        lines = store.get(f"round/{round_index}/points").splitlines()
        published = [json.loads(line) for line in lines]
        target = max(point for point, _ in published)
        merged_notice = _merge_json(notice for _, notice in published)
        self._event_log.post({"kind": "target", "point": target, "notice": merged_notice}, store)

    def _on_go_on(self, event: LogEvent, _index: int, _store: Store) -> None:
        with self._changed:
            self._going_on_from = max(self._going_on_from, event["point"])
            self._changed.notify_all()

    def _on_target(self, event: LogEvent, _index: int, _store: Store) -> None:
        notice = _from_json(event["notice"])
        with self._changed:
            if notice is not None:
                target = max(event["point"], self._going_on_from + 1)
                self._agreed.append((target, notice))
            self._round_open = False
            self._changed.notify_all()
        if notice is not None:
            self._on_notice(notice)
        # A notice that has come during this round needs a round of its own.
        if self._inbox:
            self._event_log.soon(self._open_round)


def share(peers: Peers, topic: str, notice: Notice | None) -> Notice | None:
    """Return the notices of all ranks, merged into one. This is a collective, with one result for all."""
    return _from_json(peers.gather_and_broadcast(topic, _to_json(notice), _merge_json))


def _merge_json(notices: Iterable[dict[str, Any] | None]) -> dict[str, Any] | None:
    """Like `merge`, for notices in the form in which they travel between the ranks."""
    return _to_json(merge(map(_from_json, notices)))


def _to_json(notice: Notice | None) -> dict[str, Any] | None:
    return None if notice is None else notice.to_json()


def _from_json(data: dict[str, Any] | None) -> Notice | None:
    return Notice.from_json(data) if data else None
