"""Notices that an edit has given a saved variable another name, under which it would start afresh."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping

from preempt._checkpoint.kinds import listed
from preempt._script import objects
from preempt._script.baseline import Baseline, ObjectNode
from preempt._script.objects import Category


def names_in_source(baseline: Baseline, saved: Collection[str]) -> dict[str, bool]:
    """For a checkpoint: each name that the script assigns or defines, and whether it is among the `saved`."""
    return {name: name in saved for file in baseline.sources() for name in file.definitions}


def refusal(then: Mapping[str, bool], baseline: Baseline, running: Collection[str]) -> str | None:
    """`then` is from `names_in_source`, and `running` has the names of the scopes."""
    files = baseline.sources()
    now = sum((file.definitions for file in files), Counter[str]())
    gone = [name for name, is_saved in then.items() if is_saved and name not in now]
    added = now.keys() - then.keys()
    if not (gone and added):
        return None
    written = {name for file in files for name, _ in file.writes}
    new = added & {name.rpartition(":")[2] for name in running}
    for node in (*baseline.roots.values(), *baseline.by_address.values()):
        for name in added & node.entries.keys():
            if now[name] > 1 or name in written or _has_state(node.entries[name]):
                new.add(name)
    if not new:
        return None
    return (
        f"the checkpoint holds {listed(gone)}, which the script no longer has, and nothing for the new "
        f"{listed(sorted(new))}. If you have renamed something, it would start afresh: give it its old name "
        "again. Otherwise set on_change='continue'."
    )


def _has_state(entry: object) -> bool:
    """Whether it is an object that may change itself, such as a scheduler."""
    if type(entry) is not ObjectNode or issubclass(entry.cls, (*objects.CODE, *objects.DATA)):
        return False
    return entry.category in (Category.OBJECT, Category.STATEFUL, Category.GENERATOR)
