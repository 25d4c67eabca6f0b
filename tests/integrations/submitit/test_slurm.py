"""Attached executors on a real Slurm, which has no sacct."""

import ctypes
import errno
import functools
import os
import re
import signal
import time
from unittest import mock

import pytest
import submitit
from submitit.core.utils import FailedJobError, UncompletedJobError

import preempt
from preempt import PreemptError
from preempt.integrations.submitit import attach
from tests.integrations.submitit import work
from tests.job.slurm.test_crashes import aborts
from tests.support.docs import python_blocks
from tests.support.events import at, hold, raises, say, send
from tests.support.internals import restarts
from tests.support.jobs import recorded
from tests.support.processes import PACED, ROOT, free_port, wait_for, warm_tasks

HELD = {"begin": "now+3600"}


def executor(*, attached=True, tasks=1, extra=None, **options):
    made = submitit.AutoExecutor("jobs", cluster="slurm")
    if attached:
        assert attach(made, **options) is made
    # With a limit of ten minutes or less, submitit calls every signal a timeout.
    made.update_parameters(timeout_min=5, tasks_per_node=tasks, slurm_additional_parameters=extra)
    return made


@pytest.fixture
def warm(cluster):
    with mock.patch.dict(os.environ, warm_tasks()):
        yield


def lines(job):
    found = re.findall(
        r"#SBATCH --(signal=.*|open-mode=.*|(?:no-)?requeue)", job.paths.submission_file.read_text()
    )
    return sorted(found)


def ended(cluster, *jobs):
    """The final state and restart count of each. Waiting for one must not hold up another's restart."""
    watched = [cluster.job(job.job_id) for job in jobs]

    def all_done():
        looks = [each.look() for each in watched]
        return all(state for state, _ in looks) and looks

    looks = cluster.poll(all_done, lambda: "\n".join(f"{job.stdout()}{job.stderr()}" for job in jobs), 240)
    cluster.poll(lambda: all(job.done() for job in jobs), "submitit to notice", 10)
    return looks


def holding(cluster, job, count=1):
    cluster.poll(lambda: (job.stdout() or "").count("holding") >= count, job.stderr, 120)
    return cluster.job(job.job_id)


def test_the_one_setting_drives_the_sbatch_lines(cluster, caplog, monkeypatch):
    def submitted(made):
        job = made.submit(print)
        job.cancel()
        return lines(job)

    first, second = executor(signal="usr1", lead_s=45.5, extra=HELD), executor(extra=HELD)
    assert submitted(first) == ["open-mode=append", "requeue", "signal=USR1@46"]
    assert submitted(second) == ["open-mode=append", "requeue", "signal=USR2@120"]
    assert submitted(executor(attached=False, extra=HELD)) == ["open-mode=append", "signal=USR2@90"]
    assert first.parameters["additional_parameters"] == HELD
    assert submitted(attach(first, requeue=False)) == ["open-mode=append", "signal=USR2@120"]

    second.update_parameters(slurm_signal_delay_s=30)
    assert "signal=USR2@30" in submitted(second)
    assert "signal=USR2@400" in submitted(attach(second, lead_s=400))
    assert "replaces the executor's signal delay of 30 s" in caplog.text
    assert "time limit of 5 min" in caplog.text

    own = {**HELD, "signal": "SIGUSR1@20", "open_mode": "truncate", "no_requeue": True}
    assert submitted(executor(extra=own)) == ["no-requeue", "open-mode=append", "signal=USR1@20"]
    count = len(cluster.rows())
    for made, text in [
        (executor(signal="USR2", extra=own), "signal=USR2, but"),
        (executor(requeue=True, extra=own), "no-requeue"),
        (executor(extra={"signal": "B:USR2@60"}), "would not reach the job"),
    ]:
        with pytest.raises(PreemptError, match=text):
            made.submit(print)
    monkeypatch.setenv("SBATCH_SIGNAL", "USR1@10")
    with pytest.raises(PreemptError, match="SBATCH_SIGNAL"):
        executor().submit(print)
    assert len(cluster.rows()) == count


def test_every_way_to_submit_passes_the_options_on(cluster):
    folder = cluster.folder / "it's $(a) %j"
    made = attach(submitit.SlurmExecutor("jobs"), {"keep": 7}, signal="USR1", dir=folder.name)
    single = made.submit(lambda: work.describe())
    mapped = made.map_array(lambda _: work.describe(), range(2))
    with made.batch():
        batched = [made.submit(functools.partial(work.describe)) for _ in range(2)]
    stock = executor(attached=False).submit(work.describe)
    ended(cluster, single, *mapped, *batched, stock)

    for job, part in zip([single, *mapped, *batched], ["", "0", "1", "0", "1"], strict=True):
        options, owners = job.result()
        assert (options["signal"], options["keep"], options["dir"]) == ("USR1", 7, folder / part)
        assert owners.keys() == {"SIGUSR1", "SIGTERM"}
        assert "signal=USR1@120" in lines(job)
    options, owners = stock.result()
    assert (options["signal"], options["keep"]) == ("USR2", 2)
    assert owners.keys() == {"SIGUSR2", "SIGTERM"}
    assert all(owner.startswith("submitit.") for owner in owners.values())
    assert isinstance(batched[0].submission().function, functools.partial)


