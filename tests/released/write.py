"""Write the fixtures that a folder lacks, with a release's own code. Those that it has never change.

    python -m tests.released.write 550cd57 tests/released/fixtures/format-1-release-0.2

Each fixture holds a stopped run and `expected.json`: what the release itself saw when it went on from there.
A change to what is stored gets a new folder, written by the first commit that stores it so.
Its name must sort after those of the older folders. Write `guard` and `lightning` with `test_resume.py`.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import sys
from pathlib import Path

from tests.released import job_folder, source
from tests.released.trainings import TRAININGS
from tests.support.processes import WITHOUT_PREEMPT, Sandbox
from tests.support.slurm import Cluster

HERE = Path(__file__).parent
AS_RELEASE = HERE / "as_release.py"
SCRATCH = Path("/tmp/preempt-fixture")
"""Fixed, because a run's folder holds its own absolute path."""
INEXACT = ("changed_stream", "steps_outside_batches")
ON_HOST_N1 = "import socket\n\nsocket.gethostname = lambda: 'n1'\n"
"""Keeps this machine's name out of a fixture, where `as_release.py` would change the script's stack."""


@contextlib.contextmanager
def scratch(commit):
    SCRATCH.mkdir()
    try:
        yield Sandbox(SCRATCH / "job"), source.extract(commit, SCRATCH / "source")
    finally:
        shutil.rmtree(SCRATCH)


def write_training(commit, name, target):
    training = TRAININGS[name]
    with scratch(commit) as (sandbox, release):
        folder, staged = sandbox.folder, SCRATCH / "fixture"

        def run(script, *args, size=1):
            ranks = sandbox.ranks(
                AS_RELEASE,
                release,
                HERE / script,
                *args,
                size=size,
                preload=(*training.imports, WITHOUT_PREEMPT),
            )
            assert set(ranks.wait(300)) <= {0, 75}, ranks.output

        def train(*args):
            run("trainings.py", name, *args, size=training.ranks)
            found = [json.loads(path.read_text()) for path in sorted(folder.glob("notes-*.json"))]
            return [{"warnings": each["warnings"], "notes": each["notes"]} for each in found]

        undisturbed = train()
        shutil.rmtree(folder / "run")
        before = train("--stop")
        newest = max(folder.glob("run/step-*"), key=lambda path: int(path.name.removeprefix("step-")))
        shutil.copytree(newest, staged / "run" / newest.name)
        shutil.rmtree(folder / "run")
        shutil.copytree(staged / "run", folder / "run")
        after = train()
        for first, second, whole in zip(before, after, undisturbed, strict=True):
            assert first["notes"] and second["notes"], f"{name} was not stopped"
            pairs = itertools.zip_longest(first["notes"] + second["notes"], whole["notes"])
            differing = [(resumed, wanted) for resumed, wanted in pairs if resumed != wanted]
            assert bool(differing) == (name in INEXACT), f"{name}: {differing[:1]}"
        (staged / "expected.json").write_text(json.dumps(after) + "\n")
        shutil.copytree(staged, target)


def write_run_folders(commit, target):
    """One batch job's folder, as it waits in the queue and once it has finished."""
    with scratch(commit) as (sandbox, release), Cluster(sandbox.folder) as cluster:
        line = f"srun {sys.executable} {AS_RELEASE} {release} {HERE / 'queued.py'} train\n"
        job = cluster.sbatch(line, options=["--nodelist=n1"], env={"PREEMPT_DIR": "run"})
        cluster.poll(lambda: job.restarts and job.state == "PENDING", lambda: job.output, 120)
        shutil.copytree(sandbox.folder / "run", SCRATCH / "fixture/stopped")
        cluster.run("scontrol", "release", job.id)
        cluster.run("scontrol", "update", f"JobId={job.id}", "StartTime=now")
        assert job.wait() == "COMPLETED", job.output
        shutil.copytree(sandbox.folder / "run", SCRATCH / "fixture/finished")
        expected = {}
        for name in ("stopped", "finished"):
            command = sys.executable, "-m", "preempt", "status", "--json", f"../fixture/{name}"
            expected[name] = json.loads(cluster.run(*command, env={"PYTHONPATH": release}))
        longer = sandbox.python(
            AS_RELEASE, release, HERE / "queued.py", "train", 4, preload=[WITHOUT_PREEMPT]
        )
        assert longer.wait() == 0, longer.output
        expected["four epochs undisturbed"] = json.loads((sandbox.folder / "notes.json").read_text())
        (SCRATCH / "fixture/expected.json").write_text(json.dumps(expected) + "\n")
        shutil.copytree(SCRATCH / "fixture", target)


def write_job_folder(commit, target):
    """A job's default folder as the job waits in the queue, with a finished training and a stopped one."""
    with scratch(commit) as (sandbox, release), Cluster(sandbox.folder) as cluster:
        folder, staged = sandbox.folder, SCRATCH / "fixture"
        (release / "sitecustomize.py").write_text(ON_HOST_N1)
        env = {"PYTHONPATH": release}
        job = job_folder.submit(cluster, env=env)
        cluster.poll(lambda: job.restarts and job.state == "PENDING", lambda: job.output, 120)
        shutil.copytree(folder / "preempt-runs", staged / "runs")  # Git ignores the folder's own name.
        cluster.run("scontrol", "release", job.id)
        assert job.wait() == "COMPLETED", job.output
        starts = job_folder.starts(folder)
        assert {start.pop("source") for start in starts} == {str(release / "preempt")}
        resumed = job_folder.results(folder)

        (folder / "results.json").unlink()
        cluster.run(sys.executable, job_folder.SCRIPT.name, env=env)
        undisturbed = job_folder.results(folder)
        assert resumed == undisturbed
        expected = {"starts after the requeue": starts[2:], "results undisturbed": undisturbed}
        (staged / "expected.json").write_text(json.dumps(expected) + "\n")
        shutil.copytree(staged, target)


def forget_the_environment():
    """Release 0.2 stores the names of the environment's variables, and ours do not belong in a fixture."""
    for name in os.environ.keys() - {"PATH", "HOME"}:
        del os.environ[name]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.released.write", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    forget_the_environment()
    for name in [*TRAININGS, "run_folders", "job_folder"]:
        if (target := args.folder / name).exists():
            continue
        if name in TRAININGS:
            write_training(args.commit, name, target)
        elif name == "run_folders":
            write_run_folders(args.commit, target)
        else:
            write_job_folder(args.commit, target)
        print(target, flush=True)
