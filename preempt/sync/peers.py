"""Three ways for ranks to meet: alone, over the process group, and over the store."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from preempt.errors import PreemptError
from preempt.sync import group

if TYPE_CHECKING:
    from preempt.sync.link import Event, Link
    from preempt.sync.store import Store

Judge = Callable[[list[Any]], Any]

_INLINE_BYTES = 2048


class OutOfStep(PreemptError):
    """The ranks did not make the same guard calls."""

    ADVICE = "Every rank must call step(), save() and finish() equally often"


class Alone:
    """A job of one rank."""

    rank = 0
    size = 1
    any_thread = True

    def decide(self, topic: str, value: Any, judge: Judge) -> Any:
        return _copy(judge([_copy(value)]))


class GroupPeers:
    """Meets through collectives, so only on the training thread."""

    any_thread = False

    def __init__(self) -> None:
        self.rank, self.size = group.place()

    def decide(self, topic: str, value: Any, judge: Judge) -> Any:
        entries = group.gather([topic, value])
        return _unwrap(group.broadcast(_rule(entries, judge, "rank {}".format) if entries else None))


class StorePeers:
    """Meets through the store. Unlike a collective, this has no time limit, and ends if a rank fails.

    The result comes as an event in the link's log: a thread that blocked in the store itself could not
    be woken once a peer has died, and thousands of ranks must not poll. Rank 0 alone does.
    """

    any_thread = True

    def __init__(self, link: Link, channel: str) -> None:
        self.rank, self.size = link.rank, link.size
        self._link = link
        self._channel = channel
        self._results: dict[int, Event] = {}
        self.meetings = 0
        """The meetings that this rank has come to."""
        self.waiting_for: str | None = None
        link.handlers[channel] = self._on_result

    def decide(self, topic: str, value: Any, judge: Judge, *, last: bool = False) -> Any:
        """As `Peers.decide`. The `last` meeting ends the link's log."""
        link = self._link
        self.meetings += 1
        self.waiting_for = topic
        key = f"{self._channel}/{self.meetings}"
        try:
            with link.using_store():
                link.store.append(f"{key}/values", json.dumps([self.rank, topic, value]) + "\n")
                link.store.add(f"{key}/count", 1)
                if self.rank == 0:
                    self._preside(key, judge, last)
                ruling = link.wait_for(lambda: self._results.pop(self.meetings, None)).get("ruling")
                return _unwrap(ruling or json.loads(link.store.get(f"{key}/ruling")))
        finally:
            self.waiting_for = None

    def _preside(self, key: str, judge: Judge, last: bool) -> None:
        link, store, began = self._link, self._link.store, time.monotonic()
        while store.add(f"{key}/count", 0) < self.size:
            link.raise_if_faulted()
            time.sleep(min(0.0005 + (time.monotonic() - began) / 50, 0.1))
        entries = sorted(map(json.loads, store.get(f"{key}/values").splitlines()), key=lambda each: each[0])
        # Everyone has come here, so everyone has read the meeting before.
        for old in (f"{key}/values", f"{key}/count", f"{self._channel}/{self.meetings - 1}/ruling"):
            store.delete_key(old)
        ruling = _rule([each[1:] for each in entries], judge, link.who)
        event: Event = {"kind": self._channel, "meeting": self.meetings, "last": last and "result" in ruling}
        if len(text := json.dumps(ruling)) > _INLINE_BYTES and not last:
            store.set(f"{key}/ruling", text)  # The log is kept for good, so it takes only small values.
        else:
            event["ruling"] = ruling
        link.post(event)

    def _on_result(self, event: Event, _index: int, _store: Store) -> None:
        with self._link.changed:
            self._results[event["meeting"]] = event
            self._link.changed.notify_all()


def _rule(entries: list[list[Any]], judge: Judge, who: Callable[[int], str]) -> dict[str, Any]:
    topic = entries[0][0]
    for rank, (other, _) in enumerate(entries):
        if other != topic:
            return {"mismatch": f"{who(rank)} is at {other}, but {who(0)} is at {topic}"}
    return {"result": judge([value for _, value in entries])}


def _unwrap(ruling: dict[str, Any]) -> Any:
    if "mismatch" in ruling:
        raise OutOfStep(f"the ranks are out of step: {ruling['mismatch']}. {OutOfStep.ADVICE}.")
    return ruling["result"]


def _copy(value: Any) -> Any:
    return json.loads(json.dumps(value))
