"""What Slurm and the guard do to a job, step by step, as a model that `interpreter` runs the script against.

Each method takes one state of the job and returns the states that can follow. It returns several where the
result is a race, or depends on something that cannot be read.
"""

from __future__ import annotations

import dataclasses
import signal as signals
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from preempt._doctor import signal_path
from preempt._doctor.plan import JobPlan
from preempt._doctor.signal_path import SignalPath
from preempt._outcome import AGAIN, INTERRUPTED, TERMINATED

Status = Literal["running", "in grace", "requeued", "cancelled", "out of time", "ended"]
TIMED_OUT = 124
"""The exit code of `timeout`."""


@dataclasses.dataclass(frozen=True)
class Stimulus:
    """Something that happens to a job while it trains."""

    kind: Literal["steps", "shell", "timer", "timeout", "end", "exit"]
    """`steps` and `shell` say whom Slurm signals. With `end` Slurm ends the job; with `exit` Python does."""
    name: str
    seconds: float = 0
    """The time that it leaves for a save."""
    signal: str = "TERM"
    status: Status | None = None
    code: int = 0


@dataclasses.dataclass(frozen=True, order=True)
class Submission:
    """A line of the script that requeues the job, or submits its successor."""

    start: int
    end: int
    needs: Literal["", "ok", "notok"] = ""
    """How this job must end for the successor to start."""


@dataclasses.dataclass(frozen=True)
class ModelJob:
    upcoming: tuple[Stimulus, ...]
    latest: Stimulus | None = None
    status: Status = "running"
    training: Literal["unstarted", "running", "saving", "over"] = "unstarted"
    code: int = 0
    """The exit code of the launch line, once training is over."""
    means_to_requeue: bool = False
    saved: bool = False
    stopped_by: Stimulus | None = None
    for_shell: tuple[str, ...] = ()
    """The signals that the batch shell has yet to act on."""
    requeued_by: Submission | None = None
    successors: frozenset[Submission] = frozenset()
    unfollowed: str = ""
    """A command that has run, and that may have brought the job back."""
    is_lucky: bool = False
    """Python has outlived the process above it, which nobody should count on."""
    script_code: int | None = None
    story: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    @property
    def is_alive(self) -> bool:
        return self.status in ("running", "in grace")

    @property
    def is_training(self) -> bool:
        return self.training in ("running", "saving")

    def tell(self, sentence: str) -> ModelJob:
        return self if sentence in self.story else replace(self, story=(*self.story, sentence))


def killed_by(signal: str) -> int:
    """A shell's code for a command that a signal has killed."""
    return 128 + getattr(signals, f"SIG{signal}", 0)


