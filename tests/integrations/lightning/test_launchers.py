"""Lightning's own launchers, torchrun, Slurm and Fabric."""

import atexit
import os
import re
import signal
import sys
import time

import pytest
import torch

from tests.integrations.lightning.conftest import PRELOAD, TRAIN, undisturbed
from tests.support import events
from tests.support.docs import python_blocks
from tests.support.events import hang, hold, raises, say, says, sleeps
from tests.support.jobs import at, recorded, results, send, stops
from tests.support.processes import PACED, ROOT, calling, free_port, wait_for
from tests.support.terminal import Terminal

EXAMPLES = ROOT / "slurm_examples"


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
@pytest.mark.soak
def test_ctrl_c_saves_and_ends_all_ranks(job, strategy):
    slow_to_end = at("teardown", sleeps(0.5), says("rank 1 is done"), rank=1)
    spec = job.spec(at(2, hold), slow_to_end, trainer={"strategy": strategy, "devices": 2})
    terminal = Terminal(job.sandbox, sys.executable, TRAIN, spec)
    wait_for(lambda: terminal.output.count("holding") == 2 or terminal.poll() is not None, "the ranks", 200)
    terminal.press_ctrl_c()
    assert terminal.wait() == 130, terminal.output
    assert not job.sandbox.survivors() or strategy == "ddp_spawn"  # Its resource tracker ends last.
    output = terminal.output
    assert stops(output) == [(2, "interrupted")] * (2 if strategy == "ddp" else 1)
    assert "interrupted=True" in output and "rank 1 is done" in output
    assert (output.count("tears down"), output.count("Ctrl-C"), output.count("Traceback")) == (2, 1, 0)
    job.finishes_exactly()


def test_a_second_ctrl_c_exits_at_once(job):
    parent = job.launch(at(6, hold, says("stuck"), hang), strategy="ddp_fork")
    parent.wait_for_output("holding")
    parent.signal(signal.SIGINT)
    parent.wait_for_output("stuck")
    time.sleep(1)  # Presses in quick succession count as one.
    parent.signal(signal.SIGINT)
    assert parent.wait() == 130, parent.output


@pytest.mark.soak
def test_ddp_does_not_kill_a_rank_that_is_still_ending(job):
    # Lightning looks at its children every five seconds, and kills everything if one has exited with 75.
    def before(_me):
        if "LOCAL_RANK" in os.environ:
            events.send("USR2")  # As Slurm's would come, during the imports.
        else:
            atexit.register(time.sleep, 6)

    process = job.launch(strategy="ddp", before=before)
    assert process.wait(200) == 75, process.output
    assert [cause for _, cause in stops(process.output)] == ["warning"] * 2


def test_the_parent_of_spawned_ranks_relays_signals_and_gets_the_results(job):
    options = {"signal": "HUP"}
    parent = job.launch(at(6, hold), strategy="ddp_fork", options=options)
    parent.wait_for_output("holding")
    parent.signal(signal.SIGHUP)
    assert parent.wait() == 75, parent.output
    assert stops(parent.output) == [(6, "warning")]

    def after(me):
        say(f"parent has {me.trainer.callback_metrics['val'].item()}")

    parent = job.launch(strategy="ddp_fork", options=options, after=after)
    assert parent.wait() == 0, parent.output
    assert results(job.sandbox.folder) == undisturbed(2)
    assert f"parent has {undisturbed(2)[0]['metrics']['val']}" in parent.output


def test_the_parent_of_spawned_ranks_raises_the_real_error(job):
    parent = job.launch(at(2, raises(ValueError("bad batch")), rank=1), strategy="ddp_fork")
    assert parent.wait() == 1
    assert parent.output.strip().splitlines()[-1] == "ValueError: bad batch"


@pytest.mark.soak
def test_torchrun(job):
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--nproc-per-node=2"]
    command = ["preempt", "run", "--", "torchrun", *rendezvous, TRAIN, job.spec(send("USR2", 5, rank=1))]
    process = job.sandbox.start(*command)
    assert process.wait(200) == 75, process.output
    job.finishes_exactly()


@pytest.mark.soak
def test_the_example_is_preempted_and_ends_with_the_same_bits(slurm, sandbox):
    def report(output):
        return re.findall(r"^(?:epoch \d+:|weights) .*", output, re.MULTILINE)

    (sandbox.folder / "slurm_examples").symlink_to(EXAMPLES)
    script = EXAMPLES / "train_lightning.py"
    calm = sandbox.ranks(script, "--devices=2", "--epochs=6", "--pause=0", preload=PRELOAD)
    assert calm.wait() == [0, 0], calm.output
    env = {**PACED, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    submitted = slurm.sbatch(EXAMPLES / "lightning.sbatch", "--epochs=6", env=env)
    submitted.wait_for_output("epoch 0:", timeout=200)
    submitted.preempt()
    assert submitted.wait(300) == "COMPLETED", submitted.output
    assert recorded(slurm.folder, "end", "preempted", "comes_back").count((True, True)) == 1
    assert (submitted.restarts, len(slurm.requeues())) == (1, 1)
    assert report(submitted.output) == report(calm.output) != []


def test_a_warning_after_fit_does_not_kill_a_batch_job(job):
    def after(me):
        events.send("USR2")
        me.trainer.validate(me.trainer.lightning_module, me.trainer.datamodule)

    job.run(codes=[0], after=after, env={"SLURM_JOB_ID": 1})


def test_fabric_goes_through_the_plain_guard(sandbox):
    (block,) = [block for block in python_blocks("docs/lightning.md") if "Fabric" in block]

    def train(stop_at):
        def warn(*_):
            if names["guard"].steps + 1 == stop_at:
                events.send("USR2")

        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.register_step_post_hook(warn)
        loader = torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=2, shuffle=True)
        exec(block, names := {"model": model, "optimizer": optimizer, "loader": loader})
        say(f"weights {[p.tolist() for p in model.parameters()]}")

    def run(folder, stop_at, code):
        ranks = sandbox.ranks(*calling(train, stop_at), env={"PREEMPT_DIR": folder}, preload=PRELOAD)
        assert ranks.wait() == [code, code], ranks.output
        return re.findall("weights .*", ranks.output)

    run("stopped", 6, 75)
    assert run("stopped", 0, 0) == run("calm", 0, 0) != []
