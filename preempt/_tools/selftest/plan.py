"""Defines the selftest's three jobs, and writes their folders and batch scripts."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path

from preempt._tools.drill import instructions
from preempt._tools.drill.instructions import PlannedStop, ProbeInstructions
from preempt._tools.selftest.training import RUN, STEPS

STOPS = {"warning": PlannedStop("warning", RUN, 15, rank=1), "kill": PlannedStop("SIGKILL", RUN, 25, rank=1)}
"""The two jobs that are stopped and must resume, each with its stop."""
CANCEL = "cancel"
"""The name of the third job."""
PURPOSES = {
    "warning": "one rank gets the warning signal; the job saves, is requeued and resumes",
    "kill": "one rank is killed; the job is requeued and resumes",
    CANCEL: "saves {mib} MiB, and is then cancelled",
}
COMMAND = (sys.executable, "-m", "preempt._tools.selftest.script")
_WAIT_FOR_CANCEL_S = 300
"""After this time the third job ends by itself, in case the selftest has died and cannot cancel it."""

# `launch NAME [OPTION ...]` runs the script in the folder NAME. It first looks for a free port, at
# which the ranks meet. XDG_STATE_HOME keeps the copies of the journal out of the user's home folder.
_SCRIPT_HEADER = """\
#!/bin/bash
cd {scratch} || exit
export SLURM_SUBMIT_DIR=$PWD XDG_STATE_HOME=$PWD/state PREEMPT_MAX_REQUEUES=4
launch() {{
  port=$({python} -m preempt._tools.selftest.free_port) || exit
  PREEMPT_DIR=$PWD/$1/{job} srun --export=ALL {python} -m preempt run -- \\
    {command} "$PWD/$1" --init-method "tcp://$(hostname):$port" "${{@:2}}"
}}
"""


def reference_of(name: str) -> str:
    """Return the name of the undisturbed run with which the job `name` is compared.

    Each job trains its own reference first. One reference for all would not do, because another job may get
    other hardware, and so other bits.
    """
    return f"{name}-undisturbed"


def instructions_for(stop: PlannedStop | None) -> ProbeInstructions:
    """Return the probe's instructions for a run with this stop, or for an undisturbed run."""
    limit = STEPS + 1  # It is beyond the last step, so that the training finishes by itself.
    stops = (stop,) if stop else ()
    return ProbeInstructions(limit, {RUN: limit}, stops)


def write_job(scratch: Path, name: str, mib: int) -> Path:
    """Make the job's folders and its batch script, and return the path of the script."""
    text = _SCRIPT_HEADER.format(
        scratch=shlex.quote(str(scratch)),
        python=shlex.quote(sys.executable),
        job=instructions.JOB_FOLDER,
        command=shlex.join(COMMAND),
    )
    (scratch / name).mkdir()
    if name == CANCEL:
        text += f"launch {name} --mib {mib} --hold-s {_WAIT_FOR_CANCEL_S}\n"
    else:
        reference = reference_of(name)
        (scratch / reference).mkdir()
        instructions_for(None).write(scratch / reference)
        instructions_for(STOPS[name]).write(scratch / name)
        # A requeued job runs the whole script again. The file `done` lets it skip the reference.
        text += f"[ -e {reference}/done ] || launch {reference} || exit\n"
        text += f"touch {reference}/done\n"
        text += f"launch {name}\n"
    script = scratch / f"{name}.sbatch"
    script.write_text(text)
    return script
