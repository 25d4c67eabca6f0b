"""How ranks meet before they have an event log, if their group's collectives need a device.

A guard is often entered before the model exists, when nothing tells which device is a rank's. A collective on
the wrong one would set NCCL up for that device, and the script's own first collective would then hang.
"""

from __future__ import annotations

import functools
import json
import os
import time
from typing import Any

from preempt._base import this_rank
from preempt._ranks.peers import Combine, reply_to, unwrap
from preempt._ranks.store import Store


class FirstMeeting:
    """Blocks in the group's store, for as long as the group's timeout allows."""

    any_thread = False

    def __init__(self, store: Store) -> None:
        self.rank, self.size = this_rank.rank_and_size()
        self._store, self._meetings = store, 0

    def gather_and_broadcast(self, topic: str, value: Any, combine: Combine) -> Any:
        self._meetings += 1
        store, key = self._store, f"{self._prefix}/{self._meetings}"
        store.set(f"{key}/{self.rank}", json.dumps([topic, value]))
        if self.rank != 0:
            return unwrap(json.loads(store.get(key)))
        entries = [json.loads(store.get(f"{key}/{rank}")) for rank in range(self.size)]
        store.set(key, json.dumps(reply := reply_to(entries, combine, "rank {}".format)))
        return unwrap(json.loads(json.dumps(reply)))

    @functools.cached_property
    def _prefix(self) -> str:
        """One that no earlier meeting has used. The store outlives a guard, and under torchrun the workers.

        So a rank's greeting may be that of a dead process. Rank 0 answers until each rank has confirmed.
        """
        store, token = self._store, os.urandom(8).hex()
        if self.rank != 0:
            store.set(f"preempt/greeting/{self.rank}", token)
            prefix = store.get(f"preempt/answer/{token}").decode()
            store.set(f"{prefix}/confirmed/{self.rank}", "yes")
            store.delete_key(f"preempt/answer/{token}")
            return prefix
        prefix, waiting = f"preempt/{token}", list(range(1, self.size))
        deadline = time.monotonic() + store.timeout.total_seconds()
        while waiting and time.monotonic() < deadline:
            for rank in waiting:
                store.set(f"preempt/answer/{store.get(f'preempt/greeting/{rank}').decode()}", prefix)
            time.sleep(0.01)
            waiting = [rank for rank in waiting if not store.check([f"{prefix}/confirmed/{rank}"])]
        return prefix
