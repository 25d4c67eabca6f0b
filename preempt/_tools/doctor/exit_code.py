"""Checks that the script waits for its training, and that it ends with the training's exit code.

Only the plain forms are judged. A script that reads the code, and later exits with something other than 0, is
taken to pass the code on.
"""

from __future__ import annotations

import bisect
import re

from preempt._tools.doctor.launch import Command
from preempt._tools.doctor.plan import JobPlan
from preempt._tools.doctor.reader import ScriptReader
from preempt._tools.doctor.report import Finding, Severity


class ExitCodeCheck:
    def __init__(self, script: ScriptReader) -> None:
        self._text, self._commands = script.source.text, script.commands
        self._has_own_handling, self._has_dependants = script.has_own_handling, "afterok" in self._text
        self._starts = [command.start for command in script.commands]
        waits = [one for one in script.commands if one.words[0] == "wait"]
        self._last_wait = waits[-1] if waits else None
        self._in_background = len({one.place.span for one in script.commands if one.place.in_background})
        self._exits = [
            one.start for one in script.commands if one.words[0] == "exit" and one.words[1:] != ["0"]
        ]
        self._errexit_from = self._turned_on_at(r"(\w*e\w*|\w*o errexit)\b")
        self._pipefail_from = self._turned_on_at(r"\w*o pipefail")

    def _turned_on_at(self, flag: str) -> int:
        """The offset from which an option of `set` is surely on, until the end of the script."""
        at = 0 if re.match(rf"#!.* -{flag}", self._text) else len(self._text)
        for command in (one for one in self._commands if one.words[0] == "set"):
            if re.search(rf" \+{flag}", " ".join(command.words)):
                at = len(self._text)
            elif re.search(rf" -{flag}", " ".join(command.words)) and command.place.is_certain:
                at = min(at, command.start)
        return at

    def finding(self, plan: JobPlan) -> Finding | None:
        command, wait = plan.launch.command, self._last_wait
        if not command.place.in_background:
            is_kept = plan.launch.has("exec") or self._keeps_its_code(command)
            fix = "Put `set -o pipefail` above, and end" if command.place.is_piped else "End"
            return None if is_kept else self._hidden(plan, f"{fix} the launch line with `|| exit`.")
        nothing_waits = not wait or (wait.start < command.start and wait.place.is_certain)
        if nothing_waits and not self._has_own_handling:
            message = (
                "Training runs in the background and nothing waits for it, so the script ends too early, and "
                "Slurm kills the training and calls the job COMPLETED. Put `wait` at the end of the script."
            )
            return Finding("error", "no-wait", message, plan.line)
        if wait and wait.place.is_certain and not nothing_waits:
            if wait.words == ["wait"]:
                return self._hidden(
                    plan, "A plain `wait` always gives 0, so wait for each process by its id."
                )
            is_the_only_one = self._in_background == 1 and command.place.is_certain
            if is_the_only_one and wait.words[1].startswith("$"):
                return (
                    None if self._keeps_its_code(wait) else self._hidden(plan, "Put `|| exit` after `wait`.")
                )
        message = "Training runs in the background, and the doctor cannot tell whether `wait` waits for it."
        return Finding("warning", "not-followed", message, plan.line)

    def _keeps_its_code(self, command: Command) -> bool:
        place, end = command.place, command.place.span[1]
        pipe_hides_it = place.is_piped and command.start < self._pipefail_from
        failure_ends_the_script = command.start >= self._errexit_from and not place.tested_until
        if not pipe_hides_it and (place.is_last or failure_ends_the_script):
            return True
        exit_at = bisect.bisect(self._exits, end)
        if exit_at == len(self._exits):
            return False
        following = self._commands[bisect.bisect(self._starts, end)]
        up_to_next_command = self._text[end : following.start] + " ".join(following.words)
        if "PIPESTATUS" in up_to_next_command or pipe_hides_it:
            return "PIPESTATUS" in up_to_next_command
        exits_on_failure = self._exits[exit_at] < place.tested_until
        return "$?" in up_to_next_command or following.words == ["exit"] or exits_on_failure

    def _hidden(self, plan: JobPlan, fix: str) -> Finding:
        message = (
            "If training fails or is stopped, the script still exits 0, because a later command's exit "
            "code takes its place. Slurm then calls the unfinished job COMPLETED, and starts the jobs that "
            f"depend on it. {fix}"
        )
        # A job that is not requeued would look finished after each preemption too.
        severity: Severity = "note" if plan.requeues_itself and not self._has_dependants else "warning"
        return Finding(severity, "exit-code-hidden", message, plan.line)
