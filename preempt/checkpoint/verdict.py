"""One outcome on all ranks, whichever of them failed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from preempt._peers import Peers
from preempt.errors import CheckpointError


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"


def agree(
    peers: Peers,
    topic: str,
    context: str,
    work: Callable[[], Any] = lambda: None,
    judge: Callable[[list[Any]], Any] = lambda _: None,
    undo: Callable[[], None] = lambda: None,
) -> Any:
    """Collective: every rank does `work`, and rank 0 calls `judge` on their results; all return its result.

    If either raises anywhere, rank 0 calls `undo`, and all ranks raise the same `CheckpointError`, which
    starts with `context`. It has the original as its cause on the rank that failed.
    """
    cause: Exception | None = None
    try:
        report = {"value": work()}
    except Exception as error:
        cause, report = error, {"error": describe(error)}

    def combine(reports: list[dict[str, Any]]) -> dict[str, Any]:
        nonlocal cause
        if failed := [rank for rank, report in enumerate(reports) if "error" in report]:
            problem = reports[failed[0]]["error"]
            if len(failed) < len(reports) or any(report["error"] != problem for report in reports):
                others = f" (and {len(failed) - 1} more)" if failed[1:] else ""
                problem = f"on rank {failed[0]}{others}, {problem}"
        else:
            try:
                return {"value": judge([report["value"] for report in reports])}
            except Exception as error:
                cause, problem = error, describe(error)
        undo()
        return {"error": problem}

    verdict = peers.gather_and_broadcast(f"checkpoint/{topic}", report, combine)
    if "error" in verdict:
        raise CheckpointError(f"{context}: {verdict['error']}") from cause
    return verdict["value"]
