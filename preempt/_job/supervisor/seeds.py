"""Gives each Python below `preempt run` a seed, and the same one on each start of the job.

A script that sets no seed then draws the same random split and the same initial weights after a requeue.
`site/sitecustomize.py` asks for the seed, and sets it as `random`, NumPy and torch are imported.

The seeds are random, so ranks and commands differ as they would without us. They are kept in the job's
journal, each with a description of its process. In a later start, a process gets the seed of the one that it
repeats. That need not be the one at the same place, since a batch script may skip what it has done.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from preempt._base import this_rank
from preempt._base.scheduler import Job
from preempt._job.state import run_dir
from preempt._job.state.job_history import fold
from preempt._job.state.journal import Entry, Journal
from preempt._job.state.start import Start, repeats
from preempt._run import texts

_LEAST_SEED = 2**62  # Nobody takes such a number for a seed that the script has set.


class Seeds:
    """Those of one task's processes."""

    def __init__(self, job: Job | None) -> None:
        self._job, self._journal, self._meeting = job, Journal(job), f"seeds-{this_rank.task()}"

    def for_process(self, process: Mapping[str, Any]) -> int:
        """`process` is what `site/supervisor_link.py` has sent."""
        environ = process["environ"]
        start = run_dir.this_start(self._job, environ).number
        ranks = [environ.get(name, "") for name in ("RANK", "LOCAL_RANK")]
        role = run_dir.tag(process["name"], _program(process["words"]), *ranks)
        arguments = texts.of_command_line(process["words"]) | texts.of_variables(environ.keys(), environ)
        seed = self._earlier_seed(role, arguments, start) or _LEAST_SEED + secrets.randbelow(_LEAST_SEED)
        self._journal.add(
            "seed", meeting=self._meeting, seed=seed, of_start=start, role=role, arguments=arguments
        )
        return seed

    def _earlier_seed(self, role: str, arguments: Mapping[str, object], start: str) -> int | None:
        if Start(None, start).is_first:
            return None
        entries = [entry for entry in self._journal.read(self._meeting) if entry.get("role") == role]
        taken = {entry["seed"] for entry in entries if not repeats(start, entry["of_start"])}
        free = sorted(
            (entry for entry in entries if entry["seed"] not in taken), key=lambda entry: entry["at"]
        )

        def distance(entry: Entry) -> int:
            return len({name for name, _ in entry["arguments"].items() ^ arguments.items()})

        nearest = min(free, key=distance, default=None)
        if nearest is None:
            return None
        # While an interrupted run waits, the job has yet to come back to it, and begins nothing new.
        is_a_repeat = distance(nearest) == 0 or bool(fold(self._journal.read()).unfinished_runs)
        return int(nearest["seed"]) if is_a_repeat else None


def _program(words: Sequence[str]) -> str:
    """The name of the script or the module that Python runs."""
    return os.path.basename(next((word for word in words if not word.startswith("-")), ""))[:100]
