"""Jobs of several ranks. Each script in `jobs/` makes its own assertions."""

import torch

from tests.checkpoint.helpers import JOBS, Run, frozen, network


def passes(sandbox, script, size):
    ranks = sandbox.ranks(JOBS / script, size=size)
    assert ranks.wait(180) == [0] * size, ranks.output
    return ranks


def test_replicated_state_resumes_exactly_and_on_another_world_size(sandbox):
    assert "bit-exact" not in passes(sandbox, "replicated.py", 2).output
    ranks = passes(sandbox, "replicated.py", 3)
    restores = [4, 0, 0]
    assert [
        rank.output.count("was 2 and is now 3, so the run is no longer bit-exact") for rank in ranks
    ] == restores


def test_sharded_state_resumes_exactly_and_on_another_world_size(sandbox):
    passes(sandbox, "sharded.py", 2)
    passes(sandbox, "sharded.py", 3)
    objects = {"model": (model := network(1)), "optimizer": torch.optim.Adam(model.parameters())}
    Run(sandbox.folder / "Adam").restore(**objects)
    assert frozen(**objects) == torch.load(sandbox.folder / "Adam.pt")


def test_a_fault_on_one_rank_is_the_same_error_on_all(sandbox):
    passes(sandbox, "faults.py", 2)
