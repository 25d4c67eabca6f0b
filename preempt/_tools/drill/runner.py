"""Starts the user's command for the drill, and follows it until it ends or falls silent.

The command runs below `preempt run`, as it would in a job. It is kept apart from real runs and real jobs in
three ways. The guard's folder is moved to a scratch folder. Slurm's commands are replaced on PATH, so that
nothing is requeued or cancelled. And the package `protection` keeps the user's files from being changed.
"""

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
from preempt._tools.drill.instructions import FOLDER_VARIABLE, JOB_FOLDER, ProbeInstructions
from preempt._tools.drill.protection import srun
from preempt._tools.drill.protection.setup import Protection, protect
from preempt._tools.drill.trace import Event, TraceReader, of_kind
from preempt.errors import PreemptError

EventCallback = Callable[[str, Event], None]
"""A function that is called with a run's name and each event of its trace, as the events come.

It also gets the event "launch", with `restart`, before each start, and "exit", with `code`, after it.
"""
ATTEMPT_FACTORY = "preempt._tools.drill.probe:make_attempt"
"""A guard that finds this name in its launch context calls that function, and so gets a probe."""

# The guard's hang timeout is off, because the digests slow each step and the drill has a timeout of its own.
_OVERRIDDEN_OPTIONS = {"dir": None, "max_requeues": 1000, "hang_timeout_s": "off"}
_TAIL_BYTES = 16384
_POLL_S = 0.05

# These lines of shell code make up the programs that take the place of Slurm's commands.
_REFUSE = 'echo "preempt: the drill does not run: ${0##*/} $*" >&2\nexit 1\n'
_ALLOW_SHOW_AND_PING = 'for word; do case $word in -*) ;; show|ping) exec {} "$@";; *) break;; esac; done\n'


@dataclasses.dataclass(frozen=True)
class CommandResult:
    """What came of one start of the command."""

    events: list[Event]
    code: int | None
    """The exit code. It is None if the command fell silent, and we ended it."""
    log: Path
    """The file with the command's standard output and standard error."""

    def has(self, kind: str) -> bool:
        """Return whether this start has written an event of this kind."""
        return any(event["event"] == kind for event in self.events)


