"""Three ways for ranks to meet: alone, over the process group, and over the store."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from preempt.errors import PreemptError
from preempt.sync import group

if TYPE_CHECKING:
    from preempt.sync.link import Link

Judge = Callable[[list[Any]], Any]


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

    It polls rather than blocks: a thread blocked in the store cannot be woken once a peer has died.
    """

    any_thread = True

    def __init__(self, link: Link, channel: str) -> None:
        self.rank, self.size = link.rank, link.size
        self._link = link
        self._channel = channel
        self.meetings = 0
        """The meetings that this rank has come to."""
        self.waiting_for: str | None = None

    def decide(self, topic: str, value: Any, judge: Judge) -> Any:
        self.meetings += 1
        self.waiting_for = topic
        try:
            with self._link.using_store():
                return _unwrap(self._meet(json.dumps([self.rank, topic, value]), judge))
        finally:
            self.waiting_for = None

    def _meet(self, entry: str, judge: Judge) -> dict[str, Any]:
        store, key = self._link.store, f"{self._channel}/{self.meetings}"
        store.append(f"{key}/values", entry + "\n")
        store.add(f"{key}/count", 1)
        if self.rank != 0:
            self._poll(lambda: store.check([f"{key}/result"]))
            return dict(json.loads(store.get(f"{key}/result")))
        self._poll(lambda: store.add(f"{key}/count", 0) == self.size)
        entries = sorted(map(json.loads, store.get(f"{key}/values").splitlines()), key=lambda each: each[0])
        result = _rule([each[1:] for each in entries], judge, self._link.who)
        store.set(f"{key}/result", json.dumps(result))
        # Everyone has come here, so everyone has read the meeting before.
        for part in ("values", "count", "result"):
            store.delete_key(f"{self._channel}/{self.meetings - 1}/{part}")
        return dict(_copy(result))

    def _poll(self, done: Callable[[], bool]) -> None:
        began = time.monotonic()
        while not done():
            self._link.raise_if_faulted()
            # Adds a fiftieth to a wait, and at most 5,000 looks a second to the store from all ranks.
            time.sleep(max(self.size / 5000, min((time.monotonic() - began) / 50, 0.25)))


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