@pytest.mark.usefixtures("warm")
def test_the_result_is_the_final_value_after_requeues(cluster):
    made = executor(signal="USR1")
    twice, never = made.map_array(work.count, [[at(2, hold), at(4, work.warn, attempt=1)], []])
    stateful = made.submit(work.Guarded(stop_at=(2, 5)))
    swallowing = made.submit(work.swallow)
    pair = executor(tasks=2).submit(work.count, [at(1, work.warn, rank=1), at(2, hold)])
    holding(cluster, twice).signal("USR1")

    states = ended(cluster, twice, never, stateful, swallowing, pair)
    assert states == [("COMPLETED", count) for count in (2, 0, 2, 1, 1)]
    assert twice.result()["seen"] == [0, 0, 1, 1, 2, 2]
    assert twice.result()["dir"] != never.result()["dir"]
    assert twice.result()["dir"].name.startswith("count-")
    assert stateful.result() == [(2, 2), (5, 5)]
    assert swallowing.result()["seen"] == [0, 0, 1, 1, 1, 1]
    first, second = pair.results()
    assert first == second
    assert (first["seen"][0], first["seen"][-1]) == (0, 1)
    assert twice.stderr().count("preempt: signals: SIGUSR1 preempt") == 3
    assert len(cluster.requeues()) == 6


@pytest.mark.soak
def test_a_job_that_will_not_come_back_raises(cluster):
    def hang_on_a_child(_me):
        while True:
            ctypes.CDLL(None).system(b"sleep 9")

    made = executor()
    failing = executor(tasks=2).submit(work.count, [at(3, raises(ZeroDivisionError), rank=1)])
    cancelled = made.submit(work.count, [at(2, hold)])
    stuck = executor(hang_timeout_s=1, peer_timeout_s=1, requeue=False).submit(
        work.count, [at(2, hang_on_a_child)]
    )
    declining = made.submit(work.Guarded(stop_at=(2,), goes_on=False))
    contradicting = made.submit(lambda: preempt.Config(signal="USR1"))
    killed = executor(requeue=False).submit(send, "KILL")
    pending, kept = executor(extra=HELD).map_array(print, range(2))
    pending.cancel()
    cluster.poll(pending.done, "the cancelled task", 20)
    assert not kept.done(force_check=True)
    kept.cancel()
    holding(cluster, cancelled).cancel()
    states = ended(cluster, failing, cancelled, stuck, declining, contradicting, killed)
    assert states == [("CANCELLED" if n == 1 else "FAILED", 0) for n in range(6)]

    for job, text in [
        (failing, "rank 1 .* failed: ZeroDivisionError"),
        (failing.task(1), "Traceback(.|\n)*ZeroDivisionError"),
        (cancelled, "was cancelled. To resume, run it again with PREEMPT_DIR="),
        (stuck, "hangs"),
        (declining, "was asked to stop for good"),
        (contradicting, "signal=USR1 contradicts this job"),
    ]:
        with pytest.raises(FailedJobError, match=text):
            job.results()
    for job in (killed, pending):
        with pytest.raises(UncompletedJobError, match="has not produced any output"):
            job.result()
    assert cluster.requeues() == []


@pytest.mark.soak
def test_signals_that_find_no_guard(cluster):
    def warn_and_hold(*_):
        send("USR1")
        work.hold_with_no_guard()

    def warn_once_the_guard_is_imported():
        assert preempt.Guard
        if not restarts():
            send("USR1")

    made, hasty = executor(signal="USR1"), executor(signal="USR1", lead_s=1)
    stock = made.submit(work.Unguarded())
    spent = attach(submitit.SlurmExecutor("jobs", max_num_timeout=0), signal="USR1", lead_s=1)
    spent.update_parameters(ntasks_per_node=2)
    plain = spent.submit(work.Unguarded())
    # This guard takes its time, and the other never comes again.
    late = executor(signal="USR1").submit(work.count, before=warn_once_the_guard_is_imported)
    after = hasty.submit(work.count, [at("after", warn_and_hold)])
    unpickling = executor(mode="lightning").submit(lambda _: restarts(), work.WarnedWhileUnpickled(1))
    own = executor(mode="hands_off", tasks=2).submit(work.requeue_and_return)
    holding(cluster, stock).set_time_left(110)  # This warning is Slurm's own.
    holding(cluster, plain, count=2).signal("USR1")
    wait_for(lambda: "Job has timed out" in plain.task(0).stdout())
    for outside_a_guard in (holding(cluster, plain, count=2), holding(cluster, after)):
        outside_a_guard.expire()

    states = ended(cluster, stock, plain, late, after, unpickling, own)
    assert states == [("COMPLETED", 1), ("TIMEOUT", 0), *[("COMPLETED", 1)] * 4]
    assert stock.result() == 1
    assert late.result()["seen"] == [0, 1, 1, 1, 1, 1]
    assert after.result()["seen"] == [0] * 6
    assert unpickling.result() == 1
    assert own.results() == ["task 0 is done", "task 1 is done"]
    assert len(cluster.requeues()) == 5


