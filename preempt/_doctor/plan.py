"""Predicts what preemption, the time limit and scancel would do to one launch line on one cluster.

Each prediction answers three questions. Which signal does Slurm send, and does it reach Python? Is the time
between that signal and SIGKILL enough for a save? And does Slurm, or the guard, requeue the job?
"""

from __future__ import annotations

import dataclasses
import math

from preempt._doctor import signal_path
from preempt._doctor.directives import Directives, Request, parse_request, parse_time
from preempt._doctor.launch import Launch, Layer
from preempt._doctor.report import Prediction
from preempt._doctor.saves import PastSave
from preempt._doctor.signal_path import SignalPath
from preempt._doctor.site import Site
from preempt._doctor.source import ScriptText
from preempt.config import Config

POLL_S = 30
"""How often Slurm looks at time limits, and so how early `--signal` can come."""
LAUNCHER_WAIT_S = 30
"""How long torchrun gives its workers after it has passed on a SIGTERM."""
MAX_LEAD_S = 65535
_IGNORED_BY_DEFAULT = ("URG", "CONT")
_FINAL_STOP = SignalPath("kills", "stops the job for good: saved, but not requeued")


@dataclasses.dataclass(frozen=True)
class JobPlan:
    source: ScriptText
    directives: Directives
    launch: Launch
    config: Config
    site: Site
    save: PastSave | None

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
    def requeues(self) -> bool:
        return self.slurm_requeues and self.config.requeue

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
        return (
            "in a container the deadline timer may have no squeue to ask"
            if self.launch.has("container")
            else None
        )

    @property
    def warning(self) -> SignalPath:
        """Where the signal that `--signal` asks for ends up, and what it does there."""
        if not (request := self.request):
            return SignalPath("unheard")
        if self.mismatch and request.signal in _IGNORED_BY_DEFAULT:
            return self.mismatch
        found = signal_path.warning(self.launch, request.signal, batch=request.batch)
        return self.mismatch if self.mismatch and found.fate == "arrives" else found

    @property
    def mismatch(self) -> SignalPath | None:
        """What Python does with a signal that is not the guard's."""
        if not self.request or self.request.signal == self.config.signal:
            return None
        if self.request.signal in _IGNORED_BY_DEFAULT:
            return SignalPath("unheard", "is ignored")
        if self.config.mode == "managed" and self.request.signal in ("USR1", "USR2"):
            return SignalPath("unheard", "only saves, and training goes on")
        if self.config.mode == "managed" and self.request.signal in ("TERM", "INT"):
            return _FINAL_STOP
        return SignalPath("kills", "stops Python with nothing saved")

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

    def seconds_after_term(self, grace_s: int = 0) -> int:
        seconds = grace_s + self.site.kill_wait_s
        return min(seconds, LAUNCHER_WAIT_S) if self.launcher_kills_workers else seconds

    def outcomes(self) -> dict[str, Prediction]:
        cancelled = self._predict(
            signal_path.termination(self.launch), "SIGTERM", self.seconds_after_term(), False
        )
        return {"preemption": self._preemption(), "time_limit": self._time_limit(), "scancel": cancelled}

    def _preemption(self) -> Prediction:
        site = self.site
        if not self.preemptible:
            verb = "suspends jobs and resumes them" if site.preempt_mode == "SUSPEND" else "does not preempt"
            return Prediction(f"partition {site.partition} {verb}, so nothing is lost.")
        path, name = signal_path.termination(self.launch), "SIGTERM"
        if site.sends_user_signal and self.request and self.warning.fate != "unheard":
            path, name = self.warning, f"SIG{self.request.signal}"
        by_slurm = self.slurm_requeues and site.preempt_mode == "REQUEUE"
        by_us = self.requeues and self.grace_s > 0 and path.fate != "kills"
        known = site.preempt_mode is not None or not self.slurm_requeues
        outcome = self._predict(
            path, name, self.seconds_after_term(self.grace_s), by_slurm or by_us if known else None
        )
        if site.grace_s is None:
            detail = "The grace time is unknown, and counted as none."
        elif site.grace_s and not self.grace_s:
            detail = (
                f"The {site.grace_s} s of grace time pass unnoticed, as Slurm tells only what srun starts."
            )
        else:
            detail = f"Grace time is {site.grace_s} s, and KillWait {site.kill_wait_s} s."
        return dataclasses.replace(outcome, text=f"{outcome.text} {detail}")

    def _time_limit(self) -> Prediction:
        if self.limit_s == math.inf:
            return Prediction("the job has none.")
        request, path = self.request, self.warning
        if request and path.fate != "unheard":
            name = f"SIG{request.signal}, due {request.lead_s} s before the limit,"
            if path is _FINAL_STOP:
                return Prediction(f"{name} {path.why}.", request.lead_s, True, False)
            return self._predict(path, name, request.lead_s, self.requeues and path.fate != "kills")
        if self.no_timer:
            outcome = self._predict(
                signal_path.termination(self.launch), "SIGTERM", self.seconds_after_term(), False
            )
            return dataclasses.replace(outcome, text=f"no warning stops the job. {outcome.text}")
        # The timer scales its margin to the limit and to the saves that it has measured.
        text = "no warning stops the job, so the guard's own timer saves ahead of the limit."
        return Prediction(f"{text} {_requeue_sentence(self.requeues)}", self.good_lead_s, True, self.requeues)

    def _predict(self, path: SignalPath, name: str, seconds: int, comes_back: bool | None) -> Prediction:
        if path.fate in ("kills", "unheard"):
            return Prediction(f"{name} {path.why}. {_requeue_sentence(comes_back)}", 0, False, comes_back)
        fits = self.save_s <= seconds
        text = f"{name} {path.why or 'reaches Python'}, which leaves {seconds} s to finish the step and save"
        text += "." if fits else f": too little, as that takes {self.save_s:.0f} s."
        saves = None if fits and path.fate == "unsure" else fits
        return Prediction(f"{text} {_requeue_sentence(comes_back)}", seconds, saves, comes_back)


def _requeue_sentence(comes_back: bool | None) -> str:
    if comes_back is None:
        return "The job comes back, unless the site cancels it with no grace time."
    return "The job is requeued." if comes_back else "The job does not come back."
