"""Runs one stage of a save or a load on all ranks, so that all of them succeed or all of them fail.

If one rank raised an error by itself, the others would wait for it forever. So each rank catches its error
and sends it to rank 0 as a value. Rank 0 sends one outcome back, and all ranks return it or raise it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from preempt._base.peers import Peers
from preempt._base.storage_errors import StorageError, is_temporary_fault
from preempt.errors import CheckpointError

_Message = dict[str, Any]
"""What the ranks exchange as JSON: either `value`, or `error` and `is_temporary_fault`."""


def describe(error: BaseException) -> str:
    """Return an error as text. The type's name is left out for our own errors, which explain themselves."""
    if isinstance(error, CheckpointError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def run_together(
    peers: Peers,
    topic: str,
    context: str,
    work: Callable[[], Any] = lambda: None,
    on_rank_0: Callable[[list[Any]], Any] = lambda _: None,
    undo: Callable[[], None] = lambda: None,
) -> Any:
    """Run `work` on every rank and then `on_rank_0` on rank 0, and return the latter's result on all ranks.

    This is a collective: every rank calls it with the same topics in the same order. All results must be
    values that JSON can hold.

    Args:
        peers: The ranks of the job.
        topic: The name of the stage.
        context: The start of the error's message, such as "could not save step-3".
        work: What each rank does.
        on_rank_0: Gets the results of `work`, in the order of the ranks.
        undo: Rank 0 calls this if `work` or `on_rank_0` has raised on any rank.

    Raises:
        CheckpointError: With the same message on all ranks. On a rank that failed, its cause is the original
            error. It is a `StorageError` if all failures were temporary faults of the file system.
    """
    own_error: Exception | None = None
    try:
        report = {"value": work()}
    except Exception as error:
        own_error = error
        report = _error_message(error)

    def combine(reports: list[_Message]) -> _Message:
        """On rank 0: return the outcome for all ranks. This must not raise, or they would wait forever."""
        nonlocal own_error
        if any("error" in each for each in reports):
            failure = _combine_errors(reports)
        else:
            try:
                return {"value": on_rank_0([each["value"] for each in reports])}
            except Exception as error:
                own_error = error
                failure = _error_message(error)
        undo()
        return failure

    outcome = peers.gather_and_broadcast(f"checkpoint/{topic}", report, combine)
    if "error" in outcome:
        error_class = StorageError if outcome["is_temporary_fault"] else CheckpointError
        raise error_class(f"{context}: {outcome['error']}") from own_error
    return outcome["value"]


def _error_message(error: Exception) -> _Message:
    return {"error": describe(error), "is_temporary_fault": is_temporary_fault(error)}


def _combine_errors(reports: list[_Message]) -> _Message:
    """Return the error of the first rank that failed. It names that rank, unless all ranks failed alike."""
    failed_ranks = [rank for rank, report in enumerate(reports) if "error" in report]
    first_rank = failed_ranks[0]
    problem = reports[first_rank]["error"]
    all_failed_alike = all(report.get("error") == problem for report in reports)
    if not all_failed_alike:
        others = f" (and {len(failed_ranks) - 1} more)" if len(failed_ranks) > 1 else ""
        problem = f"on rank {first_rank}{others}, {problem}"
    return {
        "error": problem,
        "is_temporary_fault": all(reports[rank]["is_temporary_fault"] for rank in failed_ranks),
    }
