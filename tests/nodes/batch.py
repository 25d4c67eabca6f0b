"""The tests' training job as a batch job on separate nodes."""

import dataclasses
import json
import os
import re
import shutil
import socket

import preempt
from tests.support.events import at, encode, say
from tests.support.jobs import TRAIN
from tests.support.nodes import USERS
from tests.support.processes import ROOT

HEAD = "#SBATCH --open-mode=append\nexport MASTER_ADDR=$(hostname) MASTER_PORT=29500\n"
"""The batch script runs on the first node, and so does rank 0."""
SAVE_AT_4 = at("validation", lambda me: me.guard.save(), when=lambda me: me.guard.steps == 4)


@dataclasses.dataclass
class Start:
    """What one rank saw when its script began."""

    rank: int
    node: str
    uid: int
    library: str
    has_scontrol: bool
    variables: list[str]
    """The names of the variables of these tests in its environment."""


def report_start(me):
    start = Start(
        rank=me.rank,
        node=socket.gethostname(),
        uid=os.getuid(),
        library=preempt.__file__,
        has_scontrol=shutil.which("scontrol") is not None,
        variables=[name for name in os.environ if name.startswith("TESTS_")],
    )
    say(f"began with {json.dumps(dataclasses.asdict(start))}")


def submit(cluster, line, *events, nodes, user="alice", sbatch=(), env=None, **spec):
    scenario = encode(*events, before=report_start, **spec)
    options = [f"--nodes={nodes}", *sbatch]
    return cluster.sbatch(f"{HEAD}{line}\n", TRAIN, scenario, user=user, options=options, env=env)


def starts(job):
    """The start of each rank in each attempt. All must have run this project's code as the job's owner."""
    found = [Start(**json.loads(text)) for text in re.findall(r"began with (\{.*?\})", job.output)]
    expected = (USERS[job.user], str(ROOT / "preempt/__init__.py"))
    assert {(start.uid, start.library) for start in found} == {expected}, job.output
    return found
