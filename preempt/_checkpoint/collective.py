"""Runs one stage of a save or a load on all ranks, so that all of them succeed or all of them fail.

A rank that raised by itself would leave the others waiting. So errors travel as values to rank 0, which
sends one outcome back.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from preempt._base.peers import Peers
from preempt._base.storage_errors import StorageError, may_pass
from preempt.errors import CheckpointError


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"


def run_together(
    peers: Peers,
    topic: str,
    context: str,
    work: Callable[[], Any] = lambda: None,
    on_rank_0: Callable[[list[Any]], Any] = lambda _: None,
    undo: Callable[[], None] = lambda: None,
) -> Any:
    """Collective: every rank does `work`, then `on_rank_0` gets their results. All return its result.

    If either raises anywhere, rank 0 calls `undo`, and all ranks raise the same `CheckpointError`, which
    starts with `context`. It has the original as its cause on the rank that failed, and is a `StorageError`
    if all the faults may pass.
    """
    cause: Exception | None = None
    try:
        report = {"value": work()}
    except Exception as error:
        cause, report = error, {"error": describe(error), "may_pass": may_pass(error)}

    def combine(reports: list[dict[str, Any]]) -> dict[str, Any]:
        nonlocal cause
        if failed := [rank for rank, report in enumerate(reports) if "error" in report]:
            problem, passing = reports[failed[0]]["error"], all(reports[n]["may_pass"] for n in failed)
            if len(failed) < len(reports) or any(report["error"] != problem for report in reports):
                others = f" (and {len(failed) - 1} more)" if failed[1:] else ""
                problem = f"on rank {failed[0]}{others}, {problem}"
        else:
            try:
                return {"value": on_rank_0([report["value"] for report in reports])}
            except Exception as error:
                cause, problem, passing = error, describe(error), may_pass(error)
        undo()
        return {"error": problem, "may_pass": passing}

    outcome = peers.gather_and_broadcast(f"checkpoint/{topic}", report, combine)
    if "error" in outcome:
        kind = StorageError if outcome["may_pass"] else CheckpointError
        raise kind(f"{context}: {outcome['error']}") from cause
    return outcome["value"]
