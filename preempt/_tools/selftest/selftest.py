"""Runs the selftest from start to report, on Slurm or on this machine."""

from __future__ import annotations

import os
import platform
import shlex
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path

import psutil

from preempt._base import storage_errors
from preempt._job.slurm.client import cluster_settings
from preempt._tools.demo.demo import clean_environment
from preempt._tools.drill.instructions import PlannedStop
from preempt._tools.drill.runner import CommandResult, CommandRunner, last_output
from preempt._tools.drill.trace import Event, TraceReader, of_kind
from preempt._tools.selftest import checks, plan
from preempt._tools.selftest.checks import SelftestRun
from preempt._tools.selftest.jobs import GONE, SelftestJobs, SubmittedJob
from preempt._tools.selftest.plan import CANCEL, STOPS
from preempt._tools.selftest.report import Check, SelftestReport
from preempt._tools.selftest.sbatch_options import SbatchChoice
from preempt._tools.selftest.training import STEPS

StatusCallback = Callable[[str, str], None]
"""A function that is called with a job's name and with a few words on what the job is doing."""
_REPORTED_SETTINGS = (
    "ClusterName", "ProctrackType", "KillWait", "JobRequeue", "PreemptType", "PreemptParameters",
)  # fmt: skip
_LOCAL_TIMEOUT_S = 180.0
"""How long a run on this machine may go without a step before it is ended."""
_OUTPUT_LINES = 25


def run_on_slurm(
    choice: SbatchChoice, scratch: Path, mib: int, timeout_s: float, show_status: StatusCallback
) -> SelftestReport:
    """Submit the three jobs, wait for them for up to `timeout_s`, and judge what they have left."""
    with SelftestJobs(scratch, choice.options, clean_environment(os.environ)) as submitted:
        for name in plan.PURPOSES:
            submitted.submit(name, plan.write_job(scratch, name, mib))
        was_cancelled = _follow_jobs(submitted, scratch, time.monotonic() + timeout_s, show_status)
        jobs = dict(submitted.by_name)  # We judge these states, from before the clean-up cancels any job.

    report = SelftestReport("slurm", jobs={name: job.id for name, job in jobs.items()})
    _add_cluster_facts(report, choice)
    run_names = [*jobs, *map(plan.reference_of, STOPS)]
    runs = {name: SelftestRun(scratch / name) for name in run_names}
    logs = {name: scratch / f"{name}.log" for name in jobs}
    for name, job in jobs.items():
        if not job.is_over:
            check = Check(name, "unfinished", f"after {timeout_s:g} s job {job.id} was {_describe(job)}")
        elif name == CANCEL:
            check = checks.cancel(runs[name], job.state, was_sent=was_cancelled)
        else:
            check = _check_stopped_job(name, job, runs)
        report.checks.append(check)
        if check.result != "passed" and storage_errors.exists(logs[name]):
            report.output[name] = last_output(logs[name], _OUTPUT_LINES)

    some_log_exists = any(storage_errors.exists(log) for log in logs.values())
    some_job_has_ended = any(job.is_over for job in jobs.values())
    logs_look_shared = some_log_exists or not some_job_has_ended
    report.checks.append(
        checks.shared_folder(list(runs.values()), scratch, logs_look_shared=logs_look_shared)
    )
    report.checks.append(checks.gpus(list(runs.values()), wanted=choice.wants_gpus))
    report.requeue_delay_s = _shortest_requeue_delay(runs)
    _add_versions_and_measurements(report, runs, scratch)
    return report


def _follow_jobs(jobs: SelftestJobs, scratch: Path, deadline: float, show_status: StatusCallback) -> bool:
    """Wait until all jobs have ended or the deadline has passed, and cancel the third job once it has saved.

    Return whether that job came far enough to be cancelled.
    """
    readers = {name: TraceReader(scratch / name) for name in STOPS}
    latest_steps: dict[str, int] = {}
    was_cancelled = False
    while True:
        jobs.refresh()
        for name, reader in readers.items():
            for event in of_kind("step", reader.poll()):
                latest_steps[name] = event["step"]
        for name, job in jobs.by_name.items():
            status = f"job {job.id} is {_describe(job)}"
            if latest_steps.get(name) and not job.is_over:
                status += f", at step {latest_steps[name]} of {STEPS}"
            show_status(name, status)
        if not was_cancelled and SelftestRun(scratch / CANCEL).saves("asked"):
            jobs.cancel(CANCEL)
            was_cancelled = True
        all_have_ended = all(job.is_over for job in jobs.by_name.values())
        if all_have_ended or time.monotonic() > deadline:
            return was_cancelled
        time.sleep(0.5)


def _describe(job: SubmittedJob) -> str:
    """Return the job's state in words, such as "running" or "pending again (BeginTime)"."""
    words = job.state.lower()
    if job.restarts and not job.is_over:
        words += " again"
    if job.state == "PENDING" and job.reason not in ("", "None"):
        words += f" ({job.reason})"
    return words


