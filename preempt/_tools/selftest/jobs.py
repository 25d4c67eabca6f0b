"""Submits the selftest's jobs, follows them, and sees that none outlives it. It touches no other job."""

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

_OVER = re.compile(
    "COMPLETED|FAILED|CANCELLED|TIMEOUT|PREEMPTED|NODE_FAIL|OUT_OF_MEMORY|DEADLINE|BOOT_FAIL|gone"
)
_ASK_EVERY_S = 3.0, 15.0
"""At first, and at most while nothing changes."""
_CLEAN_UP_S = 120.0
_REFUSED = ("SBATCH_ARRAY_INX", "SBATCH_WAIT", "SBATCH_CLUSTERS", "SBATCH_NO_REQUEUE", "SBATCH_ERROR")


def _literal(path: Path) -> str:
    """As a pattern for `--output`. Slurm expands no % in one that has a backslash."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


@dataclasses.dataclass(frozen=True)
class Submitted:
    id: str
    state: str = "PENDING"
    """Slurm's, or "gone" once it has forgotten the job."""
    restarts: int = 0
    reason: str = ""

    @property
    def is_over(self) -> bool:
        return bool(_OVER.fullmatch(self.state))


class Jobs:
    """A context manager. The jobs have random names, which find one whose sbatch was interrupted."""

    def __init__(self, scratch: Path, options: Sequence[str], env: Mapping[str, str]) -> None:
        self._scratch, self._options = scratch, options
        self._env = {name: value for name, value in env.items() if name not in _REFUSED}
        self._prefix = f"preempt-selftest-{os.urandom(4).hex()}-"
        self._names: list[str] = []
        self._asked_at, self._pause_s = 0.0, _ASK_EVERY_S[0]
        self.by_name: dict[str, Submitted] = {}

    def __enter__(self) -> Jobs:
        return self

    def __exit__(self, *_exc: object) -> None:
        # A second Ctrl-C would leave jobs behind, so it waits until they are cancelled.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
        try:
            self._cancel_all()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        deadline = time.monotonic() + _CLEAN_UP_S
        while self._unfinished() and time.monotonic() < deadline:  # They still write in the folder.
            time.sleep(1)
            self._cancel_all()
        if left := self._unfinished():
            log.warning("Slurm has not confirmed the end of all jobs. Run: scancel %s", " ".join(left))

    def submit(self, name: str, script: Path) -> None:
        self._names.append(self._prefix + name)
        output = _literal(self._scratch / f"{name}.log")
        ours = [f"--job-name={self._names[-1]}", f"--chdir={self._scratch}", f"--output={output}"]
        command = ["sbatch", *self._options, *ours, "--open-mode=append", "--parsable", str(script)]
        reply = run_command(command, timeout_s=120, env=self._env)
        if not (reply.ok and (found := re.search(r"^\d+", reply.out, re.MULTILINE))):
            raise PreemptError(
                f"sbatch refused the job: {reply.err or reply.out}\n"
                "Give the options that your site asks for, as in: preempt selftest -- --account=NAME"
            )
        self.by_name[name] = Submitted(found[0])

    def cancel(self, name: str) -> None:
        run_command(["scancel", self.by_name[name].id], timeout_s=30)
        self._pause_s = _ASK_EVERY_S[0]

    def refresh(self) -> None:
        """Ask Slurm about all jobs at once, if it has not been asked just now."""
        if time.monotonic() - self._asked_at > self._pause_s:
            before = dict(self.by_name)
            self._ask()
            longer_s = min(1.2 * self._pause_s, _ASK_EVERY_S[1])
            self._pause_s = longer_s if self.by_name == before else _ASK_EVERY_S[0]

    def _ask(self) -> None:
        fields = "Name:|,JobId:|,State:|,RestartCnt:|,Reason:|"
        ours = ["--me", "--all", f"--name={','.join(self._names)}"]  # `--all` is for hidden partitions.
        command = ["squeue", "-h", *ours, "-t", "all", "-O", fields]
        reply = run_command(command, timeout_s=30)
        self._asked_at = time.monotonic()
        if reply.ok:
            rows = re.findall(rf"^{self._prefix}(\w+)\|(\d+)\|(\w+)\|(\d+)\|(.*)\|", reply.out, re.MULTILINE)
            gone = {name: dataclasses.replace(job, state="gone") for name, job in self.by_name.items()}
            over = {name: job for name, job in self.by_name.items() if job.is_over}
            now = {name: Submitted(id, state, int(count), why) for name, id, state, count, why in rows}
            self.by_name = gone | over | now

    def _unfinished(self) -> list[str]:
        return [job.id for job in self.by_name.values() if not job.is_over]

    def _cancel_all(self) -> None:
        if self._names:
            self._ask()
        if ids := [job.id for job in self.by_name.values() if not job.is_over and job.state != "COMPLETING"]:
            run_command(["scancel", *ids], timeout_s=30)
