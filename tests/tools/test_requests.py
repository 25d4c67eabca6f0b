"""`preempt save` and `preempt stop`, against real jobs."""

import shlex
import signal

from preempt._run import history, requests
from tests.support import internals
from tests.support.events import awaits, hold, raises, says, signals
from tests.support.jobs import TRAIN, at, results, undisturbed
from tests.support.processes import wait_for, warm_tasks

# Stays in its step until some notice has come, so that the command is what ends the wait.
UNTIL_ASKED = says("waiting"), awaits(internals.notice_is_pending)


def asks(job):
    return list((job.dir / requests.FOLDER).glob("*.ask"))


def test_save_then_stop_then_resume(cli, job):
    ranks = job.start(at(3, *UNTIL_ASKED), at(6, hold))
    wait_for(lambda: ranks.output.count("waiting") == 2, "both ranks")
    saved = cli.json("save", job.dir)
    assert (saved["ok"], saved["step"], saved["checkpoint"]) == (True, 3, str(job.dir / "step-3"))
    wait_for(lambda: ranks.output.count("holding") == 2, "both ranks")
    assert f"saved step 6 to {job.dir}/step-6, and has stopped" in cli.run("stop", ".")
    assert ranks.wait() == [143, 143]
    assert not list((job.dir / requests.FOLDER).iterdir())
    assert "is not running: it was asked to stop for good at step 6" in cli.run("stop", job.dir, code=1)
    job.finishes_exactly()


def test_a_request_is_withdrawn_and_a_stale_one_stops_nothing(cli, job):
    (rank,) = job.start(at(2, says("frozen"), signals("STOP")), size=1)
    rank.wait_for_output("frozen")
    assert "withdrawn" in cli.run("stop", job.dir, "--timeout", 0.3, code=3)
    assert not asks(job)
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        command = cli.start("stop", job.dir)
        wait_for(lambda: asks(job), "the request")
        command.signal(signum)
        command.wait()
        assert len(asks(job)) == (signum == signal.SIGKILL)
    command = cli.start("save", job.dir)
    wait_for(lambda: len(asks(job)) == 2, "the request")
    rank.signal(signal.SIGKILL)
    assert command.wait() == 1 and "ended before it answered" in command.output
    job.run(at(2, awaits(internals.has_seen_a_request), attempt=1), codes=[0])
    assert results(job.sandbox.folder) == undisturbed(1)


def test_a_failed_save_is_reported_and_two_live_runs_are_not_guessed_between(cli, job):
    failure = at("saving", raises(ZeroDivisionError), when=lambda me: me.guard.steps <= 2)
    mishaps = at(2, *UNTIL_ASKED), failure, at(3, hold)
    (first,) = job.start(*mishaps, size=1, options={"name": "a"})
    (second,) = job.start(at(1, hold), size=1, options={"name": "b"})
    first.wait_for_output("waiting")
    second.wait_for_output("holding")
    assert "holds 2 running runs" in cli.run("stop", job.dir, code=2)
    assert "no Slurm job" in cli.run("stop", "--requeue", job.dir / "b")
    assert second.wait() == 75
    assert "ZeroDivisionError" in cli.run("save", job.dir, code=1)
    first.wait_for_output("holding")
    cli.run("stop", job.dir)
    assert first.wait() == 143


def test_stop_requeue_on_slurm(cli, job, slurm):
    command = shlex.join(["python", str(TRAIN), job.spec(at(5, hold))])
    batch = slurm.sbatch(f"#SBATCH --open-mode=append\nsrun {command}\n", env=warm_tasks())
    batch.wait_for_output("holding")
    answer = cli.json("stop", "--requeue", job.dir)
    assert (answer["step"], answer["requeued"]) == (5, True)
    assert (batch.wait(), batch.restarts) == ("COMPLETED", 1), batch.output
    assert results(job.sandbox.folder) == undisturbed(1)
    stopped, finished = history.read(job.dir).attempts
    assert (stopped.job, stopped.requeued, finished.outcome) == (batch.id, True, "finished")
    assert finished.queue_s > 0
