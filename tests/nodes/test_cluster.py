"""The other tests in this folder prove little unless the nodes really are separate."""

import pytest

from tests.support.nodes import USERS
from tests.support.slurm import NODES

pytestmark = pytest.mark.nodes

SCRIPT = """\
srun sh -c 'touch /tmp/mark-$(hostname) /dev/shm/mark-$(hostname)'
srun --output=seen-%N sh -c 'hostname; id -u; echo /tmp/mark-* /dev/shm/mark-*; readlink /proc/self/ns/pid \
    /proc/self/ns/net /proc/self/ns/ipc; grep freezer /proc/self/cgroup'
"""


def test_each_node_is_a_machine_of_its_own(cluster):
    job = cluster.sbatch(SCRIPT, options=["--nodes=4"])
    assert job.wait() == "COMPLETED", job.output
    all_namespaces = set()
    for node in NODES:
        host, uid, marks, *namespaces, cgroup = (cluster.folder / f"seen-{node}").read_text().splitlines()
        assert (host, int(uid)) == (node, USERS["alice"])
        assert marks == f"/tmp/mark-{node} /dev/shm/mark-{node}"
        assert f"/job_{job.id}/step_1" in cgroup
        all_namespaces.update(namespaces)
    assert len(all_namespaces) == 3 * len(NODES)
