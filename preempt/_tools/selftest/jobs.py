"""Submits the selftest's jobs, follows their states, and cancels those that are left at the end.

The jobs get names with a random prefix, and we ask Slurm only about those names. So we never touch another
job. We also find a job whose id we never heard, because Ctrl-C came while sbatch was running.
"""

from __future__ import annotations

import dataclasses
import os
import re
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from preempt._base.log import log
from preempt._job.slurm.client import run_command
from preempt.errors import PreemptError

GONE = "gone"
"""Our own state for a job that squeue no longer lists."""
_FINAL_STATES = (
    "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "OUT_OF_MEMORY", "DEADLINE",
    "BOOT_FAIL", GONE,
)  # fmt: skip
# To spare Slurm's controller, the pause between two calls of squeue grows while no job changes.
_SHORTEST_PAUSE_S = 3.0
_LONGEST_PAUSE_S = 15.0
_PAUSE_GROWTH = 1.2
_CLEAN_UP_TIMEOUT_S = 120.0
_DROPPED_VARIABLES = (
    "SBATCH_ARRAY_INX", "SBATCH_WAIT", "SBATCH_CLUSTERS", "SBATCH_NO_REQUEUE", "SBATCH_ERROR",
)  # fmt: skip
"""These would set options of sbatch that break the selftest."""


@dataclasses.dataclass(frozen=True)
class SubmittedJob:
    """One of our jobs, as squeue last showed it."""

    id: str
    state: str = "PENDING"
    restarts: int = 0
    reason: str = ""
    """Why a pending job waits, in Slurm's words."""

    @property
    def is_over(self) -> bool:
        return self.state in _FINAL_STATES


class SelftestJobs:
    """The jobs of one selftest. Use this in a `with` block, whose end cancels the jobs that are left."""

    def __init__(self, scratch: Path, options: Sequence[str], env: Mapping[str, str]) -> None:
        self.by_name: dict[str, SubmittedJob] = {}
        """The jobs, by the short names that were given to `submit`."""
        self._scratch = scratch
        self._options = options
        self._env = {name: value for name, value in env.items() if name not in _DROPPED_VARIABLES}
        self._prefix = f"preempt-selftest-{os.urandom(4).hex()}-"
        self._slurm_names: list[str] = []
        self._asked_at = 0.0
        self._pause_s = _SHORTEST_PAUSE_S

    def __enter__(self) -> SelftestJobs:
        return self

    def __exit__(self, *_exc: object) -> None:
        """Cancel the jobs that are left, and wait until Slurm says that they have ended."""
        # A second Ctrl-C would leave jobs behind, so signals are held back until the jobs are cancelled.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
        try:
            self._cancel_all()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        # The caller removes the scratch folder next, but a job writes there until it has ended.
        deadline = time.monotonic() + _CLEAN_UP_TIMEOUT_S
        while self._unfinished() and time.monotonic() < deadline:
            time.sleep(1)
            self._cancel_all()
        ids = [job.id for job in self._unfinished()]
        if ids:
            log.warning("Slurm has not confirmed the end of all jobs. Run: scancel %s", " ".join(ids))

    def submit(self, name: str, script: Path) -> None:
        """Submit a job whose output goes to `NAME.log`. Raise `PreemptError` if sbatch refuses it."""
        slurm_name = self._prefix + name
        self._slurm_names.append(slurm_name)  # This comes first, in case we are interrupted in sbatch.
        command = [
            "sbatch",
            *self._options,
            f"--job-name={slurm_name}",
            f"--chdir={self._scratch}",
            f"--output={_escape_for_output(self._scratch / f'{name}.log')}",
            "--open-mode=append",
            "--parsable",
            str(script),
        ]
        reply = run_command(command, timeout_s=120, env=self._env)
        job_id = re.search(r"^\d+", reply.out, re.MULTILINE)
        if not reply.ok or job_id is None:
            raise PreemptError(
                f"sbatch refused the job: {reply.err or reply.out}\n"
                "Give the options that your site asks for, as in: preempt selftest -- --account=NAME"
            )
        self.by_name[name] = SubmittedJob(job_id[0])

    def cancel(self, name: str) -> None:
        run_command(["scancel", self.by_name[name].id], timeout_s=30)
        self._pause_s = _SHORTEST_PAUSE_S

    def refresh(self) -> None:
        """Update `by_name`, unless Slurm was asked only a moment ago. It is cheap to call this often."""
        if time.monotonic() - self._asked_at <= self._pause_s:
            return
        before = dict(self.by_name)
        self._ask_slurm()
        if self.by_name == before:
            self._pause_s = min(_PAUSE_GROWTH * self._pause_s, _LONGEST_PAUSE_S)
        else:
            self._pause_s = _SHORTEST_PAUSE_S

    def _ask_slurm(self) -> None:
        """Update all jobs with one call of squeue. If that fails, they keep their last known states."""
        fields = "Name:|,JobId:|,State:|,RestartCnt:|,Reason:|"
        # Without `--all`, squeue leaves out the jobs in hidden partitions.
        only_ours = ["--me", "--all", f"--name={','.join(self._slurm_names)}"]
        reply = run_command(["squeue", "-h", *only_ours, "-t", "all", "-O", fields], timeout_s=30)
        self._asked_at = time.monotonic()
        if not reply.ok:
            return

        # Slurm forgets a job some time after its end. If we have seen how it ended, we keep that state.
        jobs = dict(self.by_name)
        for name, job in self.by_name.items():
            if not job.is_over:
                jobs[name] = dataclasses.replace(job, state=GONE)
        rows = re.findall(rf"^{self._prefix}(\w+)\|(\d+)\|(\w+)\|(\d+)\|(.*)\|", reply.out, re.MULTILINE)
        for name, job_id, state, restarts, reason in rows:
            jobs[name] = SubmittedJob(job_id, state, int(restarts), reason)
        self.by_name = jobs

    def _unfinished(self) -> list[SubmittedJob]:
        return [job for job in self.by_name.values() if not job.is_over]

    def _cancel_all(self) -> None:
        """Cancel each job that has not ended, unless Slurm is already ending it."""
        if self._slurm_names:
            self._ask_slurm()
        ids = [job.id for job in self._unfinished() if job.state != "COMPLETING"]
        if ids:
            run_command(["scancel", *ids], timeout_s=30)


def _escape_for_output(path: Path) -> str:
    """Return the path in the form in which `--output` takes it literally, and not as a pattern."""
    text = str(path)
    if "\\" in text:
        return text.replace("\\", "\\\\")  # Slurm expands no % in a pattern that has a backslash.
    return text.replace("%", "%%")
