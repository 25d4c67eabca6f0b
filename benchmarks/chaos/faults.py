"""The single faults, each with what must come of it. The expectations are those of docs/failures.md."""

import dataclasses

LOCAL = ("ranks", "preempt run --restart")
SLURM = ("srun python", "srun preempt run")
RUN = ("preempt run --restart", "srun preempt run")
ANY = LOCAL + SLURM
COVERED = (*SLURM, "preempt run --restart")
"""The launches that answer for a job outside its guard."""

IN_A_STEP = ("forward", "collective")
BEFORE = ("imports", "preparation")
AFTER = ("evaluation",)
DEATHS = ("KILL", "ABRT", "SEGV", "BUS")
DISK_HITS = ("ESTALE", "EIO", "full disk", "short stall", "stall")


@dataclasses.dataclass(frozen=True)
class Fault:
    hits: tuple[str, ...]
    """What `Injector` does, in this order."""
    launches: tuple[str, ...]
    phases: tuple[str, ...] = IN_A_STEP
    ends: tuple[str, ...] = ("again",)
    """How the attempt may end. "again" is a requeue, a restart, or with no launcher exit 75 on all ranks."""
    saves: bool = False
    """Whether the step that was hit must be in a checkpoint afterwards."""
    endless: bool = False
    """The phase never ends by itself, like work that takes longer than the job has left."""
    retried: bool = False
    """Whether `preempt run --retry` answers it on the same nodes."""
    one_rank: bool = False
    weight: float = 1


FAULTS = {
    "warning": Fault(("USR2",), ANY, saves=True),
    "termination": Fault(("TERM",), LOCAL, ends=("terminated",), saves=True),
    "preemption": Fault(("preemption",), SLURM, saves=True, weight=2),
    "time limit": Fault(("time limit",), SLURM, saves=True, weight=0.7),
    **{f"all ranks die of {name}": Fault((name,), RUN, retried=True, weight=2.5) for name in DEATHS},
    "one rank is killed": Fault(("KILL",), ("srun preempt run",), retried=True, one_rank=True, weight=3),
    "hardware error": Fault(("ECC",), ANY, ("forward",), weight=0.6),
    "ESTALE": Fault(("ESTALE",), ANY, ("forward",), retried=True, weight=0.6),
    "EIO": Fault(("EIO",), ANY, ("forward",), retried=True, weight=0.6),
    "warning, full disk": Fault(("full disk", "USR2"), ANY, weight=0.6),
    "preemption, full disk": Fault(("full disk", "preemption"), SLURM),
    "warning, short stall": Fault(("short stall", "USR2"), ANY, saves=True, weight=0.6),
    "preemption, stalled disk": Fault(("stall", "preemption"), SLURM),
    "warning, paused controller": Fault(("pause", "USR2"), SLURM, saves=True),
    "preemption, paused controller": Fault(("preemption", "pause"), SLURM, saves=True),
    "early warning": Fault(("USR2",), COVERED, BEFORE),
    "early preemption": Fault(("preemption",), SLURM, BEFORE),
    "preemption in a long start": Fault(("preemption",), SLURM, BEFORE, endless=True),
    "time limit in a long start": Fault(("time limit",), SLURM, BEFORE, endless=True, weight=0.7),
    "late warning": Fault(("USR2",), COVERED, AFTER, ends=("completed",), weight=0.5),
    "late preemption": Fault(("preemption",), SLURM, AFTER, ends=("completed", "again"), weight=0.7),
    "preemption in a long evaluation": Fault(("preemption",), SLURM, AFTER, endless=True, weight=2),
    "warning in a long evaluation": Fault(("near the limit", "USR2"), SLURM, AFTER, endless=True),
    "time limit in a long evaluation": Fault(("time limit",), SLURM, AFTER, endless=True),
}