def _check_stopped_job(name: str, job: SubmittedJob, runs: Mapping[str, SelftestRun]) -> Check:
    """Check that the training has resumed exactly, and also that Slurm calls its job a success."""
    check = checks.stop_and_resume(name, runs[plan.reference_of(name)], runs[name])
    if check.result == "passed" and job.state not in ("COMPLETED", GONE):
        return Check(name, "failed", f"{check.detail}, but Slurm has the job as {job.state}")
    return check


def _add_cluster_facts(report: SelftestReport, choice: SbatchChoice) -> None:
    """Add Slurm's version, and those of its settings that bear on a stop."""
    settings = cluster_settings()
    report.versions["slurm"] = settings.get("SLURM_VERSION", "?")
    facts = {
        **{name: settings.get(name) for name in _REPORTED_SETTINGS},
        "partition": choice.cluster.partition,
        "PreemptMode": choice.cluster.preempt_mode,
        "GraceTime": choice.cluster.grace_s,
        "sbatch": shlex.join(choice.options),
    }
    report.settings = {name: str(value) for name, value in facts.items() if value not in (None, "(null)")}


def _shortest_requeue_delay(runs: Mapping[str, SelftestRun]) -> float | None:
    """Return the shortest time between a stop and the next guard of the same job."""
    delays = []
    for name in STOPS:
        restarted = runs[name].restarted
        if restarted is not None:
            delays.append((restarted.queue_s or 0) + restarted.started_at - restarted.launched_at)
    return min(delays, default=None)


def run_locally(scratch: Path, mib: int, show_status: StatusCallback) -> SelftestReport:
    """Make the checks that need no Slurm. The drill's runner starts a stopped run again, in Slurm's place."""
    env = clean_environment(os.environ)
    env.update(GLOO_SOCKET_IFNAME="lo", XDG_STATE_HOME=str(scratch / "state"))

    def on_event(run_name: str, event: Event) -> None:
        if event["event"] == "launch":
            show_status(run_name, "starting")
        elif event["event"] == "step":
            show_status(run_name, f"at step {event['step']} of {STEPS}")
        elif event["event"] == "exit":
            show_status(run_name, "ended")

    runner = CommandRunner(plan.COMMAND, scratch, _LOCAL_TIMEOUT_S, on_event, env, protects_files=False)
    report = SelftestReport("local")
    runs: dict[str, SelftestRun] = {}

    def run(name: str, stop: PlannedStop | None, *arguments: str) -> None:
        result = _run_with_restart(runner, name, stop, *arguments)
        runs[name] = SelftestRun(scratch / name)
        if result.code != 0:
            report.output[name] = last_output(result.log, _OUTPUT_LINES)

    run("undisturbed", None)
    for name, stop in STOPS.items():
        run(name, stop)
        report.checks.append(checks.stop_and_resume(name, runs["undisturbed"], runs[name]))
    run("save", None, "--mib", str(mib))
    if not runs["save"].saves("asked"):
        report.checks.append(Check("save", "failed", f"{mib} MiB could not be saved"))
    report.checks += [Check(name, "skipped", "needs Slurm") for name in (CANCEL, "shared folder")]
    report.checks.append(checks.gpus(list(runs.values()), wanted=False))
    _add_versions_and_measurements(report, runs, scratch)
    return report


def _run_with_restart(
    runner: CommandRunner, name: str, stop: PlannedStop | None, *arguments: str
) -> CommandResult:
    """Start the script, and once more if its exit code asks for that. Return the result of the last start."""
    starts = runner.starts(name, plan.instructions_for(stop), *arguments)
    first = next(starts)
    if first.code == os.EX_TEMPFAIL:
        return next(starts, first)  # A run with no planned stop gets no second start.
    return first


def _add_versions_and_measurements(
    report: SelftestReport, runs: Mapping[str, SelftestRun], scratch: Path
) -> None:
    """Add the versions, the type of the file system, and the times that the saves took."""
    versions = {
        "preempt": version("preempt-slurm"),
        **_versions_in_the_jobs(runs),
        **report.versions,
        "linux": platform.release(),
    }
    report.versions = {name: value for name, value in versions.items() if value}
    report.settings["folder"] = f"{scratch.parent} ({_file_system_of(scratch)})"

    timed_saves = [save for run in runs.values() for save in run.saves("asked")]
    if timed_saves:
        report.save_bytes_per_s = timed_saves[0]["bytes"] / timed_saves[0]["seconds"]
    warned = runs["warning"].stopped
    if warned is not None:
        report.signal_to_saved_s = warned.signal_to_saved_s


def _versions_in_the_jobs(runs: Mapping[str, SelftestRun]) -> dict[str, str]:
    """Return the versions that a rank has reported, or those of this process if no rank has started."""
    for run in runs.values():
        if run.ranks:
            return dict(run.ranks[0]["versions"])
    return {"python": platform.python_version(), "torch": version("torch")}


def _file_system_of(folder: Path) -> str:
    """Return the type of the file system that holds the folder, such as "nfs4" or "lustre"."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    if not mounts:
        return "?"
    # The deepest mount point counts. Of two mounts on the same point, the later one hides the earlier.
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype
