"""Changes to a job that has just been requeued. Slurm takes them only while it waits in the queue."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence

from preempt._job.slurm.client import run_command
from preempt._job.slurm.times import parse_time

_UNUSABLE = re.compile(r"down|drain|drng|fail|maint|future|inval|unk|\*", re.I)
_AFTER_PREEMPTION = "Slurm takes no other after a preemption, so it is set back at a later requeue"


def _fields(command: Sequence[str], letters: str) -> list[list[str]]:
    """By `-o`, since the `-O` of older releases has no name for the excluded nodes."""
    reply = run_command([*command, "-h", "-o", "|".join(f"%{letter}" for letter in letters)], timeout_s=3)
    rows = (line.split("|") for line in reply.out.splitlines() if reply.ok)
    return [["" if field.strip() == "(null)" else field.strip() for field in row] for row in rows]


def hosts(hostlist: str) -> list[str]:
    if "[" not in hostlist:
        return list(filter(None, hostlist.split(",")))
    return run_command(["scontrol", "show", "hostnames", hostlist], timeout_s=3).out.split()


def exclude(job_id: str, had: str, nodes: Sequence[str]) -> str:
    """Add `nodes` to those that the job avoids, of which it `had` some. Returns why not, or nothing."""
    if len(rows := _fields(["squeue", "-t", "all", "-j", job_id], "xnPv")) != 1:
        return "it is a heterogeneous job" if rows else "Slurm gave no answer"
    excluded, required, partitions, reservation = rows[0]
    if reservation or set(nodes) & set(hosts(required)):
        return "the job asks for its nodes by name or by a reservation"
    # Which constraints the job has is hard to tell. A node that is just like one that it had meets them all.
    # The shape is its CPUs, memory, GPUs and features.
    cluster = _fields(["sinfo", "-N", "-p", partitions], "NtcmGf")
    old, avoided = hosts(had), {*hosts(excluded), *nodes}
    shapes = {node: rest for node, _, *rest in cluster}
    usable = {node for node, state, *_ in cluster if not _UNUSABLE.search(state)} - avoided - set(old)
    for node in nodes:
        if (
            spare := next((each for each in sorted(usable) if shapes[each] == shapes.get(node)), None)
        ) is None:
            return f"{partitions} has no other node like {node} that is in service"
        usable.remove(spare)
    return _update(job_id, f"ExcNodeList={','.join(filter(None, [excluded, *nodes]))}")


def restore_time_limit(job_id: str) -> str:
    """Backfill cuts the limit of a `--time-min` job for good, and only the script still has the first one."""
    shown = run_command(["scontrol", "show", "job", job_id], timeout_s=3).out
    if not (now := re.search(r"^ +RunTime=\S+ TimeLimit=(\d\S*) TimeMin=\d", shown, re.M)):
        return ""
    script = run_command(["scontrol", "write", "batch_script", job_id, "-"], timeout_s=3).out
    header = re.match(r"(?:\s*#.*\n)*", script)
    lines = " ".join(re.findall(r"^#SBATCH(\s[^#\n]*)", header[0] if header else "", re.M))
    limits = re.findall(r"\s(?:--time[=\s]\s*|-t\s*)[\"']?([\w:-]+)", lines)
    if not limits or "--time-" not in lines:  # Then the command line had a say, which Slurm does not keep.
        return "put both --time and --time-min in #SBATCH lines"
    wanted = os.environ.get("SBATCH_TIMELIMIT") or limits[-1]
    with contextlib.suppress(ValueError):  # Slurm may know a spelling that we do not.
        if parse_time(now[1]) >= parse_time(wanted):
            return ""
    why_not = _update(job_id, f"TimeLimit={wanted}")
    return _AFTER_PREEMPTION if "already finished" in why_not else why_not


def _update(job_id: str, setting: str) -> str:
    reply = run_command(["scontrol", "update", f"JobId={job_id}", setting], timeout_s=3)
    return "" if reply.ok else reply.err or "scontrol failed"