class CommandRunner:
    """Runs one command several times.

    Each run has a name, and a folder of that name in the scratch folder.
    """

    def __init__(
        self,
        command: Sequence[str],
        scratch: Path,
        timeout_s: float,
        on_event: EventCallback,
        env: Mapping[str, str],
        *,
        protects_files: bool,
    ) -> None:
        self.timeout_s = timeout_s
        """How long the command may go without a sign of progress before it is ended."""
        self.protection = Protection()
        """The protection of the latest run."""
        self._protects_files = protects_files
        self._run_cleanup = contextlib.ExitStack()
        self._scratch = scratch
        self._on_event = on_event

        replacements = _write_replacement_commands(scratch, protects_files=protects_files)
        # PATH has no effect on a full path such as /usr/bin/srun, so we replace the first word ourselves.
        replacement = replacements / os.path.basename(command[0])
        self._command = list(command)
        if replacement.is_file():
            self._command[0] = str(replacement)
        self._env = {"PYTHONUNBUFFERED": "1", **env}
        self._env.pop(
            channel.ENV, None
        )  # The drilled guards must not report to a supervisor above the drill.
        self._env["PATH"] = os.pathsep.join([str(replacements), env.get("PATH", os.defpath)])
        self._context = RunContext(
            overrides=_OVERRIDDEN_OPTIONS, dry_run=True, attempt_factory=ATTEMPT_FACTORY
        )

    def close(self) -> None:
        """Throw away what the latest run has written outside its folder."""
        self._run_cleanup.close()

    def run_dir(self, run_name: str, training: str) -> Path:
        """Return the folder that has a training's checkpoints and record."""
        return self._scratch / run_name / JOB_FOLDER / training

    def starts(
        self, run_name: str, instructions: ProbeInstructions, *arguments: str
    ) -> Iterator[CommandResult]:
        """Begin a new run, and yield the result of each start of the command.

        Each time the caller asks for an item, the command is started again, as after a requeue. There is one
        start for each planned stop, and one more. The `arguments` are added to the command.
        """
        self.close()
        folder = self._scratch / run_name
        folder.mkdir()
        instructions.write(folder)
        if self._protects_files:
            self.protection = self._run_cleanup.enter_context(protect(folder, self._command, self._env))
        reader = TraceReader(folder)
        for restart in range(len(instructions.stops) + 1):
            env = {
                **self._env,
                **self.protection.env,
                FOLDER_VARIABLE: str(folder),
                **self._context.to_env(root=str(folder / JOB_FOLDER), restarts=restart),
            }
            log = folder / f"output-{restart}.log"
            self._on_event(run_name, {"event": "launch", "restart": restart})
            with self._supervised_command(arguments, env, log) as child:
                result = self._follow(child, run_name, reader, log)
            self._on_event(run_name, {"event": "exit", "code": result.code})
            yield result

    @contextlib.contextmanager
    def _supervised_command(
        self, arguments: Sequence[str], env: dict[str, str], log: Path
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Start the command below `preempt run`. If it still runs at the end of the block, end it."""
        preempt_run = [sys.executable, "-m", "preempt", "run", "--"]
        with log.open("wb") as output:
            child = subprocess.Popen(
                [*self.protection.prefix, *preempt_run, *self._command, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                cwd=self.protection.cwd,
                # Ctrl-C must reach only the drill. The command would answer it with a save that nobody needs.
                start_new_session=True,
            )
        supervisor = psutil.Process(child.pid)
        try:
            yield child
        finally:
            if child.poll() is None:
                # This sends SIGTERM before SIGKILL, so that an srun can end its job step.
                process_tree.end(
                    lambda: process_tree.alive([supervisor]) + process_tree.descendants(child.pid),
                    patience_s=2.0,
                )
                child.wait(10)

    def _follow(
        self, child: subprocess.Popen[bytes], run_name: str, reader: TraceReader, log: Path
    ) -> CommandResult:
        """Collect the command's events until it exits, or makes no progress for `timeout_s`."""
        events: list[Event] = []
        progress_at = time.monotonic()
        while True:
            code = child.poll()  # We ask this before reading, so that we get all events of an ended command.
            for event in reader.poll():
                events.append(event)
                self._on_event(run_name, event)
                is_first_event = len(events) == 1
                if is_first_event or event["event"] in ("step", "final"):
                    progress_at = time.monotonic()
            if code is None and _is_restarted_by_wrapper(events):
                code = TERMINATED
            if code is not None or time.monotonic() - progress_at > self.timeout_s:
                return CommandResult(events, code, log)
            time.sleep(_POLL_S)


def _is_restarted_by_wrapper(events: list[Event]) -> bool:
    """Return whether a wrapper script has taken the end of the drill for a failure, and retried.

    Such a wrapper would loop for ever, because the probe ends each of its starts at once.
    """
    ended = {event["training"] for event in of_kind("limit", events)}
    started_again = {event["training"] for event in of_kind("beyond", events)}
    return not ended.isdisjoint(started_again)


def _write_replacement_commands(scratch: Path, *, protects_files: bool) -> Path:
    """Write the programs that go first on the command's PATH, and return their folder."""
    folder = scratch / "bin"
    folder.mkdir()
    for name, script in _replacement_scripts(protects_files=protects_files).items():
        if shutil.which(name) is None:
            continue  # A script may test whether the program exists, and must get the true answer.
        path = folder / name
        path.write_text(f"#!/bin/sh\n{script}")
        path.chmod(0o755)
        # The folder may be mounted with noexec, or have a colon in its path.
        is_usable = os.access(path, os.X_OK) and os.pathsep not in str(folder)
        is_needed = "SLURM_JOB_ID" in os.environ or name == "srun"
        if is_needed and not is_usable:
            raise PreemptError(
                f"programs in {scratch} cannot be put on PATH, which the drill needs in order to keep "
                "the script away from Slurm. Set --scratch to another folder."
            )
    return folder


def _replacement_scripts(*, protects_files: bool) -> dict[str, str]:
    """Return the shell code for each program that we replace, by the program's name."""
    # A script's own `scontrol requeue` must not reach a real job, such as the one in which the drill runs.
    scripts = dict.fromkeys(("scontrol", "scancel", "sbatch"), _REFUSE)
    real_scontrol = shutil.which("scontrol")
    if real_scontrol:
        scripts["scontrol"] = _ALLOW_SHOW_AND_PING.format(shlex.quote(real_scontrol)) + _REFUSE
    if not protects_files:
        return scripts

    # These programs have a service start their processes, which would not inherit the protection.
    scripts.update(dict.fromkeys(("ssh", "pdsh", "docker"), _REFUSE))
    real_srun = shutil.which("srun")
    if real_srun:
        our_srun = shlex.join([sys.executable, "-m", srun.__name__, real_srun])
        scripts["srun"] = f'exec {our_srun} "${FOLDER_VARIABLE}" "$@"\n'
    return scripts


def last_output(log: Path, count: int = 15) -> str:
    """Return the last `count` useful lines of a command's output."""
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _TAIL_BYTES, 0))
        tail = file.read().decode(errors="replace").rstrip()
    lines: list[str] = []
    for raw_line in tail.split("\n"):
        # A progress bar draws itself many times on one line. We keep only the last drawing.
        line = raw_line.rstrip("\r").rpartition("\r")[2]
        if lines and "elastic/multiprocessing/api.py" in line:
            break  # From here on torchrun prints a page of its own, which would hide the worker's error.
        lines.append(line)
    return "\n".join(lines[-count:])


@contextlib.contextmanager
def scratch_folder(parent: Path | None, *, keep: bool, prefix: str = ".preempt-drill-") -> Iterator[Path]:
    """Make a new folder in `parent`, and remove it at the end of the block unless `keep` is set.

    The default parent is the working folder, because other nodes see it, and real saves will go to its disk.
    If that is not writable, we use the system's temporary folder.
    """
    try:
        where = parent
        if where is None and os.access(".", os.W_OK):
            where = Path.cwd()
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
