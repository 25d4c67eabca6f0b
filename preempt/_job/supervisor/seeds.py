"""Gives each Python below `preempt run` a seed, and the same one on each start of the job.

A script that sets no seed then draws the same random split and the same initial weights after a requeue.
`site/sitecustomize.py` asks for the seed, and sets it as `random`, NumPy and torch are imported.

The seeds are random, so that ranks and commands differ from one another as they would without us. Each seed
is kept in the job's journal, together with a description of its process. In a later start, a process gets the
seed of the earlier process that is most like it. Counting the processes would not do, because a batch script
may skip the commands that it has finished.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from preempt._base import this_rank
from preempt._base.scheduler import Job
from preempt._job.state import identity
from preempt._job.state.file_names import tag
from preempt._job.state.job_history import fold
from preempt._job.state.journal import Entry, Journal
from preempt._job.state.start import Start, repeats
from preempt._run import texts

_LEAST_SEED = 2**62
"""Our seeds are this large so that nobody takes one for a seed that the script has set."""


class Seeds:
    """Hands out the seeds for the processes of one task."""

    def __init__(self, job: Job | None) -> None:
        self._job = job
        self._journal = Journal(job)
        self._meeting = f"seeds-{this_rank.task()}"

    def for_process(self, process: Mapping[str, Any]) -> int:
        """Return the seed for a process, and write it down. `site/supervisor_link.py` has sent `process`."""
        environ = process["environ"]
        command_line = process["words"]
        start = identity.this_start(self._job, environ).number
        # A process can only repeat one with the same role. Its arguments may differ a little.
        role = tag(
            process["name"], _program(command_line), environ.get("RANK", ""), environ.get("LOCAL_RANK", "")
        )
        arguments = texts.of_command_line(command_line) | texts.of_variables(environ.keys(), environ)

        seed = self._earlier_seed(role, arguments, start)
        if seed is None:
            seed = _LEAST_SEED + secrets.randbelow(_LEAST_SEED)
        self._journal.add(
            "seed", meeting=self._meeting, seed=seed, of_start=start, role=role, arguments=arguments
        )
        return seed

    def _earlier_seed(self, role: str, arguments: Mapping[str, object], start: str) -> int | None:
        """Return the seed of the earlier process whose work this one repeats, if there is one."""
        if Start(None, start).is_first:
            return None
        entries = [entry for entry in self._journal.read(self._meeting) if entry.get("role") == role]
        # Within one start, each seed is given out only once.
        used_seeds = {entry["seed"] for entry in entries if not repeats(start, entry["of_start"])}
        candidates = [entry for entry in entries if entry["seed"] not in used_seeds]
        if not candidates:
            return None

        def differences(entry: Entry) -> int:
            """Count the arguments whose values differ between that process and this one."""
            return len({name for name, _value in entry["arguments"].items() ^ arguments.items()})

        closest = min(candidates, key=lambda entry: (differences(entry), entry["at"]))
        if differences(closest) > 0:
            # This may be new work, or an argument may hold something like the time. While a run is
            # unfinished, we assume the latter: the job comes back to that run before it begins a new one.
            has_an_unfinished_run = bool(fold(self._journal.read()).unfinished_runs)
            if not has_an_unfinished_run:
                return None
        return int(closest["seed"])


def _program(command_line: Sequence[str]) -> str:
    """Return the name of the script or the module that Python runs."""
    for word in command_line:
        if not word.startswith("-"):
            return os.path.basename(word)[:100]
    return ""
