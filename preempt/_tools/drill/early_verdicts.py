"""Ends a drill early, with a message that says what went wrong in one start of the command."""

from __future__ import annotations

from preempt._tools.drill.runner import CommandResult
from preempt._tools.drill.trace import of_kind


class EarlyVerdict(Exception):
    """Any check raises this to end the drill. With a `result`, the report shows that start's last output."""

    def __init__(self, verdict: str, message: str, result: CommandResult | None = None) -> None:
        self.verdict = verdict
        self.message = message
        self.result = result


def check_state_was_readable(result: CommandResult) -> None:
    """Raise `EarlyVerdict` if a probe could not read the tracked state."""
    failures = of_kind("blind", result.events)
    if failures:
        message = f"the tracked state could not be read: {failures[0]['error']}"
        raise EarlyVerdict("not_drilled", message, result)


def check_undisturbed_run(result: CommandResult, timeout_s: float) -> None:
    """Raise `EarlyVerdict` unless the command, with no stop, has entered a guard and trained in it."""
    check_state_was_readable(result)
    if result.code is None:
        problem = timeout_message(result, timeout_s)
    elif result.code != 0 and not result.has("limit"):  # A run that the probe has ended does not exit 0.
        problem = _undisturbed_failure_message(result)
    elif not result.has("open"):
        problem = (
            "the command ended without entering a guard. Put the training inside "
            "`with preempt.Guard() as guard:`, or add the PreemptCallback."
        )
    elif not result.has("step"):
        problem = "the script entered a guard, but took no step. Call guard.step() after each optimizer step."
    else:
        return
    raise EarlyVerdict("not_drilled", problem, result)


def _undisturbed_failure_message(result: CommandResult) -> str:
    errors = of_kind("error", result.events)
    if errors:
        return f"the guard refused the script: {errors[0]['message']}"
    return f"the command failed with exit code {result.code}, with nothing disturbing it."


def failure_message(result: CommandResult, when: str) -> str:
    """Say that the command has failed at the time `when`. If the guard has raised an error, quote it."""
    errors = of_kind("error", result.events)
    if errors:
        return f"the guard refused the script {when}: {errors[0]['message']}"
    return f"the command failed with exit code {result.code} {when}."


def timeout_message(result: CommandResult, timeout_s: float) -> str:
    """Say how far the command had come when it fell silent."""
    steps = of_kind("step", result.events)
    span = f"{timeout_s:g} s"
    if result.has("fired") or result.has("limit"):
        problem = f"the command had not ended {span} after it was told to stop"
    elif steps:
        problem = f"no step came for {span} after step {steps[-1]['step']}"
    elif result.events:
        problem = f"the script entered a guard, but called no guard.step() in {span}"
    else:
        problem = f"no guard was entered in {span}"
    return f"{problem}, so it was ended. If it is only slow, raise --timeout."
