"""One launch line of a script, with the directives, options and cluster that apply to it."""

from __future__ import annotations

import dataclasses
import math
import re
from typing import Literal

from preempt._job.slurm.times import parse_time
from preempt._tools.doctor.directives import Directives, Request, parse_request
from preempt._tools.doctor.launch import Launch
from preempt._tools.doctor.saves import PastSave
from preempt._tools.doctor.site import Site
from preempt.config import Config

POLL_S = 30
"""How often Slurm looks at time limits, and so how early `--signal` can come."""
LAUNCHER_WAIT_S = 30
"""How long torchrun gives its workers after it has passed on a SIGTERM."""
MAX_LEAD_S = 65535
WarningFate = Literal["arrives", "unheard", "kills", "unknown"]
"""What becomes of the warning that `--signal` asks for."""


@dataclasses.dataclass(frozen=True)
class JobPlan:
    directives: Directives
    site: Site
    launch: Launch
    line: int | None
    config: Config
    folder: str
    """The option `dir` as it is written, variables included. Empty for the default."""
    save: PastSave | None

    @property
    def request(self) -> Request | None:
        """What `--signal` asks for, if Slurm would send it: with a lead of 0 it does not."""
        text = self.directives.value("signal")
        request = parse_request(text) if text else None
        return request if request and request.lead_s else None

    @property
    def warning(self) -> WarningFate:
        request, receiver = self.request, self.launch.receiver
        if not request:
            return "unheard"
        is_user_signal = request.signal in ("USR1", "USR2")
        if not self.launch.has("exec" if request.batch else "srun"):
            if not request.batch:
                return "unheard"
            return "kills" if is_user_signal else "unknown"
        if receiver == "launcher" and is_user_signal:
            return "kills"
        is_lost_in_srun = request.batch and self.launch.has("srun") and not is_user_signal
        if receiver not in ("supervisor", "python") or is_lost_in_srun:
            return "unknown"
        if request.signal == self.config.signal:
            return "arrives"
        return "unheard" if is_user_signal else "unknown"

    @property
    def limit_s(self) -> float:
        """The shortest time limit that the job may get. It is infinite if there is none that we know of."""
        given = filter(None, map(self.directives.value, ("time", "time-min")))
        return min(map(parse_time, given), default=self.site.limit_s or math.inf)

    @property
    def has_no_limit(self) -> bool:
        is_known = self.directives.get("time") or self.site.limit_s
        return bool(is_known) and self.limit_s == math.inf

    @property
    def save_s(self) -> float:
        return self.save.seconds if self.save else 0.0

    @property
    def good_lead_s(self) -> int:
        """`lead_s`, cut to a quarter of the time limit, and then raised to twice the measured save."""
        room = min(self.limit_s / 4, self.config.lead_s)
        return min(math.ceil(max(room, 2 * self.save_s)), MAX_LEAD_S)

    @property
    def slurm_requeues(self) -> bool:
        if self.directives.get("no-requeue"):
            return False
        return self.site.requeues or bool(self.directives.get("requeue"))

    @property
    def requeues_itself(self) -> bool:
        config = self.config
        return self.slurm_requeues and config.requeue and config.max_requeues > 0 and not config.chain

    @property
    def container(self) -> str | None:
        """What may keep Slurm's commands from the job: a container with no `preempt run` outside it."""
        if self.directives.get("container-image") or self.directives.get("container"):
            return "the job's container"
        for layer in self.launch.layers:
            if layer.kind in ("container", "supervisor"):
                return layer.program.text if layer.kind == "container" else None
        return None

    @property
    def grace_s(self) -> int:
        """The grace time that the job can use. Slurm signals only job steps when it begins."""
        return (self.site.grace_s or 0) if self.launch.has("srun") else 0

    @property
    def preemptible(self) -> bool:
        return self.site.preempt_mode not in ("OFF", "SUSPEND")

    def seconds_after_term(self, grace_s: int = 0) -> int:
        seconds = grace_s + self.site.kill_wait_s
        return min(seconds, LAUNCHER_WAIT_S) if self.launch.receiver == "launcher" else seconds

    @property
    def is_array(self) -> bool:
        return bool(re.search("[-,]", self.directives.value("array") or ""))

    @property
    def array_takes_turns(self) -> bool:
        return self.is_array and (self.directives.value("array") or "").endswith("%1")

    @property
    def is_singleton(self) -> bool:
        return "singleton" in (self.directives.value("dependency") or "")
