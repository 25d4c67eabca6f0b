"""One launch line of a script, with the directives, options and cluster that apply to it."""

from __future__ import annotations

import dataclasses
import math
import re

from preempt._doctor import conditions
from preempt._doctor.code import TrainingCode
from preempt._doctor.directives import Directives, Request, parse_request
from preempt._doctor.launch import Launch, Layer
from preempt._doctor.saves import PastSave
from preempt._doctor.signal_path import IGNORED_BY_DEFAULT, SignalPath
from preempt._doctor.site import Site
from preempt._doctor.source import Files, ScriptText
from preempt._doctor.syntax import Node
from preempt.config import Config
from preempt.slurm.times import parse_time

POLL_S = 30
"""How often Slurm looks at time limits, and so how early `--signal` can come."""
LAUNCHER_WAIT_S = 30
"""How long torchrun gives its workers after it has passed on a SIGTERM."""
MAX_LEAD_S = 65535
NEW_EACH_TIME = re.compile(r"\$(\((date|mktemp|uuidgen)\)|\{?(RANDOM|SLURM_RESTART_COUNT)|\$|\{now:)")
_TASK_COUNTS = ("ntasks", "ntasks-per-node", "tasks-per-node", "ntasks-per-gpu")


@dataclasses.dataclass(frozen=True)
class JobPlan:
    name: str
    """That of the script's file."""
    source: ScriptText
    files: Files
    directives: Directives
    tree: Node
    launch: Launch
    is_only_launch: bool
    code: TrainingCode
    config: Config
    site: Site
    save: PastSave | None
    folder: str
    """The option `dir` as it is written, variables included. Empty for the default."""

    @property
    def line(self) -> int:
        return self.source.line(self.launch.start)

    @property
    def shell_options(self) -> frozenset[str]:
        return conditions.options(frozenset(), self.source.text.partition("\n")[0].split()[1:])

    def is_own_name(self, sbatch_line: str) -> bool:
        """Whether a call of sbatch submits this script: by its name, as `$0`, or through a variable."""
        named = re.search(rf"\$\{{?(0|BASH_SOURCE)|(?<![\w.-]){re.escape(self.name)}(?![\w.-])", sbatch_line)
        return bool(named or re.search(r"\$\(realpath|\$\(readlink|\$\(scontrol", sbatch_line))

    @property
    def request(self) -> Request | None:
        """What `--signal` asks for, if Slurm would send it: with a lead of 0 it does not."""
        text = self.directives.value("signal")
        return request if text and (request := parse_request(text)).lead_s else None

    @property
    def limit_s(self) -> float | None:
        """The shortest time limit that the job may get."""
        given = [parse_time(text) for name in ("time", "time-min") if (text := self.directives.value(name))]
        return min(given, default=self.site.limit_s)

    @property
    def save_s(self) -> float:
        return self.save.seconds if self.save else 0.0

    @property
    def good_lead_s(self) -> int:
        """`lead_s`, cut to a quarter of the time limit, and then raised to twice the measured save."""
        room = min((self.limit_s or math.inf) / 4, self.config.lead_s)
        return min(math.ceil(max(room, 2 * self.save_s)), MAX_LEAD_S)

    @property
    def slurm_requeues(self) -> bool:
        return bool(
            self.directives.get("requeue") or (self.site.requeues and not self.directives.get("no-requeue"))
        )

    @property
    def container(self) -> str | None:
        """What may keep Slurm's commands from the job: a container with no `preempt run` outside it."""
        if self._job_is_in_container:
            return "the job's container"
        layer = self._container_layer
        return layer.name if layer else None

    @property
    def slurm_enters_container(self) -> bool:
        """Whether that container comes from an option of sbatch or srun, rather than from a command."""
        layer = self._container_layer
        return self._job_is_in_container or bool(layer and layer.from_srun_option)

    @property
    def _job_is_in_container(self) -> bool:
        return bool(self.directives.get("container-image") or self.directives.get("container"))

    @property
    def _container_layer(self) -> Layer | None:
        first = next((layer for layer in self.launch.layers if layer.kind in ("container", "run")), None)
        return first if first and first.kind == "container" else None

    @property
    def no_timer(self) -> str | None:
        """Why the guard's deadline timer cannot be counted on, if it cannot."""
        if self.config.mode != "managed":
            return f"mode={self.config.mode} has no deadline timer"
        return "in a container the deadline timer may have no squeue to ask" if self.container else None

    @property
    def no_handler(self) -> str | None:
        """Why nothing would save on a signal in this mode, if that is certain."""
        mode, launch = self.config.mode, self.launch
        if mode == "submitit":
            return "mode=submitit leaves the signals to submitit, which is not part of an sbatch script"
        if mode == "managed" or (mode == "hands_off" and not self.code.leaves_signals_to_lightning):
            return None
        sees_slurm = launch.env.get("SLURM_NTASKS", launch.has("srun") or self.counts_tasks)
        if launch.has("launcher") or not sees_slurm:
            return f"in mode={mode} Lightning takes the signals, but only where srun starts each rank"
        return None

    def in_python(self, signal: str) -> SignalPath:
        """What Python does with a signal. `arrives` means that it saves and stops."""
        mode, is_usr = self.config.mode, signal in ("USR1", "USR2")
        if mode == "managed" and signal in (self.config.signal, "TERM", "INT"):
            return SignalPath("arrives")
        if mode == "managed" and is_usr:
            return SignalPath("unheard", "only saves, and training goes on")
        if signal in (self.config.signal, "TERM") and not self.no_handler:
            if mode == "hands_off" and not self.code.leaves_signals_to_lightning:
                return SignalPath("unsure", "saves and requeues only if your own handler does")
            return SignalPath("arrives")
        if signal in IGNORED_BY_DEFAULT or (is_usr and self.launch.has("run")):
            return SignalPath("unheard", "is ignored")
        return SignalPath("kills", "stops Python with nothing saved")

    @property
    def counts_tasks(self) -> bool:
        """Whether the batch script has SLURM_NTASKS, from which Lightning concludes that srun started it."""
        return any(map(self.directives.get, _TASK_COUNTS))

    @property
    def has_one_node(self) -> bool:
        nodes, tasks = self.directives.value("nodes"), self.directives.value("ntasks")
        return not self.directives.is_heterogeneous and (
            nodes in ("1", "1-1") or (not nodes and tasks in (None, "1"))
        )

    @property
    def has_one_task(self) -> bool:
        counts = [self.directives.value(name) for name in _TASK_COUNTS]
        return self.has_one_node and set(counts) <= {None, "1"} and not self.directives.get("ntasks-per-gpu")

    @property
    def grace_s(self) -> int:
        """The grace time that the job can use. Slurm signals only job steps when it begins."""
        return (self.site.grace_s or 0) if self.launch.has("srun") else 0

    @property
    def preemptible(self) -> bool:
        return self.site.preempt_mode not in ("OFF", "SUSPEND")

    @property
    def launcher_kills_workers(self) -> bool:
        """Whether a launcher such as torchrun gets the SIGTERM, and kills its workers soon after."""
        return self.launch.has("launcher") and not self.launch.has("run")

    @property
    def may_outlive_shell(self) -> bool:
        """Whether Slurm can lose track of a Python with no srun. `timeout` leaves the process group."""
        return self.site.tracker == "linuxproc" or (
            self.site.tracker == "pgid" and self.launch.has("timeout")
        )

    def seconds_after_term(self, grace_s: int = 0) -> int:
        seconds = grace_s + self.site.kill_wait_s
        return min(seconds, LAUNCHER_WAIT_S) if self.launcher_kills_workers else seconds

    @property
    def is_singleton(self) -> bool:
        return "singleton" in (self.directives.value("dependency") or "")

    @property
    def array_runs_in_turn(self) -> bool:
        """Whether the script is an array whose tasks follow one another, and do not ask which they are."""
        array = self.directives.value("array") or ""
        commands = re.sub(r"(?m)^\s*(#|echo\b).*", "", self.source.text)
        asks = "SLURM_ARRAY_TASK_ID" in commands + str(self.launch.arguments) or self.code.reads_task_id
        return array.endswith("%1") and bool(re.search("[-,]", array)) and not asks
