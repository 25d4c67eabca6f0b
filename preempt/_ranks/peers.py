"""Three ways in which the ranks exchange small values: alone, over the process group, and over the store.

One such exchange is called a *meeting*. Each rank brings a value, rank 0 combines the values, and each rank
gets the result. All three classes implement `Peers` of `_base/peers.py`, which has the full contract.

Each rank also brings a *topic*, which says where in the training it is. If the topics differ, the ranks have
not made the same calls, and all of them raise `OutOfStep`.
"""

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
"""Makes the result of a meeting from the values of all ranks. Only rank 0 calls it."""

_INLINE_BYTES = 2048
"""The largest reply that goes into the event log itself. The log is never deleted, so it must stay small."""
_MESSAGE_BYTES = 4 << 20
"""The most that we send in one message. The store drops a connection that sends 8 MiB at once."""


class OutOfStep(PreemptError):
    """The ranks did not make the same guard calls."""

    ADVICE = "Every rank must call step(), save() and finish() equally often"


class Alone:
    """The meetings of a job that has one rank."""

    rank = 0
    size = 1
    any_thread = True

    def gather_and_broadcast(self, topic: str, value: Any, combine: Combine) -> Any:
        # The values pass through JSON here too, so that callers get the same types with any number of ranks.
        return through_json(combine([through_json(value)]))


class GroupPeers:
    """Meets through collectives of the process group, and so only on the training thread."""

    any_thread = False

    def __init__(self) -> None:
        self.rank, self.size = this_rank.rank_and_size()

    def gather_and_broadcast(self, topic: str, value: Any, combine: Combine) -> Any:
        entries = group.gather([topic, value])
        reply = None
        if entries:  # Only rank 0 gets them.
            reply = make_reply(entries, combine, "rank {}".format)
        return result_of(group.broadcast(reply))


class StorePeers:
    """Meets through the store. Unlike a collective, such a meeting has no timeout, and ends if a rank fails.

    Each rank appends its value to one key, and rank 0 polls until all values are there. The result then comes
    as an event in the event log. The other ranks do not wait in the store itself: a thread that blocks there
    cannot be woken once a rank has died, and polling by thousands of ranks would overload the store.
    """

    any_thread = True

    def __init__(self, event_log: EventLog, channel: str) -> None:
        """`channel` names this sequence of meetings. Two channels can hold meetings at the same time."""
        self.rank = event_log.rank
        self.size = event_log.size
        self._event_log = event_log
        self._channel = channel
        self._results: dict[int, LogEvent] = {}
        """The events with results that this rank has not picked up yet, by the number of their meeting."""
        self.meetings = 0
        """How many meetings this rank has come to."""
        self.waiting_for: str | None = None
        """The topic of the meeting at which this rank is now, if it is at one."""
        event_log.subscribe(channel, self._on_result)

    def gather_and_broadcast(self, topic: str, value: Any, combine: Combine, *, last: bool = False) -> Any:
        """Hold a meeting, as `Peers.gather_and_broadcast` describes. With `last`, it ends the event log."""
        self.meetings += 1
        self.waiting_for = topic
        key = f"{self._channel}/{self.meetings}"
        try:
            with self._event_log.using_store():
                self._send_value(key, topic, value)
                if self.rank == 0:
                    self._wait_for_all_values(key)
                    self._post_reply(key, combine, last)
                return result_of(self._wait_for_reply(key))
        finally:
            self.waiting_for = None

    def _send_value(self, key: str, topic: str, value: Any) -> None:
        store = self._event_log.store
        line = json.dumps([self.rank, topic, value])
        if len(line) > _MESSAGE_BYTES:
            # A large value is sent in pieces, which would mix with the lines of other ranks. So it gets a key
            # of its own, and the line only names that key.
            own_key = f"{key}/value-{self.rank}"
            _put_in_pieces(store, own_key, line)
            line = json.dumps(own_key)
        store.append(f"{key}/values", line + "\n")
        store.add(f"{key}/count", 1)

    def _wait_for_all_values(self, key: str) -> None:
        began = time.monotonic()
        while self._event_log.store.add(f"{key}/count", 0) < self.size:
            self._event_log.raise_if_failed()
            # Poll quickly at first, and less often the longer a rank takes to come.
            waited_s = time.monotonic() - began
            time.sleep(min(0.0005 + waited_s / 50, 0.1))

    def _take_entries(self, key: str) -> list[list[Any]]:
        """Remove a meeting's values from the store, and return each rank's `[topic, value]` in rank order."""
        store = self._event_log.store
        entries = []
        for line in store.get(f"{key}/values").splitlines():
            entry = json.loads(line)
            if isinstance(entry, str):  # The line names the key of a large value.
                own_key = entry
                entry = json.loads(store.get(own_key))
                store.delete_key(own_key)
            entries.append(entry)
        entries.sort(key=lambda entry: entry[0])

        store.delete_key(f"{key}/values")
        store.delete_key(f"{key}/count")
        # Every rank has come to this meeting, so every rank has read the reply of the one before.
        store.delete_key(f"{self._channel}/{self.meetings - 1}/reply")
        return [[topic, value] for _rank, topic, value in entries]

    def _post_reply(self, key: str, combine: Combine, last: bool) -> None:
        reply = make_reply(self._take_entries(key), combine, self._event_log.who)
        # If the ranks are out of step, the log has to stay open for the failure that follows.
        ends_the_log = last and "result" in reply
        event: LogEvent = {"kind": self._channel, "meeting": self.meetings, "last": ends_the_log}
        text = json.dumps(reply)
        # The last reply is always in the event, since the store may be gone soon after the log has ended.
        if last or len(text) <= _INLINE_BYTES:
            event["reply"] = reply
        else:
            _put_in_pieces(self._event_log.store, f"{key}/reply", text)
        self._event_log.post(event)

    def _wait_for_reply(self, key: str) -> Any:
        event = self._event_log.wait_for(lambda: self._results.pop(self.meetings, None))
        if "reply" in event:
            return event["reply"]
        return json.loads(self._event_log.store.get(f"{key}/reply"))

    def _on_result(self, event: LogEvent, _index: int, _store: Store) -> None:
        with self._event_log.changed:
            self._results[event["meeting"]] = event
            self._event_log.changed.notify_all()


def _put_in_pieces(store: Store, key: str, text: str) -> None:
    for start in range(0, len(text), _MESSAGE_BYTES):
        store.append(key, text[start : start + _MESSAGE_BYTES])


def make_reply(entries: list[list[Any]], combine: Combine, who: Callable[[int], str]) -> dict[str, Any]:
    """Return rank 0's reply to a meeting, which holds either a `result` or a `mismatch` of the topics.

    `entries` has each rank's `[topic, value]`. `who` names a rank for a message.
    """
    expected_topic = entries[0][0]
    for rank, (topic, _) in enumerate(entries):
        if topic != expected_topic:
            return {"mismatch": f"{who(rank)} is at {topic}, but {who(0)} is at {expected_topic}"}
    return {"result": combine([value for _, value in entries])}


def result_of(reply: dict[str, Any]) -> Any:
    """Return the result in a reply of `make_reply`, or raise `OutOfStep` if it reports a mismatch."""
    if "mismatch" in reply:
        raise OutOfStep(f"the ranks are out of step: {reply['mismatch']}. {OutOfStep.ADVICE}.")
    return reply["result"]


def through_json(value: Any) -> Any:
    """Return `value` as another rank would receive it. A tuple becomes a list, for example."""
    return json.loads(json.dumps(value))
