"""A history of three values a row, which differs between the ranks; and messages that exceed the store's."""

import sys

import torch

import preempt
from tests.checkpoint.jobs.common import RANK, main


def history(rank):
    rows = [{"step": n, "loss": 0.5, "lr": 0.1} for n in range(int(sys.argv[1]))]
    return {"log": [*rows, {"rank": rank}], "losses": [torch.tensor(n) for n in range(len(rows) // 100)]}


def a_long_history_comes_back():
    for state in (history(RANK), {}):
        with preempt.Guard(dir="run", name="history") as guard:
            guard.resume(state=state)
    assert state == history(RANK)


def large_values_travel_both_ways():
    with preempt.Guard(dir="messages") as guard:
        peers = guard._attempt._coordinator.save_peers
        for _ in range(2):
            reply = peers.gather_and_broadcast("large", str(RANK) * (9 << 20), "".join)
            assert reply == "0" * (9 << 20) + "1" * (9 << 20)


main(a_long_history_comes_back, large_values_travel_both_ways)
