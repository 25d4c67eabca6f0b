"""Marks that users put on tracked objects."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class PerRank:
    obj: object


def per_rank(obj: object) -> PerRank:
    """Mark a tracked object whose state differs between ranks: `guard.resume(head=per_rank(head))`.

    Each rank saves its own state and gets it back. When the job returns with another world size, rank `r`
    gets the state of rank `r % old_size`. Go on using the object itself; the mark is only for `resume`.
    """
    return obj if isinstance(obj, PerRank) else PerRank(obj)
