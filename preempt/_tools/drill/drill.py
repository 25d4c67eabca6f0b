"""Runs the drill from start to verdict.

The command first runs undisturbed, which gives the reference. It then runs with the planned stops. If all
steps of the two runs are equal, the verdict is "exact".

If a step differs after a stop, we cannot tell yet whether the stop is to blame. So the command runs
undisturbed once more. If that run differs too, the script is not repeatable at all, and otherwise it resumes
badly. The third run also shows which variables differ anyway, as timers do.

Any check may end the drill before that by raising `EarlyVerdict`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from preempt._tools.drill import coverage, diagnose
from preempt._tools.drill.compare import Mismatch, ReferenceRun, TracedAttempt
from preempt._tools.drill.coverage import TrainingCoverage
from preempt._tools.drill.disturbed_run import DisturbedRun
from preempt._tools.drill.early_verdicts import EarlyVerdict, check_undisturbed_run
from preempt._tools.drill.instructions import PlannedStop, ProbeInstructions
from preempt._tools.drill.report import Difference, DrillReport
from preempt._tools.drill.runner import (
    CommandResult,
    CommandRunner,
    EventCallback,
    last_output,
    scratch_folder,
)
from preempt._tools.drill.trace import Event, Part, of_kind
from preempt.config import Config
from preempt.errors import ConfigError

# These are the names of the two runs with no stops, and of their folders.
UNDISTURBED = "undisturbed"
REPEATED = "repeated"
MIN_STEPS = 3
"""A drill needs a step for the signal, one on which the ranks may agree, and one to compare afterwards."""

# The report names the likeliest cause first. Wrong samples or a lost object make the tracked state wrong too,
# so that comes last. The kinds that are not listed, which are the untracked objects, have the rank 1.
_REPORT_ORDER_OF_KINDS = {"batches": 0, "variable": 2, "state": 3}
_MAX_KEYS_IN_NOTE = 8
_FAILED_WRITE = re.compile(
    "permission denied|read-?only|cross-device|value too large|not permitted|resource busy|cannot be opened|"
    "unable to open|input/output error",
    re.IGNORECASE,
)
"""Matches the ways in which the C library, torch and SQLite say that a write was refused."""


@dataclasses.dataclass(frozen=True)
class DrillOptions:
    """The options of `preempt drill`. The command's help explains them."""

    steps: int | None = None
    """With None, the module `coverage` decides how far the runs go."""
    stops: int = 3
    seed: int = 0
    timeout_s: float = 180.0
    ignore: Sequence[str] = ()
    scratch: Path | None = None
    keep: bool = False
    protects_files: bool = True
    place_stops: Callable[[Mapping[str, TrainingCoverage], int, int], tuple[PlannedStop, ...]] = (
        coverage.place_stops
    )
    """The function that plans the stops, from the trainings, `stops` and `seed`. The demo has its own."""


def drill(
    command: Sequence[str],
    options: DrillOptions,
    on_event: EventCallback,
    env: Mapping[str, str] = os.environ,
) -> DrillReport:
    """Drill the command, and return the report. Raise `PreemptError` for bad input."""
    _check_command(command)
    Config()  # A bad PREEMPT_ variable raises its error here. Later it would look like the script's failure.
    with scratch_folder(options.scratch, keep=options.keep) as scratch:
        report = DrillReport(seed=options.seed, scratch=scratch if options.keep else None)
        runner = CommandRunner(
            command, scratch, options.timeout_s, on_event, env, protects_files=options.protects_files
        )
        try:
            with contextlib.closing(runner):
                _Drill(runner, options, report).run()
        except EarlyVerdict as early:
            _report_early_verdict(report, early, runner.protection.advice)
    return report


def _check_command(command: Sequence[str]) -> None:
    """Raise `ConfigError` unless the command begins with a program that can be run."""
    if not command:
        raise ConfigError(
            "there is nothing to drill. Give a command, as in: preempt drill -- python train.py"
        )
    program = command[0]
    if shutil.which(program) is None:
        hint = f"Try: python {program}" if program.endswith(".py") else "Check its name and PATH."
        raise ConfigError(f"{program!r} is not a program that can be run. {hint}")


def _report_early_verdict(report: DrillReport, early: EarlyVerdict, protection_advice: str | None) -> None:
    """Put an early verdict into the report, with the command's last output if that explains it."""
    report.verdict = early.verdict
    report.message = early.message
    if early.result is None:
        return
    report.output = last_output(early.result.log)
    # The command may have failed only because the protection of the user's files has refused a write.
    if protection_advice and _FAILED_WRITE.search(report.output):
        report.notes.append(protection_advice)


