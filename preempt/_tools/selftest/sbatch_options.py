"""Chooses the options with which the selftest's jobs are submitted.

We want two ranks on two nodes, with a GPU each, because that tests the most. We ask for less if the partition
has less. Whatever the user has chosen, on the command line or by an `SBATCH_` variable, replaces our choice.
"""

from __future__ import annotations

import dataclasses
import re
import sys
from collections.abc import Mapping, Sequence

from preempt._job.slurm.client import run_command
from preempt._tools.doctor import cluster
from preempt._tools.doctor.cluster import ClusterInfo
from preempt._tools.doctor.slurm_options import take_option
from preempt._tools.doctor.variables import Word
from preempt.errors import ConfigError

# These patterns match the names of the options by which the user chooses each kind of resource.
_LAYOUT_OPTIONS = re.compile(r"nodes|ntasks.*|nodelist|-w|nodefile|-F")
_GPU_OPTIONS = re.compile(r"gres|gpus.*|-G|tres-per-task")
_MEMORY_OPTIONS = re.compile(r"mem|mem-per-.*")
_REFUSED_OPTIONS = {
    "array": "it submits single jobs",
    "wrap": "it has its own scripts",
    "wait": "it waits by itself",
    "-W": "it waits by itself",
    "test-only": "to see the jobs without submitting them, put --dry-run before the `--`",
    "clusters": "it asks only this cluster; run it on a login node of the other",
    "-M": "it asks only this cluster; run it on a login node of the other",
    "no-requeue": "requeues are what it tests",
    **dict.fromkeys(("output", "error", "chdir", "job-name", "open-mode"), "it sets that itself"),
}
"""The options that would break the selftest, each with the reason that the user is given."""
_MIB_PER_RANK = 3072

