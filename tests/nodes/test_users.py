"""Two ordinary users who submit from the same folder."""

import getpass
import re

import pytest

from tests.job.slurm.batch import HOLD
from tests.nodes.batch import starts, submit
from tests.support.events import at
from tests.support.jobs import results, undisturbed
from tests.support.nodes import USERS

pytestmark = pytest.mark.nodes

LINK = 'srun preempt run --chain -- python "$@"'


def name_the_result(me):
    me.spec["result"] = getpass.getuser()


def submit_chain(cluster, user):
    """Two links. The job name and the command are the same for both users, arguments included."""
    sbatch = ["--job-name=long", "--array=1-2%1", "--output=%u-%A.out"]
    events = HOLD, at("end", name_the_result, attempt=None)
    return submit(cluster, LINK, *events, nodes=1, user=user, sbatch=sbatch)


def first_steps(job):
    return [int(step) for step in re.findall(r"starts at step (\d+)", job.output)]


def test_chains_of_the_same_name_do_not_disturb_each_other(cluster):
    runs = cluster.folder / "preempt-runs"
    runs.mkdir()
    runs.chmod(0o1777)
    alice = submit_chain(cluster, "alice")
    alice.wait_for_output("holding")
    bob = submit_chain(cluster, "bob")
    bob.wait_for_output("holding")

    # Only the running link is cancelled. The library must end Alice's waiting link, but not Bob's.
    with cluster.as_user("alice"):
        cluster.job(f"{alice.id}_1").cancel()
    cluster.job(f"{alice.id}_2").wait()
    assert first_steps(alice) == [0], alice.output

    cluster.job(f"{bob.id}_1").signal("USR2")
    assert cluster.job(f"{bob.id}_2").wait() == "COMPLETED", bob.output
    assert first_steps(bob) == [0, 3], bob.output
    assert results(cluster.folder, "bob") == undisturbed(1)

    # Bob's chain has finished, but Alice's has not. So she can submit again, and goes on from her own step.
    again = submit_chain(cluster, "alice")
    assert again.wait() == "COMPLETED", again.output
    assert first_steps(again) == [3], again.output
    assert results(cluster.folder, "alice") == undisturbed(1)

    assert [len(starts(job)) for job in (alice, bob, again)] == [1, 2, 1]
    assert not cluster.requeues()
    checkpoints = {(path.parent, path.stat().st_uid) for path in runs.rglob("step-*")}
    assert sorted(uid for _, uid in checkpoints) == sorted(USERS.values())
    assert len({folder for folder, _ in checkpoints}) == len(USERS)
