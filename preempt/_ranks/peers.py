"""Three ways for ranks to meet: alone, over the process group, and over the store."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from preempt._base import this_rank
from preempt._ranks import group
from preempt.errors import PreemptError

if TYPE_CHECKING:
    from preempt._ranks.event_log import EventLog, LogEvent
    from preempt._ranks.store import Store

Combine = Callable[[list[Any]], Any]

_INLINE_BYTES = 2048
_MESSAGE_BYTES = 4 << 20  # The store drops a connection that sends 8 MiB at once.


class OutOfStep(PreemptError):
    """The ranks did not make the same guard calls."""

    ADVICE = "Every rank must call step(), save() and finish() equally often"


class Alone:
    """A job of one rank."""

    rank = 0
    size = 1
    any_thread = True

    def gather_and_broadcast(self, topic: str, value: Any, combine: Combine) -> Any:
        return _copy(combine([_copy(value)]))


class GroupPeers:
    """Meets through collectives, so only on the training thread."""

    any_thread = False

    def __init__(self) -> None:
        self.rank, self.size = this_rank.rank_and_size()

    def gather_and_broadcast(self, topic: str, value: Any, combine: Combine) -> Any:
        entries = group.gather([topic, value])
        return unwrap(group.broadcast(reply_to(entries, combine, "rank {}".format) if entries else None))


class StorePeers:
    """Meets through the store. Unlike a collective, this has no time limit, and ends if a rank fails.

    The result comes as an event in the event log: a thread that blocked in the store itself could not
    be woken once a peer has died, and thousands of ranks must not poll. Rank 0 alone does.
    """

    any_thread = True

    def __init__(self, event_log: EventLog, channel: str) -> None:
        self.rank, self.size = event_log.rank, event_log.size
        self._event_log = event_log
        self._channel = channel
        self._results: dict[int, LogEvent] = {}
        self.meetings = 0
        """The meetings that this rank has come to."""
        self.waiting_for: str | None = None
        event_log.subscribe(channel, self._on_result)

    def gather_and_broadcast(self, topic: str, value: Any, combine: Combine, *, last: bool = False) -> Any:
        """As `Peers.gather_and_broadcast`. The `last` meeting ends the event log."""
        event_log = self._event_log
        self.meetings += 1
        self.waiting_for = topic
        key = f"{self._channel}/{self.meetings}"
        try:
            with event_log.using_store():
                if len(text := json.dumps([self.rank, topic, value])) > _MESSAGE_BYTES:
                    _put(event_log.store, own_key := f"{key}/value-{self.rank}", text)
                    text = json.dumps(own_key)
                event_log.store.append(f"{key}/values", text + "\n")
                event_log.store.add(f"{key}/count", 1)
                if self.rank == 0:
                    self._combine_on_rank_0(key, combine, last)
                reply = event_log.wait_for(lambda: self._results.pop(self.meetings, None)).get("reply")
                return unwrap(reply or json.loads(event_log.store.get(f"{key}/reply")))
        finally:
            self.waiting_for = None

    def _combine_on_rank_0(self, key: str, combine: Combine, last: bool) -> None:
        event_log, store, began = self._event_log, self._event_log.store, time.monotonic()
        while store.add(f"{key}/count", 0) < self.size:
            event_log.raise_if_failed()
            time.sleep(min(0.0005 + (time.monotonic() - began) / 50, 0.1))
        lines = map(json.loads, store.get(f"{key}/values").splitlines())
        entries = [_take(store, line) if isinstance(line, str) else line for line in lines]
        entries.sort(key=lambda each: each[0])
        # Everyone has come here, so everyone has read the meeting before.
        for old in (f"{key}/values", f"{key}/count", f"{self._channel}/{self.meetings - 1}/reply"):
            store.delete_key(old)
        reply = reply_to([each[1:] for each in entries], combine, event_log.who)
        event: LogEvent = {
            "kind": self._channel,
            "meeting": self.meetings,
            "last": last and "result" in reply,
        }
        if len(text := json.dumps(reply)) > _INLINE_BYTES and not last:
            _put(store, f"{key}/reply", text)  # The log is kept for good, so it takes only small values.
        else:
            event["reply"] = reply
        event_log.post(event)

    def _on_result(self, event: LogEvent, _index: int, _store: Store) -> None:
        with self._event_log.changed:
            self._results[event["meeting"]] = event
            self._event_log.changed.notify_all()


def _put(store: Store, key: str, text: str) -> None:
    for start in range(0, len(text), _MESSAGE_BYTES):
        store.append(key, text[start : start + _MESSAGE_BYTES])


def _take(store: Store, key: str) -> Any:
    value = json.loads(store.get(key))
    store.delete_key(key)
    return value


def reply_to(entries: list[list[Any]], combine: Combine, who: Callable[[int], str]) -> dict[str, Any]:
    topic = entries[0][0]
    for rank, (other, _) in enumerate(entries):
        if other != topic:
            return {"mismatch": f"{who(rank)} is at {other}, but {who(0)} is at {topic}"}
    return {"result": combine([value for _, value in entries])}


def unwrap(reply: dict[str, Any]) -> Any:
    if "mismatch" in reply:
        raise OutOfStep(f"the ranks are out of step: {reply['mismatch']}. {OutOfStep.ADVICE}.")
    return reply["result"]


def _copy(value: Any) -> Any:
    return json.loads(json.dumps(value))
