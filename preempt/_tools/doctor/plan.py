"""Joins one launch line with the directives, the guard's options and the cluster that apply to it."""

from __future__ import annotations

import dataclasses
import math
import re
from typing import Literal

from preempt._job.slurm.times import parse_time
from preempt._tools.doctor.cluster import ClusterInfo
from preempt._tools.doctor.directives import Directives
from preempt._tools.doctor.launch import Launch
from preempt._tools.doctor.saves import PastSave
from preempt._tools.doctor.slurm_options import MAX_LEAD_S, SignalRequest, parse_signal_option
from preempt.config import Config

SLURM_POLL_S = 30
"""Slurm looks at time limits this often, so the signal of `--signal` can come this much too early."""
_LAUNCHER_WAIT_S = 30
"""How long torchrun gives its workers after it has passed on a SIGTERM."""
WarningEffect = Literal["arrives", "unheard", "kills", "unknown"]
"""What the warning signal does.

It reaches the guard, or it stops nothing, or it kills the job before a save.
"""


@dataclasses.dataclass(frozen=True)
class JobPlan:
    """All that the checks need to know about one launch line.

    The properties answer their common questions.
    """

    directives: Directives
    cluster: ClusterInfo
    launch: Launch
    line: int | None
    """The number of the launch line. It is None if the script has none, and we judge our recipe instead."""
    config: Config
    """The guard's options, as far as we can read them."""
    folder: str
    """The option `dir` as it is written, with its variables. It is empty for the default folder."""
    save: PastSave | None

    # The warning signal and the time limit.

    @property
    def signal_request(self) -> SignalRequest | None:
        """What `--signal` asks for, or None if Slurm sends no warning.

        It sends none for a lead of 0 seconds.
        """
        text = self.directives.value("signal")
        if not text:
            return None
        request = parse_signal_option(text)
        if request.lead_s == 0:
            return None
        return request

    @property
    def warning_effect(self) -> WarningEffect:
        """What the warning signal does to this line."""
        request = self.signal_request
        launch = self.launch
        if request is None:
            return "unheard"
        if not request.batch and not launch.has("srun"):
            return "unheard"  # Without B:, Slurm signals only what srun has started.
        goes_to_the_shell = request.batch and not launch.has("exec")
        is_the_guards_signal = request.signal == self.config.signal

        if request.is_user_signal:
            if goes_to_the_shell or launch.receiver == "launcher":
                return "kills"  # These processes have no handler for it.
            if not launch.receiver_handles_signals:
                return "unknown"
            if is_the_guards_signal:
                return "arrives"
            return "unheard"  # The guard survives the other user signal, but does not stop for it.

        # Of any other signal, we know the effect only if it goes straight to a guard that waits for it.
        if goes_to_the_shell or not launch.receiver_handles_signals:
            return "unknown"
        if request.batch and launch.has("srun"):
            return "unknown"  # After `exec srun`, we rely on srun to pass on only USR1 and USR2.
        if is_the_guards_signal:
            return "arrives"
        return "unknown"

    @property
    def limit_s(self) -> float:
        """The shortest time limit that the job may get. It is infinite if there is none that we know of."""
        texts = [self.directives.value("time"), self.directives.value("time-min")]
        limits = [parse_time(text) for text in texts if text]
        if limits:
            return min(limits)
        return self.cluster.limit_s or math.inf

    @property
    def has_no_limit(self) -> bool:
        """Whether we know for sure that the job has no time limit."""
        limit_is_known = self.directives.has("time") or bool(self.cluster.limit_s)
        return limit_is_known and self.limit_s == math.inf

    @property
    def save_s(self) -> float:
        """How long a save takes, or 0 if we have no measurement."""
        return self.save.seconds if self.save else 0.0

    @property
    def recommended_lead_s(self) -> int:
        """The option `lead_s`, but at most a quarter of the time limit, and at least twice the save time."""
        lead_s = min(self.config.lead_s, self.limit_s / 4)
        lead_s = max(lead_s, 2 * self.save_s)
        return min(math.ceil(lead_s), MAX_LEAD_S)

    # Preemption.

    @property
    def grace_s(self) -> int:
        """The grace time that the job can use.

        When that time begins, Slurm signals only what srun has started.
        """
        if not self.launch.has("srun"):
            return 0
        return self.cluster.grace_s or 0

    def seconds_after_sigterm(self, grace_s: int = 0) -> int:
        """Return how long the guard has between SIGTERM and SIGKILL, given this much grace time."""
        seconds = grace_s + self.cluster.kill_wait_s
        if self.launch.receiver == "launcher":
            return min(seconds, _LAUNCHER_WAIT_S)
        return seconds

    # Coming back.

    @property
    def can_be_requeued(self) -> bool:
        """Whether Slurm allows this job to be requeued."""
        if self.directives.has("no-requeue"):
            return False
        return self.cluster.requeues_by_default or self.directives.has("requeue")

    @property
    def guard_may_requeue(self) -> bool:
        """Whether the guard's options allow a requeue."""
        return self.config.requeue and self.config.max_requeues > 0

    @property
    def requeues_itself(self) -> bool:
        """Whether the guard requeues the job after a stop. In a chain, the next job goes on instead."""
        if self.config.chain:
            return False
        return self.can_be_requeued and self.guard_may_requeue

    @property
    def is_all_in_a_container(self) -> bool:
        """Whether an option of sbatch puts the whole batch script into a container."""
        return self.directives.has("container-image") or self.directives.has("container")

    @property
    def container(self) -> str | None:
        """The name of a container that has no `preempt run` outside it, and so may lack Slurm's commands."""
        if self.is_all_in_a_container:
            return "the job's container"
        for layer in self.launch.layers:
            if layer.kind == "supervisor":
                return None
            if layer.kind == "container":
                return layer.program.text
        return None

    # Jobs that follow one another.

    @property
    def is_array(self) -> bool:
        """Whether the job is an array of more than one task."""
        return bool(re.search("[-,]", self.directives.value("array") or ""))

    @property
    def array_takes_turns(self) -> bool:
        """Whether the job is an array whose tasks run one at a time."""
        return self.is_array and (self.directives.value("array") or "").endswith("%1")

    @property
    def is_singleton(self) -> bool:
        """Whether jobs of this name run one at a time, because of `--dependency=singleton`."""
        return "singleton" in (self.directives.value("dependency") or "")

    @property
    def runs_one_at_a_time(self) -> bool:
        """Whether the script is submitted in a way that may be meant as a chain."""
        return self.array_takes_turns or self.is_singleton
