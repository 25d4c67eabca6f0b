"""Which collectives this rank has begun, and which it waits in.

A rank that waits for another looks just like one that is busy. But torch numbers the collectives of each
group, so ranks can compare their counts. All of this needs private names, and finds nothing without them.
"""

from __future__ import annotations

import contextlib
import json
import math
import sys
from collections.abc import Collection
from typing import Any

from preempt._base import stacks, this_rank
from preempt._ranks import group
from preempt._torch import private_api as private
from preempt._torch.versions import group_key, records_gloo_collectives

_COLLECTIVE_CALLERS = ("torch.distributed", "torch.autograd", "torch.nn.parallel")

Unfinished = dict[str, list[Any]]
"""By group: the number and the name of its oldest collective that has not finished."""


def collectives_issued() -> dict[str, int]:
    """How many collectives this rank has begun in each of its groups."""
    counts: dict[str, int] = {}
    if this_rank.is_up() and private.COLLECTIVE_COUNTS.available():
        for each, name in private.named_groups():
            # Some backends do not count, and a group may be destroyed as we look.
            with contextlib.suppress(KeyError, RuntimeError, ValueError):
                counts[group_key(each, name)] = private.collectives_begun(each)
    return counts


def waits_beyond(issued: dict[str, int]) -> bool:
    """Whether this rank is in a collective that a rank with these `collectives_issued` has not begun."""
    if not any(count > issued.get(name, count) for name, count in collectives_issued().items()):
        return False
    # Gloo counts sends and receives too, so the counts of healthy ranks may differ. But a Gloo collective
    # blocks its caller, so the main thread's stack tells us.
    return group.device_kind() != "cpu" or in_a_collective()


def timeout_s(groups: Collection[str] | None = None) -> float:
    """The shortest timeout among these groups of `collectives_issued`, or the default group's."""
    found = []
    if this_rank.is_up() and private.COLLECTIVE_COUNTS.available() and private.GROUP_TIMEOUT.available():
        world = sys.modules["torch.distributed"].group.WORLD
        for each, name in private.named_groups():
            with contextlib.suppress(AttributeError, KeyError, RuntimeError, ValueError):
                if each is world if groups is None else group_key(each, name) in groups:
                    found.append(private.group_timeout_s(each))
    return min(found, default=math.inf)


class Stall:
    """Finds the Gloo collectives that this rank has been stuck in for `after_s`.

    They come from torch's flight recorder, which takes 0.1 s to read, so that is done once a stall. NCCL's
    is left alone: reading it queries the device, which could break the capture of a CUDA graph.
    """

    def __init__(self, after_s: float) -> None:
        self._after_s = after_s
        # All are probed now, so that a warning comes before training.
        can_count, warn = private.COLLECTIVE_COUNTS.available(), records_gloo_collectives()
        private.GROUP_TIMEOUT.available()
        self._can_look = can_count and private.FLIGHT_RECORDER.available(warn=warn)
        self._issued: dict[str, int] = {}
        self._since = 0.0
        self._found: Unfinished | None = None

    def look(self, now: float) -> Unfinished:
        if not self._can_look:
            return {}
        if (issued := collectives_issued()) != self._issued or not in_a_collective():
            self._issued, self._since, self._found = issued, now, None
        elif self._found is None and issued and now - self._since >= self._after_s:
            self._found = _unfinished()
        return self._found or {}


def _unfinished() -> Unfinished:
    try:
        entries = json.loads(private.flight_record())["entries"]
        keys = {name: group_key(each, name) for each, name in private.named_groups()}
        return {
            keys[entry["process_group"][0]]: [entry["collective_seq_id"], entry["profiling_name"]]
            for entry in reversed(entries)
            if not (entry["retired"] or entry["is_p2p"]) and entry["process_group"][0] in keys
        }
    except (KeyError, RuntimeError, ValueError):
        return {}


def in_a_collective() -> bool:
    return stacks.main_threads_module().startswith(_COLLECTIVE_CALLERS)
