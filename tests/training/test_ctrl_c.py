import sys
import time

import pytest

from tests.support.events import hang, hold, says, signals, sleeps
from tests.support.internals import waits_env
from tests.support.jobs import TRAIN, at, send, stops
from tests.support.processes import free_port, wait_for
from tests.support.terminal import Terminal

SAME_PRESS_S = 0.5
SECOND_PRESS = (hold, sleeps(SAME_PRESS_S), signals("INT"), hang)


def launch(how, spec):
    torchrun = ["torchrun", "--nproc-per-node", 2, "--master-port", free_port(), TRAIN, spec]
    return {
        "python": [sys.executable, TRAIN, spec],
        "spawn": [sys.executable, TRAIN.with_name("spawned.py"), spec, 2, free_port()],
        "torchrun": ["preempt", "run", "--", *torchrun],
    }[how]


@pytest.mark.parametrize(
    ("how", "size"), [("python", 1), pytest.param("spawn", 2, marks=pytest.mark.soak), ("torchrun", 2)]
)
@pytest.mark.slow
def test_one_key_press_saves_and_exits_130(job, how, size):
    spec = job.spec(at(3, hold), loader={"num_workers": 1})
    terminal = Terminal(job.sandbox, *launch(how, spec))
    terminal.wait_for_output("holding")
    terminal.press_ctrl_c()
    assert terminal.wait() == 130, terminal.output
    output = terminal.output
    assert [cause for _, cause in stops(output)] == ["interrupted"] * size
    assert (output.count("Ctrl-C"), output.count("tears down"), output.count("Traceback")) == (1, size, 0), (
        output
    )
    assert ("the parent saw interrupted at step 3" in output) == (how == "spawn")
    job.finishes_exactly(size, loader={"num_workers": 1})


@pytest.mark.parametrize("how", [pytest.param("spawn", marks=pytest.mark.soak), "torchrun"])
@pytest.mark.slow
def test_a_second_key_press_ends_a_save_and_keeps_the_last_checkpoint(job, how):
    stall = at("saving", says("stalled"), hang, when=lambda me: me.guard.steps > 2)
    terminal = Terminal(
        job.sandbox, *launch(how, job.spec(at(2, lambda me: me.guard.save()), at(4, hold), stall))
    )
    terminal.wait_for_output("holding")
    terminal.press_ctrl_c()
    terminal.wait_for_output("stalled")
    time.sleep(SAME_PRESS_S)
    terminal.press_ctrl_c()
    assert terminal.wait() == 130, terminal.output
    assert "Traceback" not in terminal.output
    assert job.checkpoints() == ["step-1"]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_second_ctrl_c_on_one_rank_frees_the_other_from_a_collective(job, rank):
    output = job.run(send("INT", 3, rank=rank), at(3, *SECOND_PRESS, rank=rank), codes=[130, 130])
    assert "Traceback" not in output
    assert job.events("end", "outcome") == ["aborted"]


def test_a_press_that_a_launcher_also_forwards_counts_once(job):
    job.run(at(3, signals("INT"), hold, signals("INT")), codes=[130, 130], env=waits_env(same_press_s=20))
    assert job.checkpoints() == ["step-3"]


@pytest.mark.parametrize("line", ["srun --disable-status", "preempt run -- srun"])
@pytest.mark.soak_cases("preempt run -- srun")
def test_one_key_press_saves_on_several_nodes(slurm, job, line):
    env = {"SLURM_CONF": slurm.env["SLURM_CONF"], "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [*line.split(), "--nodes=2", sys.executable, TRAIN, job.spec(at(3, hold))]
    terminal = Terminal(job.sandbox, *command, env=env)
    wait_for(lambda: terminal.output.count("holding") == 2, lambda: terminal.output)
    terminal.press_ctrl_c()
    assert terminal.wait() == 130, terminal.output
    output = terminal.output
    assert stops(output) == [(3, "interrupted")] * 2
    assert [output.count(text) for text in ("preempt: Ctrl-C", "tears down", "Traceback")] == [1, 2, 0], (
        output
    )
    job.finishes_exactly()
