"""Jobs whose variables mislead, because another job has submitted them or a container has cleared them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.job.slurm.batch import (
    HEAD,
    HOLD,
    PLAIN,
    WARM_SUPERVISED,
    finishes_exactly,
    holding,
    resumes,
    submit,
)
from tests.support.events import awaits_file, encode, say
from tests.support.jobs import TRAIN, at, recorded, results, send, undisturbed
from tests.support.processes import free_port, wait_for


def submits_a_child(line, *events, nodes=1):
    spec = encode(*events, result="child")

    def action(me):
        if me.rank == 0:
            script = f"#!/bin/bash\n{HEAD}export MASTER_PORT={free_port()}\n{line}\n"
            Path("child.sbatch").write_text(script)
            command = ["sbatch", "--parsable", f"-N{nodes}", f"-n{nodes}", "child.sbatch", TRAIN, spec]
            Path("child.id").write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)

    return action


def child_of(slurm):
    path = slurm.folder / "child.id"
    return slurm.job(wait_for(lambda: path.exists() and path.read_text(), "the child's id", 120))


@pytest.mark.parametrize(("line", "nodes"), [(PLAIN, 2), (WARM_SUPERVISED, 1)], ids=["plain", "supervised"])
def test_the_child_of_a_requeued_array_task_has_its_own_id_and_count(slurm, line, nodes):
    submits = at(5, submits_a_child(line, send("USR2", 3), nodes=nodes), attempt=1)
    parent = submit(slurm, send("USR2", 3), submits, nodes=1, sbatch=["--array=3"])
    task = slurm.job(f"{parent.id}_3")
    assert (task.wait(), task.restarts) == ("COMPLETED", 1), task.output
    child = child_of(slurm)
    assert (child.wait(), child.restarts, task.restarts) == ("COMPLETED", 1, 1), child.output
    assert results(slurm.folder, "child") == undisturbed(nodes)
    starts = recorded(slurm.folder, "start", "job", "restart")
    assert sorted(starts) == sorted((job.id, count) for job in (task, child) for count in (0, 1))


def test_a_child_has_neither_its_parents_supervisor_nor_its_flags_nor_its_step(slurm):
    line = f"exec {WARM_SUPERVISED.removeprefix('srun ').replace('run --', 'run --retry 1 --')}"
    waits = at(3, lambda _: say("waiting"), awaits_file("go"))
    killed = at(5, lambda _: os.kill(os.getpid(), 9))
    parents_line = WARM_SUPERVISED.replace("run --", "run --dir parent --")
    parent = holding(slurm, at(2, submits_a_child(line, waits, killed)), line=parents_line)
    child = child_of(slurm)
    child.wait_for_output("waiting")
    parent.signal("USR2")
    finishes_exactly(slurm, parent)
    (slurm.folder / "go").touch()
    assert (child.wait(), child.restarts) == ("COMPLETED", 0), child.output
    assert results(slurm.folder, "child") == undisturbed(1)
    assert set(recorded(slurm.folder / "parent", "start", "job")) == {parent.id}


CLEARED = f'env -i PYTHONPATH="$PYTHONPATH" OMP_NUM_THREADS=1 {sys.executable} "$@"'


def test_a_guard_finds_its_job_behind_a_cleared_environment(slurm):
    def sees_no_slurm(_me):
        assert not any(name.startswith("SLURM") for name in os.environ)

    line = f"srun preempt run -- {CLEARED}"
    job = submit(slurm, HOLD, line=line, nodes=1, after=sees_no_slurm)
    job.wait_for_output("holding")
    job.signal("USR2")
    finishes_exactly(slurm, job, size=1)
    assert resumes(slurm) == [0, 3]


def test_a_container_that_hides_the_submit_folder_is_refused_in_its_first_start(slurm):
    hidden = f"mount -t tmpfs none {slurm.folder} && cd {slurm.folder} && exec {CLEARED}"
    as_root = "--map-root-user" if os.geteuid() else ""  # The root folder of another Slurm forbids that.
    container = f"""unshare {as_root} --mount sh -c '{hidden}' sh "$@" """
    job = submit(slurm, line=f"srun preempt run -- {container}", nodes=1)
    assert (job.wait(), job.restarts) == ("FAILED", 0), job.output
    assert "does not see the submit folder" in job.output
