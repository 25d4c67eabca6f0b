"""Follows docs/tutorial.md as a reader would: its diffs, its scripts, its commands and its sbatch file."""

import os
import re
import shlex
import signal

import pytest
import safetensors.torch
import torch

import preempt
from tests.support import internals
from tests.support.docs import blocks, python_blocks
from tests.support.jobs import recorded
from tests.support.processes import free_port, wait_for
from tests.support.terminal import Terminal

PAGE = "docs/tutorial.md"
PLAIN, FINISHED, READ_WEIGHTS = python_blocks(PAGE)
STOPPED = 75
GPU_LINE = "#SBATCH --gres=gpu:1\n"


def block_with(text):
    """The page's one shell block that contains `text`."""
    (block,) = [block for block in blocks(PAGE, "bash") if text in block]
    return block


def interrupt(guard):
    """In the step `STOP_IN_STEP` of the first attempt, send the warning, or wait for the test's signal.

    `STOP_IN_RUN` picks one of several trainings, by the name of its folder.
    """
    if str(guard.steps + 1) != os.environ.get("STOP_IN_STEP") or guard.restarts:
        return
    if os.environ.get("STOP_IN_RUN", guard.dir.name) != guard.dir.name:
        return
    if "STOP_FROM_OUTSIDE" in os.environ:
        os.write(1, b"holding\n")
    else:
        os.kill(os.getpid(), signal.SIGUSR2)
    wait_for(lambda: internals.stop_was_asked(guard))


def interruptible(code):
    """The script, with a call of `interrupt` in each step."""
    assert code.count("guard.step()") == 1
    code = code.replace("guard.step()", "interrupt(guard); guard.step()")
    return f"from {__name__} import interrupt\n{code}"


def assert_same_weights(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def printed(output):
    """The script's own lines."""
    return re.findall(r"^(?:epoch \d+:|best) validation loss .*\d", output, re.MULTILINE)


def test_the_diffs_turn_the_first_script_into_the_finished_one():
    script = PLAIN
    for diff in blocks(PAGE, "diff"):
        lines = diff.splitlines()
        before = "".join(f"{line[1:]}\n" for line in lines if not line.startswith("+"))
        after = "".join(f"{line[1:]}\n" for line in lines if not line.startswith("-"))
        assert script.count(before) == 1, diff
        script = script.replace(before, after)
    assert script == FINISHED


@pytest.mark.parametrize("size", [1, 2])
def test_the_finished_script_gives_the_first_ones_results_also_after_a_stop(sandbox, size):
    script, best = sandbox.folder / "train.py", sandbox.folder / "best.pt"
    epochs, steps_an_epoch = 6, 64 // size

    def train(code, exit_code=0, **env):
        script.write_text(code)
        ranks = sandbox.ranks(script, "--epochs", epochs, size=size, env=env)
        assert ranks.wait() == [exit_code] * size, ranks.output
        return printed(ranks.output)

    expected_lines = train(PLAIN)
    expected_weights = torch.load(best)
    # The stop is in the last epoch. If that were the best one, a forgotten `best_loss` would not show.
    assert not expected_lines[-1].endswith(f"epoch {epochs - 1}")

    best.unlink()
    assert train(FINISHED) == expected_lines
    assert_same_weights(torch.load(best), expected_weights)

    best.unlink()
    step = (epochs - 1) * steps_an_epoch + 10
    lines = train(interruptible(FINISHED), STOPPED, PREEMPT_DIR="run", STOP_IN_STEP=step)
    lines += train(interruptible(FINISHED), PREEMPT_DIR="run")
    assert recorded(sandbox.folder / "run", "resume", "step") == [0, step]
    assert lines == expected_lines
    assert_same_weights(torch.load(best), expected_weights)

    # Slurm may start a finished job once more.
    assert train(interruptible(FINISHED), PREEMPT_DIR="run") == expected_lines[-1:]
    assert_same_weights(torch.load(best), expected_weights)


@pytest.mark.soak
def test_ctrl_c_and_the_same_command_again_give_weights_that_can_be_read(sandbox):
    def run(command):
        process = sandbox.start("bash", "-ec", command)
        assert process.wait(300) == 0, process.output
        return process.output

    (sandbox.folder / "train.py").write_text(interruptible(FINISHED))
    command = block_with("PREEMPT_DIR=")
    terminal = Terminal(sandbox, "bash", "-c", command, env={"STOP_IN_STEP": 200, "STOP_FROM_OUTSIDE": 1})
    terminal.wait_for_output("holding")
    terminal.press_ctrl_c()
    assert terminal.wait() != 0, terminal.output
    assert "resumed at step 200" in run(command)

    assert "0.weight" in run(f"python -c {shlex.quote(READ_WEIGHTS)}")
    run(block_with("preempt export"))
    exported = safetensors.torch.load_file(sandbox.folder / "model.safetensors")
    assert_same_weights(exported, preempt.load(sandbox.folder / "runs/laptop/step-12800", "model"))


@pytest.mark.soak
@pytest.mark.parametrize("command", block_with("preempt drill").splitlines(), ids=["alone", "torchrun"])
def test_the_drills_find_the_script_exact(sandbox, command):
    (sandbox.folder / "train.py").write_text(FINISHED)
    # torchrun reads its options from these, and would take a fixed port that another test may have.
    rendezvous = {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": free_port()}
    drill = sandbox.start("bash", "-c", command, env=rendezvous)
    assert drill.wait(450) == 0, drill.output
    assert "\nExact" in drill.output
    assert not (sandbox.folder / "best.pt").exists()


@pytest.mark.soak
@pytest.mark.slurm(grace_s=60)
@pytest.mark.parametrize("cause", ["warning", "preemption"])
def test_the_job_is_requeued_and_prints_the_pages_log(slurm, cause):
    def run(command, **env):
        return slurm.run("bash", "-ec", command, env=env)

    (slurm.folder / "train.py").write_text(interruptible(FINISHED))
    # The test cluster has no GPUs, so we do as the page says for such a cluster.
    (slurm.folder / "job.sbatch").write_text(block_with("#SBATCH").replace(GPU_LINE, ""))
    run(block_with("preempt doctor"))

    submit = block_with("sbatch job.sbatch").replace("--epochs 2000", "--epochs 8")
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job = slurm.job(run(submit, STOP_IN_STEP=200, STOP_FROM_OUTSIDE=1, **meeting).split()[-1])
    job.wait_for_output("holding", count=2)
    (log,) = blocks(PAGE, "text")
    if cause == "warning":
        run(block_with("scancel").replace("812", job.id))
    else:
        job.preempt()
        log = log.replace("SIGUSR2 on", "SIGTERM on").replace("got the warning signal", "was preempted")
    assert (job.wait(), job.restarts) == ("COMPLETED", 1), job.output

    lines = log.replace("812", job.id).replace("rank 0 (n1)", "...").splitlines()
    patterns = [re.escape(line).replace(re.escape("..."), ".*") for line in lines]
    assert re.search(r"(?s:.*)".join(patterns), job.output), job.output
    assert printed(job.output)[-1].startswith("best")
    status = run(block_with("preempt status").replace("812", job.id))
    assert "requeued" in status
    assert "finished at step 256" in status