@pytest.mark.slurm(grace_s=60)
def test_a_preemption_ahead_of_the_guard_is_kept_for_it(cluster):
    def wait_for_the_sigterm():
        if not restarts():
            say("holding")
            wait_for(lambda: "SIGTERM" in submitit.JobEnvironment().paths.stderr.read_text(), "SIGTERM", 120)

    job = executor().submit(work.count, before=wait_for_the_sigterm)
    holding(cluster, job).preempt()
    assert ended(cluster, job) == [("COMPLETED", 1)]
    assert job.result()["seen"] == [0, 1, 1, 1, 1, 1]
    finishes = [(False, False)] * (1 + len(cluster.extra_starts()))
    assert recorded(cluster.folder, "end", "preempted", "comes_back") == [(True, True), *finishes]


@pytest.mark.usefixtures("warm")
@pytest.mark.slurm(grace_s=8)
def test_a_preemption_anywhere_outside_the_guard_brings_the_job_back(cluster):
    def stay(*_):
        if not restarts():
            work.hold_with_no_guard()

    def hold_the_gil():
        if not restarts():
            say("holding")
            while True:
                ctypes.PyDLL(None).sleep(120)

    def until_sigterm(then):
        heard = []
        signal.signal(signal.SIGTERM, lambda *_: (say("own handler acts"), heard.append(True)))
        if restarts():
            return "done"
        say("holding")
        wait_for(lambda: heard)
        time.sleep(0.5)  # A save, which a second delivery would interrupt.
        return then()

    def made(**options):
        return executor(extra={"partition": "cancel"}, **options)  # Only our own requeue brings these back.

    jobs = [
        made().submit(work.count, before=hold_the_gil),
        made().submit(work.count, [at("after", stay)]),
        made(mode="lightning").submit(stay),
        made(mode="hands_off").submit(until_sigterm, lambda: "half done"),
        made().submit(until_sigterm, lambda: 1 / 0),
    ]
    capped = made(max_requeues=0).submit(until_sigterm, lambda: 1 / 0)
    for job in (*jobs, capped):
        holding(cluster, job)
    cluster.run("sbatch", "-p", "high", "-N4", "--exclusive", "-o", "/dev/null", "--wrap", "true")
    cluster.poll(lambda: len(cluster.requeues()) == 5, lambda: "".join(job.stderr() for job in jobs), 120)
    assert not [job for job in jobs if job.paths.result_pickle.exists()]

    assert ended(cluster, *jobs, capped) == [*[("COMPLETED", 1)] * 5, ("FAILED", 0)]
    before, after, *others = (job.result() for job in jobs)
    assert (before["seen"], after["seen"], others) == ([1] * 6, [0] * 6, [None, "done", "done"])
    assert jobs[3].stdout().count("own handler acts") == 1
    assert len(cluster.requeues()) == 5
    with pytest.raises(FailedJobError, match="ZeroDivisionError"):
        capped.result()


@pytest.mark.usefixtures("warm")
def test_a_crash_comes_back_and_a_finished_job_gives_the_same_result_again(cluster):
    def stale():
        if not restarts():
            raise OSError(errno.ESTALE, "Stale file handle")

    crashing = executor(tasks=2).submit(
        work.count, [at(4, aborts), at("after", lambda _: say("the tail"), attempt=None)], save_every_steps=2
    )
    with mock.patch.dict(os.environ, TESTS_WARM_TASKS=""):  # A stand-in cannot tell of an error.
        unlucky = executor().submit(stale)
    assert ended(cluster, crashing, unlucky) == [("COMPLETED", 1)] * 2
    assert (unlucky.result(), len(cluster.requeues())) == (None, 2)

    cluster.run("scontrol", "requeue", crashing.job_id)
    assert ended(cluster, crashing) == [("COMPLETED", 2)]
    assert crashing.stdout().count("the tail") == 4
    assert [result["seen"][-3:] for result in crashing.results()] == [[1, 1, 1]] * 2


@pytest.mark.soak
def test_the_example_and_the_manual(cluster, sandbox):
    manual = cluster.folder / "manual.py"
    manual.write_text("\n".join(python_blocks("docs/submitit.md")))
    env = {**cluster.env, **PACED, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    example = sandbox.start("python", ROOT / "slurm_examples/submitit_train.py", "--steps=400", env=env)
    example.wait_for_output("submitted job 1")
    page = sandbox.start("python", manual, env=env)
    log = cluster.folder / "submitit-logs/1_0_log.out"
    cluster.poll(lambda: log.exists() and "step 20" in log.read_text(), lambda: example.output, 120)
    cluster.job(1).signal("USR1")
    assert (cluster.job(1).wait(), cluster.job(1).restarts) == ("COMPLETED", 1)
    assert (example.wait(), page.wait()) == (0, 0), example.output + page.output
    assert "'steps': 400, 'restarts': 1" in example.output
    assert "4950" in page.output
