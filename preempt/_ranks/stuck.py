"""Finds out which collectives this rank has begun, and in which of them it is waiting.

From outside, a rank that waits for another looks just like one that is busy. But torch numbers the
collectives of each process group, so the ranks can compare their counts: the rank with the lower count is the
one that the others wait for.

All of this needs private names of torch. Without them, the functions here find nothing.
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

_MODULES_THAT_CALL_COLLECTIVES = ("torch.distributed", "torch.autograd", "torch.nn.parallel")

Unfinished = dict[str, list[Any]]
"""For each process group, the number and the name of its oldest collective that has not finished."""


def collectives_issued() -> dict[str, int]:
    """Return how many collectives this rank has begun in each of its process groups."""
    if not (this_rank.is_up() and private.COLLECTIVE_COUNTS.available()):
        return {}
    counts = {}
    for process_group, name in private.named_groups():
        # Some backends do not count, and the script may destroy a group while we look at it.
        with contextlib.suppress(KeyError, RuntimeError, ValueError):
            counts[group_key(process_group, name)] = private.collectives_begun(process_group)
    return counts


def groups_ahead(counts: dict[str, int], other_counts: dict[str, int]) -> list[str]:
    """Compare the `collectives_issued` of two ranks, and return the groups in which the first is ahead."""
    return [name for name, count in counts.items() if count > other_counts.get(name, count)]


def waits_beyond(other_counts: dict[str, int]) -> bool:
    """Whether this rank is in a collective that the rank with these `collectives_issued` has not begun."""
    if not groups_ahead(collectives_issued(), other_counts):
        return False
    if group.device_kind() != "cpu":
        return True
    # Gloo counts sends and receives too, so the counts of healthy ranks may differ. But a Gloo collective
    # blocks its caller, so the main thread's stack tells us whether it is in one.
    return in_a_collective()


def in_a_collective() -> bool:
    """Whether the main thread is running one of torch's modules that call collectives."""
    return stacks.main_threads_module().startswith(_MODULES_THAT_CALL_COLLECTIVES)


def timeout_s(groups: Collection[str] | None = None) -> float:
    """Return the shortest timeout among `groups`, or infinity if torch does not tell.

    `groups` has keys of `collectives_issued`. Without it, this is the default group's timeout.
    """
    if not (this_rank.is_up() and private.COLLECTIVE_COUNTS.available()):
        return math.inf
    if not private.GROUP_TIMEOUT.available():
        return math.inf
    default_group = sys.modules["torch.distributed"].group.WORLD
    timeouts = []
    for process_group, name in private.named_groups():
        with contextlib.suppress(AttributeError, KeyError, RuntimeError, ValueError):
            if groups is None:
                is_wanted = process_group is default_group
            else:
                is_wanted = group_key(process_group, name) in groups
            if is_wanted:
                timeouts.append(private.group_timeout_s(process_group))
    return min(timeouts, default=math.inf)


class StuckCollectives:
    """Finds the Gloo collectives in which this rank has been stuck for `after_s`.

    They come from torch's flight recorder. It takes 0.1 s to read, so we read it only once in each stall. We
    leave NCCL's recorder alone: reading it queries the device, which could break the capture of a CUDA graph.
    """

    def __init__(self, after_s: float) -> None:
        self._after_s = after_s
        # Look for all three features now, so that a warning about a missing one comes before training.
        can_count = private.COLLECTIVE_COUNTS.available()
        should_have_recorder = records_gloo_collectives()
        private.GROUP_TIMEOUT.available()
        self._can_look = can_count and private.FLIGHT_RECORDER.available(warn=should_have_recorder)
        self._issued: dict[str, int] = {}
        self._moved_at = 0.0
        self._found: Unfinished | None = None
        """What the flight recorder has said about the present stall. None until we have read it."""

    def look(self, now: float) -> Unfinished:
        """Return the collectives in which this rank is stuck. Call this regularly, with the time."""
        if not self._can_look:
            return {}
        issued = collectives_issued()
        if issued != self._issued or not in_a_collective():
            self._issued = issued
            self._moved_at = now
            self._found = None
            return {}
        is_stuck = bool(issued) and now - self._moved_at >= self._after_s
        if is_stuck and self._found is None:
            self._found = _read_flight_recorder()
        return self._found or {}


def _read_flight_recorder() -> Unfinished:
    unfinished = {}
    try:
        entries = json.loads(private.flight_record())["entries"]
        keys = {name: group_key(process_group, name) for process_group, name in private.named_groups()}
        # Go from new to old, so that the oldest entry of each group is the one that stays.
        for entry in reversed(entries):
            if entry["retired"] or entry["is_p2p"]:
                continue
            name = entry["process_group"][0]
            if name in keys:
                unfinished[keys[name]] = [entry["collective_seq_id"], entry["profiling_name"]]
    except (KeyError, RuntimeError, ValueError):
        return {}
    return unfinished
