"""Deaths with no Python exception, and errors that are the cluster's. A GPU's are acted out on the CPU."""

import atexit
import errno
import os
import resource
import sys

import pytest

from tests.base.test_faults import ECC
from tests.job.slurm.batch import (
    HEAD,
    SUPERVISED,
    WARM_SUPERVISED,
    endings,
    finishes_exactly,
    resumes,
    submit,
)
from tests.support import internals
from tests.support.events import raises, signals
from tests.support.jobs import at, results, undisturbed


def aborts(_me):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def saves_at(step):
    return at("validation", lambda me: me.guard.save(), when=lambda me: me.guard.steps == step, attempt=None)


@pytest.mark.parametrize(("nodes", "death"), [(2, aborts), (1, signals("KILL"))], ids=["all abort", "killed"])
def test_a_job_whose_ranks_all_die_comes_back(slurm, nodes, death):
    job = submit(slurm, saves_at(4), at(6, death), line=WARM_SUPERVISED, nodes=nodes)
    assert (job.wait(), job.restarts, len(slurm.requeues())) == ("COMPLETED", 1, 1), job.output
    assert resumes(slurm) == [0, 4] and results(slurm.folder) == undisturbed(nodes)
    assert endings(slurm, "outcome", "saved_step", "progressed")[0] == ("lost", 4, True)


def test_crashes_that_save_nothing_new_end_at_the_third(slurm):
    in_guard = submit(slurm, at(2, aborts, attempt=None), line=WARM_SUPERVISED, nodes=1)
    no_guard = slurm.sbatch(f"{HEAD}srun preempt run -- sh -c 'kill -9 $$'\n")
    for job in (in_guard, no_guard):
        assert (job.wait(), job.restarts, job.exit_code) == ("FAILED", 2, 1), job.output
        assert "3 attempts in a row have saved no new step" in job.output


@pytest.mark.parametrize("error", [RuntimeError(ECC), OSError(errno.ESTALE, "Stale file handle")])
def test_an_error_that_is_the_clusters_requeues_and_shows(slurm, error):
    job = submit(slurm, at(6, raises(error), rank=1))
    assert (job.wait(), job.restarts) == ("COMPLETED", 1), job.output
    assert results(slurm.folder) == undisturbed(2) and job.output.count("Traceback") == 1
    assert "that is a fault of the" in endings(slurm, "detail")[0]


def test_such_an_error_after_the_guard_requeues_too(slurm):
    def evaluate(_me):
        if not internals.restarts():
            raise OSError(errno.EIO, "Input/output error")

    job = submit(slurm, line=SUPERVISED, nodes=1, after=evaluate)
    assert (job.wait(), job.restarts) == ("COMPLETED", 1), job.output


def test_before_any_guard_the_supervisor_tells_such_an_error_from_a_bug(slurm):
    script = "import os, sys\nif 'SLURM_RESTART_COUNT' not in os.environ: raise RuntimeError(sys.argv[1])"
    line = f'{HEAD}srun preempt run -- python -c "$@"\n'
    faulty, buggy = (slurm.sbatch(line, script, text) for text in (ECC, "CUDA out of memory"))
    assert (faulty.wait(), faulty.restarts, buggy.wait(), buggy.restarts) == ("COMPLETED", 1, "FAILED", 0)


def test_a_script_that_crashes_only_as_python_exits_is_not_run_again(slurm):
    job = submit(slurm, line=SUPERVISED, nodes=1, before=lambda me: atexit.register(aborts, me))
    assert (job.wait(), job.restarts, job.exit_code) == ("FAILED", 0, 134), job.output


def test_a_bug_is_not_requeued_though_the_other_ranks_abort(slurm):
    bug = at(3, raises(ZeroDivisionError), rank=1)
    job = submit(slurm, bug, at("teardown", aborts, rank=0), line=WARM_SUPERVISED)
    assert (job.wait(), job.restarts) == ("FAILED", 0), job.output


@pytest.mark.soak
def test_a_wrapper_that_hides_the_death_does_not_complete_the_job(slurm):
    line = f"""srun preempt run -- sh -c '{sys.executable} "$@"; true' sh "$@" """
    finishes_exactly(slurm, submit(slurm, at(3, signals("KILL")), line=line, nodes=1), size=1)
