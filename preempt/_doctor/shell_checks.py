"""Checks the lines around the launch line: redirections that empty a log, `wait`, and the exit code."""

from __future__ import annotations

import re
from collections.abc import Iterator

from preempt._doctor.forecast import EVENTS, Forecast, successors
from preempt._doctor.job_model import ModelJob
from preempt._doctor.own_handling import Changes, Foresee
from preempt._doctor.plan import NEW_EACH_TIME, JobPlan
from preempt._doctor.report import Finding, Severity, TextChange
from preempt._doctor.shell import Command

_NON_BLOCKING = ("echo", "printf", "date", "cd", "exit", "disown", "jobs", "true", ":", "for", "trap")


def check(forecast: Forecast, foresee: Foresee, commands: list[Command]) -> Iterator[Finding]:
    plan = forecast.plan
    rest = commands[commands.index(plan.launch.command) :]
    length = next((at + 1 for at, one in enumerate(rest) if one.then not in ("|", "|&")), len(rest))
    yield from _emptied_files(plan, commands, rest[:length])
    if not forecast.endings["scancel"]:
        yield from _no_wait(plan, rest[length - 1 :])
    if _hides_failure(forecast):
        message = (
            "If training fails or is stopped, the script still exits 0, because a later command's exit code "
            "takes its place. Slurm then calls the unfinished job COMPLETED, and starts what depends on it. "
            "To also skip the later lines, end the launch line with `|| exit`."
        )
        changes = next((some for some in _ways_to_keep_the_code(plan) if _mends(forecast, foresee(some))), ())
        severity: Severity = "warning" if _acts_on_the_wrong_code(forecast) else "note"
        yield Finding(severity, "exit-code-hidden", message, plan.line, changes)


def _acts_on_the_wrong_code(forecast: Forecast) -> bool:
    """Whether a stop too would look like a success, or a job that waits for a success would start."""
    stops = [job for event in EVENTS for job in forecast.endings.get(event, [])]
    return "afterok" in forecast.plan.source.text or any(map(_looks_complete, stops))


def _looks_complete(job: ModelJob) -> bool:
    return job.status == "ended" and job.script_code == 0 and not successors(job)


def _hides_failure(forecast: Forecast) -> bool:
    return any(map(_looks_complete, forecast.endings["failure"]))


def _mends(before: Forecast, after: Forecast) -> bool:
    def returns(forecast: Forecast) -> dict[str, set[int]]:
        return {
            event: {forecast.returns(event, job) for job in jobs} for event, jobs in forecast.endings.items()
        }

    still_succeeds = all(job.script_code == 0 for job in after.endings["finish"])
    return still_succeeds and not _hides_failure(after) and returns(before) == returns(after)


def _ways_to_keep_the_code(plan: JobPlan) -> Iterator[Changes]:
    """Each lets all later lines run, since they may copy results or submit the next job."""
    path, text = plan.tree.path_to(plan.launch.command), plan.source.text
    top = plan.tree.children
    later = [
        node.statement for part in top[top.index(path[1]) + 1 :] for node in part.walk() if node.statement
    ]
    kinds = [node.kind for node in path[1:]]
    if not plan.is_only_launch or kinds not in (["simple"], ["pipe", "simple"], ["background", "simple"]):
        return
    changes: list[TextChange] = []
    code = "${PIPESTATUS[0]}" if kinds[0] == "pipe" else "$?"
    end = max(node.statement.end for node in path[1].walk() if node.statement)
    if kinds[0] == "background":
        if not later or later[0].words[0].text != "wait":
            return
        end = (wait := later.pop(0)).end
        if len(wait.words) == 1 and sum(node.kind == "background" for node in plan.tree.walk()) == 1:
            changes.append(TextChange.insert(end, " $!", rank=4))
    elif kinds[0] == "pipe" and "bash" not in text.partition("\n")[0]:
        return
    if not later:
        yield (*changes, *[TextChange.insert(end, f"; exit {code}")] * (kinds[0] == "pipe"))
        return
    following = text[later[0].words[0].start : later[0].end]
    if "PIPESTATUS" not in following:
        changes.append(
            TextChange.insert(end, f"; train_code={code}" + "; (exit $train_code)" * ("$?" in following))
        )
        if [word.text for word in later[-1].words] in (["exit"], ["exit", "0"]):
            yield (*changes, TextChange.replace(later[-1].words[0].start, later[-1].end, "exit $train_code"))
        may_fail = later[-1].words[0].text not in (*_NON_BLOCKING, "wait")  # That must still show.
        yield (*changes, TextChange.line(len(text), "[ $? -eq 0 ] && " * may_fail + "exit $train_code"))


def _no_wait(plan: JobPlan, rest: list[Command]) -> Iterator[Finding]:
    """`rest` begins with the launch line's last command. A later command that may block counts as a wait."""
    if rest[0].then == "&" and all(one.then == "&" or one.words[0].text in _NON_BLOCKING for one in rest):
        end = next((one.words[0].start for one in rest if one.words[0].text == "exit"), None)
        at = len(plan.source.text) if end is None else plan.source.line_start(end)
        message = (
            "Training runs in the background and nothing waits for it, so the script ends at once, and "
            "Slurm kills the training and calls the job COMPLETED."
        )
        is_alone = (
            plan.tree.path_to(plan.launch.command)[1].kind == "background"
            and all(one.then != "&" for one in rest[1:])
            and plan.is_only_launch
        )
        yield Finding(
            "error", "no-wait", message, plan.line, (TextChange.line(at, "wait" + " $!" * is_alone),)
        )


def _emptied_files(plan: JobPlan, commands: list[Command], pipeline: list[Command]) -> Iterator[Finding]:
    """The files that the shell, rather than Slurm, would empty on a restart."""
    whole_script = [one for one in commands if [word.text for word in one.words] == ["exec"]]
    emptied = []
    for command in [*whole_script, *pipeline]:
        for operator, file in command.redirects:
            if re.fullmatch(r"[12&]?>", operator.text) and not file.text.startswith(">("):
                emptied.append((file.text, TextChange.insert(operator.end, ">")))
        tee, *rest = command.words
        if tee.text == "tee" and rest and not any(re.match(r"-\w*a|--append", word.text) for word in rest):
            emptied.append((rest[-1].text, TextChange.insert(tee.end, " -a")))
    for name, change in emptied:
        if not name.startswith("/dev/") and not NEW_EACH_TIME.search(name):
            line = plan.source.line(change.start)
            yield Finding("error", "logs-truncated", f"Each restart empties {name}.", line, (change,))
