import pytest

from tests.support.nodes import NodeCluster


@pytest.fixture
def cluster(sandbox):
    """A cluster of separate nodes. Like `slurm`, it fails the test if a job or a process is left."""
    if reason := NodeCluster.unavailable():
        pytest.skip(reason)
    (sandbox.folder / "logs").chmod(0o1777)  # The ranks of a scenario meet through files in it.
    # On a busy machine, several ranks need more than the usual grace time to save and to exit.
    with NodeCluster(sandbox.folder, grace_s=60) as started:
        yield started
        started.poll(lambda: not started.unfinished(), lambda: f"the jobs {started.unfinished()} to end", 30)
        sandbox.close()