@dataclasses.dataclass(frozen=True)
class JobModel:
    plan: JobPlan

    def advance(self, job: ModelJob) -> Iterator[ModelJob]:
        """Let time pass, while the script waits for training."""
        if job.training == "saving":
            yield from self._finish_saving(job)
        elif not job.is_alive or not job.upcoming:
            yield replace(job, training="over", for_shell=("KILL",))
        else:
            yield from self._happen(replace(job, upcoming=job.upcoming[1:], latest=job.upcoming[0]))

    def _happen(self, job: ModelJob) -> Iterator[ModelJob]:
        now, launch = job.latest, self.plan.launch
        assert now is not None
        if now.kind == "steps":
            yield from self.signal_steps(replace(job, status=now.status or job.status), now.signal, now.name)
        elif now.kind == "shell" and launch.replaces_shell:
            yield from self._deliver(job, signal_path.follow(launch.layers, now.signal), now.signal, now.name)
        elif now.kind == "shell":
            yield replace(job.tell(f"{now.name} goes to the batch shell alone."), for_shell=(now.signal,))
        elif now.kind == "timer":
            yield self._stop(job.tell(f"{now.name} saves ahead of the limit."), AGAIN)
        elif now.kind == "timeout":
            yield from self._time_out(job, now)
        elif now.kind == "end":
            yield from self.end(job, now.status or "ended")
        else:
            yield replace(job, training="over", code=now.code)

    def _time_out(self, job: ModelJob, now: Stimulus) -> Iterator[ModelJob]:
        launch = self.plan.launch
        timeout = launch.first("timeout")
        assert timeout is not None
        path = self._forwarded(launch.layers.index(timeout) + 1, now.signal)
        for after in self._deliver(job, path, now.signal, now.name):
            # A supervisor above it reports the guard's exit code, whatever the command's own.
            hidden = timeout.keeps_code or (launch.is_above("run", "timeout") and path.fate == "arrives")
            yield after if hidden or after.training == "running" else replace(after, code=TIMED_OUT)

    def _forwarded(self, depth: int, signal: str) -> SignalPath:
        """The path of a signal that a process of the job sends to the layer at `depth`."""
        launch = self.plan.launch
        above = [layer.kind for layer in launch.layers[:depth]]
        path = signal_path.follow(launch.layers[depth:], signal)
        if path.fate == "arrives" and launch.has("srun") and "srun" not in above:
            return signal_path.to_tasks(launch, signal, self.plan.site.reach)
        return path

    def signal_steps(self, job: ModelJob, signal: str, name: str) -> Iterator[ModelJob]:
        path = signal_path.to_tasks(self.plan.launch, signal, self.plan.site.reach)
        return self._deliver(job, path, signal, name)

    def signal_launch(self, job: ModelJob, signal: str, *, surely: bool) -> Iterator[ModelJob]:
        """The script's `kill`, for the command that it has started in the background."""
        if job.training == "saving" or not surely:
            yield job
        if signal == "KILL" and job.is_training:
            yield from self._kill(job.tell("The script kills the training."), signal)
        elif job.training == "saving" and self._forwarded(1, signal).fate == "kills":
            yield from self._kill(job.tell(f"The script's SIG{signal} may cut the save short."), signal)
        elif job.training != "saving":
            yield from self._deliver(job, self._forwarded(1, signal), signal, f"The script's SIG{signal}")

    def _deliver(self, job: ModelJob, path: SignalPath, signal: str, name: str) -> Iterator[ModelJob]:
        if job.training != "running":
            yield job
            return
        if path.fate == "arrives":
            yield from self._react(job, signal, name)
            return
        told = job.tell(f"{name} {path.why}.")
        if path.fate != "unheard":
            yield from self._kill(told, signal)
        if path.fate != "kills":
            yield told
        # linuxproc signals all descendants, and then loses track of those whose parent has died.
        if path.fate == "unsure" or (path.fate == "kills" and self.plan.site.tracker == "linuxproc"):
            yield from self._react(
                replace(told, is_lucky=told.is_lucky or path.fate == "kills"), signal, name
            )

    def _react(self, job: ModelJob, signal: str, name: str) -> Iterator[ModelJob]:
        """What Python does with a signal."""
        plan = self.plan
        path = plan.in_python(signal)
        if path.fate == "unsure":
            job = job.tell(f"{name} {path.why}.")
            yield job
        elif path.fate != "arrives":
            job = job.tell(f"{name} {path.why}.")
            yield from self._kill(job, signal) if path.fate == "kills" else [job]
            return
        elif plan.config.mode != "managed" and job.status == "cancelled":
            yield replace(job.tell(f"{name} ends Lightning with no save."), training="over", code=TERMINATED)
            return
        else:
            job = job.tell(f"{name} reaches Python, which saves.")
        if job.status in ("cancelled", "ended"):
            yield self._stop(job, TERMINATED)
        elif signal == plan.config.signal or (signal == "TERM" and job.status != "running"):
            yield self._stop(job, AGAIN)
        else:
            job = job.tell(f"The guard takes SIG{signal} as an order to stop for good.")
            yield self._stop(job, INTERRUPTED if signal == "INT" else TERMINATED)

    def _stop(self, job: ModelJob, code: int) -> ModelJob:
        return replace(
            job, training="saving", code=code, means_to_requeue=code == AGAIN, stopped_by=job.latest
        )

    def _kill(self, job: ModelJob, signal: str) -> Iterator[ModelJob]:
        job = replace(job, training="over", code=killed_by(signal), stopped_by=job.stopped_by or job.latest)
        yield job
        if self.plan.launch.has("launcher") and job.is_alive:
            # Workers that outlive their launcher take that for a lost rank.
            yield from self._requeue_from_python(replace(job, is_lucky=True))

    def _finish_saving(self, job: ModelJob) -> Iterator[ModelJob]:
        job = replace(job, training="over", saved=True)
        if not job.means_to_requeue or self.plan.container:
            yield job
        if job.means_to_requeue:
            yield from self._requeue_from_python(job)

    def _requeue_from_python(self, job: ModelJob) -> Iterator[ModelJob]:
        if self.plan.config.requeue and job.status not in ("cancelled", "ended"):
            return self.requeue(job, None)
        return iter([job])

    def requeue(self, job: ModelJob, by: Submission | None) -> Iterator[ModelJob]:
        """A plain `scontrol requeue`, which acts on a job in any state."""
        if job.status == "requeued" or not self.plan.slurm_requeues:
            return iter([job])
        job = replace(job.tell("The script requeues the job.") if by else job, requeued_by=by)
        return self.end(job, "requeued")

    def end(self, job: ModelJob, status: Status) -> Iterator[ModelJob]:
        """Slurm takes the allocation away, with SIGTERM for all."""
        plan, launch = self.plan, self.plan.launch
        was_alive, job = job.is_alive, replace(job, status=status)
        if not was_alive:
            return iter([job])
        if job.training == "running":
            job = replace(job, latest=Stimulus("end", "SIGTERM", plan.seconds_after_term()))
        if not launch.replaces_shell:
            job = replace(job, for_shell=(*job.for_shell, "TERM"))
        if launch.has("srun") or launch.replaces_shell:
            path = signal_path.termination(launch, plan.site.reach)
        elif plan.site.reach != "task":
            path = signal_path.follow(launch.layers[1:], "TERM", plan.site.reach)
        elif launch.has("opaque"):
            path = signal_path.to_tasks(launch, "TERM", plan.site.reach)
        else:
            return iter([job])
        return self._deliver(job, path, "TERM", "SIGTERM")

    def script_ends(self, job: ModelJob, code: int | None) -> Iterator[ModelJob]:
        """The batch shell is gone. Slurm ends the steps in good order, and kills all else at once."""
        job = replace(job, script_code=code)
        if job.is_training and job.is_alive:
            job = job.tell("The script ends before the training does, and so does the job.")
        for ended in self.end(job, "ended") if job.is_alive else [job]:
            if not ended.is_training:
                yield ended
                continue
            has_steps = self.plan.launch.has("srun")
            if not has_steps or ended.training == "running":
                lost = ended if has_steps else ended.tell("Python dies with the shell, before a save.")
                yield replace(lost, training="over", stopped_by=ended.stopped_by or ended.latest)
            if ended.training == "saving" and (has_steps or self.plan.launch.has("opaque")):
                yield from self._finish_saving(ended)
            elif not has_steps and self.plan.may_outlive_shell:
                yield from self._finish_saving(replace(ended, is_lucky=True))
