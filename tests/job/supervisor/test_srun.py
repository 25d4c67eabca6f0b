"""`preempt run -- srun ...` puts a supervisor into each task, and never in a wrong place."""

import re
import sys

import pytest

from preempt._job.supervisor.srun import supervise_tasks, takes_next_word


@pytest.mark.parametrize(
    "expected",
    [
        "srun * sh x",
        "/bin/srun -N 2 -lu --label --gres gpu:1 -n4 --mem=1G * env a",
        "srun -J sh -K1 -ln 2 -- * sh",
        "srun -n1 * sh a : -n2 * sh b",
        "srun --whole * env sh",
        "srun --resv-ports -k -lI --exclusive * env sh",
        "srun --unbuf --job-n sh --over * env sh",
        "srun --wait 5 --wait-for-children * env sh",
        "srun --unknown=sh --unknown --label --unknown -- * env sh",
        "srun --container-image=x sh",
        "srun --container-image x sh",
        "srun --multi sh",
        "srun -lD / sh",
        "srun missing.sh sh",
        "srun env preempt run -- sh",
        "srun --unknown value preempt run -- sh",
        "srun --help",
        "sh srun",
    ],
)
def test_each_srun_task_gets_a_supervisor(expected, caplog):
    """A star marks each place for one."""
    supervised = supervise_tasks(expected.replace("* ", "").split())
    assert " ".join(supervised) == expected.replace("*", f"{sys.executable} -m preempt run --")
    assert not caplog.records


@pytest.mark.parametrize(
    "words", ["--unknown env sh", "--unknown -J env sh", "--ex env sh", "-Y env sh", "sh : --unknown env sh"]
)
def test_a_command_that_can_be_read_in_two_ways_stays_as_it_is(sandbox, words):
    (srun := sandbox.folder / "srun").write_text('#!/bin/sh\necho "$@"\n')
    srun.chmod(0o755)
    process = sandbox.start("preempt", "run", "--", srun, *words.split())
    assert process.wait() == 0
    warning, received = process.output.splitlines()
    assert received == words and warning.endswith("srun ... preempt run -- ...")


def test_the_table_fits_the_real_srun(slurm):
    options = re.findall(r"^ +(?:-\w, +)?(--[\w-]+)", slurm.run("srun", "--help"), re.MULTILINE)
    assert len(options) > 80
    assert [option for option in options if len(takes_next_word(option)) > 1] == []
    task = ("sh", "-c", "cat /proc/$PPID/cmdline")
    assert "preempt" in slurm.run("preempt", "run", "--", "srun", "--whole", "--unbuf", "-J", "sh", *task)
