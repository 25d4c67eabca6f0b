"""Starts the command in a scratch folder, apart from real runs and real jobs, and never waits for ever."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from preempt._base.launch_context import RunContext
from preempt._base.outcome import TERMINATED
from preempt._job.state import channel
from preempt._job.supervisor import process_tree
from preempt._tools.drill import orders, trace
from preempt._tools.drill.protection import srun
from preempt._tools.drill.protection.setup import Protection, protect
from preempt._tools.drill.trace import Event
from preempt.errors import PreemptError

# The digests slow each step, and the drill has a timeout of its own.
_OVERRIDE = {"dir": None, "max_requeues": 1000, "hang_timeout_s": "off"}
_REFUSE = 'echo "preempt: the drill does not run: ${0##*/} $*" >&2\nexit 1\n'
_ONLY_SHOW = 'for word; do case $word in -*) ;; show|ping) exec {} "$@";; *) break;; esac; done\n'


@dataclasses.dataclass(frozen=True)
class Execution:
    events: list[Event]
    code: int | None
    """None if it fell silent, and was ended."""
    log: Path

    def tail(self, lines: int = 15) -> str:
        with self.log.open("rb") as file:
            file.seek(max(self.log.stat().st_size - 16384, 0))
            found = file.read().decode(errors="replace").rstrip().split("\n")
        # A progress bar draws itself many times on one line.
        found = [line.rstrip("\r").rpartition("\r")[2] for line in found]
        # torchrun ends with a page of its own, below the worker's error.
        noise = (n for n, line in enumerate(found) if "elastic/multiprocessing/api.py" in line and n)
        return "\n".join(found[: next(noise, None)][-lines:])


@contextlib.contextmanager
def scratch_folder(parent: Path | None, *, keep: bool, prefix: str = ".preempt-drill-") -> Iterator[Path]:
    """By default in the working folder, which other nodes see, and whose disk real saves will go to."""
    try:
        where = parent or (Path.cwd() if os.access(".", os.W_OK) else None)
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=where)).resolve()
    except OSError as error:
        raise PreemptError(
            f"no scratch folder can be made in {parent or '.'}: {error.strerror}. "
            "Set --scratch to a writable folder."
        ) from None
    try:
        yield folder
    finally:
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)


class Stage:
    def __init__(
        self,
        command: Sequence[str],
        scratch: Path,
        timeout_s: float,
        watch: Callable[[str, Event], None],
        env: Mapping[str, str],
        *,
        protects_files: bool,
    ) -> None:
        self.protection = Protection()
        """That of the latest run."""
        self._protects_files = protects_files
        self._run_cleanup = contextlib.ExitStack()
        self._scratch = scratch
        self._timeout_s = timeout_s
        self._watch = watch
        commands = _replace_commands(scratch, protects_files=protects_files)
        stand_in = commands / os.path.basename(command[0])  # Also for a full path, such as /usr/bin/srun.
        self._command = [str(stand_in), *command[1:]] if stand_in.is_file() else command
        self._env = {
            "PYTHONUNBUFFERED": "1",
            **{name: value for name, value in env.items() if name != channel.ENV},
            "PATH": os.pathsep.join([str(commands), env.get("PATH", os.defpath)]),
        }
        self._context = RunContext(
            overrides=_OVERRIDE, dry_run=True, attempt_factory="preempt._tools.drill.probe:make_attempt"
        )

    def close(self) -> None:
        """Throw away what the latest run has written outside its folder."""
        self._run_cleanup.close()

    def run_dir(self, run: str, training: str) -> Path:
        return self._scratch / run / orders.JOB / training

    def launches(self, run: str, given: orders.Orders, *words: str) -> Iterator[Execution]:
        """One run from the beginning: each item starts the command and `words` again, as a requeue would."""
        self.close()
        folder = self._scratch / run
        folder.mkdir()
        given.write(folder)
        if self._protects_files:
            self.protection = self._run_cleanup.enter_context(protect(folder, self._command, self._env))
        reader = trace.TraceReader(folder)
        for restart in range(len(given.stops) + 1):
            env = {
                **self.protection.env,
                orders.ENV: str(folder),
                **self._context.to_env(root=str(folder / orders.JOB), restarts=restart),
            }
            self._watch(run, {"event": "launch", "restart": restart})
            launch = self._launch(run, words, self._env | env, reader, folder / f"output-{restart}.log")
            self._watch(run, {"event": "exit", "code": launch.code})
            yield launch

    def _launch(
        self, run: str, words: Sequence[str], env: dict[str, str], reader: trace.TraceReader, log: Path
    ) -> Execution:
        with log.open("wb") as out:
            child = subprocess.Popen(
                [
                    *self.protection.prefix,
                    sys.executable,
                    "-m",
                    "preempt",
                    "run",
                    "--",
                    *self._command,
                    *words,
                ],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                env=env,
                cwd=self.protection.cwd,
                start_new_session=True,  # Ctrl-C is for us, and there is nothing worth saving.
            )
        supervisor, heard_at, events = psutil.Process(child.pid), time.monotonic(), []
        try:
            while True:
                code = child.poll()
                for event in reader.poll():
                    events.append(event)
                    self._watch(run, event)
                    if event["event"] in ("step", "final") or len(events) == 1:
                        heard_at = time.monotonic()
                if code is None and _is_looping(events):
                    code = TERMINATED
                if code is not None or time.monotonic() - heard_at > self._timeout_s:
                    return Execution(events, code, log)
                time.sleep(0.05)
        finally:
            if child.poll() is None:
                # SIGTERM first, so that srun takes its step along.
                process_tree.end(
                    lambda: process_tree.alive([supervisor]) + process_tree.descendants(child.pid),
                    patience_s=2.0,
                )
                child.wait(10)


def _is_looping(events: list[Event]) -> bool:
    """Whether a wrapper has taken the end of the drill for a failure, and started the job again."""
    ended, again = ({event["training"] for event in trace.only(kind, events)} for kind in ("limit", "beyond"))
    return bool(ended & again)


def _replace_commands(scratch: Path, *, protects_files: bool) -> Path:
    """Commands that come first on PATH, so that a script's own `scontrol requeue` reaches no real job.

    Others would start processes to which the protection of the user's files does not pass on.
    """
    scripts = dict.fromkeys(("scontrol", "scancel", "sbatch"), _REFUSE)
    if real := shutil.which("scontrol"):
        scripts["scontrol"] = _ONLY_SHOW.format(shlex.quote(real)) + _REFUSE
    if protects_files:
        scripts.update(dict.fromkeys(("ssh", "pdsh", "docker"), _REFUSE))
        if real := shutil.which("srun"):
            stand_in = shlex.join([sys.executable, "-m", srun.__name__, real])
            scripts["srun"] = f'exec {stand_in} "${orders.ENV}" "$@"\n'
    folder = scratch / "bin"
    folder.mkdir()
    for name in filter(shutil.which, scripts):
        (folder / name).write_text(f"#!/bin/sh\n{scripts[name]}")
        (folder / name).chmod(0o755)
        is_usable = os.access(folder / name, os.X_OK) and os.pathsep not in str(folder)
        if not is_usable and ("SLURM_JOB_ID" in os.environ or name == "srun"):
            raise PreemptError(
                f"programs in {scratch} cannot be put on PATH, which the drill needs in order to keep "
                "the script away from Slurm. Set --scratch to another folder."
            )
    return folder
