"""Which jobs the selftest submits, with which options and scripts."""

from __future__ import annotations

import dataclasses
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from preempt._job.slurm.client import run_command
from preempt._tools.doctor import site
from preempt._tools.doctor.directives import take_option
from preempt._tools.doctor.variables import Word
from preempt._tools.drill import orders
from preempt._tools.drill.orders import Orders, PlannedStop
from preempt._tools.selftest.training import RUN, STEPS
from preempt.errors import ConfigError

STOPS = {"warning": PlannedStop("warning", RUN, 15, rank=1), "kill": PlannedStop("SIGKILL", RUN, 25, rank=1)}
CANCEL = "cancel"
PURPOSES = {
    "warning": "one rank gets the warning signal; the job saves, is requeued and resumes",
    "kill": "one rank is killed; the job is requeued and resumes",
    CANCEL: "saves {mib} MiB, and is then cancelled",
}
COMMAND = (sys.executable, "-m", "preempt._tools.selftest.script")
_HOLD_S = 300
"""Then the last job ends by itself, should nobody be left to cancel it."""

_LAYOUT = re.compile(r"nodes|ntasks.*|nodelist|-w|nodefile|-F")
_GPUS = re.compile(r"gres|gpus.*|-G|tres-per-task")
_MEMORY = re.compile(r"mem|mem-per-.*")
_REFUSED = {
    "array": "it submits single jobs",
    "wrap": "it has its own scripts",
    "wait": "it waits by itself",
    "-W": "it waits by itself",
    "test-only": "--dry-run, before the `--`, shows the jobs",
    "clusters": "it asks only this cluster; run it on a login node of the other",
    "-M": "it asks only this cluster; run it on a login node of the other",
    "no-requeue": "requeues are what it tests",
    **dict.fromkeys(("output", "error", "chdir", "job-name", "open-mode"), "it sets that itself"),
}
_RANK_MIB = 3072

_SCRIPT = """\
#!/bin/bash
cd {scratch} || exit
export SLURM_SUBMIT_DIR=$PWD XDG_STATE_HOME=$PWD/state PREEMPT_MAX_REQUEUES=4
launch() {{
  port=$({python} -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])')
  PREEMPT_DIR=$PWD/$1/{job} srun --export=ALL {python} -m preempt run -- \\
    {command} "$PWD/$1" --meeting "tcp://$(hostname):$port" "${{@:2}}"
}}
"""


def reference_of(name: str) -> str:
    """Each job first trains undisturbed, since another job might get other hardware."""
    return f"{name}-undisturbed"


def orders_for(stop: PlannedStop | None) -> Orders:
    return Orders(STEPS + 1, {RUN: STEPS + 1}, (stop,) if stop else ())


def write_job(scratch: Path, name: str, mib: int) -> Path:
    """Make the job's folders, and return its batch script."""
    text = _SCRIPT.format(
        scratch=shlex.quote(str(scratch)),
        python=shlex.quote(sys.executable),
        job=orders.JOB,
        command=shlex.join(COMMAND),
    )
    (scratch / name).mkdir()
    if name == CANCEL:
        text += f"launch {name} --mib {mib} --hold-s {_HOLD_S}\n"
    else:
        (scratch / (first := reference_of(name))).mkdir()
        orders_for(None).write(scratch / first)
        orders_for(STOPS[name]).write(scratch / name)
        text += f"[ -e {first}/done ] || launch {first} || exit\ntouch {first}/done\nlaunch {name}\n"
    (script := scratch / f"{name}.sbatch").write_text(text)
    return script


@dataclasses.dataclass(frozen=True)
class Plan:
    options: list[str]
    """sbatch's, for every job."""
    site: site.Site
    wants_gpus: bool


@dataclasses.dataclass(frozen=True)
class _Node:
    gpus: int
    mib: int


def make(partition: str | None, given: Sequence[str], env: Mapping[str, str]) -> Plan:
    """Two ranks, on two nodes and on GPUs if the partition has them, unless `given` says otherwise."""
    chosen = _read(given)
    partition = chosen.get("partition") or partition or env.get("SBATCH_PARTITION")
    cluster = site.ask(partition, chosen.get("qos") or env.get("SBATCH_QOS"))
    if unknown := [name for name in (partition or "").split(",") if name and name not in cluster.partitions]:
        raise ConfigError(
            f"there is no partition {unknown[0]!r}. Choose from {', '.join(cluster.partitions)}."
        )
    nodes, most = _nodes(partition or cluster.partition)
    with_gpus = [node for node in nodes if node.gpus]
    usable = with_gpus or nodes
    count = 2 if min(len(usable), most) > 1 else 1
    ranks = 1 if count == 2 else min(max(node.gpus for node in with_gpus), 2) if with_gpus else 2

    def is_open(pattern: re.Pattern[str], *variables: str) -> bool:
        return not any(map(pattern.fullmatch, chosen)) and not any(name.startswith(variables) for name in env)

    options = [f"--partition={partition}"] if partition and "partition" not in chosen else []
    if is_open(_LAYOUT):
        options += [f"--nodes={count}", f"--ntasks-per-node={ranks}"]
    elif not any(name.startswith("ntasks") for name in chosen):
        options.append(f"--ntasks-per-node={(ranks := 1)}")
    else:
        ranks = int(
            next(filter(str.isdigit, (chosen.get("ntasks-per-node", ""), chosen.get("ntasks", ""))), 1)
        )
    if with_gpus and is_open(_GPUS, "SBATCH_GRES", "SBATCH_GPUS"):
        options.append(f"--gres=gpu:{ranks}")
    # Some sites do not schedule memory, and give each node 1 MiB.
    if is_open(_MEMORY, "SBATCH_MEM_PER") and any(node.mib >= ranks * _RANK_MIB for node in usable):
        options.append(f"--mem={ranks * _RANK_MIB}M")
    if "time" not in chosen:
        options.append("--time=10")
    wants_gpus = any(
        re.search("gpu|^-G", option) for option in [*options, *given] if "partition" not in option
    )
    return Plan([*options, *given, "--requeue"], cluster, wants_gpus and bool(with_gpus))


def _read(given: Sequence[str]) -> dict[str, str]:
    words, found = [Word(text, 0, 0) for text in given], {}
    while words:
        typed, option = words[0].text, take_option(words)
        if not option.name:
            raise ConfigError(f"{typed!r} is not an option. Only sbatch's options go after the `--`.")
        if option.name in _REFUSED:
            raise ConfigError(f"the selftest cannot take {typed}: {_REFUSED[option.name]}.")
        found[option.name] = option.value
    return found


def _nodes(partition: str | None) -> tuple[list[_Node], int]:
    """The partition's nodes that are in service, and how many of them one job may have."""
    # Either of these shows a hidden partition, and sinfo refuses both together.
    where = f"--partition={partition}" if partition else "--all"
    states = "--states=idle,mixed,allocated,completing,power_down"
    rows = run_command(["sinfo", "-h", "-N", where, states, "-o", "%N|%G|%m|%s"], timeout_s=30).out
    nodes, most = {}, sys.maxsize
    for name, gres, mib, largest in re.findall(r"^(.*)\|(.*)\|(\d+)\+?\|(?:\d+-)?(\w+)$", rows, re.MULTILINE):
        counts = re.findall(r"\bgpu:(?:[^:,(]+:)*(\d+)\b", re.sub(r"\(.*?\)", "", gres))
        nodes[name] = _Node(sum(map(int, counts)), int(mib))
        most = min(most, int(largest)) if largest.isdigit() else most
    return list(nodes.values()), most
