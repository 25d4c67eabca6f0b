"""Checks that the script waits for its training, and that it ends with the training's exit code.

A script's exit code is that of its last command. So an `echo` after the training makes a stopped or failed
job look finished to Slurm, which then starts the jobs that depend on it.

We judge only the plain forms. If a script reads the exit code, and later exits with something other than 0,
we assume that it passes the code on.
"""

from __future__ import annotations

import bisect
import re

from preempt._tools.doctor.launch import ShellCommand
from preempt._tools.doctor.plan import JobPlan
from preempt._tools.doctor.reader import ScriptReader
from preempt._tools.doctor.report import Finding, Severity

# These match the shell's options `set -e` and `set -o pipefail`, after their plus or minus sign.
_ERREXIT = r"(\w*e\w*|\w*o errexit)\b"
_PIPEFAIL = r"\w*o pipefail"


class ExitCodeCheck:
    """Judges the launch lines of one script.

    It looks through the script once, since it may have thousands.
    """

    def __init__(self, script: ScriptReader) -> None:
        commands = script.commands
        self._text = script.source.text
        self._commands = commands
        self._offsets = [command.start for command in commands]
        self._stops_or_requeues_itself = script.stops_or_requeues_itself
        self._has_dependent_jobs = "afterok" in self._text
        waits = [command for command in commands if command.words[0] == "wait"]
        self._last_wait = waits[-1] if waits else None
        self._background_count = len(
            {command.place.span for command in commands if command.place.in_background}
        )
        """How many pipelines the script starts in the background."""
        exits = [command for command in commands if command.words[0] == "exit"]
        self._exit_offsets = [command.start for command in exits if command.words != ["exit", "0"]]
        """The offset of each `exit` that may give another code than 0."""
        self._errexit_from = self._offset_from_which_is_on(_ERREXIT)
        self._pipefail_from = self._offset_from_which_is_on(_PIPEFAIL)

    def finding(self, plan: JobPlan) -> Finding | None:
        """Return what is wrong with the exit code of one launch line, if anything is."""
        command = plan.launch.command
        if command.place.in_background:
            return self._finding_in_background(plan)
        if plan.launch.has("exec") or self._passes_code_on(command):
            return None
        if command.place.is_piped:
            return self._code_is_hidden(
                plan, "Put `set -o pipefail` above, and end the launch line with `|| exit`."
            )
        return self._code_is_hidden(plan, "End the launch line with `|| exit`.")

    def _finding_in_background(self, plan: JobPlan) -> Finding | None:
        """Judge a launch line that ends with `&`.

        The script must wait for the training, and the exit code of `wait` must become the script's. We look
        only at the script's last `wait`.
        """
        command = plan.launch.command
        wait = self._last_wait
        message = "Training runs in the background, and the doctor cannot tell whether `wait` waits for it."
        cannot_tell = Finding("warning", "not-followed", message, plan.line)
        if wait is not None and not wait.place.is_certain:
            return cannot_tell

        if wait is None or wait.start < command.start:
            if self._stops_or_requeues_itself:  # Such a script may have its own way to wait.
                return cannot_tell
            message = (
                "Training runs in the background and nothing waits for it, so the script ends too early, and "
                "Slurm kills the training and calls the job COMPLETED. Put `wait` at the end of the script."
            )
            return Finding("error", "no-wait", message, plan.line)

        if wait.words == ["wait"]:
            return self._code_is_hidden(
                plan, "A plain `wait` always gives 0, so wait for each process by its id."
            )
        # In `wait $PID`, the id can only be the training's if nothing else runs in the background.
        is_alone_in_background = self._background_count == 1 and command.place.is_certain
        if not is_alone_in_background or not wait.words[1].startswith("$"):
            return cannot_tell
        if self._passes_code_on(wait):
            return None
        return self._code_is_hidden(plan, "Put `|| exit` after `wait`.")

    def _passes_code_on(self, command: ShellCommand) -> bool:
        """Return whether a failure of this command makes the whole script fail."""
        place = command.place
        # A pipeline's exit code is that of its last command, unless pipefail is on.
        is_hidden_by_pipe = place.is_piped and command.start < self._pipefail_from
        # `set -e` does not act on a command whose exit code is tested, as by `if` or `&&`.
        errexit_ends_script = command.start >= self._errexit_from and not place.tested_until
        failure_ends_script = place.is_last or errexit_ends_script
        if failure_ends_script and not is_hidden_by_pipe:
            return True

        # Otherwise the script needs a later `exit`, and something must carry the code there.
        end = place.span[1]
        next_exit = bisect.bisect(self._exit_offsets, end)
        if next_exit == len(self._exit_offsets):
            return False
        following = self._commands[bisect.bisect(self._offsets, end)]
        up_to_next_command = self._text[end : following.start] + " ".join(following.words)
        if "PIPESTATUS" in up_to_next_command:
            return True
        if is_hidden_by_pipe:
            return False
        if "$?" in up_to_next_command or following.words == ["exit"]:
            return True
        return self._exit_offsets[next_exit] < place.tested_until  # This is a form such as `train || exit 1`.

    def _offset_from_which_is_on(self, option: str) -> int:
        """Return the offset from which a shell option surely stays on, or else the script's length."""
        never = len(self._text)
        offset = never
        if re.match(rf"#!.* -{option}", self._text):  # The first line may set it, as in `#!/bin/bash -e`.
            offset = 0
        for command in self._commands:
            if command.words[0] != "set":
                continue
            written = " ".join(command.words)
            if re.search(rf" \+{option}", written):
                offset = never
            elif re.search(rf" -{option}", written) and command.place.is_certain:
                offset = min(offset, command.start)
        return offset

    def _code_is_hidden(self, plan: JobPlan, advice: str) -> Finding:
        """Return the finding for a script that exits with 0 whatever its training does."""
        message = (
            "If training fails or is stopped, the script still exits 0, because a later command's exit "
            "code takes its place. Slurm then calls the unfinished job COMPLETED, and starts the jobs that "
            f"depend on it. {advice}"
        )
        # In a job that requeues itself, only a real failure is hidden. Any other job would look finished
        # after each preemption too.
        severity: Severity = "warning"
        if plan.requeues_itself and not self._has_dependent_jobs:
            severity = "note"
        return Finding(severity, "exit-code-hidden", message, plan.line)
