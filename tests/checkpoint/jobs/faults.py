"""Faults on one rank of two, which both must report alike."""

import resource

import pytest
import torch
import torch.distributed as dist

from preempt._base.waits import waits
from preempt._checkpoint.disk.files import write_file
from preempt._checkpoint.markers import per_rank
from preempt._checkpoint.save import memory
from preempt.errors import CheckpointError
from tests.checkpoint.helpers import flip_bit
from tests.checkpoint.jobs.common import RANK, all_fail, main, run_in


def one_rank_fails_its_part():
    run = run_in("failing")
    run.save(1, state={"value": 1})
    with all_fail(r"step-2: on rank 1, the hook .* raised ZeroDivisionError"):
        run.save(2, [lambda _: 1 / (1 - RANK)], state={})
    with all_fail(r"step-2: on rank 1, state\['f'\] is a builtins"):
        run.save(2, state={"f": print if RANK else 0})
    same = [lambda folder: write_file(RANK, folder / "same.pt")]
    with all_fail("step-2: .*File exists: .*same.pt"):
        run.save(2, same, state={})
    with all_fail("step-2: 2 ranks wrote same.pt"):
        run.start(2, same, state={}).result(60)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if RANK == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    big = per_rank({"value": torch.ones(1 << 20)})
    for attempt in (lambda: run.save(2, state=big), lambda: run.start(2, state=big).result(60)):
        with all_fail(r"step-2: on rank 1, .*File too large: .*rank-1-tensors-1.bin"):
            attempt()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert run.names() == ["step-1"]
    dist.barrier()
    assert run.value() == 1


def damage_to_any_file_sends_all_ranks_back():
    run = run_in("damaged")
    run.save(1, state={"value": 1})
    for name in ("preempt/rank-0.bin", "preempt/rank-1.bin", "preempt/state.bin", "mine-0", "mine-1"):
        saved = run.save(2, [lambda folder: (folder / f"mine-{RANK}").write_text("ab")], state={"value": 2})
        if RANK == 0:
            flip_bit(saved.path / name)
        assert run.value() == 1


def ranks_must_track_alike():
    with all_fail(r"rank 0 tracks \['a'\] and rank 1 tracks \['b'\]"):
        run_in("unlike").restore(**{"ab"[RANK]: {}})
    with all_fail(r"marks \['a'\] with per_rank"):
        run_in("unlike").restore(a=per_rank({}) if RANK else {})
    run_in("unlike").save(1, model=torch.nn.Linear(2, 2))
    with all_fail(r"on rank 1, model\['weight'\] has shape \(2, 2\) in the checkpoint and \(2, 3\)"):
        run_in("unlike").restore(model=torch.nn.Linear(2 + RANK, 2))


def a_folder_on_a_local_disk_is_caught_at_the_start():
    waits.shared_folder_s = 0.1
    run = run_in(f"disk-of-node-{RANK}")
    # Each rank's error starts with its own path here. On real nodes the paths are the same.
    with pytest.raises(
        CheckpointError, match=r"on rank 1, .* does not see what rank 0 wrote.*all nodes share"
    ):
        run.restore()
    assert run.names() == []


def ranks_on_one_node_share_its_memory():
    run, state = run_in("memory"), per_rank({"w": torch.ones(1 << 18)})
    memory.spare_memory = lambda: 3 << 19
    assert run.start(1, state=state).result(0).step == 1


main(
    one_rank_fails_its_part,
    damage_to_any_file_sends_all_ranks_back,
    ranks_must_track_alike,
    a_folder_on_a_local_disk_is_caught_at_the_start,
    ranks_on_one_node_share_its_memory,
)
