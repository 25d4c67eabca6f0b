"""Asks Slurm for the cluster's settings, as they apply to a job in one partition and QOS."""

from __future__ import annotations

import dataclasses
import math
import re

from preempt._job.slurm.client import cluster_settings, run_command
from preempt._job.slurm.times import parse_time

_QOS_ROW = re.compile(r"^(.*)\|([\d:-]+)\|(.*)$", re.MULTILINE)
"""Matches a row of sacctmgr, which has a QOS's name, its GraceTime and its PreemptMode."""


@dataclasses.dataclass(frozen=True)
class ClusterInfo:
    """The settings that decide what a stop does. If Slurm cannot be asked, we assume its own defaults."""

    name: str | None = None
    """The cluster's name and Slurm's version. It is None if Slurm could not be asked."""
    kill_wait_s: int = 30
    """KillWait, the time between the SIGTERM that ends a job and SIGKILL."""
    requeues_by_default: bool = True
    """JobRequeue, which says whether a job may be requeued without `--requeue`."""
    appends_by_default: bool = False
    """JobFileAppend, which says whether a restart appends to the job's output without being asked to."""
    sends_user_signal: bool = False
    """Whether a preemption begins with the signal that `--signal` names."""
    has_expedited_requeue: bool = False
    """Whether the site has turned `--requeue=expedite` on."""
    proctrack: str = "cgroup"
    """The plug-in with which Slurm finds a job's processes."""
    partition: str | None = None
    """The job's partition. The next three fields are None if we do not know it."""
    preempt_mode: str | None = None
    """OFF, REQUEUE, CANCEL or SUSPEND."""
    grace_s: int | None = None
    """GraceTime, the time that a preempted job may still run.

    It is None also if it depends on an unknown QOS.
    """
    limit_s: float | None = None
    """The time limit of a job that asks for none."""
    partitions: tuple[str, ...] = ()
    """The names of all partitions."""

    @property
    def preempts(self) -> bool:
        """Whether preemption may end the job. A suspended job stays in memory, and so loses nothing."""
        return self.preempt_mode not in ("OFF", "SUSPEND")


def ask(partition: str | None, qos: str | None) -> ClusterInfo:
    """Ask Slurm for the settings. `partition` may name several partitions, with commas between them."""
    settings = cluster_settings()
    if not settings:
        return ClusterInfo()
    partition_table = run_command(["scontrol", "--all", "--oneliner", "show", "partition"]).out
    qos_table = ""
    if qos and settings.get("PreemptType") == "preempt/qos":
        qos_table = run_command(["sacctmgr", "-nP", "show", "qos", "format=Name,GraceTime,PreemptMode"]).out
    return parse(settings, partition_table, qos_table, partition, qos)


def parse(
    settings: dict[str, str], partition_table: str, qos_table: str, wanted: str | None, qos: str | None
) -> ClusterInfo:
    """Parse the output of scontrol and sacctmgr, for the `wanted` partitions or else the default one.

    If the job may run in several partitions, the worst counts: the one that preempts with the least grace
    time.
    """
    partitions = _parse_partitions(partition_table)
    parameters = settings.get("SlurmctldParameters", "") + settings.get("PreemptParameters", "")
    cluster = ClusterInfo(
        name=f"{settings.get('ClusterName', 'unnamed')}, Slurm {settings.get('SLURM_VERSION', '?')}",
        kill_wait_s=_leading_number(settings.get("KillWait", "30")),
        requeues_by_default=settings.get("JobRequeue", "1").lower() in ("1", "yes"),
        appends_by_default=settings.get("JobFileAppend", "0").lower() in ("1", "yes"),
        sends_user_signal="send_user_signal" in parameters,
        has_expedited_requeue="enable_expedited_requeue" in parameters,
        proctrack=settings.get("ProctrackType", "cgroup").rpartition("/")[2],
        partitions=tuple(partitions),
    )
    if wanted:
        names = [name for name in wanted.split(",") if name in partitions]
    else:
        names = [name for name, row in partitions.items() if row.get("Default") == "YES"]

    candidates = []
    for name in names:
        mode, grace_s = _preemption_settings(settings, partitions[name], qos_table, qos)
        limit_s = _default_time_limit(partitions[name])
        candidates.append(
            dataclasses.replace(cluster, partition=name, preempt_mode=mode, grace_s=grace_s, limit_s=limit_s)
        )
    return min(candidates, key=lambda each: (not each.preempts, each.grace_s or 0), default=cluster)


def _parse_partitions(table: str) -> dict[str, dict[str, str]]:
    """Return the settings of each partition, by its name."""
    partitions = {}
    for line in table.splitlines():
        row = dict(re.findall(r"(\w+)=(\S*)", line))
        if "PartitionName" in row:
            partitions[row["PartitionName"]] = row
    return partitions


def _default_time_limit(partition: dict[str, str]) -> float:
    """Return the seconds that a job gets in this partition if it asks for no time limit."""
    limit = partition.get("DefaultTime", "NONE")
    if limit == "NONE":
        limit = partition.get("MaxTime", "UNLIMITED")
    if not limit[:1].isdigit():  # It is UNLIMITED.
        return math.inf
    return parse_time(limit)


def _preemption_settings(
    settings: dict[str, str], partition: dict[str, str], qos_table: str, qos: str | None
) -> tuple[str, int | None]:
    """Return the job's PreemptMode and GraceTime.

    PreemptType says whether its partition or its QOS sets them.
    """
    modes = settings.get("PreemptMode", "OFF")
    grace_s = None
    if settings.get("PreemptType") == "preempt/partition_prio":
        modes = partition.get("PreemptMode", modes)
        grace_s = _leading_number(partition.get("GraceTime", "0"))
    elif settings.get("PreemptType") != "preempt/qos":
        modes = "OFF"
    for name, grace, modes_of_qos in _QOS_ROW.findall(qos_table):
        if name == qos:
            grace_s = _parse_grace_time(grace)
            if "cluster" not in modes_of_qos:  # That word means that the QOS uses the cluster's mode.
                modes = modes_of_qos.upper()

    for mode in ("REQUEUE", "CANCEL", "SUSPEND"):  # The setting is a list, such as GANG,REQUEUE.
        if mode in modes:
            return mode, grace_s
    return "OFF", grace_s


def _parse_grace_time(text: str) -> int:
    """Return the seconds in a time of the form [DAYS-]HOURS:MINUTES:SECONDS."""
    days, _, clock = text.rpartition("-")
    seconds = 0
    for part in clock.split(":"):
        seconds = 60 * seconds + _leading_number(part)
    return 86400 * _leading_number(days) + seconds


def _leading_number(text: str) -> int:
    """Return the number at the start of a text such as "30 sec", or 0 if there is none."""
    digits = re.match(r"\d+", text)
    return int(digits[0]) if digits else 0