# A row of sinfo has a node's name, its generic resources, its memory, and the range of nodes for one job.
_SINFO_FORMAT = "%N|%G|%m|%s"
_SINFO_ROW = re.compile(r"^(.*)\|(.*)\|(\d+)\+?\|(?:\d+-)?(\w+)$", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class SbatchChoice:
    """How the jobs are submitted."""

    options: list[str]
    """The options for sbatch, which are the same for every job."""
    cluster: ClusterInfo
    wants_gpus: bool
    """Whether the jobs will have GPUs. If they do and torch finds none, the selftest fails."""


@dataclasses.dataclass(frozen=True)
class _NodeResources:
    gpus: int
    mib: int


def choose(partition: str | None, user_words: Sequence[str], env: Mapping[str, str]) -> SbatchChoice:
    """Choose the options for the jobs. `user_words` are the words after `--` on the command line."""
    given = _parse_user_options(user_words)
    partition = given.get("partition") or partition or env.get("SBATCH_PARTITION")
    info = cluster.ask(partition, given.get("qos") or env.get("SBATCH_QOS"))
    if partition:
        _check_partitions_exist(partition, info)
    nodes, max_nodes_per_job = _ask_for_nodes(partition or info.partition)
    gpu_nodes = [node for node in nodes if node.gpus]
    usable_nodes = gpu_nodes or nodes

    def user_has_chosen(options: re.Pattern[str], *variable_prefixes: str) -> bool:
        if any(options.fullmatch(name) for name in given):
            return True
        return any(name.startswith(variable_prefixes) for name in env)

    options = []
    if partition and "partition" not in given:
        options.append(f"--partition={partition}")

    if not user_has_chosen(_LAYOUT_OPTIONS):
        node_count, ranks_per_node = _default_layout(usable_nodes, max_nodes_per_job)
        options += [f"--nodes={node_count}", f"--ntasks-per-node={ranks_per_node}"]
    elif any(name.startswith("ntasks") for name in given):
        ranks_per_node = _given_ranks_per_node(given)
    else:  # The user has chosen the nodes, but not the number of tasks.
        ranks_per_node = 1
        options.append("--ntasks-per-node=1")

    if gpu_nodes and not user_has_chosen(_GPU_OPTIONS, "SBATCH_GRES", "SBATCH_GPUS"):
        options.append(f"--gres=gpu:{ranks_per_node}")

    # Some sites do not schedule memory, and declare 1 MiB for each node. There --mem would be refused.
    mib = ranks_per_node * _MIB_PER_RANK
    memory_fits = any(node.mib >= mib for node in usable_nodes)
    if memory_fits and not user_has_chosen(_MEMORY_OPTIONS, "SBATCH_MEM_PER"):
        options.append(f"--mem={mib}M")

    if "time" not in given:
        options.append("--time=10")
    options += [*user_words, "--requeue"]
    return SbatchChoice(options, info, wants_gpus=bool(gpu_nodes) and _asks_for_gpus(options))


def _parse_user_options(user_words: Sequence[str]) -> dict[str, str]:
    """Return the value of each option by its name. Raise `ConfigError` for one that we cannot take."""
    words = [Word(text, 0, 0) for text in user_words]
    given = {}
    while words:
        typed = words[0].text
        option = take_option(words)
        if not option.name:
            raise ConfigError(f"{typed!r} is not an option. Only sbatch's options go after the `--`.")
        if option.name in _REFUSED_OPTIONS:
            raise ConfigError(f"the selftest cannot take {typed}: {_REFUSED_OPTIONS[option.name]}.")
        given[option.name] = option.value
    return given


def _check_partitions_exist(names: str, info: ClusterInfo) -> None:
    for name in names.split(","):
        if name and name not in info.partitions:
            raise ConfigError(f"there is no partition {name!r}. Choose from {', '.join(info.partitions)}.")


def _default_layout(nodes: list[_NodeResources], max_nodes_per_job: int) -> tuple[int, int]:
    """Return how many nodes to ask for, and how many ranks to put on each."""
    if min(len(nodes), max_nodes_per_job) > 1:
        return 2, 1
    most_gpus = max((node.gpus for node in nodes), default=0)
    if most_gpus == 1:
        return 1, 1  # NCCL does not let two ranks share a GPU.
    return 1, 2


def _given_ranks_per_node(given: Mapping[str, str]) -> int:
    """Return the most ranks that the user's options can put on one node, or 1 if we cannot tell."""
    for name in ("ntasks-per-node", "ntasks"):
        value = given.get(name, "")
        if value.isdigit():
            return int(value)
    return 1


def _asks_for_gpus(options: list[str]) -> bool:
    """Return whether any of these options of sbatch asks for a GPU."""
    # Many partitions are called "gpu", and that name alone asks for none.
    return any(re.search("gpu|^-G", option) for option in options if "partition" not in option)


def _ask_for_nodes(partition: str | None) -> tuple[list[_NodeResources], int]:
    """Return the partition's nodes that are in service, and how many nodes one job may have there."""
    # Each of these two options shows a hidden partition, but sinfo refuses to take both.
    where = f"--partition={partition}" if partition else "--all"
    states = "--states=idle,mixed,allocated,completing,power_down"
    reply = run_command(["sinfo", "-h", "-N", where, states, "-o", _SINFO_FORMAT], timeout_s=30)
    nodes = {}  # They are kept by name, because a node has one row for each of its partitions.
    max_nodes_per_job = sys.maxsize
    for name, gres, mib, job_size_limit in _SINFO_ROW.findall(reply.out):
        nodes[name] = _NodeResources(_count_gpus(gres), int(mib))
        if job_size_limit.isdigit():  # It may also be "infinite".
            max_nodes_per_job = min(max_nodes_per_job, int(job_size_limit))
    return list(nodes.values()), max_nodes_per_job


def _count_gpus(gres: str) -> int:
    """Return the number of GPUs in a node's generic resources, such as `gpu:a100:4(S:0-1),shard:8`."""
    without_sockets = re.sub(r"\(.*?\)", "", gres)
    counts = re.findall(r"\bgpu:(?:[^:,(]+:)*(\d+)\b", without_sockets)
    return sum(int(count) for count in counts)
