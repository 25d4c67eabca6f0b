"""`sync=independent`: uneven shards, each rank at its own pace."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import preempt
from tests.support import internals
from tests.support.events import send
from tests.support.processes import ROOT, calling, wait_for

SHARDS = (3, 40)


def infer(stop_at, barrier=False):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    with preempt.Guard(dir="run", sync="independent") as guard:
        guard.resume()
        for item in guard.batches(list(range(SHARDS[rank % 2]))):
            with Path(f"done-{rank}").open("a") as file:
                file.write(f"{item}\n")
            if (rank, item) == (1, stop_at):
                wait_for(Path("over-0").exists)
                send("USR2")
                wait_for(lambda: internals.stop_was_asked(guard))
            guard.step()
        Path(f"over-{rank}").touch()
        if barrier:
            dist.barrier()


def run(sandbox, *args, codes):
    ranks = sandbox.ranks(*calling(infer, *args), size=len(codes))
    assert ranks.wait() == codes, ranks.output
    return ranks.output


def done(sandbox):
    return [[*map(int, (sandbox.folder / f"done-{rank}").read_text().split())] for rank in range(2)]


@pytest.mark.parametrize("barrier", [False, True])
def test_each_rank_goes_on_from_its_own_place(sandbox, barrier):
    for stop_at in (10, 15, 20, 25)[: 1 if barrier else 4]:  # Rank 0 is done, which is no stall.
        assert "Traceback" not in run(sandbox, stop_at, barrier, codes=[75, 75])
        assert done(sandbox) == [[0, 1, 2], list(range(stop_at + 1))]
        assert not (sandbox.folder / "run/finished.json").exists()
    run(sandbox, None, barrier, codes=[0, 0])
    assert done(sandbox) == [list(range(size)) for size in SHARDS]
    assert (sandbox.folder / "run/finished.json").exists()


def test_a_finished_job_goes_on_if_one_ranks_last_checkpoint_is_lost(sandbox):
    def start(restarts):
        ranks = sandbox.ranks(*calling(infer, None), env=internals.restart_env("job", restarts))
        assert ranks.wait() == [0, 0], ranks.output
        return [len(items) for items in done(sandbox)]

    assert start(0) == start(1) == [3, 40]
    shutil.rmtree(sandbox.folder / "run/rank-1")
    assert start(2) == [3, 80]


def test_another_number_of_ranks_is_refused(sandbox):
    run(sandbox, 10, codes=[75, 75])
    assert "2 independent ranks, and this job has 1" in run(sandbox, None, codes=[1])


def test_the_example_does_no_file_twice(sandbox):
    (inputs := sandbox.folder / "inputs").mkdir()
    for number in range(9):
        torch.save(torch.full((2, 16), float(number)), inputs / f"{number}.pt")

    def stopping_after_a_file():
        import runpy
        import sys

        stock, sys.argv = torch.save, ["extract_features.py", "inputs", "outputs"]
        if os.environ["RANK"] == "1":
            torch.save = lambda obj, to, **kw: (
                stock(obj, to, **kw),
                str(to).endswith(".part") and send("USR2"),
            )
        runpy.run_path(str(ROOT / "slurm_examples/extract_features.py"))

    env = {"PREEMPT_DIR": "run"}
    first = sandbox.ranks(*calling(stopping_after_a_file), env=env)
    assert first.wait() == [75, 75], first.output
    second = sandbox.ranks(ROOT / "slurm_examples/extract_features.py", "inputs", "outputs", env=env)
    assert second.wait() == [0, 0], second.output
    assert [(first.output + second.output).count(f"done {n}.pt") for n in range(9)] == [1] * 9
