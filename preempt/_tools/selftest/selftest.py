"""Runs the selftest from the plan to the report, on Slurm or on this machine."""

from __future__ import annotations

import dataclasses
import itertools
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
from preempt._tools.demo.story import own_environment
from preempt._tools.drill.stage import Execution, Stage
from preempt._tools.drill.trace import Event, TraceReader, only
from preempt._tools.selftest import checks, plan
from preempt._tools.selftest.checks import Evidence
from preempt._tools.selftest.jobs import Jobs, Submitted
from preempt._tools.selftest.plan import CANCEL, STOPS, Plan
from preempt._tools.selftest.report import Check, SelftestReport
from preempt._tools.selftest.training import STEPS

Show = Callable[[str, str], None]
"""Is told a job's name and what it is doing."""
_SETTINGS = ("ClusterName", "ProctrackType", "KillWait", "JobRequeue", "PreemptType", "PreemptParameters")
_LOCAL_SILENCE_S = 180.0


def on_slurm(chosen: Plan, scratch: Path, mib: int, timeout_s: float, show: Show) -> SelftestReport:
    with Jobs(scratch, chosen.options, own_environment(os.environ)) as jobs:
        for name in plan.PURPOSES:
            jobs.submit(name, plan.write_job(scratch, name, mib))
        was_cancelled = _follow(jobs, scratch, time.monotonic() + timeout_s, show)
        ended = dict(jobs.by_name)
    report = SelftestReport("slurm", jobs={name: job.id for name, job in ended.items()})
    settings, cluster = cluster_settings(), chosen.site
    report.versions["slurm"] = settings.get("SLURM_VERSION", "?")
    found = {
        **{name: settings.get(name) for name in _SETTINGS},
        "partition": cluster.partition,
        "PreemptMode": cluster.preempt_mode,
        "GraceTime": cluster.grace_s,
        "sbatch": shlex.join(chosen.options),
    }
    report.settings = {name: str(value) for name, value in found.items() if value not in (None, "(null)")}
    runs = {name: Evidence(scratch / name) for name in (*ended, *map(plan.reference_of, STOPS))}
    logs = {name: scratch / f"{name}.log" for name in ended}
    for name, job in ended.items():
        if not job.is_over:
            check = Check(name, "unfinished", f"after {timeout_s:g} s job {job.id} was {_state(job)}")
        elif name == CANCEL:
            check = checks.cancel(runs[name], job.state, was_sent=was_cancelled)
        else:
            check = checks.stop_and_resume(name, runs[plan.reference_of(name)], runs[name])
            if check.result == "passed" and job.state not in ("COMPLETED", "gone"):
                check = Check(name, "failed", f"{check.detail}, but Slurm has the job as {job.state}")
        report.checks.append(check)
        if check.result != "passed" and storage_errors.exists(logs[name]):
            report.output[name] = Execution([], None, logs[name]).tail(25)
    has_output = any(map(storage_errors.exists, logs.values())) or not any(
        job.is_over for job in ended.values()
    )
    report.checks.append(checks.shared_folder(list(runs.values()), scratch, has_output=has_output))
    report.checks.append(checks.gpus(list(runs.values()), wanted=chosen.wants_gpus))
    delays = [
        (later.queue_s or 0) + later.started_at - later.launched_at
        for name in STOPS
        if (later := runs[name].restarted)
    ]
    report.requeue_delay_s = min(delays, default=None)
    return _with_facts(report, runs, scratch)


def _follow(jobs: Jobs, scratch: Path, deadline: float, show: Show) -> bool:
    """Until all jobs have ended. Returns whether the last one came far enough to be cancelled."""
    readers = {name: TraceReader(scratch / name) for name in STOPS}
    steps, was_cancelled = dict.fromkeys(STOPS, 0), False
    while True:
        jobs.refresh()
        for name, job in jobs.by_name.items():
            for event in only("step", readers[name].poll()) if name in readers else ():
                steps[name] = event["step"]
            at = f", at step {steps[name]} of {STEPS}" if steps.get(name) and not job.is_over else ""
            show(name, f"job {job.id} is {_state(job)}{at}")
        if not was_cancelled and Evidence(scratch / CANCEL).saves("asked"):
            jobs.cancel(CANCEL)
            was_cancelled = True
        if all(job.is_over for job in jobs.by_name.values()) or time.monotonic() > deadline:
            return was_cancelled
        time.sleep(0.5)


def _state(job: Submitted) -> str:
    why = f" ({job.reason})" if job.state == "PENDING" and job.reason not in ("", "None") else ""
    return job.state.lower() + " again" * bool(job.restarts and not job.is_over) + why


def locally(scratch: Path, mib: int, show: Show) -> SelftestReport:
    """The drill starts each run again, in Slurm's place."""
    env = {
        **own_environment(os.environ),
        "GLOO_SOCKET_IFNAME": "lo",
        "XDG_STATE_HOME": str(scratch / "state"),
    }
    report, runs = SelftestReport("local"), dict[str, Evidence]()

    def watch(run: str, event: Event) -> None:
        if event["event"] in ("launch", "step", "exit"):
            words = {"launch": "starting", "step": f"at step {event.get('step')} of {STEPS}", "exit": "ended"}
            show(run, words[event["event"]])

    stage = Stage(plan.COMMAND, scratch, _LOCAL_SILENCE_S, watch, env, protects_files=False)
    for name, stop in {"undisturbed": None, **STOPS, "save": None}.items():
        words = ("--mib", str(mib)) if name == "save" else ()
        launches = stage.launches(name, plan.orders_for(stop), *words)
        last = next(launches)
        if last.code == os.EX_TEMPFAIL:
            last = next(itertools.chain(launches, [last]))
        runs[name] = Evidence(scratch / name)
        if stop:
            report.checks.append(checks.stop_and_resume(name, runs["undisturbed"], runs[name]))
        if last.code != 0:
            report.output[name] = last.tail(25)
    if not runs["save"].saves("asked"):
        report.checks.append(Check("save", "failed", f"{mib} MiB could not be saved"))
    report.checks += [Check(name, "skipped", "needs Slurm") for name in (CANCEL, "shared folder")]
    report.checks.append(checks.gpus(list(runs.values()), wanted=False))
    return _with_facts(report, runs, scratch)


def _with_facts(report: SelftestReport, runs: Mapping[str, Evidence], scratch: Path) -> SelftestReport:
    here = {"python": platform.python_version(), "torch": version("torch")}
    there = next((rank["versions"] for run in runs.values() for rank in run.ranks), here)
    versions = {"preempt": version("preempt-slurm"), **there, **report.versions, "linux": platform.release()}
    mounts = [each for each in psutil.disk_partitions(all=True) if scratch.is_relative_to(each.mountpoint)]
    kind = max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else "?"
    saves = [save for run in runs.values() for save in run.saves("asked")]
    return dataclasses.replace(
        report,
        versions={name: value for name, value in versions.items() if value},
        settings={**report.settings, "folder": f"{scratch.parent} ({kind})"},
        save_bytes_per_s=saves[0]["bytes"] / saves[0]["seconds"] if saves else None,
        signal_to_saved_s=stopped.signal_to_saved_s if (stopped := runs["warning"].stopped) else None,
    )
