"""The interface through which the ranks of a job exchange small values.

`_ranks/peers.py` implements it. It is defined here so that the checkpoint code can use it, without knowing
whether the values travel through collectives or through the store.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol


class Peers(Protocol):
    """The ranks of one job, as one of them sees them."""

    @property
    def rank(self) -> int:
        """The number of this rank."""

    @property
    def size(self) -> int:
        """The number of ranks."""

    @property
    def any_thread(self) -> bool:
        """Whether `gather_and_broadcast` may run on another thread while training goes on."""

    def gather_and_broadcast(self, topic: str, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """Gather each rank's `value`, combine the values on rank 0, and return the result on all ranks.

        This is a collective. Every rank calls it with the same topics in the same order, one call at a time.
        The values and the result travel as JSON.

        `combine` gets the values in rank order. It must report errors in its result: if it raised, the other
        ranks would be left waiting.

        If the job fails during the wait, this raises a `BaseException` that `except Exception` does not
        catch.
        """
