"""Several real ranks: exact stops, and the ways in which one of them can fail."""

import json
import re
import signal
import subprocess
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import preempt
from preempt._torch.versions import records_gloo_collectives
from tests.integrations.lightning.train import Model, pl
from tests.support.events import awaits_save, hang, raises, say, signals
from tests.support.jobs import at, results, send, stops


class Sharded(Model):
    def configure_model(self):
        fully_shard(self.body, mesh=self.device_mesh["data_parallel"])
        fully_shard(self.head, mesh=self.device_mesh["data_parallel"])


class Zero(Model):
    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam)


def test_three_ranks_resume_to_the_same_bits_after_a_signal_on_one(job):
    output = job.run(send("USR2", 2, rank=1), codes=[75] * 3)
    assert len(set(stops(output))) == 1
    assert output.count("tears down") == output.count("interrupted=True") == 3
    assert "Traceback" not in output
    job.run(send("TERM", "validation", rank=2, attempt=1), codes=[143] * 3)
    job.finishes_exactly(3)


def test_manual_optimization_under_pytorch_lightning_keeps_each_ranks_buffers(job):
    env = {"JOB_PACKAGE": "pytorch_lightning"}
    job.run(send("USR2", 1), codes=[75, 75], manual=True, env=env)
    job.finishes_exactly(manual=True, env=env)


@pytest.mark.parametrize(
    "spec",
    [
        {"model": Sharded, "objects": lambda: {"strategy": pl.strategies.ModelParallelStrategy(2, 1)}},
        {"model": Zero},
    ],
    ids=["FSDP2", "ZeRO"],
)
def test_sharded_state_resumes_exactly(job, spec):
    spec = {**spec, "epochs": 2, "monitor": None}
    job.run(send("USR2", 2), codes=[75, 75], **spec)
    job.finishes_exactly(**spec)


def test_another_world_size_goes_on_from_the_same_fraction(job):
    job.run(send("USR2", 6), codes=[75, 75], samples=32)
    assert "no longer bit-exact" in job.run(codes=[0], samples=32)
    (result,) = results(job.sandbox.folder)
    assert [row[5] for row in result["trace"] if row[:2] == ["batch", 1]] == [0, 1, 4, 5, 6, 7]


def test_lightnings_handler_and_its_broadcast_before_each_batch_are_gone(job):
    def count_broadcasts(_me):
        torch.distributed.broadcast = mock.Mock(wraps=torch.distributed.broadcast)

    def report(me):
        owner = preempt.signals.owners()[signal.SIGTERM]
        say(f"step {me.trainer.global_step}: {torch.distributed.broadcast.call_count}, {owner}")

    output = job.run(at(1, report, rank=0), at(4, report, rank=0), codes=[0, 0], before=count_broadcasts)
    first, fourth = (line.partition(": ")[2] for line in output.splitlines() if line.startswith("step "))
    assert first == fourth
    assert first.endswith("preempt")


def test_a_validation_that_is_too_long_to_wait_for_loses_no_step(job):
    stuck = at(
        "validation", signals("USR2"), awaits_save(8), hang, when=lambda me: me.trainer.global_step == 8
    )
    job.run(stuck, codes=[75, 75], options={"hang_timeout_s": 4})
    job.finishes_exactly(resumes_at=8)


def test_a_failing_rank_ends_all_with_its_error_and_no_save(job):
    ranks = job.start(
        at(3, raises(ValueError("bad batch")), rank=1),
        callbacks=lambda: [pl.callbacks.OnExceptionCheckpoint("on-error")],
    )
    ranks[1].wait_for_output("bad batch")
    assert ranks.wait() == [1, 1], ranks.output
    assert "Traceback" in ranks[1].output
    assert "rank 1" in ranks[0].output and "Traceback" not in ranks[0].output
    assert not job.checkpoints() and not list(job.sandbox.folder.glob("on-error/*"))


def test_a_watched_child_that_dies_ends_all_ranks(job):
    ranks = job.start(
        at(3, lambda me: me.guard.watch(subprocess.Popen(["sh", "-c", "exit 3"])), hang, rank=1)
    )
    assert ranks.wait() == [1, 1], ranks.output
    assert all(re.search(r"rank 1 .* exited with code 3", rank.output) for rank in ranks), ranks.output
    assert not job.checkpoints()


@pytest.mark.parametrize("validates", [True, False])
def test_a_rank_that_runs_out_of_batches_early_is_named(job, validates):
    if not (validates or records_gloo_collectives()):
        pytest.skip("this torch waits for the group's timeout")

    def fewer(me):
        if me.rank == 1:
            me.spec["samples"] = 16

    trainer = {"limit_val_batches": int(validates)}
    ranks = job.start(before=fewer, epochs=1, monitor=None, trainer=trainer, options={"peer_timeout_s": 5})
    assert ranks.wait() == [1, 1], ranks.output
    assert all(re.search(r"out of step: rank \d", rank.output) for rank in ranks), ranks.output


@pytest.mark.parametrize(("name", "victim"), [("KILL", 0), ("STOP", 1)])
def test_a_rank_that_vanishes_is_named_and_the_job_comes_back(job, name, victim):
    event = at(4, awaits_save(3), signals(name), rank=victim)
    ranks = job.start(event, options={"peer_timeout_s": 4, "save_every_steps": 3})
    survivor = ranks[1 - victim]
    assert survivor.wait() == 75, ranks.output
    assert f"rank {victim}" in survivor.output.rpartition("saved step 3")[2]
    if name == "STOP":
        ranks[victim].signal(9)
    ranks.wait()
    assert torch.load(job.dir / "step-3" / "lightning.ckpt")["global_step"] == 3
    job.finishes_exactly()


def test_model_checkpoint_takes_back_the_names_of_lost_steps_and_no_others(job):
    kill = at(6, awaits_save(4), signals("KILL"), rank=1)
    job.run(kill, codes=[75, -9])
    (folder,) = job.sandbox.folder.glob("csv-0/*/checkpoints")
    assert {path.name for path in folder.iterdir()} == {"epoch=0-step=4.ckpt", "last.ckpt"}
    foreign = folder / "epoch=1-step=8.ckpt"
    foreign.write_text("another run's")
    job.run(send("USR2", 10, attempt=None), codes=[75, 75])
    names = {path.name for path in folder.iterdir()}
    assert names == {"epoch=0-step=4.ckpt", "last.ckpt", foreign.name, "epoch=1-step=8-v1.ckpt"}
    assert foreign.read_text() == "another run's"
    assert torch.load(folder / "last.ckpt")["global_step"] == 8
    assert json.loads((job.dir / "lightning-files.json").read_text())["steps"] == {}
