"""How the ranks of a job exchange small values, whatever carries them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol


class Peers(Protocol):
    """The ranks of one job."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def any_thread(self) -> bool:
        """Whether `gather_and_broadcast` may run on another thread while training goes on."""

    def gather_and_broadcast(self, topic: str, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """Collective: rank 0 calls `combine` on all ranks' values, in rank order; all return its result.

        Values and the result travel as JSON. Every rank calls this with the same topics in the same
        order, one call at a time. `combine` reports errors in its result: if it raised, the other ranks
        would be left waiting. If the job fails meanwhile, this raises something that is no `Exception`.
        """
