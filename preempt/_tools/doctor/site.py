"""The cluster's settings, as they apply to one job."""

from __future__ import annotations

import dataclasses
import math
import re

from preempt._job.slurm.client import cluster_settings, run_command
from preempt._job.slurm.times import parse_time


@dataclasses.dataclass(frozen=True)
class Site:
    """The defaults are Slurm's own, for when it cannot be asked."""

    name: str | None = None
    kill_wait_s: int = 30
    requeues: bool = True
    appends: bool = False
    sends_user_signal: bool = False
    expedites: bool = False
    """Whether the site has turned `--requeue=expedite` on."""
    tracker: str = "cgroup"
    partition: str | None = None
    preempt_mode: str | None = None
    """OFF, REQUEUE, CANCEL or SUSPEND."""
    grace_s: int | None = None
    limit_s: float | None = None
    """The time limit of a job that asks for none."""
    partitions: tuple[str, ...] = ()


def ask(partition: str | None, qos: str | None) -> Site:
    if not (settings := cluster_settings()):
        return Site()
    partitions = run_command(["scontrol", "--all", "--oneliner", "show", "partition"]).out
    qos_table = ""
    if qos and settings.get("PreemptType") == "preempt/qos":
        qos_table = run_command(["sacctmgr", "-nP", "show", "qos", "format=Name,GraceTime,PreemptMode"]).out
    return read(settings, partitions, qos_table, partition, qos)


def read(
    settings: dict[str, str], partitions: str, qos_table: str, wanted: str | None, qos: str | None
) -> Site:
    """Parse the output of scontrol and sacctmgr. Of several partitions, the least grace time counts."""
    rows = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in partitions.splitlines()]
    known = {row["PartitionName"]: row for row in rows if "PartitionName" in row}
    defaults = [name for name, row in known.items() if row.get("Default") == "YES"]
    parameters = settings.get("SlurmctldParameters", "") + settings.get("PreemptParameters", "")
    tracker = settings.get("ProctrackType", "cgroup").rpartition("/")[2]
    site = Site(
        name=f"{settings.get('ClusterName', 'unnamed')}, Slurm {settings.get('SLURM_VERSION', '?')}",
        kill_wait_s=_number(settings.get("KillWait", "30")),
        requeues=settings.get("JobRequeue", "1").lower() in ("1", "yes"),
        appends=settings.get("JobFileAppend", "0").lower() in ("1", "yes"),
        sends_user_signal="send_user_signal" in parameters,
        expedites="enable_expedited_requeue" in parameters,
        tracker=tracker,
        partitions=tuple(known),
    )
    choices = []
    for name in wanted.split(",") if wanted else defaults:
        if (row := known.get(name)) is None:
            continue
        mode, grace_s = _preemption(settings, row, qos_table, qos)
        limit = row.get("DefaultTime", "NONE").replace("NONE", row.get("MaxTime", "UNLIMITED"))
        limit_s = parse_time(limit) if limit[:1].isdigit() else math.inf
        choices.append(
            dataclasses.replace(site, partition=name, preempt_mode=mode, grace_s=grace_s, limit_s=limit_s)
        )
    return min(
        choices, key=lambda one: (one.preempt_mode in ("OFF", "SUSPEND"), one.grace_s or 0), default=site
    )


def _preemption(
    settings: dict[str, str], partition: dict[str, str], qos_table: str, qos: str | None
) -> tuple[str, int | None]:
    mode = settings.get("PreemptMode", "OFF")
    grace_s = None
    if settings.get("PreemptType") == "preempt/partition_prio":
        mode, grace_s = partition.get("PreemptMode", mode), _number(partition.get("GraceTime", "0"))
    elif settings.get("PreemptType") != "preempt/qos":
        mode = "OFF"
    for name, grace, own in re.findall(r"^(.*)\|([\d:-]+)\|(.*)$", qos_table, re.MULTILINE):
        if name == qos:
            days, _, clock = grace.rpartition("-")
            parts = reversed(clock.split(":"))
            grace_s = _number(days) * 86400 + sum(
                _number(part) * 60**place for place, part in enumerate(parts)
            )
            mode = mode if "cluster" in own else own.upper()
    return next((known for known in ("REQUEUE", "CANCEL", "SUSPEND") if known in mode), "OFF"), grace_s


def _number(text: str) -> int:
    return int(found[0]) if (found := re.match(r"\d+", text)) else 0
