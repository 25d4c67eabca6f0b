"""Lets the ranks meet before they have an event log, if their group's collectives need a device.

A guard is often entered before the model exists, and nothing then tells which GPU belongs to which rank. A
collective on the wrong GPU would set NCCL up for that GPU, and the script's own first collective would hang.
So these early meetings use only the group's store.
"""

from __future__ import annotations

import functools
import json
import os
import time
from typing import Any

from preempt._base import this_rank
from preempt._ranks.peers import Combine, make_reply, result_of, through_json
from preempt._ranks.store import Store


class FirstMeeting:
    """Implements `Peers`. A meeting blocks in the group's store, for up to the group's timeout."""

    any_thread = False

    def __init__(self, store: Store) -> None:
        self.rank, self.size = this_rank.rank_and_size()
        self._store = store
        self._meetings = 0

    def gather_and_broadcast(self, topic: str, value: Any, combine: Combine) -> Any:
        store = self._store
        self._meetings += 1
        key = f"{self._prefix}/{self._meetings}"
        store.set(f"{key}/{self.rank}", json.dumps([topic, value]))
        if self.rank != 0:
            return result_of(json.loads(store.get(key)))
        entries = [json.loads(store.get(f"{key}/{rank}")) for rank in range(self.size)]
        reply = make_reply(entries, combine, "rank {}".format)
        store.set(key, json.dumps(reply))
        return result_of(through_json(reply))

    @functools.cached_property
    def _prefix(self) -> str:
        """A prefix for our keys that no earlier meeting has used. The first use of it is a collective.

        The store outlives a guard, and under torchrun it even outlives the workers. So a fixed prefix could
        lead to old values. Rank 0 makes up a random one, and hands it out in three steps:

        1. Each other rank writes a *greeting*, which is a random token of its own.
        2. Rank 0 writes the prefix under that token, where no old value can be.
        3. The rank confirms under the new prefix.
        """
        token = os.urandom(8).hex()
        if self.rank != 0:
            return self._ask_for_prefix(token)
        prefix = f"preempt/{token}"
        self._hand_out_prefix(prefix)
        return prefix

    def _ask_for_prefix(self, token: str) -> str:
        store = self._store
        store.set(f"preempt/greeting/{self.rank}", token)
        prefix = store.get(f"preempt/answer/{token}").decode()
        store.set(f"{prefix}/confirmed/{self.rank}", "yes")
        store.delete_key(f"preempt/answer/{token}")
        return prefix

    def _hand_out_prefix(self, prefix: str) -> None:
        """Answer each rank's greeting until it confirms, since a greeting may be left by a dead process."""
        store = self._store
        unconfirmed = list(range(1, self.size))
        deadline = time.monotonic() + store.timeout.total_seconds()
        while unconfirmed and time.monotonic() < deadline:
            for rank in unconfirmed:
                token = store.get(f"preempt/greeting/{rank}").decode()
                store.set(f"preempt/answer/{token}", prefix)
            time.sleep(0.01)
            unconfirmed = [rank for rank in unconfirmed if not store.check([f"{prefix}/confirmed/{rank}"])]
