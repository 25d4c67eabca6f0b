"""Tells whether an iterator that the script calls `next()` on would begin again after a stop.

We can neither read nor set the position of an iterator. That does no harm if its items come from
`guard.batches`, which keeps its own position, or if it makes each item from nothing. Python has no public way
to ask an iterator what it reads from, so we ask the garbage collector what it refers to.
"""

from __future__ import annotations

import gc
import itertools
import types
from typing import Any

from preempt._script.introspection import frames, objects, syntax
from preempt._script.introspection.objects import Category, is_a

_MOST_LINKS = 64
_SHORT_TUPLE = 8
_PASS_ITEMS_ON = (types.FrameType, tuple, zip, map, filter)
"""These only lead to other iterators, and have no position themselves."""


def has_own_position(iterator: Any) -> bool:
    """Whether the iterator has a position that a stop would lose."""
    has_position = False
    links = [iterator]
    for link in itertools.islice(links, _MOST_LINKS):  # The list grows as we go.
        if is_a(link, itertools.cycle):  # It keeps the items that it has seen, and repeats only those.
            return True
        if _is_ours(link):
            return False
        if _counts(link):
            has_position = True
        links += [part for part in gc.get_referents(link) if _may_supply_items(part)]
    return has_position


def _is_ours(link: Any) -> bool:
    """Whether it is a generator or an object of `preempt`, which means that `guard.batches` is behind it."""
    if not is_a(link, types.GeneratorType):
        return str(type(link).__module__).startswith("preempt.")
    frame = link.gi_frame
    return frame is not None and frames.package_name(frame.f_globals) == "preempt"


def _counts(link: Any) -> bool:
    """Whether this one link has a position. A generator has one if its source counts something up."""
    if not is_a(link, types.GeneratorType):
        return not is_a(link, _PASS_ITEMS_ON)
    frame = link.gi_frame
    return frame is not None and syntax.function_of(frame).counts_something


def _may_supply_items(part: Any) -> bool:
    """Whether something that an iterator refers to may be the source of its items, or lead to that source."""
    if str(type(part).__module__).startswith("preempt._data."):
        return True
    if is_a(part, types.FrameType):  # In Python 3.10, a generator holds its variables through its frame.
        return True
    if type(part) is tuple and len(part) < _SHORT_TUPLE:  # `zip` and `map` keep their inputs in a tuple.
        return True
    return objects.category_of(part) is Category.ITERATOR
