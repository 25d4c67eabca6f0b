"""Which process of a job calls Slurm: task 0, or the next in a fixed order if task 0 does not.

All ranks hear of a stop at the same moment, and after a failure their store may be gone. So each waits for
its turn, and meanwhile looks in the journal for the answer of one that comes before it.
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
from preempt._job.state.journal import Journal

_STAND_INS = (1, 2)
_LONG_AGO_S = 3600.0  # Slurm's job ids come round again.


def my_turn() -> float:
    """0 for rank 0, then 1 and 2 for the first ranks of two other nodes, and later turns for all others."""
    rank, slurm = this_rank.likely_rank(), slurm_variables()
    if rank == 0:
        return 0
    if slurm.get("SLURM_STEP_NUM_NODES", "1") == "1":
        place = str(rank)
    elif slurm.get("SLURM_LOCALID", "0") == os.environ.get("LOCAL_RANK", "0") == "0":
        place = os.environ.get("GROUP_RANK") or slurm.get("SLURM_NODEID", "")  # torchrun has its own order.
    else:
        place = ""
    # The others are spread out, so that the first one that is alive is ahead of the rest.
    return int(place) if place in map(str, _STAND_INS) else len(_STAND_INS) + 1 + math.log2(rank) / 4


def answer_once(
    journal: Journal,
    question: str,
    work: Callable[[], Any],
    *,
    turn: float | None = None,
    fresh_s: float = _LONG_AGO_S,
) -> Any:
    """The result of `work`, which only one of the processes with this `question` calls. It travels as JSON.

    An answer that was given more than `fresh_s` ago does not count. If the journal cannot be written, each
    process does the work in its turn, because twice is better than never.
    """
    if not journal.has_a_place:
        return work()
    delay_s = waits.turn_s * (my_turn() if turn is None else turn)
    began, oldest = time.monotonic(), time.time() - fresh_s
    act_at, signs_of_life = began + delay_s, 0
    while True:
        entries = [
            entry
            for entry in journal.read_this_start()
            if entry.get("question") == question and entry["at"] > oldest
        ]
        if answers := [entry for entry in entries if "answer" in entry]:
            return min(answers, key=lambda entry: entry["at"])["answer"]
        now = time.monotonic()
        if len(entries) > signs_of_life:
            act_at, signs_of_life = now + waits.silence_s + delay_s, len(entries)
        if now >= act_at:
            return _work_for_all(journal, question, work)
        time.sleep(min(0.01 + (now - began) / 10, 0.5, act_at - now))


def _work_for_all(journal: Journal, question: str, work: Callable[[], Any]) -> Any:
    def show_life() -> None:
        journal.add("working", question=question)

    show_life()
    heartbeat = threads.Ticker("working", waits.silence_s / 4, show_life)
    try:
        answer = work()
    finally:
        heartbeat.stop()
    journal.add("answer", question=question, answer=answer)
    return answer
