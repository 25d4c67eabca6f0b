"""Notices that an edit has given a saved variable another name, under which it would start afresh.

A checkpoint lists all names in the script's source. We suspect a rename if a saved name is gone from the
source, and a new name has appeared that looks like state. Either of the two alone is an ordinary edit.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping

from preempt._base.log import listed
from preempt._script.introspection import objects
from preempt._script.introspection.objects import Category
from preempt._script.state.baseline import Baseline, ObjectNode


def names_in_source(baseline: Baseline, saved: Collection[str]) -> dict[str, bool]:
    """For a checkpoint: each name that the script assigns or defines, and whether it is among the `saved`."""
    return {name: name in saved for file in baseline.sources() for name in file.definitions}


def refusal(then: Mapping[str, bool], baseline: Baseline, running: Collection[str]) -> str | None:
    """The error for a suspected rename, or None.

    Args:
        then: The checkpoint's result of `names_in_source`.
        baseline: That of the resumed script.
        running: The names of the resumed script's scopes.
    """
    definitions: Counter[str] = Counter()
    for file in baseline.sources():
        definitions += file.definitions
    gone = [name for name, is_saved in then.items() if is_saved and name not in definitions]
    added = definitions.keys() - then.keys()
    if not gone or not added:
        return None

    # The name of a function is part of the path of each of its variables.
    running_functions = {name.rpartition(":")[2] for name in running}
    new = (added & running_functions) | _names_of_state(added, definitions, baseline)
    if not new:
        return None
    return (
        f"the checkpoint holds {listed(gone)}, which the script no longer has, and nothing for the new "
        f"{listed(sorted(new))}. If you have renamed something, it would start afresh: give it its old name "
        "again. Otherwise set on_change='continue'."
    )


def _names_of_state(names: set[str], definitions: Counter[str], baseline: Baseline) -> set[str]:
    """Those of the names that belong to a variable or an attribute which the loops may change."""
    written = {name for file in baseline.sources() for name in file.written_names}
    found = set()
    for node in (*baseline.roots.values(), *baseline.by_address.values()):
        for name in names & node.entries.keys():
            is_assigned_again = definitions[name] > 1
            if is_assigned_again or name in written or _may_change_itself(node.entries[name]):
                found.add(name)
    return found


def _may_change_itself(entry: object) -> bool:
    """Whether the entry is an object such as a scheduler, whose own methods change it."""
    if type(entry) is not ObjectNode or issubclass(entry.cls, (*objects.CODE, *objects.DATA)):
        return False
    return entry.category in (Category.OBJECT, Category.STATEFUL, Category.GENERATOR)
