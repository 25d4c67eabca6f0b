"""Preemptions, lost nodes and killed ranks, in jobs whose ranks can reach each other only by the network."""

import collections

import pytest

from tests.job.slurm.batch import HOLD, PLAIN, SUPERVISED, resumes
from tests.nodes.batch import SAVE_AT_4, starts, submit
from tests.support.events import at, hang, says, signals
from tests.support.jobs import results, undisturbed

pytestmark = pytest.mark.nodes

SIZE = 3
"""One of the four nodes stays free, and can replace a node that is lost."""
RETRYING = 'srun preempt run --retry 1 -- python "$@"'


def ends_exactly(cluster, job, *, requeues, resumes_at):
    assert job.wait(300) == "COMPLETED", job.output
    assert (job.restarts, len(cluster.requeues())) == (requeues, requeues), job.output
    assert resumes(cluster) == [0, resumes_at], job.output
    assert results(cluster.folder) == undisturbed(SIZE)
    assert len(starts(job)) == 2 * SIZE, job.output


@pytest.mark.parametrize("line", [PLAIN, SUPERVISED], ids=["plain", "supervised"])
def test_a_preempted_job_saves_and_requeues_itself_once(cluster, line):
    job = submit(cluster, line, HOLD, nodes=SIZE)
    job.wait_for_output("holding", count=SIZE)
    assert len({start.node for start in starts(job)}) == SIZE
    job.preempt()
    ends_exactly(cluster, job, requeues=1, resumes_at=3)
    assert "Traceback" not in job.output


@pytest.mark.parametrize(
    ("rank", "line"), [(0, SUPERVISED), (1, RETRYING)], ids=["node of rank 0", "another node, with retry"]
)
def test_a_job_that_loses_a_node_goes_on_without_it(cluster, rank, line):
    """The node of rank 0 also has the batch script, `srun` and the store of the process group."""
    stays = at(6, says("holding"), hang, rank=rank)
    job = submit(cluster, line, SAVE_AT_4, stays, nodes=SIZE, options={"peer_timeout_s": 10})
    job.wait_for_output("holding")
    lost = job.nodes[rank]
    cluster.pull_plug(lost)
    # Slurm has not noticed anything yet, so this requeue can only come from the remaining nodes.
    job.wait_for_restarts(1)
    cluster.mark_down(lost)
    ends_exactly(cluster, job, requeues=1, resumes_at=4)
    assert job.excluded_nodes == [lost], job.output


@pytest.mark.parametrize("rank", [0, 2])
def test_a_retry_starts_a_killed_rank_again_on_the_same_nodes(cluster, rank):
    job = submit(cluster, RETRYING, SAVE_AT_4, at(6, signals("KILL"), rank=rank), nodes=SIZE)
    ends_exactly(cluster, job, requeues=0, resumes_at=4)
    places = collections.Counter((start.rank, start.node) for start in starts(job))
    assert places == dict.fromkeys(enumerate(job.nodes), 2)
