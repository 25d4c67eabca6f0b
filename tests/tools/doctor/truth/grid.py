"""Runs many scripts at once on one cluster, does one thing to them all, and reports what became of each."""

import json
import os
import shutil
import time
from collections import namedtuple
from pathlib import Path

from tests.support.jobs import recorded
from tests.support.processes import fork_server, free_port
from tests.tools.doctor.truth.shapes import FILES

OPTIONS = {"PREEMPT_LEAD_S": "40", "PREEMPT_SAVE_EVERY_S": "3600"}
"""The guard's timer comes after the scripts' own warnings, and the only save is that of the stop."""
PARTITIONS = [
    f"PartitionName={name} Nodes=ALL PriorityTier=1 OverSubscribe=FORCE:20 PreemptMode={mode}"
    for name, mode in {
        "gentle": "REQUEUE GraceTime=45",
        "abrupt": "REQUEUE",
    }.items()
]
Fate = namedtuple("Fate", "saves comes_back resumes ranks")
"""`resumes` says that no later start began from zero, and `ranks` has the number of ranks of each start."""


def furnish(folder):
    """Put the files that the scripts name into `folder`."""
    folder.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("train.py"), folder)
    for name, text in FILES.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)


def script_of(shape, event, partition):
    minutes = 4 if event == "time_limit" else 60
    # Slurm's warning for a lead of 60 s comes at most 90 s before the limit, and so after this.
    body = shape.body.replace("{timeout}", str(minutes * 60 - 105))
    return f"#!/bin/bash\n#SBATCH -p {partition} -t {minutes} --open-mode=append {shape.options}\n{body}\n"


class Trial:
    """One script, submitted from a folder of its own."""

    def __init__(self, slurm, folder, text, ranks):
        self.folder, self.ranks = folder, ranks
        furnish(folder)
        (folder / "job.sbatch").write_text(text)
        env = {"TESTS_FORK_SERVER": fork_server(), "PORT": free_port(), **OPTIONS}
        self.job = slurm.job(
            slurm.run("env", "--chdir", folder, "sbatch", "--parsable", "job.sbatch", env=env)
        )

    def events(self, kind):
        path = self.folder / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    @property
    def is_training(self):
        return len(self.events("training")) >= self.ranks

    @property
    def fate(self):
        starts = [event["start"] for event in self.events("begun")]
        return Fate(
            saves=any(recorded(self.folder, "save", "step")),
            comes_back=len(set(starts)) > 1,
            resumes=all(event["step"] for event in self.events("resumed") if not event["first"]),
            ranks={starts.count(start) for start in starts},
        )


def undergo(slurm, trials, event, partition):
    """Wait until all train, bring `event` about, and wait until no job is left."""

    def late():
        return "".join(f"{one.folder}:\n{one.job.output}" for one in trials if not one.is_training)

    def wait_until_none(states):
        def jobs():
            return slurm.run("squeue", "-h", "-t", states)

        slurm.poll(lambda: not jobs() or time.sleep(1), lambda: f"the end of\n{jobs()}", 600)

    slurm.poll(lambda: all(trial.is_training for trial in trials), late, 300)
    # No job starts again before all have stopped: it would be hit a second time, and take CPU from the saves.
    slurm.run("scontrol", "update", f"PartitionName={partition}", "State=DOWN")
    if event == "preemption":
        slurm.run("sbatch", "-p", "high", "--exclusive", "-N4", "-o", os.devnull, "-D", "/", "--wrap", "true")
    elif event == "scancel":
        slurm.run("scancel", *(trial.job.id for trial in trials))
    wait_until_none("RUNNING,COMPLETING")
    slurm.run("scontrol", "update", f"PartitionName={partition}", "State=UP")
    wait_until_none("RUNNING,COMPLETING,PENDING")
