"""Jobs that follow one another as one run, on a site that forbids requeues."""

import os
import time

import pytest

from tests.job.slurm.batch import HEAD, resumes
from tests.job.slurm.test_examples import EXAMPLES, weights
from tests.support.events import awaits_save, encode, hold, signals
from tests.support.jobs import TRAIN, at, recorded, results, send, undisturbed
from tests.support.processes import PACED, free_port, warm_tasks

pytestmark = pytest.mark.slurm(extra_conf=["JobRequeue=0"])
LINK = """srun preempt run --chain -- sh -c 'echo link >>ran; SLURM_TASK_PID=$$ exec python "$@"' sh "$@" """
STOPS = (send("USR2", 3), send("USR2", 7, attempt=1))


def submit(slurm, *events, line=LINK, sbatch=(), **spec):
    options = ["--job-name=long", "--output=chain.out", *sbatch]
    return slurm.sbatch(f"{HEAD}{line}\n", TRAIN, encode(*events, **spec), options=options, env=warm_tasks())


def ended(slurm):
    slurm.poll(lambda: not slurm.unfinished(), "the chain to end", 180)
    assert not slurm.requeues()
    return (slurm.folder / "chain.out").read_text()


def links_that_ran(slurm):
    return len((slurm.folder / "ran").read_text().split())


def test_an_array_goes_on_exactly_and_a_fresh_one_does_not_pass_for_finished(slurm):
    submit(slurm, *STOPS, sbatch=["--array=1-5%1"])
    output = ended(slurm)
    assert (resumes(slurm), links_that_ran(slurm)) == ([0, 3, 7], 3), output
    assert results(slurm.folder) == undisturbed(1) and output.count("the chain has finished") == 2
    fresh = submit(slurm, *STOPS)
    assert fresh.wait() == "FAILED" and "had finished before this job was submitted" in ended(slurm)
    assert links_that_ran(slurm) == 3


def test_a_link_runs_its_command_again_if_the_script_before_it_has_not_completed(slurm):
    submit(slurm, line=f"{LINK}; [ $SLURM_ARRAY_TASK_ID != 1 ]", sbatch=["--array=1-4%1"])
    output = ended(slurm)
    assert (links_that_ran(slurm), output.count("the chain has finished")) == (2, 2), output


def test_a_retry_in_one_link_is_no_link(slurm):
    killed = at(3, awaits_save(2), signals("KILL"))
    line, options = LINK.replace("--chain", "--chain --retry 1"), {"save_every_steps": 2}
    submit(slurm, killed, send("USR2", 5, attempt=1), line=line, sbatch=["--array=1-3%1"], options=options)
    output = ended(slurm)
    assert (resumes(slurm), output.count("the chain has finished")) == ([0, 2, 5], 1), output
    assert results(slurm.folder) == undisturbed(1)


def test_a_links_second_command_does_not_take_the_run_that_its_first_has_passed_over(slurm):
    def choose_the_fold(me):
        me.spec.update(result=f"fold{os.environ['FOLD']}", stop_early=int(os.environ["FOLD"]))

    line = f"for FOLD in 0 1; do export FOLD; {LINK}; [ $SLURM_ARRAY_TASK_ID != 1 ] || exit 1; done"
    submit(slurm, line=line, sbatch=["--array=1-2%1"], before=choose_the_fold)
    output = ended(slurm)
    for fold in range(2):
        assert results(slurm.folder, f"fold{fold}") == undisturbed(1, stop_early=fold), output


def test_a_link_does_not_skip_a_command_that_has_never_run(slurm):
    submit(slurm, line=f"{LINK} --stage=$SLURM_ARRAY_TASK_ID", sbatch=["--array=1-2%1"])
    assert "the chain has finished" not in ended(slurm) and resumes(slurm) == [0, 0]


def test_every_new_submission_of_a_finished_chain_is_refused_though_slurm_cannot_confirm_its_end(slurm):
    assert submit(slurm, line=f"{LINK}; exit 1").wait() == "FAILED"
    for count in (1, 2):
        time.sleep(1)  # Slurm gives the time of a submission in whole seconds.
        assert submit(slurm).wait() == "FAILED"
        assert ended(slurm).count("had finished before this job was submitted, so") == count


def test_a_new_link_comes_after_those_in_a_folder_of_release_0_2(slurm):
    (links := slurm.folder / "preempt-runs/long-chain/.links").mkdir(parents=True)
    for name in ("90.0", "91.0"):
        (links / name).touch()
    assert submit(slurm).wait() == "COMPLETED"
    assert recorded(slurm.folder, "start", "restart") == [2]


def test_names_that_look_alike_in_a_path_are_different_chains(slurm):
    for name in ("опыт-1", "тест-1", "1"):
        assert submit(slurm, sbatch=[f"--job-name={name}"]).wait() == "COMPLETED", ended(slurm)
    assert resumes(slurm) == [0, 0, 0]


@pytest.mark.soak
def test_a_script_that_submits_itself_after_its_command(slurm):
    again = '[ "$(ls job-ran-* | wc -l)" -ge 4 ] || sbatch -J long -o chain.out job-0.sbatch "$@"'
    submit(slurm, *STOPS, line=f"touch job-ran-$SLURM_JOB_ID; {LINK}; sleep 1; {again}")
    output = ended(slurm)
    assert resumes(slurm)[:3] == [0, 3, 7] and "had finished before" not in output, output
    assert results(slurm.folder) == undisturbed(1)


def test_singletons_with_the_option_in_code_stay_stopped_until_they_are_submitted_anew(slurm):
    how = {"line": 'srun python "$@"', "sbatch": ["--dependency=singleton"], "options": {"chain": True}}
    first, _second = (submit(slurm, at(3, hold), **how) for _ in range(2))
    first.wait_for_output("holding")
    first.cancel()
    assert "has stopped the chain for good" in ended(slurm) and resumes(slurm) == [0]
    assert submit(slurm, at(3, hold), **how).wait() == "COMPLETED"
    assert resumes(slurm) == [0, 3] and results(slurm.folder) == undisturbed(1)
    assert submit(slurm, at(3, hold), **how).wait() == "FAILED"
    assert "had finished before this job was submitted" in ended(slurm)


@pytest.mark.soak
def test_the_example_outlasts_a_preemption_that_cancels_its_link(slurm, sandbox):
    (slurm.folder / "slurm_examples").symlink_to(EXAMPLES)
    env = {**PACED, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    options = ["--array=1-3%1", "--partition=nograce", "--output=chain.out"]
    chain = slurm.sbatch(EXAMPLES / "chain.sbatch", "--epochs=8", options=options, env=env)
    link = slurm.job(f"{chain.id}_1")
    link.wait_for_output("epoch 0:")
    link.preempt()
    output = ended(slurm)
    assert resumes(slurm) == [0, *recorded(slurm.folder, "stop", "step")], output
    calm = sandbox.ranks(EXAMPLES / "train.py", "--epochs=8", "--pause=0")
    assert calm.wait() == [0, 0] and weights(output) == weights(calm.output)
