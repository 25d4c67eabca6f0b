"""Signal handlers of the user's own: those that the guard displaces, and those that it leaves alone."""

import functools
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import pytest

import preempt
from tests.support.events import at, hang, say, signals
from tests.support.internals import waits_env
from tests.support.jobs import send


def sets(name, handler):
    return lambda _me: signal.signal(signal.Signals[f"SIG{name}"], handler)


def blocks(*_):
    say("blocked")
    hang(None)


def test_a_second_ctrl_c_ends_a_displaced_handler_that_blocks(job):
    (rank,) = job.start(send("INT", 3), size=1, before=sets("INT", blocks), env=waits_env(same_press_s=0))
    rank.wait_for_output("blocked")
    rank.signal(signal.SIGINT)
    assert rank.wait() == 130, rank.output
    assert job.checkpoints() == ["step-3"]


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_the_deadline_ends_a_displaced_handler_that_blocks(job, size):
    options, env = {"lead_s": 5, "peer_timeout_s": 4}, waits_env(forced_exit_s=1.1)
    job.run(send("USR2", 3, rank=0), codes=[75] * size, before=sets("USR2", blocks), options=options, env=env)
    assert job.events("end", "outcome", "code") == [("stopped", 75)]


def test_a_child_that_a_displaced_handler_forks_ends_with_its_own_code(job):
    def uploads(*_):
        child = multiprocessing.get_context("fork").Process(target=sys.exit, args=(7,))
        child.start()
        child.join(60)
        Path("code").write_text(str(child.exitcode))

    output = job.run(send("TERM", 3), codes=[143], before=sets("TERM", uploads))
    assert (job.sandbox.folder / "code").read_text() == "7"
    assert output.count("stopped at step") == 1


def test_a_displaced_handler_runs_in_this_process_with_nothing_replaced(job):
    def before(_me):
        real = os._exit, signal.signal
        sets("TERM", lambda *_: say(f"{os.getpid()} {real == (os._exit, signal.signal)}"))(_me)

    (rank,) = job.start(send("TERM", 3), size=1, before=before)
    assert rank.wait() == 143
    assert f"{rank.pid} True" in rank.output


def drops_its_arguments(signum, frame):
    del signum, frame
    sys.exit(0)


def resets_itself(signum, _frame):
    signal.signal(signum, signal.SIG_DFL)
    sys.exit()


@pytest.mark.parametrize(
    ("name", "handler"),
    [
        ("HUP", drops_its_arguments),
        ("ALRM", resets_itself),
        ("VTALRM", drops_its_arguments),
        ("USR1", functools.partial(lambda code, *_: sys.exit(code), 0)),
        ("TERM", drops_its_arguments),
    ],
)
def test_a_handler_that_exits_0_does_not_finish_the_run(job, name, handler):
    job.run(at(3, sets(name, handler), signals(name)), codes=[0])
    assert not (job.dir / "finished.json").exists()
    assert (job.events("end", "outcome"), job.checkpoints()) == (["failed"], [])


@pytest.mark.parametrize("place", [2, "end"])
def test_exit_0_finishes_the_run_after_a_handler_that_returned_and_workers_that_ended(job, place):
    harmless = at(place, sets("HUP", lambda *_: None), signals("HUP"))
    job.run(harmless, at("end", lambda _me: sys.exit(0)), codes=[0], loader={"num_workers": 1})
    assert (job.events("end", "outcome"), job.checkpoints()) == (["finished"], ["step-12"])


def test_exit_0_in_the_block_itself_finishes_the_run_whatever_has_arrived(tmp_path):
    with (
        preempt.signals.claim("ALRM", lambda *_: None, owner="a timeout"),
        pytest.raises(SystemExit),
        preempt.Guard(dir=tmp_path) as guard,
    ):
        guard.step()
        signal.raise_signal(signal.SIGALRM)
        sys.exit(0)
    assert guard.finished


def test_a_displaced_handler_may_save_after_training_has_finished(job):
    def sets_a_handler_that_saves(me):
        sets("TERM", lambda *_: me.guard.save())(me)

    job.run(send("TERM", "end"), codes=[0], before=sets_a_handler_that_saves)
    assert job.events("save", "kind") == ["final", "asked"]
