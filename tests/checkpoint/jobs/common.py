"""What every job of several ranks starts and ends with."""

import contextlib
import os

import pytest
import torch.distributed as dist

from preempt._ranks.peers import GroupPeers
from preempt.errors import CheckpointError
from tests.checkpoint.helpers import Run
from tests.support.zygote import let_other_threads_rest

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class QuietPeers(GroupPeers):
    """These jobs run no collective while a save is in flight, so its thread may use the group."""

    any_thread = True


def run_in(folder):
    return Run(folder, QuietPeers())


def everyones(value):
    values = [None] * SIZE
    dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def all_fail(message):
    with pytest.raises(CheckpointError, match=message) as caught:
        yield
    assert everyones(str(caught.value)) == [str(caught.value)] * SIZE


def main(*stories):
    dist.init_process_group("gloo")
    for story in stories:
        story()
    dist.barrier()
    let_other_threads_rest()  # torch 2.6 would keep the GIL as it waits for a Gloo thread that needs it.
    dist.destroy_process_group()
