"""Jobs of several ranks. Each script in `jobs/` makes its own assertions."""

import importlib.util

import pytest
import torch

from tests.checkpoint.helpers import JOBS, Run, frozen, network


def passes(sandbox, script, size, *args):
    ranks = sandbox.ranks(JOBS / script, *args, size=size)
    assert ranks.wait(300) == [0] * size, ranks.output
    return ranks


def test_replicated_state_resumes_exactly_and_on_another_world_size(sandbox):
    output = passes(sandbox, "replicated.py", 2).output
    assert "bit-exact" not in output and "expert['bias'] has NaN" in output
    assert output.count("is not what was saved") == 1
    assert "expert['weight'] is not what was saved on rank 1" in output
    ranks = passes(sandbox, "replicated.py", 3)
    restores = [4, 0, 0]
    assert [
        rank.output.count("was 2 and is now 3, so the run is no longer bit-exact") for rank in ranks
    ] == restores


def test_sharded_state_resumes_exactly_and_on_another_world_size(sandbox):
    for size in (2, 3):
        assert "is not what was saved" not in passes(sandbox, "sharded.py", size).output
    objects = {"model": (model := network(1)), "optimizer": torch.optim.Adam(model.parameters())}
    Run(sandbox.folder / "Adam").restore(**objects)
    assert frozen(**objects) == torch.load(sandbox.folder / "Adam.pt")


def test_a_fault_on_one_rank_is_the_same_error_on_all(sandbox):
    passes(sandbox, "faults.py", 2)


@pytest.mark.parametrize("rows", [1000, pytest.param(1_500_000, marks=pytest.mark.soak)])
def test_neither_a_long_history_nor_a_large_message_breaks_the_store(sandbox, rows):
    passes(sandbox, "large.py", 2, rows)


@pytest.mark.parametrize(
    "package",
    ["deepspeed", *(pytest.param(name, marks=pytest.mark.soak) for name in ("torchao", "bitsandbytes"))],
)
def test_the_state_of_other_libraries_resumes_exactly_and_in_silence(sandbox, package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    output = passes(sandbox, "libraries.py", 2, package).output
    assert "is not what was saved" not in output and "no checkpoint holds" not in output


@pytest.mark.soak
def test_a_save_waits_for_the_decoupled_writer_of_deepspeed(sandbox):
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    assert "is not what was saved" not in passes(sandbox, "libraries.py", 2, "decoupled").output
