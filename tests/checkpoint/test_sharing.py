"""Frozen weights are written once, and every checkpoint is whole all the same."""

import copy
import errno
import os
import shutil

import pytest
import torch
from torch import nn

import preempt
from preempt.errors import CheckpointError
from tests.checkpoint.helpers import Run, flip_bit

SHARED = "preempt/state-tensors-1.bin"


def fine_tuning(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(600, 600).requires_grad_(False), nn.Linear(600, 64))
    return {"model": model, "optimizer": torch.optim.SGD(model[1].parameters())}


def save(run, step, objects, *, in_background=False):
    objects["model"][1].weight.data.add_(1)
    return (run.start(step, **objects).result(30) if in_background else run.save(step, **objects)).path


def inode(checkpoint):
    return (checkpoint / SHARED).stat().st_ino


def assert_holds(checkpoint, objects):
    torch.testing.assert_close(
        preempt.load(checkpoint, "model"), objects["model"].state_dict(), rtol=0, atol=0
    )


@pytest.fixture(params=[False, True], ids=["foreground", "background"])
def in_background(request):
    return request.param


def test_one_file_serves_all_checkpoints_and_outlasts_them(run, tmp_path, in_background):
    objects = fine_tuning()
    paths = [save(run, 1, objects)]
    first = inode(paths[0])
    paths += [save(run, step, objects, in_background=in_background) for step in (2, 2, 3, 4)]
    assert run.names() == ["step-3", "step-4"] and inode(paths[-1]) == first
    assert (paths[-1] / "preempt/state.bin").stat().st_size < objects["model"][0].weight.nbytes / 8
    shutil.copytree(paths[-1], tmp_path / "copy")
    shutil.rmtree(run.folder)
    assert_holds(tmp_path / "copy", objects)


def test_a_resumed_run_goes_on_sharing(run):
    first = save(run, 1, fine_tuning())
    (again := Run(run.folder)).restore(**(objects := fine_tuning(1)))
    assert inode(save(again, 2, objects)) == inode(first)


def test_a_change_that_torch_does_not_count_is_saved(run, in_background):
    objects = fine_tuning()
    first = save(run, 1, objects)
    expected = preempt.load(first, "model")["0.weight"]
    objects["model"][0].weight.numpy()[300, 300] += 1
    paths = [save(run, 2, objects, in_background=in_background)]
    assert_holds(paths[0], objects)
    assert torch.equal(preempt.load(first, "model")["0.weight"], expected)
    paths += [save(run, step, objects) for step in (3, 4)]
    assert inode(paths[-1]) == inode(paths[-2])  # It is frozen again.


def test_the_next_save_does_not_build_on_a_damaged_file(run, caplog, in_background):
    objects = fine_tuning()
    first = save(run, 1, objects)
    status = (first / SHARED).stat()
    flip_bit(first / SHARED)
    os.utime(first / SHARED, ns=(status.st_atime_ns, status.st_mtime_ns))
    second = save(run, 2, objects, in_background=in_background)
    assert_holds(second, objects)
    assert "of the earlier checkpoints is damaged" in caplog.text
    with pytest.raises(CheckpointError, match=r"tensors-1\.bin does not match its checksum"):
        preempt.load(first, "model")
    assert inode(save(run, 3, objects)) == inode(second)


def test_a_resume_mends_a_damaged_file_from_the_scripts_own_frozen_weights(run, caplog):
    objects = fine_tuning()
    paths = [save(run, step, objects) for step in (1, 2)]
    flip_bit(paths[0] / SHARED)
    with pytest.raises(CheckpointError, match=r"no checkpoint .* is readable.*does not match its checksum"):
        Run(run.folder).restore(**fine_tuning(seed=1))
    resumed = fine_tuning()
    assert Run(run.folder).restore(**resumed).step == 2
    assert "has been written again" in caplog.text
    assert_holds(paths[1], objects)
    assert_holds(paths[1], resumed)


def test_a_damaged_file_is_mended_although_another_has_the_same_bytes(run):
    def with_a_reference():
        objects = fine_tuning()
        return objects | {"reference": copy.deepcopy(objects["model"][0])}

    path = save(run, 1, with_a_reference())
    shared = sorted(path.glob("preempt/*-tensors-*"))
    assert len({each.read_bytes() for each in shared}) < len(shared)
    for each in shared:
        flip_bit(each)
    assert Run(run.folder).restore(**with_a_reference()).step == 1


def test_without_hard_links_each_checkpoint_has_its_own_copy(run, monkeypatch, in_background):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    objects = fine_tuning()
    paths = [save(run, step, objects, in_background=in_background) for step in (1, 2)]
    assert inode(paths[0]) != inode(paths[1])
    assert_holds(paths[1], objects)


@pytest.mark.parametrize("change", [os.unlink, lambda path: path.chmod(0o666)], ids=["deleted", "writable"])
def test_a_file_that_is_gone_or_that_others_can_change_is_written_again(run, change):
    objects = fine_tuning()
    change(save(run, 1, objects) / SHARED)
    second = save(run, 2, objects)
    assert (second / SHARED).stat().st_nlink == 1
    assert_holds(second, objects)