class _Drill:
    """The runs of one drill. `run` writes the verdict to the report, or raises `EarlyVerdict`."""

    _reference: ReferenceRun
    """The first undisturbed run. It is set as soon as that has ended."""

    def __init__(self, runner: CommandRunner, options: DrillOptions, report: DrillReport) -> None:
        self._runner = runner
        self._options = options
        self._report = report

    def run(self) -> None:
        """Make the two or three runs, and compare them."""
        options = self._options
        steps = options.steps or coverage.DEFAULT_MIN_STEPS
        first = self._run_undisturbed(UNDISTURBED, ProbeInstructions(steps, may_go_on=options.steps is None))
        reference = ReferenceRun(first.events, options.ignore)
        self._reference = reference
        self._describe_reference(of_kind("step", first.events))

        limits = self._step_limits()
        instructions = ProbeInstructions(steps, limits, self._plan_stops())
        disturbed = DisturbedRun(self._runner, instructions, reference, self._report)
        mismatch = disturbed.run(first.code)
        attempts = disturbed.attempts
        self._note_what_was_not_reached()

        # Until its first stop, the disturbed run is a second undisturbed run.
        before_first_stop = list(itertools.takewhile(lambda attempt: attempt.number == 0, attempts))
        reference.exclude_unrepeatable_variables(before_first_stop)
        if mismatch is not None and mismatch.attempt in before_first_stop:
            self._report_not_repeatable(mismatch)
        elif reference.first_mismatch(attempts, with_variables=True) is None:
            self._report_no_difference(attempts)
        else:
            self._compare_with_repeat(attempts, ProbeInstructions(steps, limits))

    def _run_undisturbed(self, run_name: str, instructions: ProbeInstructions) -> CommandResult:
        """Run the command once with no stop. Raise `EarlyVerdict` if it does not train."""
        result = next(self._runner.starts(run_name, instructions))
        check_undisturbed_run(result, self._runner.timeout_s)
        return result

    def _describe_reference(self, rows: list[Event]) -> None:
        """Fill in what the report says about the undisturbed run. `rows` are its steps."""
        report = self._report
        trainings = self._reference.trainings.values()
        first_steps = self._reference.first_steps.values()
        report.steps = sum(training.steps for training in trainings)
        report.ranks = max(training.ranks for training in trainings)
        report.compared = self._names_of_compared_objects(rows)
        report.longest_step_s = max((row["seconds"] or 0.0 for row in rows), default=None)
        report.configured_lead_s = min(first["lead_s"] for first in first_steps)
        if not report.compared:
            raise EarlyVerdict(
                "not_drilled", "there is no state to compare. Give the model and optimizer to guard.resume()."
            )
        other_modes = {first["mode"] for first in first_steps} - {"managed"}
        for mode in other_modes:
            report.notes.append(
                f"With mode={mode} the guard does not handle the signals, so the drill has called "
                "request_stop() instead. The code that does handle them has not been tested."
            )

    def _names_of_compared_objects(self, rows: list[Event]) -> list[str]:
        """Return the names for the report, each once, in the order in which they first appear."""
        names = []
        for row in rows:
            for part in row["parts"]:
                if self._is_worth_naming(part):
                    names.append("sample order" if part["kind"] == "batches" else part["name"])
        return list(dict.fromkeys(names))

    def _is_worth_naming(self, part: Part) -> bool:
        """Return whether the report lists this part.

        It leaves out constants, such as the script's options.
        """
        if part["role"] == "hint" or not part["values"]:
            return False
        if part["kind"] == "variable":
            return not self._reference.changing_keys.isdisjoint(part["values"])
        return True

    def _plan_stops(self) -> tuple[PlannedStop, ...]:
        """Return the stops for the disturbed run. Raise `EarlyVerdict` if the script is too short for one."""
        options = self._options
        stops = options.place_stops(self._reference.trainings, options.stops, options.seed)
        if not stops:
            raise EarlyVerdict(
                "not_drilled",
                f"the script took only {self._report.steps} step(s), and a drill needs {MIN_STEPS} in one "
                "guard.",
            )
        return stops

    def _step_limits(self) -> dict[str, int]:
        """Return the step at which the later runs end each training."""
        limits = {}
        for name, training in self._reference.trainings.items():
            limits[name] = training.steps
            if training.is_finished:
                limits[name] += 1  # This shows whether a resumed training goes on when it should end.
        return limits

    def _note_what_was_not_reached(self) -> None:
        """Add to the report what these runs and stops could not test."""
        resumed_at: dict[str, list[int]] = {}
        for stop in self._report.stops:
            if stop.resumed_at is not None:
                resumed_at.setdefault(stop.training, []).append(stop.resumed_at)
        self._report.not_reached = coverage.not_reached(self._reference.trainings, resumed_at)

    def _compare_with_repeat(self, attempts: list[TracedAttempt], instructions: ProbeInstructions) -> None:
        """Something differs after a stop. Run undisturbed again, to see whether the stop is to blame."""
        reference = self._reference
        repeated = reference.attempts(self._run_undisturbed(REPEATED, instructions).events)
        reference.exclude_unrepeatable_variables(repeated)
        mismatch_without_stops = reference.first_mismatch(repeated)
        if mismatch_without_stops is not None:
            self._report_not_repeatable(mismatch_without_stops)
            return
        mismatch = reference.first_mismatch(attempts, with_variables=True)
        if mismatch is None:  # Only variables had differed, and they differ with no stop too.
            self._report_no_difference(attempts)
            return
        self._report_difference(mismatch, "resumes_badly", "the resumed run differs from the undisturbed one")
        self._report.cause = diagnose.why_resume_differs(reference, mismatch)

    def _report_not_repeatable(self, mismatch: Mismatch) -> None:
        self._report_difference(mismatch, "not_repeatable", "two runs differ with no stop at all")
        self._report.cause = diagnose.why_not_repeatable(self._reference, mismatch)

    def _report_difference(self, mismatch: Mismatch, verdict: str, summary: str) -> None:
        """Set the verdict, with a message that begins with `summary` and says where the runs differ."""
        row = mismatch.row
        when = "at its end, after" if row["event"] == "final" else "from"
        message = f"{summary} {when} step {row['step']}"
        if len(self._reference.trainings) > 1:
            message += f" of {row['training']}"
        if row["size"] > 1:
            message += f" on rank {row['rank']}"
        self._report.verdict = verdict
        self._report.message = f"{message}."
        self._report.difference = _difference_of(mismatch)

    def _report_no_difference(self, attempts: list[TracedAttempt]) -> None:
        """Call the drill exact, unless its runs could not have shown a difference."""
        report = self._report
        reference = self._reference
        report.notes += diagnose.notes_on_unsaved_objects(reference, attempts)
        not_compared = sorted(reference.unrepeatable_keys & reference.changing_keys)
        if not_compared:
            keys = ", ".join(not_compared[:_MAX_KEYS_IN_NOTE])
            report.notes.append(f"These differ between runs with no stop, so they were not compared: {keys}.")
        if not self._has_learned_after_a_stop(attempts):
            has_learned_at_all = any(training.last_change for training in reference.trainings.values())
            when = "after a stop" if has_learned_at_all else f"in {report.steps} steps"
            raise EarlyVerdict(
                "not_drilled",
                f"no weight changed {when}, so a lost state could not have shown. Set --steps to a number "
                "beyond the step at which learning starts.",
            )
        report.verdict = "exact"
        report.message = f"all {report.steps} steps equal the undisturbed run, bit for bit."

    def _has_learned_after_a_stop(self, attempts: list[TracedAttempt]) -> bool:
        """Return whether some resumed attempt has come to a step that changes the weights."""
        for attempt in attempts:
            last_change = self._reference.trainings[attempt.training].last_change or 0
            if attempt.number > 0 and last_change > attempt.resumed_at:
                return True
        return False


def _difference_of(mismatch: Mismatch) -> Difference:
    """Return the mismatch in the report's form, with the likeliest cause as its first key."""
    row = mismatch.row
    place = row["training"], row["step"], row["rank"]
    if not mismatch.changes:  # The run has taken one step more than the undisturbed run.
        return Difference(*place, "steps", ["steps"], expected=str(row["step"] - 1), found=str(row["step"]))
    changes = sorted(mismatch.changes, key=lambda change: _REPORT_ORDER_OF_KINDS.get(change.part["kind"], 1))
    first = changes[0]
    return Difference(*place, first.key, [change.key for change in changes], first.expected, first.found)
