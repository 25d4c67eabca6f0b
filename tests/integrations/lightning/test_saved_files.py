"""Lightning's file: when its Python objects are loaded, and what a failed final save costs."""

import errno
import os
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

import preempt
from preempt import PreemptError
from preempt.integrations._lightning import ckpt_file
from tests.integrations.lightning.conftest import needs_newest, undisturbed
from tests.integrations.lightning.test_callback import fit, in_tmp_path, stopped  # noqa: F401
from tests.integrations.lightning.test_public_hooks import one_name_is_gone  # noqa: F401
from tests.integrations.lightning.train import Model, pl
from tests.support import internals
from tests.support.jobs import results, send

pytestmark = pytest.mark.filterwarnings("ignore")
PLAIN = {"objects": lambda: {"logger": False}, "monitor": None}


@pytest.fixture
def group_may_write():
    before = os.umask(0o002)
    yield
    os.umask(before)


@needs_newest
@pytest.mark.parametrize("on_public_hooks", [False, True])
def test_python_objects_are_loaded_only_from_a_private_file(
    monkeypatch, request, group_may_write, on_public_hooks
):
    if on_public_hooks:
        request.getfixturevalue("one_name_is_gone")
    monkeypatch.setattr(Model, "hparams", {"cfg": OmegaConf.create({"width": 16})})
    path = stopped(send("USR2", 3), **PLAIN).checkpoint / ckpt_file.NAME
    mode = path.stat().st_mode
    path.chmod(0o664)
    with pytest.raises(PreemptError, match="chmod -R go-w"):
        fit(**PLAIN)
    path.chmod(mode)
    assert fit(**PLAIN).global_step >= 8


class FineTuned(Model):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.body.requires_grad_(False)


@pytest.mark.parametrize("on_public_hooks", [False, True])
def test_frozen_weights_that_are_split_off_are_written_once(request, monkeypatch, on_public_hooks):
    monkeypatch.setattr(ckpt_file, "_FEWEST_SPLIT_BYTES", 1)
    spec = {**PLAIN, "model": FineTuned}
    fit(**spec, result="calm", options={"dir": "calm"})
    options = {"dir": "run", "save_every_steps": 2}
    last = stopped(send("USR2", 4 if on_public_hooks else 3), **spec, options=options).checkpoint
    assert (last / "lightning-frozen-tensors-1.bin").samefile("run/step-2/lightning-frozen-tensors-1.bin")
    with pytest.raises(KeyError, match="state_dict"):
        FineTuned.load_from_checkpoint(last / ckpt_file.NAME)
    saved = preempt.load(last, "model")
    FineTuned().load_state_dict(saved)
    if on_public_hooks:
        request.getfixturevalue("one_name_is_gone")
    fit(**spec, options=options)
    final = FineTuned.load_from_checkpoint(f"run/step-8/{ckpt_file.NAME}")
    assert torch.equal(final.body[0].weight, saved["body.0.weight"])
    assert on_public_hooks or results(".") == results(".", "calm")


@pytest.mark.parametrize(
    ("options", "fewest_bytes"), [({}, 16 << 20), ({"split_frozen": False}, 1), ({"keep_every_steps": 3}, 1)]
)
def test_other_files_with_frozen_weights_load_by_themselves(monkeypatch, options, fewest_bytes):
    monkeypatch.setattr(ckpt_file, "_FEWEST_SPLIT_BYTES", fewest_bytes)
    last = stopped(
        send("USR2", 3), **{**PLAIN, "model": FineTuned}, options={"dir": "run", **options}
    ).checkpoint
    loaded = FineTuned.load_from_checkpoint(last / ckpt_file.NAME)
    assert torch.equal(loaded.body[0].weight, preempt.load(last, "model")["body.0.weight"])


def test_weights_are_read_beside_python_objects_only_from_a_private_file(monkeypatch):
    monkeypatch.setattr(Model, "hparams", {"cfg": OmegaConf.create({"width": 16})})
    path = stopped(send("USR2", 3), **PLAIN).checkpoint
    Model().load_state_dict(preempt.load(path, "model"))
    (path / ckpt_file.NAME).chmod(0o664)
    with pytest.raises(PreemptError, match="chmod -R go-w"):
        preempt.load(path, "model")


@needs_newest
def test_a_file_of_tensors_resumes_whoever_can_write_to_it():
    (stopped(send("USR2", 3), **PLAIN).checkpoint / ckpt_file.NAME).chmod(0o666)
    assert fit(**PLAIN).global_step == 8


def test_an_hpc_checkpoint_is_trusted_whatever_the_umask(group_may_write):
    ckpt_file.write_through_trainer(fit(stock=True, epochs=1, **PLAIN), Path("staging"))
    assert ckpt_file.is_trusted(Path("staging", ckpt_file.NAME))


def fill_the_disk_for_the_last_step(_me):
    class FullDisk(pl.plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            if checkpoint["global_step"] == 8:
                raise OSError(errno.ENOSPC, "full")
            super().save_checkpoint(checkpoint, path, storage_options)

    pl.strategies.Strategy.checkpoint_io = property(lambda _: FullDisk(), lambda *_: None)


@pytest.mark.soak
def test_both_ranks_go_on_if_rank_0_cannot_write_the_final_checkpoint(job):
    spec = {"epochs": 2, "monitor": None}
    env = internals.restart_env("job")
    output = job.run(codes=[0, 0], before=fill_the_disk_for_the_last_step, env=env, **spec)
    assert "has no final checkpoint" in output
    assert results(job.sandbox.folder) == undisturbed(2, **spec)
    job.finishes_exactly(env=internals.restart_env("job", 1), resumes_at=4, **spec)
