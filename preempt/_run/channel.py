"""How a supervisor (`preempt run`, `preempt.spawn`) talks to the guards below it: a small folder.

Signals would have to pass through shells and launchers that die of them, and are lost on a process
that is still importing. A file keeps a signal until it is read, also in a container or on another node.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from preempt import _process
from preempt._outcome import Outcome
from preempt._run import run_dir
from preempt._run.files import read_json, write_json
from preempt._run.job import current_job
from preempt.errors import PreemptError

ENV = "_PREEMPT_CHANNEL"
_OUTCOME = "ending.json"
_bound: set[Path] = set()


def make_folder() -> Path:
    """A new channel: in a Slurm job on the shared disk, which containers and other nodes see too."""
    name = f".launch-{os.urandom(6).hex()}"
    job = current_job()
    for parent in (
        *([run_dir.slurm_folder(job)] if job else []),
        Path(os.environ.get("TMPDIR") or "/tmp"),
        Path.cwd(),
    ):
        with contextlib.suppress(OSError):
            parent.mkdir(parents=True, exist_ok=True)
            (parent / name).mkdir(mode=0o700)
            (parent / name / "signals").touch()  # Now, because NFS remembers that a name was missing.
            return parent.absolute() / name
    raise PreemptError("no folder is writable for the launcher's few files. Set TMPDIR to one that is.")


class Channel:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._heard = 0
        self._presence = folder / f"up-{os.urandom(6).hex()}"

    @classmethod
    def inherited(cls) -> Channel | None:
        folder = os.environ.get(ENV)
        return cls(Path(folder)) if folder and os.path.isdir(folder) else None

    # The supervisor's side.

    def send(self, signum: int) -> None:
        with contextlib.suppress(OSError), (self.folder / "signals").open("ab") as file:
            file.write(bytes([signum]))

    def set_end_time(self, end_time: float) -> None:
        self._write("end-time.json", {"at": end_time})

    def has_listener(self, *, trust_remote: bool = True) -> bool:
        """Whether a guard is up. One that was killed leaves its file, which shows only on this host."""
        for path in self.folder.glob("up-*"):
            state = _process.state(identity) if (identity := read_json(path)) else "X"
            if trust_remote if state is None else state not in _process.GONE:
                return True
        return False

    def remove(self) -> None:
        import shutil

        shutil.rmtree(self.folder, ignore_errors=True)

    def outcome(self) -> Outcome | None:
        """The latest outcome, unless that is a success which leaves another run stopped."""
        found = read_json(self.folder / _OUTCOME)
        if found is not None and not found["code"]:
            found = next(filter(None, map(read_json, sorted(self.folder.glob("stop-*")))), found)
        return Outcome.from_json(found) if found else None

    # The side of a guard, or of a supervisor below another.

    def arrive(self) -> None:
        self._write(self._presence.name, _process.identity())

    def receive(self) -> bytes:
        """The signals that are new to this reader, including any from before it arrived."""
        try:
            new = (self.folder / "signals").read_bytes()[self._heard :]
        except OSError:
            return b""
        self._heard += len(new)
        return new

    def end_time(self) -> float | None:
        return (read_json(self.folder / "end-time.json") or {}).get("at")

    def report(self, outcome: Outcome, *, binding: bool = False) -> None:
        """Tell the supervisor how an attempt has ended.

        After a `binding` report, this process has been told that the job will come back. The supervisor
        may have yet to requeue it, so only another stop replaces that report.
        """
        if self.folder in _bound and not outcome.is_a_stop:
            return
        if binding:
            _bound.add(self.folder)
        self._write(_OUTCOME, outcome.to_json())
        if outcome.progress.run_dir is None:
            return
        # A wrapper may go on to other trainings after a stop, so each run's stop is kept until it finishes.
        name = f"stop-{run_dir.tag(outcome.progress.run_dir)}"
        # Outside a job, the ranks that torchrun starts after a lost one finish in a new folder.
        replaced = outcome.context.failure and run_dir.job_folder(current_job()) is None
        if outcome.is_a_stop and not replaced:
            self._write(name, outcome.to_json())
        elif outcome.code == 0:
            with contextlib.suppress(OSError):
                (self.folder / name).unlink()

    def leave(self) -> None:
        with contextlib.suppress(OSError):
            self._presence.unlink()

    def _write(self, name: str, data: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            write_json(self.folder / name, data)
