"""Lets one process of a job do a piece of work, such as a call to Slurm, for all of them.

All ranks hear of a stop at the same moment. If each of them called Slurm, a large job would flood the
controller. But we cannot leave the work to rank 0 alone, which may be dead, and we cannot elect a leader,
since the ranks' store may be gone too.

So the processes take turns, in a fixed order. A process's *turn* is a number: it waits that many times
`waits.turn_s` before it does the work itself. Rank 0 has turn 0, and begins at once. Whoever works writes
heartbeats into the journal, and then the answer. The others keep waiting while they see heartbeats, and
return that answer. If the heartbeats end, the next process in the order takes over.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from typing import Any

from preempt._base import this_rank, threads
from preempt._base.launch_context import slurm_variables
from preempt._base.waits import waits
from preempt._job.state.journal import Entry, Journal

_BACKUP_TURNS = ("1", "2")
"""The numbers of the nodes whose first ranks come right after rank 0. On one node, the numbers of ranks."""
_LONG_AGO_S = 3600.0
"""An older answer may be that of another job, because Slurm uses its job ids again."""


def my_turn() -> float:
    """Return 0 for rank 0, 1 and 2 for the first ranks of two other nodes, and 3 or more for the rest."""
    rank = this_rank.likely_rank()
    if rank == 0:
        return 0
    place = _place_among_backups(rank)
    if place in _BACKUP_TURNS:
        return int(place)
    # The other ranks are spread out, so that the first one that is alive begins before the rest.
    return len(_BACKUP_TURNS) + 1 + math.log2(rank) / 4


def _place_among_backups(rank: int) -> str:
    """Return the node's number for the first rank of a node, and "" for its other ranks.

    The backups are on other nodes because rank 0's whole node may have failed. If the job has only one node,
    the rank itself is returned.
    """
    slurm = slurm_variables()
    if slurm.get("SLURM_STEP_NUM_NODES", "1") == "1":
        return str(rank)
    is_first_on_its_node = slurm.get("SLURM_LOCALID", "0") == "0" and os.environ.get("LOCAL_RANK", "0") == "0"
    if not is_first_on_its_node:
        return ""
    # torchrun numbers the nodes in an order of its own, and rank 0 is on its first node.
    return os.environ.get("GROUP_RANK") or slurm.get("SLURM_NODEID", "")


def answer_once(
    journal: Journal,
    question: str,
    work: Callable[[], Any],
    *,
    turn: float | None = None,
    fresh_s: float = _LONG_AGO_S,
) -> Any:
    """Return the result of `work`, which only one of the processes with this `question` calls.

    `question` is any text that names the work. Any number of processes may call this function, and none has
    to. The result must be a value that JSON can hold. `turn` replaces this process's usual turn. An answer
    that was given more than `fresh_s` before this call does not count.

    If the journal cannot be written, each process does the work in its turn. Twice is better than never.
    """
    if not journal.has_a_place:
        return work()
    if turn is None:
        turn = my_turn()
    delay_s = waits.turn_s * turn
    began = time.monotonic()
    fresh_since = time.time() - fresh_s
    work_at = began + delay_s
    heartbeats_seen = 0
    while True:
        entries = _entries_about(journal, question, fresh_since)
        answers = [entry for entry in entries if "answer" in entry]
        if answers:
            # If two processes have done the work after all, everyone takes the earlier answer.
            return min(answers, key=lambda entry: entry["at"])["answer"]

        now = time.monotonic()
        if len(entries) > heartbeats_seen:  # Another process is at work.
            heartbeats_seen = len(entries)
            work_at = now + waits.silence_s + delay_s
        if now >= work_at:
            return _work_for_all(journal, question, work)
        # We look often at first, since most answers come quickly, and then less often to spare the disk.
        pause_s = min(0.01 + (now - began) / 10, 0.5)
        time.sleep(min(pause_s, work_at - now))


def _entries_about(journal: Journal, question: str, since: float) -> list[Entry]:
    entries = journal.read_this_start()
    return [entry for entry in entries if entry.get("question") == question and entry["at"] > since]


def _work_for_all(journal: Journal, question: str, work: Callable[[], Any]) -> Any:
    """Do the work while a thread writes heartbeats, and then write the answer for the other processes."""

    def write_heartbeat() -> None:
        journal.add("working", question=question)

    write_heartbeat()
    heartbeat = threads.Ticker("working", waits.silence_s / 4, write_heartbeat)
    try:
        answer = work()
    finally:
        heartbeat.stop()
    journal.add("answer", question=question, answer=answer)
    return answer
