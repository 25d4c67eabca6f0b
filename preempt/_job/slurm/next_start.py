"""Prepares the next start of a job that has just been requeued.

There are two changes: the job should avoid a node that has failed, and it should get its full time limit
back. Slurm accepts both only while the job waits in the queue. Neither is essential, so each function returns
why it could not make its change, or "" if all is well. The caller logs that reason.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence

from preempt._job.slurm.client import run_command
from preempt._job.slurm.times import parse_time

_TIMEOUT_S = 3
"""Shorter than usual, because Slurm is about to kill the requeued job."""
_OUT_OF_SERVICE = re.compile(r"down|drain|drng|fail|maint|future|inval|unk|\*", re.IGNORECASE)
"""Matches the states in which `sinfo` shows a node that takes no jobs. "*" means that it does not respond."""
_AFTER_PREEMPTION = "Slurm refuses to change it after a preemption, so it will be restored at a later requeue"


def hosts(hostlist: str) -> list[str]:
    """Expand a list of hosts such as "n[1-3],m7". Slurm is asked only if the list has a range."""
    if "[" not in hostlist:
        return [host for host in hostlist.split(",") if host]
    return run_command(["scontrol", "show", "hostnames", hostlist], timeout_s=_TIMEOUT_S).out.split()


def exclude(job_id: str, current_hostlist: str, nodes: Sequence[str]) -> str:
    """Add `nodes` to the job's excluded nodes, unless the job might then wait in the queue for ever.

    `current_hostlist` has the nodes on which the job has run in this start.
    """
    rows = _table(["squeue", "-t", "all", "-j", job_id], "%x|%n|%P|%v")
    if not rows:
        return "Slurm gave no answer"
    if len(rows) > 1:
        return "it is a heterogeneous job"
    excluded, required, partitions, reservation = rows[0]
    if reservation or set(nodes) & set(hosts(required)):
        return "the job asks for its nodes by name or by a reservation"

    cluster = _table(["sinfo", "-N", "-p", partitions], "%N|%t|%c|%m|%G|%f")
    not_spare = {*hosts(current_hostlist), *hosts(excluded), *nodes}
    irreplaceable = _node_without_a_spare(nodes, cluster, not_spare)
    if irreplaceable is not None:
        return f"{partitions} has no other node like {irreplaceable} that is in service"

    all_excluded = ",".join(hostlist for hostlist in (excluded, *nodes) if hostlist)
    return _update_job(job_id, f"ExcNodeList={all_excluded}")


def _node_without_a_spare(nodes: Sequence[str], cluster: list[list[str]], not_spare: set[str]) -> str | None:
    """Return the first of `nodes` that no other node of the `cluster` can replace, if there is one.

    It is hard to tell which constraints a job has. But a node meets them all if it has the same CPUs, memory,
    GPUs and features as one that the job had.
    """
    hardware = {}
    spares = set()
    for node, state, *its_hardware in cluster:
        hardware[node] = its_hardware
        if node not in not_spare and not _OUT_OF_SERVICE.search(state):
            spares.add(node)

    for node in nodes:
        alike = [spare for spare in spares if hardware[spare] == hardware.get(node)]
        if not alike:
            return node
        spares.remove(min(alike))  # A spare can replace only one node.
    return None


def restore_time_limit(job_id: str) -> str:
    """Give a job with `--time-min` its full time limit back.

    The backfill scheduler shortens the limit of such a job to fit it into a gap, and Slurm keeps the shorter
    limit for all later starts. Only the batch script still has the original one.
    """
    shown = run_command(["scontrol", "show", "job", job_id], timeout_s=_TIMEOUT_S).out
    found = re.search(r"^ +RunTime=\S+ TimeLimit=(\d\S*) TimeMin=\d", shown, re.MULTILINE)
    if not found:
        return ""  # The job has no `--time-min`.
    current_limit = found[1]

    options = _sbatch_options(job_id)
    limits = re.findall(r"\s(?:--time[=\s]\s*|-t\s*)[\"']?([\w:-]+)", options)
    if not limits or "--time-" not in options:
        # Then an option came from the command line of sbatch, which Slurm does not keep.
        return "put both --time and --time-min in #SBATCH lines"
    wanted_limit = os.environ.get("SBATCH_TIMELIMIT") or limits[-1]
    with contextlib.suppress(ValueError):  # Slurm may know a spelling that we do not.
        if parse_time(current_limit) >= parse_time(wanted_limit):
            return ""

    why_not = _update_job(job_id, f"TimeLimit={wanted_limit}")
    return _AFTER_PREEMPTION if "already finished" in why_not else why_not


def _sbatch_options(job_id: str) -> str:
    """Return the options of the job's #SBATCH lines, as one text with a space before each."""
    script = run_command(["scontrol", "write", "batch_script", job_id, "-"], timeout_s=_TIMEOUT_S).out
    header = re.match(r"(?:\s*#.*\n)*", script)  # sbatch stops reading at the first command.
    if header is None:
        return ""
    return " ".join(re.findall(r"^#SBATCH(\s[^#\n]*)", header[0], re.MULTILINE))


def _table(command: Sequence[str], columns: str) -> list[list[str]]:
    """Run `squeue` or `sinfo`, and return its rows. An unset field is "". After an error there is no row."""
    # `-O` would take names in place of letters, but older releases have no name for the excluded nodes.
    reply = run_command([*command, "-h", "-o", columns], timeout_s=_TIMEOUT_S)
    if not reply.ok:
        return []
    rows = []
    for line in reply.out.splitlines():
        fields = [field.strip() for field in line.split("|")]
        rows.append(["" if field == "(null)" else field for field in fields])
    return rows


def _update_job(job_id: str, setting: str) -> str:
    reply = run_command(["scontrol", "update", f"JobId={job_id}", setting], timeout_s=_TIMEOUT_S)
    if reply.ok:
        return ""
    return reply.err or "scontrol failed"
